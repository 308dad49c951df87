//! Leaves a backward pass with strided operands of one type, and with no pages and no selection.

use attnc_ir::{Attention, Backward, BinaryOp, Map, Op, Page, Program, Side, Storage, Tensor, Var};
use attnc_ir::{Exprs, PairGradient, UnaryOp, Value, Weighting};

use super::operands::make_strided;
use super::{Output, selection, store_metadata};
use crate::passes::build::{copy, shape};
use crate::passes::sparsity::exhaustive_sweeps;

pub(super) fn lower(program: &mut Program, mut backward: Box<Backward>, output: &mut Output) {
    if let Some(selection) = backward.attention.domain.selection.take() {
        let mentions = selection::join_mask(program, &mut backward.attention, selection);
        if selection.counts_repeats {
            count_repeats(&mut program.exprs, &mut backward, mentions);
        }
    }
    let op = &mut backward.attention;
    if let Some(page) = op.domain.keys.page {
        gather_pages(program, op, page, output);
    }
    let dtype = program.tensors[op.operands.q].dtype;
    replace_operands(op, |operand| {
        if program.tensors[operand].dtype == dtype && make_strided(program, operand) {
            return operand;
        }
        let name = program.tensors[operand].name.clone();
        output.notes.push(format!(
            "`{name}` is copied, because a backward pass reads only stored operands of one type"
        ));
        let stored = program.temporary(format!("{name}.copy"), dtype, shape(program, operand));
        output.ops.push(copy(program, stored, operand));
        stored
    });
    store_metadata(program, op, output);
    let sweeps = exhaustive_sweeps(program, op);
    output.ops.push(Op::Backward { backward, sweeps });
}

/// The forward pass has counted a key once for each of its `mentions`.
fn count_repeats(exprs: &mut Exprs, backward: &mut Backward, mentions: Value) {
    let op = &mut backward.attention;
    let count = exprs.unary(UnaryOp::ToFloat, mentions);
    if let Weighting::Softmax { .. } = op.weighting {
        let bonus = exprs.unary(UnaryOp::Log, count);
        op.score = exprs.add(op.score, bonus);
        return;
    }
    op.weight = Some(op.weight.map_or(count, |weight| exprs.mul(weight, count)));
    for sum in &mut backward.sums {
        if sum.of == PairGradient::Weight {
            sum.factor = exprs.mul(sum.factor, count);
        }
    }
}

/// Replaces the pools by dense tensors that hold each sequence's pages.
fn gather_pages(program: &mut Program, op: &mut Attention, page: Page, output: &mut Output) {
    let axes = op.kv_axes();
    let dtype = program.tensors[op.operands.q].dtype;
    let mut gathered = |pool: Tensor| {
        let name = program.tensors[pool].name.clone();
        output.notes.push(format!(
            "the pages of `{name}` are copied, because a backward pass reads no pages"
        ));
        let mut extents = shape(program, pool);
        extents[0] = op.domain.batch;
        extents[axes.row] = op.domain.keys.capacity;
        let mut at = program.indices(extents.len());
        let own = [(Var::Batch, at[0]), (Var::Key, at[axes.row])];
        at[0] = program.exprs.substitute(page.number, &own);
        at[axes.row] = (program.exprs).with_int(BinaryOp::Rem, at[axes.row], page.size.into());
        let element = program.load(pool, at);
        let dense = program.temporary(format!("{name}.pages"), dtype, extents);
        output.ops.push(Op::Map(Map::new(dense, element)));
        dense
    };
    let k = gathered(op.operands.k);
    let v = match op.operands.v == op.operands.k {
        true => k,
        false => gathered(op.operands.v),
    };
    [op.operands.k, op.operands.v] = [k, v];
    let is_present = program.exprs.in_range(page.number, page.pool);
    op.domain.mask = program.exprs.and(op.domain.mask, is_present);
    let len = op.domain.keys.storage.lengths();
    op.domain.keys = Side::new(program, k, op.operands.layout, Storage::Dense { len })
        .expect("the copy has the axes of the pool");
}

/// One that serves twice is replaced once.
fn replace_operands(op: &mut Attention, mut replace: impl FnMut(Tensor) -> Tensor) {
    let mut replaced = std::collections::BTreeMap::new();
    let operands = &mut op.operands;
    for operand in [&mut operands.q, &mut operands.k, &mut operands.v] {
        *operand = *replaced
            .entry(*operand)
            .or_insert_with(|| replace(*operand));
    }
}
