//! Products that read K and V where they are stored, with the depth along the lanes.
#![allow(unsafe_code)]

use attnc_ir::DType;
use half::{bf16, f16};

use super::pointers::{KEY_GROUP, MAX_TILE_KEYS, RowPointers};
use super::rows::{RowReader, Stored};
use crate::attention::computed::ScaledBytes;
use crate::attention::matrix::MatrixMut;
use crate::attention::prefetch::Pace;
use crate::level::{Level, with_simd};
use crate::simd::convert::E4M3;
use crate::simd::{CACHE_LINE, MAX_LANES, Simd, vectorised};

const LANE_NUMBERS: [f32; MAX_LANES] = [
    0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.,
];

/// One row's weights.
pub(super) type WeightRow = [f32; MAX_TILE_KEYS];

/// A product on a block of rows. It is compiled for the level, the stored type, the rows, and the
/// number of sums for each row that then fit the registers.
trait Kernel<'a>: Sized {
    fn run<S: Simd, R: RowReader<'a>, const ROWS: usize, const SUMS: usize>(self, simd: S);

    fn dispatch<S: Simd>(self, simd: S, tile: &RowPointers, rows: usize) {
        let dtype = tile.format().dtype;
        if dtype == DType::F32 && tile.scaling().is_none() {
            return self.for_rows::<S, Stored<f32>>(simd, rows);
        }
        // A constant condition keeps these from being compiled for the other levels.
        if const { S::IS_NATIVE } {
            match dtype {
                DType::F32 => self.for_rows::<S, ScaledBytes>(simd, rows),
                DType::F16 => self.for_rows::<S, Stored<f16>>(simd, rows),
                DType::Bf16 => self.for_rows::<S, Stored<bf16>>(simd, rows),
                _ => self.for_rows::<S, Stored<E4M3>>(simd, rows),
            }
        } else {
            unreachable!("the rows are converted first")
        }
    }

    fn for_rows<S: Simd, R: RowReader<'a>>(self, simd: S, rows: usize) {
        match rows {
            1 => vectorised!(simd, self.run::<S, R, 1, 4>(simd)),
            2 => vectorised!(simd, self.run::<S, R, 2, 4>(simd)),
            3 => vectorised!(simd, self.run::<S, R, 3, 4>(simd)),
            _ => {
                if const { S::REGISTERS > 16 } {
                    vectorised!(simd, self.run::<S, R, 4, 4>(simd));
                } else {
                    vectorised!(simd, self.run::<S, R, 4, 2>(simd));
                }
            }
        }
    }
}

/// Whether the products read rows of this type as they are. Each kernel is large, so rare types have
/// none.
pub(super) fn reads(level: Level, dtype: DType) -> bool {
    dtype == DType::F32 || level.is_native() && dtype != DType::F8E5M2
}

/// Multiplies a block of queries by a tile's keys.
pub(super) struct Score<'a, 'b> {
    pub queries: &'a [f32],
    pub keys: &'a RowPointers<'a>,
    pub scale: f32,
    /// It has just the block's rows.
    pub scores: MatrixMut<'a>,
    pub pace: &'a mut Pace<'b>,
}

/// Adds a tile's weighted values to a block of results.
pub(super) struct AddValues<'a, 'b> {
    pub weights: &'a [WeightRow],
    pub values: &'a RowPointers<'a>,
    pub results: &'a mut [f32],
    pub pace: &'a mut Pace<'b>,
}

impl Score<'_, '_> {
    pub fn multiply(self, level: Level) {
        let tile = self.keys;
        let rows = self.scores.data.len() / self.scores.pitch;
        with_simd!(level, simd => self.dispatch(simd, tile, rows));
    }
}

impl AddValues<'_, '_> {
    pub fn multiply(self, level: Level) {
        let tile = self.values;
        let rows = self.weights.len();
        with_simd!(level, simd => self.dispatch(simd, tile, rows));
    }
}

