//! Products that read keys and values where they are stored, with the depth along the lanes.
#![allow(unsafe_code)]

use std::ops::Range;

use attnc_ir::DType;

use super::lines::Lines;
use crate::Level;
use crate::attention::output::Totals;
use crate::attention::prefetch::Prefetcher;
use crate::level::with_simd;
use crate::simd::convert::{Float, with_float};
use crate::simd::{MAX_LANES, Simd, math, vectorised};

/// The rows that share one read of a key.
const ROWS: usize = 4;
/// The values that are weighed together, while they are in the first-level cache.
const BATCH: usize = 16;

/// One pass over a head's keys or values.
pub(super) struct Pass<'a> {
    pub level: Level,
    pub lines: &'a Lines<'a>,
    /// The distance between two rows' scores.
    pub pitch: usize,
    pub ahead: &'a mut Prefetcher,
    /// The bytes to prefetch for each line.
    pub pace: usize,
}

/// Calls a kernel with as many rows as there are, and the columns that then fit the registers.
macro_rules! blocked {
    ($pass:ident.$kernel:ident($rows:expr; $($argument:expr),*)) => {{
        let pass = &mut $pass;
        with_simd!(pass.level, simd => with_float!(pass.lines.dtype(), T => vectorised!(simd, {
            match $rows {
                1 => pass.$kernel::<_, T, 1, 4>(simd, $($argument),*),
                2 => pass.$kernel::<_, T, 2, 4>(simd, $($argument),*),
                3 => pass.$kernel::<_, T, 3, 4>(simd, $($argument),*),
                _ if has_room(simd) => pass.$kernel::<_, T, 4, 4>(simd, $($argument),*),
                _ => pass.$kernel::<_, T, 4, 2>(simd, $($argument),*),
            }
        })))
    }};
}

/// Whether lines of `dtype` are read two vectors at a time, as the even elements and then the odd
/// ones. For bf16 that takes half the instructions.
#[inline(always)]
fn unzips(dtype: DType) -> bool {
    dtype == DType::Bf16
}

/// Puts a row into the order in which lines of `dtype` are read, or `back` from it.
pub(super) fn reorder(level: Level, dtype: DType, back: bool, row: &mut [f32]) {
    let (lanes, mut old) = (level.lanes(), [0.0; 2 * MAX_LANES]);
    for new in row.chunks_exact_mut(2 * lanes).filter(|_| unzips(dtype)) {
        old[..new.len()].copy_from_slice(new);
        for natural in 0..new.len() {
            let read = natural % 2 * lanes + natural / 2;
            let (to, from) = if back {
                (natural, read)
            } else {
                (read, natural)
            };
            new[to] = old[from];
        }
    }
}

/// `N` vectors of a line, in the order of [`reorder`].
///
/// # Safety
/// `from` is valid for that many elements.
#[inline(always)]
unsafe fn read<S: Simd, T: Float, const N: usize>(simd: S, from: *const T) -> [S::Vector; N] {
    let mut vectors = [simd.splat(0.0); N];
    for (n, vector) in vectors.iter_mut().enumerate() {
        // SAFETY: the caller's promise. A vector of f32 has the bytes of two vectors of bf16.
        *vector = unsafe {
            match unzips(T::DTYPE) && N.is_multiple_of(2) {
                true => simd.halves(simd.read(from.add(n / 2 * 2 * S::LANES).cast()))[n % 2],
                false => T::read(simd, from.add(n * S::LANES)),
            }
        };
    }
    vectors
}

/// Whether sixteen sums fit the registers.
#[inline(always)]
fn has_room<S: Simd>(_: S) -> bool {
    S::REGISTERS > 16
}

