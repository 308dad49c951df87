//! A compiled program: all that a runtime needs besides the kernels' text.

use serde::{Deserialize, Serialize};

use crate::{Check, DType, MemoryPlan, Program, Tensor, Value};

/// An optimised program and its plans.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Compiled {
    /// What CPU workers interpret.
    pub program: Program,
    /// How its temporaries share the workspace. Some serve only the GPU's kernels.
    pub memory: MemoryPlan,
    /// What is bound, and in which order.
    pub capture: CapturePlan,
    /// How a GPU runs it.
    pub launch: LaunchPlan,
}

/// The result of capture-binding analysis.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CapturePlan {
    /// Every kernel's leading arguments: each `in` and `inout`, each `out`, then the workspace
    /// and the table buffer if the program has them.
    pub bindings: Vec<Binding>,
    /// Whether running again, with no new upload, gives the same outputs.
    pub replay_safe: bool,
}

/// One pointer argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Binding {
    /// A parameter. A scalar is a pointer too, so that it stays live in a captured graph.
    Parameter(Tensor),
    /// Every temporary.
    Workspace,
    /// Every table.
    Tables,
}

/// A program's kernel launches. Each value is an expression of the launch's variables alone.
///
/// A kernel's arguments are the bindings' pointers, then its tensor maps, then `words` as one
/// array of 64-bit integers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LaunchPlan {
    /// Parameters whose address and strides must be multiples of so many bytes. The stride of an
    /// axis of extent 1 or 0 is exempt, and counts as 0 in `Var::Stride`.
    pub alignments: Vec<(Tensor, u32)>,
    /// What the kernels need of sizes and strides.
    pub checks: Vec<Check>,
    /// The trailing argument of every kernel; never empty.
    pub words: Vec<Value>,
    /// In order, on one stream.
    pub launches: Vec<Launch>,
}

/// One kernel launch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// The entry's name.
    pub kernel: String,
    /// The position in [`Program::ops`] of the operation that it serves.
    pub op: usize,
    /// The grid along x, at most `i32::MAX`. A launch of no blocks is skipped.
    pub blocks: Value,
    /// The blocks loop over the work, so the runtime starts no more than one per multiprocessor.
    pub persistent: bool,
    /// The block along x.
    pub threads: u32,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    /// Passed by value.
    pub tensor_maps: Vec<TensorMap>,
}

/// The arguments of `cuTensorMapEncodeTiled`, with the 128-byte swizzle, zero fill, no interleave
/// and element strides of 1. If an extent is 0 the kernel never uses the map, and gets 128 zeros.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TensorMap {
    /// The buffer that holds the tensor.
    pub binding: Binding,
    /// The byte of that buffer at which it starts.
    pub offset: Value,
    /// A 16-bit float type.
    pub dtype: DType,
    /// Innermost first.
    pub extents: Vec<Value>,
    /// In bytes, for every axis but the innermost.
    pub strides: Vec<Value>,
    /// The box that one copy moves.
    pub box_extents: Vec<u32>,
}

impl Compiled {
    /// Every place outside the arena that holds a value.
    pub fn values_mut(&mut self) -> Vec<&mut Value> {
        let mut values = self.program.values_mut();
        values.extend(self.launch.checks.iter_mut().flat_map(Check::values_mut));
        values.extend(&mut self.launch.words);
        for launch in &mut self.launch.launches {
            values.push(&mut launch.blocks);
            for map in &mut launch.tensor_maps {
                values.extend(
                    [&mut map.offset]
                        .into_iter()
                        .chain(&mut map.extents)
                        .chain(&mut map.strides),
                );
            }
        }
        values
    }
}
