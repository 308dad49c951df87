//! The ways to multiply. Each packs the operands into 32-bit words as its instruction needs them.

use attnc_ir::{DType, MAX_HEAD_DIM};
use bytemuck::cast_slice_mut;

use super::gemm::{Gemm, Gemms};
use super::panel::Panel;
use super::words::{EmulatedPairs, Floats};
use crate::attention::matrix::MatrixMut;
use crate::attention::operands::Operand;
use crate::attention::pages::TileRows;
use crate::attention::prefetch::Prefetcher;
use crate::attention::spec::Spec;
use crate::attention::stage;
use crate::attention::weighting::MAX_STRIP_ROWS;
use crate::level::{Bf16Dot, Level, with_simd};
#[cfg(target_arch = "x86_64")]
use crate::simd::{Amx, Avx512Bf16};
use crate::simd::{Simd, vectorised};

/// An absent row of bf16.
pub(in crate::attention) static ZEROS: [u16; MAX_HEAD_DIM] = [0; MAX_HEAD_DIM];

/// Both products of attention, with one kind of instruction.
pub(in crate::attention) trait Product: Send {
    /// How many elements along a product's summed axis share a word.
    fn elements_per_word(&self) -> usize;

    /// It takes keys and columns in multiples of this, and steps in multiples of its half.
    fn granule(&self) -> usize {
        2
    }

    /// Gets this thread ready to multiply.
    fn enter(&self) {}

    /// Undoes [`Product::enter`].
    fn leave(&self) {}

    /// Packs the rows of Q that start at `offsets`.
    fn pack_queries(&self, level: Level, q: &Operand, offsets: &[usize], to: MatrixMut);

    fn pack_keys(&self, level: Level, tile: TileRows, to: &mut Panel);

    fn pack_values(&self, level: Level, tile: TileRows, to: &mut Panel);

    /// Packs a strip's weights where they are.
    fn pack_weights<'a>(&self, level: Level, weights: &'a mut [f32]) -> &'a [f32];

    /// Multiplies packed operands, and prefetches meanwhile.
    fn run(&self, level: Level, gemms: Gemms, prefetcher: &mut Prefetcher);
}

impl dyn Product {
    /// Runs products that have one kind, one size and one panel.
    #[inline]
    pub fn run_all<'a>(
        &self,
        level: Level,
        mut gemms: impl Iterator<Item = Gemm<'a>>,
        prefetcher: &mut Prefetcher,
    ) {
        while let Some(first) = gemms.next() {
            let together = match gemms.next() {
                Some(second) => Gemms::Two([first, second]),
                None => Gemms::One(first),
            };
            self.run(level, together, prefetcher);
        }
    }

    /// The steps that sum over so many elements.
    pub fn steps(&self, elements: usize) -> usize {
        let words = elements.div_ceil(self.elements_per_word());
        words.next_multiple_of(self.granule() / 2)
    }
}

/// The fastest product for an attention's types. No product has a size, so none is allocated.
pub(in crate::attention) fn choose(spec: &Spec) -> Box<dyn Product> {
    let all_bf16 =
        [&spec.queries, &spec.keys, &spec.values].map(|code| code.dtype) == [DType::Bf16; 3];
    #[cfg(target_arch = "x86_64")]
    if all_bf16
        && spec.level.has_amx
        && let Some(amx) = Amx::request()
    {
        return Box::new(Bf16Product(amx));
    }
    match spec.level.bf16_dot.filter(|_| all_bf16) {
        #[cfg(target_arch = "x86_64")]
        Some(Bf16Dot::Avx512(instruction)) => Box::new(Bf16Product(instruction)),
        Some(Bf16Dot::Emulated) => Box::new(Bf16Product(EmulatedDot)),
        None => Box::new(F32Product),
    }
}

/// Converts every operand to f32, and uses multiply-adds.
struct F32Product;

