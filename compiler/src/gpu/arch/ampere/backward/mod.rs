//! The backward loop. A block keeps its *own* rows in shared memory and their gradients in
//! registers, while the tiles of the *walked* side pass by.
//!
//! The same loop serves both sides. Along the queries it has five products:
//!
//! | product | from | to |
//! | --- | --- | --- |
//! | `K . Q^T` | own and walked score operands | the weights `P^T` |
//! | `V . dO^T` | own and walked value operands | the scores' gradient `dS^T` |
//! | `P^T . dO` | registers | dV |
//! | `dS^T . Q` | registers | dK |
//! | `K^T . dS^T` | shared memory | dQ, by atomics |
//!
//! Along the keys, the first, the second and the fourth give dQ.

mod buffers;
mod kernel;
mod products;
mod query_gradient;
mod statistics;
mod tiling;

use crate::gpu::arch::{BackwardJob, BackwardLoop, TiledBlock};
use crate::gpu::parts::TileShape;
pub(crate) use tiling::BackwardTiling;

/// Something for each of the two operands of one side.
#[derive(Clone, Copy)]
struct Operands<T> {
    /// `q` or `k`.
    score: T,
    /// `d_out` or `v`.
    value: T,
}

impl<T> Operands<T> {
    fn map<New>(self, convert: impl Fn(T) -> New) -> Operands<New> {
        Operands {
            score: convert(self.score),
            value: convert(self.value),
        }
    }

    fn zip<Other>(self, other: Operands<Other>) -> Operands<(T, Other)> {
        Operands {
            score: (self.score, other.score),
            value: (self.value, other.value),
        }
    }

    fn as_ref(&self) -> Operands<&T> {
        Operands {
            score: &self.score,
            value: &self.value,
        }
    }

    /// The value operand first, since its weights are ready first.
    fn both(self) -> [T; 2] {
        [self.value, self.score]
    }
}

impl TiledBlock for BackwardTiling {
    fn instruction(&self) -> &'static str {
        "mma.sync"
    }

    fn shape(&self) -> TileShape {
        self.shape
    }

    fn stages(&self) -> usize {
        self.stages
    }

    fn threads(&self) -> usize {
        BackwardTiling::threads(*self)
    }

    fn blocks_per_multiprocessor(&self) -> usize {
        BackwardTiling::blocks_per_multiprocessor(*self)
    }

    fn is_persistent(&self) -> bool {
        false
    }

    fn entry_registers(&self) -> Option<u32> {
        None
    }
}

impl BackwardLoop for BackwardTiling {
    fn shared_bytes(&self) -> usize {
        BackwardTiling::shared_bytes(*self)
    }

    fn emit(&self, job: &BackwardJob) {
        kernel::kernel(job, *self);
    }
}
