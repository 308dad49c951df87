//! The loops of a product, which keep the sums of a few columns in registers.
#![allow(unsafe_code)]

use std::ops::Range;

use super::gemm::{Gemm, GemmKind};
use super::words::{Vector, Words};
use crate::attention::prefetch::Prefetcher;
use crate::simd::{Lanes, Simd, prefetch, vectorised};

/// The steps of scores that are summed at a time. So much of two strips stays in the first-level
/// cache.
const MAX_STEPS: usize = 64;

/// Some of a product's terms, for some of its result.
#[derive(Clone)]
pub(super) struct Part {
    /// Of the strips: 0 for the upper one.
    pub first_half: usize,
    /// They are even in number.
    pub columns: Range<usize>,
    pub steps: Range<usize>,
    /// Whether it is the one that applies the factors of [`GemmKind::Values`].
    pub rescales: bool,
}

/// The distances in the panel to the word for the next column of the result, and for the next step.
#[derive(Clone, Copy)]
struct PanelStrides {
    column: usize,
    step: usize,
}

/// Some halves of a column of each of some strips.
type Column<W, const STRIPS: usize, const HALVES: usize> = [[Vector<W>; HALVES]; STRIPS];

/// Where a [`Part`] starts in each operand.
struct Operands<'a, W, const STRIPS: usize, const HALVES: usize> {
    words: W,
    strips: [*const f32; STRIPS],
    results: [*mut f32; STRIPS],
    panel: *const f32,
    strides: PanelStrides,
    columns: usize,
    steps: usize,
    prefetcher: &'a mut Prefetcher,
}

/// Computes a part of products that have one kind and one panel, for `HALVES` halves of each strip.
pub(super) fn multiply<W: Words, const STRIPS: usize, const HALVES: usize>(
    words: W,
    gemms: &mut [Gemm; STRIPS],
    part: Part,
    prefetcher: &mut Prefetcher,
) {
    let simd = words.simd();
    let pitch = gemms[0].panel.pitch;
    // Each order of the panel gets loops of its own, in which one stride is a constant.
    let scale = match gemms[0].kind {
        GemmKind::Scores { scale } => Some(scale),
        GemmKind::Gradients => None,
        GemmKind::Values { .. } => {
            return vectorised!(words, {
                let factors = rescale_factors::<W, STRIPS, HALVES>(words, gemms, &part);
                let strides = PanelStrides {
                    column: 1,
                    step: pitch,
                };
                Operands::<W, STRIPS, HALVES>::new(words, gemms, part, strides, prefetcher).run(
                    usize::MAX,
                    #[inline(always)]
                    |strip, half, old, sum| simd.mul_add(old, factors[strip][half], sum),
                );
            });
        }
    };
    // Only a result that is overwritten can hold the sums between passes.
    let max_steps = if STRIPS > 1 && scale.is_some() {
        MAX_STEPS
    } else {
        usize::MAX
    };
    vectorised!(words, {
        let strides = PanelStrides {
            column: pitch,
            step: 1,
        };
        Operands::<W, STRIPS, HALVES>::new(words, gemms, part, strides, prefetcher).run(
            max_steps,
            #[inline(always)]
            |_, _, old, sum| match scale {
                Some(scale) => simd.mul(sum, simd.splat(scale)),
                None => simd.add(old, sum),
            },
        );
    });
}

#[inline(always)]
fn rescale_factors<W: Words, const STRIPS: usize, const HALVES: usize>(
    words: W,
    gemms: &[Gemm; STRIPS],
    part: &Part,
) -> Column<W, STRIPS, HALVES> {
    let mut factors = [[words.simd().splat(1.0); HALVES]; STRIPS];
    for (factors, gemm) in factors.iter_mut().zip(gemms) {
        if let (GemmKind::Values { rescale }, true) = (gemm.kind, part.rescales) {
            for (half, factor) in (part.first_half..).zip(factors) {
                *factor = words.simd().load(&rescale[half * W::Simd::LANES..]);
            }
        }
    }
    factors
}

// Wrapping arithmetic spares these loops the overflow checks of a debug build.
impl<'a, W: Words, const STRIPS: usize, const HALVES: usize> Operands<'a, W, STRIPS, HALVES> {
    const LANES: usize = W::Simd::LANES;
    const HEIGHT: usize = 2 * Self::LANES;

    /// It panics unless every operand has all of the part, which is not empty.
    #[inline(always)]
    fn new(
        words: W,
        gemms: &'a mut [Gemm; STRIPS],
        part: Part,
        strides: PanelStrides,
        prefetcher: &'a mut Prefetcher,
    ) -> Self {
        let Part { columns, steps, .. } = part;
        assert!(part.first_half + HALVES <= 2 && columns.len().is_multiple_of(2));
        let word = |column: usize, step: usize| column * strides.column + step * strides.step;
        let panel = word(columns.start, steps.start)..=word(columns.end - 1, steps.end - 1);
        let floats = |own: &Range<usize>| {
            own.start * Self::HEIGHT + part.first_half * Self::LANES..own.end * Self::HEIGHT
        };
        Operands {
            words,
            panel: gemms[0].panel.data[panel].as_ptr(),
            strips: gemms
                .each_ref()
                .map(|gemm| gemm.strip[floats(&steps)].as_ptr()),
            results: gemms
                .each_mut()
                .map(|gemm| gemm.result[floats(&columns)].as_mut_ptr()),
            strides,
            columns: columns.len(),
            steps: steps.len(),
            prefetcher,
        }
    }

