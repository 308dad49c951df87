//! `sum` and the other reductions.

use std::ops::Range;

use attnc_ir::{ReduceOp, SIZE_LIMIT, Type};
use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::bytecode::{Body, Reduction};
use super::execute::{Context, Machine};
use super::register::{CHUNK, Extent, File, Kind, MAX_AREA, MAX_SIDE, Register, Shape, with_bits};
use crate::level::with_simd;
use crate::simd::rows::{self, Pitched, Source};
use crate::simd::{Simd, vectorised};

/// A reduction with fewer terms goes term by term.
pub(super) const MIN_TERMS_BY_ELEMENT: usize = 8;

/// Computes a reduction for each element of `extent`.
pub(super) fn run(
    machine: &mut Machine,
    reduction: &Reduction,
    result: Register,
    context: Context,
    extent: Extent,
) {
    let count = reduction.count;
    let counts = &machine.registers.get::<i64>(count)[..count.shape.count(extent)];
    let max_count = counts.iter().fold(0, |max, &n| n.max(max)).min(SIZE_LIMIT) as usize;
    let mut fold = Fold {
        machine,
        context,
        reduction,
        result,
        extent,
        max_count,
    };
    macro_rules! integers {
        ($T:ty) => {
            match reduction.op {
                ReduceOp::Sum => fold.run(0, <$T>::wrapping_add, |x| x),
                ReduceOp::Min => fold.run(<$T>::MAX, <$T>::min, |x| x),
                ReduceOp::Max => fold.run(<$T>::MIN, <$T>::max, |x| x),
            }
        };
    }
    let identity = reduction.op.identity(Type::Float).float();
    match (result.kind, reduction.op) {
        // The identity of an `i32` never shows: the range of what may be empty is wider.
        (Kind::I32, _) => integers!(i32),
        (Kind::I64, _) => integers!(i64),
        (Kind::F32, ReduceOp::Sum) => fold.run(0.0, |a: f64, b| a + b, |total| total as f32),
        // No total is ever NaN, so these pass over a term that is.
        (Kind::F32, ReduceOp::Min) => fold.run(identity, |a, b| if b < a { b } else { a }, |x| x),
        (Kind::F32, ReduceOp::Max) => fold.run(identity, |a, b| if b > a { b } else { a }, |x| x),
    }
}

/// One run of a reduction.
struct Fold<'a> {
    machine: &'a mut Machine,
    context: Context<'a>,
    reduction: &'a Reduction,
    result: Register,
    extent: Extent,
    max_count: usize,
}

/// The columns of a rectangle, in groups of neighbours for which a reduction is the same.
struct Groups {
    count: usize,
    /// Each one's first column, and then the end.
    starts: [usize; MAX_SIDE + 1],
}

