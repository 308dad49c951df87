//! The loops for `mma.sync` and `cp.async`: decode everywhere, and prefill and the backward pass
//! wherever a target has nothing better.

mod backward;
mod buffers;
mod forward;
mod join;
mod products;
mod scores;
mod tiling;
mod work;

use super::TiledBlock;
use super::main_loop::{Forward, MainLoop, Needs};
use crate::gpu::parts::TileShape;
pub(super) use backward::BackwardTiling;
pub(super) use tiling::Tiling;

impl TiledBlock for Tiling {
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
        Tiling::threads(*self)
    }

    fn blocks_per_multiprocessor(&self) -> usize {
        Tiling::blocks_per_multiprocessor(*self)
    }

    fn is_persistent(&self) -> bool {
        false
    }

    fn entry_registers(&self) -> Option<u32> {
        None
    }
}

impl MainLoop for Tiling {
    fn needs(&self) -> Needs {
        Tiling::needs(*self)
    }

    fn forward(&self, job: &Forward) {
        match job.op.gives_scores() {
            true => scores::kernel(job, *self),
            false => forward::kernel(job, *self),
        }
    }
}
