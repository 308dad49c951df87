//! A matrix in shared memory.
//!
//! It is cut into panels 128 bytes wide, stored one after the other. Within a row, 16-byte chunk
//! `c` lies at `c ^ (row % 8)`. That keeps `ldmatrix` free of bank conflicts, and it is the
//! 128-byte swizzle of TMA and `wgmma`, so one layout serves both architectures.

use crate::gpu::ptx::{Kernel, Shared, Val};

/// The bytes of a chunk.
pub(crate) const CHUNK: usize = 16;
/// The bytes of a panel's row.
pub(crate) const PANEL: usize = 128;
const CHUNKS: usize = PANEL / CHUNK;

#[derive(Clone, Copy)]
pub(crate) struct SharedTile {
    /// A multiple of 1024.
    pub start: Shared,
    /// A multiple of 8.
    pub rows: usize,
    pub panels: usize,
}

/// One thread's way into a tile, ready for constant steps along both axes.
pub(crate) struct Walk {
    tile: SharedTile,
    /// The address after each step along a panel's row.
    within_panel: Vec<Val<i32>>,
}

impl SharedTile {
    pub fn bytes(self) -> usize {
        self.rows * self.panels * PANEL
    }

    /// The tile in another stage of a ring of them.
    pub fn stage(self, k: &Kernel, stage: Val<i32>) -> SharedTile {
        let base = k.mad(stage, self.bytes(), self.start.base);
        SharedTile {
            start: Shared { base, ..self.start },
            ..self
        }
    }

    /// The same tile from a row on, a multiple of 8.
    pub fn below(self, k: &Kernel, row: Val<i32>) -> SharedTile {
        let base = k.mad(row, PANEL, self.start.base);
        SharedTile {
            start: Shared { base, ..self.start },
            ..self
        }
    }

    /// The start of a row that is a multiple of 8, within a panel.
    pub fn corner(self, row: usize, panel: usize) -> Shared {
        self.start.plus((panel * self.rows + row) * PANEL)
    }

    /// Where `byte` of `row` lies, from the start of the tile.
    pub fn place(self, k: &Kernel, row: Val<i32>, byte: Val<i32>) -> Val<i32> {
        let (panel, byte) = k.div_rem(byte, PANEL);
        let swizzled = k.xor(byte, k.mul(k.rem(row, CHUNKS), CHUNK));
        k.mad(k.mad(panel, self.rows, row), PANEL, swizzled)
    }

    /// Starts at a [`SharedTile::place`], for steps of `step` bytes. No step may carry into the
    /// bits that the place's byte has below a panel's width.
    pub fn walk(self, k: &Kernel, place: Val<i32>, step: usize) -> Walk {
        Walk {
            tile: self,
            within_panel: (0..PANEL)
                .step_by(step)
                .map(|bytes| k.add(k.xor(place, bytes), self.start.base))
                .collect(),
        }
    }
}

impl Walk {
    /// The address so many rows down, a multiple of 8, and so many steps along.
    pub fn at(&self, rows: usize, steps: usize) -> Shared {
        let (panel, step) = (
            steps / self.within_panel.len(),
            steps % self.within_panel.len(),
        );
        Shared {
            base: self.within_panel[step],
            ..self.tile.corner(rows, panel)
        }
    }
}
