//! Fetches the next tile while the present one is multiplied, as evenly as it can: a burst of
//! prefetches stalls the core until memory answers.

use std::ops::Range;

use crate::attention::keys::Located;
use crate::attention::operands::Operand;
use crate::simd::{LINE, prefetch};

/// A core reads memory much faster from several places at once than from one.
const STREAMS: usize = 4;
/// The bytes that a step fetches: a line of each stream.
pub(super) const STEP: usize = STREAMS * LINE;
/// Pieces beyond so many are not fetched.
const ROOM: usize = 512;

/// The addresses that are still to be fetched.
#[derive(Clone)]
pub(super) struct Streams {
    /// Each one's first cache line, and its bytes from there. A stream takes a quarter of the list.
    pieces: Box<[(usize, usize); ROOM]>,
    count: usize,
    /// The pieces that each stream has begun.
    begun: usize,
    /// The pieces at hand: their starts, the bytes that are done, and the longest one's length.
    starts: [usize; STREAMS],
    done: usize,
    length: usize,
    /// The work from one step to the next, and how much of it is left.
    period: isize,
    wait: isize,
}

impl Default for Streams {
    fn default() -> Self {
        Streams {
            pieces: Box::new([(0, 0); ROOM]),
            count: 0,
            begun: 0,
            starts: [0; STREAMS],
            done: 0,
            length: 0,
            period: 0,
            wait: isize::MAX,
        }
    }
}

impl Streams {
    /// Starts on the rows that some operands have in a tile, to finish them while the products
    /// read `work` bytes.
    pub fn begin(&mut self, operands: &[&Operand], at: &Located, heads: usize, work: usize) {
        (self.count, self.begun, self.length) = (0, 0, 0);
        let together = at.keys().div_ceil(STREAMS / operands.len());
        for operand in operands {
            // Heads that lie close together are fetched with their gaps.
            match operand.span(heads) {
                span if span <= 2 * heads * operand.depth => {
                    self.add(operand, at, 0..span, together)
                }
                _ => (1..=heads)
                    .map(|heads| operand.span(heads))
                    .for_each(|end| {
                        self.add(operand, at, end - operand.depth..end, together);
                    }),
            }
        }
        let rounds = (0..self.count.div_ceil(STREAMS)).map(|number| self.round(number));
        let steps: usize = rounds.map(|(_, length)| length.div_ceil(LINE)).sum();
        (self.period, self.wait) = ((work / steps.max(1)).max(1) as isize, 0);
    }

    /// Fetches nothing more.
    #[inline(always)]
    pub fn stop(&mut self) {
        self.wait = isize::MAX;
    }

    /// Adds these elements of each row. Adjacent rows make pieces of at most `together`.
    fn add(&mut self, operand: &Operand, at: &Located, columns: Range<usize>, together: usize) {
        let bytes = operand.tensor.dtype.bytes();
        let (length, step) = (columns.len() * bytes, operand.row_step() * bytes);
        let together = if step == length { together } else { 1 };
        for (place, rows) in at.runs() {
            let Some(place) = place else { continue };
            let first = (operand.tensor).address(operand.offset(place) + columns.start);
            let mut row = 0;
            while row < rows && self.count < ROOM {
                let start = first + row * step;
                let end = start + together.min(rows - row) * length;
                self.pieces[self.count] = (start / LINE * LINE, end - start / LINE * LINE);
                (self.count, row) = (self.count + 1, row + together);
            }
        }
    }

    /// Fetches what is due after so much more work.
    #[inline(always)]
    pub fn advance(&mut self, work: usize) {
        self.wait -= work as isize;
        while self.wait < 0 {
            if self.done >= self.length {
                if self.begun * STREAMS >= self.count {
                    return self.stop();
                }
                (self.starts, self.length) = self.round(self.begun);
                (self.done, self.begun) = (0, self.begun + 1);
            }
            for start in self.starts {
                prefetch(start.wrapping_add(self.done));
            }
            (self.done, self.wait) = (self.done + LINE, self.wait + self.period);
        }
    }

    /// The start of each stream's piece with this number, and the longest one's length.
    #[inline(always)]
    fn round(&self, number: usize) -> ([usize; STREAMS], usize) {
        let (share, mut starts, mut longest) = (self.count.div_ceil(STREAMS), [0; STREAMS], 0);
        for (stream, start) in starts.iter_mut().enumerate() {
            let piece = self.pieces[(stream * share + number).min(self.count - 1) % ROOM];
            (*start, longest) = (piece.0, longest.max(piece.1));
        }
        (starts, longest)
    }
}
