//! The kernel for a few rows, which is bound by memory.
//!
//! It reads K and V where they are stored, with the depth along the lanes, and prefetches each
//! product's operand during the product before it. Where a key's heads lie side by side, one task
//! takes several of them, so that it reads whole pages.

mod kernels;
mod layout;
mod pointers;
mod reader;
mod rows;

use attnc_ir::MAX_HEAD_DIM;

use self::kernels::{AddValues, Score, WeightRow};
use self::layout::{InterleavedRows, blocks_of_head, for_each_row};
use self::pointers::{Addresses, MAX_TILE_KEYS};
use self::reader::{ReadScratch, TileReader};
use super::closures::{Block, Closures};
use super::computed::{self, HeadRows, OperandReader, Staging};
use super::matrix::{Matrix, MatrixMut};
use super::operands::{KeyOperand, Operands};
use super::output::RowWriter;
use super::pages::TileRuns;
use super::prefetch::Prefetcher;
use super::rows::TaskRows;
use super::schedule::Task;
use super::spec::Spec;
use super::stage;
use super::sums::{RowSums, must_carry};
use super::tiles::{Coverage, KeyTile, TileCounts, TileSize, TileWalk};
use super::weighting::{LaneStats, RowMajorTile, Weighting};
use crate::buffer::{Buffer, try_filled};
use crate::code::{Context, MAX_AREA, full_register};
use crate::error::OutOfMemory;
use crate::level::Level;
use crate::simd::MAX_LANES;

/// The most rows in a task, over all its key heads.
pub(super) const MAX_ROWS: usize = 64;
const MIN_TILE_KEYS: usize = MAX_LANES;
/// The bytes that a tile of K should take where it is stored. Prefetches run that far ahead.
const TILE_BYTES: usize = 20 * 1024;
/// The most that a tile may take. Two tiles of K and two of V stay in the second-level cache.
const MAX_TILE_BYTES: usize = 128 * 1024;
/// The bytes that a head of a computed tile should take, to stay in the first-level cache.
const STAGED_BYTES: usize = 32 * 1024;

/// One worker's scratch.
pub(super) struct Decode {
    level: Level,
    weighting: &'static dyn Weighting,
    closures: Closures,
    tiles: TileWalk,
    prefetcher: Prefetcher,
    keys: TileReader,
    values: TileReader,
    query_reader: OperandReader,
    /// For computed rows: the queries, and then each head of K and of V in turn.
    staging: Staging,
    /// The most keys that it holds, if K or V needs it.
    staged_keys: Option<usize>,
    queries: InterleavedRows,
    /// A row for each of the task's, as long as a tile.
    scores: Buffer,
    /// A [`WeightRow`] for each of the task's rows.
    weights: Buffer,
    results: InterleavedRows,
    stats: Vec<LaneStats>,
}

impl Decode {
    pub fn new(spec: &Spec) -> Result<Decode, OutOfMemory> {
        let level = spec.level;
        let keys = TileReader::new(level, &spec.keys, spec.head_dim)?;
        let values = TileReader::new(level, &spec.values, spec.value_dim)?;
        let row_bytes = spec
            .keys
            .staged_row_bytes()
            .max(spec.values.staged_row_bytes());
        let staged_keys = STAGED_BYTES
            .checked_div(row_bytes)
            .map(|keys| keys.max(MIN_TILE_KEYS));
        let query_bytes = MAX_ROWS * spec.queries.staged_row_bytes();
        Ok(Decode {
            level,
            query_reader: OperandReader::new(&spec.queries)?,
            staging: Staging::new(query_bytes.max(staged_keys.unwrap_or(0) * row_bytes))?,
            staged_keys,
            weighting: spec.weighting,
            closures: Closures::new(&spec.row_major)?,
            tiles: TileWalk::new(spec, MAX_TILE_KEYS)?,
            prefetcher: Prefetcher::new(spec.level)?,
            queries: InterleavedRows::new(level, MAX_ROWS, keys.format)?,
            scores: full_register()?,
            weights: Buffer::new(MAX_ROWS * MAX_TILE_KEYS)?,
            results: InterleavedRows::new(level, MAX_ROWS, values.format)?,
            stats: try_filled(MAX_ROWS, LaneStats::EMPTY)?,
            keys,
            values,
        })
    }

