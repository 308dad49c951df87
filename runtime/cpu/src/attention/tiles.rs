//! Walks the tiles of keys that the mask may keep something of.
//!
//! A task's rows are cut into *strips*. The compiler's tile tests run on all strips against a
//! *window* of many tiles at once.

use std::ops::Range;

use attnc_ir::Var;

use super::pages::{PageTable, TileRuns};
use super::rows::TaskRows;
use super::schedule::Task;
use super::spec::{Spec, TileTestCode};
use crate::code::{Context, Extent, Interpreter, MAX_AREA, MAX_SIDE};
use crate::error::OutOfMemory;

/// The tiles in a window.
const WINDOW_TILES: usize = 64;
/// With this many strips, a window's tests fill the bytecode's largest rectangle.
pub(super) const MAX_STRIPS: usize = MAX_AREA / WINDOW_TILES;

/// A set of strips, as bits.
type StripSet = u32;
const _: () = assert!(MAX_STRIPS <= StripSet::BITS as usize);

/// How much of an attention was skipped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TileCounts {
    /// The tiles that were never multiplied.
    pub skipped: u64,
    /// All tiles.
    pub all: u64,
}

/// How much of a tile the residual mask keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Coverage {
    Empty,
    /// From the tile tests, this means that they cannot tell.
    Partial,
    Full,
}

/// The rows in a strip, and the keys in a tile.
#[derive(Clone, Copy, Default)]
pub(super) struct TileSize {
    pub rows: usize,
    pub keys: usize,
}

/// A tile's keys, and what the tile tests say of each strip.
pub(super) struct KeyTile {
    pub keys: Range<usize>,
    may_keep: StripSet,
    must_keep: StripSet,
    takes_shortcut: StripSet,
}

/// Gives a task's tiles in order. It looks one tile ahead, so that a kernel can prefetch.
pub(super) struct TileWalk {
    search: TileSearch,
    pages: PageTable,
    current_runs: TileRuns,
    next: Option<KeyTile>,
    next_runs: TileRuns,
}

/// Finds the tiles that are not empty for every strip.
struct TileSearch {
    tests: Option<TileTests>,
    size: TileSize,
    strips: usize,
    /// The keys after the window.
    untested: Range<usize>,
    /// The window's keys that have not been given out.
    window: Range<usize>,
    /// The number in the window of their first tile.
    tile: usize,
    may_keep: [StripSet; WINDOW_TILES],
    must_keep: [StripSet; WINDOW_TILES],
    takes_shortcut: [StripSet; WINDOW_TILES],
}

/// One worker's interpreters for a [`TileTestCode`].
struct TileTests {
    tiles: Interpreter,
    has_shortcut: bool,
    next_key: Interpreter,
}

impl TileWalk {
    pub fn new(spec: &Spec, max_tile_keys: usize) -> Result<TileWalk, OutOfMemory> {
        let search = TileSearch {
            tests: spec.tile_tests.as_ref().map(TileTests::new).transpose()?,
            size: TileSize::default(),
            strips: 0,
            untested: 0..0,
            window: 0..0,
            tile: 0,
            // Without tests these stay as they are, and every tile is full.
            may_keep: [StripSet::MAX; WINDOW_TILES],
            must_keep: [StripSet::MAX; WINDOW_TILES],
            takes_shortcut: [0; WINDOW_TILES],
        };
        Ok(TileWalk {
            search,
            pages: PageTable::new(spec)?,
            current_runs: TileRuns::new(spec, max_tile_keys)?,
            next: None,
            next_runs: TileRuns::new(spec, max_tile_keys)?,
        })
    }

    /// See [`Interpreter::invalidate`].
    pub fn invalidate(&mut self) {
        self.pages.invalidate();
        if let Some(tests) = &mut self.search.tests {
            tests.tiles.invalidate();
            tests.next_key.invalidate();
        }
    }

    /// Starts on `keys`. Tiles end on multiples of their size.
    pub fn begin(&mut self, task: &Task, rows: &TaskRows, keys: Range<usize>, size: TileSize) {
        self.search.begin(task, rows, keys, size);
        self.look_ahead(task);
    }

    /// Moves on to the next tile.
    pub fn advance(&mut self, task: &Task) -> Option<KeyTile> {
        let tile = self.next.take()?;
        std::mem::swap(&mut self.current_runs, &mut self.next_runs);
        self.look_ahead(task);
        Some(tile)
    }

    /// Where the keys are of the tile that [`TileWalk::advance`] last gave.
    pub fn current(&self) -> &TileRuns {
        &self.current_runs
    }

    /// Where the keys are of the tile that it will give next.
    pub fn next(&self) -> Option<&TileRuns> {
        self.next.as_ref().map(|_| &self.next_runs)
    }

    fn look_ahead(&mut self, task: &Task) {
        self.next = self.search.next(task.operands.context);
        if let Some(tile) = &self.next {
            self.pages
                .locate(task, tile.keys.clone(), &mut self.next_runs);
        }
    }
}

impl TileSearch {
    fn begin(&mut self, task: &Task, rows: &TaskRows, keys: Range<usize>, size: TileSize) {
        self.size = size;
        self.strips = task.rows.len().div_ceil(size.rows);
        self.untested = keys;
        self.window = 0..0;
        if let Some(tests) = &mut self.tests {
            set_strips(&mut tests.tiles, task, rows, size.rows);
            // The next key is sought for all rows together, as one strip.
            set_strips(&mut tests.next_key, task, rows, MAX_SIDE);
        }
    }

