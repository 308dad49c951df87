//! The kernel for many rows, which is bound by multiply-adds.
//!
//! Rows lie along the lanes, in *strips* of two vectors. Queries are transposed once for a task,
//! and keys and values never: the products broadcast their elements.

mod product;
mod softmax;

use std::ops::Range;

use attnc_ir::{Attention, DType, Program};

use self::product::{Kind, Product};
use super::closures::{Closures, Kept, Reach, Tile};
use super::keys::{Located, Locator};
use super::operands::Operands;
use super::output::{Destination, Output, Totals};
use super::prefetch::Prefetcher;
use super::schedule::Task;
use super::sieve::{Column, MOST_STRIPS, Sieve};
use super::stage;
use crate::buffer::Buffer;
use crate::code::{SIDE, Shape};
use crate::level::Pairs;
use crate::simd::MAX_LANES;
use crate::{Level, Tiles};

/// The keys in a tile.
const KEYS: usize = 64;
/// A task's queries and results take at most so many floats, to stay in the second-level cache.
const RESIDENT: usize = 64 * 1024;

/// One worker's scratch.
#[derive(Clone)]
pub(super) struct Wide {
    /// The most rows in a task: a power of two.
    pub most_rows: usize,
    level: Level,
    /// Whether the products take bf16 as it is.
    pairs: Option<Pairs>,
    width: usize,
    /// The lines of a strip's queries, and of its results.
    q_lines: usize,
    out_lines: usize,
    closures: Closures,
    locator: Locator,
    /// The tile at hand, and the one after it.
    located: [Located; 2],
    sieve: Sieve,
    ahead: Prefetcher,
    reaches: Vec<Reach>,
    queries: Buffer,
    keys: Buffer,
    values: Buffer,
    scores: Buffer,
    paired: Buffer,
    results: Buffer,
    tops: Buffer,
    sums: Buffer,
    /// A strip's rows, before and after they are transposed.
    upright: Buffer,
}

impl Wide {
    pub fn new(program: &Program, op: &Attention, level: Level) -> Wide {
        let geometry = op.geometry(program);
        let pairs = level
            .pairs
            .filter(|_| program.tensors[op.k].dtype == DType::Bf16);
        let q_lines = geometry.dim.div_ceil(if pairs.is_some() { 2 } else { 1 });
        let out_lines = geometry.value_dim.next_multiple_of(2);
        let (q_room, out_room) = (padded(q_lines), padded(out_lines));
        let most_rows = (1 << (RESIDENT / (q_room + out_room)).ilog2()).clamp(64, SIDE);
        let width = 2 * level.lanes();
        assert!(most_rows <= MOST_STRIPS * width);
        Wide {
            most_rows,
            level,
            pairs,
            width,
            q_lines,
            out_lines,
            closures: Closures::new(program, op, Shape::Inner),
            locator: Locator::new(program, op),
            located: Default::default(),
            sieve: Sieve::new(program, op),
            ahead: Prefetcher::default(),
            reaches: vec![Reach::default(); most_rows / width],
            queries: Buffer::new(most_rows * q_room),
            keys: Buffer::new(KEYS * stage::pitch(q_lines)),
            values: Buffer::new(KEYS * stage::pitch(out_lines)),
            scores: Buffer::new(KEYS * width),
            paired: Buffer::new(KEYS * width / 2),
            results: Buffer::new(most_rows * out_room),
            tops: Buffer::new(most_rows),
            sums: Buffer::new(most_rows),
            upright: Buffer::new(width * q_room.max(out_room)),
        }
    }

    pub fn forget(&mut self) {
        self.closures.forget();
        self.locator.forget();
        self.sieve.forget();
    }

    pub fn run(&mut self, to: Destination, task: &Task, output: &mut Output) -> Tiles {
        let (operands, width) = (to.operands, self.width);
        let strips = task.rows.len().div_ceil(width);
        self.begin(operands, task, strips);
        let keys = self.closures.rows.reach(0..strips * width).any;
        // Products take keys in twos. The second of two must not depend on the other strips.
        let keys = keys.start & !1..keys.end.next_multiple_of(2).min(task.keys.end);
        self.sieve
            .begin(task, &self.closures.rows, keys, (width, KEYS));
        let (mut next, mut multiplied) = (self.find(operands, task), 0);
        while let Some(column) = next {
            self.located.swap(0, 1);
            next = self.find(operands, task);
            let mut staged = false;
            for strip in 0..strips {
                let Some((tile, kept)) = self.visible(operands, strip, &column) else {
                    continue;
                };
                if !std::mem::replace(&mut staged, true) {
                    self.stage(operands, &column.keys);
                }
                self.multiply(operands, strip, &tile, kept);
                multiplied += 1;
            }
        }
        self.end(to, task, output);
        let all = (strips * task.keys.len().div_ceil(KEYS)) as u64;
        Tiles {
            skipped: all - multiplied,
            all,
        }
    }

    fn begin(&mut self, operands: &Operands, task: &Task, strips: usize) {
        let (width, room) = (self.width, padded(self.q_lines));
        self.closures.begin(operands, task, strips * width);

        let rows = &self.closures.rows;
        for strip in 0..strips {
            self.reaches[strip] = rows.reach(strip * width..(strip + 1) * width);
            for (row, to) in (strip * width..).zip(self.upright.chunks_mut(room).take(width)) {
                let offset = operands.q.offset(rows.place(operands, task.sequence, row));
                if self.pairs.is_some() {
                    // An odd depth leaves half a word.
                    to[self.q_lines - 1] = 0.0;
                    stage::row_of_pairs(&operands.q, Some(offset), to);
                } else {
                    stage::row(self.level, &operands.q, offset, to);
                }
            }
            let queries = &mut self.queries[strip * room * width..];
            stage::transpose(
                self.level,
                (width, room),
                (&self.upright, room),
                (queries, width),
            );
        }
        self.results[..strips * width * padded(self.out_lines)].fill(0.0);
        self.tops.fill(Totals::EMPTY.top);
        self.sums.fill(Totals::EMPTY.sum);
    }