    /// Whether it takes a sequence with so many rows for each key head. With more, the prefill
    /// kernel fills over half of its lanes.
    pub fn suits(operands: &Operands, rows: usize) -> bool {
        rows <= operands.context.level.lanes()
    }

    /// The key heads in a task of a sequence with so many rows for each.
    pub fn kv_heads_per_task(spec: &Spec, operands: &Operands, rows: usize) -> usize {
        let k = &operands.k;
        if !Decode::suits(operands, rows) || !spec.joins_heads {
            return 1;
        }
        let fit_the_cache = MAX_TILE_BYTES / (MIN_TILE_KEYS * k.row_bytes());
        let mut fit_the_rows = MAX_ROWS / rows;
        if spec.keys.is_staged() || spec.values.is_staged() {
            fit_the_rows = fit_the_rows.min(computed::MAX_ROWS / MIN_TILE_KEYS);
        }
        let tasks = k.heads.div_ceil(fit_the_cache.min(fit_the_rows));
        k.heads.div_ceil(tasks)
    }

    /// Call it once in each run, since the tensors may have changed.
    pub fn invalidate(&mut self, context: Context) {
        self.closures.invalidate(context);
        self.tiles.invalidate();
        self.query_reader.invalidate();
        self.keys.operand.invalidate();
        self.values.operand.invalidate();
    }

    /// Folds every visible tile of keys into the task's rows. The last product prefetches the start
    /// of the `next` task.
    pub fn run(&mut self, task: &Task, next: Option<&Task>, writer: &mut RowWriter) -> TileCounts {
        let tile_keys = self.tile_keys(task);
        self.begin(task, tile_keys);
        let addresses = &mut { Addresses::EMPTY };
        let gives_scores = task.operands.gives_scores();
        let mut multiplied = 0;
        while let Some(tile) = self.tiles.advance(task) {
            let Some(block) = self.visible_block(task, &tile, tile_keys) else {
                continue;
            };
            if gives_scores {
                self.prefetch_next_keys(task, next, tile_keys);
                self.write_scores(task, block, addresses, writer);
            } else {
                if must_carry(multiplied) {
                    self.for_each_sum(task, |_, sums| writer.carry(sums));
                    self.clear_sums(task);
                }
                self.prefetcher
                    .push_tile(task, &task.operands.v, self.tiles.current());
                self.score(task, &block, addresses);
                self.weigh(task, &block);
                self.prefetch_next_keys(task, next, tile_keys);
                self.add_values(task, addresses);
            }
            multiplied += 1;
        }
        if gives_scores {
            writer.finish_scores(task, &self.closures.rows, &(0..task.rows.len()));
        } else {
            self.for_each_sum(task, |rows, sums| writer.finish(task, rows, sums));
        }
        TileCounts::new(multiplied, task.keys.len().div_ceil(tile_keys))
    }

    /// Writes a tile of the result of `scores`.
    fn write_scores(
        &mut self,
        task: &Task,
        mut block: Block,
        addresses: &mut Addresses,
        writer: &mut RowWriter,
    ) {
        self.score(task, &block, addresses);
        let scores = Matrix::new(&self.scores, block.keys.len());
        block.keys.end = block.keys.start + self.tiles.current().keys();
        writer.write_scores(task, &self.closures.rows, &block, scores);
    }

