//! What an attention's closures cost for each pair, and how to rewrite those that stay expensive.

use attnc_ir::{Attention, BinaryOp, Expr, Program, Scalar, Sweep, Tensor, TensorKind, Value, Var};

use crate::passes::cost;
use crate::passes::optional::Forms;

/// About what the softmax takes for each pair.
pub(super) const SOFTMAX: u64 = 10;
/// A closure that costs more gets a note.
const EXPENSIVE: u64 = 2 * SOFTMAX;
/// A constant below this is meant to hide a key.
const STANDS_FOR_INFINITY: f32 = -1e3;

/// In operations for each pair, with every table made.
pub(super) struct Costs {
    pub score: u64,
    /// Only in partial tiles, and besides the test of the row's range.
    pub mask: u64,
    pub weight: u64,
    pub notes: Vec<String>,
}

impl Costs {
    pub fn of(program: &Program, attention: &Attention, sweep: Sweep) -> Costs {
        let exprs = &program.exprs;
        let mut notes = Vec::new();
        let mut cost_of = |role: &str, closure: Value| {
            let closure = Forms::of(exprs, closure).fast;
            let cost = cost::per_pair(exprs, closure).round() as u64;
            if let Some(name) = read_across_rows(program, closure) {
                notes.push(format!(
                    "the {role} reads `{name}` across its rows: store it with the keys along its last axis"
                ));
            }
            if cost > EXPENSIVE {
                notes.push(format!(
                    "the {role} is expensive: {}",
                    remedy(program, closure)
                ));
            }
            cost
        };
        let score = cost_of("score", attention.score);
        let mask = sweep
            .residual
            .map_or(0, |tests| cost_of("mask", tests.element));
        let weight = attention
            .weight
            .map_or(0, |weight| cost_of("weight", weight));
        if let Some(constant) = finite_mask_value(program, attention.score) {
            notes.push(format!(
                "a score of {constant:e} does not hide a key, so no tile is skipped for it: use `-inf`, or `mask`"
            ));
        }
        let result = &program.tensors[attention.out];
        if attention.gives_scores() && result.kind == TensorKind::Temporary {
            notes.push(format!(
                "`{}` is stored for every pair of every head, so its memory is quadratic: pass a long prompt's queries in chunks",
                result.name
            ));
        }
        let views = attention.computed.iter();
        notes.extend(views.filter_map(|(&view, &element)| note_on_view(program, view, element)));
        Costs {
            score,
            mask,
            weight,
            notes,
        }
    }
}

/// The operations for each element of a computed operand, once what its row shares is hoisted.
pub(super) fn per_element(program: &Program, view: Tensor, element: Value) -> u64 {
    cost::per_value_of(&program.exprs, element, column(program, view)).round() as u64
}

fn column(program: &Program, view: Tensor) -> Var {
    Var::Index(program.tensors[view].shape.len() as u8 - 1)
}

/// A view gets wide loads only from the rows of stored tensors.
fn note_on_view(program: &Program, view: Tensor, element: Value) -> Option<String> {
    let exprs = &program.exprs;
    let column = Expr::Var(column(program, view));
    let across = exprs.reachable([element]).into_iter().find_map(|node| {
        let Expr::Load(tensor, _, ref indices) = exprs[node] else {
            return None;
        };
        let (_, outer) = indices.split_last()?;
        outer
            .iter()
            .any(|&index| exprs[index] == column)
            .then_some(tensor)
    })?;
    Some(format!(
        "`{}` reads `{}` across its rows, an element at a time: store it with the head dimension along its last axis",
        program.tensors[view].name, program.tensors[across].name
    ))
}

fn remedy(program: &Program, closure: Value) -> &'static str {
    let exprs = &program.exprs;
    let nodes = exprs.reachable([closure]);
    let by_pair = |node| exprs.uses(node, Var::Query) && exprs.uses(node, Var::Key);
    let loops = |&node: &Value| matches!(exprs[node], Expr::Reduce(..)) && by_pair(node);
    let of_score = cost::per_value_of(exprs, closure, Var::Score);
    if nodes.iter().any(loops) {
        "it loops for each pair. If spans do not overlap, find each position's own and compare those; for a list of blocks, use `select`"
    } else if 2.0 * of_score < cost::per_pair(exprs, closure) {
        "write its costly terms over `i` alone, `j` alone or `j - i`, which are tabulated. If heads or sequences share a term, pass it in as a tensor"
    } else {
        "what depends on `s` is computed for each pair, so use fewer functions of it"
    }
}

/// A tensor with the keys along an outer axis and the queries along its last.
fn read_across_rows(program: &Program, closure: Value) -> Option<&str> {
    let exprs = &program.exprs;
    exprs.reachable([closure]).into_iter().find_map(|node| {
        let Expr::Load(tensor, _, ref indices) = exprs[node] else {
            return None;
        };
        let (&last, outer) = indices.split_last()?;
        let is_across = exprs.uses(last, Var::Query)
            && !exprs.uses(last, Var::Key)
            && outer
                .iter()
                .any(|&index| exprs[index] == Expr::Var(Var::Key));
        is_across.then_some(program.tensors[tensor].name.as_str())
    })
}

/// A very low constant that the score selects, is raised to, or by which it multiplies a mask.
fn finite_mask_value(program: &Program, score: Value) -> Option<f32> {
    let exprs = &program.exprs;
    let users = exprs
        .reachable([score])
        .into_iter()
        .map(|node| &exprs[node]);
    let users = users.filter(|user| {
        matches!(
            user,
            Expr::Select(_) | Expr::Binary(BinaryOp::Mul | BinaryOp::Max, _)
        )
    });
    users
        .flat_map(Expr::operands)
        .find_map(|&operand| match exprs.as_const(operand) {
            Some(Scalar::Float(x)) if x.is_finite() && x < STANDS_FOR_INFINITY => Some(x),
            _ => None,
        })
}
