//! The summary of a stored mask.

use std::ops::Range;

use attnc_ir::{Program, Summary, Var};

use crate::code::{Compiler, Context, Extent, Interpreter, MAX_AREA, MAX_SIDE, Shape, Variables};
use crate::error::{Error, OutOfMemory};
use crate::level::with_simd;
use crate::simd::{Simd, vectorised};
use crate::tensor::Strided;
use crate::workers::{Executor, PerWorker};

/// The rows that are evaluated together, after a first row on its own has not settled their cells.
const ROWS_PER_STEP: usize = MAX_AREA / MAX_SIDE;
/// Fewer elements are not worth waking another worker for.
const ELEMENTS_PER_WORKER: usize = 1 << 17;

/// What a summary keeps between runs.
pub(crate) struct SummaryStep(PerWorker<Summariser>);

/// One worker's interpreters. It takes a *band*, a row of cells, at a time.
struct Summariser {
    reach: Interpreter,
    condition: Interpreter,
    /// The next axis is the columns'.
    row_axis: usize,
}

impl SummaryStep {
    pub fn new(program: &Program, op: &Summary, workers: usize) -> Result<Self, OutOfMemory> {
        let row_axis = program.tensors[op.target].shape.len() - 2;
        let [row, column] = [row_axis, row_axis + 1].map(|axis| Var::Index(axis as u8));
        let compiler = || Compiler::new(program, Variables::new([row], [column]));
        let reach = compiler().results(&op.reach.map(|reach| (reach, Shape::Uniform)));
        let condition = compiler().results(&[(op.condition, Shape::Full)]);
        let summariser = || {
            let mut condition = Interpreter::new(&condition)?;
            condition.prefetch_downwards();
            Ok(Summariser {
                reach: Interpreter::new(&reach)?,
                condition,
                row_axis,
            })
        };
        PerWorker::new(workers, summariser).map(SummaryStep)
    }

    pub fn run(
        &self,
        context: Context,
        op: &Summary,
        executor: &dyn Executor,
    ) -> Result<(), Error> {
        let target = context.memory.stored(op.target);
        if target.is_empty() {
            return Ok(());
        }
        let cells = target.shape().iter().product::<i64>() as usize;
        let bands = cells / target.shape()[target.rank - 1] as usize;
        let elements = cells.saturating_mul((op.cell[0] * op.cell[1]) as usize);
        let workers = elements.div_ceil(ELEMENTS_PER_WORKER);
        self.0.run(executor, workers, bands, |summariser, queue| {
            summariser.reach.invalidate();
            summariser.condition.invalidate();
            for band in queue {
                summariser.band(context, op, target, band);
            }
        })
    }
}

impl Summariser {
    fn band(&mut self, context: Context, op: &Summary, target: &Strided, band: usize) {
        let [cell_rows, cell_columns] = op.cell.map(|side| side as usize);
        let cells_down = target.shape()[self.row_axis] as usize;
        let cells_across = target.shape()[self.row_axis + 1] as usize;
        let mut rest = (band / cells_down) as i64;
        for axis in (0..self.row_axis).rev() {
            for code in [&mut self.reach, &mut self.condition] {
                code.set(Var::Index(axis as u8), [rest % target.shape()[axis]]);
            }
            rest /= target.shape()[axis];
        }
        self.reach.run(context, Extent::ONE);
        let reach = |side| self.reach.result::<i64>(side)[0].max(0) as usize;
        let first_row = band % cells_down * cell_rows;
        let rows = first_row..reach(0).min(first_row + cell_rows);
        let columns = reach(1).min(cells_across * cell_columns);
        if rows.is_empty() {
            return;
        }
        for first in (0..columns).step_by(MAX_SIDE) {
            let strip = first..columns.min(first + MAX_SIDE);
            let offset = band * cells_across + first / cell_columns;
            target.write(offset, strip.len().div_ceil(cell_columns), |cells| {
                self.strip(context, rows.clone(), strip, cell_columns, cells);
            });
        }
    }

    /// Fills some neighbouring cells. It stops as soon as all of them are false.
    fn strip(
        &mut self,
        context: Context,
        mut rows: Range<usize>,
        columns: Range<usize>,
        cell_columns: usize,
        cells: &mut [u8],
    ) {
        let indices = |range: Range<usize>| range.map(|index| index as i64);
        let row_index = Var::Index(self.row_axis as u8);
        let column_index = Var::Index(self.row_axis as u8 + 1);
        self.condition.set(column_index, indices(columns.clone()));
        let column_holds = &mut [1u32; MAX_SIDE][..columns.len()];
        let mut step = 1;
        while !rows.is_empty() {
            let extent = Extent {
                outer: step.min(rows.len()),
                inner: columns.len(),
            };
            let end = rows.start + extent.outer;
            self.condition.set(row_index, indices(rows.start..end));
            self.condition.run(context, extent);
            let elements = self.condition.result::<u32>(0);
            let (column_holds, cells_hold) = (&mut *column_holds, &mut *cells);
            with_simd!(context.level, simd => vectorised!(simd, {
                for row in elements.chunks_exact(extent.inner) {
                    for (holds, element) in column_holds.iter_mut().zip(row) {
                        *holds &= element;
                    }
                }
                for (cell, own) in cells_hold.iter_mut().zip(column_holds.chunks(cell_columns)) {
                    *cell = own.iter().fold(1, |all, holds| all & holds) as u8;
                }
            }));
            if !cells.contains(&1) {
                return;
            }
            rows.start = end;
            step = ROWS_PER_STEP;
        }
    }
}
