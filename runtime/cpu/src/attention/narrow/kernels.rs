//! Products that read keys and values where they are stored, with the depth along the lanes.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use attnc_ir::{DType, MAX_HEAD_DIM};

use super::KEYS;
use crate::Level;
use crate::attention::keys::Located;
use crate::attention::operands::Operand;
use crate::attention::output::Totals;
use crate::level::with_simd;
use crate::simd::convert::{Float, with_float};
use crate::simd::{LINE, MAX_LANES, Simd, math, prefetch, vectorised};

/// The rows that share one read of a key.
const ROWS: usize = 4;
/// The values that are weighed together, while they are in the first-level cache.
const BATCH: usize = 16;

/// A row of zeros of any type.
static ZEROS: [f32; MAX_HEAD_DIM] = [0.0; MAX_HEAD_DIM];

/// The addresses of a tile's rows. Each is valid for `depth` elements, and the spare ones are zero.
pub(super) struct Lines<'a> {
    addresses: [*const u8; KEYS],
    count: usize,
    dtype: DType,
    depth: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Lines<'a> {
    pub fn zeros(dtype: DType, depth: usize, count: usize) -> Self {
        assert!(depth <= MAX_HEAD_DIM && count <= KEYS && dtype.bytes() <= 4);
        Lines {
            addresses: [ZEROS.as_ptr().cast(); KEYS],
            count,
            dtype,
            depth,
            borrow: PhantomData,
        }
    }

    pub fn stored(operand: &'a Operand, at: &Located, count: usize) -> Self {
        let (tensor, bytes) = (&operand.tensor, operand.tensor.dtype.bytes());
        let mut lines = Lines::zeros(tensor.dtype, operand.depth, count);
        at.for_each(operand, |key, offset| {
            if let Some(offset) = offset {
                lines.addresses[key] = tensor
                    .elements(offset * bytes, operand.depth * bytes)
                    .as_ptr();
            }
        });
        lines
    }

    pub fn staged(rows: &'a [f32], depth: usize, count: usize) -> Self {
        let mut lines = Lines::zeros(DType::F32, depth, count);
        for (key, address) in lines.addresses[..count].iter_mut().enumerate() {
            *address = rows[key * depth..][..depth].as_ptr().cast();
        }
        lines
    }

    /// Starts to fetch a line, if there is one with this number.
    #[inline(always)]
    fn prefetch(&self, key: usize) {
        if key < self.count {
            for byte in (0..self.depth * self.dtype.bytes()).step_by(LINE) {
                prefetch(self.addresses[key].wrapping_add(byte));
            }
        }
    }
}

/// The lines being read, and those that are read after them.
#[derive(Clone, Copy)]
pub(super) struct Stream<'a> {
    pub now: &'a Lines<'a>,
    pub next: &'a Lines<'a>,
}

impl Stream<'_> {
    /// Fetches what comes some way after a line. Memory's latency is why decoding needs it.
    #[inline(always)]
    fn look_past(self, key: usize) {
        const AHEAD: usize = 16;
        match (key + AHEAD).checked_sub(self.now.count) {
            None => self.now.prefetch(key + AHEAD),
            Some(key) => self.next.prefetch(key),
        }
    }
}

/// Each row of `queries` is as long as a line, and each row of `scores` has [`KEYS`] places.
pub(super) fn score(level: Level, queries: &[f32], keys: Stream, scale: f32, scores: &mut [f32]) {
    let depth = keys.now.depth;
    for (n, queries) in queries.chunks(ROWS * depth).enumerate() {
        let (scores, first) = (&mut scores[n * ROWS * KEYS..], n == 0);
        with_simd!(level, simd => with_float!(keys.now.dtype, T => vectorised!(simd, {
            match queries.len() / depth {
                1 => dots::<_, T, 1, 4>(simd, queries, keys, first, scale, scores),
                2 => dots::<_, T, 2, 4>(simd, queries, keys, first, scale, scores),
                3 => dots::<_, T, 3, 4>(simd, queries, keys, first, scale, scores),
                _ if has_room(simd) => dots::<_, T, 4, 4>(simd, queries, keys, first, scale, scores),
                _ => dots::<_, T, 4, 2>(simd, queries, keys, first, scale, scores),
            }
        })));
    }
}

/// Whether sixteen sums fit the registers.
#[inline(always)]
fn has_room<S: Simd>(_: S) -> bool {
    S::REGISTERS > 16
}

#[inline(always)]
fn dots<S: Simd, T: Float, const R: usize, const C: usize>(
    simd: S,
    queries: &[f32],
    keys: Stream,
    fetch: bool,
    scale: f32,
    scores: &mut [f32],
) {
    let depth = keys.now.depth;
    assert!(queries.len() == R * depth && size_of::<T>() == keys.now.dtype.bytes());
    let (scores, zero) = (&mut scores[..R * KEYS], simd.splat(0.0));
    let groups = keys.now.addresses.as_chunks::<C>().0;
    for (group, lines) in groups[..keys.now.count.div_ceil(C)].iter().enumerate() {
        if fetch {
            (0..C).for_each(|key| keys.look_past(group * C + key));
        }
        let mut sums = [[zero; C]; R];
        for at in (0..depth / S::LANES).map(|n| n * S::LANES) {
            for key in 0..C {
                // SAFETY: a line and a row of queries each have `depth` elements.
                unsafe {
                    let key_part = T::read(simd, lines[key].cast::<T>().add(at));
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let query = simd.read(queries.as_ptr().add(row * depth).add(at));
                        sums[key] = simd.mul_add(query, key_part, sums[key]);
                    }
                }
            }
        }
        for (n, four) in sums.as_flattened().as_chunks::<4>().0.iter().enumerate() {
            let totals = simd.sums(*four).map(|total| total * scale);
            for (row, totals) in (n * 4 / C..).zip(totals.chunks(C)) {
                scores[row * KEYS + group * C..][..C].copy_from_slice(totals);
            }
        }
    }
}

