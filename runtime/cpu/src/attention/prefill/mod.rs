//! The kernel for many rows, which is bound by multiply-adds.
//!
//! Rows lie along the lanes, in strips of two vectors, so a strip's queries, scores and results
//! are column-major. Queries are transposed once for a task, and keys and values never: the
//! products broadcast their elements. Keys are taken in the granules that the product needs, and
//! neighbouring strips that see the same keys are multiplied together.

pub(super) mod blocks;
pub(super) mod gemm;
mod outlook;
pub(super) mod panel;
pub(super) mod product;
pub(super) mod range_mask;
mod registers;
#[cfg(target_arch = "x86_64")]
mod squares;
mod strips;
mod words;

use std::ops::Range;

use self::blocks::Blocking;
use self::gemm::{Gemm, GemmKind};
use self::outlook::Outlook;
use self::panel::Panel;
use self::product::Product;
use self::strips::{StripShape, Strips};
use super::closures::{Block, Closures};
use super::computed::{HeadRows, OperandCode, OperandReader, Staging};
use super::matrix::{Matrix, MatrixMut};
use super::operands::KeyOperand;
use super::output::RowWriter;
use super::pages::{TileRows, TileRuns};
use super::prefetch::Prefetcher;
use super::rows::KeyBounds;
use super::schedule::Task;
use super::spec::Spec;
use super::stage;
use super::sums::must_carry;
use super::tiles::{KeyTile, MAX_STRIPS, TileCounts, TileSize, TileWalk};
use super::weighting::{MAX_STRIP_ROWS, Weighting};
use crate::buffer::Buffer;
use crate::code::{Context, full_register};
use crate::error::OutOfMemory;
use crate::level::Level;
use crate::simd::MAX_LANES;

/// The keys in a tile.
pub(super) const TILE_KEYS: usize = 64;

/// One worker's scratch.
pub(super) struct Prefill {
    level: Level,
    product: Box<dyn Product>,
    weighting: &'static dyn Weighting,
    closures: Closures,
    tiles: TileWalk,
    blocking: Blocking,
    prefetcher: Prefetcher,
    strips: Strips,
    /// For each strip.
    key_bounds: [KeyBounds; MAX_STRIPS],
    keys: TileOperand,
    values: TileOperand,
    /// The scores of the blocks at hand, which become their weights.
    scores: [Buffer; 2],
    /// For `scores`: the same, row-major.
    transposed: Buffer,
    /// The keys that the last task has prefetched for the one that follows it.
    prefetched_keys: Range<usize>,
}

/// K or V, on its way to a product.
struct TileOperand {
    reader: OperandReader,
    staging: Staging,
    panel: Panel,
    /// Whether the panel has the tile at hand.
    is_packed: bool,
}

impl Prefill {
    pub fn new(spec: &Spec) -> Result<Prefill, OutOfMemory> {
        let product = product::choose(spec);
        let shape = StripShape::new(spec, &*product);
        let key_panel = Panel::new(shape.query_columns, 1)?;
        let value_panel = Panel::new(shape.result_columns, product.elements_per_word())?;
        let mut closures = Closures::new(&spec.column_major)?;
        closures.defer_prefetches();
        Ok(Prefill {
            level: spec.level,
            weighting: spec.weighting,
            closures,
            tiles: TileWalk::new(spec, TILE_KEYS)?,
            blocking: Blocking {
                strip_rows: shape.rows,
                granule: product.granule(),
            },
            prefetcher: Prefetcher::new(spec.level)?,
            strips: Strips::new(spec, shape)?,
            key_bounds: Default::default(),
            keys: TileOperand::new(&spec.keys, key_panel)?,
            values: TileOperand::new(&spec.values, value_panel)?,
            transposed: Buffer::new(TILE_KEYS * shape.rows)?,
            prefetched_keys: 0..0,
            scores: [full_register()?, full_register()?],
            product,
        })
    }

    /// The most rows in a task: a power of two.
    pub fn max_rows(spec: &Spec) -> usize {
        StripShape::new(spec, &*product::choose(spec)).max_task_rows()
    }

    pub fn strip_rows(&self) -> usize {
        self.strips.shape.rows
    }

    /// Call it once in each run, since the tensors may have changed.
    pub fn invalidate(&mut self, context: Context) {
        self.closures.invalidate(context);
        self.tiles.invalidate();
        self.strips.invalidate();
        self.keys.reader.invalidate();
        self.values.reader.invalidate();
    }

