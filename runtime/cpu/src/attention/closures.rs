//! Which keys a task's rows see, and what their scores become.

use std::ops::Range;

use attnc_ir::{Attention, Expr, Program, Value, Var};

use super::operands::{Operands, Place};
use super::schedule::{Sequence, Task};
use crate::code::{Code, Extent, SIDE, Shape};
use crate::level::with_simd;
use crate::simd::{Simd, vectorised};

/// The rows of the task at hand. The last one is repeated to fill the last strip.
#[derive(Clone)]
pub(super) struct Rows {
    pub query: [i64; SIDE],
    pub head: [i64; SIDE],
    /// The task's keys that a row may see; both are 0 if there are none.
    pub first: [usize; SIDE],
    pub end: [usize; SIDE],
}

/// The keys that some rows see.
#[derive(Clone, Default)]
pub(super) struct Reach {
    pub any: Range<usize>,
    pub all: Range<usize>,
}

/// How much of a tile the residual mask keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kept {
    Nothing,
    Some,
    All,
}

/// Some of the task's rows against some keys.
#[derive(Clone)]
pub(super) struct Tile {
    pub rows: Range<usize>,
    pub keys: Range<usize>,
}

/// One worker's bytecode for the mask and the score.
#[derive(Clone)]
pub(super) struct Closures {
    pub rows: Rows,
    /// How rows lie in a tile's scores: keys take the other side.
    row_side: Shape,
    range: Code,
    residual: Option<Code>,
    score: Option<Code>,
}

impl Rows {
    pub fn place(&self, operands: &Operands, sequence: &Sequence, row: usize) -> Place {
        Place {
            outer: if operands.packs_queries() {
                0
            } else {
                sequence.index
            },
            head: self.head[row] as usize,
            row: sequence.q_start + self.query[row] as usize,
        }
    }

    pub fn fill(&mut self, operands: &Operands, task: &Task, padded: usize) {
        let (group, count) = (operands.group, task.rows.len());
        let (mut query, mut member) = (task.rows.start / group, task.rows.start % group);
        let mut leader = task.kv_head * group;
        for row in 0..padded {
            (self.query[row], self.head[row]) = (query as i64, (leader + member) as i64);
            member += usize::from(row + 1 < count);
            if member == group {
                (query, member) = (query + 1, 0);
            }
            if query == task.sequence.q_len {
                (query, leader) = (0, leader + group);
            }
        }
    }

    pub fn reach(&self, rows: Range<usize>) -> Reach {
        let (mut any, mut all) = ((usize::MAX, 0), (0, usize::MAX));
        for (&first, &end) in self.first[rows.clone()].iter().zip(&self.end[rows]) {
            any = (
                if end > 0 { any.0.min(first) } else { any.0 },
                any.1.max(end),
            );
            all = (all.0.max(first), all.1.min(end));
        }
        Reach {
            any: any.0.min(any.1)..any.1,
            all: all.0..all.1,
        }
    }
}

impl Default for Rows {
    fn default() -> Rows {
        Rows {
            query: [0; SIDE],
            head: [0; SIDE],
            first: [0; SIDE],
            end: [0; SIDE],
        }
    }
}

impl Reach {
    /// The parts of `keys` that some row does not see.
    pub fn edges(&self, keys: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let start = self.all.start.clamp(keys.start, keys.end);
        let end = self.all.end.clamp(start, keys.end);
        [keys.start..start, end..keys.end]
            .into_iter()
            .filter(|edge| !edge.is_empty())
    }
}

impl Kept {
    pub fn of(verdicts: &[u8]) -> Kept {
        match (verdicts.iter()).fold((0, 1), |(any, all), &keep| (any | keep, all & keep)) {
            (0, _) => Kept::Nothing,
            (_, 0) => Kept::Some,
            _ => Kept::All,
        }
    }
}

/// The variables that a sequence fixes.
pub(super) fn sequence_variables(sequence: &Sequence) -> [(Var, i64); 3] {
    [
        (Var::Batch, sequence.index as i64),
        (Var::QLen, sequence.q_len as i64),
        (Var::KvLen, sequence.kv_len as i64),
    ]
}