    /// Computes the results in passes of at most `max_steps`. `update` gives a vector of a result,
    /// from its strip, its half, its old value and its sum.
    #[inline(always)]
    fn run(
        mut self,
        max_steps: usize,
        update: impl Fn(usize, usize, Vector<W>, Vector<W>) -> Vector<W> + Copy,
    ) {
        let mut start = 0;
        while start < self.steps {
            let pass = start..start + max_steps.min(self.steps - start);
            let mut column = 0;
            while column < self.columns {
                // SAFETY: the steps and the columns are among the part's.
                column += unsafe {
                    // The widths avoid a last block of few sums, whose multiply-adds would wait for
                    // each other.
                    match self.columns - column {
                        8 | 12.. if const { W::Simd::REGISTERS > 8 * STRIPS * HALVES } => {
                            self.block::<8>(&pass, column, update)
                        }
                        6 | 10.. => self.block::<6>(&pass, column, update),
                        4.. => self.block::<4>(&pass, column, update),
                        _ => self.block::<2>(&pass, column, update),
                    }
                };
            }
            start = pass.end;
        }
    }

    /// Takes a pass over `COLUMNS` columns, and gives that number.
    ///
    /// # Safety
    /// The part has the steps and the columns.
    #[inline(always)]
    unsafe fn block<const COLUMNS: usize>(
        &mut self,
        pass: &Range<usize>,
        first_column: usize,
        update: impl Fn(usize, usize, Vector<W>, Vector<W>) -> Vector<W>,
    ) -> usize {
        let simd = self.words.simd();
        let mut sums = [[[simd.splat(0.0); HALVES]; STRIPS]; COLUMNS];
        macro_rules! for_each_vector {
            (|$strip:ident, $half:ident, $vector:ident, $sum:ident| $body:expr) => {
                for $strip in 0..STRIPS {
                    let first =
                        self.results[$strip].wrapping_add(first_column.wrapping_mul(Self::HEIGHT));
                    for (column, sums) in sums.iter_mut().enumerate() {
                        for ($half, $sum) in sums[$strip].iter_mut().enumerate() {
                            let $vector =
                                first.wrapping_add(column * Self::HEIGHT + $half * Self::LANES);
                            $body;
                        }
                    }
                }
            };
        }
        // SAFETY: the caller's promise.
        unsafe {
            if pass.start > 0 {
                for_each_vector!(|strip, _half, vector, sum| *sum = simd.read(vector));
            }
            self.add_steps(pass, first_column, &mut sums);
            if pass.end < self.steps {
                for_each_vector!(|strip, _half, vector, sum| simd.write(vector, *sum));
            } else {
                for_each_vector!(|strip, half, vector, sum| {
                    simd.write(vector, update(strip, half, simd.read(vector), *sum))
                });
            }
        }
        COLUMNS
    }

    /// Adds to the sums. It prefetches a cache line every second step.
    ///
    /// # Safety
    /// The part has the steps and the columns.
    #[inline(always)]
    unsafe fn add_steps<const COLUMNS: usize>(
        &mut self,
        steps: &Range<usize>,
        first_column: usize,
        sums: &mut [Column<W, STRIPS, HALVES>; COLUMNS],
    ) {
        let Operands {
            words,
            strips,
            strides,
            ..
        } = *self;
        let simd = words.simd();
        let mut in_panel = (self.panel)
            .wrapping_add(first_column.wrapping_mul(strides.column))
            .wrapping_add(steps.start.wrapping_mul(strides.step));
        let mut in_strip = steps.start.wrapping_mul(Self::HEIGHT);
        macro_rules! step {
            () => {
                let mut rows = [[simd.splat(0.0); HALVES]; STRIPS];
                for (rows, strip) in rows.iter_mut().zip(strips) {
                    for (half, rows) in rows.iter_mut().enumerate() {
                        // SAFETY: the caller's promise.
                        *rows = unsafe { simd.read(strip.add(in_strip).add(half * Self::LANES)) };
                    }
                }
                for (column, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: the caller's promise.
                    let word = unsafe { *in_panel.add(column.unchecked_mul(strides.column)) };
                    for (sum, &rows) in sums.as_flattened_mut().iter_mut().zip(rows.as_flattened())
                    {
                        *sum = words.multiply_add(simd.splat(word), rows, *sum);
                    }
                }
                in_panel = in_panel.wrapping_add(strides.step);
                in_strip = in_strip.wrapping_add(Self::HEIGHT);
            };
        }
        for &line in self.prefetcher.take(steps.len() / 2) {
            prefetch(line);
            step!();
            step!();
        }
        for _ in 0..steps.len() % 2 {
            step!();
        }
    }
}
