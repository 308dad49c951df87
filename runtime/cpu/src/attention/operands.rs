//! An attention's tensors at the sizes of a run, and where their rows are.

use std::ops::{Deref, Range};

use attnc_ir::{
    Attention, Axes, Domain, Evaluator, SIZE_LIMIT, Side, Storage, Tensor, TensorKind, Var,
};

use super::computed::{MAX_SOURCES, OperandCode};
use super::spec::Spec;
use crate::code::Context;
use crate::error::Error;
use crate::simd::CACHE_LINE;
use crate::tensor::Strided;

/// What every task of one run of an attention reads.
pub(super) struct Operands<'a> {
    pub context: Context<'a>,
    pub q: Operand,
    pub k: KeyOperand,
    pub v: KeyOperand,
    pub out: Operand,
    pub lse: Option<Operand>,
    pub q_layout: Layout,
    pub kv_layout: Layout,
    pub batch: usize,
    /// The query heads that share a key head.
    pub group: usize,
    /// The most keys that a sequence can have.
    pub capacity: usize,
    pub scale: f32,
    domain: &'a Domain,
}

/// How the sequences of a batch share an operand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Layout {
    /// The outer axis is the sequence.
    Dense,
    /// There is no outer axis, and each sequence has a range of the rows.
    Packed,
    /// The outer axis is the page.
    Paged,
}

/// A tensor as rows, whatever the order of its axes. A computed one has only its extents.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub tensor: Strided,
    pub axes: Axes,
    /// Sequences or pages: 1 if it is packed.
    pub outers: usize,
    pub heads: usize,
    pub rows: usize,
    /// The length of a row; `lse` has none.
    pub depth: usize,
    pub outer_stride: usize,
    pub head_stride: usize,
    pub row_stride: usize,
    /// Which of a tile's lists of runs says where its rows are.
    pub runs: usize,
}

/// K or V, and the stored rows that it comes from. A stored one is its own source.
pub(super) struct KeyOperand {
    own: Operand,
    sources: [Operand; MAX_SOURCES],
    source_count: usize,
}

/// Names a row of an [`Operand`].
#[derive(Clone, Copy, Default)]
pub(super) struct RowIndex {
    pub outer: usize,
    pub head: usize,
    pub row: usize,
}

/// The rows that one sequence has. Paged keys count from 0.
pub(super) struct SequenceRows {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl<'a> Operands<'a> {
    pub fn new(
        context: Context<'a>,
        op: &'a Attention,
        spec: &Spec,
        evaluator: &mut Evaluator,
    ) -> Result<Self, Error> {
        let program = context.program;
        let memory = context.memory;
        let mut resolve = |tensor, axes| Operand::resolve(context, evaluator, tensor, axes);
        let q = resolve(op.operands.q, op.q_axes())?;
        let out = resolve(op.out, op.q_axes())?;
        let k = resolve(op.operands.k, op.kv_axes())?;
        let mut v = resolve(op.operands.v, op.kv_axes())?;
        if op.gives_scores() {
            v.depth = 0;
        }
        let lse = op
            .weighting
            .lse()
            .map(|lse| resolve(lse, op.q_axes()))
            .transpose()?;
        let gathers = &mut 0;
        let operands = Operands {
            context,
            q_layout: Layout::of(&op.domain.queries),
            kv_layout: Layout::of(&op.domain.keys),
            batch: evaluator.int(program, memory, op.domain.batch).max(0) as usize,
            group: q.heads.checked_div(k.heads).unwrap_or(0),
            capacity: evaluator
                .int(program, memory, op.domain.keys.capacity)
                .max(0) as usize,
            scale: evaluator.get(program, memory, op.scale).float(),
            domain: &op.domain,
            q,
            k: KeyOperand::new(context, k, &spec.keys, gathers),
            v: KeyOperand::new(context, v, &spec.values, gathers),
            out,
            lse,
        };
        if !operands.fit_each_other() {
            let name = &program.tensors[op.out].name;
            return Err(Error::Shapes(format!(
                "the operands of the attention that gives `{name}` do not fit each other"
            )));
        }
        Ok(operands)
    }

    /// Whether the result holds the scores, so that there are no values.
    pub fn gives_scores(&self) -> bool {
        self.v.depth == 0
    }

    /// Reads a sequence's lengths and offsets, and clamps them to the operands.
    pub fn sequence_rows(&self, evaluator: &mut Evaluator, sequence: usize) -> SequenceRows {
        evaluator.set_int(Var::Batch, sequence as i64);
        let mut clamped = |value, max: usize| {
            let unclamped = evaluator.int(self.context.program, self.context.memory, value);
            unclamped.clamp(0, max as i64) as usize
        };
        let mut range = |side: &Side, capacity| {
            let start = clamped(side.start, capacity);
            start..start + clamped(side.len, capacity - start)
        };
        SequenceRows {
            queries: range(&self.domain.queries, self.q.rows),
            keys: range(&self.domain.keys, self.capacity),
        }
    }

