//! The range of keys that a mask leaves one row.

use std::collections::HashMap;

use attnc_ir::{Value, Var};

use super::isolate::{Claim, Shape, shape};
use crate::passes::algebra::Algebra;

/// A claim holds only for keys in `first..end`. Neither end is clamped to the sequence yet.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub first: Value,
    pub end: Value,
    /// Whether it also holds for all of them.
    pub exact: bool,
}

/// Finds the spans of an isolated mask's parts.
pub(super) struct Rows {
    pub everything: Span,
    found: HashMap<Claim, Span>,
}

impl Rows {
    pub fn new(a: &mut Algebra) -> Rows {
        let everything = Span {
            first: a.int(0),
            end: a.var(Var::KvLen),
            exact: true,
        };
        Rows {
            everything,
            found: HashMap::new(),
        }
    }

    pub fn span(&mut self, a: &mut Algebra, claim: Claim) -> Span {
        if let Some(&span) = self.found.get(&claim) {
            return span;
        }
        let all = self.everything;
        let span = match shape(a, claim) {
            Shape::Uniform(condition) => self.only_if(a, condition, all),
            Shape::From(first) => Span { first, ..all },
            Shape::Below(end) => Span { end, ..all },
            Shape::Both(claims) => match self.with_uniform(a, claims) {
                Ok((condition, span)) => self.only_if(a, condition, span),
                Err([x, y]) => self.intersect(a, x, y),
            },
            Shape::Either(claims) => match self.with_uniform(a, claims) {
                Ok((condition, span)) => choose(a, condition, all, span),
                Err([x, y]) => self.unite(a, x, y),
            },
            Shape::Choice(condition, claims) => {
                let [x, y] = claims.map(|claim| self.span(a, claim));
                choose(a, condition, x, y)
            }
            Shape::Opaque(_) => Span {
                exact: false,
                ..all
            },
        };
        self.found.insert(claim, span);
        span
    }

    pub fn intersect(&self, a: &mut Algebra, x: Span, y: Span) -> Span {
        let first = match (self.is_prefix(x), self.is_prefix(y)) {
            (true, _) => y.first,
            (_, true) => x.first,
            _ => a.max(x.first, y.first),
        };
        let end = match (self.is_suffix(x), self.is_suffix(y)) {
            (true, _) => y.end,
            (_, true) => x.end,
            _ => a.min(x.end, y.end),
        };
        Span {
            first,
            end,
            exact: x.exact && y.exact,
        }
    }

    /// The hull. Two prefixes, or two suffixes, leave no gap within it.
    fn unite(&self, a: &mut Algebra, x: Span, y: Span) -> Span {
        let [prefixes, suffixes] = [Self::is_prefix, Self::is_suffix]
            .map(|is| u8::from(is(self, x)) + u8::from(is(self, y)));
        Span {
            first: if prefixes > 0 {
                self.everything.first
            } else {
                a.min(x.first, y.first)
            },
            end: if suffixes > 0 {
                self.everything.end
            } else {
                a.max(x.end, y.end)
            },
            exact: x.exact && y.exact && (prefixes == 2 || suffixes == 2),
        }
    }

    /// Empties the span unless the condition holds, in such a way that it widens no hull.
    fn only_if(&self, a: &mut Algebra, condition: Value, span: Span) -> Span {
        let Span {
            first: start,
            end: stop,
            ..
        } = self.everything;
        let (first, end) = match (self.is_prefix(span), self.is_suffix(span)) {
            (true, _) => (start, start),
            (_, true) => (stop, stop),
            _ => (stop, start),
        };
        choose(
            a,
            condition,
            span,
            Span {
                first,
                end,
                exact: true,
            },
        )
    }

    /// The condition of a claim that is free of the key, and the other's span; else both spans.
    fn with_uniform(
        &mut self,
        a: &mut Algebra,
        [x, y]: [Claim; 2],
    ) -> Result<(Value, Span), [Span; 2]> {
        match (shape(a, x), shape(a, y)) {
            (Shape::Uniform(condition), _) => Ok((condition, self.span(a, y))),
            (_, Shape::Uniform(condition)) => Ok((condition, self.span(a, x))),
            _ => Err([self.span(a, x), self.span(a, y)]),
        }
    }

    fn is_prefix(&self, span: Span) -> bool {
        span.first == self.everything.first
    }

    fn is_suffix(&self, span: Span) -> bool {
        span.end == self.everything.end
    }
}

fn choose(a: &mut Algebra, condition: Value, x: Span, y: Span) -> Span {
    Span {
        first: a.select(condition, x.first, y.first),
        end: a.select(condition, x.end, y.end),
        exact: x.exact && y.exact,
    }
}
