//! Multiplies stored codes by their factors and rounds the products, in one pass.
#![allow(unsafe_code)]

use std::ops::Range;

use attnc_ir::{DType, MAX_HEAD_DIM};
use bytemuck::cast_slice;
use half::{bf16, f16};

use super::codes::{Codes, NIBBLE_BYTES};
use super::{Places, Scaling};
use crate::attention::operands::Operand;
use crate::attention::pages::TileRows;
use crate::level::{Level, with_simd};
use crate::simd::convert::{E4M3, E5M2, Float, Widen, with_float};
use crate::simd::{NibbleOrder, Simd, vectorised};

/// The columns that share a factor.
pub(super) const CHUNK_COLUMNS: usize = 32;
/// The rows from one report of progress to the next.
pub(in crate::attention) const PROGRESS_ROWS: usize = 8;
pub(super) const MAX_CHUNKS: usize = MAX_HEAD_DIM.div_ceil(CHUNK_COLUMNS);

/// One head of a tile, to be decoded.
pub(super) struct Decoding<'a> {
    pub scaling: &'a Scaling,
    pub codes: TileRows<'a>,
    /// One for each chunk of each row.
    pub factors: &'a [f32],
    pub to: &'a Operand,
    pub progress: &'a mut dyn FnMut(),
}

/// Reads the factor of each chunk of each row. `spare` has as much room as `to`.
pub(super) fn read_factors(
    level: Level,
    places: &Places,
    tile: TileRows,
    spare: &mut [f32],
    to: &mut [f32],
) {
    let Operand {
        tensor, row_stride, ..
    } = tile.operand;
    let chunks = places.indices.len();
    let offsets = &places.offsets(tile.operand)[..chunks];
    let is_contiguous = *row_stride == chunks && offsets.iter().copied().eq(0..chunks);
    let to = &mut to[..tile.keys() * chunks];
    let only_run = tile.runs().next().filter(|run| run.len == tile.keys());
    let in_place = only_run
        .and_then(|run| run.offset)
        .filter(|_| is_contiguous);
    with_simd!(level, simd => with_float!(tensor.dtype, T => vectorised!(simd, {
        if let Some(start) = in_place {
            return T::widen(simd, tensor.elements(start, to.len()), to);
        }
        let gathered = &mut bytemuck::cast_slice_mut::<f32, T>(spare)[..to.len()];
        let mut first = 0;
        for run in tile.runs() {
            let own = &mut gathered[first..][..run.len * chunks];
            first += own.len();
            let Some(start) = run.offset else {
                own.fill(bytemuck::Zeroable::zeroed());
                continue;
            };
            if is_contiguous {
                own.copy_from_slice(tensor.elements(start, own.len()));
                continue;
            }
            for (chunk, offset) in offsets.iter().enumerate() {
                let stored = tensor.elements::<T>(start + offset, (run.len - 1) * row_stride + 1);
                for row in 0..run.len {
                    own[row * chunks + chunk] = stored[row * row_stride];
                }
            }
        }
        T::widen(simd, gathered, to);
    })));
}

