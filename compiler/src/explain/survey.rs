//! Walks an attention's tiles as a kernel would, for one head of one sequence at full length.

use std::ops::Range;

use attnc_ir::{Attention, Evaluator, Keys, Program, SIZE_LIMIT, Size, SizesOnly};
use attnc_ir::{TileTests, Value, Var};

use super::guess::Guesser;
use crate::gpu::Tile;
use crate::passes::memory::sizes_in;

/// The length of a sequence whose size is neither given nor bounded.
const USUAL_LENGTH: i64 = 2048;
/// Beyond so many rows of tiles, a sample of them stands for all.
const MAX_ROWS: i64 = 256;
/// After so many tests in one row of tiles, a sample of as many stands for the rest of it.
const MAX_TESTS: i64 = 128;

/// What becomes of a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    /// No mask is evaluated.
    Full,
    Partial,
    /// It depends on what a tensor holds.
    RunTime,
    /// It lies outside every row's range of keys.
    OutOfRange,
    /// The tile test finds it empty.
    Empty,
}

pub(super) struct Survey {
    pub tile: Tile,
    pub q_len: i64,
    pub kv_len: i64,
    /// Whether some tiles stand for others.
    pub sampled: bool,
    bands: Vec<Band>,
}

/// Rows of tiles for which one was walked.
struct Band {
    rows: Range<i64>,
    runs: Vec<(Range<i64>, Fate)>,
}

impl Fate {
    pub const LEGEND: [(Fate, &str); 5] = [
        (Fate::Full, "full"),
        (Fate::Partial, "partial"),
        (Fate::RunTime, "decided at run time"),
        (Fate::OutOfRange, "skipped by the key range"),
        (Fate::Empty, "skipped by the tile test"),
    ];

    pub fn is_skipped(self) -> bool {
        matches!(self, Fate::OutOfRange | Fate::Empty)
    }
}

impl Survey {
    pub fn of(
        program: &Program,
        attention: &Attention,
        given: &[(Size, i64)],
        tile: Tile,
    ) -> Survey {
        let (sizes, [q_len, kv_len]) = lengths(program, attention, given);
        let folded = attention.folded.as_ref().expect("the program is optimised");
        let pages = match attention.keys {
            Keys::Paged { table, .. } => Some(table),
            Keys::Dense { .. } | Keys::Packed { .. } => None,
        };
        let mut walker = Walker {
            guesser: Guesser::new(program, &sizes, attention.mask, pages),
            range: [folded.first, folded.end],
            tests: folded.residual,
            keys: tile.keys.into(),
            kv_len,
            sampled: false,
        };
        walker
            .guesser
            .set(&[(Var::QLen, q_len), (Var::KvLen, kv_len)]);
        let height = i64::from(tile.rows);
        let rows = div_ceil(q_len, height);
        let band = |(rows, row): (Range<i64>, i64)| Band {
            rows,
            runs: walker.walk(row * height..q_len.min((row + 1) * height)),
        };
        let bands = strata(0..rows, MAX_ROWS).map(band).collect();
        Survey {
            tile,
            q_len,
            kv_len,
            sampled: walker.sampled || rows > MAX_ROWS,
            bands,
        }
    }

    /// The rows and the columns of tiles.
    pub fn grid(&self) -> [i64; 2] {
        [
            div_ceil(self.q_len, self.tile.rows.into()),
            div_ceil(self.kv_len, self.tile.keys.into()),
        ]
    }

    /// The share of all tiles, from 0 to 1, that have this fate.
    pub fn share(&self, fate: Fate) -> f64 {
        let count = |band: &Band| {
            let runs = band.runs.iter().filter(|run| run.1 == fate);
            (band.rows.end - band.rows.start) * runs.map(|run| run.0.end - run.0.start).sum::<i64>()
        };
        let [rows, columns] = self.grid();
        self.bands.iter().map(count).sum::<i64>() as f64 / (rows * columns).max(1) as f64
    }

