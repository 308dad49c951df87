//! Passes a gradient through `attention` or `scores`, one query at a time.

use attnc_ir::{Attention, Scalar, Tensor, Var, Weighting};

use super::{Gradient, Tape, softmax};
use crate::verdict::finest_step;

/// A larger logit is a finite mask, whose rows are held to the usual tolerance.
const LARGEST_BLURRED: f64 = 1e5;
/// The CPU drops a weight below 2^-100, and that weight would have multiplied a sum of products.
const DROPPED: f64 = 1.0 / (1u128 << 90) as f64;

/// One key that is present, in one key head.
struct Key {
    position: i64,
    /// Its indices in `k` and `v`, less the last.
    row: Vec<i64>,
    key: Vec<f64>,
    value: Vec<f64>,
    d_key: Vec<Gradient>,
    d_value: Vec<Gradient>,
}

/// A key that the query at hand sees.
struct Pair {
    /// Among the keys.
    key: usize,
    /// Without the scale.
    product: f64,
    logit: f64,
    weight: f64,
}

/// One attention's seeds, and what all of its rows share.
struct Pass<'a> {
    op: &'a Attention,
    d_out: Vec<Gradient>,
    d_lse: Option<Vec<Gradient>>,
    scale: f64,
    d_scale: Gradient,
    /// Stands for what is lost where a factor of a product is rounded near zero.
    underflow: Gradient,
}