impl Fold<'_> {
    fn run<Total: Pod + From<Term>, Term: Pod>(
        &mut self,
        identity: Total,
        join: impl Fn(Total, Total) -> Total + Copy,
        round: impl Fn(Total) -> Term,
    ) {
        let reduction = self.reduction;
        let extent = self.extent;
        self.machine.registers.get_mut(reduction.totals)[..extent.area()].fill(identity);
        let is_short = self.max_count < MIN_TERMS_BY_ELEMENT;
        let groups = match (&reduction.by_term, &reduction.by_element) {
            (Some(body), other) if is_short || other.is_none() => {
                self.by_term(body, join);
                None
            }
            (_, body) => {
                let body = body.as_ref().expect("a reduction has a body");
                Some(self.by_element(body, identity, join))
            }
        };

        let (from, to) = self.machine.registers.split(self.result);
        let totals = from.get::<Total>(reduction.totals);
        let results = to.cast_mut::<Term>();
        let groups = groups.as_ref().filter(|groups| groups.count < extent.inner);
        with_simd!(self.context.level, simd => vectorised!(simd, {
            let Some(groups) = groups else {
                for (result, &total) in results[..extent.area()].iter_mut().zip(totals) {
                    *result = round(total);
                }
                return;
            };
            for (row, totals) in totals.chunks(groups.count).take(extent.outer).enumerate() {
                let results = &mut results[row * extent.inner..];
                for (bounds, &total) in groups.starts.windows(2).zip(totals) {
                    // What spills over a group's end is overwritten by the next group.
                    let mut column = bounds[0];
                    while column < bounds[1] {
                        results[column..][..CHUNK].copy_from_slice(&[round(total); CHUNK]);
                        column += CHUNK;
                    }
                }
            }
        }));
    }

    fn by_term<Total: Pod + From<Term>, Term: Pod>(
        &mut self,
        body: &Body,
        join: impl Fn(Total, Total) -> Total + Copy,
    ) {
        let area = self.extent.area();
        for counter in 0..self.max_count {
            self.run_body(body, counter..counter + 1, self.extent);
            let (from, to) = self.machine.registers.split(self.reduction.totals);
            let totals = &mut to.cast_mut::<Total>()[..area];
            let pairs = totals.iter_mut().zip(from.get::<Term>(body.term));
            with_simd!(self.context.level, simd => vectorised!(simd, {
                if body.count.shape == Shape::Uniform {
                    for (total, &term) in pairs {
                        *total = join(*total, term.into());
                    }
                } else {
                    for ((total, &term), &count) in pairs.zip(from.get::<i64>(body.count)) {
                        let joined = join(*total, term.into());
                        *total = if (counter as i64) < count { joined } else { *total };
                    }
                }
            }));
        }
    }

    /// Leaves a total for each group of each row.
    fn by_element<Total: Pod + From<Term>, Term: Pod>(
        &mut self,
        body: &Body,
        identity: Total,
        join: impl Fn(Total, Total) -> Total + Copy,
    ) -> Groups {
        let groups = Groups::new(&self.machine.registers, body, self.extent.inner);
        let elements = self.extent.outer * groups.count;
        let per_batch = MAX_SIDE.min(MAX_AREA / self.max_count.clamp(1, MAX_SIDE));
        for first in (0..elements).step_by(per_batch) {
            let batch = first..elements.min(first + per_batch);
            self.import(body, &groups, batch.clone());
            for start in (0..self.max_count).step_by(MAX_SIDE) {
                let counters = start..self.max_count.min(start + MAX_SIDE);
                let extent = Extent {
                    outer: batch.len(),
                    inner: counters.len(),
                };
                self.run_body(body, counters, extent);

                let (from, to) = self.machine.registers.split(self.reduction.totals);
                let totals = &mut to.cast_mut::<Total>()[batch.clone()];
                let terms = from.get::<Term>(body.term);
                let counts = from.get::<i64>(body.count);
                with_simd!(self.context.level, simd => vectorised!(simd, {
                    for (first, totals) in (0..).step_by(CHUNK).zip(totals.chunks_mut(CHUNK)) {
                        let mut lanes = [[identity; CHUNK]; CHUNK];
                        for (row, lanes) in (first..).zip(&mut lanes[..totals.len()]) {
                            let count = counts[body.count.shape.index(extent, row, 0)];
                            let left = count.saturating_sub(start as i64).clamp(0, extent.inner as i64);
                            *lanes = join_row(&terms[row * extent.inner..], left as usize, identity, join);
                        }
                        join_lanes(simd, &lanes, join, totals);
                    }
                }));
            }
        }
        groups
    }

    /// Gives the body a row for each of some groups, which are numbered through all rows.
    fn import(&mut self, body: &Body, groups: &Groups, batch: Range<usize>) {
        for import in &body.imports {
            let (from, to) = self.machine.registers.split(import.inside);
            let shape = import.outside.shape;
            with_bits!(import.inside, T => {
                let values = from.get::<T>(import.outside);
                let row_step = shape.index(self.extent, 1, 0);
                let varies_by_column = shape.index(self.extent, 0, 1) == 1;
                let mut row = batch.start / groups.count;
                let mut starts = &groups.starts[batch.start % groups.count..groups.count];
                let mut rest = &mut to.cast_mut::<T>()[..batch.len()];
                while !rest.is_empty() {
                    let values = &values[row * row_step..];
                    let (own, later) = rest.split_at_mut(starts.len().min(rest.len()));
                    for (to, &start) in own.iter_mut().zip(starts) {
                        *to = values[if varies_by_column { start } else { 0 }];
                    }
                    rest = later;
                    row += 1;
                    starts = &groups.starts[..groups.count];
                }
            });
        }
    }

    fn run_body(&mut self, body: &Body, counters: Range<usize>, extent: Extent) {
        let values = self.machine.registers.get_mut::<i32>(body.counter);
        for (value, counter) in values.iter_mut().zip(counters) {
            *value = counter as i32;
        }
        for instruction in &body.instructions {
            self.machine.execute(instruction, self.context, extent);
        }
    }
}

