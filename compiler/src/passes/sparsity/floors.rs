//! Mends the backward pass of a row that a finite mask, such as -1e9, hides altogether.
//!
//! Its `lse` is then so large that an f32 keeps little or nothing of the logarithm of the row's sum,
//! and the `exp(logit - lse)` do not add up to 1. Dividing the row's `d_out` and `delta` by what they
//! do add up to gives the same gradients as the right probabilities would.

use attnc_ir::{Along, Backward, DType, Expr, Map, Op, Program, Scalar, Tensor, Type};
use attnc_ir::{Attention, Exprs, ReduceOp, SIZE_LIMIT, UnaryOp, Value, Var};

use super::unseen::sum_over_pairs;
use crate::passes::Notes;
use crate::passes::algebra::Algebra;
use crate::passes::build::{shape, temporary_like};

/// From this size on, rounding `lse` moves a probability by over half of bf16's last place. The lowest
/// f16, a common fill, is just below it.
const COARSE: f32 = (1 << 16) as f32;
/// Adding a usual score to an f32 of this size leaves it as it is.
const ABSORBING: f32 = (1 << 29) as f32;

/// Divides `delta`, and gives what to divide `d_out` by, over its indices. `None` if the score cannot
/// be so low.
pub(super) fn share_out(
    program: &mut Program,
    op: &mut Backward,
    notes: &mut Notes,
) -> Option<Value> {
    let lse = op.lse.filter(|_| may_have_a_floor(program, op))?;
    let total = total_probability(program, op, lse)?;
    let name = &program.tensors[op.d_out()].name;
    notes.push(format!(
        "`{name}` is rescaled in each row that a finite mask hides whole, because `lse` lacks the digits for it"
    ));
    if let Some(delta) = &mut op.delta {
        let [whole, total] = [*delta, total].map(|tensor| program.load_in_place(tensor));
        let share = program.exprs.div(whole, total);
        *delta = temporary_like(program, *delta, "share");
        program.ops.push(Op::Map(Map::new(*delta, share)));
    }
    let axes = op.attention.q_axes();
    let at = program.indices(program.tensors[lse].shape.len());
    let row = op.row_axes().arrange(at[0], at[axes.head], at[axes.row]);
    Some(program.load(total, row))
}

/// Whether the score has a huge constant, or reads a float that could be one.
fn may_have_a_floor(program: &Program, op: &Backward) -> bool {
    let exprs = &program.exprs;
    let may_be_huge = |node: Value| match exprs[node] {
        Expr::Const(Scalar::Float(x)) => x.is_finite() && x.abs() >= COARSE,
        Expr::Load(_, dtype, _) => dtype.ty() == Type::Float,
        _ => false,
    };
    exprs
        .reachable([op.attention.score])
        .into_iter()
        .any(may_be_huge)
}

/// Stored like `lse`: the sum of `exp(logit - lse)` where that is coarse, and else 1.
fn total_probability(program: &mut Program, op: &Backward, lse: Tensor) -> Option<Tensor> {
    let shape = shape(program, lse);
    let log = program.load_in_place(lse);
    let a = &mut Algebra::over(program, &shape);
    let exprs = &mut a.program.exprs;
    let [zero, one, coarse, absorbing] = [0.0, 1.0, -COARSE, -ABSORBING].map(|x| exprs.float(x));
    let is_coarse = exprs.le(log, coarse);
    let is_absorbing = exprs.le(log, absorbing);

    // A closure takes long over a product, so the usual fills are first tried without the scores.
    let guess = sum_of_probabilities(a, op, log, zero, is_absorbing)?;
    let is_right = is_possible_total(&mut a.program.exprs, guess);
    let is_wrong = a.not(is_right);
    let needs_scores = a.and(is_coarse, is_wrong);
    let score = score_of_pair(a, &op.attention)?;
    let exact = sum_of_probabilities(a, op, log, score, needs_scores)?;

    let exprs = &mut a.program.exprs;
    let is_usable = is_possible_total(exprs, exact);
    let otherwise = exprs.select(is_usable, exact, one);
    let total = exprs.select(is_right, guess, otherwise);
    let total = a.simplify(total);
    let name = format!("{}.total", program.tensors[lse].name);
    let stored = program.temporary(name, DType::F32, shape);
    program.ops.push(Op::Map(Map::new(stored, total)));
    Some(stored)
}

/// The sum of `exp(logit - log)` over a row's pairs with this `score`, or 0 unless it is `wanted`.
fn sum_of_probabilities(
    a: &mut Algebra,
    op: &Backward,
    log: Value,
    score: Value,
    wanted: Value,
) -> Option<Value> {
    let attention = &op.attention;
    let exprs = &mut a.program.exprs;
    let zero = exprs.float(0.0);
    let logit = exprs.substitute(attention.score, &[(Var::Score, score)]);
    let exponent = exprs.sub(logit, log);
    let probability = exprs.unary(UnaryOp::Exp, exponent);
    let term = exprs.select(attention.domain.mask, probability, zero);
    sum_over_pairs(a, attention, term, (Along::Queries, op.row_axes()), wanted)
}

/// Rounding `lse` moves a total by a factor of the row's keys at most. Any other total comes from
/// logits that are not the forward pass's, or from a sink that has all the weight.
fn is_possible_total(exprs: &mut Exprs, total: Value) -> Value {
    let most_keys = SIZE_LIMIT as f32;
    let [least, most] = [most_keys.recip(), most_keys].map(|x| exprs.float(x));
    let [is_enough, is_not_too_much] = [exprs.le(least, total), exprs.le(total, most)];
    exprs.and(is_enough, is_not_too_much)
}

/// A pair's `Var::Score`.
fn score_of_pair(a: &mut Algebra, op: &Attention) -> Option<Value> {
    let counter = a.unused_counter(op.score)?;
    let geometry = op.geometry(a.program);
    let exprs = &mut a.program.exprs;
    let [sequence, head, query, key, column] = [
        Var::Batch,
        Var::Head,
        Var::Query,
        Var::Key,
        Var::Counter(counter),
    ]
    .map(|var| exprs.var(var));
    let group = exprs.div(geometry.heads, geometry.kv_heads);
    let kv_head = exprs.div(head, group);
    let query = exprs.add(op.domain.queries.start, query);
    let key = exprs.add(op.domain.keys.start, key);
    let [q, k] = [
        (op.operands.q, op.q_axes().arrange(sequence, head, query)),
        (op.operands.k, op.kv_axes().arrange(sequence, kv_head, key)),
    ]
    .map(|(operand, row)| {
        let element = a.program.load(operand, [row, vec![column]].concat());
        a.program.inline_views(element)
    });

    let exprs = &mut a.program.exprs;
    let columns = exprs.int(geometry.dim as i64);
    let product = exprs.mul(q, k);
    let sum = exprs.intern(Expr::Reduce(ReduceOp::Sum, counter, [columns, product]));
    Some(exprs.mul(sum, op.scale))
}