impl Decoding<'_> {
    pub fn run(self, level: Level) {
        with_simd!(level, simd => match self.to.tensor.dtype {
            DType::F16 => self.run_as::<_, f16>(simd),
            DType::Bf16 => self.run_as::<_, bf16>(simd),
            DType::F32 => self.run_as::<_, f32>(simd),
            other => unreachable!("an operand of {other} is not scaled"),
        });
    }

    fn run_as<S: Simd, T: Float>(mut self, simd: S) {
        macro_rules! chunks {
            ($bytes:expr, |$codes:ident, $factor:ident, $to:ident| $decode:expr) => {
                vectorised!(simd, {
                    self.for_each_chunk::<S, T>(
                        simd,
                        $bytes,
                        #[inline(always)]
                        |$codes, $factor, $to| $decode,
                    )
                })
            };
        }
        macro_rules! bytes {
            ($Code:ty, $offset:expr) => {
                chunks!(CHUNK_COLUMNS, |codes, factor, to| scale::<S, $Code, T>(
                    simd, codes, $offset, factor, to
                ))
            };
        }
        match self.scaling.codes {
            Codes::Signed => bytes!(i8, None),
            Codes::Offset(offset) => bytes!(u8, Some(offset)),
            Codes::E4M3 => bytes!(E4M3, None),
            Codes::E5M2 => bytes!(E5M2, None),
            Codes::Nibbles { levels, order } => {
                chunks!(NIBBLE_BYTES, |codes, factor, to| pick_levels(
                    simd, &levels, &order, codes, factor, to
                ))
            }
        }
    }

    /// Gives `decode` so many bytes of each chunk, its factor, and its columns of the result.
    #[inline(always)]
    fn for_each_chunk<S: Simd, T: Float>(
        &mut self,
        simd: S,
        bytes: usize,
        decode: impl Fn(&[u8], f32, &mut [T]),
    ) {
        let source = self.codes.operand;
        let columns = &self.scaling.columns[..];
        let offsets = self.scaling.code_places.offsets(source);
        let depth = self.to.depth;
        let (row_stride, row_bytes) = (source.row_stride, source.depth);
        let mut chunks = offsets.iter().zip(columns);
        assert!(
            chunks
                .all(|(at, column)| at + bytes <= source.depth && column + CHUNK_COLUMNS <= depth)
        );
        let mut first = 0;
        for run in self.codes.runs() {
            let rows = first..first + run.len;
            first = rows.end;
            let Some(offset) = run.offset else {
                self.scale_absent::<S, T>(simd, rows);
                continue;
            };
            let span = (run.len - 1) * source.row_stride + source.depth;
            let codes = source.tensor.elements::<u8>(offset, span);
            let factors = self.factors[rows.start * columns.len()..].chunks_exact(columns.len());
            self.to.tensor.write(
                rows.start * depth,
                rows.len() * depth,
                #[inline(always)]
                |to: &mut [T]| {
                    for (row, (to, factors)) in to.chunks_exact_mut(depth).zip(factors).enumerate()
                    {
                        if (rows.start + row).is_multiple_of(PROGRESS_ROWS) {
                            (self.progress)();
                        }
                        let codes = &codes[row * row_stride..][..row_bytes];
                        for ((&offset, &column), &factor) in
                            offsets.iter().zip(columns).zip(factors)
                        {
                            // SAFETY: each chunk lies within a row of codes, as asserted.
                            let codes =
                                unsafe { codes.get_unchecked(offset..offset.wrapping_add(bytes)) };
                            // SAFETY: and within a row of the result.
                            let to = unsafe {
                                to.get_unchecked_mut(column..column.wrapping_add(CHUNK_COLUMNS))
                            };
                            decode(codes, factor, to);
                        }
                    }
                },
            );
        }
    }

    /// For codes that lie outside their tensor. It is rare, and so not vectorised.
    #[inline(never)]
    fn scale_absent<S: Simd, T: Float>(&self, simd: S, rows: Range<usize>) {
        let columns = &self.scaling.columns;
        for row in rows {
            for (&column, &factor) in columns.iter().zip(&self.factors[row * columns.len()..]) {
                let products = [self.scaling.codes.of_zero() * factor; CHUNK_COLUMNS];
                let offset = row * self.to.depth + column;
                (self.to.tensor).write(offset, CHUNK_COLUMNS, |to| T::narrow(simd, &products, to));
            }
        }
    }
}

impl Places {
    /// Each chunk's place in a row of the source.
    #[inline]
    pub(super) fn offsets(&self, source: &Operand) -> [usize; MAX_CHUNKS] {
        let mut offsets = [0; MAX_CHUNKS];
        for (offset, indices) in offsets.iter_mut().zip(&self.indices) {
            *offset = source.tensor.offset_in_row(indices);
        }
        offsets
    }
}

#[inline(always)]
fn scale<S: Simd, Code: Widen, T: Float>(
    simd: S,
    bytes: &[u8],
    offset: Option<f32>,
    factor: f32,
    to: &mut [T],
) {
    for vector in 0..CHUNK_COLUMNS / S::LANES {
        let mut codes = Code::load(simd, cast_slice(&bytes[vector * S::LANES..]));
        if let Some(offset) = offset {
            codes = simd.add(codes, simd.splat(offset));
        }
        T::store(
            simd,
            &mut to[vector * S::LANES..],
            simd.mul(codes, simd.splat(factor)),
        );
    }
}

/// Scales and rounds the levels, which are fewer than the codes, and then only moves them.
#[inline(always)]
fn pick_levels<S: Simd, T: Float>(
    simd: S,
    levels: &[f32; 16],
    order: &NibbleOrder,
    bytes: &[u8],
    factor: f32,
    to: &mut [T],
) {
    let mut scaled = [T::zeroed(); 16];
    for vector in 0..16 / S::LANES {
        let products = simd.mul(simd.load(&levels[vector * S::LANES..]), simd.splat(factor));
        T::store(simd, &mut scaled[vector * S::LANES..], products);
    }
    let bytes = bytes.first_chunk().expect("a chunk has its bytes");
    let to = to.first_chunk_mut().expect("a chunk has its columns");
    simd.pick_by_nibbles(&scaled, order, bytes, to);
}
