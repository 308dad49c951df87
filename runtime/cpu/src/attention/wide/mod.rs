//! The kernel for many rows, which is bound by multiply-adds.
//!
//! Rows lie along the lanes, in *strips* of two vectors. Queries are transposed once for a task,
//! and keys and values never: the products broadcast their elements.

mod fetch;
mod product;
mod softmax;
mod source;
mod strips;

use std::ops::Range;

use attnc_ir::{Attention, DType, Program};

use self::fetch::Fetcher;
use self::product::{Kind, Product};
use self::source::{Form, Source};
use self::strips::Strips;
use super::closures::{Closures, Kept, Reach, Tile};
use super::keys::{Located, Locator};
use super::operands::Operands;
use super::output::{Destination, Output};
use super::schedule::Task;
use super::sieve::{Column, MOST_STRIPS, Sieve};
use crate::buffer::Buffer;
use crate::code::Shape;
use crate::level::Pairs;
use crate::{Level, Tiles};

/// The keys in a tile.
const KEYS: usize = 64;

/// One worker's scratch.
#[derive(Clone)]
pub(super) struct Wide {
    level: Level,
    /// Whether the products take bf16 as it is.
    pairs: Option<Pairs>,
    closures: Closures,
    locator: Locator,
    /// The tile at hand, and the one after it.
    located: [Located; 2],
    sieve: Sieve,
    ahead: Fetcher,
    reaches: Vec<Reach>,
    strips: Strips,
    keys: Source,
    values: Source,
    scores: Buffer,
    paired: Buffer,
}

impl Wide {
    pub fn new(program: &Program, op: &Attention, level: Level) -> Wide {
        let geometry = op.geometry(program);
        let pairs = level
            .pairs
            .filter(|_| program.tensors[op.k].dtype == DType::Bf16);
        let (q_lines, keys, values) = match pairs {
            Some(_) => (
                geometry.dim.div_ceil(2),
                Form::PairedAlong,
                Form::PairedAcross,
            ),
            None => (geometry.dim, Form::Widened, Form::Widened),
        };
        let out_lines = geometry.value_dim.next_multiple_of(2);
        let strips = Strips::new(level, pairs.is_some(), q_lines, out_lines);
        assert!(strips.most_rows <= MOST_STRIPS * strips.width);
        Wide {
            level,
            pairs,
            closures: Closures::new(program, op, Shape::Inner),
            locator: Locator::new(program, op),
            located: Default::default(),
            sieve: Sieve::new(program, op),
            ahead: Fetcher::default(),
            reaches: vec![Reach::default(); strips.most_rows / strips.width],
            keys: Source::new(keys, q_lines),
            values: Source::new(values, out_lines),
            scores: Buffer::new(KEYS * strips.width),
            paired: Buffer::new(KEYS * strips.width / 2),
            strips,
        }
    }

    /// The most rows in a task: a power of two.
    pub fn most_rows(&self) -> usize {
        self.strips.most_rows
    }

    pub fn forget(&mut self) {
        self.closures.forget();
        self.locator.forget();
        self.sieve.forget();
    }

    pub fn run(&mut self, to: Destination, task: &Task, output: &mut Output) -> Tiles {
        let (operands, width) = (to.operands, self.strips.width);
        let strips = task.rows.len().div_ceil(width);
        self.begin(operands, task, strips);
        let (mut next, mut multiplied) = (self.find(operands, task), 0);
        while let Some(column) = next {
            self.located.swap(0, 1);
            next = self.find(operands, task);
            if multiplied == 0 {
                self.ahead.add_tile(&operands.v, &self.located[0]);
            }
            let mut taken = false;
            for strip in 0..strips {
                let Some((tile, masked)) = self.visible(operands, strip, &column) else {
                    continue;
                };
                if !std::mem::replace(&mut taken, true) {
                    (self.keys).take(self.level, &operands.k, &self.located[0]);
                    (self.values).take(self.level, &operands.v, &self.located[0]);
                }
                let rows = (task, &self.closures.rows);
                self.strips.prepare(operands, rows, strip, &mut self.ahead);
                let first = tile.keys.start - column.keys.start;
                self.multiply(operands, (strip, first), &tile, masked);
                multiplied += 1;
            }
        }
        self.strips.end(to, (task, &self.closures.rows), output);
        let all = (strips * task.keys.len().div_ceil(KEYS)) as u64;
        Tiles {
            skipped: all - multiplied,
            all,
        }
    }

