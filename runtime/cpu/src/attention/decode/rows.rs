//! The ways in which a product reads vectors from a row of K or V.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use super::pointers::{RowFormat, RowPointers};
use crate::attention::computed::ScaledBytes;
use crate::simd::Simd;
use crate::simd::convert::Float;

/// Reads the rows of a tile.
pub(super) trait RowReader<'a>: Copy {
    /// What an element takes where it is stored.
    const BYTES: usize;

    /// It panics if the tile's rows are of another kind.
    fn of(tile: &RowPointers<'a>) -> Self;

    /// `N` vectors of a key's row, in the order that [`RowFormat::splits_even_and_odd`] says.
    ///
    /// # Safety
    /// `row` is that key's in the tile, and the columns end within its depth. They start on a
    /// multiple of their number, unless the depth is not a whole number of vectors.
    unsafe fn read<S: Simd, const N: usize>(
        self,
        simd: S,
        row: *const u8,
        key: usize,
        column: usize,
    ) -> [S::Vector; N];
}

/// Reads rows of `T`.
#[derive(Clone, Copy)]
pub(super) struct Stored<T>(PhantomData<T>);

impl<T: Float> RowReader<'_> for Stored<T> {
    const BYTES: usize = size_of::<T>();

    #[inline(always)]
    fn of(tile: &RowPointers) -> Self {
        assert!(tile.scaling().is_none() && tile.format().dtype == T::DTYPE);
        Stored(PhantomData)
    }

    #[inline(always)]
    unsafe fn read<S: Simd, const N: usize>(
        self,
        simd: S,
        row: *const u8,
        _: usize,
        column: usize,
    ) -> [S::Vector; N] {
        let from = row.cast::<T>().wrapping_add(column);
        let mut vectors = [simd.splat(0.0); N];
        for (n, vector) in vectors.iter_mut().enumerate() {
            *vector = if RowFormat::splits_even_and_odd(T::DTYPE) && N.is_multiple_of(2) {
                // SAFETY: a vector of f32 has the bytes of two of bf16, which the caller vouches for.
                let pairs = unsafe { simd.read(from.add(n / 2 * 2 * S::LANES).cast()) };
                simd.split_bf16(pairs)[n % 2]
            } else {
                // SAFETY: the caller's promise.
                unsafe { T::read(simd, from.add(n * S::LANES)) }
            };
        }
        vectors
    }
}

impl<'a> RowReader<'a> for ScaledBytes<'a> {
    const BYTES: usize = 1;

    #[inline(always)]
    fn of(tile: &RowPointers<'a>) -> Self {
        tile.scaling().expect("the rows are codes")
    }

    #[inline(always)]
    unsafe fn read<S: Simd, const N: usize>(
        self,
        simd: S,
        row: *const u8,
        key: usize,
        column: usize,
    ) -> [S::Vector; N] {
        // SAFETY: the tile's scaling covers all its rows, whose depth is whole chunks.
        unsafe { ScaledBytes::read(self, simd, row, key, column) }
    }
}
