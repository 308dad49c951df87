//! Constructors that simplify as they build. None changes a value, wrapping and NaN included.

use std::collections::HashMap;

use attnc_ir::{
    BinaryOp, Captures, DType, Evaluator, Expr, Linear, Program, Range, Ranges, Scalar, SizesOnly,
};
use attnc_ir::{MAX_REDUCTIONS, Tensor, TensorKind, Type, UnaryOp, Value, Var};

use super::sums;

/// A longer sum is left as it is written, which keeps simplifying linear in a program's size.
const MAX_TERMS: usize = 16;
/// Sums of a few products of factors below this cannot wrap.
const SMALL: u64 = 1 << 29;

/// Builds one program's expressions under assumptions about its variables.
pub(super) struct Algebra<'p> {
    pub program: &'p mut Program,
    ranges: Ranges,
    /// Each variable lies below its extent.
    limits: Vec<(Value, Value)>,
    forms: HashMap<Value, Linear>,
}

/// A term `factor * atom`, where the atom is `dividend / divisor`.
struct Quotient {
    atom: Value,
    factor: i64,
    dividend: Value,
    divisor: i64,
}

macro_rules! binary_constructors {
    ($($name:ident $op:ident),*) => {$(
        pub fn $name(&mut self, a: Value, b: Value) -> Value {
            self.fold(Expr::Binary(BinaryOp::$op, [a, b]))
        }
    )*};
}

impl<'p> Algebra<'p> {
    /// Assumes only the `where` bounds.
    pub fn new(program: &'p mut Program) -> Self {
        let ranges = Ranges::new(program);
        Algebra {
            program,
            ranges,
            limits: Vec::new(),
            forms: HashMap::new(),
        }
    }

    /// Assumes that each `Var::Index` is within `shape`.
    pub fn over(program: &'p mut Program, shape: &[Value]) -> Self {
        let mut algebra = Algebra::new(program);
        for (axis, &extent) in shape.iter().enumerate() {
            algebra.assume_below(Var::Index(axis as u8), extent);
        }
        algebra
    }

    pub fn assume(&mut self, var: Var, range: Range) {
        self.ranges.assume(var, range);
    }

    /// Assumes that `var` is an index below `extent`.
    pub fn assume_below(&mut self, var: Var, extent: Value) {
        let extent = self.simplify(extent);
        self.ranges.assume_below(&self.program.exprs, var, extent);
        self.limits.push((self.program.exprs.var(var), extent));
    }

    pub fn simplify(&mut self, root: Value) -> Value {
        self.rewrite(root, Algebra::fold)
    }

    /// Rebuilds `root` from its leaves up; `rule` gets each node with its operands rewritten.
    pub fn rewrite(
        &mut self,
        root: Value,
        mut rule: impl FnMut(&mut Self, Expr) -> Value,
    ) -> Value {
        let mut done = HashMap::new();
        for value in self.program.exprs.reachable([root]) {
            let mut expr = self.expr(value);
            for operand in expr.operands_mut() {
                *operand = done[operand];
            }
            done.insert(value, rule(self, expr));
        }
        done[&root]
    }

    /// The simplest form that is found for `expr`, whose operands are simplified already.
    pub fn fold(&mut self, expr: Expr) -> Value {
        let value = self.program.exprs.fold(expr);
        let value = self.rule(value).unwrap_or(value);
        match (self.ty(value), self.range(value).single()) {
            (Type::Int, Some(x)) => self.int(x),
            (Type::Bool, Some(x)) => self.bool(x != 0),
            _ => value,
        }
    }

    binary_constructors!(
        add Add, sub Sub, mul Mul, div Div, rem Rem, min Min, max Max, and And, or Or, equal Eq,
        lt Lt, le Le
    );

    pub fn with_int(&mut self, op: BinaryOp, a: Value, b: i64) -> Value {
        let b = self.int(b);
        self.fold(Expr::Binary(op, [a, b]))
    }

    pub fn not(&mut self, x: Value) -> Value {
        self.fold(Expr::Unary(UnaryOp::Not, x))
    }

    pub fn neg(&mut self, x: Value) -> Value {
        self.fold(Expr::Unary(UnaryOp::Neg, x))
    }

    pub fn select(&mut self, condition: Value, a: Value, b: Value) -> Value {
        self.fold(Expr::Select([condition, a, b]))
    }

    pub fn clamp(&mut self, x: Value, range: Range) -> Value {
        let raised = self.with_int(BinaryOp::Max, x, range.low);
        self.with_int(BinaryOp::Min, raised, range.high)
    }

