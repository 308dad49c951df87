//! The kernel for a few rows, as in decoding, which is bound by memory.

mod kernels;

use attnc_ir::{Attention, DType, Program};

use self::kernels::{Lines, Stream};
use super::closures::{Closures, Kept, Tile};
use super::keys::{Located, Locator};
use super::operands::{Operand, Operands};
use super::output::{Destination, Output, Totals};
use super::schedule::Task;
use super::stage;
use crate::buffer::Buffer;
use crate::code::Shape;
use crate::simd::MAX_LANES;
use crate::{Level, Tiles};

/// The keys in a tile.
const KEYS: usize = 128;

/// One worker's scratch.
#[derive(Clone)]
pub(super) struct Narrow {
    /// With more rows, the wide kernel fills over half of its lanes.
    pub most_rows: usize,
    level: Level,
    closures: Closures,
    locator: Locator,
    /// The tile at hand, and the one after it.
    located: [Located; 2],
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
            staged: Buffer::new(if room == depth { 0 } else { KEYS * room }),
        }
    }

    fn lines<'a>(&'a mut self, level: Level, of: &'a Operand, at: &Located, n: usize) -> Lines<'a> {
        if self.staged.is_empty() {
            return Lines::stored(of, at, n);
        }
        stage::widened(level, of, at, &mut self.staged, self.room);
        Lines::staged(&self.staged, self.room, n)
    }
}

impl Narrow {
    pub fn new(program: &Program, op: &Attention, level: Level) -> Narrow {
        let (geometry, most_rows) = (op.geometry(program), level.lanes());
        let [keys, values] = [geometry.dim, geometry.value_dim].map(|n| Source::new(n, level));
        Narrow {
            most_rows,
            level,
            closures: Closures::new(program, op, Shape::Outer),
            locator: Locator::new(program, op),
            located: Default::default(),
            queries: Buffer::new(most_rows * keys.room),
            scores: Buffer::new(most_rows * KEYS),
            results: Buffer::new(most_rows * values.room),
            keys,
            values,
        }
    }

    pub fn run(&mut self, to: Destination, task: &Task, output: &mut Output) -> Tiles {
        let (operands, count) = (to.operands, task.rows.len());
        self.closures.begin(operands, task, count);
        self.locator.begin(task);
        for (row, query) in self
            .queries
            .chunks_mut(self.keys.room)
            .take(count)
            .enumerate()
        {
            let place = self.closures.rows.place(operands, task.sequence, row);
            stage::row(self.level, &operands.q, operands.q.offset(place), query);
        }
        self.results[..count * self.values.room].fill(0.0);
        let totals = &mut [Totals::EMPTY; MAX_LANES][..count];

        let keys = self.closures.rows.reach(0..count).any;
        let (block, mut multiplied) = (
            Tile {
                rows: 0..count,
                keys,
            },
            0,
        );
        let mut next = self.find(operands, task, &block, block.keys.start);
        while let Some((tile, mut kept)) = next {
            self.located.swap(0, 1);
            next = self.find(operands, task, &block, tile.keys.end);
            if kept == Kept::Some {
                kept = self.closures.test(operands, &full_width(&tile));
            }
            if kept != Kept::Nothing {
                let ahead = next.as_ref().map(|(tile, _)| tile.keys.len());
                self.multiply(operands, (&tile, kept), ahead, totals);
                multiplied += 1;
            }
        }

        for (row, &totals) in totals.iter().enumerate() {
            let values = &mut self.results[row * self.values.room..][..operands.v.depth];
            output.deliver(to, (task, &self.closures.rows, row), totals, values);
        }
        let all = task.keys.len().div_ceil(KEYS) as u64;
        Tiles {
            skipped: all - multiplied,
            all,
        }
    }

    /// Finds and locates the next tile.
    fn find(
        &mut self,
        operands: &Operands,
        task: &Task,
        block: &Tile,
        from: usize,
    ) -> Option<(Tile, Kept)> {
        let (tile, kept) = self.closures.next_tile(operands, block, from, KEYS)?;
        (self.locator).locate(operands, task, tile.keys.clone(), &mut self.located[1]);
        Some((tile, kept))
    }

    /// `ahead` is the number of keys in the next tile.
    fn multiply(
        &mut self,
        operands: &Operands,
        (tile, kept): (&Tile, Kept),
        ahead: Option<usize>,
        totals: &mut [Totals],
    ) {
        let (level, rows, count) = (self.level, tile.rows.len(), tile.keys.len());
        let queries = &self.queries[..rows * self.keys.room];
        let results = &mut self.results[..rows * self.values.room];
        let scores = &mut self.scores[..rows * KEYS];
        let keys = &self.keys.lines(level, &operands.k, &self.located[0], count);
        let values = &self
            .values
            .lines(level, &operands.v, &self.located[0], count);
        let stream = Stream {
            now: keys,
            next: values,
        };
        kernels::score(level, queries, stream, operands.scale, scores);

        self.closures
            .apply(operands, &full_width(tile), kept, scores);
        let rows = scores
            .chunks_mut(KEYS)
            .zip(results.chunks_mut(results.len() / rows));
        for (row, ((scores, results), totals)) in rows.zip(totals).enumerate() {
            let within = |key: usize| key.clamp(tile.keys.start, tile.keys.end) - tile.keys.start;
            let scores = &mut scores[..count.next_multiple_of(MAX_LANES)];
            scores[..within(self.closures.rows.first[row])].fill(f32::NEG_INFINITY);
            scores[within(self.closures.rows.end[row])..].fill(f32::NEG_INFINITY);
            kernels::weigh(level, totals, scores, results);
        }

        let next = &match ahead {
            Some(count) => Lines::stored(&operands.k, &self.located[1], count),
            None => Lines::zeros(DType::F32, 0, 0),
        };
        kernels::accumulate(level, scores, Stream { now: values, next }, results);
    }
}

/// The rectangle that a tile's scores fill. The keys that it adds are out of range or in the next
/// tile, and get no weight.
fn full_width(tile: &Tile) -> Tile {
    Tile {
        rows: tile.rows.clone(),
        keys: tile.keys.start..tile.keys.start + KEYS,
    }
}
