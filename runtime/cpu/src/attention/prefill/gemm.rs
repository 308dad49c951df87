//! The register-blocked matrix product that gives both the scores and the weighted values.
//!
//! With 32 registers it takes two strips at a time, so that each broadcast word serves four
//! multiply-adds. The bits are those of a product for each strip, so it does not matter how a task's
//! strips pair up.
#![allow(unsafe_code)]

use std::ops::Range;

use super::words::{Vector, Words};
use crate::attention::matrix::Matrix;
use crate::attention::prefetch::Prefetcher;
use crate::simd::{Lanes, Simd, prefetch, vectorised};

/// The steps of scores that are summed at a time. So much of two strips stays in the first-level
/// cache.
const MAX_STEPS: usize = 64;

/// A strip times a panel. The strip and the result are column-major, with columns of two vectors.
/// Each *step* of the sum takes one column of the strip, and broadcasts words of the panel.
pub(in crate::attention) struct Gemm<'a> {
    pub kind: GemmKind<'a>,
    pub strip: &'a [f32],
    pub panel: Matrix<'a>,
    /// It has an even number of columns.
    pub result: &'a mut [f32],
}

#[derive(Clone, Copy)]
pub(in crate::attention) enum GemmKind<'a> {
    /// `result = strip * panel^T * scale`.
    Scores { scale: f32 },
    /// `result += strip * panel^T`.
    Gradients,
    /// `result = result * rescale + strip * panel`, with a factor for each row.
    Values { rescale: &'a [f32] },
}

/// The distances in the panel to the word for the next column of the result, and for the next step.
#[derive(Clone, Copy)]
struct PanelStrides {
    column: usize,
    step: usize,
}

