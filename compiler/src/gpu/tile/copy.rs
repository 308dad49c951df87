//! Copies rows from global memory into a shared tile. Whatever a row lacks is filled with zeros.

use attnc_ir::DType;

use super::{CHUNK, PANEL, SharedTile};
use crate::gpu::ptx::{Factor, Flow, Global, Kernel, Shared, Val};
use crate::gpu::scalar::{pack, unpack, widen_e4m3};

/// Eight neighbouring threads take a panel's row, so that each request covers whole cache lines.
const THREADS_PER_ROW: usize = PANEL / CHUNK;

/// The threads that work together; at least 64.
#[derive(Clone, Copy)]
pub(crate) struct Team {
    pub member: Val<i32>,
    pub size: usize,
}

/// What the rows are like.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub stored: DType,
    /// The type in shared memory: the stored one, or a half that e4m3 is widened to.
    pub staged: DType,
    pub columns: usize,
    /// The widest access that the rows allow.
    pub width: usize,
}

/// A row's address, and whether it is to be read.
pub(crate) type Row = (Val<i64>, Val<bool>);

/// A thread's first chunk of any tile that its team copies.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    team: Team,
    pub row: Val<i32>,
    chunk: Val<i32>,
    place: Val<i32>,
}

/// Fills tiles from one source, one at a time.
pub(crate) struct Transfer {
    source: Source,
    seat: Seat,
    /// e4m3 waits in registers, two for each chunk, so that the loads overlap a product.
    waiting: Vec<Val<i32>>,
}

impl Seat {
    /// It lies in the first panel, so any `tile` gives the same.
    pub fn new(k: &Kernel, team: Team, tile: SharedTile) -> Seat {
        let (row, chunk) = k.div_rem(team.member, THREADS_PER_ROW);
        let place = k.pin(tile.place(k, row, k.mul(chunk, CHUNK)));
        Seat {
            team,
            row: k.div(place, PANEL),
            chunk,
            place,
        }
    }

    /// Moves the address of a row of `source` to this thread's first chunk of it.
    pub fn enter(self, k: &Kernel, source: Source, row: Val<i64>) -> Val<i64> {
        k.mad_wide(
            self.chunk,
            CHUNK / source.staged.bytes() * source.stored.bytes(),
            row,
        )
    }
}

impl Transfer {
    /// For tiles of the shape of `tile`.
    pub fn new(k: &Kernel, source: Source, seat: Seat, tile: SharedTile) -> Transfer {
        let widens = source.stored != source.staged && source.width >= CHUNK / 2;
        let chunks = tile.rows.div_ceil(seat.team.rows()) * tile.panels;
        let waiting = (0..if widens { 2 * chunks } else { 0 })
            .map(|_| k.variable(0))
            .collect();
        Transfer {
            source,
            seat,
            waiting,
        }
    }

    /// Starts filling `tile`. `locate` gives the thread's first chunk in the rows at these distances
    /// from its seat. Once its copies are waited for, [`Transfer::land`] completes the tile.
    pub fn start(&self, k: &Kernel, tile: SharedTile, locate: impl FnOnce(&[usize]) -> Vec<Row>) {
        let distances: Vec<_> = (0..tile.rows).step_by(self.seat.team.rows()).collect();
        let rows = locate(&distances);
        let per_chunk = CHUNK / self.source.staged.bytes();
        self.each_chunk(k, tile, |to, pass, panel| {
            let first = panel * THREADS_PER_ROW * per_chunk;
            let from = Global::from(rows[pass].0).plus(first * self.source.stored.bytes());
            let valid = |element: usize| match self.source.columns.saturating_sub(first + element) {
                0 => false.into(),
                left if left > (THREADS_PER_ROW - 1) * per_chunk => rows[pass].1,
                left => k.and(
                    rows[pass].1,
                    k.lt(self.seat.chunk, left.div_ceil(per_chunk)),
                ),
            };
            self.chunk(k, to, from, 2 * (pass * tile.panels + panel), valid);
        });
    }

    /// Writes what waits in registers.
    pub fn land(&self, k: &Kernel, tile: SharedTile) {
        if self.waiting.is_empty() {
            return;
        }
        let half = if self.source.staged == DType::F16 {
            Factor::F16
        } else {
            Factor::Bf16
        };
        self.each_chunk(k, tile, |to, pass, panel| {
            let words = &self.waiting[2 * (pass * tile.panels + panel)..];
            k.store_shared(
                to,
                &[0, 1, 2, 3].map(|pair| widen_e4m3(k, half, words[pair / 2], pair % 2)),
            );
        });
    }

    /// Visits this thread's chunks with their pass down the rows and their panel.
    fn each_chunk(&self, k: &Kernel, tile: SharedTile, visit: impl Fn(Shared, usize, usize)) {
        let Seat {
            team, row, place, ..
        } = self.seat;
        let walk = tile.walk(k, place, PANEL);
        for (pass, first) in (0..tile.rows).step_by(team.rows()).enumerate() {
            let visit =
                || (0..tile.panels).for_each(|panel| visit(walk.at(first, panel), pass, panel));
            match tile.rows - first {
                left if left < team.rows() => k.when("", k.lt(row, left), visit),
                _ => visit(),
            }
        }
    }

    /// `valid` says whether the chunk's element at a position is to be read.
    fn chunk(
        &self,
        k: &Kernel,
        to: Shared,
        from: Global,
        slot: usize,
        valid: impl Fn(usize) -> Val<bool>,
    ) {
        let Source {
            stored,
            staged,
            width,
            ..
        } = self.source;
        if !self.waiting.is_empty() {
            let words = k.load_global(from, CHUNK / 2, valid(0), false);
            self.waiting[slot..]
                .iter()
                .zip(words)
                .for_each(|(&waiting, word)| k.set(waiting, word));
        } else if stored == staged && width >= 4 {
            for offset in (0..CHUNK).step_by(width) {
                k.copy_async(
                    to.plus(offset),
                    from.plus(offset),
                    width,
                    valid(offset / stored.bytes()),
                );
            }
        } else {
            let element = |position| {
                let from = from.plus(position * stored.bytes());
                unpack(
                    k,
                    stored,
                    &k.load_global(from, stored.bytes(), valid(position), false),
                    0,
                )
            };
            let elements: Vec<_> = (0..CHUNK / staged.bytes()).map(element).collect();
            k.store_shared(to, &pack(k, staged, &elements));
        }
    }
}

/// Starts filling `tile` from rows of whole, aligned panels, in a loop that needs few registers.
pub(crate) fn copy_rolled(
    k: &Kernel,
    team: Team,
    tile: SharedTile,
    locate: impl Fn(Val<i32>) -> Row,
) {
    let (first, chunk) = k.div_rem(team.member, THREADS_PER_ROW);
    let byte = k.mul(chunk, CHUNK);
    k.for_range(
        "",
        Flow::Uniform,
        [first, tile.rows.into(), team.rows().into()],
        |row| {
            let ((address, valid), to) =
                (locate(row), tile.walk(k, tile.place(k, row, byte), PANEL));
            let from = Global::from(k.mad_wide(byte, 1, address));
            for panel in 0..tile.panels {
                k.copy_async(to.at(0, panel), from.plus(panel * PANEL), CHUNK, valid);
            }
        },
    );
}

impl Team {
    /// The rows that the team covers at once.
    fn rows(self) -> usize {
        self.size / THREADS_PER_ROW
    }
}