    /// Finds the next tile, and has it fetched during this one's products.
    fn find(&mut self, operands: &Operands, task: &Task) -> Option<Column> {
        self.ahead.clear();
        let column = self.sieve.next(operands)?;
        (self.locator).locate(operands, task, column.keys.clone(), &mut self.located[1]);
        self.ahead.add(&operands.k, &self.located[1], 1);
        self.ahead.add(&operands.v, &self.located[1], 1);
        Some(column)
    }

    /// What a strip sees of a tile, as an even number of keys that starts on an even one.
    fn visible(
        &mut self,
        operands: &Operands,
        strip: usize,
        column: &Column,
    ) -> Option<(Tile, Kept)> {
        let (keys, mut kept) = (&column.keys, column.kept(strip));
        let any = &self.reaches[strip].any;
        let mut tile = Tile {
            rows: strip * self.width..(strip + 1) * self.width,
            keys: keys.start.max(any.start)..keys.end.min(any.end),
        };
        if tile.keys.is_empty() {
            return None;
        }

        tile.keys = tile.keys.start & !1..tile.keys.end.next_multiple_of(2);
        if kept == Kept::Some {
            let real = tile.keys.end.min(keys.end) - tile.keys.start;
            kept = self.closures.test(operands, &tile, real * self.width);
        }
        (kept != Kept::Nothing).then_some((tile, kept))
    }

    /// Copies keys and values to their places in the tile. The first key is even.
    fn stage(&mut self, operands: &Operands, keys: &Range<usize>) {
        let (level, Operands { k, v, .. }) = (self.level, operands);
        let (k_pitch, v_pitch) = (stage::pitch(self.q_lines), stage::pitch(self.out_lines));
        let (first, count) = (keys.start % KEYS, keys.len());

        let (at, staged) = (&self.located[0], &mut self.keys[first * k_pitch..]);
        if self.pairs.is_some() {
            at.for_each(k, |key, at| {
                stage::row_of_pairs(k, at, &mut staged[key * k_pitch..])
            });
            stage::interleaved(
                level,
                v,
                at,
                &mut self.values[first / 2 * v_pitch..],
                v_pitch,
            );
        } else {
            let values = &mut self.values[first * v_pitch..];
            stage::widened(level, k, at, staged, k_pitch);
            stage::widened(level, v, at, values, v_pitch);
            // The key that makes the count even has no weight, but zero times NaN is NaN.
            values[count * v_pitch..count.next_multiple_of(2) * v_pitch].fill(0.0);
        }
    }

    fn multiply(&mut self, operands: &Operands, strip: usize, tile: &Tile, kept: Kept) {
        let (level, width, first) = (self.level, self.width, tile.keys.start % KEYS);
        let (k_pitch, v_pitch) = (stage::pitch(self.q_lines), stage::pitch(self.out_lines));
        let scores = &mut self.scores[..tile.keys.len() * width];
        let product = Product {
            left: &self.keys[first * k_pitch..],
            pitch: k_pitch,
            right: &self.queries[strip * padded(self.q_lines) * width..][..self.q_lines * width],
            kind: Kind::Scores {
                scale: operands.scale,
            },
        };
        product.run(level, self.pairs, &mut self.ahead, scores);

        self.closures.apply(operands, tile, kept, scores);
        let (rows, row) = (&self.closures.rows, tile.rows.start);
        if !self.reaches[strip].covers(&tile.keys) {
            softmax::cut(
                level,
                &rows.first[row..],
                &rows.end[row..],
                tile.keys.start,
                scores,
            );
        }
        let decay = softmax::weigh(level, &mut self.tops[row..], &mut self.sums[row..], scores);

        let (mut weights, mut first) = (&*scores, first);
        if self.pairs.is_some() {
            softmax::pair(level, weights, &mut self.paired);
            (weights, first) = (&self.paired[..weights.len() / 2], first / 2);
        }
        let product = Product {
            left: &self.values[first * v_pitch..],
            pitch: v_pitch,
            right: weights,
            kind: Kind::Values { decay: &decay },
        };
        let results = &mut self.results[strip * padded(self.out_lines) * width..];
        product.run(
            level,
            self.pairs,
            &mut self.ahead,
            &mut results[..self.out_lines * width],
        );
    }

    fn end(&mut self, to: Destination, task: &Task, output: &mut Output) {
        let (width, room) = (self.width, padded(self.out_lines));
        for row in 0..task.rows.len() {
            if row % width == 0 {
                let results = (&self.results[row * room..], width);
                stage::transpose(
                    self.level,
                    (room, width),
                    results,
                    (&mut self.upright, room),
                );
            }
            let (top, sum) = (self.tops[row], self.sums[row]);
            let values = &mut self.upright[row % width * room..][..to.operands.v.depth];
            output.deliver(
                to,
                (task, &self.closures.rows, row),
                Totals { top, sum },
                values,
            );
        }
    }
}

/// Transposition takes whole squares.
fn padded(lines: usize) -> usize {
    lines.next_multiple_of(MAX_LANES)
}
