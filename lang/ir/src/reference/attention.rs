//! Attention as the language defines it, one row at a time.

use std::ops::Range;

use super::{Machine, Writes, softmax_terms};
use crate::{Attention, Axes, Expr, Keys, Queries, Scalar, Tensor, Var};

/// One key head of one sequence.
struct KeysAndValues {
    dim: usize,
    value_dim: usize,
    /// The `j` of each key that is present.
    positions: Vec<i64>,
    keys: Vec<f64>,
    values: Vec<f64>,
}

impl Machine<'_> {
    pub(super) fn attention(&mut self, op: &Attention, writes: &mut Writes) {
        let geometry = op.geometry(self.program);
        let [batch, heads, kv_heads, q_rows, kv_rows] = [
            op.batch,
            geometry.heads,
            geometry.kv_heads,
            geometry.q_rows,
            geometry.kv_rows,
        ]
        .map(|value| self.get(value).int().max(0));

        // First every row, as if it belonged to no sequence.
        let mut rows = self.memory.shape(op.out).to_vec();
        rows.pop();
        let zeros = vec![0.0; geometry.value_dim];
        self.for_each_index(&rows, |this, row| {
            this.store_row(op, writes, row, &zeros, f64::NEG_INFINITY);
        });

        let group = heads.checked_div(kv_heads).unwrap_or(0);
        for b in 0..batch {
            let queries = match op.queries {
                Queries::Dense { len } => 0..self.length(len, b, q_rows),
                Queries::Packed { offsets } => self.span(offsets, b, q_rows),
            };
            let places = self.key_places(op, b, kv_rows);
            self.evaluator.set_int(Var::Batch, b);
            self.evaluator
                .set_int(Var::QLen, queries.end - queries.start);
            self.evaluator.set_int(Var::KvLen, places.len() as i64);
            for kv_head in (0..kv_heads).filter(|_| !queries.is_empty()) {
                let mut kv = KeysAndValues {
                    dim: geometry.dim,
                    value_dim: geometry.value_dim,
                    positions: Vec::new(),
                    keys: Vec::new(),
                    values: Vec::new(),
                };
                for (j, place) in (0..).zip(&places) {
                    let Some((outer, row)) = *place else { continue };
                    let at = row_index(op.kv_axes(), outer, kv_head, row);
                    kv.positions.push(j);
                    self.append_row(op.k, &at, kv.dim, &mut kv.keys);
                    self.append_row(op.v, &at, kv.value_dim, &mut kv.values);
                }
                for head in kv_head * group..(kv_head + 1) * group {
                    self.evaluator.set_int(Var::Head, head);
                    for row in queries.clone() {
                        self.evaluator.set_int(Var::Query, row - queries.start);
                        let at = row_index(op.q_axes(), b, head, row);
                        let (result, lse) = self.attend(op, &at, &kv);
                        self.store_row(op, writes, &at, &result, lse);
                    }
                }
            }
        }
    }

    /// The result and `lse` of the query at `at`.
    fn attend(&mut self, op: &Attention, at: &[i64], kv: &KeysAndValues) -> (Vec<f64>, f64) {
        let mut query = Vec::new();
        self.append_row(op.q, at, kv.dim, &mut query);
        let scale = f64::from(self.get(op.scale).float());
        let unscored = self.program.exprs[op.score] == Expr::Var(Var::Score);
        let mut logits = Vec::new();
        for (index, (&j, key)) in kv.positions.iter().zip(kv.keys.chunks(kv.dim)).enumerate() {
            self.evaluator.set_int(Var::Key, j);
            if !self.get(op.mask).bool() {
                continue;
            }
            let mut logit = scale * dot(&query, key);
            if !unscored {
                self.evaluator.set(Var::Score, Scalar::Float(logit as f32));
                logit = self.get(op.score).float().into();
            }
            if logit != f64::NEG_INFINITY {
                logits.push((index, logit));
            }
        }
        let sink = op.sink.map(|sink| f64::from(self.get(sink).float()));
        let (top, total) = softmax_terms(logits.iter().map(|&(_, logit)| logit).chain(sink));
        let mut result = vec![0.0; kv.value_dim];
        for (index, logit) in logits {
            let weight = (logit - top).exp() / total;
            for (sum, value) in result.iter_mut().zip(&kv.values[index * kv.value_dim..]) {
                *sum += weight * value;
            }
        }
        (result, top + total.ln())
    }

    /// For each `j`, the key's index along the batch and row axes, unless its page is absent.
    fn key_places(&mut self, op: &Attention, b: i64, rows: i64) -> Vec<Option<(i64, i64)>> {
        let in_sequence = |rows: Range<i64>| rows.map(|row| Some((b, row))).collect();
        match op.keys {
            Keys::Dense { len } => in_sequence(0..self.length(len, b, rows)),
            Keys::Packed { offsets } => in_sequence(self.span(offsets, b, rows)),
            Keys::Paged { table, len } => {
                let pool = 0..self.memory.shape(op.k)[0];
                let capacity = self.memory.shape(table)[1].saturating_mul(rows).max(0);
                let keys = 0..self.length(len, b, capacity);
                keys.map(|j| {
                    let page = self.integer(table, &[b, j / rows]);
                    pool.contains(&page).then_some((page, j % rows))
                })
                .collect()
            }
        }
    }

    fn length(&mut self, lengths: Option<Tensor>, b: i64, most: i64) -> i64 {
        lengths.map_or(most, |lengths| self.integer(lengths, &[b]).clamp(0, most))
    }

    fn span(&mut self, offsets: Tensor, b: i64, rows: i64) -> Range<i64> {
        let start = self.integer(offsets, &[b]).clamp(0, rows);
        start..self.integer(offsets, &[b + 1]).clamp(start, rows)
    }

    fn integer(&mut self, tensor: Tensor, at: &[i64]) -> i64 {
        self.read(tensor, at).map_or(0, Scalar::int)
    }

    fn append_row(&mut self, tensor: Tensor, row: &[i64], depth: usize, to: &mut Vec<f64>) {
        let mut at = [row, &[0]].concat();
        for d in 0..depth {
            at[row.len()] = d as i64;
            to.push(self.real(tensor, &at));
        }
    }

    fn store_row(&mut self, op: &Attention, writes: &mut Writes, row: &[i64], x: &[f64], lse: f64) {
        let mut at = [row, &[0]].concat();
        for (d, &element) in (0..).zip(x) {
            at[row.len()] = d;
            let stored = op.epilogue.map_or(element, |epilogue| {
                for (axis, &index) in (0..).zip(&at) {
                    self.evaluator.set_int(Var::Index(axis), index);
                }
                self.evaluator
                    .set(Var::Result, Scalar::Float(element as f32));
                self.get(epilogue).float().into()
            });
            self.store_real(writes, op.out, &at, stored);
        }
        if let Some(target) = op.lse {
            self.store_real(writes, target, row, lse);
        }
    }
}

/// The indices of a row of an operand, less the depth.
fn row_index(axes: Axes, outer: i64, head: i64, row: i64) -> Vec<i64> {
    let mut at = vec![outer; 2 + usize::from(axes.batch.is_some())];
    (at[axes.head], at[axes.row]) = (head, row);
    at
}

/// Four running sums, so that the additions overlap.
fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a4, a_rest), (b4, b_rest)) = (a.as_chunks::<4>(), b.as_chunks::<4>());
    let sums = a4.iter().zip(b4).fold([0.0; 4], |sums, (a, b)| {
        std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane])
    });
    let rest = a_rest.iter().zip(b_rest).map(|(a, b)| a * b);
    sums.into_iter().chain(rest).sum()
}
