//! `attention`, in tiles of keys, by one of two kernels.
//!
//! A *row* is one query of one head. [`schedule`] cuts the rows and the keys into tasks. A task
//! goes to [`prefill`] if its sequence has many rows, and else to [`decode`]. Both kernels walk
//! the [`tiles`] that the mask leaves, and for each one multiply Q by K, apply the [`closures`],
//! let the [`weighting`] turn scores into weights, and multiply those by V. [`output`] writes the
//! sums. An operand may be [`computed`] on the way. The statement `scores` stops after the closures.
//! The [`backward`] pass takes the same tasks and tiles.

mod backward;
mod closures;
mod computed;
mod decode;
mod matrix;
mod operands;
mod output;
mod pages;
mod prefetch;
mod prefill;
mod results;
mod rows;
mod schedule;
mod spec;
mod stage;
mod sums;
mod tiles;
mod weighting;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use attnc_ir::{Attention, Evaluator, Program, Sweep};

pub(crate) use self::backward::BackwardStep;
use self::decode::Decode;
use self::operands::Operands;
use self::output::{Destination, Output, RowWriter};
use self::prefill::Prefill;
use self::schedule::{Schedule, Task, TaskLimits};
use self::spec::Spec;
use self::sums::Partials;
pub use self::tiles::TileCounts;
use crate::code::Context;
use crate::error::{Error, OutOfMemory};
use crate::level::Level;
use crate::workers::{Executor, PerWorker};

/// The multiply-adds that make one more worker worth waking.
const MULTIPLY_ADDS_PER_WORKER: f32 = 65536.0;
/// Light tasks are dealt in batches of up to so many multiply-adds.
const MULTIPLY_ADDS_PER_BATCH: f32 = 1e7;
/// Batches are kept small enough for each worker to have this many.
const BATCHES_PER_WORKER: usize = 32;
/// While so many batches are left for each worker, it takes its next one early, to prefetch it.
const SPARE_BATCHES_PER_WORKER: usize = 3;
/// The floats of partial results that make one more worker worth waking.
const MERGED_FLOATS_PER_WORKER: usize = 8192;
/// The rows that one task checks for belonging to no sequence.
const GAP_ROWS_PER_TASK: usize = 64;
/// Against at most so many keys, a last strip that would be nearly empty goes to the decode kernel.
const MAX_TAIL_KEYS: usize = 512;

/// What one attention keeps between runs.
pub(crate) struct AttentionStep {
    /// The key split that the caller fixed, or 0.
    pub splits: usize,
    spec: Spec,
    max_task_rows: usize,
    schedule: Schedule,
    partials: Partials,
    scratch: PerWorker<Scratch>,
}

/// One worker's memory.
struct Scratch {
    kernels: Kernels,
    output: Output,
}

struct Kernels {
    prefill: Prefill,
    decode: Decode,
}

impl AttentionStep {
    pub fn new(
        program: &Program,
        op: &Attention,
        sweep: Sweep,
        workers: usize,
        level: Level,
    ) -> Result<Self, OutOfMemory> {
        let spec = Spec::new(program, op, sweep, level);
        let max_task_rows = Prefill::max_rows(&spec);
        let scratch = PerWorker::new(workers, || {
            Ok(Scratch {
                kernels: Kernels {
                    prefill: Prefill::new(&spec)?,
                    decode: Decode::new(&spec)?,
                },
                output: Output::new(&spec, max_task_rows.max(decode::MAX_ROWS))?,
            })
        })?;
        Ok(AttentionStep {
            splits: 0,
            max_task_rows,
            schedule: Schedule::default(),
            partials: Partials::new(spec.value_dim),
            scratch,
            spec,
        })
    }

    pub fn run(
        &mut self,
        context: Context,
        op: &Attention,
        evaluator: &mut Evaluator,
        executor: &dyn Executor,
    ) -> Result<TileCounts, Error> {
        let operands = &Operands::new(context, op, &self.spec, evaluator)?;
        if operands.out.tensor.is_empty() {
            return Ok(TileCounts::default());
        }
        let limits = TaskLimits {
            max_rows: self.max_task_rows,
            kv_heads: &|rows| Decode::kv_heads_per_task(&self.spec, operands, rows),
            splits: self.splits,
            workers: self.scratch.workers(),
        };
        self.schedule.plan(operands, evaluator, &limits)?;
        self.partials.reserve(self.schedule.max_partials)?;

        let to = Destination {
            operands,
            schedule: &self.schedule,
            partials: &self.partials,
        };
        let tiles = self.attend(to, executor)?;
        if self.schedule.partials > 0 && !operands.gives_scores() {
            self.merge_splits(to, executor)?;
        }
        if self.schedule.has_gaps {
            self.fill_gaps(to, executor)?;
        }
        Ok(tiles)
    }

