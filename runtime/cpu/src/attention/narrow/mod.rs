//! The kernel for a few rows, as in decoding, which is bound by memory.
//!
//! Where a key's heads lie side by side, one task takes several of them, so that it reads whole
//! pages. Values are fetched while keys are multiplied, and the next keys while values are.

mod kernels;
mod lines;

use attnc_ir::{Attention, Program};

use self::kernels::Pass;
use self::lines::Lines;
use super::closures::{Closures, Kept, Tile};
use super::keys::{Located, Locator};
use super::operands::{Operand, Operands};
use super::output::{Destination, Output, Totals};
use super::prefetch::Prefetcher;
use super::schedule::Task;
use super::sieve::{Column, Sieve};
use super::stage;
use crate::buffer::Buffer;
use crate::code::{AREA, Shape};
use crate::simd::MAX_LANES;
use crate::{Level, Tiles};

/// The rows of a task, over all its heads.
const MOST_ROWS: usize = 64;
/// The keys in a tile are a power of two between these.
const FEWEST_KEYS: usize = MAX_LANES;
const MOST_KEYS: usize = 128;
/// The most bytes in a tile's keys, which is the distance that it fetches ahead.
const TILE_BYTES: usize = 128 * 1024;

/// One worker's scratch.
#[derive(Clone)]
pub(super) struct Narrow {
    closures: Closures,
    sieve: Sieve,
    locator: Locator,
    /// The tile at hand, and the one after it.
    located: [Located; 2],
    ahead: Prefetcher,
    keys: Source,
    values: Source,
    queries: Buffer,
    scores: Buffer,
    results: Buffer,
}

/// Reads keys or values: in place, unless their rows end within a vector.
#[derive(Clone)]
struct Source {
    /// The length of a row, in whole vectors.
    room: usize,
    staged: Buffer,
}

impl Source {
    fn new(depth: usize, level: Level) -> Source {
        let room = depth.next_multiple_of(level.lanes());
        Source {
            room,
            staged: Buffer::new(if room == depth { 0 } else { MOST_KEYS * room }),
        }
    }

    /// Puts a row of queries or results into the order in which lines are read, or `back` from it.
    fn reorder(&self, level: Level, operand: &Operand, back: bool, row: &mut [f32]) {
        if self.staged.is_empty() {
            kernels::reorder(level, operand.tensor.dtype, back, row);
        }
    }

    /// Calls `read` with the number and the lines of each of a task's heads.
    fn for_each_head(
        &mut self,
        (level, operand): (Level, &Operand),
        task: &Task,
        at: &mut Located,
        mut read: impl FnMut(usize, &Lines),
    ) {
        let mut stored = Lines::new(operand.tensor.dtype, operand.depth);
        for head in 0..task.heads() {
            at.set_head(task.kv_head + head);
            if self.staged.is_empty() {
                stored.point(operand, at);
                read(head, &stored);
            } else {
                stage::widened(level, operand, at, &mut self.staged, self.room);
                read(
                    head,
                    &Lines::staged(&self.staged[..at.keys() * self.room], self.room),
                );
            }
        }
        at.set_head(task.kv_head);
    }
}

impl Narrow {
    /// Whether it takes a sequence with so many rows for each key head. With more, the wide kernel
    /// fills over half of its lanes.
    pub fn takes(operands: &Operands, rows: usize) -> bool {
        rows <= operands.context.level.lanes()
    }

    /// How many key heads a task of such a sequence has.
    pub fn heads(operands: &Operands, rows: usize) -> usize {
        let k = &operands.k;
        if !Narrow::takes(operands, rows) || k.axes.head < k.axes.row {
            return 1;
        }
        let fitting = TILE_BYTES / (FEWEST_KEYS * k.row_bytes());
        k.heads
            .div_ceil(k.heads.div_ceil(fitting.min(MOST_ROWS / rows.max(1))))
    }

    pub fn new(program: &Program, op: &Attention, level: Level) -> Narrow {
        let geometry = op.geometry(program);
        let [keys, values] = [geometry.dim, geometry.value_dim].map(|n| Source::new(n, level));
        Narrow {
            closures: Closures::new(program, op, Shape::Outer),
            sieve: Sieve::new(program, op),
            locator: Locator::new(program, op),
            located: Default::default(),
            ahead: Prefetcher::default(),
            queries: Buffer::new(MOST_ROWS * keys.room),
            scores: Buffer::new(AREA),
            results: Buffer::new(MOST_ROWS * values.room),
            keys,
            values,
        }
    }

    pub fn forget(&mut self) {
        self.closures.forget();
        self.locator.forget();
        self.sieve.forget();
    }

