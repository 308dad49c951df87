//! What the plan of a launch asks of any loop, forward or backward.

use crate::gpu::parts::TileShape;

/// A block of threads that runs one tiling of one architecture's loop.
pub(crate) trait TiledBlock {
    /// The instruction that multiplies, for people.
    fn instruction(&self) -> &'static str;

    /// In a backward pass along the queries, its `rows` are keys and its `keys` are queries.
    fn shape(&self) -> TileShape;

    /// How many tiles of the walked side shared memory holds.
    fn stages(&self) -> usize;

    fn threads(&self) -> usize;

    /// How many blocks a multiprocessor of the target should hold. Only speed depends on it.
    fn blocks_per_multiprocessor(&self) -> usize;

    /// Whether a block is slow to start, and so should stay for many pieces of work.
    fn is_persistent(&self) -> bool;

    /// The registers that each thread must start with, if the kernel relies on that.
    fn entry_registers(&self) -> Option<u32>;
}
