//! The matrix product that gives both the scores and the weighted values.
//!
//! With 32 registers it takes two strips at a time, so that each broadcast word serves four
//! multiply-adds. The bits are those of a product for each strip, so it does not matter how a task's
//! strips pair up.

use std::ops::Range;

use super::registers::{Part, multiply};
use super::words::Words;
use crate::attention::matrix::Matrix;
use crate::attention::prefetch::Prefetcher;
use crate::simd::Simd;

/// A strip times a panel. The strip and the result are column-major, with columns of two vectors.
/// Each *step* of the sum takes one column of the strip, and broadcasts words of the panel.
pub(in crate::attention) struct Gemm<'a> {
    pub kind: GemmKind<'a>,
    pub strip: &'a [f32],
    pub panel: Matrix<'a>,
    /// It has an even number of columns.
    pub result: &'a mut [f32],
    /// The panel's rows that both halves of the strip need. The lower half may skip those before
    /// them, and the upper half those after. For scores, both ends are even, and what is skipped
    /// keeps its old contents for the range mask to overwrite.
    pub shared: Range<usize>,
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

/// Products that have one kind, one size and one panel.
pub(in crate::attention) enum Gemms<'a> {
    One(Gemm<'a>),
    Two([Gemm<'a>; 2]),
}

impl<'a> Gemms<'a> {
    pub(super) fn run<W: Words>(self, words: W, prefetcher: &mut Prefetcher) {
        if const { W::Simd::REGISTERS >= 32 }
            && let Gemms::Two(mut both) = self
        {
            let whole = both[0].whole::<W::Simd>();
            return multiply::<W, 2, 2>(words, &mut both, whole, prefetcher);
        }
        self.run_in_turn(words, prefetcher);
    }

    pub(super) fn run_in_turn<W: Words>(self, words: W, prefetcher: &mut Prefetcher) {
        for gemm in self.into_each() {
            let [upper, both, lower] = gemm.parts::<W::Simd>();
            let gemms = &mut [gemm];
            if let Some(part) = both {
                multiply::<W, 1, 2>(words, gemms, part, prefetcher);
            }
            for part in [upper, lower].into_iter().flatten() {
                multiply::<W, 1, 1>(words, gemms, part, prefetcher);
            }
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

impl Gemm<'_> {
    /// For [`Gemm::shared`], if nothing may be skipped.
    pub const ALL_SHARED: Range<usize> = 0..usize::MAX;

    fn whole<S: Simd>(&self) -> Part {
        Part {
            first_half: 0,
            columns: 0..self.result.len() / (2 * S::LANES),
            steps: 0..self.strip.len() / (2 * S::LANES),
            rescales: true,
        }
    }

    /// What the upper half needs alone, what both need, and what the lower half needs alone.
    fn parts<S: Simd>(&self) -> [Option<Part>; 3] {
        let whole = self.whole::<S>();
        let is_for_values = matches!(self.kind, GemmKind::Values { .. });
        let end = if is_for_values {
            whole.steps.end
        } else {
            whole.columns.end
        };
        let shared = self.shared.start.min(end)..self.shared.end.min(end);
        let part = |first_half, rows: Range<usize>, rescales| {
            let mut part = Part {
                first_half,
                rescales,
                ..whole.clone()
            };
            if is_for_values {
                part.steps = rows;
            } else {
                part.columns = rows;
            }
            (!part.steps.is_empty() && !part.columns.is_empty()).then_some(part)
        };
        // A half that no part has sees no key, so its factors are 1.
        [
            part(0, 0..shared.start, shared.is_empty()),
            part(0, shared.clone(), true),
            part(1, shared.end..end, shared.is_empty()),
        ]
    }
}
