//! A tile of K or V in the form that a product reads.

use std::ops::Range;

use attnc_ir::DType;

use super::TILE_KEYS;
use crate::attention::matrix::{Matrix, MatrixMut};
use crate::attention::operands::Operand;
use crate::attention::pages::TileRows;
use crate::attention::stage;
use crate::buffer::Buffer;
use crate::error::OutOfMemory;
use crate::level::Level;
use crate::simd::MAX_LANES;
use crate::tensor::Strided;

/// Rows of 32-bit words: either the operand's own, or a packed copy.
pub(in crate::attention) struct Panel {
    /// The words of a row that the product reads.
    words: usize,
    keys_per_row: usize,
    /// An odd number of cache lines, so that a column spreads over the cache's sets.
    pitch: usize,
    packed: Buffer,
    /// Room for the transpose of a panel that has two keys in a row.
    transposed: Buffer,
    is_transposed: bool,
    /// The tile's words and their tensor, if they are read in place.
    in_place: Option<(Strided, Range<usize>)>,
}

impl Panel {
    pub fn new(words: usize, keys_per_row: usize) -> Result<Panel, OutOfMemory> {
        let pitch = (words.div_ceil(MAX_LANES) | 1) * MAX_LANES;
        Ok(Panel {
            words,
            keys_per_row,
            pitch,
            packed: Buffer::new(TILE_KEYS / keys_per_row * pitch)?,
            transposed: Buffer::new(if keys_per_row > 1 {
                TILE_KEYS / 2 * pitch
            } else {
                0
            })?,
            is_transposed: false,
            in_place: None,
        })
    }

    /// Takes a tile where it is, if that has contiguous rows of whole words of `dtype` and `rows` of
    /// them can be read there. It says if it did.
    pub fn try_in_place(&mut self, tile: TileRows, dtype: DType, rows: usize) -> bool {
        let Operand {
            tensor,
            depth,
            row_stride,
            ..
        } = *tile.operand;
        let word_bytes = size_of::<f32>();
        let is_suitable = tensor.dtype == dtype
            && tile.operand.row_bytes() == self.words * word_bytes
            && row_stride == depth
            && tensor.address(0).is_multiple_of(word_bytes);
        let only_run = tile.runs().next().filter(|run| run.len == tile.keys());
        let first_byte = only_run
            .and_then(|run| run.offset)
            .map(|offset| offset * dtype.bytes());
        let words = first_byte
            .filter(|byte| is_suitable && byte.is_multiple_of(word_bytes))
            .map(|byte| byte / word_bytes..byte / word_bytes + rows * self.words)
            .filter(|words| tensor.contains::<f32>(words.start, words.len()));
        self.in_place = words.map(|words| (tensor, words));
        self.in_place.is_some()
    }

    /// The rows to pack the next tile into.
    pub fn packed(&mut self) -> MatrixMut<'_> {
        self.in_place = None;
        self.is_transposed = false;
        MatrixMut::new(&mut self.packed, self.pitch)
    }

    /// Gives what was packed a row for each column.
    pub fn transpose(&mut self, level: Level) {
        let to = MatrixMut::new(&mut self.transposed, TILE_KEYS / 2);
        stage::transpose(level, Matrix::new(&self.packed, self.pitch), to);
        self.is_transposed = true;
    }

    /// The tile from an even `key` on.
    pub fn rows_from(&self, key: usize) -> Matrix<'_> {
        if self.is_transposed {
            return Matrix::new(&self.transposed[key / 2..], TILE_KEYS / 2);
        }
        let all = match &self.in_place {
            Some((tensor, words)) => {
                let stored = tensor.elements(words.start, words.len());
                Matrix::new(stored, self.words)
            }
            None => Matrix::new(&self.packed, self.pitch),
        };
        Matrix::new(&all.data[key / self.keys_per_row * all.pitch..], all.pitch)
    }
}
