//! `attnc run`.

use std::path::PathBuf;

use attnc_runtime::internal::{HostTensor, Lengths, SimStats};
use clap::{Args, ValueHint};
use serde_json::json;

use crate::backend::{BackendOptions, Choice};
use crate::console::Console;
use crate::failure::{Result, wrong_call};
use crate::job::JobOptions;
use crate::{tensor_file, trace};

#[derive(Args)]
#[command(after_help = "\
Examples:
  attnc run prog.ptx --inputs in.safetensors -o out.safetensors
  attnc run prog.attn --size B=2,M=100,N=300 --set len=300,17 --check
  attnc run prog.attn --backend sim --target sm_90a --check --stats stats.json")]
pub struct Run {
    /// Where every `out` and `inout` goes; without it they are summarised
    #[arg(short, long, value_name = "OUT.safetensors", value_hint = ValueHint::FilePath)]
    output: Option<PathBuf>,
    /// Compares the outputs with the f64 reference, which is slow
    #[arg(long)]
    check: bool,
    /// Also saves the inputs, which is of use when they are random
    #[arg(long, value_name = "IN.safetensors", value_hint = ValueHint::FilePath)]
    save_inputs: Option<PathBuf>,
    /// Saves the interpreter's counts of instructions, products and memory traffic
    #[arg(long, value_name = "OUT.json", value_hint = ValueHint::FilePath)]
    stats: Option<PathBuf>,
    /// Saves the profiler's events in Chrome's trace format, for Perfetto
    #[arg(long, value_name = "OUT.json", value_hint = ValueHint::FilePath)]
    trace: Option<PathBuf>,
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    backend: BackendOptions,
}

impl Run {
    pub fn run(self, console: Console) -> Result {
        self.backend.validate()?;
        if self.stats.is_some() && self.backend.backend != Choice::Sim {
            wrong_call!("`--stats` needs `--backend sim`");
        }
        let mut job = self.job.load(Lengths::Ragged, console)?;
        let mut outputs = job.outputs();
        let paths = [&self.output, &self.stats, &self.trace];
        (paths.into_iter().flatten()).try_for_each(|path| outputs.vet(path))?;
        let backend = self.backend.open(&job, console)?;
        if let Some(path) = &self.save_inputs {
            outputs.add(path, tensor_file::write(job.arguments.inputs())?)?;
        }
        let ((stats, events), shares) = job.checking(self.check, |job| match self.trace {
            Some(_) => trace::record(|| backend.run_once(job)),
            None => Ok((backend.run_once(job)?, Vec::new())),
        })?;
        if let Some((path, stats)) = self.stats.as_ref().zip(stats) {
            outputs.add(path, stats_json(stats))?;
        }
        if let Some(path) = &self.trace {
            outputs.add(path, trace::chrome(&events, &backend.to_string()))?;
        }
        match &self.output {
            Some(path) => outputs.add(path, tensor_file::write(job.arguments.outputs())?)?,
            None if self.check => {}
            None => console.print(job.arguments.outputs().map(summary).collect::<String>())?,
        }
        console.print(agreement(&shares))?;
        outputs.commit()
    }
}

/// A line for each output that was checked.
pub(super) fn agreement(shares: &[(String, f64)]) -> String {
    let line = |(name, share): &(String, f64)| {
        format!("`{name}` agrees with the f64 reference ({share:.2} of the tolerance)\n")
    };
    shares.iter().map(line).collect()
}

fn summary(tensor: &HostTensor) -> String {
    let values = || (0..tensor.count()).map(|index| tensor.get(index).float());
    let range = values().reduce(f32::min).zip(values().reduce(f32::max));
    match (range, values().filter(|value| value.is_nan()).count()) {
        (None, _) => format!("{tensor} is empty\n"),
        (Some((low, high)), 0) => format!("{tensor} from {low:.4} to {high:.4}\n"),
        (Some((low, high)), nans) => {
            format!("{tensor} from {low:.4} to {high:.4}, with {nans} NaN\n")
        }
    }
}

fn stats_json(
    SimStats {
        totals,
        main_blocks,
    }: SimStats,
) -> String {
    let stats = json!({
        "instructions": totals.instructions,
        "tensor_flops": totals.tensor_flops,
        "global_bytes_read": totals.global_bytes_read,
        "shared_wavefronts": totals.shared_wavefronts,
        "bank_conflicts": totals.bank_conflicts,
        "main_blocks": main_blocks,
    });
    format!("{stats:#}\n")
}
