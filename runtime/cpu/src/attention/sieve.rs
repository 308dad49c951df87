//! Runs the compiler's tile tests on many tiles at once, to find those worth multiplying.

use std::ops::Range;

use attnc_ir::{Attention, Program, Value, Var};

use super::closures::{Kept, Rows, sequence_variables};
use super::operands::Operands;
use super::schedule::Task;
use crate::code::{AREA, Code, Extent, SIDE, Shape};

/// The tiles in a window. With the most strips that a task has, it fills a rectangle.
const WINDOW: usize = 64;
pub(super) const MOST_STRIPS: usize = AREA / WINDOW;

/// A set of strips, as bits.
#[derive(Clone, Copy)]
pub(super) struct Strips(u32);

/// A tile of keys, and what a task's strips keep of it.
#[derive(Clone)]
pub(super) struct Column {
    pub keys: Range<usize>,
    may: Strips,
    must: Strips,
}

/// Walks the keys of one task.
#[derive(Clone)]
pub(super) struct Sieve {
    /// `may` and `must`, with strips outside and tiles inside; and `next`, for the whole task.
    tests: Option<(Code, Code)>,
    strips: usize,
    width: usize,
    /// The keys that no window has had yet.
    rest: Range<usize>,
    /// The keys of the window that have not been given out, and the number of their first tile.
    window: Range<usize>,
    tile: usize,
    /// For `may` and for `must`, the strips of each tile of the window.
    passed: [[u32; WINDOW]; 2],
}

impl Column {
    pub fn kept(&self, strip: usize) -> Kept {
        match [self.may, self.must].map(|strips| strips.0 >> strip & 1) {
            [0, _] => Kept::Nothing,
            [_, 0] => Kept::Some,
            _ => Kept::All,
        }
    }
}

impl Sieve {
    pub fn new(program: &Program, op: &Attention) -> Sieve {
        let compile = |roots: &[(Value, Shape)]| {
            Code::new(&program.exprs, roots, &|var| match var {
                Var::FirstHead | Var::LastHead | Var::FirstQuery | Var::LastQuery => Shape::Outer,
                Var::FirstKey | Var::LastKey => Shape::Inner,
                _ => Shape::Uniform,
            })
        };
        let residual = op.folded.as_ref().and_then(|folded| folded.residual);
        Sieve {
            tests: residual.map(|tests| {
                let both = [(tests.may, Shape::Full), (tests.must, Shape::Full)];
                (compile(&both), compile(&[(tests.next, Shape::Uniform)]))
            }),
            strips: 0,
            width: 0,
            rest: 0..0,
            window: 0..0,
            tile: 0,
            passed: [[u32::MAX; WINDOW]; 2],
        }
    }

    pub fn forget(&mut self) {
        if let Some((verdicts, next)) = &mut self.tests {
            verdicts.forget();
            next.forget();
        }
    }

    /// Starts on `keys`, in tiles that end on multiples of `width`, for strips of `height` rows.
    pub fn begin(
        &mut self,
        task: &Task,
        rows: &Rows,
        keys: Range<usize>,
        (height, width): (usize, usize),
    ) {
        let count = task.rows.len();
        (self.strips, self.width) = (count.div_ceil(height), width);
        (self.rest, self.window) = (keys, 0..0);
        let Some((verdicts, next)) = &mut self.tests else {
            return;
        };
        for (code, height) in [(verdicts, height), (next, SIDE)] {
            for (var, value) in sequence_variables(task.sequence) {
                code.set(var, [value]);
            }
            for (first, last, values) in [
                (Var::FirstHead, Var::LastHead, &rows.head[..count]),
                (Var::FirstQuery, Var::LastQuery, &rows.query[..count]),
            ] {
                let strips = values.chunks(height);
                code.set(
                    first,
                    strips.clone().flat_map(|strip| strip.iter().min().copied()),
                );
                code.set(last, strips.flat_map(|strip| strip.iter().max().copied()));
            }
        }
    }

    /// The next tile that some strip may keep something of.
    pub fn next(&mut self, operands: &Operands) -> Option<Column> {
        loop {
            if self.window.is_empty() {
                self.open(operands)?;
            }
            let (width, start) = (self.width, self.window.start);
            let keys = start..self.window.end.min((start / width + 1) * width);
            let [may, must] = [0, 1].map(|test| Strips(self.passed[test][self.tile]));
            (self.window.start, self.tile) = (keys.end, self.tile + 1);
            if may.0 != 0 {
                return Some(Column { keys, may, must });
            }
        }
    }

    /// Leaps over what the mask has nothing of, and tests the window that starts there.
    fn open(&mut self, operands: &Operands) -> Option<()> {
        let (width, Range { mut start, end }) = (self.width, self.rest.clone());
        if let Some((_, next)) = self.tests.as_mut().filter(|_| start < end) {
            next.set(Var::FirstKey, [start as i64]);
            next.run(operands.context, Extent { outer: 1, inner: 1 });
            start = start.max(next.result::<i64>(0)[0].max(0) as usize / width * width);
        }
        if start >= end {
            return None;
        }
        let tiles = start / width..end.div_ceil(width).min(start / width + WINDOW);
        (self.window, self.tile) = (start..end.min(tiles.end * width), 0);
        self.rest.start = self.window.end;
        if let Some((verdicts, _)) = &mut self.tests {
            let (outer, inner) = (self.strips, tiles.len());
            verdicts.set(
                Var::FirstKey,
                tiles.clone().map(|n| start.max(n * width) as i64),
            );
            verdicts.set(
                Var::LastKey,
                tiles.map(|n| end.min((n + 1) * width) as i64 - 1),
            );
            verdicts.run(operands.context, Extent { outer, inner });
            for (test, passed) in self.passed.iter_mut().enumerate() {
                passed.fill(0);
                for row in verdicts.result::<u8>(test).chunks(inner).rev() {
                    for (strips, &verdict) in passed.iter_mut().zip(row) {
                        *strips = *strips << 1 | u32::from(verdict);
                    }
                }
            }
        }
        Some(())
    }
}
