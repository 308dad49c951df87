//! Integer sums in a normal form. Wrapping integers are a ring, so regrouping one is always exact.

use attnc_ir::{BinaryOp, Captures, Exprs, MAX_RANK, UnaryOp, Value, Var};

/// `constant + sum(factor * atom)`. Atoms are distinct and sorted, and no factor is 0.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Linear {
    pub constant: i64,
    pub terms: Vec<(Value, i64)>,
}

/// A value, and whether it is to be subtracted.
type Signed = (Value, bool);

impl Linear {
    pub fn constant(constant: i64) -> Linear {
        Linear {
            constant,
            terms: Vec::new(),
        }
    }

    pub fn atom(atom: Value) -> Linear {
        Linear {
            constant: 0,
            terms: vec![(atom, 1)],
        }
    }

    /// `self + factor * other`.
    pub fn plus(mut self, factor: i64, other: &Linear) -> Linear {
        self.constant = self
            .constant
            .wrapping_add(other.constant.wrapping_mul(factor));
        for &(atom, own) in &other.terms {
            let added = own.wrapping_mul(factor);
            match self.terms.binary_search_by_key(&atom, |term| term.0) {
                Ok(at) => self.terms[at].1 = self.terms[at].1.wrapping_add(added),
                Err(at) => self.terms.insert(at, (atom, added)),
            }
        }
        self.terms.retain(|term| term.1 != 0);
        self
    }

    pub fn times(&self, factor: i64) -> Linear {
        Linear::default().plus(factor, self)
    }

    /// The terms that `chosen` picks, and the rest with the constant.
    pub fn split(&self, mut chosen: impl FnMut(Value, i64) -> bool) -> (Linear, Linear) {
        let (terms, rest) = self
            .terms
            .iter()
            .partition(|&&(atom, factor)| chosen(atom, factor));
        (
            Linear { constant: 0, terms },
            Linear {
                constant: self.constant,
                terms: rest,
            },
        )
    }

    /// Whether the constant and every factor are smaller in magnitude than `limit`.
    pub fn is_below(&self, limit: u64) -> bool {
        let factors = self.terms.iter().map(|term| term.1);
        factors
            .chain([self.constant])
            .all(|x| x.unsigned_abs() < limit)
    }

    /// The sum as an expression. Terms that vary together are added first, and the slowest group
    /// comes first, so that a backend can hoist each group and each partial sum.
    pub fn build(&self, exprs: &mut Exprs) -> Value {
        let mut terms: Vec<_> = (self.terms.iter())
            .map(|&(atom, factor)| (pace(exprs.captures(atom)), factor < 0, atom, factor))
            .collect();
        terms.sort();
        let mut constant = (self.constant != 0).then(|| magnitude(exprs, self.constant));
        let mut total = None;
        for group in terms.chunk_by(|a, b| a.0 == b.0) {
            let mut sum = None;
            for &(_, _, atom, factor) in group {
                let (size, negative) = magnitude(exprs, factor);
                let term = (exprs.mul(atom, size), negative);
                sum = join(exprs, sum, Some(term));
            }
            sum = join(exprs, sum, constant.take());
            total = join(exprs, total, sum);
        }
        match total {
            None => exprs.int(self.constant),
            Some((value, false)) => value,
            Some((value, true)) => exprs.unary(UnaryOp::Neg, value),
        }
    }
}

fn magnitude(exprs: &mut Exprs, x: i64) -> Signed {
    (exprs.int(x.wrapping_abs()), x < 0)
}

fn join(exprs: &mut Exprs, a: Option<Signed>, b: Option<Signed>) -> Option<Signed> {
    Some(match (a, b) {
        (Some((a, true)), Some((b, false))) => (exprs.sub(b, a), false),
        (Some((a, false)), Some((b, true))) => (exprs.sub(a, b), false),
        (Some((a, negative)), Some((b, _))) => (exprs.binary(BinaryOp::Add, a, b), negative),
        _ => return a.or(b),
    })
}

/// Orders values by how often they change within a kernel.
fn pace(captures: Captures) -> usize {
    let has = |vars: &[Var]| captures.intersects(Captures::vars(vars.iter().copied()));
    let head = has(&[Var::Head, Var::FirstHead, Var::LastHead]);
    let query = has(&[Var::Query, Var::FirstQuery, Var::LastQuery]);
    let key = has(&[Var::Key, Var::FirstKey, Var::LastKey]);
    let axis = (0..MAX_RANK).rfind(|&axis| has(&[Var::Index(axis as u8)]));
    match axis {
        _ if captures.intersects(Captures::COUNTERS) || has(&[Var::Score, Var::Result]) => {
            6 + MAX_RANK
        }
        Some(axis) => 6 + axis,
        None if key && query => 5,
        None if key => 4,
        None if query => 3,
        None if head => 2,
        None => usize::from(!captures.within(Captures::LAUNCH)),
    }
}