    /// Multiplies the queries by the tile's keys, and applies the score and the mask.
    fn score(&mut self, task: &Task, block: &Block, addresses: &mut Addresses) {
        let Operands { context, scale, .. } = *task.operands;
        let pitch = block.keys.len();
        let tile = self.tiles.current();
        self.keys.operand.open(context, tile, task.kv_head_range());
        let pace = &mut self
            .prefetcher
            .spread_over(self.keys.ticks(task, tile.keys()));
        for head in heads(task, &task.operands.k, tile) {
            let scratch = ReadScratch {
                staging: &mut self.staging,
                addresses,
                pace,
            };
            self.keys.read(context, head, scratch, |keys, pace| {
                for rows in blocks_of_head(task, head.place) {
                    let queries = self.queries.block(&rows);
                    let scores = &mut self.scores[rows.start * pitch..rows.end * pitch];
                    let scores = MatrixMut::new(scores, pitch);
                    let product = Score {
                        queries,
                        keys,
                        scale,
                        scores,
                        pace,
                    };
                    product.multiply(self.level);
                }
            });
        }
        let scores = self.closures.apply(task, block, &mut self.scores);
        mask_outside_ranges(&self.closures.rows, block, tile.keys(), scores);
    }

    /// Turns the scores into weights, and rescales the earlier results to match them.
    fn weigh(&mut self, task: &Task, block: &Block) {
        let pitch = block.keys.len();
        let scores = &self.scores[..block.rows.len() * pitch];
        let keys = self.tiles.current().keys().next_multiple_of(MAX_LANES);
        self.closures.evaluate_weight(task, block, scores);
        let tile = RowMajorTile {
            keys,
            scores: Matrix::new(scores, pitch),
            weights: MatrixMut::new(&mut self.weights, MAX_TILE_KEYS),
        };
        let stats = &mut self.stats[block.rows.clone()];
        self.weighting.weigh_rows(self.level, tile, stats);
        if stats.iter().any(|stats| stats.rescale.is_some()) {
            self.results.rescale(task, |row| stats[row].rescale);
        }
        for row in block.rows.clone() {
            let weights = &mut self.weights[row * MAX_TILE_KEYS..][..keys];
            self.closures.apply_weight(self.level, row * pitch, weights);
        }
    }

    /// Multiplies the weights by the tile's values, and adds that to the results.
    fn add_values(&mut self, task: &Task, addresses: &mut Addresses) {
        let context = task.operands.context;
        let weights: &[WeightRow] = self.weights.as_chunks().0;
        let tile = self.tiles.current();
        self.values
            .operand
            .open(context, tile, task.kv_head_range());
        let pace = &mut self
            .prefetcher
            .spread_over(self.values.ticks(task, tile.keys()));
        for head in heads(task, &task.operands.v, tile) {
            let scratch = ReadScratch {
                staging: &mut self.staging,
                addresses,
                pace,
            };
            self.values.read(context, head, scratch, |values, pace| {
                for rows in blocks_of_head(task, head.place) {
                    let product = AddValues {
                        results: self.results.block_mut(&rows),
                        weights: &weights[rows],
                        values,
                        pace,
                    };
                    product.multiply(self.level);
                }
            });
        }
    }

    fn begin(&mut self, task: &Task, tile_keys: usize) {
        let count = task.rows.len();
        self.closures.begin(task, count);
        self.clear_sums(task);

        let rows = &self.closures.rows;
        let Operands { context, q, .. } = task.operands;
        let offsets = &mut [0; MAX_ROWS][..count];
        let index_of = |row| rows.index(task, row);
        let q = self
            .query_reader
            .queries(*context, q, index_of, offsets, &mut self.staging);
        // Zeros pad a row that is shorter than a vector, and the overlap of a longer one's last.
        let query = &mut [0.0; MAX_HEAD_DIM];
        self.queries.block_mut(&(0..count)).fill(0.0);
        for_each_row(task, |block, row| {
            stage::rows(
                self.level,
                q,
                [offsets[row]],
                MatrixMut::new(query, MAX_HEAD_DIM),
            );
            self.queries.set_row(block, row, query);
        });

        let size = TileSize {
            rows: count,
            keys: tile_keys,
        };
        self.tiles
            .begin(task, rows, rows.key_bounds(0..count).any_row, size);
    }