    pub fn load(&mut self, tensor: Tensor, indices: Vec<Value>) -> Value {
        self.fold(Expr::Load(
            tensor,
            self.program.tensors[tensor].dtype,
            indices,
        ))
    }

    pub fn var(&mut self, var: Var) -> Value {
        self.fold(Expr::Var(var))
    }

    pub fn int(&mut self, x: i64) -> Value {
        self.program.exprs.int(x)
    }

    pub fn bool(&mut self, x: bool) -> Value {
        self.program.exprs.bool(x)
    }

    pub fn expr(&self, value: Value) -> Expr {
        self.program.exprs[value].clone()
    }

    pub fn ty(&self, value: Value) -> Type {
        self.program.exprs.ty(value)
    }

    pub fn as_int(&self, value: Value) -> Option<i64> {
        self.program.exprs.as_int(value)
    }

    pub fn uses(&self, value: Value, var: Var) -> bool {
        self.program.exprs.uses(value, var)
    }

    /// Whether it depends on the counter of a reduction around it.
    pub fn uses_a_counter(&self, value: Value) -> bool {
        self.program
            .exprs
            .captures(value)
            .intersects(Captures::COUNTERS)
    }

    /// The last counter that `value` neither uses nor binds, so that a reduction can go around it.
    pub fn unused_counter(&self, value: Value) -> Option<u8> {
        let exprs = &self.program.exprs;
        let mut is_taken = [false; MAX_REDUCTIONS];
        for node in exprs.reachable([value]) {
            if let Expr::Var(Var::Counter(n)) | Expr::Reduce(_, n, _) = exprs[node] {
                is_taken[usize::from(n)] = true;
            }
        }
        let last = is_taken.iter().rposition(|&is_taken| !is_taken)?;
        Some(last as u8)
    }

    pub fn range(&mut self, value: Value) -> Range {
        self.ranges.of(&self.program.exprs, value)
    }

    /// Whether a condition provably holds.
    pub fn proves(&mut self, condition: Value) -> bool {
        self.simplify(condition) == self.bool(true)
    }

    /// An integer as a sum that equals it without any wrapping.
    pub fn exact(&mut self, value: Value) -> Linear {
        let form = self.form(value);
        // Small factors let two such sums be subtracted exactly.
        if form.is_below(1 << 62) && self.fits(&form) {
            form
        } else {
            Linear::atom(value)
        }
    }

    /// Whether a sum stays within 64 bits.
    pub fn fits(&mut self, form: &Linear) -> bool {
        let (low, high) = self.extremes(form);
        low >= i64::MIN.into() && high <= i64::MAX.into()
    }

    pub fn build(&mut self, form: &Linear) -> Value {
        sums::build(&mut self.program.exprs, form)
    }

    fn rule(&mut self, value: Value) -> Option<Value> {
        use BinaryOp::*;
        match self.expr(value) {
            Expr::Unary(UnaryOp::Neg, _) | Expr::Binary(Add | Sub | Mul, _)
                if self.ty(value) == Type::Int =>
            {
                let form = self.form(value);
                Some(self.build(&form))
            }
            Expr::Unary(op, x) => self.unary_rule(op, x),
            Expr::Binary(op, [a, b]) => match self.ty(a) {
                Type::Int => self.integer_rule(op, a, b),
                Type::Bool => (matches!(op, And | Or) && a == b).then_some(a),
                Type::Float => self.float_rule(op, a, b),
            },
            Expr::Select([condition, a, b]) => self.select_rule(condition, a, b),
            Expr::Load(tensor, _, indices) => self.table_entry(tensor, &indices),
            Expr::Reduce(op, _, [count, term]) => (self.range(count).high <= 0).then(|| {
                let empty = op.identity(self.ty(term));
                self.program.exprs.constant(empty)
            }),
            Expr::Const(_) | Expr::Var(_) | Expr::Entry(..) | Expr::Search(..) => None,
        }
    }

    fn unary_rule(&mut self, op: UnaryOp, x: Value) -> Option<Value> {
        let integer = self.ty(x) == Type::Int;
        match (op, self.expr(x)) {
            (UnaryOp::Not, Expr::Unary(UnaryOp::Not, inner)) => Some(inner),
            (UnaryOp::Not, Expr::Binary(op, [a, b])) if self.ty(a) == Type::Int => match op {
                BinaryOp::Lt => Some(self.le(b, a)),
                BinaryOp::Le => Some(self.lt(b, a)),
                BinaryOp::Ne => Some(self.equal(a, b)),
                BinaryOp::Eq => Some(self.fold(Expr::Binary(BinaryOp::Ne, [a, b]))),
                _ => None,
            },
            (UnaryOp::Abs, _) if integer && self.range(x).low >= 0 => Some(x),
            (UnaryOp::Abs, _) if integer && self.range(x).high <= 0 => Some(self.neg(x)),
            (UnaryOp::Round(DType::F32 | DType::Bool), _) => Some(x),
            (UnaryOp::Round(dtype), _) if integer => {
                self.range(x).within(Range::of(dtype)).then_some(x)
            }
            (
                UnaryOp::Round(dtype),
                Expr::Unary(UnaryOp::Round(held), _) | Expr::Load(_, held, _),
            ) => (dtype == held && dtype.round_trips()).then_some(x),
            _ => None,
        }
    }

