//! Loads and stores at computed indices, which move runs of adjacent elements as vectors.

use attnc_ir::{DType, Type};
use bytemuck::{Pod, cast_slice};

use super::run::first_mut;
use super::{Extent, SIDE, Shape};
use crate::Level;
use crate::level::with_simd;
use crate::simd::convert::{Float, with_float};
use crate::simd::{Simd, vectorised};
use crate::tensor::Strided;

/// The indices along one axis.
#[derive(Clone, Copy)]
pub(crate) struct Index<'a>(pub Shape, pub &'a [i64]);

impl Default for Index<'_> {
    fn default() -> Self {
        Index(Shape::Uniform, &[0])
    }
}

/// Stands for the offset of an element that is out of range. Adding offsets leaves it negative.
const NOWHERE: i64 = i64::MIN;

/// Neighbours in a row whose offsets follow each other from `first`, or are all negative.
#[derive(Clone, Copy, Default)]
struct Run {
    length: usize,
    first: i64,
}

/// The offsets of a row's elements from the row's own.
#[derive(Clone, Copy)]
enum Columns<'a> {
    Runs(&'a [Run]),
    Scattered(&'a [i64]),
}

/// With more runs than this, a row goes element by element.
const MOST_RUNS: usize = 6;

/// The offsets of a rectangle's elements, as a part for each row and a part for each column.
struct Offsets<'a> {
    tensor: &'a Strided,
    indices: &'a [Index<'a>],
    extent: Extent,
    rows: [i64; SIDE],
    columns: [i64; SIDE],
}

impl<'a> Offsets<'a> {
    #[inline(always)]
    fn new(tensor: &'a Strided, indices: &'a [Index<'a>], extent: Extent) -> Self {
        let start = if tensor.is_empty() { NOWHERE } else { 0 };
        let (mut rows, mut columns) = ([start; SIDE], [0; SIDE]);
        for (axis, &Index(shape, values)) in indices.iter().enumerate() {
            match shape {
                Shape::Uniform => {
                    let repeated = std::iter::repeat(&values[0]);
                    advance(tensor, axis, repeated, &mut rows[..extent.outer]);
                }
                Shape::Outer => advance(tensor, axis, values, &mut rows[..extent.outer]),
                Shape::Inner => advance(tensor, axis, values, &mut columns[..extent.inner]),
                Shape::Full => {}
            }
        }
        Offsets {
            tensor,
            indices,
            extent,
            rows,
            columns,
        }
    }

    /// Calls `visit` with each row's number, its offset, and its columns' offsets from that.
    #[inline(always)]
    fn for_each_row(&self, guard: Option<&[u8]>, mut visit: impl FnMut(usize, i64, Columns)) {
        let Extent { outer, inner } = self.extent;
        let (shared, mut runs) = (&self.columns[..inner], [Run::default(); MOST_RUNS]);
        let alike = guard.is_none() && self.indices.iter().all(|index| index.0 != Shape::Full);
        if alike {
            let columns = Columns::of(shared, &mut runs);
            for row in 0..outer {
                visit(row, self.rows[row], columns);
            }
            return;
        }
        let own = &mut [0; SIDE][..inner];
        for row in 0..outer {
            own.copy_from_slice(shared);
            for (axis, &Index(shape, values)) in self.indices.iter().enumerate() {
                if shape == Shape::Full {
                    advance(self.tensor, axis, &values[row * inner..], own);
                }
            }
            for (column, &keep) in own
                .iter_mut()
                .zip(guard.map_or(&[][..], |g| &g[row * inner..]))
            {
                *column = if keep != 0 { *column } else { NOWHERE };
            }
            visit(row, self.rows[row], Columns::of(own, &mut runs));
        }
    }
}

impl<'a> Columns<'a> {
    #[inline(always)]
    fn of(offsets: &'a [i64], runs: &'a mut [Run]) -> Columns<'a> {
        let (mut rest, mut count) = (offsets, 0);
        while let Some(&first) = rest.first() {
            let follows = |&(n, &x): &(i64, &i64)| if first < 0 { x < 0 } else { x == first + n };
            let length = (0..).zip(rest).take_while(follows).count();
            let Some(run) = runs.get_mut(count) else {
                return Columns::Scattered(offsets);
            };
            (*run, rest, count) = (Run { length, first }, &rest[length..], count + 1);
        }
        Columns::Runs(&runs[..count])
    }

    /// Visits runs: each one's first column, its length, and its offset if it is in range.
    #[inline(always)]
    fn for_each(self, row: i64, mut visit: impl FnMut(usize, usize, Option<usize>)) {
        let offset = |column: i64| (row >= 0 && column >= 0).then(|| (row + column) as usize);
        match self {
            Columns::Runs(runs) => {
                let mut at = 0;
                for run in runs {
                    visit(at, run.length, offset(run.first));
                    at += run.length;
                }
            }
            Columns::Scattered(columns) => {
                for (at, &column) in columns.iter().enumerate() {
                    visit(at, 1, offset(column));
                }
            }
        }
    }
}

