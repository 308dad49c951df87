//! Simplifies each operation's expressions under what that operation knows of its variables.

use attnc_ir::{Attention, Expr, Map, Op, Program, Range, SIZE_LIMIT, UnaryOp, Value, Var};

use super::algebra::Algebra;
use super::sequences::Sequences;
use super::{indices, shape};

pub(super) fn simplify(program: &mut Program) {
    let mut ops = std::mem::take(&mut program.ops);
    ops.iter_mut().for_each(|op| simplify_op(program, op));
    program.ops = ops;
}

pub(super) fn simplify_op(program: &mut Program, op: &mut Op) {
    match op {
        Op::Map(map) => map.value = simplify_map(program, map),
        Op::Scatter(scatter) => {
            let mut algebra = Algebra::over(program, &scatter.shape);
            let values = scatter.position.iter_mut().chain(&mut scatter.guard);
            for value in values.chain([&mut scatter.value]) {
                *value = algebra.simplify(*value);
            }
        }
        Op::Attention(attention) => simplify_attention(program, attention),
        Op::Merge(_) => {}
    }
}

fn simplify_map(program: &mut Program, map: &Map) -> Value {
    let shape = shape(program, map.target);
    let own = indices(program, shape.len());
    let mut algebra = Algebra::over(program, &shape);
    let simplified: Vec<Value> = own.iter().map(|&index| algebra.simplify(index)).collect();
    algebra.rewrite(map.value, |algebra, expr| match expr {
        // A read of the very element that is written stays recognisable, also on axes of extent 1.
        Expr::Load(tensor, _, at) if tensor == map.target && at == simplified => {
            algebra.load(tensor, own.clone())
        }
        _ => algebra.fold(expr),
    })
}

fn simplify_attention(program: &mut Program, attention: &mut Attention) {
    let sequences = Sequences::of(program, attention);
    let mut algebra = closure_algebra(program, attention, &sequences);
    let kv_len = algebra.var(Var::KvLen);
    let closures = [
        &mut attention.scale,
        &mut attention.score,
        &mut attention.mask,
    ];
    for value in closures.into_iter().chain(&mut attention.sink) {
        *value = algebra.rewrite(*value, |algebra, expr| match expr {
            Expr::Var(Var::QLen) if sequences.q_len == sequences.kv_len => kv_len,
            _ => algebra.fold(expr),
        });
    }
    if let Some(epilogue) = attention.epilogue {
        let out = program.tensors[attention.out].clone();
        let mut value = Algebra::over(program, &out.shape).simplify(epilogue);
        if let Expr::Unary(UnaryOp::Round(dtype), stored) = program.exprs[value]
            && dtype == out.dtype
        {
            value = stored;
        }
        attention.epilogue = (program.exprs[value] != Expr::Var(Var::Result)).then_some(value);
    }
}

/// What holds wherever an attention's closures or tile tests count.
pub(super) fn closure_algebra<'p>(
    program: &'p mut Program,
    attention: &Attention,
    sequences: &Sequences,
) -> Algebra<'p> {
    let heads = attention.geometry(program).heads;
    let mut algebra = Algebra::new(program);
    for (var, length) in [(Var::QLen, sequences.q_len), (Var::KvLen, sequences.kv_len)] {
        let range = algebra.range(length);
        let [low, high] = [range.low, range.high].map(|end| end.clamp(0, SIZE_LIMIT - 1));
        algebra.assume(var, Range::new(low, high));
    }
    let (q_len, kv_len) = (algebra.var(Var::QLen), algebra.var(Var::KvLen));
    algebra.assume_below(Var::Batch, attention.batch);
    let axes = [
        ([Var::Head, Var::FirstHead, Var::LastHead], heads),
        ([Var::Query, Var::FirstQuery, Var::LastQuery], q_len),
        ([Var::Key, Var::FirstKey, Var::LastKey], kv_len),
    ];
    for (vars, extent) in axes {
        vars.into_iter()
            .for_each(|var| algebra.assume_below(var, extent));
    }
    algebra
}
