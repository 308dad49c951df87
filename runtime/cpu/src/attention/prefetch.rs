//! Prefetches what a kernel will soon read, a cache line at a time from within its products. A burst
//! of prefetches would stall the core until memory answers.

use std::ops::Range;

use attnc_ir::MAX_HEAD_DIM;

use super::operands::{KeyOperand, Layout, Operand, RowIndex};
use super::pages::{TileRows, TileRuns};
use super::schedule::Task;
use crate::buffer::Buffer;
use crate::error::OutOfMemory;
use crate::level::{Level, with_simd};
use crate::simd::{CACHE_LINE, Simd, prefetch, vectorised};

/// Cache lines beyond this many are not prefetched.
const MAX_LINES: usize = 8192;
/// The most lines that a product takes at a time.
const MAX_TAKEN: usize = MAX_HEAD_DIM / 2;
/// From so many lines on, a range is long, and is listed with the widest vectors.
const LONG_RANGE: usize = 32;
/// The bits after the point in a [`Pace`].
const FRACTION_BITS: u32 = 16;

/// A stack of the addresses of cache lines: what is needed first is pushed last.
pub(super) struct Prefetcher {
    /// The stack grows downwards from [`MAX_LINES`]. After it come addresses that cost nothing.
    lines: Buffer,
    top: usize,
    /// The lines from here on outlast [`Prefetcher::drop_urgent`].
    background: usize,
    level: Level,
}

/// Spreads the lines of a [`Prefetcher`] over a known number of ticks. It keeps their order: Zen 5
/// reads one stream faster than several.
pub(super) struct Pace<'a> {
    lines: &'a [usize; MAX_LINES + MAX_TAKEN],
    /// The line that is due, in fixed point.
    position: usize,
    lines_per_tick: usize,
}

impl Prefetcher {
    pub fn new(level: Level) -> Result<Prefetcher, OutOfMemory> {
        let mut lines = Buffer::with_bytes((MAX_LINES + MAX_TAKEN) * size_of::<usize>())?;
        let addresses = lines.cast_mut::<usize>();
        let always_cached = addresses[MAX_LINES..].as_ptr().addr();
        addresses.fill(always_cached);
        Ok(Prefetcher {
            lines,
            top: MAX_LINES,
            background: MAX_LINES,
            level,
        })
    }

    pub fn clear(&mut self) {
        self.top = MAX_LINES;
        self.background = MAX_LINES;
    }

    /// Leaves what has been pushed so far for whenever nothing else is due.
    pub fn move_to_background(&mut self) {
        self.background = self.top;
    }

    /// Forgets the lines that were pushed since the background's.
    pub fn drop_urgent(&mut self) {
        self.top = self.top.max(self.background);
        self.background = self.top;
    }

    /// Pushes a tile of both operands.
    pub fn push_keys_and_values(&mut self, task: &Task, tile: &TileRuns) {
        for operand in [&task.operands.v, &task.operands.k] {
            self.push_tile(task, operand, tile);
        }
    }

    /// Pushes what a tile of K or V is read or computed from, for each of the task's key heads.
    pub fn push_tile(&mut self, task: &Task, operand: &KeyOperand, tile: &TileRuns) {
        let heads = task.kv_heads();
        for source in operand.worth_prefetching() {
            let rows = tile.rows(source, task.kv_head);
            let Operand {
                head_stride, depth, ..
            } = *source;
            let all_heads = (heads - 1) * head_stride + depth;
            // Heads that lie close together are prefetched with their gaps.
            if all_heads <= 2 * heads * depth {
                self.push_columns(rows, 0..all_heads);
            } else {
                for start in (0..heads).rev().map(|head| head * head_stride) {
                    self.push_columns(rows, start..start + depth);
                }
            }
        }
    }

    /// Pushes the rows of K or V that a task has for some keys of its first key head, unless they are paged.
    pub fn push_keys(&mut self, task: &Task, operand: &KeyOperand, keys: Range<usize>) {
        let layout = task.operands.kv_layout;
        if layout == Layout::Paged {
            return;
        }
        let first = RowIndex {
            outer: layout.outer(task.sequence.index),
            head: task.kv_head,
            row: task.sequence.kv_start + keys.start,
        };
        for source in operand
            .worth_prefetching()
            .filter(|source| source.runs == 0)
        {
            self.push_rows(source, source.offset(first), keys.len());
        }
    }

