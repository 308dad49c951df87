//! A ring of shared tiles between a producer and consumers, guarded by mbarriers.

use super::SharedTile;
use crate::gpu::ptx::{Kernel, Shared, Val};

/// Each stage has a barrier that says it is full, one that says it is empty, and a word that the
/// producer passes along with the tile.
#[derive(Clone, Copy)]
pub(crate) struct Ring {
    pub tile: SharedTile,
    pub stages: usize,
    /// [`Ring::CONTROL_BYTES`] for each stage.
    pub control: Shared,
}

/// How far one side has come round a ring.
#[derive(Clone, Copy)]
pub(crate) struct Cursor {
    passed: Val<i32>,
    stages: usize,
}

impl Ring {
    pub const CONTROL_BYTES: usize = 32;
    const FULL: usize = 0;
    const EMPTY: usize = 8;
    const MESSAGE: usize = 16;

    /// One thread fills a stage, and one thread of each consuming warp releases it.
    pub fn init(self, k: &Kernel, consuming_warps: usize) {
        for stage in 0..self.stages {
            let control = self.control.plus(stage * Self::CONTROL_BYTES);
            k.init_mbarrier(control.plus(Self::FULL), 1);
            k.init_mbarrier(control.plus(Self::EMPTY), consuming_warps);
        }
    }

    pub fn tile(self, k: &Kernel, at: Cursor) -> SharedTile {
        self.tile.stage(k, at.stage(k))
    }

    /// The barrier that the producer completes.
    pub fn full(self, k: &Kernel, at: Cursor) -> Shared {
        self.field(k, at, Self::FULL)
    }

    /// The producer waits until the stage may be overwritten; at once on the first lap.
    pub fn acquire(self, k: &Kernel, at: Cursor) {
        k.wait_mbarrier(self.field(k, at, Self::EMPTY), k.xor(at.parity(k), 1));
    }

    /// The producer sets the stage's word, before it completes the barrier.
    pub fn send(self, k: &Kernel, at: Cursor, message: Val<i32>) {
        k.store_shared(self.field(k, at, Self::MESSAGE), &[message]);
    }

    /// A consumer waits until the stage is full.
    pub fn wait(self, k: &Kernel, at: Cursor) {
        k.wait_mbarrier(self.full(k, at), at.parity(k));
    }

    /// The stage's word, between the wait and the release.
    pub fn receive(self, k: &Kernel, at: Cursor) -> Val<i32> {
        k.broadcast(k.load_shared(self.field(k, at, Self::MESSAGE), 4)[0], 0)
    }

    /// A consuming warp is done with the stage.
    pub fn release(self, k: &Kernel, at: Cursor) {
        k.sync_warp();
        k.arrive_mbarrier(self.field(k, at, Self::EMPTY), k.eq(k.lane(), 0));
    }

    fn field(self, k: &Kernel, at: Cursor, offset: usize) -> Shared {
        let base = k.mad(at.stage(k), Self::CONTROL_BYTES, self.control.base);
        Shared {
            base,
            ..self.control.plus(offset)
        }
    }
}

impl Cursor {
    pub fn new(k: &Kernel, ring: Ring) -> Cursor {
        Cursor {
            passed: k.variable(0),
            stages: ring.stages,
        }
    }

    /// A stage further.
    pub fn following(self, k: &Kernel) -> Cursor {
        Cursor {
            passed: k.add(self.passed, 1),
            ..self
        }
    }

    pub fn advance(self, k: &Kernel) {
        k.set(self.passed, self.following(k).passed);
    }

    pub fn stage(self, k: &Kernel) -> Val<i32> {
        k.rem(self.passed, self.stages)
    }

    fn parity(self, k: &Kernel) -> Val<i32> {
        k.rem(k.div(self.passed, self.stages), 2)
    }
}