    /// A choice of constants is divided before it is made, as dropout's `kept as f32 / (1.0 - p)`,
    /// if the divisor is the same throughout a run.
    fn float_rule(&mut self, op: BinaryOp, a: Value, b: Value) -> Option<Value> {
        let exprs = &self.program.exprs;
        let Expr::Select([condition, yes, no]) = exprs[a] else {
            return None;
        };
        let is_fixed = |x| {
            exprs
                .captures(x)
                .within(Captures::LAUNCH | Captures::MEMORY)
        };
        let are_constants = exprs.as_const(yes).and(exprs.as_const(no)).is_some();
        (op == BinaryOp::Div && are_constants && is_fixed(b) && !is_fixed(condition)).then(|| {
            let [yes, no] = [yes, no].map(|x| self.div(x, b));
            self.select(condition, yes, no)
        })
    }

    fn integer_rule(&mut self, op: BinaryOp, a: Value, b: Value) -> Option<Value> {
        use BinaryOp::*;
        match (op, self.as_int(b)) {
            (Div | Rem, Some(divisor @ 1..)) => return self.division_rule(op, a, divisor),
            (Shl, Some(count @ 0..=62)) => return Some(self.with_int(Mul, a, 1 << count)),
            (Shr, Some(count @ 0..=62)) => return Some(self.with_int(Div, a, 1 << count)),
            (Min | Max | Eq | Ne | Lt | Le, _) => {}
            _ => return None,
        }
        let difference = self.exact(a).plus(-1, &self.exact(b));
        let low = -self.highest(&difference.times(-1));
        let high = self.highest(&difference);
        let absorbs = |outer: Expr, inner| matches!(outer, Expr::Binary(same, pair) if same == op && pair.contains(&inner));
        let truth = match op {
            Min if high <= 0 || absorbs(self.expr(a), b) => return Some(a),
            Max if low >= 0 || absorbs(self.expr(a), b) => return Some(a),
            Min => return (low >= 0).then_some(b),
            Max => return (high <= 0).then_some(b),
            Lt if high < 0 || low >= 0 => high < 0,
            Le if high <= 0 || low > 0 => high <= 0,
            Eq | Ne if high < 0 || low > 0 => op == Ne,
            Eq | Ne if low == 0 && high == 0 => op == Eq,
            _ => return None,
        };
        Some(self.bool(truth))
    }

    /// Takes whole multiples of the divisor out of the dividend.
    fn division_rule(&mut self, op: BinaryOp, x: Value, divisor: i64) -> Option<Value> {
        if let (BinaryOp::Div, Expr::Binary(BinaryOp::Div, [inner, first])) = (op, self.expr(x))
            && let Some(product @ 1..) = self
                .as_int(first)
                .and_then(|first| first.checked_mul(divisor))
        {
            return Some(self.with_int(op, inner, product));
        }
        let (mut whole, rest) = self.exact(x).split(|_, factor| factor % divisor == 0);
        if !self.fits(&rest) {
            return None;
        }
        let (low, high) = self.extremes(&rest);
        let [first, last] = [low, high].map(|end| (end as i64).div_euclid(divisor));
        if first != last && whole.terms.is_empty() {
            return None;
        }
        let rest = self.build(&rest);
        let part = match op {
            BinaryOp::Rem if first == last => {
                return Some(self.with_int(BinaryOp::Sub, rest, first.wrapping_mul(divisor)));
            }
            BinaryOp::Div if first == last => self.int(first),
            _ => self.program.exprs.with_int(op, rest, divisor),
        };
        if op == BinaryOp::Rem {
            return Some(part);
        }
        for (_, factor) in &mut whole.terms {
            *factor /= divisor;
        }
        let whole = self.build(&whole);
        Some(self.add(whole, part))
    }

