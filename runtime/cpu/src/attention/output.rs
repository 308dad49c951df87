//! From a row's running sums to the result: partial results, the sink, the epilogue and `lse`.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use attnc_ir::{Attention, Program, Var};

use super::closures::{Rows, sequence_variables};
use super::operands::{Operands, Place};
use super::schedule::{Schedule, Sequence, Task};
use crate::code::{Code, Extent, SIDE, Shape};
use crate::elementwise;
use crate::level::with_simd;
use crate::simd::convert::{Float, with_float};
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

/// What a task has summed for some consecutive rows.
pub(super) struct Sums<'a> {
    /// The first row's number in the task.
    pub first: usize,
    pub totals: &'a [Totals],
    /// The weighted values, in rows that are `pitch` apart.
    pub values: &'a mut [f32],
    pub pitch: usize,
}

impl<'a> Sums<'a> {
    pub fn one(row: usize, totals: &'a Totals, values: &'a mut [f32]) -> Self {
        Sums {
            first: row,
            totals: std::slice::from_ref(totals),
            pitch: values.len(),
            values,
        }
    }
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

    /// Writes rows, or keeps them as partial results if the task has only a part of the keys.
    pub fn deliver(&mut self, to: Destination, task: &Task, rows: &Rows, sums: Sums) {
        if task.sequence.parts == 1 {
            return self.finish(to, task, rows, sums);
        }
        for (n, totals) in sums.totals.iter().enumerate() {
            let first = (task.sequence).partial(task.kv_head, task.rows.start + sums.first + n);
            let (head, tail) = to.partial(first + task.part).split_at(Totals::WORDS);
            let values = &sums.values[n * sums.pitch..];
            for (words, floats) in [(head, &[totals.top, totals.sum][..]), (tail, values)] {
                for (word, x) in words.iter().zip(floats) {
                    word.store(x.to_bits(), Relaxed);
                }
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
            self.finish(to, task, rows, Sums::one(row, &Totals { top, sum }, values));
        }
    }

    /// Writes every head of a row of the result, if no sequence has it.
    pub fn clear(&mut self, to: Destination, outer: usize, row: usize, values: &mut [f32]) {
        let operands = to.operands;
        if to.schedule.owner(operands, outer, row).is_some() {
            return;
        }
        with_simd!(operands.context.level, simd => with_float!(operands.out.tensor.dtype, T => vectorised!(simd, {
            for head in 0..operands.q.heads {
                values.fill(0.0);
                self.write::<_, T>(simd, operands, Place { outer, head, row }, Totals::EMPTY, values);
            }
        })));
    }

    fn finish(&mut self, to: Destination, task: &Task, rows: &Rows, sums: Sums) {
        let (operands, sequence) = (to.operands, task.sequence);
        with_simd!(operands.context.level, simd => with_float!(operands.out.tensor.dtype, T => vectorised!(simd, {
            for (n, &own) in sums.totals.iter().enumerate() {
                let place = rows.place(operands, sequence, sums.first + n);
                if to.schedule.owner(operands, place.outer, place.row) != Some(sequence.index) {
                    continue;
                }
                let (totals, share) = match &mut self.sink {
                    Some(sink) => with_sink(sink, operands, sequence, place.head, own),
                    None => (own, 1.0),
                };
                let values = &mut sums.values[n * sums.pitch..][..operands.v.depth];
                if own.sum == 0.0 {
                    values.fill(0.0);
                } else {
                    let factor = share / totals.sum;
                    values.iter_mut().for_each(|value| *value *= factor);
                }
                self.write::<_, T>(simd, operands, place, totals, values);
            }
        })));
    }

    #[inline(always)]
    fn write<S: Simd, T: Float>(
        &mut self,
        simd: S,
        operands: &Operands,
        place: Place,
        totals: Totals,
        values: &mut [f32],
    ) {
        if let Some(epilogue) = &mut self.epilogue {
            transform(epilogue, operands, place, values);
        }
        let out = &operands.out;
        (out.tensor).write(
            out.offset(place),
            values.len(),
            #[inline(always)]
            |to| T::narrow(simd, values, to),
        );
        if let Some(lse) = &operands.lse {
            (lse.tensor).write(lse.offset(place), 1, |to| {
                to[0] = totals.top + totals.sum.ln()
            });
        }
    }
}

/// A row's totals with the sink, and the factor by which its weights shrink.
#[inline(never)]
fn with_sink(
    code: &mut Code,
    operands: &Operands,
    sequence: &Sequence,
    head: usize,
    totals: Totals,
) -> (Totals, f32) {
    for (var, value) in sequence_variables(sequence) {
        code.set(var, [value]);
    }
    code.set(Var::Head, [head as i64]);
    code.run(operands.context, Extent { outer: 1, inner: 1 });
    let sink = code.result::<f32>(0)[0];
    let top = totals.top.max(sink);
    let share = (totals.top - top).exp();
    let sum = totals.sum * share + (sink - top).exp();
    (Totals { top, sum }, share)
}

/// Applies the epilogue to a row.
#[inline(never)]
fn transform(code: &mut Code, operands: &Operands, place: Place, values: &mut [f32]) {
    let Operands { context, out, .. } = operands;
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