    fn next(&mut self, context: Context) -> Option<KeyTile> {
        loop {
            if self.window.is_empty() {
                self.skip_masked_keys(context);
                if self.untested.is_empty() {
                    return None;
                }
                self.test_window(context);
            }
            let start = self.window.start;
            let end = (start + 1).next_multiple_of(self.size.keys);
            let tile = KeyTile {
                keys: start..end.min(self.window.end),
                may_keep: self.may_keep[self.tile],
                must_keep: self.must_keep[self.tile],
                takes_shortcut: self.takes_shortcut[self.tile],
            };
            self.window.start = tile.keys.end;
            self.tile += 1;
            if tile.may_keep != 0 {
                return Some(tile);
            }
        }
    }

    /// Jumps to the tile of the next key that any row may keep.
    fn skip_masked_keys(&mut self, context: Context) {
        if let Some(tests) = &mut self.tests
            && !self.untested.is_empty()
        {
            let code = &mut tests.next_key;
            code.set(Var::FirstKey, [self.untested.start as i64]);
            code.run(context, Extent::ONE);
            let next_key = code.result::<i64>(0)[0].max(0) as usize;
            let tile_start = next_key - next_key % self.size.keys;
            self.untested.start = self.untested.start.max(tile_start);
        }
    }

    /// Takes a window from the untested keys, and runs the tests on it.
    fn test_window(&mut self, context: Context) {
        let Range { start, end } = self.untested;
        let width = self.size.keys;
        let first_tile = start / width;
        let tiles = first_tile..end.div_ceil(width).min(first_tile + WINDOW_TILES);
        self.window = start..end.min(tiles.end * width);
        self.untested.start = self.window.end;
        self.tile = 0;

        let Some(tests) = &mut self.tests else { return };
        let code = &mut tests.tiles;
        let first_key = |tile: usize| start.max(tile * width) as i64;
        let last_key = |tile: usize| end.min((tile + 1) * width) as i64 - 1;
        code.set(Var::FirstKey, tiles.clone().map(first_key));
        code.set(Var::LastKey, tiles.clone().map(last_key));
        let extent = Extent {
            outer: self.strips,
            inner: tiles.len(),
        };
        code.run(context, extent);
        collect_strips(code.result(0), &mut self.may_keep[..tiles.len()]);
        collect_strips(code.result(1), &mut self.must_keep[..tiles.len()]);
        if tests.has_shortcut {
            collect_strips(code.result(2), &mut self.takes_shortcut[..tiles.len()]);
        }
    }
}

impl TileTests {
    fn new(code: &TileTestCode) -> Result<TileTests, OutOfMemory> {
        Ok(TileTests {
            tiles: Interpreter::new(&code.tiles)?,
            has_shortcut: code.has_shortcut,
            next_key: Interpreter::new(&code.next_key)?,
        })
    }
}

/// Gives a tile test the bounds of each strip's heads and queries.
fn set_strips(code: &mut Interpreter, task: &Task, rows: &TaskRows, strip_rows: usize) {
    task.sequence.set_variables(code);
    let heads = rows.head[..task.rows.len()].chunks(strip_rows);
    let queries = rows.query[..task.rows.len()].chunks(strip_rows);
    let min = |strip: &[i64]| strip.iter().min().copied();
    let max = |strip: &[i64]| strip.iter().max().copied();
    code.set(Var::FirstHead, heads.clone().filter_map(min));
    code.set(Var::LastHead, heads.filter_map(max));
    code.set(Var::FirstQuery, queries.clone().filter_map(min));
    code.set(Var::LastQuery, queries.filter_map(max));
}

/// Turns a test's results, which have a row for each strip, into a set for each tile.
fn collect_strips(passed: &[u32], tiles: &mut [StripSet]) {
    tiles.fill(0);
    for strip in passed.chunks(tiles.len()).rev() {
        for (set, &passed) in tiles.iter_mut().zip(strip) {
            *set = *set << 1 | passed;
        }
    }
}

impl KeyTile {
    pub fn takes_shortcut(&self, strip: usize) -> bool {
        self.takes_shortcut >> strip & 1 != 0
    }

    pub fn coverage(&self, strip: usize) -> Coverage {
        if self.may_keep >> strip & 1 == 0 {
            Coverage::Empty
        } else if self.must_keep >> strip & 1 == 0 {
            Coverage::Partial
        } else {
            Coverage::Full
        }
    }
}

impl Coverage {
    /// Of a mask's elements, each 0 or 1.
    #[inline(always)]
    pub fn of(mask: &[u32]) -> Coverage {
        let mut any = 0;
        let mut all = 1;
        for &keep in mask {
            any |= keep;
            all &= keep;
        }
        if any == 0 {
            Coverage::Empty
        } else if all == 0 {
            Coverage::Partial
        } else {
            Coverage::Full
        }
    }
}

impl TileCounts {
    pub(super) fn new(multiplied: usize, all: usize) -> TileCounts {
        TileCounts {
            skipped: (all - multiplied) as u64,
            all: all as u64,
        }
    }
}
