//! One program, ready to run.

use attnc_ir::{Compiled, Tensor};

use crate::Level;

/// The threads that share an operation.
pub trait Team {
    /// Calls `work(0)`, and at the same time `work(seat)` for as many other seats below `seats` as
    /// it has threads for. It returns when all those calls have, with a panic's message if any.
    fn run(&self, seats: usize, work: &(dyn Fn(usize) + Sync)) -> Result<(), String>;
}

/// Why a run failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// The tensors of an operation do not fit each other, which only a damaged module lets happen.
    Shapes(String),
    /// So many bytes of workspace could not be allocated.
    OutOfMemory(u64),
    /// The [`Team`] failed.
    Worker(String),
}

/// How much of an attention was skipped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tiles {
    /// The tiles that were never multiplied.
    pub skipped: u64,
    /// All tiles.
    pub all: u64,
}

/// A program's bytecode, workspace and scratch.
pub struct Engine {}

impl Engine {
    /// Prepares a program that verifies, for at most `workers` threads.
    pub fn new(_: &Compiled, _workers: usize, _: Level) -> Engine {
        Engine {}
    }

    /// Sets the run-time sizes and the key split (0 lets the shapes decide), and unbinds every
    /// parameter. It allocates only if the workspace must grow.
    pub fn resize(&mut self, _sizes: &[i64], _splits: u32) -> Result<(), Error> {
        Ok(())
    }

    /// Says where a parameter's first element is, and its strides in elements.
    pub fn bind(&mut self, _: Tensor, _address: *mut u8, _strides: &[i64]) {}

    /// Runs the operation at `index` in `Program::ops`. An attention gives its tile counts.
    ///
    /// # Safety
    /// Since the last [`Engine::resize`], every parameter is bound to memory that is still valid
    /// and aligned for each of its elements. What the program writes is writable, overlaps nothing
    /// and is used by nobody else, and nobody writes the rest.
    #[allow(unsafe_code)]
    pub unsafe fn run(&mut self, _index: usize, _: &dyn Team) -> Result<Option<Tiles>, Error> {
        Err(Error::Worker("this build has no CPU kernels".into()))
    }
}
