//! One task of a backward pass.
//!
//! As in the forward kernel, rows lie along the lanes in strips, which gives the scores, the
//! weights' gradients and `d_q`. For `d_k` and `d_v` the depth takes the lanes, and the products
//! broadcast the elements of those same blocks, so no block is ever transposed.

use std::ops::Range;

use attnc_ir::{Backward, PairGradient};

use super::Gradients;
use super::multiplier::{Multiplier, Part};
use super::order::{Earlier, Turn};
use super::pair_sums::{PairSumCode, PairSums};
use super::pairs::{self, Pairs, RowTerms, SlopeCode};
use super::strips::Strips;
use super::tile::{self, BAND_WORDS, Band, KeyGradient, Panels};
use crate::attention::closures::{Block, Closures};
use crate::attention::prefetch::Prefetcher;
use crate::attention::prefill::blocks::Blocking;
use crate::attention::prefill::gemm::GemmKind;
use crate::attention::prefill::{TILE_KEYS, range_mask};
use crate::attention::rows::KeyBounds;
use crate::attention::schedule::Task;
use crate::attention::spec::Spec;
use crate::attention::tiles::{KeyTile, MAX_STRIPS, TileCounts, TileSize, TileWalk};
use crate::buffer::Buffer;
use crate::code::{Arms, Context, full_register};
use crate::error::OutOfMemory;

/// A task, and what it shares with others.
#[derive(Clone, Copy)]
pub(super) struct Work<'a> {
    pub task: &'a Task<'a>,
    /// How many earlier tasks have the same keys.
    pub later_row_blocks: usize,
    pub turn: &'a Turn<'a>,
    pub gradients: &'a Gradients,
    pub multiplier: &'a Multiplier,
}

/// One worker's scratch.
pub(super) struct Kernel {
    blocking: Blocking,
    closures: Closures,
    slope: Option<Arms>,
    sums: PairSums,
    /// Whether anything takes `d_out . v`.
    needs_values: bool,
    tiles: TileWalk,
    prefetcher: Prefetcher,
    /// For each strip.
    key_bounds: [KeyBounds; MAX_STRIPS],
    strips: Strips,
    panels: Panels,
    band: Band,
    d_k: Option<KeyGradient>,
    d_v: Option<KeyGradient>,
    /// For the blocks that are multiplied together.
    blocks: [BlockScratch; 2],
    /// A copy of the scores, if the slope or a sum may read them.
    scores: Option<Buffer>,
    /// A block's `d_weight`, if a sum takes it.
    d_weights: Option<Buffer>,
}

/// A value for each pair of a block.
struct BlockScratch {
    /// The scores, which become logits and then weights.
    weights: Buffer,
    /// `d_out . v`, which becomes `d_logit` and then `d_s`.
    gradients: Buffer,
}

impl Kernel {
    pub fn new(
        spec: &Spec,
        op: &Backward,
        multiplier: &Multiplier,
        slope: &SlopeCode,
        sums: &PairSumCode,
    ) -> Result<Kernel, OutOfMemory> {
        let sums = PairSums::new(sums)?;
        let key_gradient = |depth| KeyGradient::new(multiplier, depth);
        let keeps_scores = slope.0.is_some() || !op.sums.is_empty();
        let keeps_d_weights = sums.takes(PairGradient::Weight);
        let mut closures = Closures::new(&spec.column_major)?;
        closures.defer_prefetches();
        Ok(Kernel {
            blocking: multiplier.blocking,
            closures,
            slope: Arms::optional(&slope.0)?,
            needs_values: op.needs_values(),
            tiles: TileWalk::new(spec, TILE_KEYS)?,
            prefetcher: Prefetcher::new(spec.level)?,
            key_bounds: Default::default(),
            strips: Strips::new(spec, multiplier)?,
            panels: Panels::new(spec, multiplier)?,
            band: Band::default(),
            d_k: op.d_k.map(|_| key_gradient(spec.head_dim)).transpose()?,
            d_v: op.d_v.map(|_| key_gradient(spec.value_dim)).transpose()?,
            blocks: [BlockScratch::new()?, BlockScratch::new()?],
            scores: keeps_scores.then(full_register).transpose()?,
            d_weights: keeps_d_weights.then(full_register).transpose()?,
            sums,
        })
    }

    /// Makes room for a run's shapes.
    pub fn reserve(&mut self, context: Context) -> Result<(), OutOfMemory> {
        self.sums.reserve(context)
    }

    /// Call it once in each run, since the tensors may have changed.
    pub fn invalidate(&mut self, context: Context) {
        self.closures.invalidate(context);
        self.slope.iter_mut().for_each(|arms| arms.choose(context));
        self.sums.invalidate(context);
        self.tiles.invalidate();
        self.band = Band::default();
    }

