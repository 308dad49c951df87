//! Integers as sums, for comparing dimensions and reading a view's indices.

use std::collections::BTreeMap;

use attnc_ir::{BinaryOp, Expr, UnaryOp, Value};

use super::Lowerer;

/// `constant + sum(factor * term)`. No factor is 0.
#[derive(Debug, Default)]
pub(super) struct Linear {
    pub constant: i64,
    pub terms: Vec<(Value, i64)>,
}

impl Linear {
    pub fn coefficients(&self) -> impl Iterator<Item = i64> {
        let factors = self.terms.iter().map(|term| term.1);
        factors.chain([self.constant])
    }
}

impl Lowerer<'_> {
    pub(super) fn linear(&self, value: Value) -> Linear {
        self.weighted_sum([(value, 1)])
    }

    /// `a - b`, if that is the same for all sizes.
    pub(super) fn constant_difference(&self, a: Value, b: Value) -> Option<i64> {
        let difference = self.weighted_sum([(a, 1), (b, -1)]);
        difference.terms.is_empty().then_some(difference.constant)
    }

    /// Users come after their operands, so taking the last value first visits each only once.
    fn weighted_sum<const N: usize>(&self, roots: [(Value, i64); N]) -> Linear {
        let (mut sum, mut pending) = (Linear::default(), BTreeMap::new());
        let add = |pending: &mut BTreeMap<Value, i64>, value, factor: i64| {
            let total = pending.entry(value).or_default();
            *total = total.wrapping_add(factor);
        };
        for (value, factor) in roots {
            add(&mut pending, value, factor);
        }
        while let Some((value, factor)) = pending.pop_last() {
            let mut scale = |operand, by: i64| add(&mut pending, operand, factor.wrapping_mul(by));
            match self.unit.program.exprs[value] {
                _ if factor == 0 => {}
                Expr::Const(x) => {
                    sum.constant = sum.constant.wrapping_add(factor.wrapping_mul(x.int()));
                }
                Expr::Unary(UnaryOp::Neg, x) => scale(x, -1),
                Expr::Binary(op @ (BinaryOp::Add | BinaryOp::Sub), [a, b]) => {
                    scale(a, 1);
                    scale(b, if op == BinaryOp::Add { 1 } else { -1 });
                }
                Expr::Binary(op, [a, b]) => match (op, self.as_int(a), self.as_int(b)) {
                    (BinaryOp::Mul, Some(by), _) => scale(b, by),
                    (BinaryOp::Mul, _, Some(by)) => scale(a, by),
                    (BinaryOp::Shl, _, Some(bits @ 0..64)) => scale(a, 1 << bits),
                    _ => sum.terms.push((value, factor)),
                },
                _ => sum.terms.push((value, factor)),
            }
        }
        sum
    }
}
