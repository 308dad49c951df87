//! Online softmax on a strip. Each key's scores are a line of two vectors, so nothing crosses lanes.

use crate::Level;
use crate::level::with_simd;
use crate::simd::{Abreast, Lanes, MAX_LANES, Simd, math, vectorised};

/// The most rows in a strip.
pub(super) const MAX_STRIP: usize = 2 * MAX_LANES;

/// Removes the keys outside each row's range. `start` is the first line's key.
pub(super) fn cut(level: Level, first: &[usize], end: &[usize], start: usize, scores: &mut [f32]) {
    with_simd!(level, simd => vectorised!(simd, cut_with(simd, first, end, start, scores)));
}

#[inline(always)]
fn cut_with<S: Simd>(simd: S, first: &[usize], end: &[usize], start: usize, scores: &mut [f32]) {
    let mut bounds = [[0.0; MAX_STRIP]; 2];
    for (bounds, keys) in bounds.iter_mut().zip([first, end]) {
        for (bound, &key) in bounds.iter_mut().zip(&keys[..2 * S::LANES]) {
            *bound = (key as i32).wrapping_sub(start as i32) as f32;
        }
    }
    let (removed, mut key) = (simd.splat(f32::NEG_INFINITY), simd.splat(0.0));
    for line in scores.chunks_exact_mut(2 * S::LANES) {
        for at in [0, S::LANES] {
            let (first, end) = (simd.load(&bounds[0][at..]), simd.load(&bounds[1][at..]));
            let score = simd.select(simd.less(key, end), simd.load(&line[at..]), removed);
            simd.store(
                &mut line[at..],
                simd.select(simd.less(key, first), removed, score),
            );
        }
        key = simd.add(key, simd.splat(1.0));
    }
}

/// Turns an even number of lines into weights, and updates the rows' tops and sums. It gives the
/// factor by which the earlier weights shrink.
pub(super) fn weigh(
    level: Level,
    tops: &mut [f32],
    sums: &mut [f32],
    scores: &mut [f32],
) -> [f32; MAX_STRIP] {
    with_simd!(level, simd => vectorised!(simd, weigh_with(simd, tops, sums, scores)))
}

#[inline(always)]
fn weigh_with<S: Simd>(
    simd: S,
    tops: &mut [f32],
    sums: &mut [f32],
    scores: &mut [f32],
) -> [f32; MAX_STRIP] {
    let (two, four) = (Abreast::<S, 2>(simd), Abreast::<S, 4>(simd));
    let old = two.load(tops);
    let mut most = [old[0], old[1], old[0], old[1]];
    for lines in scores.chunks_exact(4 * S::LANES) {
        most = four.max(four.load(lines), most);
    }
    let top = two.max([most[0], most[1]], [most[2], most[3]]);
    let decay = math::weight(two, two.sub(old, top));
    let (twice, mut added) = ([top[0], top[1], top[0], top[1]], two.splat(0.0));
    for lines in scores.chunks_exact_mut(4 * S::LANES) {
        let weights @ [a, b, c, d] = math::weight(four, four.sub(four.load(lines), twice));
        added = two.add(added, two.add([a, b], [c, d]));
        four.store(lines, weights);
    }
    let mut decays = [0.0; MAX_STRIP];
    two.store(sums, two.mul_add(two.load(sums), decay, added));
    two.store(tops, top);
    two.store(&mut decays, decay);
    decays
}

/// Rounds the weights to bf16, and packs each two lines into one.
pub(super) fn pair(level: Level, weights: &[f32], pairs: &mut [f32]) {
    with_simd!(level, simd => vectorised!(simd, pair_with(simd, weights, pairs)));
}

#[inline(always)]
fn pair_with<S: Simd>(_: S, weights: &[f32], pairs: &mut [f32]) {
    let width = 2 * S::LANES;
    // A weight is at most 1. If it is NaN, so is its row's sum, whatever the rounding makes of it.
    let round = |x: f32| x.to_bits().wrapping_add(0x8000);
    for (lines, pairs) in weights
        .chunks_exact(2 * width)
        .zip(pairs.chunks_exact_mut(width))
    {
        let mut packed = [0.0; MAX_STRIP];
        for lane in 0..width {
            let (low, high) = (
                round(lines[lane]) >> 16,
                round(lines[width + lane]) & !0xffff,
            );
            packed[lane] = f32::from_bits(low | high);
        }
        pairs.copy_from_slice(&packed[..width]);
    }
}
