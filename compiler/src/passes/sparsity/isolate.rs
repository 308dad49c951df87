//! Solves a mask's comparisons for the key, so that they read `bound <= j` or `j < bound`.

use attnc_ir::{BinaryOp, Captures, DType, Expr, Range, Type, UnaryOp, Value, Var};

use crate::passes::algebra::Algebra;

/// Values within this can be added and subtracted without wrapping.
const SAFE: Range = Range::new(-1 << 60, 1 << 60);
/// What a 64-bit tensor is expected to hold when it takes part in a key's arithmetic.
const ORDINARY: Range = Range::new(-1 << 40, 1 << 40);
/// The most steps for one comparison: each `abs`, `min` and `max` doubles them.
const FUEL: u32 = 64;

/// A condition, and whether it is to hold or to fail.
pub(super) type Claim = (Value, bool);

/// How a claim about an isolated mask depends on the key.
pub(super) enum Shape {
    /// It is this condition, which is free of the key.
    Uniform(Value),
    /// The key is at least this.
    From(Value),
    /// The key is below this.
    Below(Value),
    Both([Claim; 2]),
    Either([Claim; 2]),
    /// A condition that is free of the key chooses between two claims.
    Choice(Value, [Claim; 2]),
    Opaque(Claim),
}

/// A mask that equals `mask`, with every comparison that is monotone in the key solved for it.
pub(super) fn isolate(a: &mut Algebra, mask: Value) -> Value {
    a.rewrite(mask, |a, expr| {
        let value = a.fold(expr);
        if !a.uses(value, Var::Key)
            || a.program
                .exprs
                .captures(value)
                .intersects(Captures::COUNTERS)
        {
            return value;
        }
        match a.expr(value) {
            Expr::Binary(_, [x, _]) if a.ty(value) == Type::Bool && a.ty(x) == Type::Int => {
                solve(a, value)
                    .or_else(|| solve_for_ordinary_reads(a, value))
                    .unwrap_or(value)
            }
            Expr::Select([condition, x, y]) if a.ty(value) == Type::Bool => {
                choose(a, condition, x, y)
            }
            _ => value,
        }
    })
}

pub(super) fn shape(a: &mut Algebra, (mut value, mut holds): Claim) -> Shape {
    while let Expr::Unary(UnaryOp::Not, inner) = a.expr(value) {
        (value, holds) = (inner, !holds);
    }
    if !a.uses(value, Var::Key) {
        return Shape::Uniform(if holds { value } else { a.not(value) });
    }
    let key = a.var(Var::Key);
    match a.expr(value) {
        Expr::Binary(op @ (BinaryOp::And | BinaryOp::Or), pair) => {
            let claims = pair.map(|operand| (operand, holds));
            if (op == BinaryOp::And) == holds {
                Shape::Both(claims)
            } else {
                Shape::Either(claims)
            }
        }
        Expr::Binary(op @ BinaryOp::Le, [bound, j])
        | Expr::Binary(op @ BinaryOp::Lt, [j, bound])
            if j == key && !a.uses(bound, Var::Key) =>
        {
            if (op == BinaryOp::Le) == holds {
                Shape::From(bound)
            } else {
                Shape::Below(bound)
            }
        }
        Expr::Select([condition, x, y]) if !a.uses(condition, Var::Key) => {
            Shape::Choice(condition, [(x, holds), (y, holds)])
        }
        _ => Shape::Opaque((value, holds)),
    }
}

/// A selection between conditions, in a form that [`shape`] sees through.
fn choose(a: &mut Algebra, condition: Value, x: Value, y: Value) -> Value {
    if !a.uses(condition, Var::Key) {
        return a.select(condition, x, y);
    }
    let opposite = a.not(condition);
    let (x, y) = (a.and(condition, x), a.and(opposite, y));
    a.or(x, y)
}

fn solve(a: &mut Algebra, comparison: Value) -> Option<Value> {
    let Expr::Binary(op, [mut left, mut right]) = a.expr(comparison) else {
        return Some(comparison);
    };
    if a.uses(left, Var::Key) && a.uses(right, Var::Key) {
        if !a.range(left).within(SAFE) || !a.range(right).within(SAFE) {
            return None;
        }
        (left, right) = (a.sub(left, right), a.int(0));
    }
    let on_the_left = a.uses(left, Var::Key);
    let (varying, bound) = if on_the_left {
        (left, right)
    } else {
        (right, left)
    };
    let bound = narrow(a, varying, bound, Range::I32)?;
    let mut solver = Solver { a, fuel: FUEL };
    let reaches = solver.at_least(varying, bound)?;
    let beyond = solver.a.with_int(BinaryOp::Add, bound, 1);
    let exceeds = solver.at_least(varying, beyond)?;
    Some(match (op, on_the_left) {
        (BinaryOp::Le, false) => reaches,
        (BinaryOp::Lt, false) => exceeds,
        (BinaryOp::Le, true) => a.not(exceeds),
        (BinaryOp::Lt, true) => a.not(reaches),
        _ => {
            let stops = a.not(exceeds);
            let equal = a.and(reaches, stops);
            if op == BinaryOp::Eq {
                equal
            } else {
                a.not(equal)
            }
        }
    })
}