impl Product for F32Product {
    fn elements_per_word(&self) -> usize {
        1
    }

    fn pack_queries(&self, level: Level, q: &Operand, offsets: &[usize], to: MatrixMut) {
        stage::rows(level, q, offsets.iter().copied(), to);
    }

    fn pack_keys(&self, level: Level, tile: TileRows, to: &mut Panel) {
        // The key that completes the last pair is masked, so any row will do for it.
        if !to.try_in_place(tile, DType::F32, tile.keys().next_multiple_of(2)) {
            stage::tile(level, tile, to.packed());
        }
    }

    fn pack_values(&self, level: Level, tile: TileRows, to: &mut Panel) {
        if !to.try_in_place(tile, DType::F32, tile.keys()) {
            stage::tile(level, tile, to.packed());
        }
    }

    fn pack_weights<'a>(&self, _: Level, weights: &'a mut [f32]) -> &'a [f32] {
        weights
    }

    fn run(&self, level: Level, gemms: Gemms, prefetcher: &mut Prefetcher) {
        with_simd!(level, simd => gemms.run(Floats(simd), prefetcher));
    }
}

/// Keeps bf16 as it is, two to a word, and uses the dot products of `D`.
struct Bf16Product<D>(D);

/// Multiplies operands whose words are pairs of bf16.
pub(super) trait PairDot: Copy + Send {
    /// See [`Product::granule`].
    const GRANULE: usize = 2;
    /// Whether it loads squares of a panel. They must be aligned, and the values' need a row for each
    /// column.
    const LOADS_SQUARES: bool = false;

    fn enter(self) {}

    fn leave(self) {}

    fn run(self, level: Level, gemms: Gemms, prefetcher: &mut Prefetcher);
}

impl<D: PairDot> Product for Bf16Product<D> {
    fn elements_per_word(&self) -> usize {
        2
    }

    fn granule(&self) -> usize {
        D::GRANULE
    }

    fn enter(&self) {
        self.0.enter();
    }

    fn leave(&self) {
        self.0.leave();
    }

    fn pack_queries(&self, _: Level, q: &Operand, offsets: &[usize], mut to: MatrixMut) {
        let words = q.depth.next_multiple_of(D::GRANULE) / 2;
        for (row, &offset) in offsets.iter().enumerate() {
            copy_bf16_row(q, Some(offset), to.row(row, words));
        }
    }

    fn pack_keys(&self, _: Level, tile: TileRows, to: &mut Panel) {
        if !D::LOADS_SQUARES && to.try_in_place(tile, DType::Bf16, tile.keys().next_multiple_of(2))
        {
            return;
        }
        let words = tile.operand.depth.div_ceil(2);
        let mut to = to.packed();
        tile.for_each(|key, offset| copy_bf16_row(tile.operand, offset, to.row(key, words)));
    }

    fn pack_values(&self, level: Level, tile: TileRows, to: &mut Panel) {
        let MatrixMut { data, pitch } = to.packed();
        let padding = tile.keys().div_ceil(2)..tile.keys().next_multiple_of(D::GRANULE) / 2;
        data[padding.start * pitch..padding.end * pitch].fill(0.0);
        let pairs = MatrixMut::new(data, pitch);
        with_simd!(level, simd => vectorised!(simd, interleave_bf16_rows(simd, tile, pairs)));
        if D::LOADS_SQUARES {
            to.transpose(level);
        }
    }

    fn pack_weights<'a>(&self, level: Level, weights: &'a mut [f32]) -> &'a [f32] {
        let unpacked = &mut *weights;
        with_simd!(level, simd => vectorised!(simd, round_to_bf16_pairs(simd, unpacked)));
        &weights[..weights.len() / 2]
    }

    fn run(&self, level: Level, gemms: Gemms, prefetcher: &mut Prefetcher) {
        self.0.run(level, gemms, prefetcher);
    }
}

