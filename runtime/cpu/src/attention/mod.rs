//! `attention`: online softmax over tiles of keys, by one of two kernels.

mod closures;
mod keys;
mod narrow;
mod operands;
mod output;
mod schedule;
mod sieve;
mod stage;
mod wide;

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use attnc_ir::{Attention, Evaluator, MAX_HEAD_DIM, Program};

use self::closures::Rows;
use self::narrow::Narrow;
use self::operands::Operands;
use self::output::{Destination, Output, Totals};
use self::schedule::{Schedule, Task};
use self::wide::Wide;
use crate::buffer::grow;
use crate::code::Context;
use crate::workers::Seats;
use crate::{Error, Level, Team, Tiles};

/// The multiply-adds that make it worth calling on one more worker.
const WORK_FOR_WORKER: f32 = 65536.0;
/// The rows that belong to no sequence are cleared so many at a time.
const CLEARED_ROWS: usize = 64;
/// The floats of partial results that make it worth calling on one more worker.
const JOINED_FOR_WORKER: usize = 8192;

/// What one attention keeps between runs.
pub(crate) struct Attender {
    /// The key split that the caller fixed, or 0.
    pub splits: usize,
    block: usize,
    schedule: Schedule,
    partials: Vec<AtomicU32>,
    seats: Seats<Scratch>,
}

#[derive(Clone)]
struct Scratch {
    wide: Wide,
    narrow: Narrow,
    output: Output,
}

impl Attender {
    pub fn new(program: &Program, op: &Attention, workers: usize, level: Level) -> Attender {
        let scratch = Scratch {
            wide: Wide::new(program, op, level),
            narrow: Narrow::new(program, op, level),
            output: Output::new(program, op),
        };
        Attender {
            splits: 0,
            block: scratch.wide.most_rows(),
            schedule: Schedule::default(),
            partials: Vec::new(),
            seats: Seats::new(workers, scratch),
        }
    }

    pub fn run(
        &mut self,
        context: Context,
        op: &Attention,
        evaluator: &mut Evaluator,
        team: &dyn Team,
    ) -> Result<Tiles, Error> {
        let operands = &Operands::new(context, op, evaluator)?;
        if operands.out.tensor.is_empty() {
            return Ok(Tiles::default());
        }
        let schedule = &mut self.schedule;
        schedule.read(operands, evaluator)?;
        schedule.split(operands, self.splits);
        schedule.order(operands, self.block, self.seats.count());
        let words = (schedule.most_partials).saturating_mul(Totals::WORDS + operands.v.depth);
        grow(&mut self.partials, words as u64, AtomicU32::default)?;
        let to = Destination {
            operands,
            schedule,
            partials: &self.partials,
        };
        let tiles = attend(&self.seats, to, team)?;
        if to.schedule.partials > 0 {
            join(&self.seats, to, team)?;
        }
        if to.schedule.has_gaps {
            clear(&self.seats, to, team)?;
        }
        Ok(tiles)
    }
}

fn attend(seats: &Seats<Scratch>, to: Destination, team: &dyn Team) -> Result<Tiles, Error> {
    let (skipped, all) = (AtomicU64::new(0), AtomicU64::new(0));
    let workers = (to.schedule.work / WORK_FOR_WORKER) as usize;
    seats.run(team, workers, to.schedule.tasks, |scratch, queue| {
        let Scratch {
            wide,
            narrow,
            output,
        } = scratch;
        wide.forget();
        narrow.forget();
        output.forget();
        for task in queue.map(|number| to.schedule.task(number)) {
            let tiles = if Narrow::takes(to.operands, task.sequence.rows) {
                narrow.run(to, &task, output)
            } else {
                wide.run(to, &task, output)
            };
            skipped.fetch_add(tiles.skipped, Relaxed);
            all.fetch_add(tiles.all, Relaxed);
        }
    })?;
    Ok(Tiles {
        skipped: skipped.into_inner(),
        all: all.into_inner(),
    })
}

/// Joins the partial results of the sequences whose keys were split.
fn join(seats: &Seats<Scratch>, to: Destination, team: &dyn Team) -> Result<(), Error> {
    let (sequences, heads) = (to.schedule.sequences(), to.operands.k.heads);
    let depth = to.operands.v.depth;
    let workers = to.schedule.partials * depth / JOINED_FOR_WORKER;
    seats.run(team, workers, sequences.len() * heads, |scratch, queue| {
        let (mut rows, mut values) = (Rows::default(), [0.0; MAX_HEAD_DIM]);
        scratch.output.forget();
        for number in queue.filter(|number| sequences[number / heads].parts > 1) {
            let sequence = &sequences[number / heads];
            let task = Task {
                sequence,
                kv_head: number % heads,
                rows: 0..sequence.rows,
                keys: 0..sequence.kv_len,
                part: 0,
            };
            rows.fill(to.operands, &task, sequence.rows);
            scratch.output.join(to, &task, &rows, &mut values[..depth]);
        }
    })
}

/// Writes the rows that belong to no sequence.
fn clear(seats: &Seats<Scratch>, to: Destination, team: &dyn Team) -> Result<(), Error> {
    let out = &to.operands.out;
    let rows = out.outers * out.rows;
    seats.run(
        team,
        usize::MAX,
        rows.div_ceil(CLEARED_ROWS),
        |scratch, queue| {
            let values = &mut [0.0; MAX_HEAD_DIM][..out.depth];
            scratch.output.forget();
            for row in
                queue.flat_map(|task| task * CLEARED_ROWS..rows.min((task + 1) * CLEARED_ROWS))
            {
                (scratch.output).clear(to, row / out.rows, row % out.rows, values);
            }
        },
    )
}
