//! Runs attnc modules through CUDA or on CPU workers.
//!
//! Load a [`Module`], pick a [`Program`], make a plan for it on a backend, and run the plan with
//! named arguments. A plan remembers the shapes and strides of its last run: while they stay the
//! same, a run only checks its pointers and starts the work.

// Each backend uses its own part of the binder. A build with all of them finds what is unused.
#![cfg_attr(
    not(all(feature = "cpu", feature = "cuda", feature = "sim")),
    allow(dead_code)
)]

mod arg;
mod bind;
#[cfg(feature = "cpu")]
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(any(feature = "cuda", feature = "sim"))]
mod device;
mod dtype;
mod error;
#[cfg(feature = "sim")]
#[doc(hidden)]
pub mod internal;
mod module;
mod options;
#[cfg(feature = "cpu")]
mod pool;
pub mod profile;
mod tensor;

pub use arg::{Arg, Device, Host};
pub use dtype::{DType, Element, F8E4M3};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use module::{Access, Module, Parameter, Program};
pub use options::Options;
pub use tensor::{Scalar, Tensor, TensorMut};
