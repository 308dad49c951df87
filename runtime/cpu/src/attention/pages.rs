//! Where a tile's keys and values are, by way of the page table if there is one.

use std::ops::Range;

use attnc_ir::Var;

use super::computed::{GatherCode, Gathers};
use super::operands::{Operand, RowIndex};
use super::schedule::Task;
use super::spec::Spec;
use crate::buffer::try_with_capacity;
use crate::code::{Extent, Interpreter};
use crate::error::OutOfMemory;

/// The entries of a page table that are read at a time, if a tile has fewer.
const ENTRIES_PER_READ: usize = 64;

/// Reads a page table, some entries at a time, and finds the rows that K and V gather.
pub(super) struct PageTable {
    /// Absent if the keys are not paged.
    lookup: Option<Interpreter>,
    gathers: Option<Gathers>,
    /// The sequence whose entries `lookup` holds.
    cached_sequence: usize,
    /// Which of its entries they are.
    cached_pages: Range<usize>,
}

/// A tile's keys, as runs of consecutive rows of K and V.
pub(super) struct KeyRuns {
    runs: Vec<KeyRun>,
    keys: usize,
}

#[derive(Clone, Copy)]
pub(super) struct KeyRun {
    /// The page or the sequence. A page outside the pool has none.
    pub outer: Option<usize>,
    pub first_row: usize,
    pub len: usize,
}

/// Where a tile's rows are: first in K and V themselves, and then in each gathered source.
pub(super) struct TileRuns(Vec<KeyRuns>);

/// A tile of K or of V, for one head.
#[derive(Clone, Copy)]
pub(super) struct TileRows<'a> {
    pub operand: &'a Operand,
    head: usize,
    runs: &'a KeyRuns,
}

/// Consecutive rows of an operand.
#[derive(Clone, Copy)]
pub(super) struct RowRun {
    /// The position of the first element, unless the rows' page is absent.
    pub offset: Option<usize>,
    pub len: usize,
}

impl PageTable {
    pub fn new(spec: &Spec) -> Result<PageTable, OutOfMemory> {
        Ok(PageTable {
            lookup: Interpreter::optional(&spec.page)?,
            gathers: spec.gathers.as_ref().map(Gathers::new).transpose()?,
            cached_sequence: 0,
            cached_pages: 0..0,
        })
    }

    /// See [`Interpreter::invalidate`].
    pub fn invalidate(&mut self) {
        self.lookup.iter_mut().for_each(Interpreter::invalidate);
        self.gathers.iter_mut().for_each(Gathers::invalidate);
        self.cached_pages = 0..0;
    }

    /// Finds a tile's keys.
    pub fn locate(&mut self, task: &Task, keys: Range<usize>, to: &mut TileRuns) {
        let (own, gathered) = to.0.split_at_mut(1);
        self.locate_own(task, keys, &mut own[0]);
        if let Some(gathers) = &mut self.gathers {
            let operands = task.operands;
            let sources = operands.k.sources().iter().chain(operands.v.sources());
            let sources = sources.filter(|source| source.runs > 0);
            gathers.locate(operands.context, task.kv_head, &own[0], sources, gathered);
        }
    }

    fn locate_own(&mut self, task: &Task, keys: Range<usize>, to: &mut KeyRuns) {
        let operands = task.operands;
        let sequence = task.sequence.index;
        to.clear();
        let Some(lookup) = &mut self.lookup else {
            to.push(KeyRun {
                outer: Some(operands.kv_layout.outer(sequence)),
                first_row: task.sequence.kv_start + keys.start,
                len: keys.len(),
            });
            return;
        };

        let page_size = operands.k.rows;
        let pages = keys.start / page_size..keys.end.div_ceil(page_size);
        let cached = self.cached_sequence == sequence
            && self.cached_pages.start <= pages.start
            && pages.end <= self.cached_pages.end;
        if !cached {
            let read_ahead =
                (pages.start + ENTRIES_PER_READ).min(task.keys.end.div_ceil(page_size));
            self.cached_sequence = sequence;
            self.cached_pages = pages.start..pages.end.max(read_ahead);
            let first_keys = self.cached_pages.clone().map(|page| page * page_size);
            lookup.set(Var::Batch, [sequence as i64]);
            lookup.set(Var::Key, first_keys.map(|key| key as i64));
            lookup.run(operands.context, Extent::row(self.cached_pages.len()));
        }

        let entries = &lookup.result::<i64>(0)[pages.start - self.cached_pages.start..];
        let pool = 0..operands.k.outers as i64;
        for (page, entry) in pages.zip(entries) {
            let page_start = page * page_size;
            let own = keys.start.max(page_start)..keys.end.min(page_start + page_size);
            to.push(KeyRun {
                outer: pool.contains(entry).then_some(*entry as usize),
                first_row: own.start - page_start,
                len: own.len(),
            });
        }
    }
}

impl TileRuns {
    pub fn new(spec: &Spec, max_keys: usize) -> Result<TileRuns, OutOfMemory> {
        let gathered = spec.gathers.as_ref().map_or(0, GatherCode::count);
        let lists = (0..=gathered).map(|_| KeyRuns::new(max_keys));
        lists.collect::<Result<_, _>>().map(TileRuns)
    }

    pub fn own(&self) -> &KeyRuns {
        &self.0[0]
    }

    pub fn keys(&self) -> usize {
        self.own().keys
    }

    /// The tile's rows of a source.
    #[inline]
    pub fn rows<'a>(&'a self, source: &'a Operand, head: usize) -> TileRows<'a> {
        self.0[source.runs].rows(source, head)
    }
}

impl KeyRuns {
    /// It has room for pages of one key, so that a run never allocates.
    pub fn new(max_keys: usize) -> Result<KeyRuns, OutOfMemory> {
        Ok(KeyRuns {
            runs: try_with_capacity(max_keys as u64)?,
            keys: 0,
        })
    }

    pub fn keys(&self) -> usize {
        self.keys
    }

    pub fn runs(&self) -> &[KeyRun] {
        &self.runs
    }

    pub fn clear(&mut self) {
        self.runs.clear();
        self.keys = 0;
    }

    pub fn push(&mut self, run: KeyRun) {
        self.keys += run.len;
        self.runs.push(run);
    }

    /// Adds a key to the last run.
    pub fn lengthen(&mut self) {
        self.keys += 1;
        self.runs.last_mut().expect("there is a run").len += 1;
    }

    pub fn rows<'a>(&'a self, operand: &'a Operand, head: usize) -> TileRows<'a> {
        TileRows {
            operand,
            head,
            runs: self,
        }
    }
}

impl TileRows<'_> {
    pub fn keys(self) -> usize {
        self.runs.keys
    }

    #[inline(always)]
    pub fn runs(self) -> impl DoubleEndedIterator<Item = RowRun> {
        self.runs.runs.iter().map(move |run| {
            let first = run.outer.map(|outer| RowIndex {
                outer,
                head: self.head,
                row: run.first_row,
            });
            RowRun {
                offset: first.map(|first| self.operand.offset(first)),
                len: run.len,
            }
        })
    }

    /// Visits each key's number in the tile, and the position of its row unless that is absent.
    #[inline(always)]
    pub fn for_each(self, mut visit: impl FnMut(usize, Option<usize>)) {
        let stride = self.operand.row_stride;
        let mut first_key = 0;
        for run in self.runs() {
            for row in 0..run.len {
                visit(
                    first_key + row,
                    run.offset.map(|first| first + row * stride),
                );
            }
            first_key += run.len;
        }
    }
}
