//! Loads and stores at computed indices, which move adjacent elements as vectors.

mod add;
mod load;
mod side;
mod store;

use std::ops::Range;

pub(super) use self::add::add;
pub(super) use self::load::{Lookahead, load};
pub(super) use self::side::Side;
use self::side::{OUT_OF_RANGE, Span, add_index};
pub(super) use self::store::{copy, store};
use super::bytecode::{Access, Axis, Index};
use super::execute::Context;
use super::register::{CHUNK, Kind, Sources, with_integer};
use crate::tensor::Strided;

/// The elements of a tensor that an [`Access`] names for the rectangle at hand.
#[derive(Clone, Copy)]
pub(super) struct Positions<'a> {
    tensor: &'a Strided,
    rows: &'a Side,
    columns: &'a Side,
    shared_axis: Option<Span>,
    full: &'a [Index],
    registers: Sources<'a>,
}

/// Where the elements of one row are.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Row {
    OutOfRange,
    /// At the offsets of the columns' side, counted from this one.
    At(usize),
    /// Each has to be found on its own.
    Irregular,
}

/// Some columns of a row whose elements are adjacent. Any other column is out of range.
struct Run {
    columns: Range<usize>,
    /// The offset of the first.
    offset: usize,
}

/// Rows that start a fixed number of elements apart.
#[derive(Clone, Copy)]
struct Spaced {
    /// That of the first.
    offset: usize,
    pitch: usize,
}

impl<'a> Positions<'a> {
    #[inline(always)]
    pub fn new(
        context: Context<'a>,
        access: &'a Access,
        sides: &'a [Side],
        registers: Sources<'a>,
    ) -> Self {
        let tensor = context.memory.stored(access.tensor);
        Positions {
            tensor,
            rows: &sides[access.rows],
            columns: &sides[access.columns],
            shared_axis: (access.shared_axis).map(|axis| Span::of(tensor, Axis::Of(axis))),
            full: &access.full,
            registers,
        }
    }

    /// The same elements, with a row for each column. It must have no full indices.
    fn transposed(self) -> Self {
        Positions {
            rows: self.columns,
            columns: self.rows,
            ..self
        }
    }

    #[inline(always)]
    fn row(&self, row: usize) -> Row {
        let offset = self.rows.offsets[row];
        if offset < 0 {
            return Row::OutOfRange;
        }
        if !self.full.is_empty() {
            return Row::Irregular;
        }
        let Some(axis) = self.shared_axis else {
            return Row::At(offset as usize);
        };
        let own = self.rows.shared_terms[row];
        let first = own.saturating_add(self.columns.least_term);
        let last = own.saturating_add(self.columns.greatest_term);
        if first >= 0 && last < axis.extent {
            Row::At((offset + first * axis.stride) as usize)
        } else {
            Row::Irregular
        }
    }

    /// A row's elements, if they are adjacent.
    #[inline(always)]
    fn run(&self, row: Row) -> Option<Run> {
        match row {
            Row::At(base) => self.columns.run.as_ref().map(|run| Run {
                columns: run.columns.clone(),
                offset: base + run.offset,
            }),
            Row::OutOfRange => Some(Run {
                columns: 0..0,
                offset: 0,
            }),
            Row::Irregular => None,
        }
    }

    /// Gives the columns that are in range, if all rows have the same and they are adjacent. It fills
    /// `starts` with the offset of each row's first.
    #[inline(always)]
    fn find_runs(&self, starts: &mut [usize]) -> Option<Range<usize>> {
        let run = self.columns.run.as_ref().filter(|_| self.full.is_empty())?;
        let mut stride = 0;
        if let Some(axis) = self.shared_axis {
            let first = self.rows.least_term.saturating_add(self.columns.least_term);
            let last = (self.rows.greatest_term).saturating_add(self.columns.greatest_term);
            if first < 0 || last >= axis.extent {
                return None;
            }
            stride = axis.stride;
        }
        let mut signs = 0;
        let rows = self.rows.offsets.iter().zip(&self.rows.shared_terms);
        for (start, (&offset, &term)) in starts.iter_mut().zip(rows) {
            signs |= offset;
            let along_axis = term
                .wrapping_add(self.columns.least_term)
                .wrapping_mul(stride);
            *start = run
                .offset
                .wrapping_add(offset.wrapping_add(along_axis) as usize);
        }
        (signs >= 0).then(|| run.columns.clone())
    }

    /// The rows, if all their elements are in range and adjacent, and they are evenly spaced.
    #[inline(always)]
    fn as_matrix(&self) -> Option<Spaced> {
        let width = self.columns.len;
        let first = self
            .run(self.row(0))
            .filter(|run| run.columns.len() == width)?;
        let offsets = &self.rows.offsets[..self.rows.len];
        let pitch = offsets
            .get(1)
            .map_or(width as i64, |second| second.wrapping_sub(offsets[0]));
        let steps = offsets
            .iter()
            .zip(&offsets[1..])
            .map(|(a, b)| b.wrapping_sub(*a));
        let uneven = steps.fold(0, |uneven, step| uneven | step ^ pitch);
        let is_matrix = uneven == 0 && pitch >= 0 && offsets[offsets.len() - 1] >= 0;
        (is_matrix && self.shared_axis.is_none()).then_some(Spaced {
            offset: first.offset,
            pitch: pitch as usize,
        })
    }

    /// Each element's index, in whole chunks, if the tensor is a list of at most `max_len`.
    #[inline(always)]
    fn indices_into_table(&self, max_len: usize) -> Option<&'a [u32]> {
        let is_table = matches!(*self.tensor.shape(), [len] if (1..=max_len as i64).contains(&len));
        let index = self
            .full
            .first()
            .filter(|index| is_table && index.values.kind == Kind::I32)?;
        let area = self.rows.len * self.columns.len;
        Some(&self.registers.get(index.values)[..area.next_multiple_of(CHUNK)])
    }

    /// The offset of each element of a row that is in range, and else a negative number.
    #[inline(always)]
    fn offsets(&self, row: usize, to: &mut [i64]) {
        let width = to.len();
        let base = self.rows.offsets[row];
        for (offset, &column) in to.iter_mut().zip(&self.columns.offsets) {
            *offset = if base < 0 {
                OUT_OF_RANGE
            } else {
                column.wrapping_add(base)
            };
        }
        if let Some(axis) = self.shared_axis {
            let own = self.rows.shared_terms[row];
            let terms = self.columns.shared_terms.iter();
            add_index(axis, terms.map(|term| term.wrapping_add(own)), to);
        }
        for index in self.full {
            let axis = Span::of(self.tensor, index.axis);
            with_integer!(index.values, T => {
                let values = &self.registers.get::<T>(index.values)[row * width..];
                add_index(axis, values.iter().copied(), to);
            });
        }
    }
}