    /// Folds every visible tile of keys into each strip of the task's rows. The last tiles' products
    /// prefetch the start of the `next` task.
    pub fn run(&mut self, task: &Task, next: Option<&Task>, writer: &mut RowWriter) -> TileCounts {
        let strips = task.rows.len().div_ceil(self.strips.shape.rows);
        self.begin(task, strips);
        self.product.enter();
        let mut outlook = Outlook::new(
            task,
            next,
            KeyBounds::any_of(&self.key_bounds[..strips]),
            2 * self.strips.shape.rows,
            self.prefetched_keys.clone(),
        );
        let mut multiplied = 0;
        while let Some(tile) = self.tiles.advance(task) {
            outlook.enter_tile(
                &tile.keys,
                &self.tiles,
                &mut self.closures,
                &mut self.prefetcher,
            );
            self.keys.is_packed = false;
            self.values.is_packed = false;
            for first in (0..strips).step_by(2) {
                let bounds = &self.key_bounds[..strips];
                let closures = &mut self.closures;
                let neighbours = self
                    .blocking
                    .neighbours(closures, task, &tile, first, bounds);
                for blocks in neighbours.groups() {
                    self.run_blocks(task, &tile, blocks, writer);
                    multiplied += blocks.len();
                }
            }
        }
        self.prefetched_keys = outlook.finish();
        self.product.leave();
        for strip in 0..strips {
            let rows = &self.closures.rows;
            if task.operands.gives_scores() {
                writer.finish_scores(task, rows, &self.strips.shape.rows_of(strip));
            } else {
                writer.finish(task, rows, self.strips.sums(task, strip));
            }
        }
        TileCounts::new(multiplied, strips * task.keys.len().div_ceil(TILE_KEYS))
    }

    /// The blocks are those of neighbouring strips, and have the same keys.
    fn run_blocks(
        &mut self,
        task: &Task,
        tile: &KeyTile,
        blocks: &[Block],
        writer: &mut RowWriter,
    ) {
        for block in blocks {
            self.prepare_strip(task, block.strip(), writer);
        }
        if task.operands.gives_scores() {
            self.write_scores(task, tile, blocks, writer);
        } else {
            self.score(task, tile, blocks);
            self.add_values(task, tile, blocks);
        }
    }

    /// Multiplies the blocks' queries by their packed keys, and applies the score and the mask.
    fn score(&mut self, task: &Task, tile: &KeyTile, blocks: &[Block]) {
        if let Some((keys, panel)) =
            self.keys
                .read_once(task, &task.operands.k, self.tiles.current())
        {
            self.product.pack_keys(self.level, keys, panel);
        }
        let scale = task.operands.scale;
        let keys = self
            .keys
            .panel
            .rows_from(blocks[0].keys.start - tile.keys.start);
        let gemms = blocks
            .iter()
            .zip(&mut self.scores)
            .map(|(block, scores)| Gemm {
                kind: GemmKind::Scores { scale },
                panel: keys,
                strip: self.strips.queries(block.strip()),
                result: &mut scores[..block.area()],
                shared: self.key_bounds[block.strip()].shared_of(&block.keys),
            });
        self.product
            .run_all(self.level, gemms, &mut self.prefetcher);

        for (block, scores) in blocks.iter().zip(&mut self.scores) {
            let scores = self.closures.apply(task, block, scores);
            let key_bounds = &self.key_bounds[block.strip()];
            range_mask::apply(self.level, &self.closures.rows, key_bounds, block, scores);
        }
        let is_last_tile = self.tiles.next().is_none();
        self.closures.take_prefetches(|range| {
            if !is_last_tile {
                self.prefetcher.push(range);
            }
        });
    }

    /// Turns the scores into weights, and adds the weighted values to the strips' sums.
    fn add_values(&mut self, task: &Task, tile: &KeyTile, blocks: &[Block]) {
        let mut rescales = [[0.0; MAX_STRIP_ROWS]; 2];
        for ((block, scores), rescale) in blocks.iter().zip(&mut self.scores).zip(&mut rescales) {
            let scores = &mut scores[..block.area()];
            self.closures.evaluate_weight(task, block, scores);
            let stats = self.strips.stats(block.strip());
            *rescale = self.weighting.weigh_strip(self.level, scores, stats);
            self.closures.apply_weight(self.level, 0, scores);
        }

        // The later this is, the more time its prefetches have had.
        if let Some((values, panel)) =
            self.values
                .read_once(task, &task.operands.v, self.tiles.current())
        {
            self.product.pack_values(self.level, values, panel);
        }
        // The keys that only complete a granule may have no rows of values.
        let block = &blocks[0];
        let real_keys = block.keys.end.min(tile.keys.end) - block.keys.start;
        let words = self.product.steps(real_keys) * block.rows.len();
        let values = self
            .values
            .panel
            .rows_from(block.keys.start - tile.keys.start);
        let shared = self.key_bounds[block.strip()].shared_of(&block.keys);
        let per_step = self.product.elements_per_word();
        let weights = self.scores[..blocks.len()].iter_mut().zip(&rescales);
        let results = self.strips.results_from(block.strip());
        let gemms = weights
            .zip(results)
            .map(|((scores, rescale), result)| Gemm {
                result,
                shared: shared.start / per_step..shared.end / per_step,
                kind: GemmKind::Values { rescale },
                panel: values,
                strip: &self
                    .product
                    .pack_weights(self.level, &mut scores[..block.area()])[..words],
            });
        self.product
            .run_all(self.level, gemms, &mut self.prefetcher);
    }

