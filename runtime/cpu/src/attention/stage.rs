//! Copies rows of an operand into scratch, as f32 or as pairs of bf16.

use bytemuck::cast_slice_mut;

use super::keys::Located;
use super::operands::Operand;
use crate::Level;
use crate::level::with_simd;
use crate::simd::convert::{Float, with_float};
use crate::simd::{MAX_LANES, Simd, vectorised};

/// The distance between staged rows of `words`: an odd number of cache lines, so that a column
/// spreads over the cache's sets.
pub(super) fn pitch(words: usize) -> usize {
    (words.div_ceil(MAX_LANES) | 1) * MAX_LANES
}

/// Widens the rows at `offsets`.
pub(super) fn rows(
    level: Level,
    operand: &Operand,
    offsets: impl Iterator<Item = usize>,
    to: &mut [f32],
    pitch: usize,
) {
    let (tensor, depth) = (&operand.tensor, operand.depth);
    with_simd!(level, simd => with_float!(tensor.dtype, T => vectorised!(simd, {
        for (row, offset) in offsets.enumerate() {
            T::widen(simd, tensor.elements(offset, depth), &mut to[row * pitch..][..depth]);
        }
    })));
}

/// Widens a tile's rows. An absent one is zero.
pub(super) fn widened(level: Level, operand: &Operand, at: &Located, to: &mut [f32], pitch: usize) {
    let (tensor, depth) = (&operand.tensor, operand.depth);
    with_simd!(level, simd => with_float!(tensor.dtype, T => vectorised!(simd, {
        at.for_each(operand, #[inline(always)] |key, offset| {
            let to = &mut to[key * pitch..][..depth];
            match offset {
                Some(offset) => T::widen(simd, tensor.elements(offset, depth), to),
                None => to.fill(0.0),
            }
        });
    })));
}

/// Copies one row of bf16, so that each word has two neighbouring elements.
pub(super) fn row_of_pairs(operand: &Operand, offset: Option<usize>, to: &mut [f32]) {
    let to = &mut cast_slice_mut::<f32, u16>(to)[..operand.depth];
    match offset {
        Some(offset) => to.copy_from_slice(operand.tensor.elements(offset, operand.depth)),
        None => to.fill(0),
    }
}

/// Copies a tile's rows of bf16, so that each word has the same element of two neighbouring rows.
pub(super) fn interleaved(
    level: Level,
    operand: &Operand,
    at: &Located,
    to: &mut [f32],
    pitch: usize,
) {
    let (tensor, depth) = (&operand.tensor, operand.depth);
    with_simd!(level, simd => vectorised!(simd, {
        at.for_each(operand, #[inline(always)] |key, offset| {
            let to = &mut cast_slice_mut::<f32, u32>(to)[key / 2 * pitch..][..depth];
            match (offset.map(|offset| tensor.elements::<u16>(offset, depth)), key % 2) {
                (Some(row), 0) => to.iter_mut().zip(row).for_each(|(to, &x)| *to = x.into()),
                (Some(row), _) => to.iter_mut().zip(row).for_each(|(to, &x)| *to |= u32::from(x) << 16),
                (None, 0) => to.fill(0),
                (None, _) => {}
            }
        });
    }));
}

/// Transposes `rows` by `columns`, both multiples of the lanes. Each side has its pitch.
pub(super) fn transpose(
    level: Level,
    (rows, columns): (usize, usize),
    (from, from_pitch): (&[f32], usize),
    (to, to_pitch): (&mut [f32], usize),
) {
    let lanes = level.lanes();
    with_simd!(level, simd => vectorised!(simd, {
        for row in (0..rows).step_by(lanes) {
            for column in (0..columns).step_by(lanes) {
                let to = &mut to[column * to_pitch + row..];
                simd.transpose(&from[row * from_pitch + column..], from_pitch, to, to_pitch);
            }
        }
    }));
}