#[cfg(target_arch = "x86_64")]
impl PairDot for Avx512Bf16 {
    fn run(self, _: Level, gemms: Gemms, prefetcher: &mut Prefetcher) {
        gemms.run(self, prefetcher);
    }
}

/// Does in software what the instruction does, so that any processor can test the packing.
#[derive(Clone, Copy)]
struct EmulatedDot;

impl PairDot for EmulatedDot {
    fn run(self, level: Level, gemms: Gemms, prefetcher: &mut Prefetcher) {
        with_simd!(level, simd => gemms.run_in_turn(EmulatedPairs(simd), prefetcher));
    }
}

/// Copies a row, so that each word has two neighbouring elements. An absent row is zero.
#[inline]
fn copy_bf16_row(operand: &Operand, offset: Option<usize>, to: &mut [f32]) {
    let Some(offset) = offset else {
        return to.fill(0.0);
    };
    let to = cast_slice_mut::<f32, u16>(to);
    let (own, padding) = to.split_at_mut(operand.depth);
    own.copy_from_slice(operand.tensor.elements(offset, operand.depth));
    if !padding.is_empty() {
        padding.fill(0);
    }
}

/// Copies a tile, so that each word has the same element of two neighbouring keys.
#[inline(always)]
fn interleave_bf16_rows<S: Simd>(simd: S, tile: TileRows, mut to: MatrixMut) {
    let Operand { tensor, depth, .. } = tile.operand;
    let zeros = &ZEROS[..*depth];
    let mut even = zeros;
    tile.for_each(
        #[inline(always)]
        |key, offset| {
            let row = offset.map_or(zeros, |offset| tensor.elements(offset, *depth));
            if key.is_multiple_of(2) {
                even = row;
            } else {
                interleave(simd, even, row, to.row(key / 2, *depth));
            }
        },
    );
    if tile.keys() % 2 == 1 {
        interleave(simd, even, zeros, to.row(tile.keys() / 2, *depth));
    }
}

/// Gives each word an element of both rows. The slices have one length.
#[inline(always)]
pub(in crate::attention) fn interleave<S: Simd>(
    simd: S,
    low: &[u16],
    high: &[u16],
    words: &mut [f32],
) {
    let (low, high) = (&low[..words.len()], &high[..words.len()]);
    let Some(last) = words.len().checked_sub(S::LANES) else {
        for (word, (&low, &high)) in words.iter_mut().zip(low.iter().zip(high)) {
            *word = f32::from_bits(u32::from(low) | u32::from(high) << 16);
        }
        return;
    };
    let pairs = low.chunks_exact(S::LANES).zip(high.chunks_exact(S::LANES));
    for (words, (low, high)) in words.chunks_exact_mut(S::LANES).zip(pairs) {
        simd.store(words, simd.load_pairs(low, high));
    }
    // A last vector that is not whole overlaps the one before it.
    if !last.is_multiple_of(S::LANES) {
        simd.store(
            &mut words[last..],
            simd.load_pairs(&low[last..], &high[last..]),
        );
    }
}

/// Rounds a strip's weights, and packs each two keys' columns into one, in the first half.
#[inline(always)]
fn round_to_bf16_pairs<S: Simd>(_: S, weights: &mut [f32]) {
    // This can lose a NaN with a full payload. Only a softmax gives one, and its sum is NaN too.
    let round = |x: f32| x.to_bits().wrapping_add(0x8000) & 0xffff_0000;
    let height = 2 * S::LANES;
    for pair in 0..weights.len() / (2 * height) {
        let (even, odd) = weights[pair * 2 * height..][..2 * height].split_at(height);
        let mut packed = [0.0; MAX_STRIP_ROWS];
        for row in 0..height {
            packed[row] = f32::from_bits(round(even[row]) >> 16 | round(odd[row]));
        }
        weights[pair * height..][..height].copy_from_slice(&packed[..height]);
    }
}
