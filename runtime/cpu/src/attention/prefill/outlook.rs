//! Decides what the kernel for many rows prefetches during each tile.

use std::ops::Range;

use super::TILE_KEYS;
use crate::attention::closures::Closures;
use crate::attention::operands::Layout;
use crate::attention::prefetch::Prefetcher;
use crate::attention::schedule::Task;
use crate::attention::tiles::TileWalk;

/// So many keys before its last, a task starts to prefetch what its end needs.
const NEAR_KEYS: usize = 8 * TILE_KEYS;
/// The cache lines that are asked for at once when a task starts.
const FIRST_LINES: usize = 24;

/// One task's progress with its prefetches.
pub(super) struct Outlook<'a> {
    task: &'a Task<'a>,
    next_task: Option<&'a Task<'a>>,
    /// Those within any row's range.
    keys: Range<usize>,
    /// The rows of the next task that are needed at once.
    first_rows: usize,
    /// Those of the task that the one before it has prefetched, until its first tile.
    inherited_keys: Option<Range<usize>>,
    /// Whether the first tile is where the ranges start, so that a residual mask is unlikely to move
    /// the next task's.
    starts_with_range: bool,
    /// Those of the next task that are prefetched, once this one is near its end.
    bequeathed_keys: Option<Range<usize>>,
}

impl<'a> Outlook<'a> {
    pub fn new(
        task: &'a Task<'a>,
        next_task: Option<&'a Task<'a>>,
        keys: Range<usize>,
        first_rows: usize,
        inherited_keys: Range<usize>,
    ) -> Self {
        Outlook {
            task,
            next_task,
            keys,
            first_rows,
            inherited_keys: Some(inherited_keys),
            starts_with_range: false,
            bequeathed_keys: None,
        }
    }

    /// Lists what to prefetch during the walk's current tile, which has these `keys`.
    pub fn enter_tile(
        &mut self,
        keys: &Range<usize>,
        tiles: &TileWalk,
        closures: &mut Closures,
        prefetcher: &mut Prefetcher,
    ) {
        let inherited_keys = self.inherited_keys.take();
        if inherited_keys.is_some() {
            self.starts_with_range = keys.contains(&self.keys.start);
            prefetcher.clear();
        }
        prefetcher.drop_urgent();
        let is_near_end = self.keys.end <= keys.end + NEAR_KEYS || tiles.next().is_none();
        if is_near_end && self.bequeathed_keys.is_none() {
            self.bequeathed_keys = Some(self.push_ending(closures, prefetcher));
        }
        if let Some(next) = tiles.next() {
            prefetcher.push_keys_and_values(self.task, next);
        }
        if inherited_keys.is_some_and(|inherited| !inherited.contains(&(keys.end - 1))) {
            // Nothing has prefetched the first tile. Its keys arrive while the queries are packed.
            prefetcher.push_keys_and_values(self.task, tiles.current());
            prefetcher.advance(FIRST_LINES);
        }
    }

    /// The keys of the next task that have been prefetched.
    pub fn finish(self) -> Range<usize> {
        self.bequeathed_keys.unwrap_or_default()
    }

    /// Asks for the task's rows of the result, and for the start of the next task, whose keys it gives.
    fn push_ending(&self, closures: &mut Closures, prefetcher: &mut Prefetcher) -> Range<usize> {
        let operands = self.task.operands;
        let mut keys = 0..0;
        if let Some(next) = self.next_task {
            if self.starts_with_range && operands.kv_layout != Layout::Paged {
                keys = next.tile_at(closures.first_key(next), TILE_KEYS);
                for operand in [&operands.v, &operands.k] {
                    prefetcher.push_keys(next, operand, keys.clone());
                }
            }
            prefetcher.push_task_rows(next, &operands.q, 0..next.rows.len().min(self.first_rows));
        }
        if !operands.gives_scores() {
            prefetcher.push_task_rows(self.task, &operands.out, 0..self.task.rows.len());
        }
        prefetcher.move_to_background();
        keys
    }
}
