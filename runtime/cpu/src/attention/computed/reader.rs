//! Gives a kernel the rows of an operand, whether they are stored or computed.

use std::ops::Range;
use std::sync::Arc;

use attnc_ir::{Axes, Var};

use super::bytes::{ScaledBytes, ScaledTile};
use super::scale::{self, Decoding, PROGRESS_ROWS};
use super::{Computation, MAX_ROWS, OperandCode, Scaling, Staging};
use crate::attention::operands::{KeyOperand, Operand, RowIndex};
use crate::attention::pages::{TileRows, TileRuns};
use crate::buffer::Buffer;
use crate::code::{Context, Extent, Interpreter, MAX_AREA, MAX_SIDE};
use crate::error::OutOfMemory;
use crate::level::{Level, with_simd};
use crate::simd::convert::{Float, with_float};
use crate::simd::{Simd, vectorised};

/// One worker's means to read an operand.
pub(in crate::attention) struct OperandReader {
    computation: Option<Arc<Computation>>,
    /// For the computation's bytecode.
    code: Option<Interpreter>,
    /// The rows that it runs on.
    rows: Box<RowList>,
    /// For each chunk of each of `rows`.
    factors: Buffer,
    /// Stored factors before they are converted, and then a multiple of each.
    spare: Buffer,
}

/// The indices of some rows of an operand.
struct RowList {
    outer: [i64; MAX_ROWS],
    head: [i64; MAX_ROWS],
    row: [i64; MAX_ROWS],
    /// A row is zeros if its page is absent or a guard is false.
    is_zero: [bool; MAX_ROWS],
}

impl OperandReader {
    pub fn new(code: &OperandCode) -> Result<OperandReader, OutOfMemory> {
        let computation = code.computation.as_deref();
        let bytecode = computation.and_then(|own| own.bytecode.as_ref());
        let scaling = computation.and_then(|own| own.scaling.as_ref());
        let factors = scaling.map_or(0, |own| MAX_ROWS * own.columns.len());
        Ok(OperandReader {
            computation: code.computation.clone(),
            code: bytecode.map(Interpreter::new).transpose()?,
            rows: Box::new(RowList::EMPTY),
            factors: Buffer::new(factors)?,
            spare: Buffer::new(factors)?,
        })
    }

    /// See [`Interpreter::invalidate`].
    pub fn invalidate(&mut self) {
        self.code.iter_mut().for_each(Interpreter::invalidate);
    }

    /// Gives a tensor that holds some rows of `q`, and fills `offsets` with their places in it.
    pub fn queries<'a>(
        &mut self,
        context: Context,
        q: &'a Operand,
        index_of: impl Fn(usize) -> RowIndex,
        offsets: &mut [usize],
        staging: &'a mut Staging,
    ) -> &'a Operand {
        let (Some(own), Some(code)) = (&self.computation, &mut self.code) else {
            for (number, offset) in offsets.iter_mut().enumerate() {
                *offset = q.offset(index_of(number));
            }
            return q;
        };
        for (number, offset) in offsets.iter_mut().enumerate() {
            self.rows.set(number..number + 1, index_of(number), false);
            *offset = number * own.depth;
        }
        let staged = staging.shape(own.dtype, offsets.len(), own.depth).operand;
        self.rows.evaluate(
            context,
            code,
            own.axes,
            0..offsets.len(),
            staged,
            &mut || {},
        );
        staged
    }

    /// Gets ready to read a tile of K or V, for some heads.
    pub fn open(&mut self, context: Context, tile: &TileRuns, heads: Range<usize>) {
        let (Some(own), Some(code)) = (&self.computation, &mut self.code) else {
            return;
        };
        let mut end = 0;
        for head in heads {
            for run in tile.own().runs() {
                let first = RowIndex {
                    outer: run.outer.unwrap_or(0),
                    head,
                    row: run.first_row,
                };
                self.rows
                    .set(end..end + run.len, first, run.outer.is_none());
                end += run.len;
            }
        }
        if let Some(scaling) = &own.scaling {
            self.rows
                .evaluate_factors(context, code, own.axes, scaling, end, &mut self.factors);
        }
    }

    /// The open tile's codes for one head, if the products can scale them.
    pub fn scaled_bytes<'a>(
        &'a mut self,
        level: Level,
        rows: HeadRows<'a>,
    ) -> Option<ScaledTile<'a>> {
        let scaling = self.computation.as_ref()?.scaling.as_ref()?;
        let (splitting, places) = scaling.splitting.zip(scaling.factor_places.as_ref())?;
        let codes = rows.of_source(scaling.code_places.source);
        let chunks = scaling.columns.len();
        let offsets = &scaling.code_places.offsets(codes.operand)[..chunks];
        let first_byte = offsets[0];
        let chunk_bytes = offsets[1.min(chunks - 1)].checked_sub(first_byte)?;
        if !(offsets.iter().enumerate()).all(|(n, &offset)| offset == first_byte + n * chunk_bytes)
        {
            return None;
        }

        let stored = rows.of_source(places.source);
        scale::read_factors(level, places, stored, &mut self.spare, &mut self.factors);
        let factors = &mut self.factors[..rows.tile.keys() * chunks];
        if !splitting.split(level, factors, &mut self.spare) {
            return None;
        }
        let scaling = ScaledBytes {
            first_byte,
            chunk_bytes,
            chunks,
            multiples: [&self.factors, &self.spare],
        };
        Some(ScaledTile { codes, scaling })
    }

    /// The open tile's rows for one of its `heads`. While it computes them, it calls `progress`
    /// after every [`PROGRESS_ROWS`] or so.
    #[inline]
    pub fn keys<'a>(
        &mut self,
        context: Context,
        rows: HeadRows<'a>,
        staging: &'a mut Staging,
        progress: &mut dyn FnMut(),
    ) -> TileRows<'a> {
        let Some(own) = &self.computation else {
            return rows.of_source(0);
        };
        let keys = rows.tile.keys();
        let listed = rows.place * keys..(rows.place + 1) * keys;
        let staged = staging.shape(own.dtype, keys, own.depth);
        let to = staged.operand;
        if let Some(scaling) = &own.scaling {
            let factors = &mut self.factors[listed.start * scaling.columns.len()..];
            if let Some(places) = &scaling.factor_places {
                let stored = rows.of_source(places.source);
                scale::read_factors(context.level, places, stored, &mut self.spare, factors);
            }
            let decoding = Decoding {
                scaling,
                codes: rows.of_source(scaling.code_places.source),
                factors,
                to,
                progress,
            };
            decoding.run(context.level);
        } else if let Some(code) = &mut self.code {
            self.rows
                .evaluate(context, code, own.axes, listed.clone(), to, progress);
        }
        if self.code.is_some() {
            self.rows.clear_zero_rows(listed, to);
        }
        staged
    }
}

