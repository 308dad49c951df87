//! Gives the products a tile of K or V: in place, unless it has to be computed first, its rows are
//! shorter than a vector, or no kernel reads its type.

use attnc_ir::DType;

use super::kernels;
use super::layout::BLOCK_ROWS;
use super::pointers::{Addresses, MAX_TILE_KEYS, RowFormat, RowPointers};
use crate::attention::computed::{HeadRows, OperandCode, OperandReader, PROGRESS_ROWS, Staging};
use crate::attention::matrix::MatrixMut;
use crate::attention::prefetch::Pace;
use crate::attention::schedule::Task;
use crate::attention::stage;
use crate::buffer::Buffer;
use crate::code::Context;
use crate::error::OutOfMemory;
use crate::level::{Level, with_simd};
use crate::simd::{CACHE_LINE, Simd, vectorised};

pub(super) struct TileReader {
    /// Of the rows that the products get, which are a vector long at least.
    pub format: RowFormat,
    /// Of a row that is computed before it is read, and else 0.
    staged_bytes: usize,
    /// Of a row as the products read it.
    read_bytes: usize,
    /// Whether they read codes in place. A tile whose factors are huge is still copied.
    reads_codes: bool,
    pub operand: OperandReader,
    /// A copy of the tile in f32, padded with zeros, for when the kernels cannot read it as it is.
    copy: Option<Buffer>,
}

/// What K and V share, since the products take them in turn.
pub(super) struct ReadScratch<'a, 'b> {
    pub staging: &'a mut Staging,
    pub addresses: &'a mut Addresses,
    pub pace: &'a mut Pace<'b>,
}

impl TileReader {
    pub fn new(level: Level, code: &OperandCode, depth: usize) -> Result<TileReader, OutOfMemory> {
        let reads_codes = code.has_scaled_bytes() && level.is_native();
        let is_short = (1..level.lanes()).contains(&depth);
        let needs_copy = reads_codes || is_short || depth > 0 && !kernels::reads(level, code.dtype);
        let mut format = RowFormat {
            dtype: code.dtype,
            depth,
        };
        if needs_copy {
            format = RowFormat {
                dtype: DType::F32,
                depth: depth.max(level.lanes()),
            };
        }
        let copy = needs_copy.then(|| Buffer::new(MAX_TILE_KEYS * format.depth));
        Ok(TileReader {
            format,
            staged_bytes: if reads_codes {
                0
            } else {
                code.staged_row_bytes()
            },
            read_bytes: if reads_codes { depth } else { format.bytes() },
            reads_codes,
            operand: OperandReader::new(code)?,
            copy: copy.transpose()?,
        })
    }

    /// The ticks of a task's work on a tile: each row is computed once, and read for each block.
    pub fn ticks(&self, task: &Task, keys: usize) -> usize {
        let reads = task.rows_per_kv_head().div_ceil(BLOCK_ROWS) * self.read_bytes;
        task.kv_heads() * keys * (self.staged_bytes + reads) / CACHE_LINE
    }

    /// Lends `multiply` one head's rows of the open tile.
    #[inline(always)]
    pub fn read(
        &mut self,
        context: Context,
        rows: HeadRows,
        scratch: ReadScratch,
        multiply: impl FnOnce(&RowPointers, &mut Pace),
    ) {
        let level = context.level;
        if self.reads_codes
            && let Some(tile) = self.operand.scaled_bytes(level, rows)
            && let (addresses, depth) = (&mut *scratch.addresses, self.format.depth)
            && let Some(codes) =
                with_simd!(level, simd => vectorised!(simd, addresses.of_codes(tile, depth)))
        {
            return multiply(&codes, scratch.pace);
        }
        let ticks = PROGRESS_ROWS * self.staged_bytes / CACHE_LINE;
        let progress = &mut || scratch.pace.skip(ticks);
        let tile = self.operand.keys(context, rows, scratch.staging, progress);
        let pointers = if let Some(copy) = &mut self.copy {
            let depth = self.format.depth;
            stage::tile(level, tile, MatrixMut::new(copy, depth));
            (scratch.addresses).of_matrix(&copy[..tile.keys() * depth], depth)
        } else {
            with_simd!(level, simd => vectorised!(simd, scratch.addresses.of_tile(tile)))
        };
        multiply(&pointers, scratch.pace);
    }
}
