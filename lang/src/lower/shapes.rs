//! Dimensions, and agreements between them: proved now, refused now, or checked at launch.

use attnc_ir::{BinaryOp, Captures, Check, Expr as Node, MAX_RANK, Ranges, SIZE_LIMIT};
use attnc_ir::{Scalar, Tensor, Value, Var};

use super::{Lowerer, all};
use crate::diagnostic::Fallible;
use crate::syntax::ast::Expr;
use crate::wording::{count, excerpt};
use crate::{Code, Diagnostic, Span};

/// A tensor where a statement names it.
#[derive(Clone, Copy)]
pub(super) struct Use {
    pub tensor: Tensor,
    pub span: Span,
}

/// An integer that comes from a tensor's shape.
#[derive(Clone)]
pub(super) struct Extent {
    pub value: Value,
    /// As in "axis 2 of `k`".
    pub name: String,
    pub span: Span,
}

impl<'a> Lowerer<'a> {
    pub(super) fn dimensions(&mut self, exprs: &'a [Expr<'a>], span: Span) -> Fallible<Vec<Value>> {
        let shape = all(exprs.iter().map(|expr| self.dimension(expr)));
        if exprs.len() > MAX_RANK {
            return self.too_many_axes(span);
        }
        if exprs.is_empty() {
            let error = Diagnostic::error(Code::Shape, "a tensor has at least one axis")
                .primary(span, "this has none")
                .help("write `[1]`; a run-time scalar has no brackets, as in `in scale: f32`");
            return self.fail(error);
        }
        shape
    }

    fn dimension(&mut self, expr: &'a Expr<'a>) -> Fallible<Value> {
        let value = self.integer(expr)?;
        if self.is_constant(value) {
            let extent = self.evaluate(value, expr.span, "a dimension")?.int();
            if extent < 0 {
                let error = Diagnostic::error(Code::Size, "a dimension cannot be negative");
                return self.fail(error.primary(expr.span, format!("this is {extent}")));
            }
            return Ok(self.exprs().int(extent));
        }
        if self.is_of_sizes(value) {
            return Ok(value);
        }
        let error = Diagnostic::error(
            Code::Size,
            "a dimension depends only on sizes and constants",
        )
        .primary(expr.span, "this reads a parameter, or loops")
        .help("give it a new name, and the size is found from the input's shape");
        self.fail(error)
    }

    pub(super) fn too_many_axes<T>(&mut self, span: Span) -> Fallible<T> {
        let error = Diagnostic::error(Code::Limit, format!("a tensor has at most {MAX_RANK} axes"));
        self.fail(error.primary(span, "this has more"))
    }

    /// Whether the host can compute `value` from the sizes, with no loop.
    pub(super) fn is_of_sizes(&self, value: Value) -> bool {
        let exprs = &self.unit.program.exprs;
        let loops = |node: Value| matches!(exprs[node], Node::Reduce(..));
        exprs.captures(value).within(Captures::LAUNCH)
            && !exprs.reachable([value]).into_iter().any(loops)
    }

    pub(super) fn extent(&self, operand: Use, axis: usize) -> Extent {
        let info = self.info(operand.tensor);
        Extent {
            value: info.shape[axis],
            name: format!("axis {axis} of `{}`", info.name),
            span: operand.span,
        }
    }

    pub(super) fn extents_of(&self, operand: Use) -> Vec<Extent> {
        let axes = 0..self.info(operand.tensor).shape.len();
        axes.map(|axis| self.extent(operand, axis)).collect()
    }

    /// Has the host test `condition` before each launch, unless it always holds.
    pub(super) fn check_at_launch(&mut self, condition: Value, message: String, shown: &[Value]) {
        let program = &self.unit.program;
        let holds = Ranges::new(program).of(&program.exprs, condition).low == 1;
        if !holds && self.unit.checked.insert(condition) {
            self.unit.program.checks.push(Check {
                condition,
                message,
                operands: shown.to_vec(),
            });
        }
    }

    pub(super) fn require_not_negative(&mut self, extent: &Extent) {
        let zero = self.exprs().int(0);
        let condition = self.exprs().le(zero, extent.value);
        let message = format!("{} would be {{}}, which is negative", extent.name);
        self.check_at_launch(condition, message, &[extent.value]);
    }

    pub(super) fn require_below_limit(&mut self, extent: &Extent) -> Fallible<()> {
        let condition = (self.exprs()).with_int(BinaryOp::Lt, extent.value, SIZE_LIMIT);
        let message = format!("attention needs {} to be below 2^30", extent.name);
        if self.as_bool(condition) == Some(false) {
            let label = format!("it is {}", self.show(extent.value));
            return self.fail(Diagnostic::error(Code::Limit, message).primary(extent.span, label));
        }
        self.check_at_launch(condition, message + ", but it is {}", &[extent.value]);
        Ok(())
    }

    /// Whether two integers are the same at every launch, as after `where M == N`.
    pub(super) fn are_equal(&self, a: Value, b: Value) -> bool {
        let program = &self.unit.program;
        let equates = |check: &Check| match program.exprs[check.condition] {
            Node::Binary(BinaryOp::Eq, sides) => sides == [a, b] || sides == [b, a],
            _ => false,
        };
        self.constant_difference(a, b) == Some(0) || program.checks.iter().any(equates)
    }

    /// `problem` says what is wrong if they differ.
    pub(super) fn agree(&mut self, first: &Extent, second: &Extent, problem: &str) -> Fallible<()> {
        match self.constant_difference(first.value, second.value) {
            Some(0) => Ok(()),
            Some(_) => {
                let [is_first, is_second] = [first, second].map(|extent| self.state(extent));
                let error = Diagnostic::error(Code::Shape, problem).primary(second.span, is_second);
                self.fail(error.secondary(first.span, is_first))
            }
            None => {
                let values = [first.value, second.value];
                let condition = self
                    .exprs()
                    .equal(values[0].min(values[1]), values[0].max(values[1]));
                let message = format!(
                    "{problem}: {} is {{}}, but {} is {{}}",
                    first.name, second.name
                );
                self.check_at_launch(condition, message, &values);
                Ok(())
            }
        }
    }

    /// Requires `operand` to have this shape. `problem` says what is wrong if it has not.
    pub(super) fn require_shape(
        &mut self,
        operand: Use,
        shape: &[Extent],
        problem: &str,
    ) -> Fallible<()> {
        let shown = self.show_shape(shape.iter().map(|extent| extent.value));
        self.require_rank(operand, shape.len(), &format!("it needs the shape {shown}"))?;
        for (wanted, given) in shape.iter().zip(self.extents_of(operand)) {
            self.agree(wanted, &given, problem)?;
        }
        Ok(())
    }

    pub(super) fn require_rank(&mut self, operand: Use, rank: usize, help: &str) -> Fallible<()> {
        let info = self.info(operand.tensor);
        if info.shape.len() == rank {
            return Ok(());
        }
        let message = format!("`{}` needs {} here", info.name, count(rank, "axis"));
        let label = format!(
            "its shape is {}",
            self.show_shape(info.shape.iter().copied())
        );
        self.fail(
            Diagnostic::error(Code::Shape, message)
                .primary(operand.span, label)
                .help(help),
        )
    }

    /// As in "axis 2 of `k` is N".
    pub(super) fn state(&self, extent: &Extent) -> String {
        format!("{} is {}", extent.name, self.show(extent.value))
    }

    fn show_shape(&self, shape: impl Iterator<Item = Value>) -> String {
        let extents: Vec<_> = shape.map(|extent| self.show(extent)).collect();
        format!("[{}]", extents.join(", "))
    }

    /// A constant or an expression of the sizes, as a user might write it.
    pub(super) fn show(&self, value: Value) -> String {
        excerpt(&self.spell(value, 0))
    }

    fn spell(&self, value: Value, depth: usize) -> String {
        const DEEPEST: usize = 4;
        let program = &self.unit.program;
        let (op, [a, b]) = match program.exprs[value] {
            Node::Const(Scalar::Float(x)) => return format!("{x:?}"),
            Node::Const(x) => return x.int().to_string(),
            Node::Var(Var::Size(size)) => return program.sizes[size].name.clone(),
            Node::Binary(op, operands) if depth < DEEPEST => (op, operands),
            _ => return "...".to_owned(),
        };
        let [a, b] = [a, b].map(|operand| self.spell(operand, depth + 1));
        let sign = match op {
            BinaryOp::Add => "+",
            BinaryOp::Sub => "-",
            BinaryOp::Mul => "*",
            BinaryOp::Div => "/",
            BinaryOp::Rem => "%",
            BinaryOp::Min => return format!("min({a}, {b})"),
            BinaryOp::Max => return format!("max({a}, {b})"),
            _ => return "...".to_owned(),
        };
        match depth {
            0 => format!("{a} {sign} {b}"),
            _ => format!("({a} {sign} {b})"),
        }
    }
}
