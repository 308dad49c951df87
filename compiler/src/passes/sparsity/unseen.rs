//! Keeps a NaN in a query that sees no key, or in a key that no query sees, out of a backward pass.
//!
//! The forward pass only has to select such a pair away. The backward pass multiplies its row by
//! zero, which leaves NaN. So unless the mask provably leaves no such row, the kernels get a copy in
//! which it is zeros.

use attnc_ir::{Along, Attention, Axes, BinaryOp, Expr, Map, Op, Program, Range, ReduceOp, Tensor};
use attnc_ir::{UnaryOp, Value, Var};

use super::biases;
use crate::passes::Notes;
use crate::passes::algebra::Algebra;
use crate::passes::build::{shape, temporary_like};
use crate::passes::simplify::closure_algebra;

/// Appends the copies to the program. `op` is a backward pass's, so its `out` is the seed. If that
/// has a `divisor`, the same copy applies it.
pub(super) fn clean_operands(
    program: &mut Program,
    op: &mut Attention,
    divisor: Option<Value>,
    notes: &mut Notes,
) {
    let a = &mut closure_algebra(program, op);
    let hidden = biases::hidden_by_tensors(a, op.score);
    let shown = a.not(hidden);
    let counts = a.and(op.domain.mask, shown);
    let [q, k, v] = op.operands.tensors();
    let [q_name, k_name, seed_name] =
        [q, k, op.out].map(|tensor| program.tensors[tensor].name.clone());
    let mut seed = None;
    if !has_partners(program, op, counts, Along::Queries) {
        notes.push(format!("`{q_name}` and `{seed_name}` are copied for the backward pass, because a query may see no key, and hold NaN"));
        let query = clean_element(program, op, counts, q, Along::Queries);
        seed = Some(clean_element(program, op, counts, op.out, Along::Queries));
        op.operands.q = store(program, q, query);
    }
    if let Some(divisor) = divisor {
        let whole = seed.unwrap_or_else(|| program.load_in_place(op.out));
        seed = Some(program.exprs.div(whole, divisor));
    }
    if let Some(seed) = seed {
        op.out = store(program, op.out, seed);
    }
    if !has_partners(program, op, counts, Along::Keys) {
        notes.push(format!("`{k_name}` is copied for the backward pass, because a key may be seen by no query, and hold NaN"));
        let key = clean_element(program, op, counts, k, Along::Keys);
        op.operands.k = store(program, k, key);
        if v == k {
            op.operands.v = op.operands.k;
        }
    }
}

fn store(program: &mut Program, model: Tensor, value: Value) -> Tensor {
    let copy = temporary_like(program, model, "seen");
    program.ops.push(Op::Map(Map::new(copy, value)));
    copy
}

/// Whether each position along `side` provably has a pair that counts.
fn has_partners(program: &mut Program, op: &Attention, counts: Value, side: Along) -> bool {
    let other = side.other();
    let a = &mut closure_algebra(program, op);
    let [index, len, other_len] =
        [side.index(), side.len(), other.len()].map(|var| a.program.exprs.var(var));
    // A sequence with an empty side has no tile, and so no product.
    let lengths = a.range(other_len);
    a.assume(
        other.len(),
        Range::new(lengths.low.max(1), lengths.high.max(1)),
    );
    let surplus = a.sub(other_len, len);
    let diagonal = a.add(index, surplus);
    let last = a.with_int(BinaryOp::Sub, other_len, 1);
    [diagonal, index, a.int(0), last]
        .into_iter()
        .any(|partner| {
            let exprs = &mut a.program.exprs;
            let exists = exprs.in_range(partner, other_len);
            let holds = exprs.substitute(counts, &[(other.index(), partner)]);
            let mut claim = exprs.and(exists, holds);
            if op.domain.queries.len == op.domain.keys.len {
                claim = exprs.substitute(claim, &[(other.len(), len)]);
            }
            a.proves(claim)
        })
}

