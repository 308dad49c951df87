//! The kernel for a few rows, as in decoding, which is bound by memory.
//!
//! Where a key's heads lie side by side, one task takes several of them, so that it reads whole
//! pages. The next tile is fetched while one is multiplied.

mod kernels;
mod lines;
mod order;
mod softmax;
mod source;
mod streams;

use std::ops::Range;

use attnc_ir::{Attention, MAX_HEAD_DIM, Program};

use self::kernels::Weights;
use self::lines::Lines;
use self::order::{BLOCK, blocks};
use self::softmax::Running;
use self::source::Source;
use self::streams::Streams;
use super::closures::{Closures, Kept, Rows, Tile};
use super::keys::{Located, Locator};
use super::operands::Operands;
use super::output::{Destination, Output, Sums};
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
/// The bytes that a tile's keys should take, and the most. Two tiles, with their values, stay in
/// the second-level cache.
const TILE_BYTES: usize = 32 * 1024;
const MOST_TILE_BYTES: usize = 128 * 1024;

/// One worker's scratch.
#[derive(Clone)]
pub(super) struct Narrow {
    closures: Closures,
    sieve: Sieve,
    locator: Locator,
    /// The tile at hand, and the one after it.
    located: [Located; 2],
    ahead: Streams,
    keys: Source,
    values: Source,
    queries: Buffer,
    scores: Buffer,
    weights: Buffer,
    results: Buffer,
}

