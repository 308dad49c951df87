//! A warp's f32 matrix in registers, as `mma.sync` and `wgmma` both leave it.
//!
//! In each 16 x 8 fragment, lane `l` holds rows `l / 4` and `l / 4 + 8`, and in each of them
//! columns `2 * (l % 4)` and the next.

use crate::gpu::ptx::{Factor, Kernel, Val};

pub(crate) struct Fragments {
    /// By this thread's row, then by its column.
    rows: Vec<Vec<Val<f32>>>,
}

/// Fragments as the left factor of a product: by 16 rows, then by step of depth.
pub(crate) type Weights = Vec<Vec<[Val<i32>; 4]>>;

impl Fragments {
    /// The lanes that share a row.
    pub const LANES_PER_ROW: usize = 4;

    pub fn new(rows: usize, columns: usize, mut element: impl FnMut() -> Val<f32>) -> Fragments {
        Fragments {
            rows: (0..rows / 8)
                .map(|_| (0..columns / 4).map(|_| element()).collect())
                .collect(),
        }
    }

    /// This thread's part of each of its rows.
    pub fn rows(&self) -> &[Vec<Val<f32>>] {
        &self.rows
    }

    /// The matrix's rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        (8 * self.rows.len(), 4 * self.rows[0].len())
    }

    /// The rows that this thread has of a matrix that starts at row `first`.
    pub fn row_numbers(k: &Kernel, first: Val<i32>, rows: usize) -> Vec<Val<i32>> {
        let own = k.add(first, k.div(k.lane(), Self::LANES_PER_ROW));
        (0..rows)
            .step_by(8)
            .map(|distance| k.add(own, distance))
            .collect()
    }

    /// This thread's first column.
    pub fn first_column(k: &Kernel) -> Val<i32> {
        k.mul(k.rem(k.lane(), Self::LANES_PER_ROW), 2)
    }

    /// How far an element of a thread's row is from its first column.
    pub fn distance(position: usize) -> usize {
        position / 2 * 8 + position % 2
    }

    /// Each element replaced; `f` also gets the thread's row and the position in it.
    pub fn map(&self, mut f: impl FnMut(usize, usize, Val<f32>) -> Val<f32>) -> Fragments {
        let mut row = |(row, elements): (usize, &Vec<Val<f32>>)| {
            elements
                .iter()
                .enumerate()
                .map(|(position, &x)| f(row, position, x))
                .collect()
        };
        Fragments {
            rows: self.rows.iter().enumerate().map(&mut row).collect(),
        }
    }

    /// So many columns from `first` on, both multiples of 8.
    pub fn columns(&self, first: usize, count: usize) -> Fragments {
        let part = |row: &Vec<_>| row[first / 4..][..count / 4].into();
        Fragments {
            rows: self.rows.iter().map(part).collect(),
        }
    }

    /// Multiplies each of this thread's rows by its factor.
    pub fn scale_rows(&self, k: &Kernel, factors: &[Val<f32>]) {
        for (row, &factor) in self.rows.iter().zip(factors) {
            row.iter().for_each(|&element| k.scale(element, factor));
        }
    }

    /// The fragment at this multiple of 16 rows and of 8 columns.
    pub fn fragment(&self, down: usize, across: usize) -> [Val<f32>; 4] {
        [0, 1, 2, 3].map(|at| self.rows[2 * down + at / 2][2 * across + at % 2])
    }

    /// The first 16 rows, in the order of a `wgmma`'s registers.
    pub fn flattened(&self) -> Vec<Val<f32>> {
        (0..self.shape().1 / 8)
            .flat_map(|across| self.fragment(0, across))
            .collect()
    }

    /// As a left factor, with no move between lanes. For TF32 that permutes each step's depth:
    /// lane `l` has `2 * (l % 4)` and the next, where the instruction expects `l % 4` and 4 more.
    pub fn weights(&self, k: &Kernel, factor: Factor) -> Weights {
        let (rows, columns) = self.shape();
        let step = |down, step| match factor {
            Factor::Tf32 => [0, 2, 1, 3].map(|at| self.fragment(down, step)[at].as_bits()),
            Factor::F16 | Factor::Bf16 => [0, 1, 2, 3].map(|at| {
                let fragment = self.fragment(down, 2 * step + at / 2);
                k.pack_halves(factor, [fragment[at % 2 * 2], fragment[at % 2 * 2 + 1]])
            }),
        };
        let steps = columns / if factor == Factor::Tf32 { 8 } else { 16 };
        (0..rows / 16)
            .map(|down| (0..steps).map(|at| step(down, at)).collect())
            .collect()
    }
}