    fn select_rule(&mut self, condition: Value, a: Value, b: Value) -> Option<Value> {
        let exprs = &self.program.exprs;
        match (exprs.as_const(a), exprs.as_const(b)) {
            _ if a == b => Some(a),
            (Some(Scalar::Bool(true)), _) => Some(self.or(condition, b)),
            (_, Some(Scalar::Bool(false))) => Some(self.and(condition, a)),
            (Some(Scalar::Bool(false)), _) | (_, Some(Scalar::Bool(true))) => {
                let opposite = self.not(condition);
                Some(self.select(opposite, b, a))
            }
            _ => None,
        }
    }

    fn table_entry(&mut self, tensor: Tensor, indices: &[Value]) -> Option<Value> {
        let info = &self.program.tensors[tensor];
        if !matches!(info.kind, TensorKind::Table(_)) {
            return None;
        }
        let at: Vec<i64> = indices
            .iter()
            .map(|&index| self.as_int(index))
            .collect::<Option<_>>()?;
        let entry = Evaluator::default().read(self.program, &SizesOnly(&[]), tensor, &at);
        let entry = entry.unwrap_or(info.dtype.ty().zero());
        Some(self.program.exprs.constant(entry))
    }

    /// An integer as a sum that equals it after wrapping.
    pub fn form(&mut self, value: Value) -> Linear {
        if let Some(form) = self.forms.get(&value) {
            return form.clone();
        }
        let form = match Linear::of_operands(&self.program.exprs, value) {
            Some(Linear { constant, terms }) => {
                let add = |sum: Linear, (operand, factor)| sum.plus(factor, &self.form(operand));
                terms.into_iter().fold(Linear::constant(constant), add)
            }
            None => Linear::atom(value),
        };
        let form = if form.terms.len() > MAX_TERMS {
            Linear::atom(value)
        } else {
            form
        };
        self.forms.insert(value, form.clone());
        form
    }

    /// The lowest and highest that a sum can be, were it not to wrap.
    fn extremes(&mut self, form: &Linear) -> (i128, i128) {
        // A product is below 2^126, so two of them could overflow; saturating would lose the bound.
        const HUGE: i128 = 1 << 120;
        let mut low = i128::from(form.constant);
        let mut high = low;
        for &(atom, factor) in &form.terms {
            let range = self.range(atom);
            let [a, b] = [range.low, range.high].map(|end| i128::from(end) * i128::from(factor));
            if a.abs().max(b.abs()) > HUGE {
                return (-HUGE, HUGE);
            }
            low += a.min(b);
            high += a.max(b);
        }
        (low, high)
    }

    /// An upper bound on a sum that also uses "each index is below its extent".
    fn highest(&mut self, form: &Linear) -> i128 {
        let plain = self.extremes(form).1;
        if !form.is_below(SMALL) {
            return plain;
        }
        let mut raised = form.clone();
        for &(atom, factor) in form.terms.iter().filter(|&&(_, factor)| factor > 0) {
            if let Some(&(_, extent)) = self.limits.iter().find(|&&(var, _)| var == atom) {
                let slack = self
                    .exact(extent)
                    .plus(-1, &Linear::constant(1))
                    .plus(-1, &Linear::atom(atom));
                if slack.is_below(SMALL) {
                    raised = raised.plus(factor, &slack);
                }
            }
        }
        (plain.min(self.extremes(&raised).1)).min(self.highest_undivided(&raised))
    }

    /// An upper bound by `x - c < c * (x / c) <= x`, which shows that halves fit their whole.
    fn highest_undivided(&mut self, form: &Linear) -> i128 {
        let quotient = |&(atom, factor): &(Value, i64)| match self.expr(atom) {
            Expr::Binary(BinaryOp::Div, [x, c]) => Some(Quotient {
                atom,
                factor,
                dividend: x,
                divisor: self.as_int(c).filter(|&c| c > 1)?,
            }),
            _ => None,
        };
        let quotients: Vec<_> = form.terms.iter().filter_map(quotient).collect();
        // Scaling keeps the factors whole.
        let scale = quotients.iter().map(|quotient| quotient.divisor).max();
        let Some(scale) = scale.filter(|&scale| form.is_below(SMALL / scale as u64)) else {
            return i128::MAX;
        };
        let mut raised = form.times(scale);
        for Quotient {
            atom,
            factor,
            dividend,
            divisor,
        } in quotients
        {
            let factor = factor * scale;
            let x = self.exact(dividend);
            if factor % divisor == 0 && x.is_below(SMALL) {
                let lost = Linear::constant(if factor < 0 { divisor - 1 } else { 0 });
                raised = (raised.plus(-factor, &Linear::atom(atom)))
                    .plus(factor / divisor, &x.plus(-1, &lost));
            }
        }
        self.extremes(&raised).1.div_euclid(scale.into())
    }
}
