//! Stores blocks of the result, by way of the epilogue if there is one.

use std::ops::Range;

use attnc_ir::Var;

use super::matrix::Matrix;
use super::operands::{Operand, Operands, RowIndex};
use super::spec::Spec;
use crate::code::{Extent, Interpreter, MAX_AREA, MAX_SIDE};
use crate::error::OutOfMemory;
use crate::level::{Level, with_simd};
use crate::simd::convert::{Float, with_float};
use crate::simd::{Simd, vectorised};

/// The most rows in a block.
pub(super) const MAX_ROWS: usize = 64;

/// One worker's list of the rows of a block.
pub(super) struct Results {
    epilogue: Option<Interpreter>,
    rows: [Row; MAX_ROWS],
    count: usize,
}

#[derive(Clone, Copy, Default)]
struct Row {
    at: RowIndex,
    /// It is false if bad offsets have given the row to another sequence.
    is_written: bool,
    /// What multiplies its values.
    factor: f32,
}

impl Results {
    pub fn new(spec: &Spec) -> Result<Results, OutOfMemory> {
        Ok(Results {
            epilogue: Interpreter::optional(&spec.epilogue)?,
            rows: [Row::default(); MAX_ROWS],
            count: 0,
        })
    }

    /// See [`Interpreter::invalidate`].
    pub fn invalidate(&mut self) {
        self.epilogue.iter_mut().for_each(Interpreter::invalidate);
    }

    pub fn clear(&mut self) {
        self.count = 0;
    }

    #[inline(always)]
    pub fn push(&mut self, at: RowIndex, is_written: bool, factor: f32) {
        self.rows[self.count] = Row {
            at,
            is_written,
            factor,
        };
        self.count += 1;
    }

    /// Writes some columns of the listed rows. `values` starts at the first of them.
    pub fn write(&mut self, operands: &Operands, columns: Range<usize>, values: Matrix) {
        let context = operands.context;
        let out = &operands.out;
        let rows = &self.rows[..self.count];
        if rows.is_empty() || columns.is_empty() {
            return;
        }
        let Some(code) = &mut self.epilogue else {
            return store(context.level, out, rows, columns, values, true);
        };
        let index = |axis: usize| Var::Index(axis as u8);
        if let Some(axis) = out.axes.batch {
            code.set(index(axis), rows.iter().map(|row| row.at.outer as i64));
        }
        code.set(
            index(out.axes.head),
            rows.iter().map(|row| row.at.head as i64),
        );
        code.set(
            index(out.axes.row),
            rows.iter().map(|row| row.at.row as i64),
        );
        let width = MAX_SIDE.min(MAX_AREA / rows.len().next_power_of_two());
        for first in columns.clone().step_by(width) {
            let piece = first..columns.end.min(first + width);
            code.set(
                index(out.tensor.rank - 1),
                piece.start as i64..piece.end as i64,
            );
            if let Some(input) = code.input(Var::Result) {
                let values = Matrix::new(&values.data[first - columns.start..], values.pitch);
                let inputs = input.chunks_exact_mut(piece.len()).zip(rows).enumerate();
                with_simd!(context.level, simd => vectorised!(simd, {
                    for (number, (to, row)) in inputs {
                        f32::narrow_scaled(simd, values.row(number, to.len()), row.factor, to);
                    }
                }));
            }
            let extent = Extent {
                outer: rows.len(),
                inner: piece.len(),
            };
            code.run(context, extent);
            let results = Matrix::new(code.result(0), piece.len());
            store(context.level, out, rows, piece, results, false);
        }
    }

    /// As [`Results::write`], with one value for all.
    pub fn fill(&mut self, operands: &Operands, columns: Range<usize>, value: f32) {
        for first in columns.clone().step_by(MAX_SIDE) {
            let piece = first..columns.end.min(first + MAX_SIDE);
            self.write(operands, piece, Matrix::new(&[value; MAX_SIDE], 0));
        }
    }
}

/// `scales` says whether the rows' factors are still to be applied.
fn store(
    level: Level,
    out: &Operand,
    rows: &[Row],
    columns: Range<usize>,
    values: Matrix,
    scales: bool,
) {
    with_simd!(level, simd => with_float!(out.tensor.dtype, T => vectorised!(simd, {
        for (number, row) in rows.iter().enumerate().filter(|(_, row)| row.is_written) {
            let values = values.row(number, columns.len());
            let offset = out.offset(row.at) + columns.start;
            let factor = if scales { row.factor } else { 1.0 };
            out.tensor.write(offset, values.len(), #[inline(always)] |to| {
                T::narrow_scaled(simd, values, factor, to);
            });
        }
    })));
}
