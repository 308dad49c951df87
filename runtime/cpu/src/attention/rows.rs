//! The query, the head and the range of keys of each row of a task.

use std::ops::Range;

use super::operands::RowIndex;
use super::schedule::Task;
use crate::code::MAX_SIDE;

/// The rows of the task at hand, numbered from 0.
pub(super) struct TaskRows {
    pub query: [i64; MAX_SIDE],
    pub head: [i64; MAX_SIDE],
    /// The first of the task's keys that each row may see, or 0 if it sees none.
    pub first_key: [usize; MAX_SIDE],
    /// The end of those keys, or 0 if it sees none.
    pub end_key: [usize; MAX_SIDE],
}

/// The keys that lie within the ranges of some rows.
#[derive(Clone, Default)]
pub(super) struct KeyBounds {
    pub any_row: Range<usize>,
    pub every_row: Range<usize>,
    /// The lower half of a strip sees no key before this one.
    lower_start: usize,
    /// The upper half sees none from this one on.
    upper_end: usize,
}

impl TaskRows {
    pub const EMPTY: TaskRows = TaskRows {
        query: [0; MAX_SIDE],
        head: [0; MAX_SIDE],
        first_key: [0; MAX_SIDE],
        end_key: [0; MAX_SIDE],
    };

    /// Finds each row's query and head. The last row is repeated until there are `padded`.
    pub fn fill(&mut self, task: &Task, padded: usize) {
        let group = task.operands.group;
        let count = task.rows.len();
        let mut query = task.rows.start / group;
        let mut head_in_group = task.rows.start % group;
        let mut first_head = task.kv_head * group;
        for row in 0..count {
            self.query[row] = query as i64;
            self.head[row] = (first_head + head_in_group) as i64;
            head_in_group += 1;
            if head_in_group == group {
                head_in_group = 0;
                query += 1;
            }
            if query == task.sequence.q_len {
                query = 0;
                first_head += group;
            }
        }
        for column in [&mut self.query, &mut self.head] {
            let last = column[count - 1];
            column[count..padded].fill(last);
        }
    }

    /// Where a row is in `q`, and in the results.
    #[inline]
    pub fn index(&self, task: &Task, row: usize) -> RowIndex {
        RowIndex {
            outer: task.operands.q_layout.outer(task.sequence.index),
            head: self.head[row] as usize,
            row: task.sequence.q_start + self.query[row] as usize,
        }
    }

    pub fn key_bounds(&self, rows: Range<usize>) -> KeyBounds {
        let mut min_first = usize::MAX;
        let mut max_first = 0;
        let mut min_end = usize::MAX;
        let mut max_end = 0;
        for (&first, &end) in self.first_key[rows.clone()].iter().zip(&self.end_key[rows]) {
            if end > 0 {
                min_first = min_first.min(first);
            }
            max_first = max_first.max(first);
            min_end = min_end.min(end);
            max_end = max_end.max(end);
        }
        KeyBounds {
            any_row: min_first.min(max_end)..max_end,
            every_row: max_first..min_end,
            lower_start: 0,
            upper_end: usize::MAX,
        }
    }

    /// As [`TaskRows::key_bounds`], and with those of each half. The rows from `real_rows` on only
    /// pad the strip.
    pub fn strip_bounds(&self, strip: Range<usize>, real_rows: usize) -> KeyBounds {
        let middle = strip.start + strip.len() / 2;
        let upper = self.key_bounds(strip.start..middle);
        let lower = self.key_bounds(middle..strip.end);
        let is_lower_idle = middle >= real_rows || lower.any_row.is_empty();
        KeyBounds {
            every_row: upper.every_row.start.max(lower.every_row.start)
                ..upper.every_row.end.min(lower.every_row.end),
            lower_start: if is_lower_idle {
                usize::MAX
            } else {
                lower.any_row.start
            },
            upper_end: upper.any_row.end,
            any_row: KeyBounds::any_of(&[upper, lower]),
        }
    }
}

impl KeyBounds {
    /// From the first key that any of some groups of rows may see to the last.
    pub fn any_of(groups: &[KeyBounds]) -> Range<usize> {
        let ranges = groups.iter().map(|bounds| bounds.any_row.clone());
        let seen = ranges.filter(|keys| !keys.is_empty());
        let hull = seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        hull.unwrap_or(0..0)
    }

    /// Those of an even number of `keys` that both halves of a strip multiply, counted from the first.
    /// See [`super::prefill::gemm::Gemm::shared`].
    pub fn shared_of(&self, keys: &Range<usize>) -> Range<usize> {
        /// A half skips keys only in multiples of this.
        const GRANULE: usize = 8;
        let before = self.lower_start.clamp(keys.start, keys.end) - keys.start;
        let after = keys.end - self.upper_end.clamp(keys.start, keys.end);
        if before == keys.len() {
            return before..before;
        }
        let start = before - before % GRANULE;
        start..start.max(keys.len() - (after - after % GRANULE))
    }

    /// The parts of `keys` that lie outside some row's range.
    pub fn edges(&self, keys: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let start = self.every_row.start.clamp(keys.start, keys.end);
        let end = self.every_row.end.clamp(start, keys.end);
        [keys.start..start, end..keys.end]
            .into_iter()
            .filter(|edge| !edge.is_empty())
    }
}
