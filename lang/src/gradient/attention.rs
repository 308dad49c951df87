//! The transposes of `attention` and `scores`: one backward pass, and closures around it.

use attnc_ir::{Attention, Backward, Captures, DType, Expr, Linear, MAX_BACKWARD_DIM};
use attnc_ir::{PairGradient, PairSum, RawOp, Storage, Tensor, TensorInfo, TensorKind};
use attnc_ir::{UnaryOp, Value, Var, Weighting};

use super::loops::{Loop, sum_over};
use super::rules::{absorbing_product, add_all, multiply};
use super::{Deriver, Outcome, Refusal};

/// The most reads in a score and a weight that get a gradient. Each adds code for every pair.
pub(super) const MOST_SUMS: usize = 64;
/// The columns of the values that `scores` is given: the fewest that make a row of 16 bytes.
const UNIT_COLUMNS: i64 = 8;

/// Where the backward pass finds what an attention gave.
#[derive(Clone, Copy)]
pub(super) struct Results {
    pub out: Tensor,
    /// With a softmax.
    pub lse: Option<Tensor>,
}

/// What a softmax's gradient needs of each row. See [`Backward`].
#[derive(Clone, Copy)]
struct RowTerms {
    lse: Tensor,
    delta: Tensor,
}

impl Deriver<'_> {
    /// Runs an attention again, for those of its results that the caller does not pass back.
    pub(super) fn repeat_attention(&mut self, op: &Attention) -> Results {
        let mut again = op.clone();
        let mut results = Results {
            out: op.out,
            lse: op.weighting.lse(),
        };
        // Eight bits are too few for `delta`, from which a nearly equal product is subtracted.
        let is_coarse = self.dtype(op.out).float8().is_some();
        if is_coarse {
            results.out = self.temporary_like(op.out, "again", DType::F32);
            again.out = results.out;
        } else if self.is_saved(op.out) {
            again.out = self.temporary_like(op.out, "again", self.dtype(op.out));
        }
        if let Weighting::Softmax { lse, .. } = &mut again.weighting {
            let mut rows = self.shape(op.out);
            rows.pop();
            let name = self.name(op.out, "lse");
            let own = lse.unwrap_or_else(|| self.program.temporary(name, DType::F32, rows));
            results.lse = Some(own);
            *lse = Some(own).filter(|&own| !self.is_saved(own));
        }
        self.push(RawOp::Attention(Box::new(again)));
        if is_coarse && !self.is_saved(op.out) {
            let exact = self.program.load_in_place(results.out);
            self.assign(op.out, exact);
        }
        results
    }

    pub(super) fn transpose_attention(&mut self, op: &Attention, results: Results) -> Outcome<()> {
        let has_seed = self.terms.contains_key(&op.out);
        let d_lse = op.weighting.lse().and_then(|lse| self.seed(lse));
        if !has_seed && d_lse.is_none() {
            return Ok(());
        }
        let attention = match op.gives_scores() {
            true => self.scores_as_attention(op),
            false => self.with_seed(op),
        };
        let has_sink = op.weighting.sink().is_some();
        let rows = results
            .lse
            .map(|lse| self.row_terms(&attention, results.out, lse, d_lse, has_sink))
            .transpose()?;
        let weighs_values = has_seed && !op.gives_scores();
        let backward = self.backward(op, attention, rows, weighs_values)?;
        if !backward.targets().is_empty() {
            let geometry = backward.attention.geometry(&self.program);
            let dim = geometry.dim.max(geometry.value_dim);
            if dim > MAX_BACKWARD_DIM {
                return Err(Refusal::HeadDimension(dim));
            }
            self.push(RawOp::Backward(Box::new(backward.clone())));
            self.pass_to_operands(op, &backward)?;
        }
        match op.weighting.sink().zip(rows) {
            Some((sink, rows)) => self.transpose_sink(op, sink, rows),
            None => Ok(()),
        }
    }

    /// The attention as a backward pass holds it.
    fn with_seed(&mut self, op: &Attention) -> Attention {
        let weighting = match op.weighting {
            Weighting::Softmax { .. } => Weighting::Softmax {
                sink: None,
                lse: None,
            },
            other => other,
        };
        Attention {
            out: self.stored_gradient(op.out, self.dtype(op.operands.q)),
            weighting,
            ..op.clone()
        }
    }

    /// `scores` has the gradients of an attention with no softmax, whose weight is the seed and in
    /// which each `d_out . v` is 1.
    fn scores_as_attention(&mut self, op: &Attention) -> Attention {
        let dtype = self.dtype(op.operands.q);
        let seed = self.seed(op.out).expect("the scores have a gradient");
        let columns = *self.shape(op.out).last().expect("scores have columns");
        let mut attention = op.clone();
        let exprs = &mut self.program.exprs;
        let [sequence, head, query, key] =
            [Var::Batch, Var::Head, Var::Query, Var::Key].map(|var| exprs.var(var));
        if columns != op.domain.keys.capacity {
            let has_column = exprs.lt(key, columns);
            attention.domain.mask = exprs.and(op.domain.mask, has_column);
        }
        let row = exprs.add(op.domain.queries.start, query);
        let mut at = op.q_axes().arrange(sequence, head, row);
        at.push(key);
        attention.weight = Some(exprs.instantiate(seed, &at));
        attention.weighting = Weighting::Plain;
        if let Some(selection) = &mut attention.domain.selection {
            selection.counts_repeats = false;
        }

        let [one, share] = [1.0, 1.0 / UNIT_COLUMNS as f32].map(|x| self.program.exprs.float(x));
        let [value_shape, seed_shape] = [op.operands.k, op.operands.q].map(|operand| {
            let mut shape = self.shape(operand);
            shape.pop();
            shape.push(self.program.exprs.int(UNIT_COLUMNS));
            shape
        });
        // A view, since the keys may be a whole pool of pages.
        attention.operands.v = self.program.tensors.push(TensorInfo {
            name: self.name(op.out, "ones"),
            dtype,
            shape: value_shape,
            kind: TensorKind::Computed,
        });
        self.program.bodies.insert(attention.operands.v, one);
        attention.out = self.store(self.name(op.out, "shares"), dtype, seed_shape, share);
        attention
    }

    fn row_terms(
        &mut self,
        op: &Attention,
        out: Tensor,
        lse: Tensor,
        d_lse: Option<Value>,
        has_sink: bool,
    ) -> Outcome<RowTerms> {
        let own = Backward::row_axes_of(op);
        let axes = op.q_axes();
        let q = self.shape(op.operands.q);
        let shape = own.arrange(q[0], q[axes.head], q[axes.row]);
        let at = self.program.indices(shape.len());
        let row = axes.arrange(at[0], at[own.head], at[own.row]);
        let columns = self.shape(op.out)[row.len()];
        let depth = Loop::new(&mut self.program.exprs, 0, columns);
        let element = [&row[..], &[depth.variable]].concat();
        let [seed, result] = [op.out, out].map(|tensor| self.program.load(tensor, element.clone()));
        let log = self.program.load(lse, row.clone());

        let exprs = &mut self.program.exprs;
        let [zero, nothing, infinity] =
            [0.0, f32::NEG_INFINITY, f32::INFINITY].map(|x| exprs.float(x));
        let product = match has_sink {
            // `lse` then does not show that a row sees no key, and so that its seed may be NaN.
            true => absorbing_product(exprs, seed, result),
            false => exprs.mul(seed, result),
        };
        let mut delta = depth.sum(exprs, product)?;
        if let Some(d_lse) = d_lse {
            let d_lse = exprs.instantiate(d_lse, &row);
            delta = exprs.sub(delta, d_lse);
        }
        let is_empty = exprs.equal(log, nothing);
        let delta = exprs.select(is_empty, zero, delta);
        let log = exprs.select(is_empty, infinity, log);
        Ok(RowTerms {
            lse: self.store(self.name(out, "rows"), DType::F32, shape.clone(), log),
            delta: self.store(self.name(out, "delta"), DType::F32, shape, delta),
        })
    }

    /// With its targets declared and zeroed. `op` is the statement that `attention` stands for.
    fn backward(
        &mut self,
        op: &Attention,
        attention: Attention,
        rows: Option<RowTerms>,
        weighs_values: bool,
    ) -> Outcome<Backward> {
        let [q, k, v] = op.operands.tensors();
        let mut slopes = Vec::new();
        let mut sums = Vec::new();
        let weight = op.weight.filter(|_| weighs_values);
        for (closure, of) in [
            (Some(op.score), PairGradient::Logit),
            (weight, PairGradient::Weight),
        ] {
            let Some(closure) = closure else { continue };
            let closure = self.program.inline_views(closure);
            for leaf in self.leaves(closure, &[], true)? {
                if self.program.exprs[leaf.source] == Expr::Var(Var::Score) {
                    slopes.push(sum_over(&mut self.program.exprs, &leaf.nest, leaf.slope)?);
                    continue;
                }
                let room = MOST_SUMS - sums.len();
                let reads = leaf.unrolled(&mut self.program.exprs, room);
                for read in reads
                    .filter(|reads| reads.len() <= room)
                    .ok_or(Refusal::ManyReads)?
                {
                    let sum = self.pair_sum(op, read.source, read.slope, of, &sums)?;
                    sums.push(sum);
                }
            }
        }
        let has_slope = !slopes.is_empty();
        let needs_d_q = has_slope && (self.tensor_depends(q) || self.depends(op.scale));
        let needs_d_k = has_slope && self.tensor_depends(k);
        let needs_d_v = weighs_values && self.tensor_depends(v);
        let mut backward = Backward {
            attention,
            lse: rows.map(|rows| rows.lse),
            delta: None,
            slope: add_all(&mut self.program.exprs, slopes),
            d_q: needs_d_q.then(|| self.zeros(q, "sum")),
            d_k: needs_d_k.then(|| self.key_gradient(op, k)).transpose()?,
            d_v: needs_d_v.then(|| self.key_gradient(op, v)).transpose()?,
            sums,
            deterministic: self.deterministic,
        };
        backward.delta = rows
            .map(|rows| rows.delta)
            .filter(|_| backward.needs_d_logit());
        Ok(backward)
    }

    fn pair_sum(
        &mut self,
        op: &Attention,
        read: Value,
        factor: Value,
        of: PairGradient,
        others: &[PairSum],
    ) -> Outcome<PairSum> {
        let Expr::Load(tensor, _, position) = self.program.exprs[read].clone() else {
            unreachable!("a source is the score or a read");
        };
        let target = self.accumulator(tensor);
        let is_shared = others.iter().any(|other| other.target == target);
        if self.deterministic && (is_shared || !self.tells_pairs_apart(op, &position)) {
            return Err(Refusal::NeedsAtomics(tensor));
        }
        Ok(PairSum {
            target,
            position,
            factor,
            of,
        })
    }

    /// Whether no two pairs have the same position.
    fn tells_pairs_apart(&self, op: &Attention, position: &[Value]) -> bool {
        let exprs = &self.program.exprs;
        let geometry = op.geometry(&self.program);
        // Each is found from one index, once those before it are known.
        let axes = [
            (Var::Batch, op.domain.batch, &[Var::QLen, Var::KvLen][..]),
            (Var::Head, geometry.heads, &[]),
            (Var::Query, op.domain.queries.capacity, &[]),
            (Var::Key, op.domain.keys.capacity, &[]),
        ];
        let mut known = Captures::LAUNCH | Captures::MEMORY;
        axes.into_iter().all(|(var, extent, implied)| {
            let gives_it = |&index: &Value| {
                let sum = Linear::atom(index).expand(exprs);
                let (open, _) = sum.split(|atom, _| !exprs.captures(atom).within(known));
                matches!(open.terms[..], [(atom, 1 | -1)] if exprs[atom] == Expr::Var(var))
            };
            let is_found = exprs.as_int(extent) == Some(1) || position.iter().any(gives_it);
            known = known | Captures::var(var) | Captures::vars(implied.iter().copied());
            is_found
        })
    }

    /// A target for the gradient of `k` or `v`, with zeros in the rows that no sequence has.
    fn key_gradient(&mut self, op: &Attention, operand: Tensor) -> Outcome<Tensor> {
        let target = match op.domain.keys.storage {
            Storage::Paged { .. } => return Err(Refusal::Pool(operand)),
            _ if op.domain.selection.is_some() => return Err(Refusal::Selected(operand)),
            Storage::Dense { len: None } => self.temporary_like(operand, "sum", DType::F32),
            Storage::Dense { .. } | Storage::Packed { .. } => self.zeros(operand, "sum"),
        };
        self.key_gradients.insert(operand, target);
        Ok(target)
    }

    fn pass_to_operands(&mut self, op: &Attention, backward: &Backward) -> Outcome<()> {
        let [q, k, v] = op.operands.tensors();
        for (operand, gradient) in [(k, backward.d_k), (v, backward.d_v)] {
            if let Some(gradient) = gradient {
                let seed = self.program.load_in_place(gradient);
                self.pass_to(operand, seed)?;
            }
        }
        let Some(d_q) = backward.d_q else {
            return Ok(());
        };
        let unscaled = self.program.load_in_place(d_q);
        let query = self.program.load_in_place(q);
        let query = self.program.inline_views(query);
        let scaled = multiply(&mut self.program.exprs, unscaled, op.scale);
        self.pass_to(q, scaled)?;
        let by_scale = absorbing_product(&mut self.program.exprs, unscaled, query);
        self.transpose_closure(op.out, &self.shape(q), op.scale, by_scale)
    }

    /// The operand may be a view.
    fn pass_to(&mut self, operand: Tensor, seed: Value) -> Outcome<()> {
        let element = self.program.load_in_place(operand);
        self.transpose_closure(operand, &self.shape(operand), element, seed)
    }

    /// A sink is a logit with no value, so each row gives it `-p * delta`.
    fn transpose_sink(&mut self, op: &Attention, sink: Value, rows: RowTerms) -> Outcome<()> {
        if !self.depends(sink) {
            return Ok(());
        }
        let sink = self.program.inline_views(sink);
        let domain = &op.domain;
        let shape = vec![domain.batch, op.geometry(&self.program).heads];
        let exprs = &mut self.program.exprs;
        let [sequence, head] = [0, 1].map(|axis| exprs.var(Var::Index(axis)));
        let lengths = [
            (Var::QLen, domain.queries.len),
            (Var::KvLen, domain.keys.len),
        ];
        let sink = exprs.substitute(sink, &lengths);
        let [sink, start, q_len] = [sink, domain.queries.start, domain.queries.len]
            .map(|value| exprs.substitute(value, &[(Var::Batch, sequence), (Var::Head, head)]));
        let query = Loop::new(exprs, 0, q_len);
        let row = exprs.add(start, query.variable);
        let at = Backward::row_axes_of(op).arrange(sequence, head, row);
        let [lse, delta] =
            [rows.lse, rows.delta].map(|tensor| self.program.load(tensor, at.clone()));

        let exprs = &mut self.program.exprs;
        let exponent = exprs.sub(sink, lse);
        let weight = exprs.unary(UnaryOp::Exp, exponent);
        let term = exprs.mul(weight, delta);
        let sum = query.sum(exprs, term)?;
        let gradient = exprs.unary(UnaryOp::Neg, sum);
        let gradient = self.store(
            self.name(op.out, "sink"),
            DType::F32,
            shape.clone(),
            gradient,
        );
        let seed = self.program.load_in_place(gradient);
        self.transpose_closure(op.out, &shape, sink, seed)
    }
}