/// Names a tile of K or V for one head.
#[derive(Clone, Copy)]
pub(in crate::attention) struct HeadRows<'a> {
    pub operand: &'a KeyOperand,
    pub tile: &'a TileRuns,
    pub head: usize,
    /// Which of the opened heads it is.
    pub place: usize,
}

impl<'a> HeadRows<'a> {
    #[inline]
    fn of_source(self, number: usize) -> TileRows<'a> {
        self.tile.rows(&self.operand.sources()[number], self.head)
    }
}

impl RowList {
    const EMPTY: RowList = RowList {
        outer: [0; MAX_ROWS],
        head: [0; MAX_ROWS],
        row: [0; MAX_ROWS],
        is_zero: [false; MAX_ROWS],
    };

    /// Lists consecutive rows.
    #[inline]
    fn set(&mut self, places: Range<usize>, first: RowIndex, is_zero: bool) {
        self.outer[places.clone()].fill(first.outer as i64);
        self.head[places.clone()].fill(first.head as i64);
        self.is_zero[places.clone()].fill(is_zero);
        for (number, row) in self.row[places].iter_mut().enumerate() {
            *row = (first.row + number) as i64;
        }
    }

    /// Computes the elements of some rows, which become the first rows of `to`.
    fn evaluate(
        &self,
        context: Context,
        code: &mut Interpreter,
        axes: Axes,
        listed: Range<usize>,
        to: &Operand,
        progress: &mut dyn FnMut(),
    ) {
        let width = to.depth.div_ceil(to.depth.div_ceil(MAX_SIDE));
        let height = (MAX_AREA / width).min(MAX_SIDE);
        for first_column in (0..to.depth).step_by(width) {
            let columns = first_column..to.depth.min(first_column + width);
            code.set(column_index(axes), columns.start as i64..columns.end as i64);
            for first in listed.clone().step_by(height) {
                let batch = first..listed.end.min(first + height);
                self.set_variables(code, axes, batch.clone());
                let extent = Extent {
                    outer: batch.len(),
                    inner: columns.len(),
                };
                code.run(context, extent);
                let rows = (first - listed.start..).zip(code.result::<f32>(0).chunks(extent.inner));
                let progress = &mut *progress;
                with_simd!(context.level, simd => with_float!(to.tensor.dtype, T => vectorised!(simd, {
                    for (row, values) in rows {
                        let offset = row * to.depth + first_column;
                        to.tensor.write(offset, values.len(), #[inline(always)] |to| T::narrow(simd, values, to));
                        if first_column == 0 && row.is_multiple_of(PROGRESS_ROWS) {
                            progress();
                        }
                    }
                })));
            }
        }
    }

    /// Computes the factors and the guards of the first `count` rows.
    fn evaluate_factors(
        &mut self,
        context: Context,
        code: &mut Interpreter,
        axes: Axes,
        scaling: &Scaling,
        count: usize,
        to: &mut [f32],
    ) {
        let chunks = scaling.columns.len();
        code.set(
            column_index(axes),
            scaling.columns.iter().map(|&column| column as i64),
        );
        let height = MAX_AREA / chunks;
        for first in (0..count).step_by(height) {
            let batch = first..count.min(first + height);
            self.set_variables(code, axes, batch.clone());
            let extent = Extent {
                outer: batch.len(),
                inner: chunks,
            };
            code.run(context, extent);
            to[first * chunks..][..extent.area()].copy_from_slice(code.result(0));
            for guard in 1..=scaling.guards {
                let holds = code.result::<u32>(guard);
                for (is_zero, &holds) in self.is_zero[batch.clone()].iter_mut().zip(holds) {
                    *is_zero |= holds == 0;
                }
            }
        }
    }

    fn clear_zero_rows(&self, listed: Range<usize>, to: &Operand) {
        let is_zero = &self.is_zero[listed];
        if is_zero.contains(&true) {
            let bytes = to.row_bytes();
            for row in (0..is_zero.len()).filter(|&row| is_zero[row]) {
                to.tensor.write(row * bytes, bytes, |row| row.fill(0u8));
            }
        }
    }

    fn set_variables(&self, code: &mut Interpreter, axes: Axes, places: Range<usize>) {
        let mut set = |axis: usize, indices: &[i64]| {
            code.set_all(Var::Index(axis as u8), &indices[places.clone()]);
        };
        if let Some(axis) = axes.batch {
            set(axis, &self.outer);
        }
        set(axes.head, &self.head);
        set(axes.row, &self.row);
    }
}

/// The index along the last axis.
fn column_index(axes: Axes) -> Var {
    Var::Index(2 + u8::from(axes.batch.is_some()))
}
