//! The backward pass with `wgmma` and TMA.
//!
//! A block *holds* some rows of two operands, and walks the tiles of the other two. Along the queries
//! it holds `k` and `v`, so its register tiles are the transposes of the forward pass's:
//!
//! | product | left | right | the result |
//! |---|---|---|---|
//! | scores | `k` | `q`, transposed | becomes the weights |
//! | `d_weights` | `v` | `d_out`, transposed | becomes `d_scores` |
//! | `d_v` | weights | `d_out` | is summed in registers |
//! | `d_k` | `d_scores` | `q` | is summed in registers |
//! | `d_q` | `d_scores`, transposed | `k` | is added to memory by TMA |
//!
//! Along the keys the sides change places, and the fourth product gives `d_q`. There is no third or fifth.
//!
//! Each of two consumers has 64 of the rows. Where the sums are too wide for that, they are *paired*:
//! they share 64 rows, and each takes half of the walked tile and then half of the sums' columns.

mod consumer;
mod exchange;
mod layout;
mod producer;
mod query_gradient;
mod statistics;
mod tiling;

use attnc_ir::Storage;

use super::protocol::WARPGROUP;
use super::roles;
use crate::gpu::arch::{BackwardJob, BackwardLoop, TiledBlock};
use crate::gpu::parts::{TileShape, Work};
use crate::gpu::ptx::Shared;
use layout::Layout;
pub(crate) use tiling::BackwardTiling;

const CONSUMERS: usize = 2;
const THREADS: usize = (1 + CONSUMERS) * WARPGROUP;

impl TiledBlock for BackwardTiling {
    fn instruction(&self) -> &'static str {
        "wgmma"
    }

    fn shape(&self) -> TileShape {
        self.shape
    }

    fn stages(&self) -> usize {
        self.stages
    }

    fn threads(&self) -> usize {
        THREADS
    }

    fn blocks_per_multiprocessor(&self) -> usize {
        1
    }

    fn is_persistent(&self) -> bool {
        true
    }

    fn entry_registers(&self) -> Option<u32> {
        Some(self.registers().entry as u32)
    }
}

impl BackwardLoop for BackwardTiling {
    fn shared_bytes(&self) -> usize {
        Layout::new(*self, Shared::origin()).end.offset
    }

    fn emit(&self, job: &BackwardJob) {
        let k = job.k;
        let layout = Layout::new(*self, k.shared_memory());
        roles::init_barriers(k, THREADS, || layout.init(k));
        let produce = |warp| producer::run(job, *self, &layout, warp);
        let consume = |warp| consumer::run(job, *self, &layout, warp);
        roles::specialise(k, self.registers(), produce, consume);
    }
}

/// Whether the walked sequence ends where its tensors do. TMA then deals with the rows past it.
fn ends_with_tensor(work: &Work) -> bool {
    work.walked_side().storage == Storage::Dense { len: None }
}
