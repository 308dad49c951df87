//! Cuts a batch into tasks, the heaviest first.
//!
//! A *row* is a query of one head. The rows of a key head are ordered by query and then by head, so
//! the heads of a group share each read of the keys. Only the split of the keys changes a result's
//! bits, and it never depends on the number of workers.

use std::cmp::Reverse;
use std::ops::Range;

use attnc_ir::{Evaluator, Keys, Var};

use super::narrow::Narrow;
use super::operands::Operands;
use crate::Error;
use crate::buffer::grow;

/// Parts start on multiples of it, which every kernel's tile divides.
const PART_STEP: usize = 128;
/// A sequence with more rows than this is not split.
const MOST_SPLIT_ROWS: usize = 128;
/// Unless the caller fixes the split, it aims at so many tasks, of at least so many keys.
const SPLIT_TASKS: usize = 64;
const SHORTEST_PART: usize = 512;
/// Blocks shrink down to this, a multiple of every strip, until each worker has a few.
const SMALLEST_BLOCK: usize = 32;
const TASKS_FOR_WORKER: usize = 8;
const NOBODY: u32 = u32::MAX;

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
    /// The key heads in each of its tasks.
    pub heads: usize,
    /// How many ranges its keys are split into.
    pub parts: usize,
    first_partial: usize,
    first_task: usize,
}

/// Some rows, which count from the first of `kv_head`, against some keys.
pub(super) struct Task<'a> {
    pub sequence: &'a Sequence,
    pub kv_head: usize,
    pub rows: Range<usize>,
    pub keys: Range<usize>,
    pub part: usize,
}

#[derive(Default)]
pub(super) struct Schedule {
    /// Those with rows come first.
    sequences: Vec<Sequence>,
    busy: usize,
    /// Dense queries: each sequence's length. Packed ones: the sequence that writes each row.
    claims: Vec<u32>,
    kv_heads: usize,
    block: usize,
    pub tasks: usize,
    /// How many partial results there are, and the most that these shapes can lead to.
    pub partials: usize,
    pub most_partials: usize,
    /// Whether some row of the result belongs to no sequence.
    pub has_gaps: bool,
    /// Multiply-adds, if nothing is masked.
    pub work: f32,
}

impl Sequence {
    /// The number of a row's first partial result. Those of its other parts follow.
    pub fn partial(&self, kv_head: usize, row: usize) -> usize {
        self.first_partial + (kv_head * self.rows + row) * self.parts
    }

    fn part_length(&self, parts: usize) -> usize {
        self.kv_len
            .max(1)
            .div_ceil(parts)
            .next_multiple_of(PART_STEP)
    }
}

impl Task<'_> {
    /// How many key heads it has.
    pub fn heads(&self) -> usize {
        self.rows.end.div_ceil(self.sequence.rows)
    }
}

impl Schedule {
    /// Reads the lengths and offsets. It allocates only when the shapes have grown.
    pub fn read(&mut self, operands: &Operands, evaluator: &mut Evaluator) -> Result<(), Error> {
        let Operands {
            folded,
            q,
            k,
            batch,
            ..
        } = operands;
        let (program, memory) = (operands.context.program, operands.context.memory);
        let packed = operands.packs_queries();
        let claims = if packed { q.rows } else { *batch };
        grow(&mut self.sequences, *batch as u64, Sequence::default)?;
        grow(&mut self.claims, claims as u64, || NOBODY)?;
        self.claims[..claims].fill(NOBODY);
        (self.busy, self.has_gaps, self.kv_heads) = (0, false, k.heads);
        for index in 0..*batch {
            evaluator.set_int(Var::Batch, index as i64);
            let mut get = |value, most: usize| {
                evaluator.int(program, memory, value).clamp(0, most as i64) as usize
            };
            let packed_keys = matches!(operands.op.keys, Keys::Packed { .. });
            let q_start = get(folded.q_start, if packed { q.rows } else { 0 });
            let kv_start = get(folded.kv_start, if packed_keys { k.rows } else { 0 });
            let q_len = get(folded.q_len, q.rows - q_start);
            self.sequences[self.busy] = Sequence {
                index,
                q_start,
                q_len,
                kv_start,
                kv_len: get(folded.kv_len, operands.capacity - kv_start),
                rows: q_len * operands.group,
                heads: Narrow::heads(operands, q_len * operands.group),
                ..Sequence::default()
            };
            self.busy += usize::from(q_len > 0);
            if packed {
                self.claims[q_start..][..q_len].fill(index as u32);
            } else {
                self.claims[index] = q_len as u32;
                self.has_gaps |= q_len < q.rows;
            }
        }
        self.has_gaps |= self.claims[..claims].contains(&NOBODY);
        Ok(())
    }

