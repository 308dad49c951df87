//! The loop for `wgmma` and TMA.
//!
//! A producer warpgroup walks the tiles and feeds pipelines in shared memory. Consumer warpgroups
//! multiply. Usually each has rows of its own ([`fold`]); where the result is too wide for one
//! warpgroup's registers, two share their rows ([`pair`]). The [`backward`] pass has the same roles.

mod backward;
mod consumer;
mod feed;
mod fold;
mod handoff;
mod layout;
mod mailbox;
mod pair;
mod producer;
mod protocol;
mod roles;
mod route;
mod tiling;
mod turn;

use super::TiledBlock;
use super::main_loop::{Forward, MainLoop, Needs};
use crate::gpu::parts::TileShape;
use crate::gpu::ptx::WARP;
pub(super) use backward::BackwardTiling;
use layout::Layout;
pub(super) use tiling::Tiling;

impl TiledBlock for Tiling {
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
        Tiling::threads(*self)
    }

    fn blocks_per_multiprocessor(&self) -> usize {
        Tiling::blocks_per_multiprocessor(*self)
    }

    fn is_persistent(&self) -> bool {
        true
    }

    fn entry_registers(&self) -> Option<u32> {
        Some(self.registers().entry as u32)
    }
}

impl MainLoop for Tiling {
    fn needs(&self) -> Needs {
        Tiling::needs(*self)
    }

    fn forward(&self, job: &Forward) {
        let k = job.k;
        let layout = Layout::new(*self, k.shared_memory());
        roles::init_barriers(k, self.threads(), || {
            layout.init(k, *self);
            layout.mailbox.init(k, self.threads() / WARP);
        });
        let produce = |warp| producer::run(job, *self, &layout, warp);
        let consume = |warp| match layout.handoff {
            Some(handoff) => pair::run(job, *self, &layout, handoff, warp),
            None => fold::run(job, *self, &layout, warp),
        };
        roles::specialise(k, self.registers(), produce, consume);
    }
}
