//! The order of the elements in a task's queries and results.
//!
//! A head's rows form *blocks* of up to [`BLOCK`], whose vectors take turns, so that a product
//! reaches all of a block from one pointer.

use std::ops::Range;

use crate::Level;
use crate::level::with_simd;
use crate::simd::{Simd, vectorised};

/// The rows that share one read of a key.
pub(super) const BLOCK: usize = 4;

/// Where the elements of rows of one length are.
#[derive(Clone, Copy)]
pub(super) struct Order {
    pub level: Level,
    /// The length of a row, in whole vectors.
    pub room: usize,
    /// Whether each two vectors hold the even elements and then the odd ones.
    pub unzipped: bool,
}

/// The blocks of a head, given its number.
#[inline(always)]
pub(super) fn blocks(head: usize, rows: usize) -> impl Iterator<Item = Range<usize>> {
    let (first, end) = (head * rows, (head + 1) * rows);
    (0..rows.div_ceil(BLOCK)).map(move |n| first + n * BLOCK..end.min(first + (n + 1) * BLOCK))
}

impl Order {
    /// A block's place among all rows.
    #[inline(always)]
    pub fn span(self, block: &Range<usize>) -> Range<usize> {
        block.start * self.room..block.end * self.room
    }

    /// Puts the `columns` of a block's row into their places among `all` rows.
    pub fn put(self, columns: &[f32], row: (&Range<usize>, usize), all: &mut [f32]) {
        with_simd!(self.level, simd => vectorised!(simd, {
            self.for_each(simd, row, #[inline(always)] |own, step, place| {
                let columns = &columns[own];
                for (lane, element) in all[place].iter_mut().enumerate() {
                    *element = columns[lane * step];
                }
            });
        }));
    }

    /// The reverse of [`Order::put`].
    pub fn get(self, all: &[f32], row: (&Range<usize>, usize), columns: &mut [f32]) {
        with_simd!(self.level, simd => vectorised!(simd, {
            self.for_each(simd, row, #[inline(always)] |own, step, place| {
                let columns = &mut columns[own];
                for (lane, &element) in all[place].iter().enumerate() {
                    columns[lane * step] = element;
                }
            });
        }));
    }

    /// Visits each vector of a row: the span of its columns, their step, and its place.
    #[inline(always)]
    fn for_each<S: Simd>(
        self,
        _: S,
        (block, row): (&Range<usize>, usize),
        mut visit: impl FnMut(Range<usize>, usize, Range<usize>),
    ) {
        let (lanes, vectors) = (S::LANES, self.room / S::LANES);
        let first = self.span(block).start + (row - block.start) * lanes;
        for vector in 0..vectors {
            let at = first + vector * block.len() * lanes;
            if self.unzipped && vector | 1 < vectors {
                let column = (vector & !1) * lanes + vector % 2;
                visit(column..column + 2 * lanes - 1, 2, at..at + lanes);
            } else {
                visit(vector * lanes..(vector + 1) * lanes, 1, at..at + lanes);
            }
        }
    }
}
