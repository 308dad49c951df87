//! The one form that all five products take, and how its operands are packed.
//!
//! Each is a strip times the transpose of a panel, as the forward pass's scores are. Both hold
//! 32-bit *words*: a float, or two bf16 along the axis that is summed.

use crate::attention::matrix::{Matrix, MatrixMut};
use crate::attention::operands::Operand;
use crate::attention::prefetch::Prefetcher;
use crate::attention::prefill::blocks::Blocking;
use crate::attention::prefill::gemm::{Gemm, GemmKind};
use crate::attention::prefill::product::{self, Product};
use crate::attention::spec::Spec;
use crate::attention::stage;
use crate::level::{Level, with_simd};
use crate::simd::{MAX_LANES, Simd, vectorised};

/// The fastest way to multiply an attention's type.
pub(super) struct Multiplier {
    pub level: Level,
    pub blocking: Blocking,
    pub elements_per_word: usize,
    pub product: Box<dyn Product>,
}

/// A strip, and where its product with a panel goes.
pub(super) struct Part<'a> {
    pub strip: &'a [f32],
    pub result: &'a mut [f32],
}

/// The room that a row of an operand takes.
#[derive(Clone, Copy)]
pub(super) struct RowSize {
    /// Its elements, in whole granules.
    pub columns: usize,
    /// Its words, if they are packed along the row.
    pub words: usize,
    /// How many strip heights hold its elements.
    pub chunks: usize,
}

impl Multiplier {
    pub fn new(spec: &Spec) -> Multiplier {
        let product = product::choose(spec);
        Multiplier {
            level: spec.level,
            blocking: Blocking {
                strip_rows: 2 * spec.level.lanes(),
                granule: product.granule(),
            },
            elements_per_word: product.elements_per_word(),
            product,
        }
    }

    /// Multiplies each part's strip by the panel. The parts have one size.
    pub fn run<'a>(
        &self,
        kind: GemmKind<'a>,
        parts: impl Iterator<Item = Part<'a>>,
        panel: Matrix<'a>,
        prefetcher: &mut Prefetcher,
    ) {
        let gemms = parts.map(|Part { strip, result }| Gemm {
            kind,
            strip,
            panel,
            result,
            shared: Gemm::ALL_SHARED,
        });
        self.product.run_all(self.level, gemms, prefetcher);
    }

    pub fn row_size(&self, depth: usize) -> RowSize {
        let columns = depth.next_multiple_of(self.blocking.granule);
        RowSize {
            columns,
            words: columns / self.elements_per_word,
            chunks: depth.div_ceil(self.blocking.strip_rows),
        }
    }

    /// Packs the rows at `offsets` for a sum along each. Any further rows of `to` become zeros.
    pub fn pack_along(&self, operand: &Operand, offsets: &[usize], to: MatrixMut) {
        to.data[offsets.len() * to.pitch..].fill(0.0);
        self.product.pack_queries(self.level, operand, offsets, to);
    }

    /// Packs rows of bf16 for a sum across them: each word has an element of two rows that are
    /// `distance` apart. Rows that `offsets` lacks are zeros.
    pub fn pack_across(
        &self,
        operand: &Operand,
        offsets: &[usize],
        distance: usize,
        to: MatrixMut,
    ) {
        let zeros = &product::ZEROS[..operand.depth];
        with_simd!(self.level, simd => vectorised!(simd, {
            for (number, words) in to.data.chunks_exact_mut(to.pitch).enumerate() {
                let first = 2 * number - (number & (distance - 1));
                let row = |row: usize| match offsets.get(row) {
                    Some(&offset) => operand.tensor.elements::<u16>(offset, operand.depth),
                    None => zeros,
                };
                product::interleave(simd, row(first), row(first + distance), &mut words[..operand.depth]);
            }
        }));
    }

    /// Packs a block for a sum over its keys, where it is.
    pub fn pack_for_keys<'a>(&self, block: &'a mut [f32]) -> &'a [f32] {
        self.product.pack_weights(self.level, block)
    }

    /// Packs a block for a sum over its rows. `to` has a row for each key. A word of bf16 pairs a
    /// strip's row with the one that is a vector below it.
    pub fn pack_for_rows(&self, block: &[f32], to: MatrixMut) {
        let is_paired = self.elements_per_word == 2;
        with_simd!(self.level, simd => vectorised!(simd, pack_for_rows(simd, block, is_paired, to)));
    }

    pub fn transpose(&self, from: Matrix, to: MatrixMut) {
        stage::transpose(self.level, from, to);
    }
}

/// The distance between rows of so many words: an odd number of cache lines, so that a column
/// spreads over the cache's sets.
pub(super) fn pitch_of(words: usize) -> usize {
    (words.div_ceil(MAX_LANES) | 1) * MAX_LANES
}

#[inline(always)]
fn pack_for_rows<S: Simd>(simd: S, block: &[f32], is_paired: bool, to: MatrixMut) {
    let keys = block
        .chunks_exact(2 * S::LANES)
        .zip(to.data.chunks_mut(to.pitch));
    if !is_paired {
        for (column, to) in keys {
            to[..2 * S::LANES].copy_from_slice(column);
        }
        return;
    }
    for (column, to) in keys {
        let (upper, lower) = column.split_at(S::LANES);
        let mut words = [0.0; MAX_LANES];
        for lane in 0..S::LANES {
            let pair = rounded_bits(upper[lane]) >> 16 | rounded_bits(lower[lane]) & 0xffff_0000;
            words[lane] = f32::from_bits(pair);
        }
        simd.store(to, simd.load(&words));
    }
}

/// Its high half is the nearest bf16.
#[inline(always)]
fn rounded_bits(x: f32) -> u32 {
    // Rounding could carry a NaN's payload into its sign.
    let half = if x.is_nan() { 0 } else { 0x8000 };
    x.to_bits().wrapping_add(half)
}
