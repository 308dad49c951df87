//! The block of a tile that a strip of rows multiplies.

use std::ops::Range;

use crate::attention::closures::{Block, Closures};
use crate::attention::rows::KeyBounds;
use crate::attention::schedule::Task;
use crate::attention::tiles::{Coverage, KeyTile};
use crate::level::with_simd;
use crate::simd::{Simd, vectorised};

/// The units in which a product takes rows and keys.
#[derive(Clone, Copy)]
pub(in crate::attention) struct Blocking {
    pub strip_rows: usize,
    /// A block's keys start and end on multiples of this power of two.
    pub granule: usize,
}

/// What two neighbouring strips see of a tile.
pub(in crate::attention) struct Neighbours {
    blocks: [Block; 2],
    count: usize,
    /// Whether a half of either strip skips some keys. Only a strip on its own can do that.
    skips: bool,
}

impl Neighbours {
    /// The blocks, together if they have the same keys.
    pub fn groups(&self) -> impl Iterator<Item = &[Block]> {
        self.blocks[..self.count].chunk_by(|first, second| first.keys == second.keys && !self.skips)
    }
}

impl Blocking {
    /// Looks at an even strip, and the next if there is one. `bounds` has an entry for each strip.
    pub fn neighbours(
        self,
        closures: &mut Closures,
        task: &Task,
        tile: &KeyTile,
        first_strip: usize,
        bounds: &[KeyBounds],
    ) -> Neighbours {
        let mut found = Neighbours {
            blocks: Default::default(),
            count: 0,
            skips: false,
        };
        for (strip, bounds) in bounds.iter().enumerate().skip(first_strip).take(2) {
            if let Some(block) = self.visible(closures, task, tile, strip, bounds) {
                found.skips |= bounds.shared_of(&block.keys).len() < block.keys.len();
                found.blocks[found.count] = block;
                found.count += 1;
            }
        }
        found
    }

    /// The keys that a strip sees in a tile, from the first to the last. `bounds` are the strip's.
    #[inline]
    fn visible(
        self,
        closures: &mut Closures,
        task: &Task,
        tile: &KeyTile,
        strip: usize,
        bounds: &KeyBounds,
    ) -> Option<Block> {
        let in_range = &bounds.any_row;
        let keys = tile.keys.start.max(in_range.start)..tile.keys.end.min(in_range.end);
        if keys.is_empty() {
            return None;
        }
        let block = Block {
            rows: self.rows_of(strip),
            keys: self.widen(keys),
            mask_offset: None,
            takes_shortcut: tile.takes_shortcut(strip),
        };
        match tile.coverage(strip) {
            Coverage::Empty => None,
            Coverage::Partial => self.trim_to_mask(closures, task, tile, block),
            Coverage::Full => Some(block),
        }
    }

    /// A strip's rows in the task.
    #[inline]
    pub fn rows_of(self, strip: usize) -> Range<usize> {
        strip * self.strip_rows..(strip + 1) * self.strip_rows
    }

    /// Widens a range to whole granules.
    #[inline]
    pub fn widen(self, keys: Range<usize>) -> Range<usize> {
        let low_bits = self.granule - 1;
        keys.start & !low_bits..(keys.end + low_bits) & !low_bits
    }

    /// Evaluates the residual mask, and drops the keys at either end that it removes for all rows.
    fn trim_to_mask(
        self,
        closures: &mut Closures,
        task: &Task,
        tile: &KeyTile,
        block: Block,
    ) -> Option<Block> {
        /// The mask is searched this many elements at a time, which divides every strip's height.
        const CHUNK: usize = 8;
        let height = block.rows.len();
        let start = block.keys.start;
        let real_keys = block.keys.end.min(tile.keys.end) - start;
        let mask = &closures.evaluate_mask(task, &block)[..real_keys * height];

        let (kept, coverage) = with_simd!(task.operands.context.level, simd => vectorised!(simd, {
            let (chunks, _) = mask.as_chunks::<CHUNK>();
            let keeps_any = |chunk: &[u32; CHUNK]| chunk.iter().fold(0, |any, keep| any | keep) != 0;
            let first_kept = chunks.iter().position(keeps_any)? * CHUNK / height;
            let last_kept = chunks.iter().rposition(keeps_any)? * CHUNK / height;
            let kept = self.widen(first_kept..last_kept + 1);
            let coverage = Coverage::of(&mask[kept.start * height..mask.len().min(kept.end * height)]);
            Some((kept, coverage))
        }))?;
        let mask_offset = kept.start * height;
        Some(Block {
            keys: start + kept.start..start + kept.end,
            mask_offset: (coverage == Coverage::Partial).then_some(mask_offset),
            ..block
        })
    }
}