/// What a task keeps from tile to tile, beside its results.
struct State<'a> {
    /// For the keys and for the values.
    lines: [Lines<'a>; 2],
    running: [Running; MOST_ROWS],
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
        let fitting = MOST_TILE_BYTES / (FEWEST_KEYS * k.row_bytes());
        k.heads
            .div_ceil(k.heads.div_ceil(fitting.min(MOST_ROWS / rows.max(1))))
    }

    pub fn new(program: &Program, op: &Attention, level: Level) -> Narrow {
        let geometry = op.geometry(program);
        let [keys, values] = [(op.k, geometry.dim), (op.v, geometry.value_dim)]
            .map(|(tensor, depth)| Source::new(program.tensors[tensor].dtype, depth, level));
        Narrow {
            closures: Closures::new(program, op, Shape::Outer),
            sieve: Sieve::new(program, op),
            locator: Locator::new(program, op),
            located: Default::default(),
            ahead: Streams::default(),
            queries: Buffer::new(MOST_ROWS * keys.order.room),
            scores: Buffer::new(AREA),
            weights: Buffer::new(MOST_ROWS * MOST_KEYS),
            results: Buffer::new(MOST_ROWS * values.order.room),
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
        let width = (TILE_BYTES / (task.heads() * operands.k.row_bytes())).min(AREA / count);
        let width = 1 << width.clamp(FEWEST_KEYS, MOST_KEYS).ilog2();
        self.begin(operands, task, width);
        let mut state = State {
            lines: [&operands.k, &operands.v]
                .map(|x| Lines::new(x.tensor.dtype, x.depth, x.row_step())),
            running: [Running::EMPTY; MOST_ROWS],
        };
        let (mut next, mut multiplied) = (self.find(operands, task), 0);
        while let Some(column) = next {
            self.located.swap(0, 1);
            next = self.find(operands, task);
            // Scores fill a rectangle. The keys that this adds get no weight.
            let tile = Tile {
                rows: 0..count,
                keys: column.keys.start..column.keys.start + width,
            };
            let kept = match column.kept(0) {
                Kept::Some => Kept::of(self.closures.test(operands, &tile)),
                decided => decided,
            };
            if kept != Kept::Nothing {
                self.multiply(
                    operands,
                    task,
                    (&tile, kept),
                    (multiplied == 0, next.is_some()),
                    &mut state,
                );
                multiplied += 1;
            }
        }
        self.end(to, task, &state.running, output);
        let all = task.keys.len().div_ceil(width) as u64;
        Tiles {
            skipped: all - multiplied,
            all,
        }
    }

    fn begin(&mut self, operands: &Operands, task: &Task, width: usize) {
        let (count, q, query) = (task.rows.len(), &operands.q, &mut [0.0; MAX_HEAD_DIM]);
        self.closures.begin(operands, task, count);
        let rows = &self.closures.rows;
        for (block, row) in each_row(task) {
            let offset = q.offset(rows.place(operands, task.sequence, row));
            stage::rows(operands.context.level, q, [offset].into_iter(), query, 0);
            (self.keys.order).put(query, (&block, row), &mut self.queries);
        }
        self.results[..count * self.values.order.room].fill(0.0);
        (self.sieve).begin(task, rows, rows.reach(0..count).any, (count, width));
    }

    /// Finds and locates the next tile.
    fn find(&mut self, operands: &Operands, task: &Task) -> Option<Column> {
        let column = self.sieve.next(operands)?;
        (self.locator).locate(operands, task, column.keys.clone(), &mut self.located[1]);
        Some(column)
    }

    /// `first` and `more` say whether no tile came before, and whether another follows.
    fn multiply<'a>(
        &mut self,
        operands: &'a Operands,
        task: &Task,
        (tile, kept): (&Tile, Kept),
        (first, more): (bool, bool),
        State {
            lines: [keys, values],
            running,
        }: &mut State<'a>,
    ) {
        let (level, Operands { k, v, scale, .. }) = (operands.context.level, operands);
        let (heads, rows, pitch) = (task.heads(), task.sequence.rows, tile.keys.len());
        let ([at, next], scores) = (
            &mut self.located,
            &mut self.scores[..tile.rows.len() * pitch],
        );
        let (ahead, passes) = (&mut self.ahead, heads * rows.div_ceil(BLOCK) * at.keys());
        let fetch_next = |ahead: &mut Streams, bytes| match more {
            true => ahead.begin(&[k, v], next, heads, passes * bytes),
            false => ahead.stop(),
        };
        // Nothing has fetched the first tile, so its values go first.
        match first {
            true => ahead.begin(&[v], at, heads, passes * self.keys.bytes),
            false => fetch_next(ahead, self.keys.bytes + self.values.bytes),
        }

        let order = self.keys.order;
        self.keys.for_each_head((k, keys), task, at, |head, lines| {
            for block in blocks(head, rows) {
                let queries = (&self.queries[order.span(&block)], block.len());
                let scores = (&mut scores[block.start * pitch..], pitch);
                kernels::score(level, lines, queries, *scale, scores, ahead);
            }
        });

        (self.closures).apply(operands, tile, (kept == Kept::Some).then_some(0), scores);
        let padded = cut(&self.closures.rows, tile, at.keys(), scores);
        let weights: &mut [Weights] = self.weights.as_chunks_mut().0;
        let order = self.values.order;
        let results = (&mut self.results[..], order);
        softmax::weigh(
            level,
            (heads, rows, padded),
            (scores, pitch),
            running,
            weights,
            results,
        );

        if first {
            fetch_next(ahead, self.values.bytes);
        }
        self.values
            .for_each_head((v, values), task, at, |head, lines| {
                for block in blocks(head, rows) {
                    let results = &mut self.results[order.span(&block)];
                    kernels::accumulate(level, lines, &weights[block], results, ahead);
                }
            });
    }

    fn end(&self, to: Destination, task: &Task, running: &[Running], output: &mut Output) {
        let values = &mut [0.0; MAX_HEAD_DIM];
        for (block, row) in each_row(task) {
            (self.values.order).get(&self.results, (&block, row), values);
            let totals = running[row].totals();
            output.deliver(
                to,
                task,
                &self.closures.rows,
                Sums::one(row, &totals, values),
            );
        }
    }
}

/// Each row of a task, with its block.
fn each_row(task: &Task) -> impl Iterator<Item = (Range<usize>, usize)> {
    let blocks = (0..task.heads()).flat_map(|head| blocks(head, task.sequence.rows));
    blocks.flat_map(|block| block.clone().map(move |row| (block.clone(), row)))
}

/// Removes the scores outside each row's range, or past the tile's `count` keys. It gives the count
/// in whole vectors.
fn cut(rows: &Rows, tile: &Tile, count: usize, scores: &mut [f32]) -> usize {
    let padded = count.next_multiple_of(MAX_LANES);
    let within = |key: usize| key.saturating_sub(tile.keys.start).min(count);
    for row in tile.rows.clone() {
        let (first, end) = (within(rows.first[row]), within(rows.end[row]));
        if (first, end) != (0, padded) {
            let scores = &mut scores[row * tile.keys.len()..][..padded];
            scores[..first].fill(f32::NEG_INFINITY);
            scores[end..].fill(f32::NEG_INFINITY);
        }
    }
    padded
}