    /// Splits the keys of sequences with few rows, into `splits` parts if that is not 0.
    pub fn split(&mut self, operands: &Operands, splits: usize) {
        let Operands {
            q,
            batch,
            group,
            capacity,
            ..
        } = operands;
        let parts_for = |keys: usize, heads: usize| {
            let tasks = batch * self.kv_heads.div_ceil(heads);
            let (wanted, shortest) = match splits {
                0 => (SPLIT_TASKS / tasks.max(1), SHORTEST_PART / heads),
                _ => (splits, 0),
            };
            wanted.min(keys / shortest.max(PART_STEP)).max(1)
        };
        let rows = (q.outers * q.rows)
            .saturating_mul(*group)
            .min(batch * MOST_SPLIT_ROWS);
        self.most_partials = match parts_for(*capacity, Narrow::heads(operands, *group)) {
            1 => 0,
            parts => rows.saturating_mul(parts * self.kv_heads),
        };
        self.partials = 0;
        for sequence in &mut self.sequences[..self.busy] {
            let length = sequence.part_length(parts_for(sequence.kv_len, sequence.heads));
            let parts = sequence.kv_len.div_ceil(length);
            (sequence.parts, sequence.first_partial) = (1, self.partials);
            if parts > 1 && sequence.rows <= MOST_SPLIT_ROWS {
                let end = self.partials + sequence.rows * self.kv_heads * parts;
                // Only sequences that claim the same rows run out of room.
                if end <= self.most_partials {
                    (sequence.parts, self.partials) = (parts, end);
                }
            }
        }
    }

    /// Cuts the rows into blocks of at most `largest`, and numbers the tasks.
    pub fn order(&mut self, operands: &Operands, largest: usize, workers: usize) {
        let (sequences, heads) = (&mut self.sequences[..self.busy], self.kv_heads);
        let tasks =
            |s: &Sequence, block: usize| s.rows.div_ceil(block) * s.parts * heads.div_ceil(s.heads);
        let wanted = if workers > 1 {
            workers * TASKS_FOR_WORKER
        } else {
            0
        };
        let mut block = largest;
        while block > SMALLEST_BLOCK
            && sequences.iter().map(|s| tasks(s, block)).sum::<usize>() < wanted
        {
            block /= 2;
        }
        sequences
            .sort_unstable_by_key(|s| Reverse(s.rows.min(block) * s.heads * (s.kv_len / s.parts)));
        (self.block, self.tasks, self.work) = (block, 0, 0.0);
        let depth = (operands.k.depth + operands.v.depth) as f32;
        for sequence in sequences {
            sequence.first_task = self.tasks;
            self.tasks += tasks(sequence, block);
            self.work += sequence.rows as f32 * (heads * (sequence.kv_len + 1)) as f32 * depth;
        }
    }

    pub fn sequences(&self) -> &[Sequence] {
        &self.sequences[..self.busy]
    }

    /// A sequence's last rows come first, as a causal mask leaves them the most keys.
    pub fn task(&self, number: usize) -> Task<'_> {
        let sequences = self.sequences();
        let sequence = &sequences[sequences.partition_point(|s| s.first_task <= number) - 1];
        let number = number - sequence.first_task;
        let teams = self.kv_heads.div_ceil(sequence.heads);
        let (kv_head, number) = (number % teams * sequence.heads, number / teams);
        let heads = sequence.heads.min(self.kv_heads - kv_head);
        let (part, number) = (number % sequence.parts, number / sequence.parts);
        let first_row = (sequence.rows.div_ceil(self.block) - 1 - number) * self.block;
        let length = sequence.part_length(sequence.parts);
        Task {
            sequence,
            kv_head,
            rows: first_row..sequence.rows.min(first_row + self.block) * heads,
            keys: part * length..sequence.kv_len.min((part + 1) * length),
            part,
        }
    }

    /// The sequence that writes a row of the result, if any does.
    pub fn owner(&self, operands: &Operands, outer: usize, row: usize) -> Option<usize> {
        if operands.packs_queries() {
            (self.claims[row] != NOBODY).then_some(self.claims[row] as usize)
        } else {
            (row < self.claims[outer] as usize).then_some(outer)
        }
    }
}