/// Products that have one kind, one size and one panel.
pub(in crate::attention) enum Gemms<'a> {
    One(Gemm<'a>),
    Two([Gemm<'a>; 2]),
}

/// A column of each of some strips.
type Columns<W, const STRIPS: usize> = [[Vector<W>; 2]; STRIPS];

/// [`Gemms`] that share the registers.
struct Products<'a, W, const STRIPS: usize> {
    words: W,
    gemms: [Gemm<'a>; STRIPS],
    prefetcher: &'a mut Prefetcher,
}

impl<'a> Gemms<'a> {
    pub(super) fn run<W: Words>(self, words: W, prefetcher: &mut Prefetcher) {
        if const { W::Simd::REGISTERS >= 32 }
            && let Gemms::Two(both) = self
        {
            return vectorised!(words, multiply(words, both, prefetcher));
        }
        self.run_in_turn(words, prefetcher);
    }

    pub(super) fn run_in_turn<W: Words>(self, words: W, prefetcher: &mut Prefetcher) {
        for gemm in self.into_each() {
            let prefetcher = &mut *prefetcher;
            vectorised!(words, multiply(words, [gemm], prefetcher));
        }
    }

    pub(super) fn into_each(self) -> impl Iterator<Item = Gemm<'a>> {
        let (first, second) = match self {
            Gemms::One(only) => (only, None),
            Gemms::Two([first, second]) => (first, Some(second)),
        };
        std::iter::once(first).chain(second)
    }
}

#[inline(always)]
fn multiply<'a, W: Words, const STRIPS: usize>(
    words: W,
    gemms: [Gemm<'a>; STRIPS],
    prefetcher: &'a mut Prefetcher,
) {
    let simd = words.simd();
    let kind = gemms[0].kind;
    let pitch = gemms[0].panel.pitch;
    let mut rescales = [[simd.splat(1.0); 2]; STRIPS];
    for (factors, gemm) in rescales.iter_mut().zip(&gemms) {
        if let GemmKind::Values { rescale } = gemm.kind {
            *factors = [simd.load(rescale), simd.load(&rescale[W::Simd::LANES..])];
        }
    }
    let mut products = Products {
        words,
        gemms,
        prefetcher,
    };
    // Each order of the panel gets loops of its own, in which one stride is a constant.
    if let GemmKind::Values { .. } = kind {
        let strides = PanelStrides {
            column: 1,
            step: pitch,
        };
        return products.run(
            strides,
            usize::MAX,
            #[inline(always)]
            |strip, half, old, sum| simd.mul_add(old, rescales[strip][half], sum),
        );
    }
    let strides = PanelStrides {
        column: pitch,
        step: 1,
    };
    let scale = match kind {
        GemmKind::Scores { scale } => Some(simd.splat(scale)),
        GemmKind::Gradients | GemmKind::Values { .. } => None,
    };
    // Only a result that is overwritten can hold the sums between passes.
    let has_passes = STRIPS > 1 && scale.is_some();
    products.run(
        strides,
        if has_passes { MAX_STEPS } else { usize::MAX },
        #[inline(always)]
        |_, _, old, sum| match scale {
            Some(scale) => simd.mul(sum, scale),
            None => simd.add(old, sum),
        },
    );
}

impl<W: Words, const STRIPS: usize> Products<'_, W, STRIPS> {
    const HEIGHT: usize = 2 * W::Simd::LANES;

    /// Computes the results a few columns at a time, in passes of at most `max_steps`. `update`
    /// gives a vector of a result, from its strip, its half of a column, its old value and its sum.
    #[inline(always)]
    fn run(
        &mut self,
        strides: PanelStrides,
        max_steps: usize,
        update: impl Fn(usize, usize, Vector<W>, Vector<W>) -> Vector<W>,
    ) {
        let columns = self.gemms[0].result.len() / Self::HEIGHT;
        let steps = self.gemms[0].strip.len() / Self::HEIGHT;
        for gemm in &self.gemms {
            assert!(gemm.strip.len() >= steps * Self::HEIGHT);
            assert!(gemm.result.len() >= columns * Self::HEIGHT);
        }
        assert!(columns.is_multiple_of(2) && steps > 0);
        if columns == 0 {
            return;
        }
        let last_word = (columns - 1) * strides.column + (steps - 1) * strides.step;
        assert!(last_word < self.gemms[0].panel.data.len());

        let mut start = 0;
        while start < steps {
            let pass = start..start + max_steps.min(steps - start);
            let is_last = pass.end == steps;
            let mut column = 0;
            macro_rules! block {
                ($columns:literal) => {{
                    // SAFETY: the steps and the columns are among those that were checked above.
                    unsafe {
                        let mut sums = [[[self.words.simd().splat(0.0); 2]; STRIPS]; $columns];
                        if pass.start > 0 {
                            self.for_each_vector(
                                column,
                                &mut sums,
                                #[inline(always)]
                                |_, _, old, sum| {
                                    *sum = old;
                                    None
                                },
                            );
                        }
                        self.add_steps(strides, pass.clone(), column, &mut sums);
                        if is_last {
                            self.for_each_vector(
                                column,
                                &mut sums,
                                #[inline(always)]
                                |strip, half, old, sum| Some(update(strip, half, old, *sum)),
                            );
                        } else {
                            self.for_each_vector(
                                column,
                                &mut sums,
                                #[inline(always)]
                                |_, _, _, sum| Some(*sum),
                            );
                        }
                    }
                    column += $columns;
                }};
            }
            while column < columns {
                // The widths avoid a last block of under eight sums, whose multiply-adds would wait
                // for each other.
                match columns - column {
                    8 | 12.. if const { W::Simd::REGISTERS > 16 * STRIPS } => block!(8),
                    6 | 10.. => block!(6),
                    4.. => block!(4),
                    _ => block!(2),
                }
            }
            start = pass.end;
        }
    }

    /// Gives `visit` each vector of some columns of the results: its strip, its half of a column,
    /// its value and its sum. What `visit` returns replaces the value.
    ///
    /// # Safety
    /// Each result has the columns.
    #[inline(always)]
    unsafe fn for_each_vector<const COLUMNS: usize>(
        &mut self,
        first_column: usize,
        sums: &mut [Columns<W, STRIPS>; COLUMNS],
        visit: impl Fn(usize, usize, Vector<W>, &mut Vector<W>) -> Option<Vector<W>>,
    ) {
        for (strip, gemm) in self.gemms.iter_mut().enumerate() {
            let first = gemm.result.as_mut_ptr();
            let mut vector = first.wrapping_add(first_column.wrapping_mul(Self::HEIGHT));
            for sums in &mut *sums {
                for (half, sum) in sums[strip].iter_mut().enumerate() {
                    // SAFETY: the caller's promise.
                    unsafe {
                        if let Some(new) = visit(strip, half, self.words.simd().read(vector), sum) {
                            self.words.simd().write(vector, new);
                        }
                    }
                    vector = vector.wrapping_add(W::Simd::LANES);
                }
            }
        }
    }

    /// Adds to the sums of a few columns, which stay in registers. It prefetches a cache line every
    /// second step: a burst would stall the core until memory answers.
    ///
    /// # Safety
    /// Each strip has the steps, and the panel has their words for the columns.
    #[inline(always)]
    unsafe fn add_steps<const COLUMNS: usize>(
        &mut self,
        strides: PanelStrides,
        steps: Range<usize>,
        first_column: usize,
        sums: &mut [Columns<W, STRIPS>; COLUMNS],
    ) {
        let simd = self.words.simd();
        // Wrapping spares the loop the overflow checks of a debug build.
        let mut in_panel = (self.gemms[0].panel.data.as_ptr())
            .wrapping_add(first_column.wrapping_mul(strides.column))
            .wrapping_add(steps.start.wrapping_mul(strides.step));
        let mut in_strip = steps.start.wrapping_mul(Self::HEIGHT);
        macro_rules! step {
            () => {
                let mut rows = [[simd.splat(0.0); 2]; STRIPS];
                for (rows, gemm) in rows.iter_mut().zip(&self.gemms) {
                    // SAFETY: the caller's promise.
                    *rows = unsafe {
                        let upper = gemm.strip.as_ptr().add(in_strip);
                        [simd.read(upper), simd.read(upper.add(W::Simd::LANES))]
                    };
                }
                for (column, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: the caller's promise.
                    let word = unsafe { *in_panel.add(column.unchecked_mul(strides.column)) };
                    for (sums, rows) in sums.iter_mut().zip(rows) {
                        sums[0] = self.words.multiply_add(simd.splat(word), rows[0], sums[0]);
                        sums[1] = self.words.multiply_add(simd.splat(word), rows[1], sums[1]);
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
