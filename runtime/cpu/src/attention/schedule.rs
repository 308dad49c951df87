//! Cuts a batch into tasks, the heaviest first.
//!
//! The rows of a key head are ordered by query and then by head, so the heads of a group share
//! each read of the keys. Only the split of the keys changes a result's bits, and it never depends
//! on the number of workers.

use std::cmp::Reverse;
use std::ops::Range;

use attnc_ir::{Evaluator, Var};

use super::operands::{Layout, Operands};
use crate::buffer::grow;
use crate::code::Interpreter;
use crate::error::OutOfMemory;

/// Splits start on multiples of it, which every kernel's tile divides.
const SPLIT_ALIGNMENT: usize = 128;
/// A sequence with more rows than this is not split.
const MAX_SPLIT_ROWS: usize = 128;
/// Unless the caller fixes the split, it aims at this many tasks.
const SPLIT_TASKS: usize = 64;
/// Unless the caller fixes the split, a task has this many keys at least, over all its heads.
const MIN_SPLIT_KEYS: usize = 512;
/// Tasks shrink until each worker has this many.
const TASKS_PER_WORKER: usize = 8;
/// Tasks shrink no further than this, which every strip's height divides.
const MIN_TASK_ROWS: usize = 32;
/// Marks a packed row that is in no sequence.
const NO_SEQUENCE: u32 = u32::MAX;

/// The tasks of one run.
#[derive(Default)]
pub(super) struct Schedule {
    /// The first `nonempty` entries are the sequences that have queries.
    sequences: Vec<Sequence>,
    nonempty: usize,
    /// Dense queries: each sequence's length. Packed ones: the sequence that writes each row.
    claims: Vec<u32>,
    kv_heads: usize,
    task_rows: usize,
    pub tasks: usize,
    /// The partial results of this run: one for each split of each split row.
    pub partials: usize,
    /// The most partial results that any lengths can give with these shapes.
    pub max_partials: usize,
    /// Whether some row of the result belongs to no sequence.
    pub has_gaps: bool,
    /// The work, if nothing is masked.
    pub multiply_adds: f32,
}

/// What the kernels and the caller ask of the tasks.
pub(super) struct TaskLimits<'a> {
    /// The most rows of one key head in a task: a power of two.
    pub max_rows: usize,
    /// The key heads in a task, given a sequence's rows for each key head.
    pub kv_heads: &'a dyn Fn(usize) -> usize,
    /// The key split that the caller fixed, or 0.
    pub splits: usize,
    pub workers: usize,
}

/// One sequence's share of the operands, clamped to them.
#[derive(Clone, Copy, Default)]
pub(super) struct Sequence {
    pub index: usize,
    pub q_start: usize,
    pub q_len: usize,
    pub kv_start: usize,
    pub kv_len: usize,
    /// Its rows for each key head.
    pub rows: usize,
    /// How many ranges its keys are split into.
    pub splits: usize,
    kv_heads_per_task: usize,
    first_partial: usize,
    first_task: usize,
}

/// Some rows of a sequence against some of its keys.
pub(super) struct Task<'a> {
    pub operands: &'a Operands<'a>,
    pub sequence: &'a Sequence,
    /// The first key head.
    pub kv_head: usize,
    /// They count from the first row of `kv_head`, and run on through any further key heads.
    pub rows: Range<usize>,
    pub keys: Range<usize>,
    /// Which of the sequence's splits the keys are.
    pub split: usize,
}

impl Schedule {
    /// It allocates only when the shapes have grown.
    pub fn plan(
        &mut self,
        operands: &Operands,
        evaluator: &mut Evaluator,
        limits: &TaskLimits,
    ) -> Result<(), OutOfMemory> {
        self.kv_heads = operands.k.heads;
        self.read_sequences(operands, evaluator, limits)?;
        self.split_keys(operands, limits);
        self.task_rows = self.choose_task_rows(limits);
        self.number_tasks(operands);
        Ok(())
    }

    /// The sequences that have queries.
    pub fn sequences(&self) -> &[Sequence] {
        &self.sequences[..self.nonempty]
    }

