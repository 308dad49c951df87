//! `attnc sim`.

use std::path::PathBuf;

use attnc_sim::{Options, case};
use clap::{Args, ValueHint};

use crate::console::Console;
use crate::failure::{Failure, Result};
use crate::outputs::Outputs;
use crate::tensors;

#[derive(Args)]
#[command(after_help = "Example:\n  attnc sim case/launch.json -o out.safetensors")]
pub struct Sim {
    /// A launch.json, with kernel.ptx and inputs.safetensors beside it
    #[arg(value_hint = ValueHint::FilePath)]
    launch: PathBuf,
    /// Where the outputs go
    #[arg(short, long, value_name = "OUT.safetensors", value_hint = ValueHint::FilePath)]
    output: PathBuf,
    /// Decides how warps interleave and when asynchronous operations complete
    #[arg(long, value_name = "N", default_value_t = 0)]
    sim_seed: u64,
    /// Moves the result of each approximate instruction by up to its documented error
    #[arg(long)]
    perturb: bool,
}

impl Sim {
    pub fn run(self, console: Console) -> Result {
        let options = Options {
            seed: self.sim_seed,
            perturb: self.perturb,
            progress: Some(console.progress("blocks")),
            ..Options::default()
        };
        let (results, _) = case::run(&self.launch, &options).map_err(Failure::from_cause)?;
        let tensors =
            (results.iter()).map(|out| (&*out.name, out.dtype, out.shape.clone(), &*out.bytes));
        let mut outputs = Outputs::sparing(&[&self.launch]);
        outputs.add(&self.output, tensors::encode(tensors)?)?;
        outputs.commit()
    }
}