    /// Runs every task.
    fn attend(&self, to: Destination, executor: &dyn Executor) -> Result<TileCounts, Error> {
        let skipped = AtomicU64::new(0);
        let all = AtomicU64::new(0);
        let workers = (to.schedule.multiply_adds / MULTIPLY_ADDS_PER_WORKER) as usize;
        let tasks = to.schedule.tasks;
        let light_tasks = MULTIPLY_ADDS_PER_BATCH * tasks as f32 / to.schedule.multiply_adds;
        let spare_tasks = tasks / (self.scratch.workers() * BATCHES_PER_WORKER);
        let per_batch = spare_tasks.min(light_tasks as usize).max(1);
        let spare_batches = self.scratch.workers() * SPARE_BATCHES_PER_WORKER;
        self.scratch.run(
            executor,
            workers,
            tasks.div_ceil(per_batch),
            |scratch, queue| {
                scratch.kernels.prefill.invalidate(to.operands.context);
                scratch.kernels.decode.invalidate(to.operands.context);
                let mut writer = scratch.output.writer(to);
                let mut tasks = (queue.items(per_batch, tasks))
                    .map(|number| (number, to.schedule.task(to.operands, number)))
                    .peekable();
                let mut own = TileCounts::default();
                while let Some((number, task)) = tasks.next() {
                    // To look past its batch, a worker takes the next one from the others.
                    let may_look = (number + 1) % per_batch > 0 || queue.left() >= spare_batches;
                    let next = may_look.then(|| tasks.peek()).flatten();
                    let tiles = scratch
                        .kernels
                        .run(&task, next.map(|(_, task)| task), &mut writer);
                    own.skipped += tiles.skipped;
                    own.all += tiles.all;
                }
                skipped.fetch_add(own.skipped, Relaxed);
                all.fetch_add(own.all, Relaxed);
            },
        )?;
        Ok(TileCounts {
            skipped: skipped.into_inner(),
            all: all.into_inner(),
        })
    }

    /// Writes the rows of the sequences whose keys were split.
    fn merge_splits(&self, to: Destination, executor: &dyn Executor) -> Result<(), Error> {
        let sequences = to.schedule.sequences();
        let kv_heads = to.operands.k.heads;
        let workers = to.schedule.partials * to.operands.v.depth / MERGED_FLOATS_PER_WORKER;
        let tasks = sequences.len() * kv_heads;
        self.scratch
            .run(executor, workers, tasks, |scratch, queue| {
                let mut writer = scratch.output.writer(to);
                for number in queue {
                    let sequence = &sequences[number / kv_heads];
                    if sequence.splits > 1 {
                        writer.merge_splits(sequence, number % kv_heads);
                    }
                }
            })
    }

    /// Writes the rows that belong to no sequence.
    fn fill_gaps(&self, to: Destination, executor: &dyn Executor) -> Result<(), Error> {
        let out = &to.operands.out;
        let rows = out.outers * out.rows;
        let tasks = rows.div_ceil(GAP_ROWS_PER_TASK);
        self.scratch.run(executor, tasks, tasks, |scratch, queue| {
            let mut writer = scratch.output.writer(to);
            for row in queue.items(GAP_ROWS_PER_TASK, rows) {
                writer.fill_if_gap(row / out.rows, row % out.rows);
            }
        })
    }
}

impl Kernels {
    fn run(&mut self, task: &Task, next: Option<&Task>, writer: &mut RowWriter) -> TileCounts {
        if Decode::suits(task.operands, task.sequence.rows) {
            return self.decode.run(task, next, writer);
        }
        // Tasks start on whole strips, so which rows these are does not depend on the workers.
        let strip_rows = self.prefill.strip_rows();
        let tail = task.rows.len() % strip_rows;
        if tail == 0 || tail > strip_rows / 4 || task.keys.len() > MAX_TAIL_KEYS {
            return self.prefill.run(task, next, writer);
        }
        let whole = task.rows.start..task.rows.end - tail;
        let mut tiles = TileCounts::default();
        if !whole.is_empty() {
            tiles = self
                .prefill
                .run(&task.with_rows(whole.clone()), next, writer);
        }
        let last = self
            .decode
            .run(&task.with_rows(whole.end..task.rows.end), None, writer);
        TileCounts {
            skipped: tiles.skipped + last.skipped,
            all: tiles.all + last.all,
        }
    }
}
