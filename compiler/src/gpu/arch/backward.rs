//! What an architecture's backward loop is given, and what it offers.

use attnc_ir::{Along, Backward, Expr, Program, Scalar, Sweeps, Value, Var};

use super::TiledBlock;
use super::card::Card;
use super::mask_shape::MaskShape;
use super::{ampere, hopper, pressure};
use crate::Target;
use crate::gpu::parts::{Operand, TileShape};
use crate::gpu::ptx::{Kernel, MmaType};
use crate::gpu::scheduler::Items;
use crate::gpu::tile::{DEPTH_STEP, PANEL};

/// One tiling of one architecture's backward loop.
pub(crate) trait BackwardLoop: TiledBlock {
    fn shared_bytes(&self) -> usize;

    /// Emits the kernel's body.
    fn emit(&self, job: &BackwardJob);
}

/// What one kernel of a backward pass computes.
pub(crate) struct BackwardJob<'a> {
    pub k: &'a Kernel,
    /// With only this kernel's targets.
    pub op: &'a Backward,
    pub items: Items<'a>,
    pub queries: Operand,
    pub keys: Operand,
    pub values: Operand,
    pub d_out: Operand,
}

/// One kernel of a backward pass, as the choice of its loop sees it.
#[derive(Clone, Copy)]
pub(crate) struct BackwardSubject<'a> {
    pub target: Target,
    pub program: &'a Program,
    /// With only this kernel's targets.
    pub op: &'a Backward,
    pub problem: BackwardProblem,
}

/// What the choice of a tiling depends on.
#[derive(Clone, Copy)]
pub(crate) struct BackwardProblem {
    pub along: Along,
    pub ty: MmaType,
    pub dim: usize,
    pub value_dim: usize,
    pub has_d_q: bool,
    pub has_d_k: bool,
    pub has_d_v: bool,
    /// Whether anything takes `d_out . v`.
    pub needs_values: bool,
    /// There is no score, no weight, no sum and no residual mask.
    pub is_plain: bool,
    /// The floats that each pair has in registers at once.
    pub pair_registers: usize,
    pub mask: MaskShape,
    pub card: Card,
}

impl BackwardSubject<'_> {
    /// The best loop, and why it is not of the target's own architecture.
    pub fn main_loop(self) -> (Box<dyn BackwardLoop>, Option<String>) {
        let own: Option<Result<Box<dyn BackwardLoop>, String>> = match self.target {
            Target::Sm80 | Target::Sm80a | Target::Sm86 | Target::Sm89 => None,
            Target::Sm90a => Some(hopper::BackwardTiling::new(self).map(|own| Box::new(own) as _)),
        };
        let general = || Box::new(ampere::BackwardTiling::new(self.problem));
        match own {
            Some(Ok(own)) => (own, None),
            Some(Err(why)) => (
                general(),
                Some(format!("falls back to the Ampere loop: {why}")),
            ),
            None => (general(), None),
        }
    }
}

impl BackwardProblem {
    pub fn new(
        program: &Program,
        op: &Backward,
        sweeps: Sweeps,
        along: Along,
        target: Target,
    ) -> BackwardProblem {
        let exprs = &program.exprs;
        let attention = &op.attention;
        let geometry = attention.geometry(program);
        let dtype = program.tensors[attention.operands.q].dtype;
        let residual = match along {
            Along::Queries => sweeps.along_queries.residual,
            Along::Keys => sweeps.along_keys.residual,
        };
        let reads_score = |&value: &Value| exprs.uses(value, Var::Score);
        let mut sum_parts =
            (op.sums.iter()).flat_map(|sum| sum.position.iter().chain([&sum.factor]));
        let kept = [
            op.needs_values(),
            exprs.as_const(op.slope) != Some(Scalar::Float(1.0)),
            attention.weight.is_some(),
            sum_parts.any(reads_score) || pressure::is_costly_score(exprs, attention.score),
        ];
        BackwardProblem {
            along,
            ty: MmaType::of(dtype).expect("queries are f16, bf16 or f32"),
            dim: geometry.dim,
            value_dim: geometry.value_dim,
            has_d_q: op.d_q.is_some(),
            has_d_k: op.d_k.is_some(),
            has_d_v: op.d_v.is_some(),
            needs_values: op.needs_values(),
            is_plain: exprs[attention.score] == Expr::Var(Var::Score)
                && attention.weight.is_none()
                && op.sums.is_empty()
                && residual.is_none(),
            pair_registers: 1 + kept.into_iter().filter(|&is_kept| is_kept).count(),
            mask: MaskShape::new(exprs, &attention.domain, sweeps.along_keys, 1),
            card: Card::of(target),
        }
    }

    /// The instructions' steps along a depth of so many columns.
    pub fn depth_steps(self, columns: usize) -> usize {
        columns.next_multiple_of(16) * self.ty.bytes() / DEPTH_STEP
    }

    /// The panels of shared memory that so many columns fill.
    pub fn panels(self, columns: usize) -> usize {
        (columns * self.ty.bytes()).div_ceil(PANEL)
    }

    /// In proportion to the pairs that tiles of this shape multiply.
    pub fn visited(self, shape: TileShape) -> f64 {
        match self.along {
            Along::Queries => self.mask.visited(shape.keys, shape.rows),
            Along::Keys => self.mask.visited(shape.rows, shape.keys),
        }
    }
}
