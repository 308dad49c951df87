//! Chooses the tile of an attention kernel, within the target's shared memory and registers.

use std::fmt;

use attnc_ir::DType;

use super::Refusal;
use super::ptx::{Factor, Shared, WARP};
use super::tile::{PANEL, Ring, SharedTile, mma, wgmma};
use crate::{Schedule, Target};

/// What the choice depends on.
#[derive(Clone, Copy)]
pub(crate) struct Problem {
    /// The type of `q`, and of all three operands in shared memory.
    pub dtype: DType,
    pub dim: usize,
    pub value_dim: usize,
    /// `v` is the first columns of `k`, so one tile serves as both.
    pub values_in_keys: bool,
    /// The cache is e4m3.
    pub widens: bool,
    /// There is no score and no residual mask.
    pub plain: bool,
    /// The loop reads more than its operands: a page table, or a tensor in the score.
    pub gathers: bool,
}

/// Which main loop runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pipeline {
    /// `mma.sync` and `cp.async`.
    Ampere,
    /// `wgmma` and TMA.
    Hopper,
}

/// How a block divides its tile. Warps split the rows; if there are too few rows or too many
/// columns for that, several warps compute the same scores and split the result's columns.
#[derive(Clone, Copy)]
pub(crate) struct Tiling {
    pub problem: Problem,
    pub pipeline: Pipeline,
    pub rows: usize,
    pub keys: usize,
    pub warp_rows: usize,
    pub column_warps: usize,
    pub stages: usize,
}

impl Problem {
    pub fn factor(self) -> Factor {
        match self.dtype {
            DType::F16 => Factor::F16,
            DType::Bf16 => Factor::Bf16,
            _ => Factor::Tf32,
        }
    }

    /// The instructions' steps along the depth of `q . k`.
    pub fn steps(self) -> usize {
        self.dim.next_multiple_of(16) * self.dtype.bytes() / mma::STEP
    }

    fn panels(self, columns: usize) -> usize {
        (columns * self.dtype.bytes()).div_ceil(PANEL)
    }
}

impl Tiling {
    /// The tile for many queries: the first candidate that `wanted` allows.
    pub fn for_prefill(
        problem: Problem,
        pipeline: Pipeline,
        wanted: Schedule,
    ) -> Result<Tiling, Refusal> {
        let allows =
            |wanted: Option<u32>, n: usize| wanted.is_none_or(|wanted| wanted as usize == n);
        let mut allowed = Tiling::candidates(problem, pipeline)
            .into_iter()
            .filter(|tiling| {
                allows(wanted.rows, tiling.rows)
                    && allows(wanted.keys, tiling.keys)
                    && allows(wanted.warps, tiling.warps())
                    && allows(wanted.stages, tiling.stages)
            });
        let first = allowed.clone().next();
        let comfortable = allowed
            .clone()
            .find(|tiling| tiling.fits() && tiling.is_comfortable());
        comfortable
            .or_else(|| allowed.find(|tiling| tiling.fits()))
            .ok_or_else(|| {
                let usual = Tiling::for_prefill(problem, pipeline, Schedule::default())
                    .map(Tiling::schedule);
                let cause = match first {
                    None => "is not a tile that this kernel has".to_owned(),
                    Some(tiling) if tiling.shared_bytes() > pipeline.shared_limit() => format!(
                        "needs {} bytes of shared memory, over the target's {}",
                        tiling.shared_bytes(),
                        pipeline.shared_limit()
                    ),
                    Some(tiling) => format!(
                        "needs {} registers a thread for its tiles, over the {} that they can have",
                        tiling.tile_registers(),
                        tiling.register_limit()
                    ),
                };
                let help = format!("`{}` fits", usual.unwrap_or_default());
                Refusal {
                    op: None,
                    message: format!("the schedule `{wanted}` {cause}"),
                    help,
                }
            })
    }

    /// The tile for a few queries, of at most `rows` rows.
    pub fn for_decode(problem: Problem, rows: usize) -> Tiling {
        let shapes = [64, 32, 16]
            .into_iter()
            .filter(|&own| own <= rows.next_power_of_two().max(16));
        let mut candidates = shapes.flat_map(|rows| {
            let column_warps = (64 / rows).max(if problem.value_dim > 256 { 2 } else { 1 });
            [64, 32, 16, 8].map(|keys| Tiling::ampere(problem, [rows, 16, column_warps], keys, 1))
        });
        candidates
            .find(|tiling| tiling.fits() && tiling.is_comfortable())
            .expect("the smallest tile fits")
    }

