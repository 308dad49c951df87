//! Bounds on what a mask reads from tensors, at a cost near the number of tiles.

use attnc_ir::{BinaryOp, DType, Expr, Map, Op, ReduceOp, Tensor, TileTests, Value, Var};

use super::tiles::{Interval, NOMINAL_TILE, Tiles};
use crate::passes::algebra::Algebra;
use crate::passes::{indices, temporary};

/// How many elements one entry of a summary covers.
const RUN: i64 = 32;
/// The most elements that a tile test reads from one tensor.
const MAX_READS: u64 = 64;

impl Tiles<'_, '_> {
    /// The least and greatest element that a tile reads, where they are cheap to find.
    pub(super) fn read(&mut self, tensor: Tensor, at: &[Value]) -> Option<Interval> {
        let mut spreads: Vec<u64> = at.iter().map(|&index| self.spread(index)).collect();
        let mut covered: Vec<Interval> = at.iter().map(|&index| self.bounds(index)).collect();
        let few =
            |spreads: &[u64]| spreads.iter().copied().fold(1, u64::saturating_mul) <= MAX_READS;
        if few(&spreads) {
            return Some(extremes(self.a, [tensor; 2], &covered));
        }
        let axis = (0..at.len()).max_by_key(|&axis| spreads[axis])?;
        let along = std::mem::replace(&mut spreads[axis], NOMINAL_TILE / RUN as u64);
        if along > 2 * NOMINAL_TILE || !few(&spreads) {
            return None;
        }
        let a = &mut *self.a;
        let summaries = *self
            .summaries
            .entry((tensor, axis))
            .or_insert_with(|| summarise(a, tensor, axis));
        let Interval {
            low: first,
            high: last,
        } = covered[axis];
        covered[axis] = Interval {
            low: a.with_int(BinaryOp::Div, first, RUN),
            high: a.with_int(BinaryOp::Div, last, RUN),
        };
        let Interval { low, high } = extremes(a, summaries, &covered);
        // A short last run knows nothing of the zeros that are read beyond it.
        let info = &a.program.tensors[tensor];
        let (extent, dtype) = (info.shape[axis], info.dtype);
        let (within, zero) = (
            a.lt(last, extent),
            a.program.exprs.constant(dtype.ty().zero()),
        );
        let [lower, higher] = match dtype {
            DType::Bool => [zero, high],
            _ => [a.min(low, zero), a.max(high, zero)],
        };
        Some(Interval {
            low: a.select(within, low, lower),
            high: a.select(within, high, higher),
        })
    }
}

/// The tests for "the key's page lies within the pool".
pub(super) fn present_pages(a: &mut Algebra, page: Value, slots: Value, pool: Value) -> TileTests {
    let Expr::Load(table, _, at) = a.expr(page) else {
        unreachable!("a page is read from a table of pages");
    };
    let present = |a: &mut Algebra, page| {
        let within = a.program.exprs.in_range(page, pool);
        a.simplify(within)
    };
    let [low, high] = [Var::FirstKey, Var::LastKey].map(|var| {
        let key = a.var(var);
        a.div(key, slots)
    });
    let covered = [
        Interval {
            low: at[0],
            high: at[0],
        },
        Interval { low, high },
    ];
    let Interval {
        low: must,
        high: may,
    } = all_and_any(a, &covered, |a, at| {
        let page = a.load(table, at);
        present(a, page)
    });
    TileTests {
        element: present(a, page),
        may,
        must,
        next: a.var(Var::FirstKey),
    }
}

/// Joins `term` over a box of indices. A box that is one element wide needs no reduction.
pub(super) fn reduce(
    a: &mut Algebra,
    op: ReduceOp,
    covered: &[Interval],
    term: impl FnOnce(&mut Algebra, Vec<Value>) -> Value,
) -> Value {
    let mut counts = Vec::new();
    let index = |interval: &Interval| {
        if interval.low == interval.high {
            return interval.low;
        }
        let counter = a.var(Var::Counter(counts.len() as u8));
        counts.push(count(a, *interval));
        a.add(interval.low, counter)
    };
    let at = covered.iter().map(index).collect();
    let innermost = term(a, at);
    let loops = counts.into_iter().enumerate().rev();
    loops.fold(innermost, |term, (n, count)| {
        a.fold(Expr::Reduce(op, n as u8, [count, term]))
    })
}

fn count(a: &mut Algebra, interval: Interval) -> Value {
    let steps = a.sub(interval.high, interval.low);
    let count = a.with_int(BinaryOp::Add, steps, 1);
    // It is never less, but ranges cannot see that.
    a.with_int(BinaryOp::Max, count, 1)
}

/// The least element of one tensor and the greatest of the other, over a box.
fn extremes(a: &mut Algebra, [least, greatest]: [Tensor; 2], covered: &[Interval]) -> Interval {
    let over = |a: &mut Algebra, tensor: Tensor| {
        if a.program.tensors[tensor].dtype == DType::Bool {
            return all_and_any(a, covered, |a, at| a.load(tensor, at));
        }
        let [low, high] = [ReduceOp::Min, ReduceOp::Max]
            .map(|op| reduce(a, op, covered, |a, at| a.load(tensor, at)));
        Interval { low, high }
    };
    Interval {
        low: over(a, least).low,
        high: over(a, greatest).high,
    }
}

/// Whether a condition holds all over a box, and anywhere in it. One count answers both.
fn all_and_any(
    a: &mut Algebra,
    covered: &[Interval],
    condition: impl FnOnce(&mut Algebra, Vec<Value>) -> Value,
) -> Interval {
    let (zero, one) = (a.int(0), a.int(1));
    let trues = reduce(a, ReduceOp::Sum, covered, |a, at| {
        let holds = condition(a, at);
        a.select(holds, one, zero)
    });
    let elements = covered.iter().fold(one, |product, &interval| {
        let side = count(a, interval);
        a.mul(product, side)
    });
    Interval {
        low: a.equal(trues, elements),
        high: a.lt(zero, trues),
    }
}

/// Appends the operations that find the least and the greatest of each run along an axis.
fn summarise(outer: &mut Algebra, tensor: Tensor, axis: usize) -> [Tensor; 2] {
    let mut info = outer.program.tensors[tensor].clone();
    let at = indices(outer.program, info.shape.len());
    let a = &mut Algebra::new(outer.program);
    let (extent, run) = (info.shape[axis], a.int(RUN));
    info.shape[axis] = a.program.exprs.div_ceil(extent, run);
    a.assume_below(Var::Index(axis as u8), info.shape[axis]);
    let first = a.mul(at[axis], run);
    let left = a.sub(extent, first);
    let (count, counter) = (a.min(left, run), a.var(Var::Counter(0)));
    let mut read = at.clone();
    read[axis] = a.add(first, counter);
    let (element, zero, one) = (a.load(tensor, read), a.int(0), a.int(1));
    let logical = info.dtype == DType::Bool;
    let term = if logical {
        a.select(element, one, zero)
    } else {
        element
    };
    [(ReduceOp::Min, "min"), (ReduceOp::Max, "max")].map(|(op, role)| {
        let extreme = a.fold(Expr::Reduce(op, 0, [count, term]));
        let value = if logical {
            a.lt(zero, extreme)
        } else {
            extreme
        };
        let target = temporary(
            a.program,
            format!("{}.{role}", info.name),
            info.dtype,
            info.shape.clone(),
        );
        a.program.ops.push(Op::Map(Map { target, value }));
        target
    })
}
