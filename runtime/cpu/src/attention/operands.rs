//! An attention's tensors at the sizes of a run, and where their rows are.

use attnc_ir::{Attention, Axes, Evaluator, Folded, Keys, Queries, SIZE_LIMIT, Tensor};

use crate::Error;
use crate::code::Context;
use crate::tensor::Strided;

/// What every task of one run of an attention reads.
pub(super) struct Operands<'a> {
    pub context: Context<'a>,
    pub op: &'a Attention,
    pub folded: &'a Folded,
    pub q: Operand,
    pub k: Operand,
    pub v: Operand,
    pub out: Operand,
    pub lse: Option<Operand>,
    pub batch: usize,
    /// The query heads that share a key head.
    pub group: usize,
    /// The most keys that a sequence can have.
    pub capacity: usize,
    pub scale: f32,
}

/// A tensor as rows, whatever the order of its axes.
pub(super) struct Operand {
    pub tensor: Strided,
    pub axes: Axes,
    /// Sequences or pages: 1 if it is packed.
    pub outers: usize,
    pub heads: usize,
    pub rows: usize,
    /// The length of a row; `lse` has none.
    pub depth: usize,
    steps: [usize; 3],
}

/// A row of an [`Operand`].
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub outer: usize,
    pub head: usize,
    pub row: usize,
}

impl Operand {
    fn new(tensor: Strided, axes: Axes) -> Operand {
        let [outer, head, row] = [axes.batch, Some(axes.head), Some(axes.row)].map(|axis| {
            axis.map_or((1, 0), |n| {
                (tensor.shape[n] as usize, tensor.strides[n] as usize)
            })
        });
        Operand {
            tensor,
            axes,
            outers: outer.0,
            heads: head.0,
            rows: row.0,
            depth: tensor.shape[2 + usize::from(axes.batch.is_some())] as usize,
            steps: [outer.1, head.1, row.1],
        }
    }

    #[inline(always)]
    pub fn offset(&self, place: Place) -> usize {
        place.outer * self.steps[0] + place.head * self.steps[1] + place.row * self.steps[2]
    }

    pub fn row_bytes(&self) -> usize {
        self.depth * self.tensor.dtype.bytes()
    }

    /// The elements from one row to the next.
    pub fn row_step(&self) -> usize {
        self.steps[2]
    }

    /// The elements from the start of a row to the end of the last of `heads` heads.
    pub fn span(&self, heads: usize) -> usize {
        (heads - 1) * self.steps[1] + self.depth
    }

    fn frame(&self) -> [usize; 3] {
        [self.outers, self.heads, self.rows]
    }
}

impl<'a> Operands<'a> {
    pub fn new(
        context: Context<'a>,
        op: &'a Attention,
        evaluator: &mut Evaluator,
    ) -> Result<Self, Error> {
        let Context {
            program, memory, ..
        } = context;
        let mut operand = |tensor: Tensor, axes| {
            let strided = memory.resolve(program, evaluator, tensor)?;
            let operand = Operand::new(strided, axes);
            if operand.depth > 1 && !strided.is_empty() && strided.strides[strided.rank - 1] != 1 {
                let name = &program.tensors[tensor].name;
                return Err(Error::Shapes(format!("the last axis of `{name}` has gaps")));
            }
            Ok(operand)
        };
        let (q, out) = (operand(op.q, op.q_axes())?, operand(op.out, op.q_axes())?);
        let (k, v) = (operand(op.k, op.kv_axes())?, operand(op.v, op.kv_axes())?);
        let lse = op.lse.map(|lse| operand(lse, op.q_axes())).transpose()?;
        let capacity = match op.keys {
            Keys::Paged { table, .. } => k.rows.saturating_mul(memory.stored(table).shape[1] as _),
            Keys::Dense { .. } | Keys::Packed { .. } => k.rows,
        };
        let operands = Operands {
            context,
            op,
            folded: op.folded.as_ref().expect("the program is optimised"),
            batch: evaluator.int(program, memory, op.batch).max(0) as usize,
            group: q.heads.checked_div(k.heads).unwrap_or(0),
            capacity,
            scale: evaluator.get(program, memory, op.scale).float(),
            q,
            k,
            v,
            out,
            lse,
        };
        if !operands.agree() {
            let name = &program.tensors[op.out].name;
            return Err(Error::Shapes(format!(
                "the operands of the attention that gives `{name}` do not fit each other"
            )));
        }
        Ok(operands)
    }

    /// What the checks of an undamaged program have seen to.
    fn agree(&self) -> bool {
        let Operands { q, k, v, out, .. } = self;
        let extents = [q.frame(), k.frame(), [self.batch, self.capacity, 0]];
        extents
            .as_flattened()
            .iter()
            .all(|&n| n < SIZE_LIMIT as usize)
            && self.group * k.heads == q.heads
            && (k.frame(), v.depth) == (v.frame(), out.depth)
            && [out]
                .into_iter()
                .chain(&self.lse)
                .all(|o| o.frame() == q.frame())
            && (self.packs_queries() || q.outers == self.batch)
            && (!matches!(self.op.keys, Keys::Dense { .. }) || k.outers == self.batch)
    }

    pub fn packs_queries(&self) -> bool {
        matches!(self.op.queries, Queries::Packed { .. })
    }
}