    /// At most so many rows and columns of cells. A cell of several kinds of tiles is partial.
    pub fn picture(&self, most: [i64; 2]) -> Vec<Vec<Fate>> {
        let [rows, columns] = self.grid();
        let overlap = |a: &Range<i64>, b: &Range<i64>| a.start < b.end && b.start < a.end;
        let join = |a: Fate, b: Fate| match (a, b) {
            _ if a == b || (a.is_skipped() && b.is_skipped()) => a,
            (Fate::RunTime, _) | (_, Fate::RunTime) => Fate::RunTime,
            _ => Fate::Partial,
        };
        let line = |(rows, _): (Range<i64>, i64)| {
            let bands: Vec<&Band> = self
                .bands
                .iter()
                .filter(|band| overlap(&band.rows, &rows))
                .collect();
            let cell = |(columns, _): (Range<i64>, i64)| {
                let runs = bands.iter().flat_map(|band| {
                    let first = band.runs.partition_point(|run| run.0.end <= columns.start);
                    band.runs[first..]
                        .iter()
                        .take_while(|run| run.0.start < columns.end)
                });
                runs.map(|run| run.1)
                    .reduce(join)
                    .unwrap_or(Fate::OutOfRange)
            };
            strata(0..columns, most[1]).map(cell).collect()
        };
        strata(0..rows, most[0]).map(line).collect()
    }
}

struct Walker<'a> {
    guesser: Guesser<'a>,
    /// A row's `first` and `end`.
    range: [Value; 2],
    tests: Option<TileTests>,
    keys: i64,
    kv_len: i64,
    sampled: bool,
}

/// The keys that some row of a tile sees, and those that every row does.
#[derive(Clone, Copy)]
struct Reach {
    some: [i64; 2],
    all: [i64; 2],
}

impl Reach {
    fn add_row(&mut self, first: i64, end: i64) {
        if first < end {
            self.some = [self.some[0].min(first), self.some[1].max(end)];
        }
        self.all = [self.all[0].max(first), self.all[1].min(end)];
    }

    /// The same in columns of tiles: those that are touched, and those that are covered.
    fn columns(self, keys: i64, kv_len: i64) -> [Range<i64>; 2] {
        let Reach { some, all } = self;
        let covered = match all[1] == kv_len {
            true => div_ceil(kv_len, keys),
            false => all[1] / keys,
        };
        [
            some[0] / keys..div_ceil(some[1], keys),
            div_ceil(all[0], keys)..covered,
        ]
    }
}

impl Walker<'_> {
    /// The fates along one row of tiles, from its first column to its last.
    fn walk(&mut self, queries: Range<i64>) -> Vec<(Range<i64>, Fate)> {
        let (keys, kv_len) = (self.keys, self.kv_len);
        // These differ only if the range depends on a tensor.
        let [mut narrowest, mut widest] = [Reach {
            some: [kv_len, 0],
            all: [0, kv_len],
        }; 2];
        for query in queries.clone() {
            self.guesser.set(&[(Var::Query, query)]);
            let bounds = |key| self.guesser.bounds(key).map(|key| key.clamp(0, kv_len));
            let [first, end] = self.range.map(bounds);
            narrowest.add_row(first[1], end[0]);
            widest.add_row(first[0], end[1]);
        }
        self.guesser.set(&[
            (Var::FirstQuery, queries.start),
            (Var::LastQuery, queries.end - 1),
        ]);
        let [touched, covered] = narrowest.columns(keys, kv_len);
        let [maybe_touched, maybe_covered] = widest.columns(keys, kv_len);
        let tested = self.test(maybe_touched.clone());
        let fate = |column: i64| {
            if !maybe_touched.contains(&column) {
                return Fate::OutOfRange;
            }
            match tested[tested.partition_point(|run| run.0 <= column)].1 {
                Fate::Empty => Fate::Empty,
                _ if !touched.contains(&column) => Fate::RunTime,
                Fate::Full if !maybe_covered.contains(&column) => Fate::Partial,
                Fate::Full if !covered.contains(&column) => Fate::RunTime,
                fate => fate,
            }
        };
        let columns = div_ceil(kv_len, keys);
        let ranges = [&touched, &covered, &maybe_touched, &maybe_covered];
        let edges = ranges.into_iter().flat_map(|own| [own.start, own.end]);
        let edges = edges.chain(tested.iter().map(|run| run.0));
        let mut edges: Vec<i64> = edges.chain([0, columns]).collect();
        edges.sort_unstable();
        edges.dedup();
        let mut runs: Vec<(Range<i64>, Fate)> = Vec::new();
        for pair in edges.windows(2) {
            match (runs.last_mut(), fate(pair[0])) {
                (Some(last), fate) if last.1 == fate => last.0.end = pair[1],
                (_, fate) => runs.push((pair[0]..pair[1], fate)),
            }
        }
        runs
    }

    /// What the residual makes of these columns, as runs by their ends.
    fn test(&mut self, columns: Range<i64>) -> Vec<(i64, Fate)> {
        let tests = match self.tests {
            _ if columns.is_empty() => return Vec::new(),
            None => return vec![(columns.end, Fate::Full)],
            Some(tests) => tests,
        };
        let (mut runs, mut column) = (Vec::new(), columns.start);
        while column < columns.end && runs.len() < MAX_TESTS as usize {
            let fate = self.fate(tests, column);
            let leap = match fate {
                Fate::Empty => self.guesser.bounds(tests.next)[0] / self.keys,
                _ => 0,
            };
            column = leap.clamp(column + 1, columns.end);
            runs.push((column, fate));
        }
        self.sampled |= columns.end - column > MAX_TESTS;
        for (stratum, column) in strata(column..columns.end, MAX_TESTS) {
            runs.push((stratum.end, self.fate(tests, column)));
        }
        runs
    }

    fn fate(&mut self, tests: TileTests, column: i64) -> Fate {
        let first = column * self.keys;
        let last = self.kv_len.min(first + self.keys) - 1;
        let guesser = &mut self.guesser;
        guesser.set(&[(Var::FirstKey, first), (Var::LastKey, last)]);
        match guesser.bounds(tests.may) {
            [_, 0] => Fate::Empty,
            _ if guesser.bounds(tests.must)[0] == 1 => Fate::Full,
            _ if guesser.is_unknown(tests.element) => Fate::RunTime,
            _ => Fate::Partial,
        }
    }
}

