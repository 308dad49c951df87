//! Verifying `attention`.

use super::{Scope, Verdict, Verifier, ensure};
use crate::Var::{self, Batch, Head, Key, KvLen, QLen, Query, Score};
use crate::{Attention, DType, Folded, Keys, MAX_HEAD_DIM, Queries, SIZE_LIMIT};
use crate::{Tensor, TensorInfo, TensorKind, Type};

const ROW: [Var; 5] = [Batch, Head, Query, QLen, KvLen];
const ELEMENT: [Var; 6] = [Batch, Head, Query, QLen, KvLen, Key];

impl Verifier<'_> {
    pub(super) fn attention(&mut self, op: &Attention) -> Verdict {
        let rank = self.operands(op)?;
        self.metadata(op)?;
        self.value("its batch", op.batch, Type::Int, Scope::Sizes)?;
        self.value("its scale", op.scale, Type::Float, Scope::of(&[]))?;
        let scored = Scope::of(&[&ELEMENT[..], &[Score]].concat());
        self.value("its score", op.score, Type::Float, scored)?;
        self.value("its mask", op.mask, Type::Bool, Scope::of(&ELEMENT))?;
        if let Some(sink) = op.sink {
            self.value(
                "its sink",
                sink,
                Type::Float,
                Scope::of(&[Head, QLen, KvLen]),
            )?;
        }
        if let Some(epilogue) = op.epilogue {
            let scope = Scope::indices(rank, Some(Var::Result));
            self.value("its epilogue", epilogue, Type::Float, scope)?;
        }
        ensure!(op.folded.is_some() || !self.optimised, "it is not folded");
        op.folded.as_ref().map_or(Ok(()), |f| self.folded(op, f))
    }

    /// Gives the rank of the result.
    fn operands(&mut self, op: &Attention) -> Verdict<usize> {
        let [q_rank, kv_rank] =
            [op.q_axes(), op.kv_axes()].map(|axes| 3 + usize::from(axes.batch.is_some()));
        let is_float = |dtype: DType| dtype.ty() == Type::Float;
        let q = self.operand(op.q, q_rank, |t| is_float(t) && t != DType::F8E4M3)?;
        let k = self.operand(op.k, kv_rank, |dtype| {
            dtype == q.dtype || (dtype == DType::F8E4M3 && q.dtype != DType::F32)
        })?;
        let v = self.operand(op.v, kv_rank, |dtype| dtype == k.dtype)?;
        let out = self.operand(op.out, q_rank, is_float)?;
        if let Some(lse) = op.lse {
            self.operand(lse, q_rank - 1, |dtype| dtype == DType::F32)?;
        }
        let depth = |info: &TensorInfo| {
            let depth = info
                .shape
                .last()
                .and_then(|&n| self.program.exprs.as_int(n));
            (depth.filter(|depth| (1..=MAX_HEAD_DIM as i64).contains(depth)))
                .ok_or_else(|| format!("`{}` has no valid head dimension", info.name))
        };
        let agree = depth(q)? == depth(k)? && depth(v)? == depth(out).unwrap_or(depth(v)?);
        ensure!(agree, "its head dimensions disagree");
        if self.optimised {
            for tensor in [op.q, op.k, op.v, op.out] {
                self.strided(tensor)?;
            }
        }
        self.reads.extend([op.q, op.k, op.v].map(|t| (t, false)));
        Ok(q_rank)
    }

    /// A view that attention reads or writes must come down to an offset and strides.
    fn strided(&self, tensor: Tensor) -> Verdict {
        let TensorInfo { name, kind, .. } = self.info(tensor)?;
        let TensorKind::View(view) = kind else {
            return Ok(());
        };
        let direct = self.program.storage(tensor) == view.base;
        ensure!(direct, "`{name}` is a view of a view");
        let mut factors = view.indices.iter().flat_map(|index| &index.factors);
        ensure!(factors.all(|&f| f >= 0), "`{name}` runs backwards");
        Ok(())
    }

    fn metadata(&mut self, op: &Attention) -> Verdict {
        let queries = match op.queries {
            Queries::Dense { len } => len,
            Queries::Packed { offsets } => Some(offsets),
        };
        let (keys, table) = match op.keys {
            Keys::Dense { len } => (len, None),
            Keys::Packed { offsets } => (Some(offsets), None),
            Keys::Paged { table, len } => (len, Some(table)),
        };
        for (tensor, rank) in [(queries, 1), (keys, 1), (table, 2)] {
            let Some(tensor) = tensor else { continue };
            self.operand(tensor, rank, |dtype| dtype.ty() == Type::Int)?;
            self.reads.push((tensor, false));
        }
        if table.is_some() {
            let slots = self.program.exprs.as_int(op.geometry(self.program).kv_rows);
            let valid = slots.is_some_and(|slots| (1..SIZE_LIMIT).contains(&slots));
            ensure!(valid, "its page size is not a positive constant");
        }
        Ok(())
    }

    fn folded(&mut self, op: &Attention, folded: &Folded) -> Verdict {
        use Var::{FirstHead, FirstKey, FirstQuery, LastHead, LastKey, LastQuery};
        for value in [folded.q_start, folded.q_len, folded.kv_start, folded.kv_len] {
            self.value("a start or a length", value, Type::Int, Scope::of(&[Batch]))?;
        }
        let paged = matches!(op.keys, Keys::Paged { .. });
        ensure!(
            folded.page.is_some() == paged,
            "its keys and its page disagree"
        );
        if let Some(page) = folded.page {
            self.value("its page", page, Type::Int, Scope::of(&[Batch, Key]))?;
        }
        for value in [folded.first, folded.end] {
            self.value("its key range", value, Type::Int, Scope::of(&ROW))?;
        }
        let Some(tests) = folded.residual else {
            return Ok(());
        };
        let open = [
            Batch, QLen, KvLen, FirstHead, LastHead, FirstQuery, LastQuery, FirstKey,
        ];
        let tile = Scope::of(&[&open[..], &[LastKey]].concat());
        self.value(
            "its residual",
            tests.element,
            Type::Bool,
            Scope::of(&ELEMENT),
        )?;
        self.value("a tile test", tests.may, Type::Bool, tile)?;
        self.value("a tile test", tests.must, Type::Bool, tile)?;
        self.value("its next key", tests.next, Type::Int, Scope::of(&open))
    }
}
