//! Copies rows of an operand into scratch, as f32.

use super::matrix::{Matrix, MatrixMut};
use super::operands::Operand;
use super::pages::TileRows;
use crate::level::{Level, with_simd};
use crate::simd::convert::{Widen, with_float};
use crate::simd::rows::{self, Pitched, Source};
use crate::simd::{Simd, vectorised};

/// Converts the rows that start at `offsets`.
pub(super) fn rows(
    level: Level,
    operand: &Operand,
    offsets: impl IntoIterator<Item = usize>,
    mut to: MatrixMut,
) {
    let Operand { tensor, depth, .. } = operand;
    with_simd!(level, simd => with_float!(tensor.dtype, T => vectorised!(simd, {
        for (row, offset) in offsets.into_iter().enumerate() {
            T::widen(simd, tensor.elements(offset, *depth), to.row(row, *depth));
        }
    })));
}

/// Converts a tile's rows. An absent one is zero.
pub(super) fn tile(level: Level, tile: TileRows, mut to: MatrixMut) {
    let tensor = &tile.operand.tensor;
    let depth = tile.operand.depth;
    with_simd!(level, simd => with_float!(tensor.dtype, T => vectorised!(simd, {
        tile.for_each(#[inline(always)] |key, offset| match offset {
            Some(offset) => T::widen(simd, tensor.elements(offset, depth), to.row(key, depth)),
            None => to.row(key, depth).fill(0.0),
        });
    })));
}

/// Both pitches are multiples of the lanes. `from` has `to.pitch` rows, and `to` gets `from.pitch`.
pub(super) fn transpose(level: Level, from: Matrix, to: MatrixMut) {
    let starts = Pitched {
        count: to.pitch,
        pitch: from.pitch,
    };
    with_simd!(level, simd => vectorised!(simd, {
        rows::transpose(simd, Source::new(from.data), starts, from.pitch, to.data);
    }));
}

/// Gives `to` a row for each column of the operand's rows at `offsets`. Both are as many as the lanes
/// at least.
pub(super) fn columns(level: Level, operand: &Operand, offsets: &[usize], to: &mut [f32]) {
    let Operand { tensor, depth, .. } = operand;
    with_simd!(level, simd => with_float!(tensor.dtype, T => vectorised!(simd, {
        rows::transpose(simd, tensor.source::<T>(), offsets, *depth, to);
    })));
}
