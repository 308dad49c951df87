//! The products on AMX, a square of the result at a time.

use super::gemm::{Gemm, GemmKind, Gemms};
use super::product::PairDot;
use crate::attention::prefetch::Prefetcher;
use crate::level::Level;
use crate::simd::amx::{Amx, SQUARE_SIDE, Square};
use crate::simd::{Lanes, Simd, Unrolled, vectorised};

/// The cache lines that are prefetched for each square.
const LINES: usize = 32;

impl PairDot for Amx {
    const GRANULE: usize = SQUARE_SIDE;
    const LOADS_SQUARES: bool = true;

    fn enter(self) {
        self.set_up_tiles();
    }

    fn leave(self) {
        self.release_tiles();
    }

    fn run(self, _: Level, gemms: Gemms, prefetcher: &mut Prefetcher) {
        for gemm in gemms.into_each() {
            multiply(self, gemm, prefetcher);
        }
    }
}

fn multiply(amx: Amx, gemm: Gemm, prefetcher: &mut Prefetcher) {
    let simd = amx.vectors();
    let column = Unrolled::<_, 2>(simd);
    let pitch = gemm.panel.pitch;
    vectorised!(simd, {
        let (squares, _) = gemm.result.as_chunks_mut();
        for (number, square) in squares.iter_mut().enumerate() {
            let panel = &gemm.panel.data[number * SQUARE_SIDE * pitch..];
            let square: &mut Square = square;
            if let GemmKind::Values { rescale } = gemm.kind {
                multiply_rows(column, square, column.load(rescale));
            }
            let adds = !matches!(gemm.kind, GemmKind::Scores { .. });
            amx.multiply(panel, pitch, gemm.strip, square, adds);
            prefetcher.advance(LINES);
        }
        if let GemmKind::Scores { scale } = gemm.kind {
            for square in squares {
                multiply_rows(column, square, column.splat(scale));
            }
        }
    });
}

/// Multiplies each row by its factor, unless all are 1.
#[inline(always)]
fn multiply_rows<S: Simd>(column: Unrolled<S, 2>, square: &mut Square, factors: [S::Vector; 2]) {
    let mut lanes = [0.0; SQUARE_SIDE];
    column.store(&mut lanes, factors);
    if lanes
        .iter()
        .fold(true, |all, &factor| all & (factor == 1.0))
    {
        return;
    }
    for values in square.chunks_exact_mut(SQUARE_SIDE) {
        column.store(values, column.mul(column.load(values), factors));
    }
}
