//! Interval arithmetic over a symbolic tile: bounds on a value, as expressions of the corners.

use std::collections::{HashMap, HashSet};

use attnc_ir::{BinaryOp, Captures, Expr, Range, Type, UnaryOp, Value, Var};

use super::isolate::{Claim, Shape, isolate, shape};
use super::patterns::PatternTables;
use crate::passes::algebra::Algebra;

/// The side of a tile, for estimating what a test costs. Any other size is as correct.
pub(super) const NOMINAL_TILE: u64 = 128;

/// Bounds over a tile; for a condition, "must be true" and "may be true". At run time they lie
/// within the value's static range, so arithmetic on them wraps only where the value's might.
#[derive(Clone, Copy)]
pub(super) struct Interval {
    pub low: Value,
    pub high: Value,
}

/// Analyses the parts of one isolated mask.
pub(super) struct Tiles<'a, 'p> {
    pub a: &'a mut Algebra<'p>,
    pub patterns: &'a mut PatternTables,
    /// The least and greatest of each run of a tensor along an axis.
    pub summaries: HashMap<(attnc_ir::Tensor, usize), [attnc_ir::Tensor; 2]>,
    /// For what varies over a tile: its bounds, and about how many integers they span.
    found: HashMap<Value, (Interval, u64)>,
    /// What is often the same all over a tile, though its bounds are wide when it is not.
    stepwise: HashSet<Value>,
    leaps: HashMap<Claim, Value>,
}

impl<'a, 'p> Tiles<'a, 'p> {
    pub fn new(a: &'a mut Algebra<'p>, patterns: &'a mut PatternTables, mask: Value) -> Self {
        let mut tiles = Tiles {
            a,
            patterns,
            summaries: HashMap::new(),
            found: HashMap::new(),
            stepwise: HashSet::new(),
            leaps: HashMap::new(),
        };
        tiles.analyse(mask);
        tiles
    }

    pub fn bounds(&self, value: Value) -> Interval {
        self.found.get(&value).map_or(
            Interval {
                low: value,
                high: value,
            },
            |found| found.0,
        )
    }

    pub fn spread(&self, value: Value) -> u64 {
        self.found.get(&value).map_or(1, |found| found.1)
    }

    pub fn varies(&self, value: Value) -> bool {
        let within_tile = Captures::vars([Var::Head, Var::Query, Var::Key]);
        self.a.program.exprs.captures(value).intersects(within_tile)
    }

    /// A key, from the tile's first on, before which the mask is false.
    pub fn next_key(&mut self, mask: Value) -> Value {
        let (leap, kv_len) = (self.leap((mask, true)), self.a.var(Var::KvLen));
        let here = self.a.var(Var::FirstKey);
        let ahead = self.a.max(leap, here);
        self.a.min(ahead, kv_len)
    }

    /// As [`Tiles::next_key`], but not clamped.
    fn leap(&mut self, claim: Claim) -> Value {
        if let Some(&key) = self.leaps.get(&claim) {
            return key;
        }
        let (here, never) = (self.a.var(Var::FirstKey), self.a.var(Var::KvLen));
        let key = match shape(self.a, claim) {
            Shape::From(bound) => self.bounds(bound).low,
            Shape::Below(bound) => {
                let possible = self.a.lt(here, self.bounds(bound).high);
                self.a.select(possible, here, never)
            }
            Shape::Uniform(condition) => {
                self.analyse(condition);
                self.a.select(self.bounds(condition).high, here, never)
            }
            Shape::Both(claims) => {
                let [x, y] = claims.map(|claim| self.leap(claim));
                self.a.max(x, y)
            }
            Shape::Either(claims) => {
                let [x, y] = claims.map(|claim| self.leap(claim));
                self.a.min(x, y)
            }
            Shape::Choice(condition, claims) => {
                let [x, y] = claims.map(|claim| self.leap(claim));
                self.chosen(condition, x, y, BinaryOp::Min)
            }
            Shape::Opaque(claim) => self.implied_by_pattern(claim).map_or(here, |implied| {
                let implied = isolate(self.a, implied);
                self.analyse(implied);
                self.leap((implied, true))
            }),
        };
        self.leaps.insert(claim, key);
        key
    }

