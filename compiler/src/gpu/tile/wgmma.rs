//! Attention's two products with `wgmma`. Each starts one group, which the caller waits for.

use super::{Fragments, PANEL, SharedTile, Weights, mma::STEP};
use crate::gpu::ptx::{Factor, Kernel, Val, WgmmaA};

/// The rows of a warpgroup's product.
pub(crate) const ROWS: usize = 64;

/// `scores = queries . keys^T`, for one warpgroup's rows and one stage of keys.
pub(crate) fn scores(
    k: &Kernel,
    factor: Factor,
    scores: &Fragments,
    (queries, warpgroup): (SharedTile, Val<i32>),
    (keys, stage): (SharedTile, Val<i32>),
) {
    let a = Descriptor::new(k, queries, warpgroup, ROWS * PANEL);
    let b = Descriptor::new(k, keys, stage, keys.bytes());
    k.wgmma_fence();
    for depth in (0..keys.panels * PANEL).step_by(STEP) {
        let at = |tile: SharedTile| depth / PANEL * tile.rows * PANEL + depth % PANEL;
        let (a, b) = (
            WgmmaA::Descriptor(a.plus(k, at(queries))),
            b.plus(k, at(keys)),
        );
        k.wgmma(factor, &scores.flattened(), a, b, false, depth == 0);
    }
    k.commit_wgmma();
}

/// `output += weights . values`, for one stage of values.
pub(crate) fn accumulate(
    k: &Kernel,
    factor: Factor,
    output: &Fragments,
    weights: &Weights,
    (values, stage): (SharedTile, Val<i32>),
) {
    let b = Descriptor::new(k, values, stage, values.bytes());
    k.wgmma_fence();
    for (step, &a) in weights[0].iter().enumerate() {
        k.wgmma(
            factor,
            &output.flattened(),
            WgmmaA::Registers(a),
            b.plus(k, 16 * step * PANEL),
            true,
            false,
        );
    }
    k.commit_wgmma();
}

/// The low word of a matrix descriptor; the high one is the same for every tile.
#[derive(Clone, Copy)]
struct Descriptor(Val<i32>);

impl Descriptor {
    /// Addresses and distances count in units of so many bytes.
    const UNIT: usize = 16;
    /// The 128-byte swizzle, and the distance from 8 rows to the next 8.
    const HIGH: i32 = 1 << 30 | (8 * PANEL / Self::UNIT) as i32;

    /// It starts `steps` times `bytes` after `tile` does.
    fn new(k: &Kernel, tile: SharedTile, steps: Val<i32>, bytes: usize) -> Descriptor {
        let base = k.and(k.div(tile.start.base, Self::UNIT), 0x3fff);
        let address = k.mad(steps, bytes / Self::UNIT, base);
        // The distance between panels, which only a transposed factor uses.
        let leading = (tile.rows * PANEL / Self::UNIT) << 16;
        Descriptor(k.add(address, leading + tile.start.offset / Self::UNIT))
    }

    fn plus(self, k: &Kernel, bytes: usize) -> Val<i64> {
        k.join([k.add(self.0, bytes / Self::UNIT), Self::HIGH.into()])
    }
}