/// Turns one row's scores, whole vectors of them, into weights, and shrinks its earlier `results`.
pub(super) fn weigh(level: Level, totals: &mut Totals, scores: &mut [f32], results: &mut [f32]) {
    with_simd!(level, simd => vectorised!(simd, weigh_with(simd, totals, scores, results)));
}

#[inline(always)]
fn weigh_with<S: Simd>(simd: S, totals: &mut Totals, scores: &mut [f32], results: &mut [f32]) {
    let (mut most, mut lanes) = (simd.splat(totals.top), [0.0; MAX_LANES]);
    for scores in scores.chunks_exact(S::LANES) {
        most = simd.max(simd.load(scores), most);
    }
    simd.store(&mut lanes, most);
    let top = (lanes[..S::LANES].iter()).fold(totals.top, |top, &x| if x > top { x } else { top });
    if top > totals.top {
        simd.store(&mut lanes, math::weight(simd, simd.splat(totals.top - top)));
        results.iter_mut().for_each(|result| *result *= lanes[0]);
        (totals.top, totals.sum) = (top, totals.sum * lanes[0]);
    }
    let mut sum = simd.splat(0.0);
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weight = math::weight(simd, simd.sub(simd.load(scores), simd.splat(top)));
        sum = simd.add(sum, weight);
        simd.store(scores, weight);
    }
    totals.sum += simd.sums([sum; 4])[0];
}

/// Adds the weighted values to each row of `results`, which is as long as a line.
pub(super) fn accumulate(level: Level, weights: &[f32], values: Stream, results: &mut [f32]) {
    let depth = values.now.depth;
    for (n, results) in results.chunks_mut(ROWS * depth).enumerate() {
        let (weights, first) = (&weights[n * ROWS * KEYS..], n == 0);
        with_simd!(level, simd => with_float!(values.now.dtype, T => vectorised!(simd, {
            match results.len() / depth {
                1 => add::<_, T, 1, 4>(simd, weights, values, first, results),
                2 => add::<_, T, 2, 4>(simd, weights, values, first, results),
                3 => add::<_, T, 3, 4>(simd, weights, values, first, results),
                _ if has_room(simd) => add::<_, T, 4, 4>(simd, weights, values, first, results),
                _ => add::<_, T, 4, 2>(simd, weights, values, first, results),
            }
        })));
    }
}

#[inline(always)]
fn add<S: Simd, T: Float, const R: usize, const C: usize>(
    simd: S,
    weights: &[f32],
    values: Stream,
    fetch: bool,
    results: &mut [f32],
) {
    let Lines { depth, count, .. } = *values.now;
    let vectors = depth / S::LANES;
    for first in (0..count).step_by(BATCH) {
        let keys = first..count.min(first + BATCH);
        let passes = vectors / C + vectors % C;
        let (mut vector, mut ahead) = (0, keys.clone());
        while vector < vectors {
            if fetch {
                (ahead.by_ref().take(BATCH.div_ceil(passes))).for_each(|key| values.look_past(key));
            }
            let (at, keys) = (vector * S::LANES, keys.clone());
            vector += match vectors - vector >= C {
                true => add_columns::<S, T, R, C>(simd, weights, values.now, keys, at, results),
                false => add_columns::<S, T, R, 1>(simd, weights, values.now, keys, at, results),
            };
        }
    }
}

/// Works on `C` vectors of each row, from column `at`.
#[inline(always)]
fn add_columns<S: Simd, T: Float, const R: usize, const C: usize>(
    simd: S,
    weights: &[f32],
    values: &Lines,
    keys: std::ops::Range<usize>,
    at: usize,
    results: &mut [f32],
) -> usize {
    let depth = values.depth;
    assert!(at + C * S::LANES <= depth && size_of::<T>() == values.dtype.bytes());
    assert!(keys.end <= KEYS && weights.len() >= R * KEYS);
    let mut sums = [[simd.splat(0.0); C]; R];
    for key in keys {
        for column in 0..C {
            let line = values.addresses[key].cast::<T>();
            // SAFETY: a line has `depth` elements, and these columns lie within that.
            let value = unsafe { T::read(simd, line.add(at).add(column * S::LANES)) };
            for (row, sums) in sums.iter_mut().enumerate() {
                let weight = simd.splat(weights[row * KEYS + key]);
                sums[column] = simd.mul_add(weight, value, sums[column]);
            }
        }
    }
    for (row, sums) in sums.iter().enumerate() {
        let results = &mut results[row * depth + at..][..C * S::LANES];
        for (&sum, result) in sums.iter().zip(results.chunks_exact_mut(S::LANES)) {
            simd.store(result, simd.add(simd.load(result), sum));
        }
    }
    C
}