    fn analyse(&mut self, root: Value) {
        for value in self.a.program.exprs.reachable([root]) {
            if !self.varies(value)
                || self.a.ty(value) == Type::Float
                || self.found.contains_key(&value)
            {
                continue;
            }
            let counted = self
                .a
                .program
                .exprs
                .captures(value)
                .intersects(Captures::COUNTERS);
            let known = if counted {
                None
            } else {
                self.interval(value)
                    .or_else(|| self.if_operands_are_fixed(value))
            };
            let found = (
                known.unwrap_or_else(|| self.anything(value)),
                self.estimate_spread(value),
            );
            self.found.insert(value, found);
        }
    }

    fn interval(&mut self, value: Value) -> Option<Interval> {
        let may_wrap = self.a.range(value) == Range::ALL;
        let [low, high] = match self.a.expr(value) {
            Expr::Var(Var::Head) => [Var::FirstHead, Var::LastHead].map(|var| self.a.var(var)),
            Expr::Var(Var::Query) => [Var::FirstQuery, Var::LastQuery].map(|var| self.a.var(var)),
            Expr::Var(Var::Key) => [Var::FirstKey, Var::LastKey].map(|var| self.a.var(var)),
            Expr::Unary(op, x) => {
                let (Interval { low, high }, a) = (self.bounds(x), &mut *self.a);
                match op {
                    UnaryOp::Not => [a.not(high), a.not(low)],
                    UnaryOp::Neg if !may_wrap => [a.neg(high), a.neg(low)],
                    UnaryOp::Abs if !may_wrap => {
                        let (below, above) = (a.neg(high), a.neg(low));
                        let nearest = a.max(low, below);
                        [a.with_int(BinaryOp::Max, nearest, 0), a.max(high, above)]
                    }
                    _ => return None,
                }
            }
            Expr::Binary(op, [x, y]) if self.a.ty(x) != Type::Float => {
                self.binary(value, op, x, y)?
            }
            Expr::Select([condition, x, y]) => {
                let (x, y) = (self.bounds(x), self.bounds(y));
                let logical = self.a.ty(value) == Type::Bool;
                let [meet, join] = if logical {
                    [BinaryOp::And, BinaryOp::Or]
                } else {
                    [BinaryOp::Min, BinaryOp::Max]
                };
                [
                    self.chosen(condition, x.low, y.low, meet),
                    self.chosen(condition, x.high, y.high, join),
                ]
            }
            Expr::Load(tensor, _, indices) => return self.read(tensor, &indices),
            Expr::Entry(pattern, at) => return self.entry(pattern, at),
            Expr::Const(_)
            | Expr::Var(_)
            | Expr::Binary(..)
            | Expr::Reduce(..)
            | Expr::Search(..) => return None,
        };
        Some(Interval { low, high })
    }

    fn binary(
        &mut self,
        value: Value,
        op: BinaryOp,
        left: Value,
        right: Value,
    ) -> Option<[Value; 2]> {
        use BinaryOp::*;
        let (x, y, fixed) = (self.bounds(left), self.bounds(right), !self.varies(right));
        let anything = self.anything(value);
        let a = &mut *self.a;
        let (may_wrap, logical) = (a.range(value) == Range::ALL, a.ty(left) == Type::Bool);
        let positive = fixed && a.range(right).low >= 0;
        let low_bits = a
            .as_int(right)
            .and_then(|mask| mask.checked_add(1))
            .filter(|&n| n > 0 && n & (n - 1) == 0);
        let mut apply = |x, y| a.fold(Expr::Binary(op, [x, y]));
        Some(match op {
            And | Or if logical => [apply(x.low, y.low), apply(x.high, y.high)],
            _ if logical => return None,
            Min | Max => [apply(x.low, y.low), apply(x.high, y.high)],
            Add if !may_wrap => [apply(x.low, y.low), apply(x.high, y.high)],
            Sub if !may_wrap => [apply(x.low, y.high), apply(x.high, y.low)],
            Lt | Le => [apply(x.high, y.low), apply(x.low, y.high)],
            Div | Shr if positive => [apply(x.low, right), apply(x.high, right)],
            Mul if positive && !may_wrap => [apply(x.low, right), apply(x.high, right)],
            Mul | Div if !may_wrap && (op == Mul || fixed) => {
                let corners = [
                    apply(x.low, y.low),
                    apply(x.low, y.high),
                    apply(x.high, y.low),
                    apply(x.high, y.high),
                ];
                [Min, Max].map(|join| {
                    corners[1..].iter().fold(corners[0], |all, &one| {
                        a.fold(Expr::Binary(join, [all, one]))
                    })
                })
            }
            Eq | Ne => {
                let [must, may] = [
                    [(x.high, y.low), (y.high, x.low)],
                    [(x.low, y.high), (y.low, x.high)],
                ]
                .map(|pairs| {
                    let [first, second] = pairs.map(|(lesser, greater)| a.le(lesser, greater));
                    a.and(first, second)
                });
                if op == Eq {
                    [must, may]
                } else {
                    [a.not(may), a.not(must)]
                }
            }
            Rem | And if fixed => {
                let divisor = if op == Rem { right } else { a.int(low_bits?) };
                let [first, last] = [x.low, x.high].map(|end| a.div(end, divisor));
                let one_period = a.equal(first, last);
                [(x.low, anything.low), (x.high, anything.high)].map(|(end, otherwise)| {
                    let rest = a.rem(end, divisor);
                    a.select(one_period, rest, otherwise)
                })
            }
            _ => return None,
        })
    }

