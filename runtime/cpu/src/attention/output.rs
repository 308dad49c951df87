//! From a row's running sums to the result: partial results, the sink, the epilogue and `lse`.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use attnc_ir::{Attention, Program, Var};

use super::closures::{Rows, sequence_variables};
use super::operands::{Operands, Place};
use super::schedule::{Schedule, Task};
use crate::code::gather::Values;
use crate::code::{Code, Extent, SIDE, Shape};
use crate::elementwise;
use crate::level::with_simd;
use crate::simd::{Simd, vectorised};

/// The softmax of a row so far. `top` starts as the lowest float, so it is never infinite.
#[derive(Clone, Copy)]
pub(super) struct Totals {
    pub top: f32,
    /// The sum of `exp(logit - top)`.
    pub sum: f32,
}

/// Where the workers of one run leave their rows.
#[derive(Clone, Copy)]
pub(super) struct Destination<'a> {
    pub operands: &'a Operands<'a>,
    pub schedule: &'a Schedule,
    /// For each part of a split row: its [`Totals`], then its weighted values.
    pub partials: &'a [AtomicU32],
}

/// One worker's means of writing rows.
#[derive(Clone)]
pub(super) struct Output {
    sink: Option<Code>,
    epilogue: Option<Code>,
}

impl Totals {
    pub const EMPTY: Totals = Totals {
        top: f32::MIN,
        sum: 0.0,
    };
    pub const WORDS: usize = 2;
}

impl Destination<'_> {
    fn partial(&self, number: usize) -> &[AtomicU32] {
        let words = Totals::WORDS + self.operands.v.depth;
        &self.partials[number * words..][..words]
    }
}

impl Output {
    pub fn new(program: &Program, op: &Attention) -> Output {
        let rank = program.tensors[op.out].shape.len();
        let compile = |value| elementwise::compile(&program.exprs, &[(value, Shape::Full)], rank);
        Output {
            sink: (op.sink).map(|sink| {
                Code::new(&program.exprs, &[(sink, Shape::Uniform)], &|_| {
                    Shape::Uniform
                })
            }),
            epilogue: op.epilogue.map(compile),
        }
    }

    /// Call it once in each run.
    pub fn forget(&mut self) {
        (self.sink.iter_mut().chain(&mut self.epilogue)).for_each(Code::forget);
    }

    /// Takes what a task has summed for one of its rows.
    pub fn deliver(
        &mut self,
        to: Destination,
        (task, rows, row): (&Task, &Rows, usize),
        totals: Totals,
        values: &mut [f32],
    ) {
        if task.sequence.parts == 1 {
            return self.finish(to, (task, rows, row), totals, values);
        }
        let first = task.sequence.partial(task.kv_head, task.rows.start + row);
        let (head, tail) = to.partial(first + task.part).split_at(Totals::WORDS);
        for (words, floats) in [(head, &[totals.top, totals.sum][..]), (tail, values)] {
            for (word, x) in words.iter().zip(floats) {
                word.store(x.to_bits(), Relaxed);
            }
        }
    }

    /// Joins the parts of a task's rows, always in the same order.
    pub fn join(&mut self, to: Destination, task: &Task, rows: &Rows, values: &mut [f32]) {
        let float = |word: &AtomicU32| f32::from_bits(word.load(Relaxed));
        for row in 0..task.rows.len() {
            let first = task.sequence.partial(task.kv_head, task.rows.start + row);
            let parts = (first..first + task.sequence.parts).map(|part| to.partial(part));
            let top = (parts.clone()).fold(f32::MIN, |top, part| top.max(float(&part[0])));
            let mut sum = 0.0;
            values.fill(0.0);
            for part in parts.filter(|part| float(&part[1]) != 0.0) {
                let weight = (float(&part[0]) - top).exp();
                sum += weight * float(&part[1]);
                for (value, word) in values.iter_mut().zip(&part[Totals::WORDS..]) {
                    *value += weight * float(word);
                }
            }
            self.finish(to, (task, rows, row), Totals { top, sum }, values);
        }
    }

    /// Writes every head of a row of the result, if no sequence has it.
    pub fn clear(&mut self, to: Destination, outer: usize, row: usize, values: &mut [f32]) {
        if to.schedule.owner(to.operands, outer, row).is_none() {
            for head in 0..to.operands.q.heads {
                values.fill(0.0);
                self.write(
                    to.operands,
                    Place { outer, head, row },
                    Totals::EMPTY,
                    values,
                );
            }
        }
    }

    fn finish(
        &mut self,
        Destination {
            operands, schedule, ..
        }: Destination,
        (task, rows, row): (&Task, &Rows, usize),
        mut totals: Totals,
        values: &mut [f32],
    ) {
        let place = rows.place(operands, task.sequence, row);
        if schedule.owner(operands, place.outer, place.row) != Some(task.sequence.index) {
            return;
        }
        let (context, empty, mut share) = (operands.context, totals.sum == 0.0, 1.0);
        if let Some(code) = &mut self.sink {
            for (var, value) in sequence_variables(task.sequence) {
                code.set(var, [value]);
            }
            code.set(Var::Head, [place.head as i64]);
            code.run(context, Extent { outer: 1, inner: 1 });
            let sink = code.result::<f32>(0)[0];
            let top = totals.top.max(sink);
            share = (totals.top - top).exp();
            let sum = totals.sum * share + (sink - top).exp();
            totals = Totals { top, sum };
        }
        if empty {
            values.fill(0.0);
        } else {
            let (factor, values) = (share / totals.sum, &mut *values);
            with_simd!(context.level, simd => {
                vectorised!(simd, values.iter_mut().for_each(|value| *value *= factor));
            });
        }
        self.write(operands, place, totals, values);
    }

    fn write(&mut self, operands: &Operands, place: Place, totals: Totals, values: &mut [f32]) {
        let Operands { context, out, .. } = operands;
        if let Some(code) = &mut self.epilogue {
            let axes = [out.axes.batch, Some(out.axes.head), Some(out.axes.row)];
            for (axis, index) in axes.into_iter().zip([place.outer, place.head, place.row]) {
                if let Some(axis) = axis {
                    code.set(Var::Index(axis as u8), [index as i64]);
                }
            }
            for (chunk, values) in values.chunks_mut(SIDE).enumerate() {
                let (first, inner) = (chunk * SIDE, values.len());
                let columns = (first..first + inner).map(|column| column as i64);
                code.set(Var::Index(out.tensor.rank as u8 - 1), columns);
                code.transform(*context, Var::Result, Extent { outer: 1, inner }, values);
            }
        }
        let (count, values) = (values.len(), Values(bytemuck::cast_slice(values)));
        values.write(context.level, 0, count, &out.tensor, out.offset(place));
        if let Some(lse) = &operands.lse {
            (lse.tensor).write(lse.offset(place), 1, |to| {
                to[0] = totals.top + totals.sum.ln()
            });
        }
    }
}