impl<'a> Kernel<'a> for Score<'a, '_> {
    #[inline(always)]
    fn run<S: Simd, R: RowReader<'a>, const ROWS: usize, const KEYS: usize>(self, simd: S) {
        let Score {
            queries,
            keys,
            scale,
            scores,
            pace,
        } = self;
        // One row shares nothing between keys, and memory is faster read in order.
        if const { ROWS == 1 } {
            score_block::<S, R, ROWS, 1>(simd, queries, keys, scale, scores, pace);
        } else {
            score_block::<S, R, ROWS, KEYS>(simd, queries, keys, scale, scores, pace);
        }
    }
}

impl<'a> Kernel<'a> for AddValues<'a, '_> {
    #[inline(always)]
    fn run<S: Simd, R: RowReader<'a>, const ROWS: usize, const VECTORS: usize>(self, simd: S) {
        add_to_block::<S, R, ROWS, VECTORS>(
            simd,
            self.weights,
            self.values,
            self.results,
            self.pace,
        );
    }
}

/// Multiplies `ROWS` queries by `KEYS` keys at a time.
#[inline(always)]
fn score_block<'a, S: Simd, R: RowReader<'a>, const ROWS: usize, const KEYS: usize>(
    simd: S,
    queries: &[f32],
    keys: &RowPointers<'a>,
    scale: f32,
    scores: MatrixMut,
    pace: &mut Pace,
) {
    let MatrixMut { data, pitch } = scores;
    let groups = keys.groups();
    let format = keys.format();
    let depth = format.depth;
    let reader = R::of(keys);
    assert!(depth >= S::LANES);
    assert!(queries.len() == ROWS * format.padded_depth(S::LANES));
    assert!(groups.len() * KEY_GROUP <= pitch && data.len() / ROWS >= pitch);
    for (group, keys) in groups.iter().enumerate() {
        let mut group_sums = [[simd.splat(0.0); KEY_GROUP]; ROWS];
        macro_rules! keys_from {
            ($first:literal) => {
                let keys = (group * KEY_GROUP + $first, &keys[$first..]);
                let sums =
                    // SAFETY: the reader, the rows and the depth are all the tile's.
                    unsafe { dot::<S, R, ROWS, KEYS>(simd, queries, reader, keys, depth, pace) };
                for (group_sums, sums) in group_sums.iter_mut().zip(sums) {
                    group_sums[$first..][..KEYS].copy_from_slice(&sums);
                }
            };
        }
        keys_from!(0);
        if const { KEYS == 1 } {
            keys_from!(1);
            keys_from!(2);
            keys_from!(3);
        } else if const { KEYS == 2 } {
            keys_from!(2);
        }
        for (row, sums) in group_sums.into_iter().enumerate() {
            let first = row * pitch + group * KEY_GROUP;
            // SAFETY: there are `ROWS` rows of scores, each with room for every group.
            let scores = unsafe { data.get_unchecked_mut(first..first + KEY_GROUP) };
            scores.copy_from_slice(&simd.sum_lanes(sums).map(|sum| sum * scale));
        }
    }
}

