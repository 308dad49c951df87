//! What an architecture's main loop is given, and what it offers.

use attnc_ir::{Attention, Expr, Program, Sweep, TileTests, Var};

use super::TiledBlock;
use super::card::Card;
use super::mask_shape::MaskShape;
use super::pressure;
use crate::gpu::parts::{Matrices, Operand, Recipe, Recipes, Results, Sequences};
use crate::gpu::ptx::{Kernel, MmaType};
use crate::gpu::scheduler::{Grid, Items};
use crate::gpu::tile::{DEPTH_STEP, PANEL};
use crate::{Schedule, Target};

/// The registers that a thread needs for addresses, counters and statistics, at the least.
const OTHER_REGISTERS: usize = 24;

/// One tiling of one architecture's loop.
pub(crate) trait MainLoop: TiledBlock {
    fn needs(&self) -> Needs;

    /// Emits the forward kernel's body.
    fn forward(&self, job: &Forward);

    /// The tiling, as a user would ask for it.
    fn schedule(&self) -> Schedule {
        let shape = self.shape();
        Schedule::default()
            .rows(shape.rows as u32)
            .keys(shape.keys as u32)
            .warps(shape.warps() as u32)
            .stages(self.stages() as u32)
    }
}

/// What a forward kernel computes.
pub(crate) struct Forward<'a> {
    pub k: &'a Kernel,
    pub op: &'a Attention,
    pub sweep: Sweep,
    pub sequences: Sequences<'a>,
    pub grid: &'a Grid,
    pub queries: Operand,
    pub keys: Operand,
    pub values: Operand,
    pub recipes: &'a Recipes,
    pub results: Results<'a>,
}

/// What the choice of a tiling depends on.
#[derive(Clone, Copy)]
pub(crate) struct Problem {
    /// The type of `q`, and of all three operands in shared memory.
    pub ty: MmaType,
    pub dim: usize,
    pub value_dim: usize,
    /// `v` is the first columns of `k`, so one tile can serve as both.
    pub values_in_keys: bool,
    /// The cache has 8 bits and is widened to `ty`, or it is computed.
    pub widens: bool,
    /// What a key, and a value, take in a raw stage if they are computed.
    pub raw_key_bytes: usize,
    pub raw_value_bytes: usize,
    /// The keys' rows are at computed addresses.
    pub gathers_keys: bool,
    /// There is no score, no weight and no residual mask.
    pub is_plain: bool,
    /// The loop needs registers for more than its operands: for their addresses, for a tensor in the
    /// score, for a weight, or for a costly mask.
    pub gathers: bool,
    /// The score needs a second register for each element.
    pub has_costly_score: bool,
    /// So does the mask, because it loops.
    pub has_looping_mask: bool,
    /// The option `weight` keeps the logits alive beside the weights.
    pub has_weight: bool,
    pub mask: MaskShape,
    /// The stored masks and biases that are fetched ahead.
    pub matrices: Matrices,
    pub card: Card,
}

/// A block's resources, and their limits.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    pub shared_bytes: usize,
    pub shared_limit: usize,
    /// The registers of a thread that hold tiles.
    pub tile_registers: usize,
    /// All of a thread's registers.
    pub register_limit: usize,
    /// With more registers in tiles than this, ptxas tends to spill.
    pub easy_tile_registers: usize,
}

impl<'a> Forward<'a> {
    pub fn items(&self) -> Items<'a> {
        Items {
            grid: self.grid,
            sequences: self.sequences,
            sweep: self.sweep,
        }
    }
}

impl Problem {
    pub fn new(
        program: &Program,
        op: &Attention,
        sweep: Sweep,
        recipes: &Recipes,
        target: Target,
    ) -> Problem {
        let geometry = op.geometry(program);
        let operands = op.operands;
        let dtype = program.tensors[operands.q].dtype;
        let [_, keys, _] = Operand::all(program, op);
        let raw_bytes = |recipe: &Option<Recipe>| {
            let computed = recipe.as_ref().filter(|recipe| !recipe.only_widens);
            computed.map_or(0, |recipe| recipe.pitch)
        };
        let has_score = program.exprs[op.score] != Expr::Var(Var::Score);
        let exprs = &program.exprs;
        let matrices = Matrices::find(program, op, sweep);
        let is_costly = |tests: TileTests| pressure::is_costly_mask(exprs, tests.element, matrices);
        let count = |heads| program.exprs.as_int(heads).filter(|&count| count > 0);
        let group = match (count(geometry.heads), count(geometry.kv_heads)) {
            (Some(heads), Some(kv_heads)) => (heads / kv_heads).max(1) as usize,
            _ => 1,
        };
        Problem {
            ty: MmaType::of(dtype).expect("queries are f16, bf16 or f32"),
            dim: geometry.dim,
            value_dim: geometry.value_dim,
            values_in_keys: op.values_are_keys(program),
            widens: recipes.keys.is_some() || recipes.values.is_some(),
            raw_key_bytes: raw_bytes(&recipes.keys),
            raw_value_bytes: raw_bytes(&recipes.values),
            gathers_keys: keys.gathered.is_some(),
            is_plain: sweep.residual.is_none() && !has_score && op.weight.is_none(),
            gathers: op.domain.keys.page.is_some()
                || !op.computed.is_empty()
                || op.weight.is_some()
                || pressure::is_reading_score(exprs, op.score)
                || sweep.residual.is_some_and(is_costly),
            has_costly_score: pressure::is_costly_score(exprs, op.score),
            has_weight: op.weight.is_some(),
            has_looping_mask: (sweep.residual)
                .is_some_and(|tests| pressure::loops_for_each_pair(exprs, tests.element)),
            mask: MaskShape::new(exprs, &op.domain, sweep, group),
            matrices,
            card: Card::of(target),
        }
    }

    /// The instructions' steps along the depth of `q . k`.
    pub fn depth_steps(self) -> usize {
        self.dim.next_multiple_of(16) * self.ty.bytes() / DEPTH_STEP
    }

    /// The panels of shared memory that so many columns fill.
    pub fn panels(self, columns: usize) -> usize {
        (columns * self.ty.bytes()).div_ceil(PANEL)
    }
}

impl Needs {
    pub fn fits(self) -> bool {
        self.excess().is_none()
    }

    pub fn fits_with_ease(self) -> bool {
        self.fits() && self.tile_registers <= self.easy_tile_registers
    }

    /// Which limit is passed, for people.
    pub fn excess(self) -> Option<String> {
        let tile_register_limit = self.register_limit - OTHER_REGISTERS;
        if self.shared_bytes > self.shared_limit {
            Some(format!(
                "needs {} bytes of shared memory, over the target's {}",
                self.shared_bytes, self.shared_limit
            ))
        } else if self.tile_registers > tile_register_limit {
            Some(format!(
                "needs {} registers a thread for its tiles, over the {tile_register_limit} that they can have",
                self.tile_registers
            ))
        } else {
            None
        }
    }
}