/// Arithmetic on a 64-bit read may wrap, but real positions never do. So the comparison is split
/// into the case that its reads are ordinary, which can be analysed, and the case that they are not.
fn solve_for_ordinary_reads(a: &mut Algebra, comparison: Value) -> Option<Value> {
    let may_wrap = |a: &mut Algebra, &side: &Value| {
        a.range(side) == Range::ALL && !matches!(a.expr(side), Expr::Load(..))
    };
    if !a
        .expr(comparison)
        .operands()
        .iter()
        .any(|side| may_wrap(a, side))
    {
        return None;
    }
    let mut ordinary = a.bool(true);
    let narrowed = a.rewrite(comparison, |a, expr| {
        let wide = matches!(expr, Expr::Load(_, DType::I64, _));
        let value = a.fold(expr);
        if !wide
            || a.program
                .exprs
                .captures(value)
                .intersects(Captures::COUNTERS)
        {
            return value;
        }
        let (low, high) = (a.int(ORDINARY.low), a.int(ORDINARY.high));
        let (above, below) = (a.le(low, value), a.le(value, high));
        let within = a.and(above, below);
        ordinary = a.and(ordinary, within);
        a.clamp(value, ORDINARY)
    });
    let solved = solve(a, narrowed).unwrap_or(narrowed);
    Some(choose(a, ordinary, solved, comparison))
}

/// `bound`, clamped to just beyond what `varying` can be, unless it lies within `enough` anyway.
fn narrow(a: &mut Algebra, varying: Value, bound: Value, enough: Range) -> Option<Value> {
    let range = a.range(varying);
    if !range.within(SAFE) {
        return None;
    }
    let reach = Range::new(range.low - 1, range.high + 1);
    Some(if a.range(bound).within(enough) {
        bound
    } else {
        a.clamp(bound, reach)
    })
}

struct Solver<'a, 'p> {
    a: &'a mut Algebra<'p>,
    fuel: u32,
}

impl Solver<'_, '_> {
    /// `value >= bound`, solved for the key. The bound is free of the key.
    fn at_least(&mut self, value: Value, bound: Value) -> Option<Value> {
        self.fuel = self.fuel.checked_sub(1)?;
        let a = &mut *self.a;
        if !a.uses(value, Var::Key) || a.expr(value) == Expr::Var(Var::Key) {
            return Some(a.le(bound, value));
        }
        let bound = narrow(a, value, bound, SAFE)?;
        match a.expr(value) {
            Expr::Binary(BinaryOp::Div, [dividend, divisor]) => {
                let divisor = a
                    .as_int(divisor)
                    .filter(|divisor| (1..1 << 40).contains(divisor))?;
                if !a.range(dividend).within(SAFE) {
                    return None;
                }
                let bound = narrow(
                    a,
                    value,
                    bound,
                    Range::new(SAFE.low / divisor, SAFE.high / divisor),
                )?;
                let scaled = a.with_int(BinaryOp::Mul, bound, divisor);
                self.at_least(dividend, scaled)
            }
            Expr::Unary(UnaryOp::Abs, x) => {
                let one = a.int(1);
                let mirrored = a.sub(one, bound);
                let (right, inside) = (self.at_least(x, bound)?, self.at_least(x, mirrored)?);
                let left = self.a.not(inside);
                Some(self.a.or(right, left))
            }
            Expr::Binary(op @ (BinaryOp::Min | BinaryOp::Max), [x, y]) => {
                let (x, y) = (self.at_least(x, bound)?, self.at_least(y, bound)?);
                Some(if op == BinaryOp::Min {
                    self.a.and(x, y)
                } else {
                    self.a.or(x, y)
                })
            }
            Expr::Select([condition, x, y]) => {
                let (x, y) = (self.at_least(x, bound)?, self.at_least(y, bound)?);
                Some(choose(self.a, condition, x, y))
            }
            _ => self.sum_at_least(value, bound),
        }
    }

    /// The case of `factor * inner + rest`.
    fn sum_at_least(&mut self, value: Value, bound: Value) -> Option<Value> {
        let a = &mut *self.a;
        let (varying, rest) = a.exact(value).split(|atom, _| a.uses(atom, Var::Key));
        let [(inner, factor)] = varying.terms[..] else {
            return None;
        };
        let offset = a.build(&rest);
        if inner == value
            || factor.abs() >= 1 << 60
            || !a.fits(&rest)
            || !a.range(offset).within(SAFE)
        {
            return None;
        }
        let needed = a.sub(bound, offset);
        if factor > 0 {
            let padded = a.with_int(BinaryOp::Add, needed, factor - 1);
            let least = a.with_int(BinaryOp::Div, padded, factor);
            return self.at_least(inner, least);
        }
        let allowed = a.neg(needed);
        let most = a.with_int(BinaryOp::Div, allowed, -factor);
        let beyond = a.with_int(BinaryOp::Add, most, 1);
        let exceeds = self.at_least(inner, beyond)?;
        Some(self.a.not(exceeds))
    }
}
