//! Products that read keys and values where they are stored, with the depth along the lanes.
#![allow(unsafe_code)]

use attnc_ir::DType;

use super::MOST_KEYS;
use super::lines::{GROUP, Lines};
use super::streams::{STEP, Streams};
use crate::Level;
use crate::level::with_simd;
use crate::simd::convert::{Float, with_float};
use crate::simd::{Simd, vectorised};

/// The keys whose scores are finished together.
const FOUR: usize = 4;

/// One row's weights.
pub(super) type Weights = [f32; MOST_KEYS];

/// Calls a kernel with as many rows as there are, and the columns that then fit the registers.
macro_rules! blocked {
    ($level:expr, $kernel:ident($rows:expr; $lines:expr, $($argument:expr),*)) => {
        with_simd!($level, simd => with_float!($lines.dtype(), T => match $rows {
            1 => vectorised!(simd, $kernel::<_, T, 1, 4>(simd, $lines, $($argument),*)),
            2 => vectorised!(simd, $kernel::<_, T, 2, 4>(simd, $lines, $($argument),*)),
            3 => vectorised!(simd, $kernel::<_, T, 3, 4>(simd, $lines, $($argument),*)),
            _ if has_room(simd) => vectorised!(simd, $kernel::<_, T, 4, 4>(simd, $lines, $($argument),*)),
            _ => vectorised!(simd, $kernel::<_, T, 4, 2>(simd, $lines, $($argument),*)),
        }))
    };
}

/// Repeats a block for each line of a group. The compiler leaves a loop of this size rolled.
macro_rules! unrolled {
    ($key:ident => $body:block) => {
        unrolled!($key, $body, 0 1 2 3 4 5 6 7)
    };
    ($key:ident, $body:block, $($n:literal)*) => {
        let _: [(); GROUP] = [$({
            let $key: usize = $n;
            $body
        }),*];
    };
}

/// Whether sixteen sums fit the registers.
#[inline(always)]
fn has_room<S: Simd>(_: S) -> bool {
    S::REGISTERS > 16
}

/// Whether lines of `dtype` are read two vectors at a time, as the even elements and then the odd
/// ones. For bf16 that takes half the instructions.
#[inline(always)]
pub(super) fn unzips(dtype: DType) -> bool {
    dtype == DType::Bf16
}

/// Multiplies a block of `rows` queries by every line. The rows of `scores` are `pitch` apart.
pub(super) fn score(
    level: Level,
    lines: &Lines,
    (queries, rows): (&[f32], usize),
    scale: f32,
    scores: (&mut [f32], usize),
    ahead: &mut Streams,
) {
    blocked!(level, dots(rows; lines, queries, scale, scores, ahead));
}

/// Adds the weighted lines to a block of results.
pub(super) fn accumulate(
    level: Level,
    lines: &Lines,
    weights: &[Weights],
    results: &mut [f32],
    ahead: &mut Streams,
) {
    blocked!(level, add(weights.len(); lines, weights, results, ahead));
}

/// `N` vectors of a line, unzipped if the type and the count allow.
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

/// Multiplies `R` rows by `C` keys at a time.
#[inline(always)]
fn dots<S: Simd, T: Float, const R: usize, const C: usize>(
    simd: S,
    lines: &Lines,
    queries: &[f32],
    scale: f32,
    (scores, pitch): (&mut [f32], usize),
    ahead: &mut Streams,
) {
    let groups = lines.groups::<FOUR>();
    assert!(queries.len() == R * lines.depth() && T::DTYPE == lines.dtype());
    assert!(groups.len() * FOUR <= pitch && scores.len() / R >= pitch);
    for (group, lines) in groups.iter().enumerate() {
        let mut all = [[simd.splat(0.0); FOUR]; R];
        macro_rules! columns {
            ($first:literal) => {
                // SAFETY: a line is as long as a row of queries.
                let sums = unsafe { dot::<S, T, R, C>(simd, &lines[$first..], queries, ahead) };
                for (all, sums) in all.iter_mut().zip(sums) {
                    all[$first..][..C].copy_from_slice(&sums);
                }
            };
        }
        columns!(0);
        if C < FOUR {
            columns!(2);
        }
        for (row, sums) in all.into_iter().enumerate() {
            let first = row * pitch + group * FOUR;
            // SAFETY: `scores` has `R` rows, each with room for every group.
            let place = unsafe { scores.get_unchecked_mut(first..first + FOUR) };
            place.copy_from_slice(&simd.sums(sums).map(|sum| sum * scale));
        }
    }
}