/// Multiplies `ROWS` queries by the first `KEYS` keys, and leaves the lanes to be added up.
///
/// # Safety
/// The keys are those of the reader's tile, from the one numbered `first_key` on. `depth` is theirs,
/// and a vector's worth at least.
#[inline(always)]
unsafe fn dot<'a, S: Simd, R: RowReader<'a>, const ROWS: usize, const KEYS: usize>(
    simd: S,
    queries: &[f32],
    reader: R,
    (first_key, keys): (usize, &[*const u8]),
    depth: usize,
    pace: &mut Pace,
) -> [[S::Vector; KEYS]; ROWS] {
    let mut sums = [[simd.splat(0.0); KEYS]; ROWS];
    let (pairs, singles) = queries.split_at(depth / (2 * S::LANES) * 2 * S::LANES * ROWS);
    let mut column = 0;
    // What one vector of depth takes, over all queries and over all keys.
    let query_floats = ROWS * S::LANES;
    let key_bytes = KEYS * S::LANES * R::BYTES;
    for queries in pairs.chunks_exact(2 * query_floats) {
        tick(pace, 2 * key_bytes);
        for n in 0..2 {
            for key in 0..KEYS {
                // SAFETY: `column` moves through the keys as it does through the pairs of vectors.
                let vectors = unsafe {
                    reader.read::<S, 2>(simd, keys[key], first_key.wrapping_add(key), column)
                };
                for (row, sums) in sums.iter_mut().enumerate() {
                    let query = simd.load(&queries[(n * ROWS + row) * S::LANES..]);
                    sums[key] = simd.mul_add(query, vectors[n], sums[key]);
                }
            }
        }
        column += 2 * S::LANES;
    }
    for queries in singles.chunks_exact(query_floats) {
        tick(pace, key_bytes);
        // Zero times infinity is NaN, so both sides clear the lanes in which a last vector overlaps.
        let first = column.min(depth - S::LANES);
        let is_old = simd.less(
            simd.load(&LANE_NUMBERS),
            simd.splat((column - first) as i32 as f32),
        );
        for key in 0..KEYS {
            // SAFETY: the vector ends within the depth.
            let [vector] = unsafe { reader.read(simd, keys[key], first_key + key, first) };
            let vector = simd.select(is_old, simd.splat(0.0), vector);
            for (row, sums) in sums.iter_mut().enumerate() {
                sums[key] = simd.mul_add(simd.load(&queries[row * S::LANES..]), vector, sums[key]);
            }
        }
        column += S::LANES;
    }
    sums
}

/// Adds to `ROWS` results, `VECTORS` vectors of each at a time.
#[inline(always)]
fn add_to_block<'a, S: Simd, R: RowReader<'a>, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    weights: &[WeightRow],
    values: &RowPointers<'a>,
    results: &mut [f32],
    pace: &mut Pace,
) {
    let depth = values.format().depth;
    let reader = R::of(values);
    assert!(depth >= S::LANES);
    let weights: &[WeightRow; ROWS] = weights.first_chunk().expect("each row has its weights");
    let rows = values.rows();
    let mut first_key = 0;
    while first_key < rows.len() {
        let end_key = rows.len().min(first_key + values.cached_keys());
        let mut column = 0;
        // Sums the next `$vectors` vectors of these keys in registers.
        macro_rules! add_columns {
            ($vectors:tt) => {{
                let results = &mut results[column * ROWS..][..$vectors * ROWS * S::LANES];
                let mut sums = [[simd.splat(0.0); ROWS]; $vectors];
                let first_column = column.min(depth - $vectors * S::LANES);
                let key_bytes = $vectors * S::LANES * R::BYTES;
                for (key, row) in (first_key..).zip(&rows[first_key..end_key]) {
                    tick(pace, key_bytes);
                    let vectors: [_; $vectors] =
                        // SAFETY: these columns end within the depth, and the widths only halve.
                        unsafe { reader.read(simd, *row, key, first_column) };
                    for (row, weights) in weights.iter().enumerate() {
                        // The remainder changes nothing, but spares the weights a bounds check.
                        let weight = simd.splat(weights[key % MAX_TILE_KEYS]);
                        for (sums, vector) in sums.iter_mut().zip(vectors) {
                            sums[row] = simd.mul_add(weight, vector, sums[row]);
                        }
                    }
                }
                for (n, &sum) in sums.as_flattened().iter().enumerate() {
                    let result = &mut results[n * S::LANES..];
                    simd.store(result, simd.add(simd.load(result), sum));
                }
                column += $vectors * S::LANES;
            }};
        }
        while column < depth {
            let left = (depth - column) / S::LANES;
            if const { ROWS * 8 <= S::REGISTERS / 2 } && left >= 8 {
                add_columns!(8);
            } else if left >= VECTORS {
                add_columns!(VECTORS);
            } else if const { VECTORS > 2 } && left >= 2 {
                add_columns!(2);
            } else {
                add_columns!(1);
            }
        }
        first_key = end_key;
    }
}

/// A product ticks once for each cache line's worth of bytes that it reads.
#[inline(always)]
fn tick(pace: &mut Pace, bytes: usize) {
    pace.tick(bytes.div_ceil(CACHE_LINE));
}
