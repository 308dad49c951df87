//! Where a tile's keys and values are.

use std::ops::Range;

use attnc_ir::{Attention, Keys, Program, Var};

use super::operands::{Operand, Operands, Place};
use super::schedule::Task;
use crate::code::{Code, Extent, SIDE, Shape};

/// The entries of a page table that are read at a time, if a tile has fewer.
const ENTRIES: usize = 64;

/// Follows the page table, if there is one.
#[derive(Clone)]
pub(super) struct Locator {
    page: Option<Code>,
    /// The sequence, and those of its pages, whose entries the code holds.
    known: (usize, Range<usize>),
}

/// A tile's keys, as runs of consecutive rows.
#[derive(Clone)]
pub(super) struct Located(Vec<(Option<Place>, usize)>);

impl Locator {
    pub fn new(program: &Program, op: &Attention) -> Locator {
        let shape_of = |var| {
            if var == Var::Key {
                Shape::Inner
            } else {
                Shape::Uniform
            }
        };
        let page = op.folded.as_ref().and_then(|folded| folded.page);
        Locator {
            page: page.map(|page| Code::new(&program.exprs, &[(page, Shape::Inner)], &shape_of)),
            known: (0, 0..0),
        }
    }

    pub fn forget(&mut self) {
        self.page.iter_mut().for_each(Code::forget);
        self.known.1 = 0..0;
    }

    /// Finds at most [`SIDE`] keys. Those of a page outside the pool are nowhere.
    pub fn locate(
        &mut self,
        operands: &Operands,
        task: &Task,
        keys: Range<usize>,
        to: &mut Located,
    ) {
        let head = task.kv_head;
        let Some(code) = &mut self.page else {
            let dense = matches!(operands.op.keys, Keys::Dense { .. });
            let outer = if dense { task.sequence.index } else { 0 };
            let row = task.sequence.kv_start + keys.start;
            to.0[0] = (Some(Place { outer, head, row }), keys.len());
            to.0[1].1 = 0;
            return;
        };
        let (slots, (sequence, known)) = (operands.k.rows, &mut self.known);
        let pages = keys.start / slots..keys.end.div_ceil(slots);
        if *sequence != task.sequence.index || pages.start < known.start || pages.end > known.end {
            let end = (pages.start + ENTRIES).min(task.keys.end.div_ceil(slots));
            (*sequence, *known) = (task.sequence.index, pages.start..end.max(pages.end));
            code.set(Var::Batch, [*sequence as i64]);
            code.set(Var::Key, known.clone().map(|page| (page * slots) as i64));
            let inner = known.len();
            code.run(operands.context, Extent { outer: 1, inner });
        }
        to.0[pages.len()].1 = 0;
        let entries = &code.result::<i64>(0)[pages.start - known.start..];
        for ((page, &entry), run) in pages.zip(entries).zip(&mut to.0) {
            let own = keys.start.max(page * slots)..keys.end.min((page + 1) * slots);
            let outer = usize::try_from(entry)
                .ok()
                .filter(|&n| n < operands.k.outers);
            let row = own.start - page * slots;
            *run = (outer.map(|outer| Place { outer, head, row }), own.len());
        }
    }
}

impl Located {
    #[inline(always)]
    pub fn runs(&self) -> impl Iterator<Item = (Option<Place>, usize)> {
        self.0.iter().copied().take_while(|run| run.1 > 0)
    }

    pub fn keys(&self) -> usize {
        self.runs().map(|run| run.1).sum()
    }

    /// Moves on to the same keys of another head.
    pub fn set_head(&mut self, head: usize) {
        let runs = self.0.iter_mut().take_while(|run| run.1 > 0);
        runs.flat_map(|run| &mut run.0)
            .for_each(|place| place.head = head);
    }

    /// Visits each key's number in the tile, and the offset of its row if it has one.
    #[inline(always)]
    pub fn for_each(&self, operand: &Operand, mut visit: impl FnMut(usize, Option<usize>)) {
        let mut key = 0;
        for (place, count) in self.runs() {
            let first = place.map(|place| operand.offset(place));
            for row in 0..count {
                visit(
                    key + row,
                    first.map(|first| first + row * operand.row_step()),
                );
            }
            key += count;
        }
    }
}

impl Default for Located {
    fn default() -> Located {
        // An empty run ends the list.
        Located(vec![(None, 0); SIDE + 1])
    }
}
