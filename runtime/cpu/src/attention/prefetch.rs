//! Fetches the next keys or values while the present ones are multiplied.

use std::ops::Range;

use super::keys::Located;
use super::operands::Operand;
use crate::code::SIDE;
use crate::simd::{LINE, prefetch};

/// A core reads memory much faster from several places at once than from one.
const STREAMS: usize = 4;

/// The bytes that each stream fetches at a time.
const STEP: usize = 2 * LINE;

/// The addresses that are still to be fetched.
#[derive(Clone)]
pub(super) struct Prefetcher {
    /// Each one's first cache line, and its bytes from there. A stream takes a quarter of the list.
    pieces: Box<[(usize, usize); SIDE]>,
    count: usize,
    /// The pieces that each stream has begun.
    begun: usize,
    /// The pieces at hand: their starts, the bytes that are done, and the longest one's length.
    starts: [usize; STREAMS],
    done: usize,
    length: usize,
}

impl Default for Prefetcher {
    fn default() -> Self {
        Prefetcher {
            pieces: Box::new([(0, 0); SIDE]),
            count: 0,
            begun: 0,
            starts: [0; STREAMS],
            done: 0,
            length: 0,
        }
    }
}

impl Prefetcher {
    pub fn clear(&mut self) {
        (self.count, self.begun, self.length) = (0, 0, 0);
    }

    /// Adds a tile's rows, for `heads` heads.
    pub fn add(&mut self, operand: &Operand, at: &Located, heads: usize) {
        if operand.span(heads) <= 2 * heads * operand.depth {
            self.add_columns(operand, at, 0..operand.span(heads));
        } else {
            for end in (1..=heads).map(|heads| operand.span(heads)) {
                self.add_columns(operand, at, end - operand.depth..end);
            }
        }
    }

    /// Adds these elements from the start of each row.
    fn add_columns(&mut self, operand: &Operand, at: &Located, columns: Range<usize>) {
        let bytes = operand.tensor.dtype.bytes();
        let (length, step) = (columns.len() * bytes, operand.row_step() * bytes);
        let together = if step == length {
            at.keys().div_ceil(STREAMS)
        } else {
            1
        };
        for (place, rows) in at.runs() {
            let Some(place) = place else { continue };
            let (first, mut row) = (
                operand
                    .tensor
                    .address(operand.offset(place) + columns.start),
                0,
            );
            while row < rows && self.count < SIDE {
                let start = first + row * step;
                let end = start + together.min(rows - row) * length;
                self.pieces[self.count] = (start / LINE * LINE, end - start / LINE * LINE);
                (self.count, row) = (self.count + 1, row + together);
            }
        }
    }

    /// Fetches about so many more bytes.
    #[inline(always)]
    pub fn advance(&mut self, bytes: usize) {
        for _ in 0..bytes.div_ceil(STREAMS * STEP) {
            if self.done >= self.length && !self.begin() {
                return;
            }
            for start in self.starts.map(|start| start.wrapping_add(self.done)) {
                prefetch(start);
                prefetch(start.wrapping_add(LINE));
            }
            self.done += STEP;
        }
    }

    #[inline(always)]
    fn begin(&mut self) -> bool {
        let share = self.count.div_ceil(STREAMS);
        if self.begun == share {
            return false;
        }
        (self.done, self.length) = (0, 0);
        for (stream, start) in self.starts.iter_mut().enumerate() {
            let piece = self.pieces[(stream * share + self.begun).min(self.count - 1) % SIDE];
            (*start, self.length) = (piece.0, self.length.max(piece.1));
        }
        self.begun += 1;
        true
    }
}