/// A value for each size, and the numbers of queries and keys that follow from them.
fn lengths(
    program: &Program,
    attention: &Attention,
    given: &[(Size, i64)],
) -> (Vec<i64>, [i64; 2]) {
    let geometry = attention.geometry(program);
    let (kv_extent, slots) = match attention.keys {
        Keys::Paged { table, .. } => (
            program.tensors[table].shape[1],
            program.exprs.as_int(geometry.kv_rows).unwrap_or(1),
        ),
        Keys::Dense { .. } | Keys::Packed { .. } => (geometry.kv_rows, 1),
    };
    let sides = [(geometry.q_rows, 1), (kv_extent, slots)];
    let known = |size: Size| {
        given
            .iter()
            .find(|given| given.0 == size)
            .map(|given| given.1)
            .or(program.sizes[size].max)
    };
    let measure = |sizes: &[i64]| {
        sides.map(|(extent, unit)| {
            Evaluator::default()
                .int(program, &SizesOnly(sizes), extent)
                .saturating_mul(unit)
                .clamp(0, SIZE_LIMIT - 1)
        })
    };
    let mut sizes: Vec<i64> = program
        .sizes
        .keys()
        .map(|size| known(size).unwrap_or(1))
        .collect();
    // A length that nothing fixes is drawn as long as the other, unless that is a few new tokens.
    let length = measure(&sizes)
        .into_iter()
        .filter(|&length| length >= 256)
        .max()
        .unwrap_or(USUAL_LENGTH);
    for (extent, unit) in sides {
        for size in sizes_in(program, &[extent]).filter(|&size| known(size).is_none()) {
            sizes[size.as_u32() as usize] = div_ceil(length, unit);
        }
    }
    let lengths = measure(&sizes);
    (sizes, lengths)
}

/// Cuts a range into at most `most` even parts, each with one member that stands for it. The
/// members wander, so that a periodic mask does not look the same in all of them.
fn strata(range: Range<i64>, most: i64) -> impl Iterator<Item = (Range<i64>, i64)> {
    let length = range.end - range.start;
    let parts = length.min(most);
    (0..parts).map(move |part| {
        let [start, end] = [part, part + 1].map(|edge| range.start + edge * length / parts);
        let golden = (0.5 + part as f64 * 0.618_033_988_749_895).fract();
        (start..end, start + (golden * (end - start) as f64) as i64)
    })
}

fn div_ceil(a: i64, b: i64) -> i64 {
    (a + b - 1) / b
}