    pub fn run(&mut self, to: Destination, task: &Task, output: &mut Output) -> Tiles {
        let (operands, count) = (to.operands, task.rows.len());
        self.closures.begin(operands, task, count);
        for (row, query) in self
            .queries
            .chunks_mut(self.keys.room)
            .take(count)
            .enumerate()
        {
            let place = self.closures.rows.place(operands, task.sequence, row);
            stage::row(
                operands.context.level,
                &operands.q,
                operands.q.offset(place),
                query,
            );
            self.keys
                .reorder(operands.context.level, &operands.k, false, query);
        }
        self.results[..count * self.values.room].fill(0.0);
        let totals = &mut [Totals::EMPTY; MOST_ROWS][..count];

        let width = (TILE_BYTES / (task.heads() * operands.k.row_bytes())).min(AREA / count);
        let width = 1 << width.clamp(FEWEST_KEYS, MOST_KEYS).ilog2();
        let keys = self.closures.rows.reach(0..count).any;
        self.sieve
            .begin(task, &self.closures.rows, keys, (count, width));
        let (mut next, mut multiplied) = (self.find(operands, task), 0);
        while let Some(column) = next {
            self.located.swap(0, 1);
            next = self.find(operands, task);
            // Scores fill a rectangle. The keys that this adds get no weight.
            let keys = column.keys.start..column.keys.start + width;
            let (tile, mut kept) = (
                Tile {
                    rows: 0..count,
                    keys,
                },
                column.kept(0),
            );
            if kept == Kept::Some {
                kept = self.closures.test(operands, &tile, count * width);
            }
            if kept != Kept::Nothing {
                self.score(operands, task, width);
                (self.closures).apply(operands, &tile, kept, &mut self.scores[..count * width]);
                self.weigh(operands.context.level, &column, width, totals);
                self.accumulate(operands, task, width, next.is_some());
                multiplied += 1;
            }
        }

        for (row, &totals) in totals.iter().enumerate() {
            let values = &mut self.results[row * self.values.room..][..operands.v.depth];
            self.values
                .reorder(operands.context.level, &operands.v, true, values);
            output.deliver(to, (task, &self.closures.rows, row), totals, values);
        }
        let all = task.keys.len().div_ceil(width) as u64;
        Tiles {
            skipped: all - multiplied,
            all,
        }
    }

    /// Finds and locates the next tile.
    fn find(&mut self, operands: &Operands, task: &Task) -> Option<Column> {
        let column = self.sieve.next(operands)?;
        (self.locator).locate(operands, task, column.keys.clone(), &mut self.located[1]);
        Some(column)
    }

    fn score(&mut self, operands: &Operands, task: &Task, pitch: usize) {
        let (level, Operands { k, v, scale, .. }) = (operands.context.level, operands);
        let (rows, room, ahead) = (task.sequence.rows, self.keys.room, &mut self.ahead);
        ahead.clear();
        ahead.add(v, &self.located[0], task.heads());
        self.keys
            .for_each_head((level, k), task, &mut self.located[0], |head, lines| {
                let queries = &self.queries[head * rows * room..][..rows * room];
                let pass = Pass {
                    level,
                    lines,
                    pitch,
                    ahead,
                    pace: v.row_bytes(),
                };
                pass.score(queries, *scale, &mut self.scores[head * rows * pitch..]);
            });
    }

    fn weigh(
        &mut self,
        level: Level,
        Column { keys, .. }: &Column,
        pitch: usize,
        totals: &mut [Totals],
    ) {
        let rows = (self.scores.chunks_mut(pitch)).zip(self.results.chunks_mut(self.values.room));
        for (row, ((scores, results), totals)) in rows.zip(totals).enumerate() {
            let within = |key: usize| key.clamp(keys.start, keys.end) - keys.start;
            let scores = &mut scores[..keys.len().next_multiple_of(MAX_LANES)];
            scores[..within(self.closures.rows.first[row])].fill(f32::NEG_INFINITY);
            scores[within(self.closures.rows.end[row])..].fill(f32::NEG_INFINITY);
            kernels::weigh(level, totals, scores, results);
        }
    }

    /// `more` is whether another tile follows.
    fn accumulate(&mut self, operands: &Operands, task: &Task, pitch: usize, more: bool) {
        let (level, Operands { k, v, .. }) = (operands.context.level, operands);
        let (rows, room, ahead) = (task.sequence.rows, self.values.room, &mut self.ahead);
        ahead.clear();
        if more {
            ahead.add(k, &self.located[1], task.heads());
        }
        self.values
            .for_each_head((level, v), task, &mut self.located[0], |head, lines| {
                let results = &mut self.results[head * rows * room..][..rows * room];
                let pass = Pass {
                    level,
                    lines,
                    pitch,
                    ahead,
                    pace: k.row_bytes(),
                };
                pass.accumulate(&self.scores[head * rows * pitch..], results);
            });
    }
}