    /// Pushes some of a task's rows of `q`, or of a result. It takes them for the first key head's.
    pub fn push_task_rows(&mut self, task: &Task, operand: &Operand, rows: Range<usize>) {
        // A computed operand is nowhere.
        if rows.is_empty() || !operand.tensor.contains::<u8>(0, 1) {
            return;
        }
        let group = task.operands.group;
        let first = task.rows.start + rows.start;
        let queries = first / group..(first + rows.len()).div_ceil(group);
        for head in task.kv_head * group..(task.kv_head + 1) * group {
            let first = RowIndex {
                outer: task.operands.q_layout.outer(task.sequence.index),
                head,
                row: task.sequence.q_start + queries.start,
            };
            self.push_rows(operand, operand.offset(first), queries.len());
        }
    }

    /// Pushes consecutive rows.
    pub fn push_rows(&mut self, operand: &Operand, offset: usize, rows: usize) {
        self.push_run(operand, offset..offset + operand.depth, rows);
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
        let first = lines.start * CACHE_LINE;
        let pushed = &mut self.lines.cast_mut::<usize>()[self.top..end];
        if pushed.len() < LONG_RANGE {
            list_lines(first, pushed);
        } else {
            with_simd!(self.level, simd => vectorised!(simd, list_lines(first, pushed)));
        }
    }

    /// Gives exactly so many addresses to prefetch, up to [`MAX_TAKEN`].
    #[inline(always)]
    pub fn take(&mut self, count: usize) -> &[usize] {
        let lines = &self.lines.cast()[self.top..][..count];
        self.top = MAX_LINES.min(self.top.wrapping_add(count));
        lines
    }

    /// Prefetches so many lines at once.
    #[inline(always)]
    pub fn advance(&mut self, count: usize) {
        self.take(count).iter().copied().for_each(prefetch);
    }

    /// Takes all lines. Those that outnumber the ticks are prefetched at once.
    pub fn spread_over(&mut self, ticks: usize) -> Pace<'_> {
        let lines = self
            .lines
            .cast::<usize>()
            .first_chunk::<{ MAX_LINES + MAX_TAKEN }>();
        let lines = lines.expect("the buffer holds the stack");
        let top = std::mem::replace(&mut self.top, MAX_LINES);
        let first = top.max(MAX_LINES.saturating_sub(ticks));
        lines[top..first].iter().copied().for_each(prefetch);
        Pace {
            lines,
            position: first << FRACTION_BITS,
            lines_per_tick: ((MAX_LINES - first) << FRACTION_BITS) / ticks.max(1),
        }
    }

    fn push_columns(&mut self, tile: TileRows, columns: Range<usize>) {
        for run in tile.runs().rev() {
            if let Some(offset) = run.offset {
                let first_row = offset + columns.start..offset + columns.end;
                self.push_run(tile.operand, first_row, run.len);
            }
        }
    }

    /// Pushes some elements of a row, and the same of the rows that follow it.
    fn push_run(&mut self, operand: &Operand, first_row: Range<usize>, rows: usize) {
        let stride = operand.row_stride;
        let gap_bytes = stride.saturating_sub(first_row.len()) * operand.tensor.dtype.bytes();
        if rows > 0 && gap_bytes < CACHE_LINE {
            let end = first_row.end + (rows - 1) * stride;
            return self.push_elements(operand, first_row.start..end);
        }
        for shift in (0..rows).rev().map(|row| row * stride) {
            self.push_elements(operand, first_row.start + shift..first_row.end + shift);
        }
    }
}

impl Pace<'_> {
    /// Prefetches a line for each of a few ticks. It has no branch, so it may repeat some.
    #[inline(always)]
    pub fn tick(&mut self, ticks: usize) {
        let first = (self.position >> FRACTION_BITS) % MAX_LINES;
        self.lines[first..][..ticks]
            .iter()
            .copied()
            .for_each(prefetch);
        self.position = (self.position).wrapping_add(self.lines_per_tick.wrapping_mul(ticks));
    }

    /// As [`Pace::tick`], for many ticks and with no repeats.
    pub fn skip(&mut self, ticks: usize) {
        let first = self.position >> FRACTION_BITS;
        self.position += ticks * self.lines_per_tick;
        let due = first..MAX_LINES.min(self.position >> FRACTION_BITS);
        due.for_each(|line| prefetch(self.lines[line]));
    }
}

#[inline(always)]
fn list_lines(first: usize, lines: &mut [usize]) {
    for (number, line) in lines.iter_mut().enumerate() {
        *line = first.wrapping_add(number.wrapping_mul(CACHE_LINE));
    }
}