/// Adds one axis to each offset.
#[inline(always)]
fn advance<'a>(
    tensor: &Strided,
    axis: usize,
    indices: impl IntoIterator<Item = &'a i64>,
    offsets: &mut [i64],
) {
    let (extent, stride) = (tensor.shape[axis], tensor.strides[axis]);
    for (offset, &index) in offsets.iter_mut().zip(indices) {
        let further = offset.wrapping_add(index.wrapping_mul(stride));
        *offset = if (0..extent).contains(&index) {
            further
        } else {
            NOWHERE
        };
    }
}

/// Fills the register that `to` starts with. What is out of range reads as zero.
pub(super) fn load(level: Level, tensor: &Strided, at: &[Index], extent: Extent, to: &mut [u8]) {
    with_simd!(level, simd => vectorised!(simd, {
        let (offsets, count) = (Offsets::new(tensor, at, extent), extent.outer * extent.inner);
        match tensor.dtype {
            DType::Bool => load_as(&offsets, first_mut(to, count), |x: u8| u8::from(x != 0)),
            DType::U8 => load_as(&offsets, first_mut(to, count), |x: u8| i64::from(x)),
            DType::I32 => load_as(&offsets, first_mut(to, count), |x: i32| i64::from(x)),
            DType::U32 => load_as(&offsets, first_mut(to, count), |x: u32| i64::from(x)),
            DType::I64 => load_as(&offsets, first_mut(to, count), |x: i64| x),
            dtype => with_float!(dtype, T => load_floats::<_, T>(simd, &offsets, first_mut(to, count))),
        }
    }));
}

#[inline(always)]
fn load_as<T: Pod, R: Pod>(offsets: &Offsets, to: &mut [R], convert: impl Fn(T) -> R) {
    load_by(
        offsets,
        to,
        #[inline(always)]
        |from: &[T], to| {
            to.iter_mut()
                .zip(from)
                .for_each(|(to, &x)| *to = convert(x));
        },
    );
}

#[inline(always)]
fn load_floats<S: Simd, T: Float>(simd: S, offsets: &Offsets, to: &mut [f32]) {
    load_by(
        offsets,
        to,
        #[inline(always)]
        |from, to| T::widen(simd, from, to),
    );
}

/// Converts each row from where it is if its elements are adjacent, and else from a copy.
#[inline(always)]
fn load_by<T: Pod, R>(offsets: &Offsets, to: &mut [R], convert: impl Fn(&[T], &mut [R])) {
    let (tensor, inner) = (offsets.tensor, offsets.extent.inner);
    let copy = &mut [T::zeroed(); SIDE][..inner];
    offsets.for_each_row(
        None,
        #[inline(always)]
        |row, start, columns| {
            let stored = match columns {
                Columns::Runs(
                    &[
                        Run {
                            first: first @ 0.., ..
                        },
                    ],
                ) if start >= 0 => tensor.elements((start + first) as usize, inner),
                _ => {
                    columns.for_each(
                        start,
                        #[inline(always)]
                        |at, length, offset| match offset {
                            Some(offset) => copy[at..][..length]
                                .copy_from_slice(tensor.elements(offset, length)),
                            None => copy[at..][..length].fill(T::zeroed()),
                        },
                    );
                    &*copy
                }
            };
            convert(stored, &mut to[row * inner..][..inner]);
        },
    );
}

/// Writes the elements of a full register that `guard` keeps and that are in range, in order.
pub(crate) fn store(
    level: Level,
    tensor: &Strided,
    (at, guard): (&[Index], Option<&[u8]>),
    extent: Extent,
    values: Values,
) {
    let guard = guard.filter(|guard| guard.contains(&0));
    Offsets::new(tensor, at, extent).for_each_row(guard, |row, start, columns| {
        columns.for_each(start, |column, length, offset| {
            if let Some(offset) = offset {
                values.write(level, row * extent.inner + column, length, tensor, offset);
            }
        });
    });
}

/// The bytes of a register, or of other values of the type that a tensor stores.
#[derive(Clone, Copy)]
pub(crate) struct Values<'a>(pub &'a [u8]);

impl Values<'_> {
    /// Stores `count` of them, from `first`, in adjacent elements.
    pub fn write(self, level: Level, first: usize, count: usize, tensor: &Strided, offset: usize) {
        fn wrap<T: Pod>(from: &[i64], tensor: &Strided, offset: usize, f: fn(i64) -> T) {
            tensor.write(offset, from.len(), |to| {
                to.iter_mut().zip(from).for_each(|(to, &x)| *to = f(x));
            });
        }
        match tensor.dtype.ty() {
            Type::Bool => {
                tensor.write(offset, count, |to| {
                    to.copy_from_slice(&self.0[first..][..count])
                });
            }
            Type::Int => {
                let from = &cast_slice(self.0)[first..][..count];
                match tensor.dtype.bytes() {
                    1 => wrap(from, tensor, offset, |x| x as u8),
                    4 => wrap(from, tensor, offset, |x| x as u32),
                    _ => wrap(from, tensor, offset, |x| x),
                }
            }
            Type::Float => {
                let from = &cast_slice(self.0)[first..][..count];
                with_float!(tensor.dtype, T => tensor.write(offset, count, |to| {
                    with_simd!(level, simd => vectorised!(simd, T::narrow(simd, from, to)));
                }));
            }
        }
    }
}
