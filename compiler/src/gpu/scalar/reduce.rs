//! The expressions that loop: reductions and searches.

use attnc_ir::{Range, ReduceOp, SIZE_LIMIT, Tensor, Value, Var};

use super::{Env, Held, Scalars};
use crate::gpu::ptx::{Flow, Val, WARP};

impl Scalars<'_> {
    pub(super) fn reduce(
        &self,
        value: Value,
        op: ReduceOp,
        n: u8,
        [count, term]: [Value; 2],
        env: &Env,
    ) -> Held {
        let (k, counter) = (self.k, Var::Counter(n));
        let count = self.clamped(count, 0, SIZE_LIMIT as i32, env);
        let mut inner = Env {
            whole_warp: false,
            ..env.clone()
        };
        inner.vars.retain(|&(var, _)| var != counter);
        self.hoist(
            term,
            &Env {
                whole_warp: env.whole_warp,
                ..inner.clone()
            },
        );

        // A minimum or a maximum that fits 32 bits is never empty, so any bound will do to start.
        let range = self.range(value);
        let total = match (op, op.identity(self.exprs.ty(value)).into()) {
            (_, Held::Float(identity)) => Held::Float(k.variable(identity)),
            (_, identity) if !range.hull(self.range(term)).within(Range::I32) => {
                Held::Wide(k.variable(identity.wide(k)))
            }
            (ReduceOp::Sum, _) => Held::Narrow(k.variable(0)),
            (ReduceOp::Min, _) => Held::Narrow(k.variable(i32::MAX)),
            (ReduceOp::Max, _) => Held::Narrow(k.variable(i32::MIN)),
        };
        let width = if matches!(total, Held::Narrow(_)) {
            Range::I32
        } else {
            Range::ALL
        };
        let join = |a, b| self.binary(op.operator(), [a, b], [width; 3]);
        let (start, step) = if env.whole_warp {
            (k.lane(), WARP)
        } else {
            (0.into(), 1)
        };
        k.for_range(
            "reduce",
            Flow::Divergent,
            [start, count, step.into()],
            |index| match (
                total,
                join(total, self.get(term, &inner.with(counter, index))),
            ) {
                (Held::Float(total), joined) => k.set(total, joined.float()),
                (Held::Narrow(total), joined) => k.set(total, joined.narrow(k)),
                (total, joined) => k.set(total.wide(k), joined.wide(k)),
            },
        );
        (0..step.ilog2()).fold(total, |total, round| {
            let exchange = |word| k.exchange(word, 1 << round);
            let other = match total {
                Held::Float(x) => Held::Float(exchange(x.as_bits()).as_float()),
                Held::Narrow(x) => Held::Narrow(exchange(x)),
                _ => Held::Wide(k.join(k.split(total.wide(k)).map(exchange))),
            };
            join(total, other)
        })
    }

    pub(super) fn search(
        &self,
        table: Tensor,
        [low, high, key]: [Value; 3],
        env: &Env,
    ) -> Val<i32> {
        let k = self.k;
        let length = self.range(self.host.program.tensors[table].shape[0]).high as i32;
        let [low, high] = [low, high].map(|end| k.variable(self.clamped(end, 0, length, env)));
        let (key, base) = (self.get(key, env), self.host.base(k, table));
        k.branch("", Flow::Divergent, k.lt(low, high), || {
            k.repeat("", Flow::Divergent, || {
                let middle = k.shr(k.add(low, high), 1);
                let entry =
                    k.load_global(k.mad_wide(middle, 4, base).into(), 4, true.into(), true)[0];
                let exceeds = match key {
                    Held::Narrow(key) => k.gt(entry, key),
                    _ => k.gt(k.widen(entry), key.wide(k)),
                };
                k.set_if(exceeds, high, middle);
                k.set_if(exceeds.negated(), low, k.add(middle, 1));
                k.lt(low, high)
            });
        });
        low
    }

    fn clamped(&self, value: Value, low: i32, high: i32, env: &Env) -> Val<i32> {
        let k = self.k;
        match self.get(value, env) {
            Held::Narrow(x) if x.constant().is_some_and(|x| (low..=high).contains(&x)) => x,
            Held::Narrow(x) => k.min(k.max(x, low), high),
            x => k.narrow(k.min(k.max(x.wide(k), i64::from(low)), i64::from(high))),
        }
    }
}
