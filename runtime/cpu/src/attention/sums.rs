//! What a row has summed over some of its keys, and how such sums are joined.
//!
//! Adding small terms to a large f32 loses them, and the loss grows with their number. So a kernel
//! sums at most [`TILES_PER_CARRY`] tiles in f32, then carries them into [`LongSums`], which are
//! f64, and starts again from zero. Splits are merged in the same way.

use attnc_ir::DType;

use super::matrix::MatrixMut;
use super::spec::Spec;
use super::weighting::{RowStats, Weighting};
use crate::buffer::{Buffer, try_filled};
use crate::error::OutOfMemory;
use crate::level::{Level, with_simd};
use crate::simd::{Simd, vectorised};
use crate::tensor::Strided;

const TILES_PER_CARRY: usize = 32;

/// Whether a row that has summed so many tiles must carry them before it takes another.
pub(super) fn must_carry(tiles: usize) -> bool {
    tiles > 0 && tiles.is_multiple_of(TILES_PER_CARRY)
}

/// What a kernel has summed for some consecutive rows of a task.
pub(super) struct RowSums<'a> {
    pub first_row: usize,
    /// One for each row.
    pub stats: &'a [RowStats],
    /// The weighted values, not yet normalised.
    pub values: MatrixMut<'a>,
}

/// The f64 sums of a task's rows.
pub(super) struct LongSums {
    level: Level,
    weighting: &'static dyn Weighting,
    depth: usize,
    /// Whether anything was added to each row. If not, its stats and values are stale.
    in_use: Vec<bool>,
    stats: Vec<RowStats>,
    values: Vec<f64>,
}

/// The sums of each split of each split row, which all workers share.
pub(super) struct Partials {
    depth: usize,
    /// For each partial result, its row maximum, its row sum and its values.
    buffer: Buffer,
    /// The same, as a tensor in which each task writes its own.
    words: Strided,
}

impl LongSums {
    pub fn new(spec: &Spec, rows: usize) -> Result<LongSums, OutOfMemory> {
        Ok(LongSums {
            level: spec.level,
            weighting: spec.weighting,
            depth: spec.value_dim,
            in_use: try_filled(rows, false)?,
            stats: try_filled(rows, RowStats::EMPTY)?,
            values: try_filled(rows * spec.value_dim, 0.0)?,
        })
    }

    pub fn clear(&mut self) {
        self.in_use.fill(false);
    }

    #[inline(always)]
    pub fn has(&self, row: usize) -> bool {
        self.in_use[row]
    }

    /// Adds the sums over some more keys to a row.
    pub fn add(&mut self, row: usize, stats: RowStats, values: &[f32]) {
        let totals = &mut self.values[row * self.depth..][..self.depth];
        if !self.in_use[row] {
            self.in_use[row] = true;
            self.stats[row] = RowStats::EMPTY;
            totals.fill(0.0);
        }
        let Some(factors) = self.weighting.merge(&mut self.stats[row], stats) else {
            return;
        };
        with_simd!(self.level, simd => vectorised!(simd, {
            for (total, &value) in totals.iter_mut().zip(values) {
                *total = *total * factors.total + f64::from(value) * factors.part;
            }
        }));
    }

    /// Moves out what was added to a row.
    pub fn take(&mut self, row: usize, values: &mut [f32]) -> RowStats {
        self.in_use[row] = false;
        let totals = &self.values[row * self.depth..][..self.depth];
        for (value, &total) in values.iter_mut().zip(totals) {
            *value = total as f32;
        }
        self.stats[row]
    }
}

impl Partials {
    const STATS_WORDS: usize = 2;

    pub fn new(depth: usize) -> Partials {
        Partials {
            depth,
            buffer: Buffer::default(),
            words: Strided::unbound(DType::F32, []),
        }
    }

    pub fn reserve(&mut self, partials: usize) -> Result<(), OutOfMemory> {
        let words = partials.saturating_mul(Self::STATS_WORDS + self.depth);
        self.words = Strided::unbound(DType::F32, []);
        self.buffer
            .reserve_bytes(words.saturating_mul(size_of::<f32>()) as u64)?;
        self.words = Strided::unbound(DType::F32, [words as i64]);
        self.words
            .bind_row_major(self.buffer.cast_mut::<u8>().as_mut_ptr());
        Ok(())
    }

    pub fn store(&self, number: usize, stats: RowStats, values: &[f32]) {
        let len = Self::STATS_WORDS + self.depth;
        self.words.write(number * len, len, |words| {
            words[0] = stats.max;
            words[1] = stats.sum as f32;
            words[Self::STATS_WORDS..].copy_from_slice(values);
        });
    }

    /// Call it once every task has ended.
    pub fn load(&self, number: usize) -> (RowStats, &[f32]) {
        let len = Self::STATS_WORDS + self.depth;
        let words = self.words.elements::<f32>(number * len, len);
        let stats = RowStats {
            max: words[0],
            sum: words[1].into(),
        };
        (stats, &words[Self::STATS_WORDS..])
    }
}
