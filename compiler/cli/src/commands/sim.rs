//! `attnc sim`.

use std::path::PathBuf;

use attnc_sim::{Options, case};
use clap::{Args, ValueHint};

use crate::backend::InterpreterOptions;
use crate::console::Console;
use crate::failure::{Failure, Result};
use crate::outputs::Outputs;
use crate::tensor_file;

#[derive(Args)]
#[command(after_help = "Example:\n  attnc sim case/launch.json -o out.safetensors")]
pub struct Sim {
    /// A launch.json, with kernel.ptx and inputs.safetensors beside it
    #[arg(value_hint = ValueHint::FilePath)]
    launch: PathBuf,
    /// Where the outputs go
    #[arg(short, long, value_name = "OUT.safetensors", value_hint = ValueHint::FilePath)]
    output: PathBuf,
    #[command(flatten)]
    interpreter: InterpreterOptions,
}

impl Sim {
    pub fn run(self, console: Console) -> Result {
        let options = Options {
            seed: self.interpreter.sim_seed.unwrap_or(0),
            perturb: self.interpreter.perturb,
            progress: Some(console.progress("blocks")),
            ..Options::default()
        };
        let (results, _) = case::run(&self.launch, &options).map_err(Failure::from_cause)?;
        let tensors =
            (results.iter()).map(|out| (&*out.name, out.dtype, out.shape.clone(), &*out.bytes));
        let mut outputs = Outputs::sparing(&[&self.launch]);
        outputs.add(&self.output, tensor_file::encode(tensors)?)?;
        outputs.commit()
    }
}