    /// A sequence's last rows come first, as a causal mask leaves them the most keys.
    pub fn task<'a>(&'a self, operands: &'a Operands, number: usize) -> Task<'a> {
        let sequences = self.sequences();
        let sequence = &sequences[sequences.partition_point(|s| s.first_task <= number) - 1];
        let number = number - sequence.first_task;

        let head_groups = self.kv_heads.div_ceil(sequence.kv_heads_per_task);
        let kv_head = number % head_groups * sequence.kv_heads_per_task;
        let kv_heads = sequence.kv_heads_per_task.min(self.kv_heads - kv_head);
        let split = number / head_groups % sequence.splits;
        let blocks_from_last = number / head_groups / sequence.splits;

        let last_block = sequence.rows.div_ceil(self.task_rows) - 1;
        let first_row = (last_block - blocks_from_last) * self.task_rows;
        let end_row = sequence.rows.min(first_row + self.task_rows);
        let split_len = sequence.split_len(sequence.splits);
        Task {
            operands,
            sequence,
            kv_head,
            // A task with several key heads has all the rows of each.
            rows: first_row..end_row * kv_heads,
            keys: split * split_len..sequence.kv_len.min((split + 1) * split_len),
            split,
        }
    }

    /// How many blocks of its sequence's rows follow a task's. Their tasks come before it.
    pub fn later_row_blocks(&self, task: &Task) -> usize {
        (task.sequence.rows - task.rows.end).div_ceil(self.task_rows)
    }

    /// The sequence that writes a row of the result, if any does. Where bad offsets give a row to
    /// several sequences, the last one has it.
    #[inline]
    pub fn owner(&self, operands: &Operands, outer: usize, row: usize) -> Option<usize> {
        if operands.q_layout == Layout::Packed {
            (self.claims[row] != NO_SEQUENCE).then_some(self.claims[row] as usize)
        } else {
            (row < self.claims[outer] as usize).then_some(outer)
        }
    }

    fn read_sequences(
        &mut self,
        operands: &Operands,
        evaluator: &mut Evaluator,
        limits: &TaskLimits,
    ) -> Result<(), OutOfMemory> {
        let batch = operands.batch;
        let packed = operands.q_layout == Layout::Packed;
        let claims = if packed { operands.q.rows } else { batch };
        grow(&mut self.sequences, batch as u64, Sequence::default)?;
        grow(&mut self.claims, claims as u64, || NO_SEQUENCE)?;
        self.claims[..claims].fill(NO_SEQUENCE);
        self.nonempty = 0;
        self.has_gaps = false;
        for index in 0..batch {
            let own = operands.sequence_rows(evaluator, index);
            let q_len = own.queries.len();
            if q_len > 0 {
                let rows = q_len * operands.group;
                self.sequences[self.nonempty] = Sequence {
                    index,
                    q_start: own.queries.start,
                    q_len,
                    kv_start: own.keys.start,
                    kv_len: own.keys.len(),
                    rows,
                    splits: 1,
                    kv_heads_per_task: (limits.kv_heads)(rows),
                    ..Sequence::default()
                };
                self.nonempty += 1;
            }
            if packed {
                self.claims[own.queries].fill(index as u32);
            } else {
                self.claims[index] = q_len as u32;
                self.has_gaps |= q_len < operands.q.rows;
            }
        }
        self.has_gaps |= self.claims[..claims].contains(&NO_SEQUENCE);
        Ok(())
    }

    /// Splits the keys of the sequences with few rows.
    fn split_keys(&mut self, operands: &Operands, limits: &TaskLimits) {
        let kv_heads = self.kv_heads;
        let splits_for = |keys: usize, kv_heads_per_task: usize| {
            if limits.splits > 0 {
                return limits.splits.min(keys / SPLIT_ALIGNMENT).max(1);
            }
            let unsplit_tasks = operands.batch * kv_heads.div_ceil(kv_heads_per_task);
            let wanted = SPLIT_TASKS / unsplit_tasks.max(1);
            let min_keys = SPLIT_ALIGNMENT.max(MIN_SPLIT_KEYS / kv_heads_per_task);
            wanted.min(keys / min_keys).max(1)
        };

        let all_rows = (operands.q.outers * operands.q.rows).saturating_mul(operands.group);
        let max_split_rows = all_rows.min(operands.batch * MAX_SPLIT_ROWS);
        // A sequence of one query has the most key heads in a task, and so the most splits.
        self.max_partials = match splits_for(operands.capacity, (limits.kv_heads)(operands.group)) {
            1 => 0,
            splits => max_split_rows.saturating_mul(splits * kv_heads),
        };

        self.partials = 0;
        for sequence in &mut self.sequences[..self.nonempty] {
            let wanted = splits_for(sequence.kv_len, sequence.kv_heads_per_task);
            let splits = sequence.kv_len.div_ceil(sequence.split_len(wanted));
            if splits <= 1 || sequence.rows > MAX_SPLIT_ROWS {
                continue;
            }
            let end = self.partials + sequence.rows * kv_heads * splits;
            // Only sequences that claim the same rows run out of room.
            if end <= self.max_partials {
                sequence.splits = splits;
                sequence.first_partial = self.partials;
                self.partials = end;
            }
        }
    }