    /// `x` or `y` where the tile agrees on the condition, and `join` of both where it may not.
    fn chosen(&mut self, condition: Value, x: Value, y: Value, join: BinaryOp) -> Value {
        let Interval {
            low: must,
            high: may,
        } = self.bounds(condition);
        let either = self.a.fold(Expr::Binary(join, [x, y]));
        let otherwise = if must == may {
            y
        } else {
            self.a.select(may, either, y)
        };
        self.a.select(must, x, otherwise)
    }

    /// Any operator is exact on a tile over which its operands do not change.
    fn if_operands_are_fixed(&mut self, value: Value) -> Option<Interval> {
        let mut expr = self.a.expr(value);
        if matches!(expr, Expr::Reduce(..)) {
            return None;
        }
        let mut fixed = self.a.bool(true);
        for operand in expr.operands_mut().iter_mut() {
            if !self.varies(*operand) {
                continue;
            }
            let slow = self.spread(*operand) < NOMINAL_TILE || self.stepwise.contains(operand);
            if self.a.ty(*operand) == Type::Float || !slow {
                return None;
            }
            let Interval { low, high } = self.bounds(*operand);
            let single = self.a.equal(low, high);
            (fixed, *operand) = (self.a.and(fixed, single), low);
        }
        self.stepwise.insert(value);
        let (exact, anything) = (self.a.fold(expr), self.anything(value));
        Some(Interval {
            low: self.a.select(fixed, exact, anything.low),
            high: self.a.select(fixed, exact, anything.high),
        })
    }

    fn anything(&mut self, value: Value) -> Interval {
        let (range, logical) = (self.a.range(value), self.a.ty(value) == Type::Bool);
        let [low, high] = [range.low, range.high].map(|end| {
            if logical {
                self.a.bool(end != 0)
            } else {
                self.a.int(end)
            }
        });
        Interval { low, high }
    }

    fn estimate_spread(&mut self, value: Value) -> u64 {
        let range = self.a.range(value);
        let whole = range.high.abs_diff(range.low).saturating_add(1);
        let estimate = match self.a.expr(value) {
            _ if range == Range::ALL => whole,
            Expr::Var(Var::Head) => 1,
            Expr::Var(_) => NOMINAL_TILE,
            Expr::Unary(UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Not, x) => self.spread(x),
            Expr::Binary(op, [x, y]) => match (op, self.a.as_int(y)) {
                (BinaryOp::Add | BinaryOp::Sub, _) => {
                    self.spread(x).saturating_add(self.spread(y) - 1)
                }
                (BinaryOp::Min | BinaryOp::Max, _) => self.spread(x).max(self.spread(y)),
                (BinaryOp::Mul, Some(factor)) => {
                    self.spread(x).saturating_mul(factor.unsigned_abs().max(1))
                }
                (BinaryOp::Div, Some(divisor @ 1..)) => self.spread(x).div_ceil(divisor as u64),
                _ => whole,
            },
            _ => whole,
        };
        estimate.min(whole)
    }
}