impl Pass<'_> {
    /// Each row of `queries` is as long as a line.
    pub fn score(mut self, queries: &[f32], scale: f32, scores: &mut [f32]) {
        let (depth, pitch) = (self.lines.depth(), self.pitch);
        self.pace = self.pace.div_ceil(queries.len().div_ceil(ROWS * depth));
        for (queries, scores) in queries
            .chunks(ROWS * depth)
            .zip(scores.chunks_mut(ROWS * pitch))
        {
            blocked!(self.dots(queries.len() / depth; queries, scale, scores));
        }
    }

    /// Adds the weighted values to each row of `results`, which is as long as a line.
    pub fn accumulate(mut self, weights: &[f32], results: &mut [f32]) {
        let (depth, pitch) = (self.lines.depth(), self.pitch);
        self.pace = self.pace.div_ceil(results.len().div_ceil(ROWS * depth));
        for (weights, results) in weights
            .chunks(ROWS * pitch)
            .zip(results.chunks_mut(ROWS * depth))
        {
            blocked!(self.add(results.len() / depth; weights, results));
        }
    }

    /// Multiplies `R` rows by `C` keys at a time.
    #[inline(always)]
    fn dots<S: Simd, T: Float, const R: usize, const C: usize>(
        &mut self,
        simd: S,
        queries: &[f32],
        scale: f32,
        scores: &mut [f32],
    ) {
        let (depth, pitch, zero) = (self.lines.depth(), self.pitch, simd.splat(0.0));
        assert!(queries.len() == R * depth && T::DTYPE == self.lines.dtype());
        let groups = &self.lines.addresses().as_chunks::<C>().0[..self.lines.count().div_ceil(C)];
        for (group, lines) in groups.iter().enumerate() {
            self.ahead.advance(C * self.pace);
            let mut sums = [[zero; C]; R];
            let twos = if unzips(T::DTYPE) {
                depth / S::LANES / 2 * 2
            } else {
                0
            };
            // SAFETY: a line and a row of queries each have `depth` elements.
            unsafe {
                for at in (0..twos / 2).map(|n| n * 2 * S::LANES) {
                    dot_columns::<S, T, R, C, 2>(simd, lines, queries, at, &mut sums);
                }
                for at in (twos..depth / S::LANES).map(|n| n * S::LANES) {
                    dot_columns::<S, T, R, C, 1>(simd, lines, queries, at, &mut sums);
                }
            }
            for (n, four) in sums.as_flattened().as_chunks::<4>().0.iter().enumerate() {
                let totals = simd.sums(*four).map(|total| total * scale);
                for (row, totals) in (n * 4 / C..).zip(totals.chunks(C)) {
                    scores[row * pitch + group * C..][..C].copy_from_slice(totals);
                }
            }
        }
    }

    #[inline(always)]
    fn add<S: Simd, T: Float, const R: usize, const C: usize>(
        &mut self,
        simd: S,
        weights: &[f32],
        results: &mut [f32],
    ) {
        let (vectors, count) = (self.lines.depth() / S::LANES, self.lines.count());
        let pace = self.pace.div_ceil(vectors);
        for first in (0..count).step_by(BATCH) {
            let mut vector = 0;
            while vector < vectors {
                let (at, keys) = (vector * S::LANES, first..count.min(first + BATCH));
                vector += match vectors - vector {
                    left if left >= C => {
                        self.add_columns::<S, T, R, C>(simd, weights, keys, at, pace, results)
                    }
                    2.. => self.add_columns::<S, T, R, 2>(simd, weights, keys, at, pace, results),
                    _ => self.add_columns::<S, T, R, 1>(simd, weights, keys, at, pace, results),
                };
            }
        }
    }

    /// Works on `C` vectors of each of `R` rows, from column `at`.
    #[inline(always)]
    fn add_columns<S: Simd, T: Float, const R: usize, const C: usize>(
        &mut self,
        simd: S,
        weights: &[f32],
        keys: Range<usize>,
        at: usize,
        pace: usize,
        results: &mut [f32],
    ) -> usize {
        let depth = self.lines.depth();
        assert!(at + C * S::LANES <= depth && T::DTYPE == self.lines.dtype());
        let lines = &self.lines.addresses()[keys.clone()];
        let weights: [_; R] =
            std::array::from_fn(|row| &weights[row * self.pitch + keys.start..][..lines.len()]);
        self.ahead.advance(lines.len() * C * pace);
        let mut sums = [[simd.splat(0.0); C]; R];
        for (key, line) in lines.iter().enumerate() {
            // SAFETY: a line has `depth` elements, and these columns lie within that.
            let values = unsafe { read::<S, T, C>(simd, line.cast::<T>().add(at)) };
            for (column, value) in values.into_iter().enumerate() {
                for (sums, weights) in sums.iter_mut().zip(weights) {
                    sums[column] = simd.mul_add(simd.splat(weights[key]), value, sums[column]);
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
}

/// Adds `N` vectors of the depth, from column `at`, to the sums.
///
/// # Safety
/// Those columns lie within each line, and within each of the `R` rows of `queries`.
#[inline(always)]
unsafe fn dot_columns<S: Simd, T: Float, const R: usize, const C: usize, const N: usize>(
    simd: S,
    lines: &[*const u8; C],
    queries: &[f32],
    at: usize,
    sums: &mut [[S::Vector; C]; R],
) {
    // SAFETY: the caller's promise.
    unsafe {
        for n in 0..N {
            for key in 0..C {
                let part = read::<S, T, N>(simd, lines[key].cast::<T>().add(at))[n];
                for (row, sums) in sums.iter_mut().enumerate() {
                    let query = queries.as_ptr().add(row * (queries.len() / R)).add(at);
                    sums[key] = simd.mul_add(simd.read(query.add(n * S::LANES)), part, sums[key]);
                }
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
