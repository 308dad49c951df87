//! The addresses of a tile's rows of K or V, for one head.

use attnc_ir::{DType, MAX_HEAD_DIM};

use crate::attention::computed::{ScaledBytes, ScaledTile};
use crate::attention::pages::TileRows;

/// The most keys in a tile.
pub(super) const MAX_TILE_KEYS: usize = 128;
/// The keys whose dot products have their lanes added up together.
pub(super) const KEY_GROUP: usize = 4;
/// The bytes from one use of a set of the first-level cache to the next.
const CACHE_PERIOD: usize = 4096;
const CACHE_WAYS: usize = 8;

/// A row of zeros of any float type.
static ZEROS: [f32; MAX_HEAD_DIM] = [0.0; MAX_HEAD_DIM];

/// The type and the length of rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct RowFormat {
    pub dtype: DType,
    pub depth: usize,
}

/// Room for the addresses of a tile.
pub(super) struct Addresses([*const u8; MAX_TILE_KEYS]);

/// Every address is valid for a row of `format`, or for one that `scaling` covers.
pub(super) struct RowPointers<'a> {
    /// Rows of zeros fill the last group.
    addresses: &'a [*const u8],
    keys: usize,
    format: RowFormat,
    cached_keys: usize,
    /// Present if the rows are codes. The format is then that of what they stand for.
    scaling: Option<ScaledBytes<'a>>,
}

impl RowFormat {
    /// Whether rows of a type are read two vectors at a time, as the even elements and then the
    /// odd ones. For bf16 that takes half the instructions.
    #[inline(always)]
    pub fn splits_even_and_odd(dtype: DType) -> bool {
        dtype == DType::Bf16
    }

    /// The depth in whole vectors. A last vector that is not whole overlaps the one before it.
    #[inline(always)]
    pub fn padded_depth(self, lanes: usize) -> usize {
        self.depth.next_multiple_of(lanes)
    }

    pub fn bytes(self) -> usize {
        self.depth * self.dtype.bytes()
    }
}

impl Addresses {
    pub const EMPTY: Addresses = Addresses([std::ptr::null(); MAX_TILE_KEYS]);

    /// Points at the rows of a contiguous f32 matrix.
    pub fn of_matrix<'a>(&'a mut self, rows: &'a [f32], depth: usize) -> RowPointers<'a> {
        for (address, row) in self.0.iter_mut().zip(rows.chunks_exact(depth)) {
            *address = row.as_ptr().cast();
        }
        let dtype = DType::F32;
        self.lend(rows.len() / depth, RowFormat { dtype, depth }, depth)
    }

    /// Points at a tile's rows. Absent ones are zero.
    #[inline(always)]
    pub fn of_tile<'a>(&'a mut self, tile: TileRows<'a>) -> RowPointers<'a> {
        let operand = tile.operand;
        let format = RowFormat {
            dtype: operand.tensor.dtype,
            depth: operand.depth,
        };
        let element_bytes = format.dtype.bytes();
        let stride = operand.row_stride * element_bytes;
        let mut keys = 0;
        for run in tile.runs() {
            let addresses = &mut self.0[keys..][..run.len];
            keys += run.len;
            let Some(offset) = run.offset else {
                addresses.fill(ZEROS.as_ptr().cast());
                continue;
            };
            let span = (run.len - 1) * stride + format.bytes();
            let first = operand.tensor.pointer::<u8>(offset * element_bytes, span);
            for (row, address) in addresses.iter_mut().enumerate() {
                *address = first.wrapping_add(row.wrapping_mul(stride));
            }
        }
        self.lend(keys, format, operand.row_stride)
    }

    /// Points at a tile's codes, which stand for rows of `depth` floats. It gives `None` if an absent
    /// row would be too long.
    #[inline(always)]
    pub fn of_codes<'a>(
        &'a mut self,
        tile: ScaledTile<'a>,
        depth: usize,
    ) -> Option<RowPointers<'a>> {
        let row_bytes = tile.codes.operand.row_bytes();
        if row_bytes > size_of_val(&ZEROS) {
            return None;
        }
        let codes = self.of_tile(tile.codes);
        assert!(tile.scaling.covers(row_bytes, depth, codes.addresses.len()));
        let dtype = DType::F32;
        Some(RowPointers {
            format: RowFormat { dtype, depth },
            scaling: Some(tile.scaling),
            ..codes
        })
    }

    /// The first `keys` addresses have just been set to rows of `format`.
    #[inline(always)]
    fn lend(&mut self, keys: usize, format: RowFormat, row_stride: usize) -> RowPointers<'_> {
        assert!(format.bytes() <= size_of_val(&ZEROS));
        let addresses = &mut self.0[..keys.next_multiple_of(KEY_GROUP)];
        addresses[keys..].fill(ZEROS.as_ptr().cast());
        // The more factors of two the stride has, the fewer sets a column falls into.
        let stride_bytes = row_stride * format.dtype.bytes();
        let sets = CACHE_PERIOD >> (stride_bytes | CACHE_PERIOD).trailing_zeros();
        let cached_keys = (sets * CACHE_WAYS / 2).clamp(16, 64);
        RowPointers {
            addresses,
            keys,
            format,
            cached_keys,
            scaling: None,
        }
    }
}

impl<'a> RowPointers<'a> {
    #[inline(always)]
    pub fn scaling(&self) -> Option<ScaledBytes<'a>> {
        self.scaling
    }

    #[inline(always)]
    pub fn rows(&self) -> &[*const u8] {
        &self.addresses[..self.keys]
    }

    /// Rows of zeros fill the last group.
    #[inline(always)]
    pub fn groups(&self) -> &[[*const u8; KEY_GROUP]] {
        self.addresses.as_chunks().0
    }

    /// How many rows stay in the first-level cache while they are read a few columns at a time.
    #[inline(always)]
    pub fn cached_keys(&self) -> usize {
        self.cached_keys
    }

    #[inline(always)]
    pub fn format(&self) -> RowFormat {
        self.format
    }
}