    fn choose_task_rows(&self, limits: &TaskLimits) -> usize {
        let tasks = |task_rows| -> usize {
            let sequences = self.sequences().iter();
            sequences.map(|s| s.tasks(task_rows, self.kv_heads)).sum()
        };
        let mut task_rows = limits.max_rows;
        while limits.workers > 1
            && task_rows > MIN_TASK_ROWS
            && tasks(task_rows) < limits.workers * TASKS_PER_WORKER
        {
            task_rows /= 2;
        }
        task_rows
    }

    fn number_tasks(&mut self, operands: &Operands) {
        let sequences = &mut self.sequences[..self.nonempty];
        sequences.sort_unstable_by_key(|sequence| {
            let rows = sequence.rows.min(self.task_rows) * sequence.kv_heads_per_task;
            Reverse(rows * (sequence.kv_len / sequence.splits))
        });
        let depths = (operands.k.depth + operands.v.depth) as f32;
        self.tasks = 0;
        self.multiply_adds = 0.0;
        for sequence in sequences {
            sequence.first_task = self.tasks;
            self.tasks += sequence.tasks(self.task_rows, self.kv_heads);
            // Writing a row costs about as much as one more key.
            let keys = self.kv_heads * (sequence.kv_len + 1);
            self.multiply_adds += sequence.rows as f32 * keys as f32 * depths;
        }
    }
}

impl Sequence {
    /// Gives bytecode the variables that a sequence fixes.
    pub fn set_variables(&self, code: &mut Interpreter) {
        code.set(Var::Batch, [self.index as i64]);
        code.set(Var::QLen, [self.q_len as i64]);
        code.set(Var::KvLen, [self.kv_len as i64]);
    }

    /// The numbers of a row's partial results, one for each split.
    pub fn partials(&self, kv_head: usize, row: usize) -> Range<usize> {
        let first = self.first_partial + (kv_head * self.rows + row) * self.splits;
        first..first + self.splits
    }

    fn split_len(&self, splits: usize) -> usize {
        let even_share = self.kv_len.max(1).div_ceil(splits);
        even_share.next_multiple_of(SPLIT_ALIGNMENT)
    }

    fn tasks(&self, task_rows: usize, kv_heads: usize) -> usize {
        self.rows.div_ceil(task_rows) * self.splits * kv_heads.div_ceil(self.kv_heads_per_task)
    }
}

impl<'a> Task<'a> {
    /// The same task with only some of its rows, which all have one key head.
    pub fn with_rows(&self, rows: Range<usize>) -> Task<'a> {
        Task {
            rows,
            keys: self.keys.clone(),
            ..*self
        }
    }

    /// Its keys from `key` on, to the end of a tile.
    pub fn tile_at(&self, key: usize, tile_keys: usize) -> Range<usize> {
        let start = key.clamp(self.keys.start, self.keys.end);
        start..self.keys.end.min((start + 1).next_multiple_of(tile_keys))
    }

    pub fn rows_per_kv_head(&self) -> usize {
        self.rows.len().min(self.sequence.rows)
    }

    pub fn kv_head_range(&self) -> Range<usize> {
        self.kv_head..self.kv_head + self.kv_heads()
    }

    /// How many key heads it has.
    pub fn kv_heads(&self) -> usize {
        self.rows.end.div_ceil(self.sequence.rows)
    }
}
