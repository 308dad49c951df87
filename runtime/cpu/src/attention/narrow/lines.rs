//! The addresses of a tile's rows for one head.

use std::marker::PhantomData;

use attnc_ir::{DType, MAX_HEAD_DIM};

use super::MOST_KEYS;
use crate::attention::keys::Located;
use crate::attention::operands::Operand;

/// A row of zeros of any float type.
static ZEROS: [f32; MAX_HEAD_DIM] = [0.0; MAX_HEAD_DIM];

/// Every address, also a spare one, is valid for `depth` elements of `dtype`.
pub(super) struct Lines<'a> {
    addresses: [*const u8; MOST_KEYS],
    count: usize,
    dtype: DType,
    depth: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Lines<'a> {
    pub fn new(dtype: DType, depth: usize) -> Self {
        assert!(depth * dtype.bytes() <= size_of_val(&ZEROS));
        Lines {
            addresses: [ZEROS.as_ptr().cast(); MOST_KEYS],
            count: 0,
            dtype,
            depth,
            borrow: PhantomData,
        }
    }

    pub fn point(&mut self, operand: &'a Operand, at: &Located) {
        assert!((operand.tensor.dtype, operand.depth) == (self.dtype, self.depth));
        let bytes = self.dtype.bytes();
        self.count = 0;
        for (place, rows) in at.runs() {
            let (first, step) = place.map_or((ZEROS.as_ptr().cast(), 0), |place| {
                let (offset, step) = (operand.offset(place), operand.row_step());
                let span = (rows - 1) * step + self.depth;
                (
                    operand
                        .tensor
                        .pointer::<u8>(offset * bytes, span * bytes)
                        .cast_const(),
                    step * bytes,
                )
            });
            for (row, address) in self.addresses[self.count..][..rows].iter_mut().enumerate() {
                *address = first.wrapping_add(row * step);
            }
            self.count += rows;
        }
    }

    pub fn staged(rows: &'a [f32], depth: usize) -> Self {
        let mut lines = Lines::new(DType::F32, depth);
        for (address, row) in lines.addresses.iter_mut().zip(rows.chunks_exact(depth)) {
            *address = row.as_ptr().cast();
            lines.count += 1;
        }
        lines
    }

    #[inline(always)]
    pub fn addresses(&self) -> &[*const u8; MOST_KEYS] {
        &self.addresses
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.count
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