impl Tape<'_> {
    pub(super) fn attention(&mut self, op: &Attention) {
        let [q, k, v] = op.operands.tensors();
        self.begin_attention([q, k], op.scale);
        let mut pass = Pass {
            op,
            d_out: self.take(op.out),
            d_lse: op.weighting.lse().map(|lse| self.take(lse)),
            scale: self.real(op.scale),
            d_scale: Gradient::default(),
            underflow: Gradient::doubt(
                finest_step(self.program.tensors[q].dtype).max(DROPPED) / self.share,
            ),
        };
        let geometry = op.geometry(self.program);
        let [batch, heads, kv_heads] =
            [op.domain.batch, geometry.heads, geometry.kv_heads].map(|n| self.get(n).int());
        for sequence in 0..batch {
            self.evaluator.set_int(Var::Batch, sequence);
            let queries = op.domain.queries;
            let [start, q_len, kv_len] =
                [queries.start, queries.len, op.domain.keys.len].map(|n| self.get(n).int());
            self.evaluator.set_int(Var::QLen, q_len);
            self.evaluator.set_int(Var::KvLen, kv_len);
            for kv_head in 0..kv_heads {
                let mut keys: Vec<Key> = (0..kv_len)
                    .filter_map(|j| self.key(op, sequence, kv_head, j))
                    .collect();
                let group = heads / kv_heads;
                for head in kv_head * group..(kv_head + 1) * group {
                    self.evaluator.set_int(Var::Head, head);
                    for query in 0..q_len {
                        self.evaluator.set_int(Var::Query, query);
                        let row = op.q_axes().arrange(sequence, head, start + query);
                        self.query(&mut pass, &row, kv_head, &mut keys);
                    }
                }
                for key in keys {
                    self.add_row(k, &key.row, &key.d_key);
                    self.add_row(v, &key.row, &key.d_value);
                }
            }
        }
        self.pass_through(op.scale, pass.d_scale);
    }

    /// `None` if its page is absent.
    fn key(&mut self, op: &Attention, sequence: i64, kv_head: i64, position: i64) -> Option<Key> {
        self.evaluator.set_int(Var::Key, position);
        let (outer, slot) = match op.domain.keys.page {
            None => (sequence, self.get(op.domain.keys.start).int() + position),
            Some(page) => {
                let pool = 0..self.get(page.pool).int();
                let number =
                    Some(self.get(page.number).int()).filter(|number| pool.contains(number))?;
                (number, position % i64::from(page.size))
            }
        };
        let geometry = op.geometry(self.program);
        let row = op.kv_axes().arrange(outer, kv_head, slot);
        Some(Key {
            position,
            key: self.row(op.operands.k, &row, geometry.dim),
            value: self.row(op.operands.v, &row, geometry.value_dim),
            d_key: vec![Gradient::default(); geometry.dim],
            d_value: vec![Gradient::default(); geometry.value_dim],
            row,
        })
    }

    fn query(&mut self, pass: &mut Pass, row: &[i64], kv_head: i64, keys: &mut [Key]) {
        let op = pass.op;
        let query = self.row(op.operands.q, row, op.geometry(self.program).dim);
        let pairs = self.pairs(pass, row, kv_head, &query, keys);
        let d_logits = self.d_logits(pass, row, &pairs, keys);
        let mut d_query = vec![Gradient::default(); query.len()];
        for (pair, d_logit) in pairs.iter().zip(d_logits) {
            let key = &mut keys[pair.key];
            self.enter_pair(key, pass.scale * pair.product);
            self.pass_through(op.score, d_logit);
            let mut d_score = std::mem::take(&mut self.d_score);
            if d_score.is_nothing() {
                continue;
            }
            d_score += pass.underflow;
            pass.d_scale += d_score * pair.product;
            add_multiple(&mut d_query, d_score * pass.scale, &key.key);
            add_multiple(&mut key.d_key, d_score * pass.scale, &query);
        }
        self.add_row(op.operands.q, row, &d_query);
    }

    fn pairs(
        &mut self,
        pass: &Pass,
        row: &[i64],
        kv_head: i64,
        query: &[f64],
        keys: &[Key],
    ) -> Vec<Pair> {
        let op = pass.op;
        let blocks = op.domain.selection.map(|selection| {
            let shape = self.memory.shapes[&selection.list].clone();
            let mut at = [row, &[0]].concat();
            at[op.q_axes().head] = kv_head.min(shape[op.q_axes().head] - 1);
            let entry = |n| {
                at[row.len()] = n;
                self.element(selection.list, &at).map_or(0, Scalar::int)
            };
            (
                Vec::from_iter((0..shape[row.len()]).map(entry)),
                i64::from(selection.size),
            )
        });
        let mut pairs = Vec::new();
        for (at, key) in keys.iter().enumerate() {
            self.evaluator.set_int(Var::Key, key.position);
            let mentions = blocks.as_ref().map_or(1, |(list, size)| {
                list.iter()
                    .filter(|&&block| block == key.position / size)
                    .count()
            });
            if mentions == 0 || !self.get(op.domain.mask).bool() {
                continue;
            }
            let product: f64 = query.iter().zip(&key.key).map(|(a, b)| a * b).sum();
            self.enter_pair(key, pass.scale * product);
            let logit = self.real(op.score);
            if logit == f64::NEG_INFINITY {
                continue;
            }
            for _ in 0..if op.gives_scores() { 1 } else { mentions } {
                pairs.push(Pair {
                    key: at,
                    product,
                    logit,
                    weight: op.weight.map_or(1.0, |weight| self.real(weight)),
                });
            }
        }
        pairs
    }

    /// The gradient of each pair's logit. The values, the weight and the sink get theirs on the way.
    fn d_logits(
        &mut self,
        pass: &Pass,
        row: &[i64],
        pairs: &[Pair],
        keys: &mut [Key],
    ) -> Vec<Gradient> {
        let op = pass.op;
        let columns = self.memory.shapes[&op.out][row.len()] as usize;
        let first = self.memory.flat(op.out, &[row, &[0]].concat());
        let mut logits: Vec<f64> = pairs.iter().map(|pair| pair.logit).collect();
        // The last bits of a large logit and of its `lse` show in every probability of the row.
        let top = logits
            .iter()
            .copied()
            .fold(f64::NEG_INFINITY, f64::max)
            .abs();
        let blur = if top < LARGEST_BLURRED {
            4.0 * f64::from(f32::EPSILON) * top
        } else {
            0.0
        };
        let blurred = |&seed: &Gradient| seed + seed.doubt_of(self.share) * blur;
        let d_out: &[Gradient] =
            &Vec::from_iter(pass.d_out[first..first + columns].iter().map(blurred));
        match op.weighting {
            Weighting::Scores => {
                let seed = |pair: &Pair| d_out.get(keys[pair.key].position as usize).copied();
                pairs
                    .iter()
                    .map(|pair| seed(pair).unwrap_or_default())
                    .collect()
            }
            Weighting::Plain => self.weigh(pass, d_out, pairs, &logits, keys),
            Weighting::Softmax { sink, lse } => {
                logits.extend(sink.map(|sink| self.real(sink)));
                let shares = softmax(&logits);
                let d_shares = self.weigh(pass, d_out, pairs, &shares, keys);
                let mut delta = Gradient::default();
                if let Some((lse, d_lse)) = lse.zip(pass.d_lse.as_ref()) {
                    delta = d_lse[self.memory.flat(lse, row)] * -1.0;
                }
                let mut result = vec![0.0; columns];
                for ((pair, &share), &d_share) in pairs.iter().zip(&shares).zip(&d_shares) {
                    delta += d_share * share;
                    for (sum, value) in result.iter_mut().zip(&keys[pair.key].value) {
                        *sum += share * pair.weight * value;
                    }
                }
                // A backend has `delta` from the rounded result.
                for (&seed, element) in d_out.iter().zip(result) {
                    delta.squares += (seed * element).squares;
                }
                if let Some(sink) = sink {
                    self.pass_through(sink, delta * -shares[pairs.len()]);
                }
                let d_logit = |(&d_share, &share): (&Gradient, &f64)| {
                    let mut d_logit = (d_share + delta * -1.0) * share;
                    // All pairs share the error of `delta`, so it does not average out.
                    d_logit.squares += delta.squares * share;
                    d_logit
                };
                d_shares.iter().zip(&shares).map(d_logit).collect()
            }
        }
    }

    /// The gradient of each pair's share: its probability, or with no softmax its logit.
    fn weigh(
        &mut self,
        pass: &Pass,
        d_out: &[Gradient],
        pairs: &[Pair],
        shares: &[f64],
        keys: &mut [Key],
    ) -> Vec<Gradient> {
        let rounded = |&seed: &Gradient| {
            if seed.is_nothing() {
                seed
            } else {
                seed + pass.underflow
            }
        };
        let d_out: Vec<_> = d_out.iter().map(rounded).collect();
        let d_share = |(pair, &share): (&Pair, &f64)| {
            let key = &mut keys[pair.key];
            let mut d_weighed = Gradient::default();
            for ((&seed, &value), d_value) in d_out.iter().zip(&key.value).zip(&mut key.d_value) {
                d_weighed += seed * value;
                *d_value += seed * (share * pair.weight) + pass.underflow * seed.value;
            }
            if let Some(weight) = pass.op.weight {
                self.evaluator.set_int(Var::Key, key.position);
                self.pass_through(weight, d_weighed * share);
            }
            d_weighed * pair.weight
        };
        pairs.iter().zip(shares).map(d_share).collect()
    }

    fn enter_pair(&mut self, key: &Key, score: f64) {
        self.evaluator.set_int(Var::Key, key.position);
        self.evaluator.set(Var::Score, Scalar::Float(score as f32));
    }

    fn row(&mut self, tensor: Tensor, row: &[i64], depth: usize) -> Vec<f64> {
        let element = |d| self.read(tensor, &[row, &[d]].concat());
        (0..depth as i64).map(element).collect()
    }

    fn add_row(&mut self, tensor: Tensor, row: &[i64], terms: &[Gradient]) {
        for (d, &term) in (0..).zip(terms) {
            self.add(tensor, &[row, &[d]].concat(), term);
        }
    }
}

fn add_multiple(sums: &mut [Gradient], factor: Gradient, row: &[f64]) {
    for (sum, &element) in sums.iter_mut().zip(row) {
        *sum += factor * element;
    }
}
