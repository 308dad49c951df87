//! One module for each subcommand.

mod bench;
mod check;
mod compile;
mod explain;
mod fmt;
mod run;
mod sim;
mod tune;

use clap::{CommandFactory, Subcommand};
use clap_complete::Shell;

use crate::Cli;
use crate::console::Console;
use crate::failure::Result;

#[derive(Subcommand)]
pub enum Command {
    /// Compiles a source to a module: PTX with its manifest in comments
    Compile(compile::Compile),
    /// Reports errors and warnings, and writes nothing
    Check(check::Check),
    /// Shows what the passes decided: skipped tiles, schedule, memory and capture plan
    Explain(explain::Explain),
    /// Formats sources in place
    Fmt(fmt::Fmt),
    /// Runs a source or a module on a GPU, on the CPU or in the PTX interpreter
    Run(run::Run),
    /// Times warm runs, in all and for each operation
    Bench(bench::Bench),
    /// Times each schedule on the GPU, and saves the fastest for later builds
    Tune(tune::Tune),
    /// Runs bare PTX in the interpreter, as a launch.json describes
    Sim(sim::Sim),
    /// Prints a shell's completion script
    #[command(after_help = "Example:\n  source <(attnc completions bash)")]
    Completions { shell: Shell },
}

impl Command {
    pub fn run(self, console: Console) -> Result {
        match self {
            Command::Compile(command) => command.run(console),
            Command::Check(command) => command.run(console),
            Command::Explain(command) => command.run(console),
            Command::Fmt(command) => command.run(console),
            Command::Run(command) => command.run(console),
            Command::Bench(command) => command.run(console),
            Command::Tune(command) => command.run(console),
            Command::Sim(command) => command.run(console),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "attnc", &mut script);
                console.print(String::from_utf8_lossy(&script))
            }
        }
    }
}
