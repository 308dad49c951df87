//! What the rows of a rectangle, or its columns, add to the offsets of an access.

use super::Run;
use crate::code::bytecode::{Axis, Locate, SharedTerm};
use crate::code::register::{Integer, MAX_SIDE, Shape, Sources, with_integer};
use crate::simd::{MAX_LANES, MIN_LANES, Simd};
use crate::tensor::Strided;

/// Stands for the offset of an element that is out of range. Adding offsets leaves it negative.
pub(super) const OUT_OF_RANGE: i64 = i64::MIN;

/// The result of a [`Locate`].
#[repr(C, align(64))]
pub(in crate::code) struct Side {
    /// Along every axis but the shared one.
    pub(super) offsets: [i64; MAX_SIDE],
    /// This side's terms of the index along the shared axis.
    pub(super) shared_terms: [i64; MAX_SIDE],
    /// Along every axis, where the shared one counts from the least term.
    all_axes: [i64; MAX_SIDE],
    pub(super) windows: Windows,
    /// Whether a load may read other elements than its own.
    pub(super) may_read_around: bool,
    pub(super) len: usize,
    pub(super) least_term: i64,
    pub(super) greatest_term: i64,
    /// Present if the elements are adjacent, counting all axes.
    pub(super) run: Option<Run>,
}

/// For each vector of a row, some adjacent elements among which its lanes can be picked.
#[repr(C)]
pub(super) struct Windows {
    /// Where each element is in its window.
    pub picks: [u32; MAX_SIDE + MAX_LANES],
    /// The offset of each window.
    pub starts: [usize; MAX_SIDE / MIN_LANES],
    /// The vectors in a window: 1 or 2, or 0 if the row has no windows.
    pub vectors: usize,
    /// The end of the furthest one.
    pub end: usize,
}

/// The indices that are in range along an axis, and what each adds to an offset.
#[derive(Clone, Copy)]
pub(super) struct Span {
    first: i64,
    pub extent: i64,
    pub stride: i64,
}

impl Side {
    pub const EMPTY: Side = Side {
        offsets: [0; MAX_SIDE],
        shared_terms: [0; MAX_SIDE],
        all_axes: [0; MAX_SIDE],
        windows: Windows {
            picks: [0; MAX_SIDE + MAX_LANES],
            starts: [0; MAX_SIDE / MIN_LANES],
            vectors: 0,
            end: 0,
        },
        may_read_around: false,
        len: 0,
        least_term: 0,
        greatest_term: 0,
        run: None,
    };

    /// Finds `len` offsets, and how they are best read.
    #[inline(always)]
    pub fn locate<S: Simd>(
        &mut self,
        _: S,
        locate: &Locate,
        tensor: &Strided,
        len: usize,
        from: Sources,
    ) {
        self.len = len;
        self.may_read_around = locate.may_read_around;
        let offsets = &mut self.offsets[..len];
        if tensor.is_empty() {
            offsets.fill(OUT_OF_RANGE);
        } else {
            offsets.fill(0);
            for index in &locate.indices {
                let axis = Span::of(tensor, index.axis);
                with_integer!(index.values, T => {
                    let values = from.get::<T>(index.values);
                    if index.values.shape == Shape::Uniform {
                        add_index(axis, (0..len).map(|_| values[0]), offsets);
                    } else {
                        add_index(axis, values.iter().copied(), offsets);
                    }
                });
            }
        }

        let mut all_axes = &self.offsets[..len];
        if let Some(shared) = &locate.shared {
            self.add_shared(shared, tensor, from);
            all_axes = &self.all_axes[..len];
        }
        self.run = find_run(all_axes);
        self.windows.vectors = 0;
        if self.run.is_none() && locate.may_read_around {
            self.windows.find::<S>(all_axes);
        }
    }

    #[inline(always)]
    fn add_shared(&mut self, shared: &SharedTerm, tensor: &Strided, from: Sources) {
        let terms = &mut self.shared_terms[..self.len];
        terms.fill(shared.constant);
        for &(register, factor) in &shared.terms {
            with_integer!(register, T => {
                let values = from.get::<T>(register);
                if register.shape == Shape::Uniform {
                    add_multiples(factor, (0..self.len).map(|_| values[0]), terms);
                } else {
                    add_multiples(factor, values.iter().copied(), terms);
                }
            });
        }
        self.least_term = terms.iter().fold(i64::MAX, |least, &x| least.min(x));
        self.greatest_term = terms.iter().fold(i64::MIN, |greatest, &x| greatest.max(x));

        // This wraps only if the terms span more than the axis, and then no row uses it.
        let stride = tensor.strides[shared.axis];
        let parts = self.offsets.iter().zip(terms);
        for (sum, (&offset, term)) in self.all_axes.iter_mut().zip(parts) {
            *sum = offset.wrapping_add(term.wrapping_sub(self.least_term).wrapping_mul(stride));
        }
    }
}

#[inline(always)]
fn find_run(offsets: &[i64]) -> Option<Run> {
    let start = offsets.iter().position(|&x| x >= 0).unwrap_or(0);
    let end = offsets.iter().rposition(|&x| x >= 0).map_or(0, |n| n + 1);
    let first = offsets[start];
    let inside = offsets[start..end].iter().enumerate();
    let gaps = inside.fold(0, |gaps, (n, &x)| gaps | x ^ first.wrapping_add(n as i64));
    (gaps == 0).then_some(Run {
        columns: start..end,
        offset: first.max(0) as usize,
    })
}

impl Windows {
    #[inline(always)]
    fn find<S: Simd>(&mut self, offsets: &[i64]) {
        let mut widest = 0;
        let mut furthest = 0;
        for (number, offsets) in offsets.chunks(S::LANES).enumerate() {
            let start = offsets.iter().fold(i64::MAX, |least, &x| least.min(x));
            let last = offsets.iter().fold(0, |greatest, &x| x.max(greatest));
            if start < 0 || last - start >= 2 * S::LANES as i64 {
                return;
            }
            for (pick, &offset) in self.picks[number * S::LANES..].iter_mut().zip(offsets) {
                *pick = offset.wrapping_sub(start) as u32;
            }
            self.starts[number] = start as usize;
            widest = widest.max((last - start) as usize);
            furthest = furthest.max(start as usize);
        }
        self.vectors = widest / S::LANES + 1;
        self.end = furthest + self.vectors * S::LANES;
    }
}

impl Span {
    #[inline(always)]
    pub fn of(tensor: &Strided, axis: Axis) -> Span {
        match axis {
            Axis::Of(axis) => Span {
                first: 0,
                extent: tensor.shape[axis],
                stride: tensor.strides[axis],
            },
            Axis::Guard => Span {
                first: 1,
                extent: 1,
                stride: 0,
            },
        }
    }
}

/// Adds an index along one axis to each offset.
#[inline(always)]
pub(super) fn add_index<T: Integer>(
    axis: Span,
    indices: impl Iterator<Item = T>,
    offsets: &mut [i64],
) {
    for (offset, index) in offsets.iter_mut().zip(indices) {
        let index = index.into().wrapping_sub(axis.first);
        let moved = offset.wrapping_add(index.wrapping_mul(axis.stride));
        let in_range = index.cast_unsigned() < axis.extent.cast_unsigned();
        *offset = if in_range { moved } else { OUT_OF_RANGE };
    }
}

#[inline(always)]
fn add_multiples<T: Integer>(factor: i64, values: impl Iterator<Item = T>, sums: &mut [i64]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum = sum.wrapping_add(value.into().wrapping_mul(factor));
    }
}