/// Only a row that is not finite looks for its pairs, so an ordinary run pays for the copy alone.
fn clean_element(
    program: &mut Program,
    op: &Attention,
    counts: Value,
    tensor: Tensor,
    side: Along,
) -> Value {
    let shape = shape(program, tensor);
    let read = program.load_in_place(tensor);
    let element = program.inline_views(read);
    let a = &mut Algebra::over(program, &shape);
    let axes = op.operands.layout.axes(op.domain.side(side).storage);
    let is_suspect = is_not_finite(a, element, &shape);
    let [zero, one] = [0, 1].map(|x| a.int(x));
    let pair = a.program.exprs.select(counts, one, zero);
    let has_no_pair = match sum_over_pairs(a, op, pair, (side, axes), is_suspect) {
        Some(pairs) => a.with_int(BinaryOp::Eq, pairs, 0),
        None => a.bool(true),
    };
    let is_dropped = a.and(is_suspect, has_no_pair);
    let zero = a.program.exprs.float(0.0);
    let value = a.select(is_dropped, zero, element);
    a.simplify(value)
}

/// Whether any element along the last axis is NaN or infinite.
fn is_not_finite(a: &mut Algebra, element: Value, shape: &[Value]) -> Value {
    let last = shape.len() - 1;
    let exprs = &mut a.program.exprs;
    let column = exprs.var(Var::Counter(0));
    let element = exprs.substitute(element, &[(Var::Index(last as u8), column)]);
    let size = exprs.unary(UnaryOp::Abs, element);
    let [zero, one, infinity] = [0.0, 1.0, f32::INFINITY].map(|x| exprs.float(x));
    let is_finite = exprs.lt(size, infinity);
    let stray = exprs.select(is_finite, zero, one);
    let strays = exprs.intern(Expr::Reduce(ReduceOp::Sum, 0, [shape[last], stray]));
    exprs.lt(zero, strays)
}

/// The sum of `term` over the pairs of the row at `Var::Index`, which has these axes, or 0 if that
/// row is not `wanted`. `None` if the term's own reductions leave no room for these.
pub(super) fn sum_over_pairs(
    a: &mut Algebra,
    op: &Attention,
    term: Value,
    (side, axes): (Along, Axes),
    wanted: Value,
) -> Option<Value> {
    let domain = &op.domain;
    let geometry = op.geometry(a.program);
    let [own_head, row] = [axes.head, axes.row].map(|axis| a.var(Var::Index(axis as u8)));
    let [zero, one] = [0, 1].map(|x| a.int(x));
    let index = a.sub(row, domain.side(side).start);
    let exprs = &mut a.program.exprs;
    let has_row = exprs.in_range(index, domain.side(side).len);
    let partners = exprs.select(has_row, domain.side(side.other()).len, zero);
    let known = [
        (side.index(), index),
        (Var::QLen, domain.queries.len),
        (Var::KvLen, domain.keys.len),
    ];
    let pair = exprs.substitute(term, &known);

    let mut pairs = sum_over(a, pair, side.other().index(), zero, partners)?;
    let group = match side {
        Along::Queries => one,
        Along::Keys => a.div(geometry.heads, geometry.kv_heads),
    };
    let first_head = a.mul(own_head, group);
    pairs = sum_over(a, pairs, Var::Head, first_head, group)?;
    let (first, sequences) = match axes.batch {
        Some(axis) => (a.var(Var::Index(axis as u8)), one),
        None => (zero, domain.batch),
    };
    let sequences = a.select(wanted, sequences, zero);
    sum_over(a, pairs, Var::Batch, first, sequences)
}

/// The sum of `term` over `count` values of `var`, from `first` on.
fn sum_over(a: &mut Algebra, term: Value, var: Var, first: Value, count: Value) -> Option<Value> {
    if a.as_int(count) == Some(1) {
        return Some(a.program.exprs.substitute(term, &[(var, first)]));
    }
    let counter = a.unused_counter(term)?;
    let exprs = &mut a.program.exprs;
    let offset = exprs.var(Var::Counter(counter));
    let position = exprs.add(first, offset);
    let term = exprs.substitute(term, &[(var, position)]);
    Some(exprs.intern(Expr::Reduce(ReduceOp::Sum, counter, [count, term])))
}