impl Groups {
    /// A group ends wherever something changes that the body imports.
    fn new(registers: &File, body: &Body, columns: usize) -> Groups {
        let mut differs = [false; MAX_SIDE];
        for import in &body.imports {
            match import.outside.shape {
                Shape::Uniform | Shape::Outer => {}
                Shape::Inner => with_bits!(import.outside, T => {
                    let values = &registers.get::<T>(import.outside)[..columns];
                    let neighbours = values.iter().zip(&values[1..]);
                    for (differs, (left, own)) in differs[1..].iter_mut().zip(neighbours) {
                        *differs |= left != own;
                    }
                }),
                Shape::Full => differs.fill(true),
            }
        }
        let mut groups = Groups {
            count: 1,
            starts: [0; MAX_SIDE + 1],
        };
        for column in (1..columns).filter(|&column| differs[column]) {
            groups.starts[groups.count] = column;
            groups.count += 1;
        }
        groups.starts[groups.count] = columns;
        groups
    }
}

/// Joins the first `count` terms, each lane its own. `terms` has a chunk to spare.
#[inline(always)]
fn join_row<Total: Pod + From<Term>, Term: Pod>(
    terms: &[Term],
    count: usize,
    identity: Total,
    join: impl Fn(Total, Total) -> Total,
) -> [Total; CHUNK] {
    let chunks = terms.as_chunks::<CHUNK>().0;
    let mut lanes = [identity; CHUNK];
    for &chunk in &chunks[..count / CHUNK] {
        for lane in 0..CHUNK {
            lanes[lane] = join(lanes[lane], chunk[lane].into());
        }
    }
    let rest = (count % CHUNK) as u32;
    if rest > 0 {
        let chunk = chunks[count / CHUNK];
        for lane in 0..CHUNK {
            let term = if (lane as u32) < rest {
                chunk[lane].into()
            } else {
                identity
            };
            lanes[lane] = join(lanes[lane], term);
        }
    }
    lanes
}

/// Joins the lanes of each row to its total. Lanes of 32 bits are transposed, so that all rows are
/// joined at once.
#[inline(always)]
fn join_lanes<S: Simd, T: Pod>(
    simd: S,
    lanes: &[[T; CHUNK]; CHUNK],
    join: impl Fn(T, T) -> T + Copy,
    totals: &mut [T],
) {
    if const { size_of::<T>() == size_of::<f32>() } {
        let mut columns = [[T::zeroed(); CHUNK]; CHUNK];
        let square = Pitched {
            count: CHUNK,
            pitch: CHUNK,
        };
        let from = Source::<f32>::new(cast_slice(lanes.as_flattened()));
        rows::transpose(
            simd,
            from,
            square,
            CHUNK,
            cast_slice_mut(columns.as_flattened_mut()),
        );
        let [mut joined, others @ ..] = columns;
        for column in &others {
            for row in 0..CHUNK {
                joined[row] = join(joined[row], column[row]);
            }
        }
        for (total, own) in totals.iter_mut().zip(joined) {
            *total = join(*total, own);
        }
        return;
    }
    for (total, &lanes) in totals.iter_mut().zip(lanes) {
        // Hidden from the compiler, the halving does not make it split a row's loop into scalars.
        let mut lanes = std::hint::black_box(lanes);
        join_halves::<8, _>(&mut lanes, join);
        join_halves::<4, _>(&mut lanes, join);
        join_halves::<2, _>(&mut lanes, join);
        *total = join(*total, join(lanes[0], lanes[1]));
    }
}

/// Joins the first `HALF` lanes with the next so many. As a constant, that takes one instruction.
#[inline(always)]
fn join_halves<const HALF: usize, T: Copy>(lanes: &mut [T; CHUNK], join: impl Fn(T, T) -> T) {
    for lane in 0..HALF {
        lanes[lane] = join(lanes[lane], lanes[lane + HALF]);
    }
}