    fn begin(&mut self, operands: &Operands, task: &Task, strips: usize) {
        let width = self.strips.width;
        self.strips.begin();
        self.closures.begin(operands, task, strips * width);
        let rows = &self.closures.rows;
        for strip in 0..strips {
            self.reaches[strip] = rows.reach(self.strips.rows(strip));
        }
        // Products take keys in twos. The second of two must not depend on the other strips.
        let keys = in_twos(rows.reach(0..strips * width).any);
        let keys = keys.start..keys.end.min(task.keys.end);
        self.sieve.begin(task, rows, keys, (width, KEYS));
    }

    /// Finds the next tile, and has it fetched during this one's products.
    fn find(&mut self, operands: &Operands, task: &Task) -> Option<Column> {
        self.ahead.clear();
        let column = self.sieve.next(operands)?;
        (self.locator).locate(operands, task, column.keys.clone(), &mut self.located[1]);
        self.ahead.add_tile(&operands.v, &self.located[1]);
        self.ahead.add_tile(&operands.k, &self.located[1]);
        Some(column)
    }

    /// What a strip sees of a tile, as an even number of keys that starts on an even one. If the
    /// residual mask removes some of that, it also gives where those keys start in its verdicts.
    fn visible(
        &mut self,
        operands: &Operands,
        strip: usize,
        column: &Column,
    ) -> Option<(Tile, Option<usize>)> {
        let (any, kept, width) = (
            &self.reaches[strip].any,
            column.kept(strip),
            self.strips.width,
        );
        let keys = column.keys.start.max(any.start)..column.keys.end.min(any.end);
        if keys.is_empty() || kept == Kept::Nothing {
            return None;
        }
        let mut tile = Tile {
            rows: self.strips.rows(strip),
            keys: in_twos(keys),
        };
        if kept == Kept::All {
            return Some((tile, None));
        }
        let Range { start, end } = tile.keys;
        let verdicts =
            &self.closures.test(operands, &tile)[..(end.min(column.keys.end) - start) * width];
        let wanted = |eight: &[u8; 8]| *eight != [0; 8];
        let eights = verdicts.as_chunks().0;
        let (first, last) = (
            eights.iter().position(wanted)?,
            eights.iter().rposition(wanted)?,
        );
        let own = in_twos(first * 8 / width..last * 8 / width + 1);
        tile.keys = start + own.start..start + own.end;
        let verdicts = &verdicts[own.start * width..verdicts.len().min(own.end * width)];
        Some((
            tile,
            (Kept::of(verdicts) == Kept::Some).then_some(own.start * width),
        ))
    }

    /// `first` is the number of the tile's first key among those that the sources hold.
    fn multiply(
        &mut self,
        operands: &Operands,
        (strip, first): (usize, usize),
        tile: &Tile,
        masked: Option<usize>,
    ) {
        let (level, width, reach) = (self.level, self.strips.width, &self.reaches[strip]);
        let strip = self.strips.get(strip);
        let scores = &mut self.scores[..tile.keys.len() * width];
        let product = Product {
            left: self.keys.rows(&operands.k, first),
            right: strip.queries,
            kind: Kind::Scores {
                scale: operands.scale,
            },
        };
        product.run(level, self.pairs, &mut self.ahead, scores);

        self.closures.apply(operands, tile, masked, scores);
        let (rows, row, start) = (&self.closures.rows, tile.rows.start, tile.keys.start);
        for keys in reach.edges(&tile.keys) {
            let scores = &mut scores[(keys.start - start) * width..(keys.end - start) * width];
            softmax::cut(
                level,
                &rows.first[row..],
                &rows.end[row..],
                keys.start,
                scores,
            );
        }
        let decay = softmax::weigh(level, strip.tops, strip.sums, scores);

        let mut weights = &*scores;
        if self.pairs.is_some() {
            softmax::pair(level, weights, &mut self.paired);
            weights = &self.paired[..weights.len() / 2];
        }
        let product = Product {
            left: self.values.rows(&operands.v, first),
            right: weights,
            kind: Kind::Values { decay: &decay },
        };
        product.run(level, self.pairs, &mut self.ahead, strip.results);
    }
}

fn in_twos(keys: Range<usize>) -> Range<usize> {
    keys.start & !1..keys.end.next_multiple_of(2)
}