    /// All rows against a tile, unless the mask keeps none of that. A short tile is padded, so
    /// that the scores always have one pitch.
    fn visible_block(&mut self, task: &Task, tile: &KeyTile, tile_keys: usize) -> Option<Block> {
        let mut block = Block {
            rows: 0..task.rows.len(),
            keys: tile.keys.start..tile.keys.start + tile_keys,
            mask_offset: None,
            takes_shortcut: tile.takes_shortcut(0),
        };
        let mut coverage = tile.coverage(0);
        if coverage == Coverage::Partial {
            coverage = Coverage::of(self.closures.evaluate_mask(task, &block));
        }
        block.mask_offset = (coverage == Coverage::Partial).then_some(0);
        (coverage != Coverage::Empty).then_some(block)
    }

    fn prefetch_next_keys(&mut self, task: &Task, next_task: Option<&Task>, tile_keys: usize) {
        let keys = &task.operands.k;
        if let Some(tile) = self.tiles.next() {
            self.prefetcher.push_tile(task, keys, tile);
        } else if let Some(next) = next_task {
            let first_tile = next.tile_at(self.closures.first_key(next), tile_keys);
            self.prefetcher.push_keys(next, keys, first_tile);
        }
    }

    /// The keys in each of a task's tiles: a power of two.
    fn tile_keys(&self, task: &Task) -> usize {
        let k = &task.operands.k;
        let stored = k.worth_prefetching().next().unwrap_or(k);
        let fit_the_cache = TILE_BYTES / (task.kv_heads() * stored.row_bytes().min(k.row_bytes()));
        let mut keys = fit_the_cache.min(MAX_AREA / task.rows.len());
        if let Some(staged_keys) = self.staged_keys {
            keys = keys
                .min(staged_keys)
                .min(computed::MAX_ROWS / task.kv_heads());
        }
        1 << keys.clamp(MIN_TILE_KEYS, MAX_TILE_KEYS).ilog2()
    }

    fn clear_sums(&mut self, task: &Task) {
        self.results.block_mut(&(0..task.rows.len())).fill(0.0);
        self.stats[..task.rows.len()].fill(LaneStats::EMPTY);
    }

    /// Visits a copy of each row's sums.
    fn for_each_sum(&self, task: &Task, mut visit: impl FnMut(&TaskRows, RowSums)) {
        let values = &mut [0.0; MAX_HEAD_DIM];
        for_each_row(task, |block, row| {
            self.results.get_row(block, row, values);
            let sums = RowSums {
                first_row: row,
                stats: &[self.stats[row].row()],
                values: MatrixMut::new(values, MAX_HEAD_DIM),
            };
            visit(&self.closures.rows, sums);
        });
    }
}

/// A tile of K or V for each of a task's key heads.
fn heads<'a>(
    task: &Task,
    operand: &'a KeyOperand,
    tile: &'a TileRuns,
) -> impl Iterator<Item = HeadRows<'a>> + use<'a> {
    let numbered = task.kv_head_range().enumerate();
    numbered.map(move |(place, head)| HeadRows {
        operand,
        tile,
        head,
        place,
    })
}

/// Sets to `-inf` the scores outside each row's range, and those that pad the tile's `real_keys`
/// to whole vectors.
fn mask_outside_ranges(rows: &TaskRows, block: &Block, real_keys: usize, scores: &mut [f32]) {
    let padded = real_keys.next_multiple_of(MAX_LANES);
    let column = |key: usize| key.saturating_sub(block.keys.start).min(real_keys);
    for row in block.rows.clone() {
        let kept = column(rows.first_key[row])..column(rows.end_key[row]);
        if kept != (0..padded) {
            let scores = &mut scores[row * block.keys.len()..][..padded];
            scores[..kept.start].fill(f32::NEG_INFINITY);
            scores[kept.end..].fill(f32::NEG_INFINITY);
        }
    }
}
