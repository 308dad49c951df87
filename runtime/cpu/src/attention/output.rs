//! From a row's sums to the result: the merge of splits, normalisation and `lse`. Scores go
//! there as they are.

use std::ops::Range;

use attnc_ir::{MAX_HEAD_DIM, Var};

use super::closures::Block;
use super::matrix::Matrix;
use super::operands::{Operands, RowIndex};
use super::results::{self, Results};
use super::rows::TaskRows;
use super::schedule::{Schedule, Sequence, Task};
use super::spec::Spec;
use super::sums::{LongSums, Partials, RowSums};
use super::weighting::{RowStats, Weighting};
use crate::code::{Extent, Interpreter, MAX_SIDE};
use crate::error::OutOfMemory;

/// One worker's scratch for writing rows.
pub(super) struct Output {
    weighting: &'static dyn Weighting,
    long_sums: LongSums,
    sink: Option<Interpreter>,
    results: Results,
    /// For `scores`: the end of the columns that are written, at the first row of each block.
    scored: [usize; MAX_SIDE],
}

/// Where the workers of one run leave their rows.
#[derive(Clone, Copy)]
pub(super) struct Destination<'a> {
    pub operands: &'a Operands<'a>,
    pub schedule: &'a Schedule,
    pub partials: &'a Partials,
}

/// Takes one worker's sums during one run.
pub(super) struct RowWriter<'a> {
    output: &'a mut Output,
    to: Destination<'a>,
}

impl Output {
    pub fn new(spec: &Spec, max_task_rows: usize) -> Result<Output, OutOfMemory> {
        Ok(Output {
            weighting: spec.weighting,
            long_sums: LongSums::new(spec, max_task_rows)?,
            sink: Interpreter::optional(&spec.sink)?,
            results: Results::new(spec)?,
            scored: [0; MAX_SIDE],
        })
    }

    /// Discards whatever an earlier run left.
    pub fn writer<'a>(&'a mut self, to: Destination<'a>) -> RowWriter<'a> {
        self.long_sums.clear();
        self.sink.iter_mut().for_each(Interpreter::invalidate);
        self.results.invalidate();
        self.scored.fill(0);
        RowWriter { output: self, to }
    }
}