/// Multiplies `R` rows by the first `C` lines, and leaves the lanes to be added up.
///
/// # Safety
/// Each line is as long as each of the `R` rows of `queries`.
#[inline(always)]
unsafe fn dot<S: Simd, T: Float, const R: usize, const C: usize>(
    simd: S,
    lines: &[*const u8],
    queries: &[f32],
    ahead: &mut Streams,
) -> [[S::Vector; C]; R] {
    let (mut sums, mut at) = ([[simd.splat(0.0); C]; R], 0);
    macro_rules! vectors {
        ($count:literal, $queries:expr) => {
            for n in 0..$count {
                for key in 0..C {
                    let from = lines[key].cast::<T>().wrapping_add(at);
                    // SAFETY: `at` moves through a line as the queries move through their rows.
                    let part = unsafe { read::<S, T, $count>(simd, from) };
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let query = simd.load(&$queries[(n * R + row) * S::LANES..]);
                        sums[key] = simd.mul_add(query, part[n], sums[key]);
                    }
                }
            }
            at += $count * S::LANES;
        };
    }
    let (vector, bytes) = (R * S::LANES, C * S::LANES * size_of::<T>());
    let twos = if 2 * bytes < STEP { 2 } else { 1 };
    let mut steps = queries.chunks_exact(twos * 2 * vector);
    for step in &mut steps {
        ahead.advance(twos * 2 * bytes);
        vectors!(2, step);
        if twos > 1 {
            vectors!(2, step[2 * vector..]);
        }
    }
    let mut rest = steps.remainder();
    if rest.len() >= 2 * vector {
        ahead.advance(2 * bytes);
        vectors!(2, rest);
        rest = &rest[2 * vector..];
    }
    if rest.len() >= vector {
        ahead.advance(bytes);
        vectors!(1, rest);
    }
    _ = at;
    sums
}

#[inline(always)]
fn add<S: Simd, T: Float, const R: usize, const C: usize>(
    simd: S,
    lines: &Lines,
    weights: &[Weights],
    results: &mut [f32],
    ahead: &mut Streams,
) {
    assert!(results.len() == R * lines.depth() && T::DTYPE == lines.dtype());
    let weights: &[Weights; R] = weights.first_chunk().expect("each row has its weights");
    let groups = lines.groups::<GROUP>();
    let mut first = 0;
    while first < groups.len() {
        let (end, mut at) = (groups.len().min(first + lines.batch()), 0);
        macro_rules! columns {
            ($count:tt) => {{
                let results = &mut results[at * R..][..$count * R * S::LANES];
                let mut sums = [[simd.splat(0.0); R]; $count];
                for (group, lines) in (first..).zip(&groups[first..end]) {
                    let group = group % (MOST_KEYS / GROUP);
                    let bytes = $count * S::LANES * size_of::<T>();
                    let period = (STEP / bytes).clamp(1, GROUP);
                    unrolled!(key => {
                        if key % period == 0 {
                            ahead.advance(period * bytes);
                        }
                        let line = lines[key];
                        // SAFETY: a line is as long as a row of results, which has these columns.
                        let values = unsafe { read::<S, T, $count>(simd, line.cast::<T>().add(at)) };
                        for (sums, value) in sums.iter_mut().zip(values) {
                            for (sum, weights) in sums.iter_mut().zip(weights) {
                                *sum = simd.mul_add(simd.splat(weights[group * GROUP + key]), value, *sum);
                            }
                        }
                    });
                }
                for (n, &sum) in sums.as_flattened().iter().enumerate() {
                    let result = &mut results[n * S::LANES..];
                    simd.store(result, simd.add(simd.load(result), sum));
                }
                $count * S::LANES
            }};
        }
        while at < lines.depth() {
            at += match (lines.depth() - at) / S::LANES {
                left if left >= C => columns!(C),
                2.. => columns!(2),
                _ => columns!(1),
            };
        }
        first = end;
    }
}
