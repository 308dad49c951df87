//! The addresses of a tile's rows for one head.

use std::marker::PhantomData;

use attnc_ir::{DType, MAX_HEAD_DIM};

use super::MOST_KEYS;
use crate::attention::keys::Located;
use crate::attention::operands::Operand;

/// Lines are taken at most so many at a time.
pub(super) const GROUP: usize = 8;
/// The bytes from one use of a first-level cache set to the next, and its ways.
const CACHE_SPAN: usize = 4096;
const CACHE_WAYS: usize = 8;

/// A row of zeros of any float type.
static ZEROS: [f32; MAX_HEAD_DIM] = [0.0; MAX_HEAD_DIM];

/// Every address, also a spare one, is valid for `depth` elements of `dtype`.
pub(super) struct Lines<'a> {
    addresses: [*const u8; MOST_KEYS],
    count: usize,
    dtype: DType,
    depth: usize,
    batch: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Lines<'a> {
    /// `step` is the elements from one line to the next.
    pub fn new(dtype: DType, depth: usize, step: usize) -> Self {
        assert!(depth * dtype.bytes() <= size_of_val(&ZEROS));
        let sets = CACHE_SPAN >> ((step * dtype.bytes()) | CACHE_SPAN).trailing_zeros();
        Lines {
            addresses: [ZEROS.as_ptr().cast(); MOST_KEYS],
            count: 0,
            dtype,
            depth,
            batch: (sets * CACHE_WAYS / 2).clamp(16, 64) / GROUP,
            borrow: PhantomData,
        }
    }

    pub fn point(&mut self, operand: &'a Operand, at: &Located) {
        assert!((operand.tensor.dtype, operand.depth) == (self.dtype, self.depth));
        let (bytes, zeros) = (self.dtype.bytes(), ZEROS.as_ptr().cast());
        let mut count = 0;
        for (place, rows) in at.runs() {
            let (mut next, step) = place.map_or((zeros, 0), |place| {
                let (offset, step) = (operand.offset(place), operand.row_step());
                let span = (rows - 1) * step + self.depth;
                let first = operand.tensor.pointer::<u8>(offset * bytes, span * bytes);
                (first.cast_const(), step * bytes)
            });
            for address in &mut self.addresses[count..][..rows] {
                (*address, next) = (next, next.wrapping_add(step));
            }
            count += rows;
        }
        self.addresses[count..count.next_multiple_of(GROUP)].fill(zeros);
        self.count = count;
    }

    pub fn staged(rows: &'a [f32], depth: usize) -> Self {
        let mut lines = Lines::new(DType::F32, depth, depth);
        for (address, row) in lines.addresses.iter_mut().zip(rows.chunks_exact(depth)) {
            *address = row.as_ptr().cast();
            lines.count += 1;
        }
        lines
    }

    /// Rows of zeros fill the last group.
    #[inline(always)]
    pub fn groups<const N: usize>(&self) -> &[[*const u8; N]] {
        &self.addresses.as_chunks().0[..self.count.div_ceil(N)]
    }

    /// How many groups can be read a few columns at a time, and stay in the first-level cache.
    #[inline(always)]
    pub fn batch(&self) -> usize {
        self.batch
    }

    #[inline(always)]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline(always)]
    pub fn depth(&self) -> usize {
        self.depth
    }
}
