//! What the command line and the project's tests need. It may change in any version.

mod sim;
mod staged;

use attnc_ir::Compiled;

pub use self::sim::{SimOptions, SimStats, simulate};
use crate::Program;

/// The program as its module's first target has it.
pub fn compiled(program: &Program) -> &Compiled {
    program.compiled(0)
}
