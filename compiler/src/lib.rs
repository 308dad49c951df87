//! Compiles attention programs to tensor-core PTX, from build.rs or at run time.
//!
//! A [`Compiler`] turns a source into a [`Module`], which `attnc-runtime` loads and runs.

mod budget;
mod compiler;
mod explain;
mod gpu;
#[doc(hidden)]
pub mod internal;
mod module;
mod passes;
mod pipeline;
mod report;
mod staged;
mod target;

pub use compiler::Compiler;
pub use module::Module;
pub use report::Error;
pub use target::{ParseError, Schedule, Target};
