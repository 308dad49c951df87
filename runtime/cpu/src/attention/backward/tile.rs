//! A tile of keys: its rows as the products read them, and their gradients.

use std::ops::Range;

use super::multiplier::{Multiplier, Part, RowSize, pitch_of};
use super::strips::PackedRows;
use super::totals::{self, Chunked};
use crate::attention::matrix::{Matrix, MatrixMut};
use crate::attention::operands::{Operand, RowIndex};
use crate::attention::prefetch::Prefetcher;
use crate::attention::prefill::TILE_KEYS;
use crate::attention::prefill::gemm::GemmKind;
use crate::attention::schedule::Task;
use crate::attention::spec::Spec;
use crate::buffer::Buffer;
use crate::error::OutOfMemory;

/// The steps of a sum over a band's rows.
pub(super) const BAND_WORDS: usize = 64;

/// The panels of the tile at hand. Keys count from its first, and zeros complete the last granule.
pub(super) struct Panels {
    keys: Buffer,
    key_size: RowSize,
    values: Buffer,
    value_size: RowSize,
    /// Keys of bf16, on their way to `transposed_keys`.
    paired_keys: Buffer,
    transposed_keys: Buffer,
    elements_per_word: usize,
}

/// Neighbouring strips, whose share of the keys' gradients is summed in one product.
#[derive(Clone, Default)]
pub(super) struct Band {
    pub rows: Range<usize>,
    /// Those that any of the strips sees, counted from the tile's first.
    pub keys: Range<usize>,
}

/// The task's share of `d_k` or `d_v` for the tile at hand.
pub(super) struct KeyGradient {
    chunk_columns: usize,
    /// What multiplies the band's rows: `d_s` or the weights, with a row for each key.
    factors: Buffer,
    /// Row-major, a chunk of the columns at a time.
    sums: Buffer,
    /// Whether the sums are still an earlier tile's.
    is_stale: bool,
}

impl Panels {
    pub fn new(spec: &Spec, multiplier: &Multiplier) -> Result<Panels, OutOfMemory> {
        let key_size = multiplier.row_size(spec.head_dim);
        let value_size = multiplier.row_size(spec.value_dim);
        let key_words = TILE_KEYS / multiplier.elements_per_word;
        Ok(Panels {
            keys: Buffer::new(TILE_KEYS * pitch_of(key_size.words))?,
            values: Buffer::new(TILE_KEYS * pitch_of(value_size.words))?,
            paired_keys: Buffer::new(TILE_KEYS / 2 * pitch_of(key_size.columns))?,
            transposed_keys: Buffer::new(key_words * pitch_of(key_size.columns))?,
            elements_per_word: multiplier.elements_per_word,
            key_size,
            value_size,
        })
    }

    pub fn load(&mut self, multiplier: &Multiplier, task: &Task, keys: &Range<usize>) {
        let operands = task.operands;
        let padded = multiplier.blocking.widen(0..keys.len()).end;
        let offsets = &mut [0; TILE_KEYS][..keys.len()];
        for (panel, size, operand) in [
            (&mut self.values, self.value_size, &operands.v),
            (&mut self.keys, self.key_size, &operands.k),
        ] {
            let pitch = pitch_of(size.words);
            locate(operand, task, keys, offsets);
            multiplier.pack_along(
                operand,
                offsets,
                MatrixMut::new(&mut panel[..padded * pitch], pitch),
            );
        }

        let pitch = pitch_of(self.key_size.columns);
        let mut steps = &self.keys;
        if self.elements_per_word == 2 {
            let pairs = MatrixMut::new(&mut self.paired_keys[..padded / 2 * pitch], pitch);
            multiplier.pack_across(&operands.k, offsets, 1, pairs);
            steps = &self.paired_keys;
        }
        multiplier.transpose(
            Matrix::new(steps, pitch),
            MatrixMut::new(
                &mut self.transposed_keys,
                TILE_KEYS / self.elements_per_word,
            ),
        );
    }

    pub fn keys_from(&self, key: usize) -> Matrix<'_> {
        let pitch = pitch_of(self.key_size.words);
        Matrix::new(&self.keys[key * pitch..], pitch)
    }

    pub fn values_from(&self, key: usize) -> Matrix<'_> {
        let pitch = pitch_of(self.value_size.words);
        Matrix::new(&self.values[key * pitch..], pitch)
    }

    /// It has a row for each column of the keys.
    pub fn transposed_keys_from(&self, key: usize) -> Matrix<'_> {
        let words = &self.transposed_keys[key / self.elements_per_word..];
        Matrix::new(words, TILE_KEYS / self.elements_per_word)
    }
}