    /// Adds the share of the task's pairs to every gradient.
    pub fn run(&mut self, work: Work) -> TileCounts {
        let task = work.task;
        let strips = task.rows.len().div_ceil(self.blocking.strip_rows);
        self.begin(task, strips);
        let mut multiplied = 0;
        while let Some(tile) = self.tiles.advance(task) {
            work.turn.reach(tile.keys.start);
            multiplied += self.run_tile(work, &tile, strips, multiplied > 0);
        }
        work.turn.reach(task.operands.capacity);
        if multiplied > 0 {
            self.finish_rows(work);
        }
        TileCounts::new(multiplied, strips * task.keys.len().div_ceil(TILE_KEYS))
    }

    /// Gives the number of blocks that it multiplied.
    fn run_tile(&mut self, work: Work, tile: &KeyTile, strips: usize, has_rows: bool) -> usize {
        let mut multiplied = 0;
        for first in (0..strips).step_by(2) {
            let bounds = &self.key_bounds[..strips];
            let closures = &mut self.closures;
            let neighbours = self
                .blocking
                .neighbours(closures, work.task, tile, first, bounds);
            for blocks in neighbours.groups() {
                if multiplied == 0 {
                    if !has_rows {
                        self.load_rows(work);
                    }
                    self.load_tile(work, tile);
                }
                self.run_blocks(work, tile, blocks);
                multiplied += blocks.len();
            }
        }
        if multiplied > 0 {
            self.add_band(work);
            self.finish_tile(work, tile);
        }
        multiplied
    }

    /// The blocks are those of neighbouring strips, and have the same keys.
    fn run_blocks(&mut self, work: Work, tile: &KeyTile, blocks: &[Block]) {
        let keys = blocks[0].keys.start - tile.keys.start..blocks[0].keys.end - tile.keys.start;
        self.multiply_rows(work, blocks, keys.start);
        for (place, block) in blocks.iter().enumerate() {
            self.differentiate(work, tile, block, place);
            self.push_to_band(work, block, &keys, place);
        }
        self.closures
            .take_prefetches(|range| self.prefetcher.push(range));
        if work.gradients.d_q.is_some() {
            self.add_to_d_q(work, blocks, keys.start);
        }
    }

    fn begin(&mut self, task: &Task, strips: usize) {
        let padded = strips * self.blocking.strip_rows;
        self.closures.begin(task, padded);
        let rows = &mut self.closures.rows;
        // A row that only pads a strip repeats the last one, which must count once.
        rows.first_key[task.rows.len()..padded].fill(0);
        rows.end_key[task.rows.len()..padded].fill(0);
        for strip in 0..strips {
            self.key_bounds[strip] = rows.key_bounds(self.blocking.rows_of(strip));
        }
        let keys = self
            .blocking
            .widen(KeyBounds::any_of(&self.key_bounds[..strips]));
        let size = TileSize {
            rows: self.blocking.strip_rows,
            keys: TILE_KEYS,
        };
        self.tiles
            .begin(task, rows, keys.start..keys.end.min(task.keys.end), size);
    }

    fn load_rows(&mut self, work: Work) {
        let multiplier = work.multiplier;
        self.strips
            .load(multiplier, work.task, &self.closures.rows, work.gradients);
        self.sums.begin(work.task.operands.context);
    }

    /// Packs a tile, and asks for what is needed next: its totals, and the following tile.
    fn load_tile(&mut self, work: Work, tile: &KeyTile) {
        self.panels.load(work.multiplier, work.task, &tile.keys);
        for gradient in self.d_k.iter_mut().chain(&mut self.d_v) {
            gradient.clear();
        }
        self.prefetcher.clear();
        for totals in work.gradients.d_k.iter().chain(&work.gradients.d_v) {
            tile::prefetch(&mut self.prefetcher, totals, work.task, &tile.keys);
        }
        if let Some(next) = self.tiles.next() {
            self.prefetcher.push_keys_and_values(work.task, next);
        }
    }

    /// Gives each block its scores and its `d_out . v`.
    fn multiply_rows(&mut self, work: Work, blocks: &[Block], first_key: usize) {
        let Work {
            task, multiplier, ..
        } = work;
        let area = blocks[0].area();
        let scores = blocks
            .iter()
            .zip(&mut self.blocks)
            .map(|(block, scratch)| Part {
                strip: self.strips.queries.strip(&block.rows),
                result: &mut scratch.weights[..area],
            });
        let keys = self.panels.keys_from(first_key);
        let scale = task.operands.scale;
        multiplier.run(
            GemmKind::Scores { scale },
            scores,
            keys,
            &mut self.prefetcher,
        );

        let gradients = blocks
            .iter()
            .zip(&mut self.blocks)
            .map(|(block, scratch)| Part {
                strip: self.strips.d_out.strip(&block.rows),
                result: &mut scratch.gradients[..area],
            });
        if self.needs_values {
            let values = self.panels.values_from(first_key);
            multiplier.run(
                GemmKind::Scores { scale: 1.0 },
                gradients,
                values,
                &mut self.prefetcher,
            );
        } else {
            gradients.for_each(|part| part.result.fill(0.0));
        }
    }