impl RowWriter<'_> {
    /// Keeps the sums of rows whose task has more keys to come.
    pub fn carry(&mut self, mut sums: RowSums) {
        let depth = self.to.operands.v.depth;
        for (n, &stats) in sums.stats.iter().enumerate() {
            let values = sums.values.row(n, depth);
            self.output.long_sums.add(sums.first_row + n, stats, values);
        }
    }

    /// Takes the last sums of some rows. It writes the rows, or their partial results if the task
    /// has only one split of the keys.
    pub fn finish(&mut self, task: &Task, rows: &TaskRows, mut sums: RowSums) {
        let operands = self.to.operands;
        let sequence = task.sequence;
        self.output.results.clear();
        for (n, &last_stats) in sums.stats.iter().enumerate() {
            let row = sums.first_row + n;
            let values = sums.values.row(n, operands.v.depth);
            let stats = self.include_carried(row, last_stats, values);
            if sequence.splits > 1 {
                let partials = sequence.partials(task.kv_head, task.rows.start + row);
                self.to
                    .partials
                    .store(partials.start + task.split, stats, values);
            } else {
                self.normalise(sequence, rows.index(task, row), stats, values);
            }
        }
        let values = Matrix::new(sums.values.data, sums.values.pitch);
        self.output
            .results
            .write(operands, 0..operands.v.depth, values);
    }

    /// Writes a block of row-major scores, and `-inf` for the keys that its rows have skipped. A
    /// task cuts its rows into blocks in one way, and takes their keys in order.
    pub fn write_scores(&mut self, task: &Task, rows: &TaskRows, block: &Block, scores: Matrix) {
        let operands = task.operands;
        let columns = task.keys.end.min(operands.out.depth);
        let keys = block.keys.start.min(columns)..block.keys.end.min(columns);
        self.skip_scores(task, rows, &block.rows, keys.start);
        self.output.results.write(operands, keys.clone(), scores);
        self.output.scored[block.rows.start] = keys.end;
    }

    /// Writes `-inf` for the rest of a block's keys. The last split also has the columns past them.
    pub fn finish_scores(&mut self, task: &Task, rows: &TaskRows, block_rows: &Range<usize>) {
        let mut end = task.operands.out.depth;
        if task.keys.end < task.sequence.kv_len {
            end = end.min(task.keys.end);
        }
        self.skip_scores(task, rows, block_rows, end);
        self.output.scored[block_rows.start] = 0;
    }

    /// Lists a block's rows, and writes `-inf` up to a column.
    fn skip_scores(&mut self, task: &Task, rows: &TaskRows, block: &Range<usize>, end: usize) {
        self.output.results.clear();
        for row in block.start..block.end.min(task.rows.len()) {
            let at = rows.index(task, row);
            let is_own = self.owns(task.sequence, at);
            self.output.results.push(at, is_own, 1.0);
        }
        let first = self.output.scored[block.start].max(task.keys.start);
        self.output
            .results
            .fill(task.operands, first..end, f32::NEG_INFINITY);
    }

    /// Writes a key head's rows from their partial results, which it adds in the order of the keys.
    pub fn merge_splits(&mut self, sequence: &Sequence, kv_head: usize) {
        let operands = self.to.operands;
        let task = &Task {
            operands,
            sequence,
            kv_head,
            rows: 0..sequence.rows,
            keys: 0..sequence.kv_len,
            split: 0,
        };
        let rows = &mut { TaskRows::EMPTY };
        rows.fill(task, sequence.rows);
        let values = &mut [0.0; MAX_HEAD_DIM][..operands.v.depth];
        for row in task.rows.clone() {
            for partial in sequence.partials(kv_head, row) {
                let (stats, values) = self.to.partials.load(partial);
                self.output.long_sums.add(0, stats, values);
            }
            let stats = self.output.long_sums.take(0, values);
            self.output.results.clear();
            self.normalise(sequence, rows.index(task, row), stats, values);
            let columns = 0..values.len();
            self.output
                .results
                .write(operands, columns, Matrix::new(values, 0));
        }
    }

    /// Writes every head of a row of the result, if it belongs to no sequence.
    pub fn fill_if_gap(&mut self, outer: usize, row: usize) {
        let operands = self.to.operands;
        if self.to.schedule.owner(operands, outer, row).is_some() {
            return;
        }
        let unseen = if operands.gives_scores() {
            f32::NEG_INFINITY
        } else {
            0.0
        };
        let results = &mut self.output.results;
        for first in (0..operands.q.heads).step_by(results::MAX_ROWS) {
            results.clear();
            for head in first..operands.q.heads.min(first + results::MAX_ROWS) {
                let at = RowIndex { outer, head, row };
                results.push(at, true, 1.0);
                write_lse(operands, at, RowStats::EMPTY);
            }
            results.fill(operands, 0..operands.out.depth, unseen);
        }
    }

    /// Joins a row's last sums with those that it carried, if any.
    #[inline(always)]
    fn include_carried(&mut self, row: usize, stats: RowStats, values: &mut [f32]) -> RowStats {
        let long_sums = &mut self.output.long_sums;
        if !long_sums.has(row) {
            return stats;
        }
        long_sums.add(row, stats, values);
        long_sums.take(row, values)
    }

    /// Whether a row is this sequence's to write.
    #[inline(always)]
    fn owns(&self, sequence: &Sequence, at: RowIndex) -> bool {
        self.to.schedule.owner(self.to.operands, at.outer, at.row) == Some(sequence.index)
    }

    /// Lists a row with the factor that turns its sums into its result, and writes its `lse`.
    #[inline(always)]
    fn normalise(
        &mut self,
        sequence: &Sequence,
        at: RowIndex,
        mut stats: RowStats,
        values: &mut [f32],
    ) {
        let operands = self.to.operands;
        if !self.owns(sequence, at) {
            return self.output.results.push(at, false, 1.0);
        }
        let sink = self.output.sink.as_mut();
        let sink = sink.map(|code| evaluate_sink(code, operands, sequence, at.head));
        let factor = self.output.weighting.normalise(&mut stats, sink);
        let rounded = factor.map(|factor| factor as f32).filter(|x| x.is_normal());
        if rounded.is_none() {
            scale_exactly(values, factor);
        }
        self.output.results.push(at, true, rounded.unwrap_or(1.0));
        write_lse(operands, at, stats);
    }
}

#[inline(always)]
fn write_lse(operands: &Operands, at: RowIndex, stats: RowStats) {
    if let Some(lse) = &operands.lse {
        lse.tensor
            .write(lse.offset(at), 1, |to| to[0] = stats.lse());
    }
}

/// Behind a strong sink the factor underflows an f32, and zero times infinity is NaN.
#[inline(never)]
fn scale_exactly(values: &mut [f32], factor: Option<f64>) {
    for x in values {
        *x = factor.map_or(0.0, |factor| (f64::from(*x) * factor) as f32);
    }
}

#[inline(never)]
fn evaluate_sink(
    code: &mut Interpreter,
    operands: &Operands,
    sequence: &Sequence,
    head: usize,
) -> f32 {
    sequence.set_variables(code);
    code.set(Var::Head, [head as i64]);
    code.run(operands.context, Extent::ONE);
    code.result(0)[0]
}