impl Band {
    /// Takes in the next strip.
    pub fn extend(&mut self, rows: &Range<usize>, keys: &Range<usize>) {
        if self.rows.is_empty() {
            self.rows.start = rows.start;
            self.keys = keys.clone();
        }
        self.rows.end = rows.end;
        self.keys = self.keys.start.min(keys.start)..self.keys.end.max(keys.end);
    }
}

impl KeyGradient {
    pub fn new(multiplier: &Multiplier, depth: usize) -> Result<KeyGradient, OutOfMemory> {
        let chunks = multiplier.row_size(depth).chunks;
        let chunk_columns = multiplier.blocking.strip_rows;
        Ok(KeyGradient {
            chunk_columns,
            is_stale: true,
            factors: Buffer::new(TILE_KEYS * pitch_of(BAND_WORDS))?,
            sums: Buffer::new(chunks * TILE_KEYS * chunk_columns)?,
        })
    }

    pub fn clear(&mut self) {
        self.is_stale = true;
    }

    /// Takes the factors of the band's last strip, for the `keys` that it sees.
    pub fn push(
        &mut self,
        multiplier: &Multiplier,
        band: &Band,
        keys: &Range<usize>,
        block: &[f32],
    ) {
        let pitch = pitch_of(BAND_WORDS);
        let strip_words = multiplier.blocking.strip_rows / multiplier.elements_per_word;
        let first_word = band.rows.len() / multiplier.elements_per_word - strip_words;
        let mut factors = MatrixMut::new(&mut self.factors[first_word..], pitch);
        for unseen in (0..keys.start).chain(keys.end..TILE_KEYS) {
            factors.row(unseen, strip_words).fill(0.0);
        }
        let seen = MatrixMut::new(&mut factors.data[keys.start * pitch..], pitch);
        multiplier.pack_for_rows(block, seen);
    }

    /// Adds the band's factors times its `rows`.
    pub fn add_band(
        &mut self,
        multiplier: &Multiplier,
        band: &Band,
        rows: &PackedRows,
        prefetcher: &mut Prefetcher,
    ) {
        let pitch = pitch_of(BAND_WORDS);
        let factors = Matrix::new(&self.factors[band.keys.start * pitch..], pitch);
        let is_first = std::mem::take(&mut self.is_stale);
        let mut kind = GemmKind::Gradients;
        if is_first && band.keys.len() == TILE_KEYS {
            kind = GemmKind::Scores { scale: 1.0 };
        } else if is_first {
            self.sums.fill(0.0);
        }
        let own = band.keys.start * self.chunk_columns..band.keys.end * self.chunk_columns;
        let chunks = self.sums.chunks_exact_mut(TILE_KEYS * self.chunk_columns);
        let parts = chunks.enumerate().map(|(chunk, sums)| Part {
            strip: rows.chunk(chunk, &band.rows),
            result: &mut sums[own.clone()],
        });
        multiplier.run(kind, parts, factors, prefetcher);
    }

    /// Adds the tile's sums, times `scale`, to the totals of its `keys`.
    pub fn add_to(&self, totals: &Operand, task: &Task, keys: &Range<usize>, scale: f32) {
        let offsets = &mut [0; TILE_KEYS][..keys.len()];
        locate(totals, task, keys, offsets);
        let terms = Chunked {
            first: Matrix::new(&self.sums, self.chunk_columns),
            chunk_pitch: TILE_KEYS * self.chunk_columns,
        };
        totals::add_rows(task.operands.context.level, terms, scale, totals, offsets);
    }
}

/// Asks for the totals of some keys.
pub(super) fn prefetch(
    prefetcher: &mut Prefetcher,
    totals: &Operand,
    task: &Task,
    keys: &Range<usize>,
) {
    let first = &mut [0];
    locate(totals, task, keys, first);
    prefetcher.push_rows(totals, first[0], keys.len());
}

/// Finds some of a task's keys in a tensor that is shaped like K or V.
fn locate(tensor: &Operand, task: &Task, keys: &Range<usize>, offsets: &mut [usize]) {
    let mut next = tensor.offset(RowIndex {
        outer: task.operands.kv_layout.outer(task.sequence.index),
        head: task.kv_head,
        row: task.sequence.kv_start + keys.start,
    });
    for offset in offsets {
        *offset = next;
        next += tensor.row_stride;
    }
}
