//! Compiles attention programs to tensor-core PTX, from build.rs or at run time.
//!
//! A [`Compiler`] turns a source into a [`Module`], which `attnc-runtime` loads and runs. A
//! [`Build`] does that from `build.rs`, and generates a typed struct for each program.

mod budget;
mod build;
mod compiler;
mod explain;
mod gpu;
mod header;
mod input;
#[doc(hidden)]
pub mod internal;
mod module;
mod passes;
mod pipeline;
mod report;
mod staged;
mod target;
mod tuned;

pub use build::Build;
pub use compiler::Compiler;
pub use module::Module;
pub use report::Error;
pub use target::{ParseError, Schedule, Target};
