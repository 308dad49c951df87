//! Online softmax: weights are relative to the largest score so far, and when that rises the
//! earlier sums shrink.

use super::{LaneStats, MergeFactors, RowMajorTile, RowStats, StripStats};
use super::{MAX_STRIP_ROWS, Weighting};
use crate::level::{Level, with_simd};
use crate::simd::{Lanes, MAX_LANES, Simd, Unrolled, vectorised};

pub(in crate::attention) struct Softmax;

impl Weighting for Softmax {
    fn weigh_strip(
        &self,
        level: Level,
        scores: &mut [f32],
        stats: &mut StripStats,
    ) -> [f32; MAX_STRIP_ROWS] {
        with_simd!(level, simd => vectorised!(simd, weigh_strip(simd, scores, stats)))
    }

    fn weigh_rows(&self, level: Level, mut tile: RowMajorTile, stats: &mut [LaneStats]) {
        with_simd!(level, simd => vectorised!(simd, {
            for (row, stats) in stats.iter_mut().enumerate() {
                let scores = tile.scores.row(row, tile.keys);
                weigh_row(simd, scores, tile.weights.row(row, tile.keys), stats);
            }
        }));
    }

    fn merge(&self, total: &mut RowStats, part: RowStats) -> Option<MergeFactors> {
        // A part that saw no key can still hold NaN, from the values of masked keys.
        (part.sum != 0.0).then(|| merge(total, part))
    }

    fn normalise(&self, stats: &mut RowStats, sink: Option<f32>) -> Option<f64> {
        let saw_a_key = stats.sum != 0.0;
        // A sink is one more key, whose value is zero.
        let rescale = sink.map_or(1.0, |max| merge(stats, RowStats { max, sum: 1.0 }).total);
        saw_a_key.then(|| rescale / stats.sum)
    }
}

fn merge(total: &mut RowStats, part: RowStats) -> MergeFactors {
    let max = total.max.max(part.max);
    let factor = |own_max: f32| (f64::from(own_max) - f64::from(max)).exp();
    let factors = MergeFactors {
        total: factor(total.max),
        part: factor(part.max),
    };
    total.max = max;
    total.sum = total.sum * factors.total + part.sum * factors.part;
    factors
}

#[inline(always)]
fn weigh_strip<S: Simd>(
    simd: S,
    scores: &mut [f32],
    stats: &mut StripStats,
) -> [f32; MAX_STRIP_ROWS] {
    let one_key = Unrolled::<S, 2>(simd);
    let two_keys = Unrolled::<S, 4>(simd);

    let old_max = one_key.load(&stats.max);
    let mut maxima = twice(old_max);
    for columns in scores.chunks_exact(4 * S::LANES) {
        maxima = two_keys.max(two_keys.load(columns), maxima);
    }
    let [even_max, odd_max] = by_key(maxima);
    let row_max = one_key.max(even_max, odd_max);
    let rescale = simd.softmax_weights(one_key.sub(old_max, row_max));

    // The more exponentials overlap the better, while the registers hold them.
    let mut tile_sum = one_key.splat(0.0);
    let mut rest = scores;
    if S::REGISTERS >= 32 {
        rest = weigh_columns::<S, 8>(simd, rest, row_max, &mut tile_sum);
    }
    weigh_columns::<S, 4>(simd, rest, row_max, &mut tile_sum);

    let row_sum = one_key.mul_add(one_key.load(&stats.sum), rescale, tile_sum);
    one_key.store(&mut stats.sum, row_sum);
    one_key.store(&mut stats.max, row_max);
    let mut factors = [0.0; MAX_STRIP_ROWS];
    one_key.store(&mut factors, rescale);
    factors
}

/// Weighs a strip's scores `N` vectors at a time, adds the weights to `sum`, and gives what is left.
#[inline(always)]
fn weigh_columns<'a, S: Simd, const N: usize>(
    simd: S,
    scores: &'a mut [f32],
    row_max: [S::Vector; 2],
    sum: &mut [S::Vector; 2],
) -> &'a mut [f32] {
    let one_key = Unrolled::<S, 2>(simd);
    let all = Unrolled::<S, N>(simd);
    let mut groups = scores.chunks_exact_mut(N * S::LANES);
    for columns in &mut groups {
        let mut shifted = all.load(columns);
        for (n, score) in shifted.iter_mut().enumerate() {
            *score = simd.sub(*score, row_max[n % 2]);
        }
        let weights = simd.softmax_weights(shifted);
        all.store(columns, weights);
        for &two_keys in weights.as_chunks().0 {
            let [even, odd] = by_key(two_keys);
            *sum = one_key.add(*sum, one_key.add(even, odd));
        }
    }
    groups.into_remainder()
}

/// The same column for each of two keys.
#[inline(always)]
fn twice<V: Copy>([upper, lower]: [V; 2]) -> [V; 4] {
    [upper, lower, upper, lower]
}

/// The column of each of two keys.
#[inline(always)]
fn by_key<V: Copy>(columns: [V; 4]) -> [[V; 2]; 2] {
    [[columns[0], columns[1]], [columns[2], columns[3]]]
}

#[inline(always)]
fn weigh_row<S: Simd>(simd: S, scores: &[f32], weights: &mut [f32], stats: &mut LaneStats) {
    let old_max = simd.splat(stats.max);
    let mut maxima = old_max;
    for scores in scores.chunks_exact(S::LANES) {
        maxima = simd.max(simd.load(scores), maxima);
    }

    let mut earlier_sums = simd.load(&stats.sums);
    stats.rescale = None;
    if simd.any(simd.less(old_max, maxima)) {
        let mut lanes = [0.0; MAX_LANES];
        simd.store(&mut lanes, maxima);
        let larger = |a: f32, &b: &f32| if b > a { b } else { a };
        stats.max = lanes[..S::LANES].iter().fold(stats.max, larger);
        let [rescale] = simd.softmax_weights([simd.sub(old_max, simd.splat(stats.max))]);
        earlier_sums = simd.mul(earlier_sums, rescale);
        simd.store(&mut lanes, rescale);
        stats.rescale = Some(lanes[0]);
    }

    let row_max = simd.splat(stats.max);
    let mut tile_sums = simd.splat(0.0);
    let four = Unrolled::<S, 4>(simd);
    let mut scores = scores.chunks_exact(4 * S::LANES);
    let mut weights = weights.chunks_exact_mut(4 * S::LANES);
    for (scores, weights) in (&mut scores).zip(&mut weights) {
        let own = simd.softmax_weights(four.sub(four.load(scores), [row_max; 4]));
        let sum = simd.add(simd.add(own[0], own[1]), simd.add(own[2], own[3]));
        tile_sums = simd.add(tile_sums, sum);
        four.store(weights, own);
    }
    let weights = weights.into_remainder().chunks_exact_mut(S::LANES);
    for (scores, weights) in scores.remainder().chunks_exact(S::LANES).zip(weights) {
        let [weight] = simd.softmax_weights([simd.sub(simd.load(scores), row_max)]);
        tile_sums = simd.add(tile_sums, weight);
        simd.store(weights, weight);
    }
    simd.store(&mut stats.sums, simd.add(earlier_sums, tile_sums));
}
