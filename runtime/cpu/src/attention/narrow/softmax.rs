//! Online softmax on a few rows, whose keys lie along the lanes.

use super::kernels::Weights;
use super::order::{Order, blocks};
use crate::Level;
use crate::attention::output::Totals;
use crate::level::with_simd;
use crate::simd::{Lanes, MAX_LANES, Simd, math, vectorised};

/// A row's softmax so far. Each lane has a sum of its own, so that a tile crosses no lanes unless
/// it raises the top.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Running {
    sums: [f32; MAX_LANES],
    top: f32,
}

impl Running {
    pub const EMPTY: Running = Running {
        sums: [0.0; MAX_LANES],
        top: Totals::EMPTY.top,
    };

    pub fn totals(&self) -> Totals {
        Totals {
            top: self.top,
            sum: self.sums.iter().sum(),
        }
    }

    /// It gives the factor by which the earlier weights shrink, if they do.
    #[inline(always)]
    fn weigh<S: Simd>(
        &mut self,
        simd: S,
        scores: &[f32],
        weights: &mut Weights,
    ) -> Option<S::Vector> {
        let (mut most, mut sums) = (simd.splat(self.top), simd.load(&self.sums));
        for scores in scores.chunks_exact(S::LANES) {
            most = simd.max(simd.load(scores), most);
        }
        let mut shrunk = None;
        if simd.any(simd.less(simd.splat(self.top), most)) {
            let (old, mut lanes) = (self.top, [0.0; MAX_LANES]);
            simd.store(&mut lanes, most);
            self.top =
                (lanes[..S::LANES].iter()).fold(old, |top, &x| if x > top { x } else { top });
            let decay = math::weight(simd, simd.splat(old - self.top));
            (sums, shrunk) = (simd.mul(sums, decay), Some(decay));
        }
        let top = simd.splat(self.top);
        for (scores, weights) in scores
            .chunks_exact(S::LANES)
            .zip(weights.chunks_exact_mut(S::LANES))
        {
            let weight = math::weight(simd, simd.sub(simd.load(scores), top));
            sums = simd.add(sums, weight);
            simd.store(weights, weight);
        }
        simd.store(&mut self.sums, sums);
        shrunk
    }
}

/// Turns the first `keys` scores of each row into weights, and shrinks its earlier results. A head
/// has `rows` rows, whose scores are `pitch` apart.
pub(super) fn weigh(
    level: Level,
    (heads, rows, keys): (usize, usize, usize),
    (scores, pitch): (&[f32], usize),
    running: &mut [Running],
    weights: &mut [Weights],
    (results, order): (&mut [f32], Order),
) {
    let lanes = level.lanes();
    with_simd!(level, simd => vectorised!(simd, {
        for head in 0..heads {
            for block in blocks(head, rows) {
                for row in block.clone() {
                    let scores = &scores[row * pitch..][..keys];
                    let Some(decay) = running[row].weigh(simd, scores, &mut weights[row]) else {
                        continue;
                    };
                    let own = (row - block.start) * lanes;
                    for turn in results[order.span(&block)].chunks_exact_mut(block.len() * lanes) {
                        let result = &mut turn[own..];
                        simd.store(result, simd.mul(simd.load(result), decay));
                    }
                }
            }
        }
    }));
}