    /// Turns them into the weights and `d_s`, and adds the sums' terms.
    fn differentiate(&mut self, work: Work, tile: &KeyTile, block: &Block, place: usize) {
        let Work { task, turn, .. } = work;
        let level = task.operands.context.level;
        let area = block.area();
        let scratch = &mut self.blocks[place];
        if let Some(scores) = &mut self.scores {
            scores[..area].copy_from_slice(&scratch.weights[..area]);
        }
        let weights = self.closures.apply(task, block, &mut scratch.weights);
        let bounds = &self.key_bounds[block.strip()];
        range_mask::apply(level, &self.closures.rows, bounds, block, weights);

        let gradients = &mut scratch.gradients[..area];
        if let Some(d_weights) = &mut self.d_weights {
            d_weights[..area].copy_from_slice(gradients);
        }
        self.closures.evaluate_weight(task, block, weights);
        self.closures.apply_weight(level, 0, gradients);
        let softmax = work.gradients.lse.as_ref().map(|_| RowTerms {
            lse: &self.strips.lse[block.rows.clone()],
            delta: &self.strips.delta[block.rows.clone()],
        });
        pairs::differentiate(level, softmax, weights, gradients);

        let pairs = Pairs {
            task,
            rows: &self.closures.rows,
            block,
            scores: self.scores.as_ref().map_or(&[], |scores| &scores[..area]),
        };
        let end = tile.keys.end;
        self.sums
            .add(turn, pairs, end, PairGradient::Logit, gradients);
        if let Some(d_weights) = &mut self.d_weights {
            let d_weights = &mut d_weights[..area];
            pairs::weigh(level, weights, d_weights);
            self.sums
                .add(turn, pairs, end, PairGradient::Weight, d_weights);
        }
        if let Some(slope) = &mut self.slope {
            pairs.multiply(gradients, slope);
        }
        self.closures.apply_weight(level, 0, weights);
    }

    /// `keys` are the block's, counted from the tile's first.
    fn push_to_band(&mut self, work: Work, block: &Block, keys: &Range<usize>, place: usize) {
        let multiplier = work.multiplier;
        if self.band.rows.end != block.rows.start {
            self.add_band(work);
        }
        let scratch = &self.blocks[place];
        self.band.extend(&block.rows, keys);
        if let Some(d_v) = &mut self.d_v {
            d_v.push(
                multiplier,
                &self.band,
                keys,
                &scratch.weights[..block.area()],
            );
        }
        if let Some(d_k) = &mut self.d_k {
            d_k.push(
                multiplier,
                &self.band,
                keys,
                &scratch.gradients[..block.area()],
            );
        }
        if self.band.rows.len() == BAND_WORDS * multiplier.elements_per_word {
            self.add_band(work);
        }
    }

    fn add_to_d_q(&mut self, work: Work, blocks: &[Block], first_key: usize) {
        let multiplier = work.multiplier;
        let area = blocks[0].area();
        let d_q = self.strips.d_q_from(blocks[0].rows.start);
        let parts = self.blocks[..blocks.len()]
            .iter_mut()
            .zip(d_q)
            .map(|(scratch, result)| Part {
                strip: multiplier.pack_for_keys(&mut scratch.gradients[..area]),
                result,
            });
        let keys = self.panels.transposed_keys_from(first_key);
        multiplier.run(GemmKind::Gradients, parts, keys, &mut self.prefetcher);
    }

    /// Adds the band to the tile's gradients, and empties it.
    fn add_band(&mut self, work: Work) {
        let band = std::mem::take(&mut self.band);
        if band.rows.is_empty() {
            return;
        }
        if let Some(d_k) = &mut self.d_k {
            d_k.add_band(
                work.multiplier,
                &band,
                &self.strips.queries,
                &mut self.prefetcher,
            );
        }
        if let Some(d_v) = &mut self.d_v {
            d_v.add_band(
                work.multiplier,
                &band,
                &self.strips.d_out,
                &mut self.prefetcher,
            );
        }
    }

    fn finish_tile(&mut self, work: Work, tile: &KeyTile) {
        let task = work.task;
        let with_these_keys = Earlier {
            stride: task.operands.k.heads * task.sequence.splits,
            count: work.later_row_blocks,
        };
        for (gradient, totals, scale) in [
            (&self.d_k, &work.gradients.d_k, task.operands.scale),
            (&self.d_v, &work.gradients.d_v, 1.0),
        ] {
            if let (Some(gradient), Some(totals)) = (gradient, totals) {
                work.turn.wait_for_keys(with_these_keys, tile.keys.end);
                gradient.add_to(totals, task, &tile.keys, scale);
            }
        }
    }

    fn finish_rows(&mut self, work: Work) {
        let task = work.task;
        if let Some(d_q) = &work.gradients.d_q {
            let with_these_rows = Earlier {
                stride: task.operands.k.heads,
                count: task.split,
            };
            work.turn.wait_for(with_these_rows);
            self.strips
                .add_d_q(work.multiplier, task, &self.closures.rows, d_q);
        }
        self.sums.finish(task.operands.context, work.turn);
    }
}

impl BlockScratch {
    fn new() -> Result<BlockScratch, OutOfMemory> {
        Ok(BlockScratch {
            weights: full_register()?,
            gradients: full_register()?,
        })
    }
}