    /// The program's own checks ensure this, unless its module is damaged.
    fn fit_each_other(&self) -> bool {
        let Operands { q, k, v, out, .. } = self;
        let mut extents = (q.leading_shape().into_iter())
            .chain(k.leading_shape())
            .chain([self.batch, self.capacity]);
        let matches_q = |result: &Operand| result.leading_shape() == q.leading_shape();
        extents.all(|extent| extent < SIZE_LIMIT as usize)
            && self.group * k.heads == q.heads
            && k.leading_shape() == v.leading_shape()
            && (v.depth == out.depth || self.gives_scores())
            && matches_q(out)
            && self.lse.as_ref().is_none_or(matches_q)
            && (self.q_layout != Layout::Dense || q.outers == self.batch)
            && (self.kv_layout != Layout::Dense || k.outers == self.batch)
    }
}

impl Layout {
    fn of(side: &Side) -> Layout {
        match side.storage {
            Storage::Dense { .. } => Layout::Dense,
            Storage::Packed { .. } => Layout::Packed,
            Storage::Paged { .. } => Layout::Paged,
        }
    }

    /// A sequence's index along the outer axis. Its pages have their own.
    pub fn outer(self, sequence: usize) -> usize {
        match self {
            Layout::Dense => sequence,
            Layout::Packed | Layout::Paged => 0,
        }
    }
}

impl KeyOperand {
    fn new(context: Context, own: Operand, code: &OperandCode, gathers: &mut usize) -> KeyOperand {
        let mut sources = [own; MAX_SOURCES];
        for (resolved, source) in sources.iter_mut().zip(&code.sources) {
            *resolved = source.resolve(context, &own, gathers);
        }
        let is_stored = !code.is_staged() && code.sources.is_empty() && own.depth > 0;
        KeyOperand {
            own,
            sources,
            source_count: code.sources.len() + usize::from(is_stored),
        }
    }

    pub fn sources(&self) -> &[Operand] {
        &self.sources[..self.source_count]
    }

    /// Its sources, without those whose rows are so long that little of them is read, and those that
    /// share the first source's memory, as the steps of ggml's blocks do.
    pub fn worth_prefetching(&self) -> impl Iterator<Item = &Operand> {
        let first = self.sources[0].tensor.address(0);
        let is_worth = move |&(number, source): &(usize, &Operand)| {
            let is_shared = number > 0 && source.tensor.address(0).abs_diff(first) < CACHE_LINE;
            source.depth <= 4 * self.depth && !is_shared
        };
        let sources = self.sources().iter().enumerate().filter(is_worth);
        sources.map(|(_, source)| source)
    }
}

impl Deref for KeyOperand {
    type Target = Operand;

    fn deref(&self) -> &Operand {
        &self.own
    }
}

impl Operand {
    pub fn resolve(
        context: Context,
        evaluator: &mut Evaluator,
        id: Tensor,
        axes: Axes,
    ) -> Result<Operand, Error> {
        let tensor = context.memory.resolve(context.program, evaluator, id)?;
        let extent = |axis: usize| tensor.shape[axis] as usize;
        let stride = |axis: usize| tensor.strides[axis] as usize;
        let depth = extent(2 + usize::from(axes.batch.is_some()));
        let is_stored = context.program.tensors[id].kind != TensorKind::Computed;
        if is_stored && depth > 1 && !tensor.is_empty() && stride(tensor.rank - 1) != 1 {
            let name = &context.program.tensors[id].name;
            return Err(Error::Shapes(format!("the last axis of `{name}` has gaps")));
        }
        Ok(Operand {
            tensor,
            axes,
            outers: axes.batch.map_or(1, extent),
            heads: extent(axes.head),
            rows: extent(axes.row),
            depth,
            outer_stride: axes.batch.map_or(0, stride),
            head_stride: stride(axes.head),
            row_stride: stride(axes.row),
            runs: 0,
        })
    }

    /// The position of a row's first element.
    #[inline(always)]
    pub fn offset(&self, at: RowIndex) -> usize {
        at.outer * self.outer_stride + at.head * self.head_stride + at.row * self.row_stride
    }

    pub fn row_bytes(&self) -> usize {
        self.depth * self.tensor.dtype.bytes()
    }

    pub fn leading_shape(&self) -> [usize; 3] {
        [self.outers, self.heads, self.rows]
    }
}
