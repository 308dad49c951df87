//! Signed bytes that a product scales and rounds as it reads them, with no copy between.
//!
//! A byte times a 16-bit float is exact in f32. Call that `x`, and let `p` be `(2^k + 1) x` rounded
//! to f32. Then `p - 2^k x` is `x` rounded to `24 - k` bits, with ties to even (Veltkamp's
//! splitting). With both multiples of the factor at hand, that takes two instructions.
#![allow(unsafe_code)]

use attnc_ir::DType;

use super::scale::CHUNK_COLUMNS;
use crate::attention::pages::TileRows;
use crate::level::{Level, with_simd};
use crate::simd::convert::Widen;
use crate::simd::{Simd, vectorised};

/// How products are rounded to an operand's type.
#[derive(Clone, Copy)]
pub(super) struct Splitting {
    /// `2^k`, or zero if nothing is rounded.
    multiple: f32,
    /// With a larger factor, something could overflow.
    max_factor: f32,
}

/// One head of a tile.
pub(in crate::attention) struct ScaledTile<'a> {
    pub codes: TileRows<'a>,
    pub scaling: ScaledBytes<'a>,
}

/// Reads the rows of a [`ScaledTile`].
#[derive(Clone, Copy)]
pub(in crate::attention) struct ScaledBytes<'a> {
    /// Where the first chunk is in a row of codes.
    pub(super) first_byte: usize,
    /// The distance to the next one.
    pub(super) chunk_bytes: usize,
    pub(super) chunks: usize,
    /// `2^k + 1` times the factor of each chunk of each row, and `-2^k` times.
    pub(super) multiples: [&'a [f32]; 2],
}

impl Splitting {
    /// It gives `None` unless the products with such factors are exact.
    pub fn new(factors: DType, operand: DType) -> Option<Splitting> {
        const LARGEST_CODE: f32 = 128.0;
        let (multiple, max_factor) = match (factors, operand) {
            (_, DType::F32) => (0.0, f32::MAX),
            (DType::F16, DType::F16) => (8192.0, half::f16::MAX.to_f32() / LARGEST_CODE),
            (DType::Bf16, DType::Bf16) => (65536.0, f32::MAX / (2.0 * 65536.0 * LARGEST_CODE)),
            _ => return None,
        };
        Some(Splitting {
            multiple,
            max_factor,
        })
    }

    /// Turns factors into [`ScaledBytes::multiples`], and says whether all are small enough.
    pub fn split(self, level: Level, factors: &mut [f32], negated: &mut [f32]) -> bool {
        with_simd!(level, simd => vectorised!(simd, {
            let mut all_fit = true;
            for (factor, negated) in factors.iter_mut().zip(negated) {
                all_fit &= factor.abs() <= self.max_factor;
                *negated = *factor * -self.multiple;
                *factor -= *negated;
            }
            all_fit
        }))
    }
}

impl ScaledBytes<'_> {
    /// Whether rows of so many bytes hold `depth` codes, and so many keys have their factors.
    pub fn covers(&self, row_bytes: usize, depth: usize, keys: usize) -> bool {
        depth == self.chunks * CHUNK_COLUMNS
            && self.first_byte + (self.chunks - 1) * self.chunk_bytes + CHUNK_COLUMNS <= row_bytes
            && (self.multiples.iter()).all(|all| keys * self.chunks <= all.len())
    }

    /// `N` vectors of a key's row, from a column that is a multiple of their length.
    ///
    /// # Safety
    /// It [`ScaledBytes::covers`] the row, the key and those columns.
    #[inline(always)]
    pub unsafe fn read<S: Simd, const N: usize>(
        self,
        simd: S,
        row: *const u8,
        key: usize,
        column: usize,
    ) -> [S::Vector; N] {
        let within_chunk = if N * S::LANES < CHUNK_COLUMNS {
            column % CHUNK_COLUMNS
        } else {
            0
        };
        let mut vectors = [simd.splat(0.0); N];
        for (n, vector) in vectors.iter_mut().enumerate() {
            // SAFETY: the caller's promise, by which no offset overflows either.
            unsafe {
                let chunk = (column / CHUNK_COLUMNS).unchecked_add(n * S::LANES / CHUNK_COLUMNS);
                let bytes = (row.add(self.first_byte))
                    .add(chunk.unchecked_mul(self.chunk_bytes))
                    .add(within_chunk)
                    .add(n * S::LANES % CHUNK_COLUMNS);
                let codes = i8::read(simd, bytes.cast());
                let number = key.unchecked_mul(self.chunks).unchecked_add(chunk);
                let greater = simd.splat(*self.multiples[0].get_unchecked(number));
                let negated = simd.splat(*self.multiples[1].get_unchecked(number));
                *vector = simd.mul_add(codes, negated, simd.mul(codes, greater));
            }
        }
        vectors
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    /// Tries every code with every factor that the splitting takes.
    fn check(dtype: DType, from_bits: fn(u16) -> f32, round: fn(f32) -> f32) {
        let splitting = Splitting::new(dtype, dtype).unwrap();
        let mut taken = 0;
        for factor in (0..=u16::MAX).map(from_bits) {
            let (mut greater, mut negated) = ([factor], [0.0]);
            if !splitting.split(Level::best(), &mut greater, &mut negated) {
                continue;
            }
            taken += 1;
            for code in (i8::MIN..=i8::MAX).map(f32::from) {
                let split = code.mul_add(negated[0], code * greater[0]);
                assert_eq!(split, round(code * factor), "{code} times {factor}");
            }
        }
        assert!(taken > 40_000);
    }

    #[test]
    fn splitting_rounds_as_f16_does() {
        let from_bits = |bits| f16::from_bits(bits).to_f32();
        check(DType::F16, from_bits, |x| f16::from_f32(x).to_f32());
    }

    #[test]
    fn splitting_rounds_as_bf16_does() {
        let from_bits = |bits| bf16::from_bits(bits).to_f32();
        check(DType::Bf16, from_bits, |x| bf16::from_f32(x).to_f32());
    }
}
