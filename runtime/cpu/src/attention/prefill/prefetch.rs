//! Prefetches rows that will soon be needed, a little during each step of a product.

use std::ops::Range;

use attnc_ir::MAX_HEAD_DIM;

use crate::attention::operands::{Layout, Operand, RowIndex};
use crate::attention::pages::{TileRows, TileRuns};
use crate::attention::schedule::Task;
use crate::buffer::try_filled;
use crate::error::OutOfMemory;
use crate::simd::{CACHE_LINE, prefetch};

/// Cache lines beyond this many are not prefetched.
const MAX_LINES: usize = 4096;
/// The most lines that a product takes at a time.
const MAX_TAKEN: usize = MAX_HEAD_DIM / 2;

/// A stack of the addresses of cache lines: what is needed first is pushed last.
pub(in crate::attention) struct Prefetcher {
    /// The stack grows downwards from [`MAX_LINES`]. After it come addresses that cost nothing.
    lines: Vec<usize>,
    top: usize,
}

impl Prefetcher {
    pub fn new() -> Result<Prefetcher, OutOfMemory> {
        let mut lines = try_filled(MAX_LINES + MAX_TAKEN, 0)?;
        let always_cached = lines[MAX_LINES..].as_ptr().addr();
        lines.fill(always_cached);
        Ok(Prefetcher {
            lines,
            top: MAX_LINES,
        })
    }

    pub fn clear(&mut self) {
        self.top = MAX_LINES;
    }

    pub fn push_keys_and_values(&mut self, task: &Task, tile: &TileRuns) {
        for operand in [&task.operands.v, &task.operands.k] {
            for rows in operand.worth_prefetching(tile, task.kv_head) {
                self.push_tile(rows);
            }
        }
    }

    /// Pushes what a task is likely to read first, unless that is paged or computed.
    pub fn push_start(&mut self, task: &Task, max_rows: usize) {
        let operands = task.operands;
        let sequence = task.sequence;
        if operands.kv_layout != Layout::Paged {
            let first = RowIndex {
                outer: operands.kv_layout.outer(sequence.index),
                head: task.kv_head,
                row: sequence.kv_start + task.keys.start,
            };
            for operand in [&operands.v, &operands.k] {
                self.push_stored(operand, first, task.keys.len().min(max_rows));
            }
        }
        let group = operands.group;
        let queries = task.rows.len().min(max_rows).div_ceil(group);
        for head in task.kv_head * group..(task.kv_head + 1) * group {
            let first = RowIndex {
                outer: operands.q_layout.outer(sequence.index),
                head,
                row: sequence.q_start + task.rows.start / group,
            };
            self.push_stored(&operands.q, first, queries);
        }
    }

    fn push_stored(&mut self, operand: &Operand, first: RowIndex, rows: usize) {
        let offset = operand.offset(first);
        // A computed operand is nowhere.
        if operand.tensor.contains::<u8>(0, 1) {
            self.push_run(operand, offset, rows);
        }
    }

    fn push_run(&mut self, operand: &Operand, offset: usize, rows: usize) {
        if operand.row_stride == operand.depth {
            return self.push_rows(operand, offset, rows);
        }
        for row in 0..rows {
            self.push_rows(operand, offset + row * operand.row_stride, 1);
        }
    }

    fn push_tile(&mut self, tile: TileRows) {
        for run in tile.runs() {
            if let Some(offset) = run.offset {
                self.push_run(tile.operand, offset, run.len);
            }
        }
    }

    /// Pushes rows that have no gaps between them.
    #[inline]
    pub fn push_rows(&mut self, operand: &Operand, offset: usize, rows: usize) {
        self.push_elements(operand, offset..offset + rows * operand.depth);
    }

    #[inline]
    pub fn push_elements(&mut self, operand: &Operand, elements: Range<usize>) {
        let start = operand.tensor.address(elements.start);
        self.push(start..operand.tensor.address(elements.end));
    }

    #[inline]
    pub fn push(&mut self, addresses: Range<usize>) {
        let lines = addresses.start / CACHE_LINE..addresses.end.div_ceil(CACHE_LINE);
        let end = self.top;
        self.top = end.saturating_sub(lines.len());
        let mut address = lines.start * CACHE_LINE;
        for line in &mut self.lines[self.top..end] {
            *line = address;
            address = address.wrapping_add(CACHE_LINE);
        }
    }

    /// Gives exactly so many addresses to prefetch, up to [`MAX_TAKEN`].
    #[inline(always)]
    pub fn take(&mut self, count: usize) -> &[usize] {
        let lines = &self.lines[self.top..][..count];
        self.top = MAX_LINES.min(self.top.wrapping_add(count));
        lines
    }

    /// Prefetches so many lines at once.
    #[inline(always)]
    pub fn advance(&mut self, count: usize) {
        self.take(count).iter().copied().for_each(prefetch);
    }
}
