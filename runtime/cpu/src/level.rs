//! The instruction sets that the kernels are built for.

/// A set of instructions that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level(());

impl Level {
    /// The fastest.
    pub fn best() -> Level {
        Level(())
    }

    /// Its name, such as `avx2`.
    pub fn name(self) -> &'static str {
        "portable"
    }
}
