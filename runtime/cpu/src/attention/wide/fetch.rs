//! Fetches rows that will soon be needed, a little during each block of a product.

use crate::attention::keys::Located;
use crate::attention::operands::Operand;
use crate::simd::{LINE, prefetch};

/// The cache lines that are fetched together.
const BURST: usize = 4;
/// Ranges beyond so many are not fetched.
const ROOM: usize = 512;

/// A stack of ranges of addresses: what was added last is needed first.
#[derive(Clone)]
pub(super) struct Fetcher {
    ranges: Box<[(usize, usize); ROOM]>,
    count: usize,
}

impl Default for Fetcher {
    fn default() -> Self {
        Fetcher {
            ranges: Box::new([(0, 0); ROOM]),
            count: 0,
        }
    }
}

impl Fetcher {
    pub fn clear(&mut self) {
        self.count = 0;
    }

    pub fn add_tile(&mut self, operand: &Operand, at: &Located) {
        for (place, rows) in at.runs() {
            let Some(first) = place.map(|place| operand.offset(place)) else {
                continue;
            };
            if operand.row_step() == operand.depth {
                self.add(operand, first, rows);
            } else {
                (0..rows).for_each(|row| self.add(operand, first + row * operand.row_step(), 1));
            }
        }
    }

    /// Adds adjacent rows.
    #[inline]
    pub fn add(&mut self, operand: &Operand, offset: usize, rows: usize) {
        let start = operand.tensor.address(offset);
        let end = start + rows * operand.row_bytes();
        match self.ranges[..self.count].last_mut() {
            Some(last) if last.1 == start => last.1 = end,
            _ if self.count < ROOM => {
                self.ranges[self.count] = (start / LINE * LINE, end);
                self.count += 1;
            }
            _ => {}
        }
    }

    /// Fetches about so many more cache lines.
    #[inline(always)]
    pub fn advance(&mut self, lines: usize) {
        for _ in 0..lines / BURST {
            let Some((start, end)) = self.ranges.get_mut(self.count.wrapping_sub(1)) else {
                return;
            };
            (0..BURST).for_each(|line| prefetch(*start + line * LINE));
            *start += BURST * LINE;
            self.count -= usize::from(start >= end);
        }
    }
}