    /// Every tile of a pipeline, the most promising first.
    pub fn candidates(problem: Problem, pipeline: Pipeline) -> Vec<Tiling> {
        let mut all = Vec::new();
        if pipeline == Pipeline::Hopper {
            for (keys, rows) in [(128, 192), (128, 128), (64, 128), (64, 192)] {
                let tiling = |stages| Tiling {
                    problem,
                    pipeline,
                    rows,
                    keys,
                    warp_rows: 16,
                    column_warps: 1,
                    stages,
                };
                all.extend([2, 3, 4].map(tiling));
            }
            return all;
        }
        // Rows, rows a warp, and warps that share them. 32 rows a warp halve the reads of K and V.
        let shapes = [
            [128, 32, 1],
            [128, 16, 1],
            [64, 16, 1],
            [64, 32, 1],
            [64, 16, 2],
            [32, 16, 2],
            [16, 16, 4],
        ];
        for keys in [&[64, 32][..], &[16, 8], &[128]] {
            for shape in shapes {
                // With 32 rows a warp, still fewer keys would not pay for reading Q again.
                let keys = keys.iter().filter(|&&keys| shape[1] == 16 || keys >= 32);
                all.extend(keys.flat_map(|&keys| {
                    let [one, two] = [1, 2].map(|n| Tiling::ampere(problem, shape, keys, n));
                    // A second stage saves a barrier, but is not worth a multiprocessor's second block.
                    match 2 * two.shared_bytes() <= pipeline.shared_limit() && !problem.widens {
                        true => [two, one],
                        false => [one, two],
                    }
                }));
            }
        }
        all.retain(|tiling| tiling.keys * problem.dtype.bytes() >= mma::STEP);
        all
    }

    fn ampere(
        problem: Problem,
        [rows, warp_rows, column_warps]: [usize; 3],
        keys: usize,
        stages: usize,
    ) -> Tiling {
        // A tile that is also the values cannot be refilled during the second product.
        let stages = if problem.values_in_keys { 2 } else { stages };
        Tiling {
            problem,
            pipeline: Pipeline::Ampere,
            rows,
            keys,
            warp_rows,
            column_warps,
            stages,
        }
    }

    /// The same choice, as a user would ask for it.
    pub fn schedule(self) -> Schedule {
        let [rows, keys, warps, stages] =
            [self.rows, self.keys, self.warps(), self.stages].map(|n| n as u32);
        Schedule::default()
            .rows(rows)
            .keys(keys)
            .warps(warps)
            .stages(stages)
    }

    /// The warps that multiply.
    pub fn warps(self) -> usize {
        self.rows / self.warp_rows * self.column_warps
    }

    pub fn threads(self) -> usize {
        WARP * (self.warps()
            + if self.pipeline == Pipeline::Hopper {
                4
            } else {
                0
            })
    }

    /// The columns of the result that one warp holds.
    pub fn warp_columns(self) -> usize {
        let share = self
            .problem
            .value_dim
            .div_ceil(self.column_warps)
            .next_multiple_of(16);
        // A warp's columns must start where the swizzle lets constant steps reach them all.
        match self.column_warps {
            1 => share,
            _ if share * self.problem.dtype.bytes() < PANEL => share.next_power_of_two(),
            _ => share.next_multiple_of(PANEL / self.problem.dtype.bytes()),
        }
    }

    fn query_panels(self) -> usize {
        self.problem.panels(self.problem.dim)
    }

    fn key_panels(self) -> usize {
        self.query_panels().max(if self.problem.values_in_keys {
            self.value_panels()
        } else {
            0
        })
    }

    fn value_panels(self) -> usize {
        self.problem.panels(self.warp_columns() * self.column_warps)
    }

    /// Whether a warp keeps its queries in registers.
    pub fn resident_queries(self) -> bool {
        let queries = self.warp_rows / 4 * self.problem.steps();
        self.problem.factor() != Factor::Tf32
            && self.tile_registers() + queries <= self.comfortable_registers()
    }