    /// Writes blocks of the result of `scores`, whose memory is prefetched during the product.
    fn write_scores(
        &mut self,
        task: &Task,
        tile: &KeyTile,
        blocks: &[Block],
        writer: &mut RowWriter,
    ) {
        let out = &task.operands.out;
        for block in blocks {
            for row in block.rows.start..block.rows.end.min(task.rows.len()) {
                let offset = out.offset(self.closures.rows.index(task, row));
                self.prefetcher
                    .push_elements(out, offset + block.keys.start..offset + block.keys.end);
            }
        }
        self.score(task, tile, blocks);
        for (block, scores) in blocks.iter().zip(&self.scores) {
            let pitch = block.keys.len().next_multiple_of(MAX_LANES);
            stage::transpose(
                self.level,
                Matrix::new(scores, block.rows.len()),
                MatrixMut::new(&mut self.transposed, pitch),
            );
            let scores = Matrix::new(&self.transposed, pitch);
            writer.write_scores(task, &self.closures.rows, block, scores);
        }
    }

    fn begin(&mut self, task: &Task, strips: usize) {
        let shape = self.strips.shape;
        self.strips.begin();
        self.closures.begin(task, strips * shape.rows);
        let rows = &self.closures.rows;
        for strip in 0..strips {
            self.key_bounds[strip] = rows.strip_bounds(shape.rows_of(strip), task.rows.len());
        }
        // The keys that complete a strip's granules are read even if no other strip sees them. Else
        // an infinite value there would give bits that depend on how the rows are cut into tasks.
        let keys = self
            .blocking
            .widen(KeyBounds::any_of(&self.key_bounds[..strips]));
        let size = TileSize {
            rows: shape.rows,
            keys: TILE_KEYS,
        };
        self.tiles
            .begin(task, rows, keys.start..keys.end.min(task.keys.end), size);
    }

    /// Gets a strip ready for one more tile. Its queries wait for its first tile, so that they can
    /// be prefetched during the products of the strips before it.
    fn prepare_strip(&mut self, task: &Task, strip: usize, writer: &mut RowWriter) {
        let tiles = self.strips.tiles_summed(strip);
        if tiles == 0 {
            let later = self.strips.shape.rows_of(strip + 2);
            let later = later.start..later.end.min(task.rows.len());
            self.prefetcher
                .push_task_rows(task, &task.operands.q, later);
            self.strips
                .load_queries(&*self.product, task, &self.closures.rows, strip);
            self.strips.clear_sums(strip);
        } else if must_carry(tiles) && !task.operands.gives_scores() {
            writer.carry(self.strips.sums(task, strip));
            self.strips.clear_sums(strip);
        }
        self.strips.count_tile(strip);
    }
}

impl TileOperand {
    fn new(code: &OperandCode, panel: Panel) -> Result<TileOperand, OutOfMemory> {
        Ok(TileOperand {
            reader: OperandReader::new(code)?,
            staging: Staging::new(TILE_KEYS * code.staged_row_bytes())?,
            panel,
            is_packed: false,
        })
    }

    /// A tile's rows, and the panel to pack them into, unless it has them.
    fn read_once<'a>(
        &'a mut self,
        task: &Task,
        operand: &'a KeyOperand,
        tile: &'a TileRuns,
    ) -> Option<(TileRows<'a>, &'a mut Panel)> {
        if std::mem::replace(&mut self.is_packed, true) {
            return None;
        }
        let context = task.operands.context;
        let head = task.kv_head;
        self.reader.open(context, tile, head..head + 1);
        let rows = HeadRows {
            operand,
            tile,
            head,
            place: 0,
        };
        let rows = self
            .reader
            .keys(context, rows, &mut self.staging, &mut || {});
        Some((rows, &mut self.panel))
    }
}
