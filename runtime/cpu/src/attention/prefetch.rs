//! Fetches the next keys or values while the present ones are multiplied.

use super::keys::Located;
use super::operands::Operand;
use crate::code::SIDE;
use crate::simd::{LINE, prefetch};

/// A core reads memory much faster from several places at once than from one.
const STREAMS: usize = 4;

/// The addresses that are still to be fetched.
#[derive(Clone)]
pub(super) struct Prefetcher {
    /// Each one's first cache line, and how many it has. A stream takes a quarter of the list.
    pieces: Box<[(usize, usize); SIDE]>,
    count: usize,
    /// The pieces that each stream has begun.
    begun: usize,
    heads: [usize; STREAMS],
    /// The lines that are left of the longest piece at hand.
    left: usize,
}

impl Default for Prefetcher {
    fn default() -> Self {
        Prefetcher {
            pieces: Box::new([(0, 0); SIDE]),
            count: 0,
            begun: 0,
            heads: [0; STREAMS],
            left: 0,
        }
    }
}

impl Prefetcher {
    pub fn clear(&mut self) {
        (self.count, self.begun, self.left) = (0, 0, 0);
    }

    /// Adds a tile's rows, for `heads` heads.
    pub fn add(&mut self, operand: &Operand, at: &Located, heads: usize) {
        let bytes = operand.tensor.dtype.bytes();
        let (length, step) = (operand.span(heads) * bytes, operand.row_step() * bytes);
        let together = if step == length {
            at.keys().div_ceil(STREAMS)
        } else {
            1
        };
        for (place, rows) in at.runs() {
            let Some(place) = place else { continue };
            let (first, mut row) = (operand.tensor.address(operand.offset(place)), 0);
            while row < rows && self.count < SIDE {
                let start = first + row * step;
                let end = start + together.min(rows - row) * length;
                self.pieces[self.count] = (start, end.div_ceil(LINE) - start / LINE);
                (self.count, row) = (self.count + 1, row + together);
            }
        }
    }

    /// Fetches about so many more bytes.
    #[inline(always)]
    pub fn advance(&mut self, bytes: usize) {
        for _ in 0..bytes.div_ceil(STREAMS * LINE) {
            if self.left == 0 && !self.begin() {
                return;
            }
            self.left -= 1;
            for head in &mut self.heads {
                prefetch(*head);
                *head = head.wrapping_add(LINE);
            }
        }
    }

    #[inline(always)]
    fn begin(&mut self) -> bool {
        let share = self.count.div_ceil(STREAMS);
        if self.begun == share {
            return false;
        }
        for (stream, head) in self.heads.iter_mut().enumerate() {
            let (start, lines) =
                self.pieces[(stream * share + self.begun).min(self.count - 1) % SIDE];
            (*head, self.left) = (start, self.left.max(lines));
        }
        self.begun += 1;
        true
    }
}
