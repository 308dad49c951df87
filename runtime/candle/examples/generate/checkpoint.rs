//! A Llama checkpoint, from a folder or from the model hub.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Config, LlamaConfig, LlamaEosToks};
use tokenizers::Tokenizer;

use crate::hub::file;

pub struct Checkpoint {
    pub config: Config,
    pub tokenizer: Tokenizer,
    /// In f32.
    pub weights: VarBuilder<'static>,
}

impl Checkpoint {
    pub fn load(model: &str, device: &Device) -> Result<Self> {
        let config = read_config(&file(model, "config.json")?)
            .with_context(|| format!("cannot use the config.json of `{model}`"))?;
        let tokenizer = Tokenizer::from_file(file(model, "tokenizer.json")?)
            .map_err(|error| anyhow!("cannot read the tokenizer.json of `{model}`: {error}"))?;
        let tensors = candle_core::safetensors::load(file(model, "model.safetensors")?, device)
            .with_context(|| format!("cannot read the model.safetensors of `{model}`"))?;
        // Converted once here, they are shared by both models of a comparison.
        let widened = tensors
            .into_iter()
            .map(|(name, tensor)| Ok((name, tensor.to_dtype(DType::F32)?)));
        Ok(Checkpoint {
            config,
            tokenizer,
            weights: VarBuilder::from_tensors(widened.collect::<Result<_>>()?, DType::F32, device),
        })
    }

    /// The prompt's tokens: as a user's turn if the model knows ChatML, unless `raw`.
    pub fn encode(&self, prompt: &str, raw: bool) -> Result<Vec<u32>> {
        let text = match self.tokenizer.token_to_id("<|im_start|>") {
            Some(_) if !raw => {
                &format!("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")
            }
            _ => prompt,
        };
        let tokens = self.tokenizer.encode(text, true);
        Ok(tokens.map_err(anyhow::Error::msg)?.get_ids().to_vec())
    }

    pub fn ends_text(&self, token: u32) -> bool {
        match &self.config.eos_token_id {
            Some(LlamaEosToks::Single(end)) => token == *end,
            Some(LlamaEosToks::Multiple(ends)) => ends.contains(&token),
            None => false,
        }
    }
}

fn read_config(path: &Path) -> Result<Config> {
    let json: serde_json::Value = serde_json::from_slice(&std::fs::read(path)?)?;
    let kind = &json["model_type"];
    ensure!(kind == "llama", "its model_type is {kind}, not \"llama\"");
    ensure!(
        json["rope_scaling"].is_null(),
        "this example has no rope_scaling"
    );
    let config = serde_json::from_value::<LlamaConfig>(json)?.into_config(false);
    ensure!(config.num_attention_heads > 0, "it has no attention heads");
    Ok(config)
}
