//! A task's queries and running results, with the rows along the lanes.

use std::ops::Range;

use super::fetch::Fetcher;
use super::softmax::MAX_STRIP;
use crate::Level;
use crate::attention::closures::Rows;
use crate::attention::operands::Operands;
use crate::attention::output::{Destination, Output, Sums, Totals};
use crate::attention::schedule::Task;
use crate::attention::stage;
use crate::buffer::Buffer;
use crate::code::SIDE;
use crate::simd::MAX_LANES;

/// A task's queries and results take at most so many floats, to stay in the second-level cache.
const RESIDENT: usize = 64 * 1024;

/// A strip is set up when it first sees a key, so that its rows can be fetched in the meantime.
#[derive(Clone)]
pub(super) struct Strips {
    /// The most rows in a task: a power of two.
    pub most_rows: usize,
    /// The rows in a strip.
    pub width: usize,
    level: Level,
    /// Whether queries stay pairs of bf16.
    paired: bool,
    q_lines: usize,
    out_lines: usize,
    /// The strips that are set up, as bits.
    ready: u32,
    queries: Buffer,
    results: Buffer,
    tops: Buffer,
    sums: Buffer,
    /// A strip's rows, before and after they are transposed.
    upright: Buffer,
}

/// One strip's share.
pub(super) struct Strip<'a> {
    pub queries: &'a [f32],
    pub results: &'a mut [f32],
    pub tops: &'a mut [f32],
    pub sums: &'a mut [f32],
}

impl Strips {
    pub fn new(level: Level, paired: bool, q_lines: usize, out_lines: usize) -> Strips {
        let (q_room, out_room, width) = (padded(q_lines), padded(out_lines), 2 * level.lanes());
        let most_rows = (1 << (RESIDENT / (q_room + out_room)).ilog2()).clamp(64, SIDE);
        Strips {
            most_rows,
            width,
            level,
            paired,
            q_lines,
            out_lines,
            ready: 0,
            queries: Buffer::new(most_rows * q_room),
            results: Buffer::new(most_rows * out_room),
            tops: Buffer::new(most_rows),
            sums: Buffer::new(most_rows),
            upright: Buffer::new(width * q_room.max(out_room)),
        }
    }

    pub fn rows(&self, strip: usize) -> Range<usize> {
        strip * self.width..(strip + 1) * self.width
    }

    pub fn get(&mut self, strip: usize) -> Strip<'_> {
        let (first, width) = (strip * self.width, self.width);
        Strip {
            queries: &self.queries[first * padded(self.q_lines)..][..self.q_lines * width],
            results: &mut self.results[first * padded(self.out_lines)..][..self.out_lines * width],
            tops: &mut self.tops[first..][..width],
            sums: &mut self.sums[first..][..width],
        }
    }

    pub fn begin(&mut self) {
        self.ready = 0;
    }

    /// Sets a strip up unless it is, and asks for its rows of the result and the next one's queries.
    pub fn prepare(
        &mut self,
        operands: &Operands,
        (task, rows): (&Task, &Rows),
        strip: usize,
        ahead: &mut Fetcher,
    ) {
        if self.ready >> strip & 1 != 0 {
            return;
        }
        self.ready |= 1 << strip;
        let place = |row| rows.place(operands, task.sequence, row);
        for (operand, strip) in [(&operands.out, strip), (&operands.q, strip + 1)] {
            let Range { start, end } = self.rows(strip);
            for row in start..end.min(task.rows.len()) {
                ahead.add(operand, operand.offset(place(row)), 1);
            }
        }
        let (width, room) = (self.width, padded(self.q_lines));
        let offsets = self.rows(strip).map(|row| operands.q.offset(place(row)));
        if self.paired {
            for (offset, to) in offsets.zip(self.upright.chunks_mut(room)) {
                // An odd depth leaves half a word.
                to[self.q_lines - 1] = 0.0;
                stage::row_of_pairs(&operands.q, Some(offset), to);
            }
        } else {
            stage::rows(self.level, &operands.q, offsets, &mut self.upright, room);
        }
        let queries = (&mut self.queries[strip * room * width..], width);
        stage::transpose(self.level, (width, room), (&self.upright, room), queries);
        self.empty(strip);
    }

    fn empty(&mut self, strip: usize) {
        let strip = self.get(strip);
        strip.results.fill(0.0);
        strip.tops.fill(Totals::EMPTY.top);
        strip.sums.fill(Totals::EMPTY.sum);
    }

    /// Hands every row to `output`.
    pub fn end(&mut self, to: Destination, (task, rows): (&Task, &Rows), output: &mut Output) {
        let (width, room) = (self.width, padded(self.out_lines));
        for strip in 0..task.rows.len().div_ceil(width) {
            if self.ready >> strip & 1 == 0 {
                self.empty(strip);
            }
            let Range { start, end } = self.rows(strip);
            let results = (&self.results[start * room..], width);
            stage::transpose(
                self.level,
                (room, width),
                results,
                (&mut self.upright, room),
            );
            let totals = &mut [Totals::EMPTY; MAX_STRIP][..end.min(task.rows.len()) - start];
            for (totals, row) in totals.iter_mut().zip(start..) {
                (totals.top, totals.sum) = (self.tops[row], self.sums[row]);
            }
            let sums = Sums {
                first: start,
                totals,
                values: &mut self.upright,
                pitch: room,
            };
            output.deliver(to, task, rows, sums);
        }
    }
}

/// Transposition takes whole squares.
fn padded(lines: usize) -> usize {
    lines.next_multiple_of(MAX_LANES)
}
