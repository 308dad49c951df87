//! Checked access to the elements of a strided tensor.
#![allow(unsafe_code)]

use attnc_ir::{DType, MAX_RANK, Scalar};
use bytemuck::Pod;

use crate::simd::rows::Source;

/// Where a tensor's elements are.
///
/// Its methods are called only within [`crate::Engine::run`], whose caller vouches for the memory.
/// They panic rather than reach past the last element.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strided {
    pub dtype: DType,
    pub rank: usize,
    pub shape: [i64; MAX_RANK],
    /// In elements, and never negative.
    pub strides: [i64; MAX_RANK],
    base: *mut u8,
    /// The bytes from the first element to the end of the last.
    span: usize,
}

// SAFETY: it is an address and its extents. Workers only write elements that their task owns.
unsafe impl Send for Strided {}
// SAFETY: as above.
unsafe impl Sync for Strided {}

impl Strided {
    /// A tensor of this shape that is nowhere yet, so every access panics.
    pub fn unbound(dtype: DType, extents: impl IntoIterator<Item = i64>) -> Strided {
        let mut shape = [1; MAX_RANK];
        let mut rank = 0;
        for extent in extents {
            shape[rank] = extent.max(0);
            rank += 1;
        }
        Strided {
            dtype,
            rank,
            shape,
            strides: [0; MAX_RANK],
            base: std::ptr::null_mut(),
            span: 0,
        }
    }

    pub fn bind(&mut self, base: *mut u8, strides: &[i64]) {
        self.base = base;
        self.strides[..strides.len()].copy_from_slice(strides);
        self.span = 0;
        if !self.is_empty() {
            let axes = self.shape().iter().zip(strides);
            let last: i64 = axes.map(|(extent, stride)| (extent - 1) * stride).sum();
            self.span = (last as usize + 1) * self.dtype.bytes();
        }
    }

    pub fn bind_row_major(&mut self, base: *mut u8) {
        let mut strides = [0; MAX_RANK];
        let mut stride = 1i64;
        for axis in (0..self.rank).rev() {
            strides[axis] = stride;
            stride = stride.saturating_mul(self.shape[axis]);
        }
        self.bind(base, &strides[..self.rank]);
    }

    /// Binds it to the part of `base` that starts at element `first`.
    pub fn bind_within(&mut self, base: &Strided, first: i64, strides: &[i64]) {
        let skipped = first as usize * self.dtype.bytes();
        self.bind(base.base.wrapping_add(skipped), strides);
        assert!(self.span == 0 || skipped + self.span <= base.span);
    }

    pub fn shape(&self) -> &[i64] {
        &self.shape[..self.rank]
    }

    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// The position of an element, or of the first one whose leading indices these are.
    #[inline]
    pub fn offset(&self, indices: &[i64]) -> usize {
        let axes = indices.iter().zip(&self.strides);
        axes.map(|(index, stride)| index * stride).sum::<i64>() as usize
    }

    /// What indices along the last axes add to a position.
    pub fn offset_in_row(&self, indices: &[i64]) -> usize {
        let strides = &self.strides[self.rank - indices.len()..];
        let axes = indices.iter().zip(strides);
        axes.map(|(index, stride)| index * stride).sum::<i64>() as usize
    }

    /// Reads single elements. One whose offset lies outside the tensor is zero.
    #[inline(always)]
    pub fn gather<T: Pod>(&self, offsets: impl Iterator<Item = i64>, to: &mut [T]) {
        let length = self.span / size_of::<T>();
        let first = self.base.cast::<T>();
        assert!(first.is_aligned());
        for (to, offset) in to.iter_mut().zip(offsets) {
            *to = if offset.cast_unsigned() < length as u64 {
                // SAFETY: as for `elements`.
                unsafe { first.add(offset as usize).read() }
            } else {
                T::zeroed()
            };
        }
    }

    pub fn element(&self, offset: usize) -> Scalar {
        let bytes = self.dtype.bytes();
        self.dtype.read(self.elements(offset * bytes, bytes), 0)
    }

    /// Adjacent elements, as a type that is no wider than they are. Both numbers count in `T`.
    #[inline(always)]
    pub fn elements<T: Pod>(&self, offset: usize, count: usize) -> &[T] {
        // SAFETY: the range is checked, and no task writes what another reads.
        unsafe { std::slice::from_raw_parts(self.pointer(offset, count), count) }
    }

    /// Everything from the first element to the last, of a tensor that the operation does not write.
    #[inline(always)]
    pub fn source<T: Pod>(&self) -> Source<'_, T> {
        let length = self.span / size_of::<T>();
        // SAFETY: the range is checked, and no task writes the rows that another reads.
        unsafe { Source::from_raw(self.pointer(0, length), length) }
    }

    /// Lends adjacent elements of the operation's target to the one task that owns them.
    #[inline(always)]
    pub fn write<T: Pod>(&self, offset: usize, count: usize, write: impl FnOnce(&mut [T])) {
        // SAFETY: the range is checked. The verifier lets operations write only what is writable,
        // tasks own disjoint elements, and none holds a slice of its target while it writes.
        write(unsafe { std::slice::from_raw_parts_mut(self.pointer(offset, count), count) });
    }

    /// Copies adjacent elements of a tensor of the same type, which may be this one, to elements of
    /// the operation's target that the task owns.
    #[inline(always)]
    pub fn copy_from(&self, offset: usize, source: &Strided, source_offset: usize, count: usize) {
        let size = self.dtype.bytes();
        let from = source.pointer::<u8>(source_offset * size, count * size);
        let to = self.pointer::<u8>(offset * size, count * size);
        // SAFETY: as for `elements` and `write`.
        unsafe { std::ptr::copy(from, to, count * size) };
    }

    /// Whether so many adjacent elements lie between the first and the last.
    #[inline(always)]
    pub fn contains<T>(&self, offset: usize, count: usize) -> bool {
        let length = self.span / size_of::<T>();
        offset < length && count <= length - offset
    }

    /// Where an element is, as a number.
    pub fn address(&self, offset: usize) -> usize {
        self.base.addr() + offset * self.dtype.bytes()
    }

    /// The start of a range that lies between the first element and the last.
    #[inline(always)]
    pub fn pointer<T>(&self, offset: usize, count: usize) -> *mut T {
        let start = self.base.cast::<T>().wrapping_add(offset);
        let inside = self.contains::<T>(offset, count) && self.base.cast::<T>().is_aligned();
        assert!(inside, "an access lies outside its tensor");
        start
    }
}
