//! The main loops, one for each architecture. Nothing outside this folder asks which one runs.

mod ampere;
mod backward;
mod block;
mod card;
mod hopper;
mod main_loop;
mod mask_shape;
mod pressure;

use attnc_ir::{Attention, Program};

pub(crate) use self::backward::{BackwardJob, BackwardLoop, BackwardProblem, BackwardSubject};
pub(crate) use self::block::TiledBlock;
pub(crate) use self::main_loop::{Forward, MainLoop, Problem};
use self::mask_shape::MaskShape;
use crate::gpu::parts::{Matrices, Recipes};
use crate::{Schedule, Target};

/// The loops that could take an attention's long sequences.
pub(crate) struct Candidates {
    /// The most promising first.
    loops: Vec<Box<dyn MainLoop>>,
    mask: MaskShape,
    /// Why they are not of the target's own architecture.
    pub fallback: Option<String>,
}

/// A schedule that no loop can follow.
pub(crate) struct BadSchedule {
    pub cause: String,
    /// One that would do.
    pub usual: Schedule,
}

/// An attention, as the choice of its loops sees it.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub target: Target,
    pub program: &'a Program,
    pub op: &'a Attention,
    pub recipes: &'a Recipes,
    pub problem: Problem,
}

impl Subject<'_> {
    /// The loop for sequences of a few queries, whose head groups usually have `rows` rows.
    pub fn decode_loop(self, rows: usize) -> Box<dyn MainLoop> {
        let tilings = self.hopper_tilings().and_then(Result::ok);
        match tilings.and_then(hopper::Tiling::for_decode) {
            Some(tiling) => Box::new(tiling),
            None => Box::new(ampere::Tiling::for_decode(self.problem, rows)),
        }
    }

    /// `None` on any other target.
    fn hopper_tilings(self) -> Option<Result<Vec<hopper::Tiling>, String>> {
        let tilings = || hopper::Tiling::candidates(self);
        (self.target == Target::Sm90a).then(tilings)
    }
}

impl Candidates {
    pub fn for_prefill(mut subject: Subject, wanted: Schedule) -> Self {
        let mut candidates = Candidates::for_target(subject, wanted);
        // A tile that leaves no room for stored masks and biases can still read them from memory.
        if !subject.problem.matrices.is_empty() {
            subject.problem.matrices = Matrices::default();
            let fitting = candidates.schedules();
            let mut others = Candidates::for_target(subject, wanted).loops;
            others.retain(|other| !fitting.contains(&other.schedule()));
            candidates.loops.extend(others);
        }
        candidates
    }

    /// Those of the target's own architecture, unless only `mma.sync` has the `wanted` tile.
    fn for_target(subject: Subject, wanted: Schedule) -> Self {
        let problem = subject.problem;
        let general = Candidates::new(ampere::Tiling::candidates(problem), problem);
        let why = match subject.hopper_tilings() {
            None => return general,
            Some(Err(obstacle)) => obstacle,
            Some(Ok(tilings)) => {
                let own = Candidates::new(tilings, problem);
                if own.best(wanted).is_some() || general.best(wanted).is_none() {
                    return own;
                }
                "only it has the tile that the schedule names".to_owned()
            }
        };
        Candidates {
            fallback: Some(format!("prefill falls back to the Ampere loop: {why}")),
            ..general
        }
    }

    fn new(loops: Vec<impl MainLoop + 'static>, problem: Problem) -> Candidates {
        let boxed = |main_loop| Box::new(main_loop) as Box<dyn MainLoop>;
        Candidates {
            loops: loops.into_iter().map(boxed).collect(),
            mask: problem.mask,
            fallback: None,
        }
    }

    /// The schedules of those that fit.
    pub fn schedules(&self) -> Vec<Schedule> {
        let fitting = self.loops.iter().filter(|own| own.needs().fits());
        fitting.map(|own| own.schedule()).collect()
    }

    /// The best that `wanted` allows.
    pub fn choose(mut self, wanted: Schedule) -> Result<Box<dyn MainLoop>, BadSchedule> {
        if let Some(position) = self.best(wanted) {
            return Ok(self.loops.swap_remove(position));
        }
        let closest = self.loops.iter().find(|own| allows(wanted, own.as_ref()));
        let cause = closest.and_then(|own| own.needs().excess());
        let usual = self.best(Schedule::default());
        Err(BadSchedule {
            cause: cause.unwrap_or_else(|| "is not a tile that this kernel has".to_owned()),
            usual: usual.map_or_else(Schedule::default, |at| self.loops[at].schedule()),
        })
    }

    fn best(&self, wanted: Schedule) -> Option<usize> {
        let first_that = |suits: fn(main_loop::Needs) -> bool| {
            let mut loops = self.loops.iter();
            loops.position(|own| allows(wanted, own.as_ref()) && suits(own.needs()))
        };
        match first_that(|needs| needs.fits_with_ease()) {
            Some(usual) => self.following_the_mask(usual, wanted),
            None => first_that(|needs| needs.fits()),
        }
    }

    /// The loop at `usual`, or one with a smaller tile if that wastes enough less on the mask.
    fn following_the_mask(&self, usual: usize, wanted: Schedule) -> Option<usize> {
        let largest = self.loops[usual].shape();
        let rivals = (usual..self.loops.len()).filter(|&position| {
            let own = self.loops[position].as_ref();
            let shape = own.shape();
            allows(wanted, own)
                && own.needs().fits_with_ease()
                && shape.rows <= largest.rows
                && shape.keys <= largest.keys
                && shape.column_warps == largest.column_warps
        });
        let cost = |position: usize| self.mask.cost(self.loops[position].shape());
        rivals.min_by(|&a, &b| cost(a).total_cmp(&cost(b)))
    }
}

/// Whether a loop agrees with every part of `wanted` that is set.
fn allows(wanted: Schedule, main_loop: &dyn MainLoop) -> bool {
    let own = main_loop.schedule();
    let agrees = |wanted: Option<u32>, own| wanted.is_none() || wanted == own;
    agrees(wanted.rows, own.rows)
        && agrees(wanted.keys, own.keys)
        && agrees(wanted.warps, own.warps)
        && agrees(wanted.stages, own.stages)
}
