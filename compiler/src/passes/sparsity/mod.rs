//! Sparsity folding: from a mask, each row's range of keys and tests on whole tiles.
//!
//! All of it is symbolic. The results are expressions, which a backend evaluates at run time with
//! its own tile size.

mod isolate;
mod patterns;
mod reads;
mod rows;
mod tiles;

use std::collections::HashSet;

use attnc_ir::{Attention, BinaryOp, Expr, Folded, Op, Program, TileTests, UnaryOp, Value, Var};

use self::isolate::isolate;
use self::patterns::PatternTables;
use self::rows::Rows;
use self::tiles::Tiles;
use super::algebra::Algebra;
use super::sequences::Sequences;
use super::simplify::closure_algebra;

/// Gives every attention its [`Folded`] part, and replaces every pattern by tables.
pub(super) fn fold(program: &mut Program) {
    let mut patterns = PatternTables::default();
    for mut op in std::mem::take(&mut program.ops) {
        if let Op::Attention(attention) = &mut op {
            attention.folded = Some(fold_attention(program, attention, &mut patterns));
        }
        for value in op.values_mut() {
            *value = patterns.replace_entries(program, *value);
        }
        program.ops.push(op);
    }
    program.patterns.clear();
}

/// Appends the operations that the tile tests need to the program.
fn fold_attention(
    program: &mut Program,
    attention: &Attention,
    patterns: &mut PatternTables,
) -> Folded {
    let sequences = Sequences::of(program, attention);
    let a = &mut closure_algebra(program, attention, &sequences);
    let mut rows = Rows::new(a);
    let mut span = rows.everything;
    let (mut element, mut isolated) = (a.bool(true), a.bool(true));
    for condition in conjuncts(a, attention.mask) {
        let solved = isolate(a, condition);
        let own = rows.span(a, (solved, true));
        span = rows.intersect(a, span, own);
        if !own.exact {
            (element, isolated) = (a.and(element, condition), a.and(isolated, solved));
        }
    }
    let mut residual = (element != a.bool(true)).then(|| {
        let mut tiles = Tiles::new(a, patterns, isolated);
        let (bounds, next) = (tiles.bounds(isolated), tiles.next_key(isolated));
        TileTests {
            element,
            may: bounds.high,
            must: bounds.low,
            next,
        }
    });
    if let Some(page) = sequences.page {
        let pool = a.program.tensors[attention.k].shape[0];
        let slots = attention.geometry(a.program).kv_rows;
        let present = reads::present_pages(a, page, slots, pool);
        residual = Some(residual.map_or(present, |mask| TileTests {
            element: a.and(mask.element, present.element),
            may: a.and(mask.may, present.may),
            must: a.and(mask.must, present.must),
            next: mask.next,
        }));
    }
    // These clamps assume nothing, so they also hold for the rows that pad a tile.
    let a = &mut Algebra::new(program);
    let kv_len = a.var(Var::KvLen);
    let [first, end] = [span.first, span.end].map(|key| {
        let raised = a.with_int(BinaryOp::Max, key, 0);
        a.min(raised, kv_len)
    });
    let end = if span.end == rows.everything.end {
        kv_len
    } else {
        end
    };
    let Sequences {
        q_start,
        q_len,
        kv_start,
        kv_len,
        page,
    } = sequences;
    Folded {
        q_start,
        q_len,
        kv_start,
        kv_len,
        page,
        first,
        end,
        residual,
    }
}

/// The conditions that must all hold for `mask` to.
fn conjuncts(a: &mut Algebra, mask: Value) -> Vec<Value> {
    let (mut found, mut seen, mut pending) = (Vec::new(), HashSet::new(), vec![(mask, true)]);
    while let Some((value, holds)) = pending.pop() {
        match (a.expr(value), holds) {
            _ if !seen.insert((value, holds)) => {}
            (Expr::Unary(UnaryOp::Not, x), _) => pending.push((x, !holds)),
            (Expr::Binary(BinaryOp::And, [x, y]), true)
            | (Expr::Binary(BinaryOp::Or, [x, y]), false) => {
                pending.extend([(y, holds), (x, holds)]);
            }
            (_, true) => found.push(value),
            (_, false) => found.push(a.not(value)),
        }
    }
    found
}
