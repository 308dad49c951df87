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

/// Elements of a rectangle, from `at`, that are adjacent in the tensor too, or all out of range.
#[derive(Clone, Copy)]
struct Run {
    at: usize,
    length: usize,
    offset: Option<usize>,
}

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
    fn for_each_row(&self, mut visit: impl FnMut(usize, i64, &[i64])) {
        let Extent { outer, inner } = self.extent;
        let mut own = [0; SIDE];
        for row in 0..outer {
            let mut columns = &self.columns[..inner];
            if self.indices.iter().any(|index| index.0 == Shape::Full) {
                own[..inner].copy_from_slice(columns);
                for (axis, &Index(shape, values)) in self.indices.iter().enumerate() {
                    if shape == Shape::Full {
                        advance(self.tensor, axis, &values[row * inner..], &mut own[..inner]);
                    }
                }
                columns = &own[..inner];
            }
            visit(row, self.rows[row], columns);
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

/// The run of a row that starts at column `at`.
#[inline(always)]
fn run_from(row: i64, columns: &[i64], at: usize) -> Run {
    const BLOCK: usize = 16;
    let (rest, first) = (&columns[at..], columns[at]);
    if row < 0 || first < 0 {
        let length = rest.iter().take_while(|&&c| row < 0 || c < 0).count();
        return Run {
            at,
            length,
            offset: None,
        };
    }
    let mut length = 1;
    if rest.get(1) == Some(&(first + 1)) {
        length = 0;
        for block in rest.as_chunks::<BLOCK>().0 {
            let start = first + length as i64;
            if (0..BLOCK).fold(0, |all, n| all | block[n] ^ start.wrapping_add(n as i64)) != 0 {
                break;
            }
            length += BLOCK;
        }
        while rest.get(length) == Some(&(first + length as i64)) {
            length += 1;
        }
    }
    Run {
        at,
        length,
        offset: Some((row + first) as usize),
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
    let mut spare = [T::zeroed(); SIDE];
    offsets.for_each_row(
        #[inline(always)]
        |row, start, columns| {
            let stored = fetch(offsets.tensor, start, columns, &mut spare);
            for (to, &x) in to[row * columns.len()..].iter_mut().zip(stored) {
                *to = convert(x);
            }
        },
    );
}

#[inline(always)]
fn load_floats<S: Simd, T: Float>(simd: S, offsets: &Offsets, to: &mut [f32]) {
    let mut spare = [T::zeroed(); SIDE];
    offsets.for_each_row(
        #[inline(always)]
        |row, start, columns| {
            let stored = fetch(offsets.tensor, start, columns, &mut spare);
            T::widen(
                simd,
                stored,
                &mut to[row * columns.len()..][..columns.len()],
            );
        },
    );
}

/// One row's elements as they are stored: in place if they are adjacent.
#[inline(always)]
fn fetch<'a, T: Pod>(
    tensor: &'a Strided,
    row: i64,
    columns: &[i64],
    spare: &'a mut [T],
) -> &'a [T] {
    let (spare, mut at) = (&mut spare[..columns.len()], 0);
    while at < columns.len() {
        let Run { length, offset, .. } = run_from(row, columns, at);
        match offset {
            Some(offset) if length == columns.len() => return tensor.elements(offset, length),
            Some(_) if length < 4 => break,
            Some(offset) => spare[at..][..length].copy_from_slice(tensor.elements(offset, length)),
            None => spare[at..][..length].fill(T::zeroed()),
        }
        at += length;
    }
    for (to, &column) in spare.iter_mut().zip(columns).skip(at) {
        *to = match column {
            0.. => tensor.elements((row + column) as usize, 1)[0],
            _ => T::zeroed(),
        };
    }
    spare
}

/// Writes the elements of a full register that `guard` keeps and that are in range, in order.
pub(crate) fn store(
    level: Level,
    tensor: &Strided,
    (at, guard): (&[Index], Option<&[u8]>),
    extent: Extent,
    values: Values,
) {
    let mut kept = [0; SIDE];
    Offsets::new(tensor, at, extent).for_each_row(|row, start, columns| {
        let (first, mut columns) = (row * extent.inner, columns);
        if let Some(guard) = guard.map(|guard| &guard[first..][..extent.inner])
            && guard.contains(&0)
        {
            for (kept, (&column, &keep)) in kept.iter_mut().zip(columns.iter().zip(guard)) {
                *kept = if keep != 0 { column } else { NOWHERE };
            }
            columns = &kept[..extent.inner];
        }
        let mut next = 0;
        while next < extent.inner {
            let Run { at, length, offset } = run_from(start, columns, next);
            if let Some(offset) = offset {
                values.write(level, first + at, length, tensor, offset);
            }
            next += length;
        }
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
