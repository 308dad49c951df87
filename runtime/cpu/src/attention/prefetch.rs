//! Fetches the next keys or values, in the order of memory, while the present ones are multiplied.

use super::keys::Located;
use super::operands::Operand;
use crate::code::SIDE;
use crate::simd::{LINE, prefetch};

/// The addresses that are still to be fetched.
#[derive(Clone)]
pub(super) struct Prefetcher {
    /// The start and the end of each range.
    ranges: Box<[(usize, usize); SIDE]>,
    count: usize,
    taken: usize,
    now: (usize, usize),
}

impl Default for Prefetcher {
    fn default() -> Self {
        Prefetcher {
            ranges: Box::new([(0, 0); SIDE]),
            count: 0,
            taken: 0,
            now: (0, 0),
        }
    }
}

impl Prefetcher {
    pub fn clear(&mut self) {
        (self.count, self.taken, self.now) = (0, 0, (0, 0));
    }

    /// Adds a tile's rows, for `heads` heads.
    pub fn add(&mut self, operand: &Operand, at: &Located, heads: usize) {
        let bytes = operand.tensor.dtype.bytes();
        let (length, step) = (operand.span(heads) * bytes, operand.row_step() * bytes);
        for (place, rows) in at.runs() {
            let Some(place) = place else { continue };
            let start = operand.tensor.address(operand.offset(place));
            let (pieces, length) = if step == length {
                (1, rows * length)
            } else {
                (rows, length)
            };
            for (piece, range) in self.ranges[self.count..]
                .iter_mut()
                .take(pieces)
                .enumerate()
            {
                let start = start + piece * step;
                *range = (start / LINE * LINE, start + length);
            }
            self.count = SIDE.min(self.count + pieces);
        }
    }

    /// Fetches about so many more bytes.
    #[inline(always)]
    pub fn advance(&mut self, bytes: usize) {
        let ((mut at, mut end), mut lines) = (self.now, bytes.div_ceil(LINE));
        while lines > 0 {
            if at >= end {
                if self.taken == self.count {
                    break;
                }
                (at, end) = self.ranges[self.taken % SIDE];
                self.taken += 1;
            }
            let burst = if lines >= 4 && at + 3 * LINE < end {
                (0..4).for_each(|line| prefetch(at + line * LINE));
                4
            } else {
                prefetch(at);
                1
            };
            (at, lines) = (at + burst * LINE, lines - burst);
        }
        self.now = (at, end);
    }
}
