//! `attnc explain`.

use std::path::PathBuf;

use attnc_compiler::internal::{self, Explanation};
use clap::{Args, ValueEnum, ValueHint};

use crate::console::Console;
use crate::failure::Result;
use crate::options::{self, CompileOptions, GivenSize};
use crate::outputs::Outputs;

#[derive(Args)]
#[command(after_help = "\
Examples:
  attnc explain prog.attn --size M=4096 --size N=4096
  attnc explain prog.attn --svg mask.svg
  attnc explain prog.attn --emit ir")]
pub struct Explain {
    /// The source
    #[arg(value_hint = ValueHint::FilePath)]
    file: PathBuf,
    /// A run-time size's value; without one, its `where` bound counts
    #[arg(long = "size", value_name = "NAME=N", value_parser = options::size, value_delimiter = ',')]
    sizes: Vec<GivenSize>,
    /// Prints JSON instead of text
    #[arg(long)]
    json: bool,
    /// Also draws the masks in this file
    #[arg(long, value_name = "OUT.svg", value_hint = ValueHint::FilePath)]
    svg: Option<PathBuf>,
    /// Prints this instead of the explanation
    #[arg(long, value_name = "WHAT", conflicts_with = "json")]
    emit: Option<Emit>,
    #[command(flatten)]
    options: CompileOptions,
}

#[derive(Clone, Copy, ValueEnum)]
enum Emit {
    /// The IR after each pass
    Ir,
    /// The loops, copies and barriers of each kernel
    Outline,
}

impl Explain {
    pub fn run(self, console: Console) -> Result {
        let module = self.options.compile(&self.file, &self.sizes, console)?;
        let explanation = Explanation::of(&module);
        let mut outputs = Outputs::sparing(module.files());
        if let Some(path) = &self.svg {
            outputs.add(path, explanation.svg())?;
        }
        console.print(match self.emit {
            Some(Emit::Ir) => internal::stages(&module),
            Some(Emit::Outline) => (internal::plans(&module).iter())
                .map(|plan| plan.outline.as_str())
                .collect(),
            None if self.json => explanation.json(),
            None => explanation.to_string(),
        })?;
        outputs.commit()
    }
}
