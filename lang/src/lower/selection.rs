//! Choosing keys: the option `select`, and the statement `topk`, which makes its lists.

use attnc_ir::{BinaryOp, DType, RawOp, SIZE_LIMIT, Selection, TopK, Type};

use super::operands::{Extents, Operands};
use super::shapes::{Extent, Use};
use super::statements::Place;
use super::{Lowerer, all};
use crate::diagnostic::Fallible;
use crate::syntax::ast::{Call, Expr};
use crate::{Code, Diagnostic};

/// The options `select` and `select_size`, before they are held against the operands.
pub(super) struct Select {
    list: Use,
    size: i64,
}

impl<'a> Lowerer<'a> {
    pub(super) fn select_options(
        &mut self,
        list: Option<&'a Expr<'a>>,
        size: Option<&'a Expr<'a>>,
    ) -> Fallible<Option<Select>> {
        let (list, size) = match (list, size) {
            (None, None) => return Ok(None),
            (None, Some(size)) => {
                let error = Diagnostic::error(Code::Arguments, "`select_size` needs `select`")
                    .primary(size.span, "no list says which blocks a query sees")
                    .help("add `select = picked`, with a list of blocks for each query");
                return self.fail(error);
            }
            (Some(list), size) => (self.operand(list), size.map(|size| self.select_size(size))),
        };
        Ok(Some(Select {
            list: list?,
            size: size.unwrap_or(Ok(1))?,
        }))
    }

    fn select_size(&mut self, expr: &'a Expr<'a>) -> Fallible<i64> {
        let size = self.constant_integer(expr, "`select_size`")?;
        if (1..SIZE_LIMIT).contains(&size) {
            return Ok(size);
        }
        let error = Diagnostic::error(Code::OutOfRange, "`select_size` is from 1 to 2^30 - 1");
        self.fail(error.primary(expr.span, format!("this is {size}")))
    }

    pub(super) fn selection(
        &mut self,
        Select { list, size }: Select,
        operands: &Operands,
        extents: &Extents,
    ) -> Fallible<Selection> {
        const RULE: &str = "`select` is an integer tensor, shaped like the queries, with the key heads (or 1) for its heads and the list for its last axis";
        let axes = operands.layout.axes(operands.queries());
        all([
            self.require_dtype(
                list,
                |dtype| dtype.ty() == Type::Int,
                "`select` holds integers",
            ),
            self.require_rank(list, extents.result.len(), RULE),
        ])?;
        let own = self.extents_of(list);
        let problem = "`select` does not have a list for each query";
        let rows = axes.batch.into_iter().chain([axes.row]);
        let mut checks: Vec<_> = rows
            .map(|axis| self.agree(&extents.result[axis], &own[axis], problem))
            .collect();
        checks.push(self.check_list_heads(&own[axes.head], &extents.kv_heads));

        let entries = &own[own.len() - 1];
        let keys = Extent {
            value: self.exprs().with_int(BinaryOp::Mul, entries.value, size),
            name: format!("{} times `select_size`", entries.name),
            span: list.span,
        };
        checks.push(self.require_below_limit(entries));
        checks.push(self.require_below_limit(&keys));
        if axes.batch.is_some() {
            let queries = Extent {
                value: self.exprs().mul(extents.batch.value, extents.queries.value),
                name: "the number of queries in the batch".to_owned(),
                span: operands.q.span,
            };
            checks.push(self.require_below_limit(&queries));
        }
        all(checks)?;
        Ok(Selection {
            list: list.tensor,
            size: size as u32,
            counts_repeats: true,
        })
    }

    fn check_list_heads(&mut self, heads: &Extent, kv_heads: &Extent) -> Fallible<()> {
        const PROBLEM: &str = "`select` has a list for each key head, or one for all";
        if self.are_equal(heads.value, kv_heads.value) {
            return Ok(());
        }
        let exprs = self.exprs();
        let is_shared = exprs.with_int(BinaryOp::Eq, heads.value, 1);
        let is_own = exprs.equal(heads.value, kv_heads.value);
        let condition = exprs.or(is_shared, is_own);
        if self.as_bool(condition) == Some(false) {
            let error = Diagnostic::error(Code::Shape, PROBLEM)
                .primary(heads.span, self.state(heads))
                .secondary(kv_heads.span, self.state(kv_heads))
                .help("for a list for each query head, read `k` and `v` through views that repeat each key head");
            return self.fail(error);
        }
        let message = format!(
            "{PROBLEM}: {} is {{}}, but {} is {{}}",
            heads.name, kv_heads.name
        );
        self.check_at_launch(condition, message, &[heads.value, kv_heads.value]);
        Ok(())
    }

    pub(super) fn topk(&mut self, call: &'a Call<'a>, place: Fallible<Place>) -> Fallible<RawOp> {
        const HOW_MANY: &str =
            "the target's last axis says how many: `let picked: i32[R, 16] = topk(x);`";
        self.options(call, &[])?;
        if let [_, count] = &call.arguments[..] {
            let error = Diagnostic::error(Code::Arguments, "`topk` takes no count");
            return self.fail(error.primary(count.span, "leave this out").help(HOW_MANY));
        }
        self.check_positional(call, &["x"], 0)?;
        let source = self.operand(&call.arguments[0])?;
        self.require_float(source, "`topk` compares floats")?;
        let place = place?;
        let Some(count) = self.last_extent(&place) else {
            let error = Diagnostic::error(Code::Shape, "the result of `topk` needs a shape");
            return self.fail(error.primary(place.span(), "this has none").help(HOW_MANY));
        };
        let mut shape = self.extents_of(source);
        let length = shape.pop().expect("a tensor has an axis");
        for extent in [&length, &count] {
            self.require_below_limit(extent)?;
        }
        shape.push(count);
        let target = self.settle(place, DType::I32, &shape)?;
        let holds_positions = |dtype| matches!(dtype, DType::I32 | DType::U32 | DType::I64);
        let help = "it gives positions; read `x` at them for the elements themselves";
        self.require_dtype_or(
            target,
            holds_positions,
            "`topk` gives i32, u32 or i64",
            help,
        )?;
        Ok(RawOp::TopK(TopK {
            source: source.tensor,
            target: target.tensor,
        }))
    }
}