impl Closures {
    pub fn new(program: &Program, op: &Attention, row_side: Shape) -> Closures {
        let folded = op.folded.as_ref().expect("the program is optimised");
        let compile = |roots: &[(Value, Shape)]| {
            Code::new(&program.exprs, roots, &|var| match var {
                Var::Head | Var::Query => row_side,
                Var::Key if row_side == Shape::Inner => Shape::Outer,
                Var::Key => Shape::Inner,
                Var::Score => Shape::Full,
                _ => Shape::Uniform,
            })
        };
        let scored = program.exprs[op.score] != Expr::Var(Var::Score);
        Closures {
            rows: Rows::default(),
            row_side,
            range: compile(&[(folded.first, row_side), (folded.end, row_side)]),
            residual: (folded.residual).map(|t| compile(&[(t.element, Shape::Full)])),
            score: scored.then(|| compile(&[(op.score, Shape::Full)])),
        }
    }

    fn codes(&mut self) -> impl Iterator<Item = &mut Code> {
        [&mut self.range]
            .into_iter()
            .chain(&mut self.residual)
            .chain(&mut self.score)
    }

    pub fn forget(&mut self) {
        self.codes().for_each(Code::forget);
    }

    /// Finds the rows of a task, `padded` of them, and their ranges of keys.
    pub fn begin(&mut self, operands: &Operands, task: &Task, padded: usize) {
        self.rows.fill(operands, task, padded);
        for (var, value) in sequence_variables(task.sequence) {
            self.codes().for_each(|code| code.set(var, [value]));
        }
        let tile = Tile {
            rows: 0..padded,
            keys: 0..1,
        };
        let extent = aim(&mut self.range, &self.rows, self.row_side, &tile);
        self.range.run(operands.context, extent);
        let clamp = |key: i64| key.clamp(task.keys.start as i64, task.keys.end as i64) as usize;
        let ranges = self.range.result(0).iter().zip(self.range.result(1));
        for (row, (&first, &end)) in ranges.enumerate() {
            let (first, end) = (clamp(first), clamp(end));
            (self.rows.first[row], self.rows.end[row]) =
                if first < end { (first, end) } else { (0, 0) };
        }
    }

    /// The residual mask's verdict on each element of a tile that the sieve left undecided.
    pub fn test(&mut self, operands: &Operands, tile: &Tile) -> &[u8] {
        let code = self.residual.as_mut().expect("only a mask leaves doubt");
        let extent = aim(code, &self.rows, self.row_side, tile);
        code.run(operands.context, extent);
        code.result(0)
    }

    /// Applies the score, and the last test's verdicts from position `masked` on.
    pub fn apply(
        &mut self,
        operands: &Operands,
        tile: &Tile,
        masked: Option<usize>,
        scores: &mut [f32],
    ) {
        if let Some(code) = &mut self.score {
            let extent = aim(code, &self.rows, self.row_side, tile);
            code.transform(operands.context, Var::Score, extent, scores);
        }
        if let (Some(first), Some(code)) = (masked, &self.residual) {
            let keep = &code.result::<u8>(0)[first..];
            with_simd!(operands.context.level, simd => vectorised!(simd, {
                // A choice between the floats would become a masked store, which is slow.
                for (score, &keep) in scores.iter_mut().zip(keep) {
                    let removed = u32::from(keep).wrapping_sub(1);
                    let bits = score.to_bits() & !removed | f32::NEG_INFINITY.to_bits() & removed;
                    *score = f32::from_bits(bits);
                }
            }));
        }
    }
}

/// Sets the variables of a tile.
fn aim(code: &mut Code, rows: &Rows, row_side: Shape, tile: &Tile) -> Extent {
    code.set(Var::Query, rows.query[tile.rows.clone()].iter().copied());
    code.set(Var::Head, rows.head[tile.rows.clone()].iter().copied());
    code.set(Var::Key, tile.keys.clone().map(|key| key as i64));
    let (rows, keys) = (tile.rows.len(), tile.keys.len());
    let (outer, inner) = if row_side == Shape::Inner {
        (keys, rows)
    } else {
        (rows, keys)
    };
    Extent { outer, inner }
}