    /// Each warp passes its result through one panel.
    pub fn staging_bytes(self) -> usize {
        self.warps() * self.warp_rows * PANEL
    }

    /// The queries, the first stage of keys and the first stage of values, from `start` on.
    pub fn operand_tiles(self, start: Shared) -> [SharedTile; 3] {
        let queries = SharedTile {
            start,
            rows: self.rows,
            panels: self.query_panels(),
        };
        let keys = SharedTile {
            start: start.plus(queries.bytes()),
            rows: self.keys,
            panels: self.key_panels(),
        };
        let start = keys.start.plus(self.stages * keys.bytes());
        [
            queries,
            keys,
            SharedTile {
                start,
                rows: self.keys,
                panels: self.value_panels(),
            },
        ]
    }

    /// The size of [`Tiling::operand_tiles`], with all their stages.
    pub fn operand_bytes(self) -> usize {
        let values = if self.problem.values_in_keys {
            0
        } else {
            self.value_panels()
        };
        (self.rows * self.query_panels() + self.stages * self.keys * (self.key_panels() + values))
            * PANEL
    }

    pub fn shared_bytes(self) -> usize {
        match self.pipeline {
            Pipeline::Ampere => self.operand_bytes().max(self.staging_bytes()),
            Pipeline::Hopper => {
                self.operand_bytes()
                    + self.staging_bytes()
                    + (1 + 2 * self.stages) * Ring::CONTROL_BYTES
            }
        }
    }

    /// Hopper's registers a thread, for the producer and for the consumers.
    pub fn warpgroup_registers(self) -> (usize, usize) {
        if self.rows == 3 * wgmma::ROWS {
            (32, 160)
        } else {
            (56, 224)
        }
    }

    pub fn fits(self) -> bool {
        self.shared_bytes() <= self.pipeline.shared_limit()
            && self.tile_registers() <= self.register_limit()
            && self.keys * self.problem.dtype.bytes() >= mma::STEP
    }

    /// How many keys' weights are made at once, with a branch before the next. Without the branches
    /// ptxas holds on to a whole tile's, and spills where registers are short.
    pub fn run_of_keys(self) -> usize {
        match self.tile_registers() {
            ..160 => self.keys,
            _ => self.keys.min(16),
        }
    }

    /// Whether enough registers are left over for ptxas not to spill.
    fn is_comfortable(self) -> bool {
        self.tile_registers() <= self.comfortable_registers()
    }

    /// The registers of a thread that hold the result, the scores and what else a tile needs.
    fn tile_registers(self) -> usize {
        let (output, scores) = (
            self.warp_rows * self.warp_columns() / WARP,
            self.warp_rows * self.keys / WARP,
        );
        let panels = self.key_panels().max(self.value_panels());
        let extra = match self.pipeline {
            Pipeline::Hopper => scores / 2,
            Pipeline::Ampere if self.problem.factor() == Factor::Tf32 => scores + self.warp_rows,
            Pipeline::Ampere if self.problem.widens => {
                self.keys * panels * PANEL / 8 / self.threads()
            }
            Pipeline::Ampere => 0,
        };
        output + scores + extra
    }

    fn register_limit(self) -> usize {
        let all = if self.pipeline == Pipeline::Hopper {
            self.warpgroup_registers().1
        } else {
            255
        };
        all - 24
    }

    fn comfortable_registers(self) -> usize {
        match self.pipeline {
            Pipeline::Ampere if self.problem.gathers => 160,
            Pipeline::Ampere => 192,
            Pipeline::Hopper if self.problem.plain => self.register_limit(),
            Pipeline::Hopper => self.register_limit() - 24,
        }
    }
}

impl Pipeline {
    pub fn of(target: Target) -> Pipeline {
        if target == Target::Sm90a {
            Pipeline::Hopper
        } else {
            Pipeline::Ampere
        }
    }

    /// An Ampere kernel must launch on every later GPU, and several of them have only 99 KiB.
    fn shared_limit(self) -> usize {
        1024 * if self == Pipeline::Hopper { 227 } else { 99 }
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let pipeline = if self.pipeline == Pipeline::Hopper {
            "wgmma"
        } else {
            "mma.sync"
        };
        write!(
            f,
            "{pipeline}, {}, {} bytes of shared memory",
            self.schedule(),
            self.shared_bytes()
        )
    }
}
