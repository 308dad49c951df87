//! The shapes of an attention, and the lengths, offsets and pages that say which rows count.

use std::collections::HashSet;

use attnc_ir::{DType, Scalar};

use super::draft::{Dim, Draft, Tensor};

/// The most query-key pairs of one attention, at head dimensions of 64.
const PAIRS: i64 = 40_000;

/// What the query side and the key side share.
#[derive(Clone)]
pub(super) struct Problem {
    pub batch: Dim,
    pub heads: Dim,
    pub kv_heads: Dim,
    pub dim: i64,
    pub value_dim: i64,
    pub dtype: DType,
    pub heads_first: bool,
    pub queries: i64,
    pub keys: i64,
}

/// The queries, or the keys and values.
#[derive(Clone)]
pub(super) struct Side {
    /// Every axis but the last.
    pub dims: Vec<Dim>,
    pub row_axis: usize,
    /// `i` or `j` is below this.
    pub positions: Dim,
    /// What it adds to the call.
    pub options: Vec<String>,
    /// The batch index or page, and the row, of all that belongs to a sequence.
    used: HashSet<(i64, i64)>,
}

impl Side {
    pub fn shape(&self, depth: i64) -> Vec<Dim> {
        [&self.dims[..], &[Dim::fixed(depth)]].concat()
    }

    pub fn head_axis(&self) -> usize {
        if self.row_axis == 1 { 2 } else { 1 }
    }

    /// Whether the row at this row-major position can affect a result.
    pub fn uses(&self, row: usize) -> bool {
        let index = |axis: usize| {
            let inner: i64 = self.dims[axis + 1..].iter().map(|dim| dim.value).product();
            row as i64 / inner % self.dims[axis].value
        };
        let outer = if self.row_axis == 0 { 0 } else { index(0) };
        self.used.contains(&(outer, index(self.row_axis)))
    }
}

impl Draft {
    pub fn problem(&mut self) -> Problem {
        let dtype = [DType::F16, DType::Bf16, DType::F32][self.choose.weighted(&[6, 3, 2])];
        let heads_first = !self.choose.chance(40);
        let dim = self.part("depth", Draft::depth);
        let value_dim = self.maybe("value depth", 20, Draft::depth).unwrap_or(dim);
        let decodes = self.choose.chance(30);
        let mut queries = self.part("queries", |this| match decodes {
            true => this.choose.pick(&[1, 1, 1, 2, 3, 5, 8, 9, 16, 17]),
            false => this.length(2),
        });
        let mut keys = self.part("keys", |this| {
            // Only a long cache is shared out among blocks.
            let is_long = this.choose.chance(15);
            this.length(if is_long {
                40
            } else if decodes {
                9
            } else {
                5
            })
        });
        let mut batch = [1, 2, 3, 5, 0][self.choose.weighted(&[40, 40, 15, 4, 1])];
        let mut kv_heads = [1, 2, 3][self.choose.weighted(&[6, 3, 1])];
        let mut group = [1, 2, 3, 4, 7, 8, 20][self.choose.weighted(&[20, 8, 4, 4, 1, 2, 1])];
        // The factors take turns in being halved, from a chosen one on.
        let weight = (dim + value_dim).max(128) * if dtype == DType::F32 { 2 } else { 1 };
        let mut turn = self.choose.below(5);
        while batch * kv_heads * (group * queries).max(16) * keys.max(32) * weight > PAIRS * 128 {
            let factors = [
                &mut batch,
                &mut kv_heads,
                &mut group,
                &mut queries,
                &mut keys,
            ];
            *factors[turn % 5] = (*factors[turn % 5] + 1) / 2;
            turn += 1;
        }
        Problem {
            batch: self.size("B", batch, 60),
            heads: self.size("H", kv_heads * group, 15),
            kv_heads: self.size("HK", kv_heads, 15),
            dim,
            value_dim,
            dtype,
            heads_first,
            queries,
            keys,
        }
    }

    pub fn query_side(&mut self, problem: &Problem) -> Side {
        match self.choose.chance(30) {
            true => self.packed(problem, &problem.heads, problem.queries, "q"),
            false => self.dense(problem, &problem.heads, problem.queries, "q"),
        }
    }

    pub fn key_side(&mut self, problem: &Problem) -> Side {
        match self
            .choose
            .weighted(&[5, 2, if self.candidates.is_some() { 1 } else { 3 }])
        {
            0 => self.dense(problem, &problem.kv_heads, problem.keys, "kv"),
            1 => self.packed(problem, &problem.kv_heads, problem.keys, "kv"),
            _ => self.paged(problem),
        }
    }

    fn depth(&mut self) -> i64 {
        match self.choose.weighted(&[10, 5, 3, 1]) {
            0 => self.choose.pick(&[8, 16, 32, 64, 64, 64, 128]),
            1 => self.choose.between(1, 16) * 8,
            2 => self.choose.between(1, 70),
            _ if self.candidates.is_some() => self.choose.pick(&[130, 160, 192, 256]),
            _ => self.choose.pick(&[130, 160, 192, 256, 260, 320, 512, 576]),
        }
    }

    /// Up to about `most` times 64, and often at the edge of a tile.
    fn length(&mut self, most: i64) -> i64 {
        match self.choose.weighted(&[30, 20, 1]) {
            0 => self.choose.between(1, most * 64 + 40),
            1 => self.choose.between(1, most) * 64 + self.choose.pick(&[0, 1, -1]),
            _ => 0,
        }
    }

    fn dense(&mut self, problem: &Problem, heads: &Dim, rows: i64, prefix: &str) -> Side {
        let rows = self.size(if prefix == "q" { "M" } else { "N" }, rows, 65);
        let mut side = four_axes(problem, &problem.batch, heads, &rows);
        let lengths = self.lengths(problem, &mut side, prefix, 35);
        for (b, length) in (0..).zip(lengths) {
            side.used.extend((0..length).map(|row| (b, row)));
        }
        side
    }

    fn packed(&mut self, problem: &Problem, heads: &Dim, longest: i64, prefix: &str) -> Side {
        // Rows that two sequences write are unspecified, and a gradient writes the keys' too.
        let may_overlap = prefix != "q" && self.candidates.is_none();
        let mut offsets = vec![self.choose.pick(&[0, 0, 0, 0, 3, -2])];
        for b in 0..problem.batch.value as usize {
            let length = self.part("length", |this| this.used_length(longest));
            offsets.push(offsets[b] + if may_overlap { length } else { length.max(0) });
        }
        let end = offsets.iter().max().copied().unwrap_or(0);
        let rows = (end + self.choose.pick(&[0, 0, 0, 5, 70, -3])).max(0);
        let rows = self.size("T", rows, 75);
        let tensor = self.metadata("offsets", &[problem.batch.plus(1)], &mut offsets);
        let mut side = Side {
            dims: vec![rows.clone(), heads.clone()],
            row_axis: 0,
            options: vec![format!("{prefix}_offsets = {}", tensor.name)],
            used: HashSet::new(),
            positions: Dim::fixed(longest),
        };
        let lengths = self.lengths(problem, &mut side, prefix, 20);
        let has_lengths = side.options.len() > 1;
        for (pair, length) in offsets.windows(2).zip(lengths) {
            let start = pair[0].max(0);
            let room = start..pair[1].min(rows.value);
            let used = room.take(if has_lengths && length < longest {
                length as usize
            } else {
                usize::MAX
            });
            side.used.extend(used.map(|row| (0, row)));
        }
        side.positions = rows;
        side
    }

    fn paged(&mut self, problem: &Problem) -> Side {
        let slots = self
            .choose
            .pick(&[16, 16, 16, 1, 2, 3, 8, 24, 32, 64, 64, 100, 128, 256]);
        let width = (problem.keys + slots - 1) / slots;
        let entries = problem.batch.value * width;
        let pool = (entries + self.choose.pick(&[0, 1, 2, -1])).max(0);
        let absent = self.choose.pick(&[0, 0, 0, 10, 50]);
        let mut rng = fastrand::Rng::with_seed(self.choose.below(256) as u64);
        let mut pages: Vec<i64> = (0..entries.max(pool)).collect();
        rng.shuffle(&mut pages);
        pages.truncate(entries as usize);
        for page in &mut pages {
            if rng.u32(..100) < absent {
                *page = [-1, -1, pool, i32::MAX.into(), 0][rng.usize(..5)];
            }
        }
        let (pool, width) = (self.size("POOL", pool, 70), self.size("P", width, 60));
        let table = self.metadata("pages", &[problem.batch.clone(), width.clone()], &mut pages);
        let mut side = four_axes(problem, &pool, &problem.kv_heads, &Dim::fixed(slots));
        side.positions = Dim::fixed(width.value * slots);
        side.options.push(format!("pages = {}", table.name));
        for (b, length) in (0..).zip(self.lengths(problem, &mut side, "kv", 85)) {
            let page = |j| pages[(b * width.value + j / slots) as usize];
            side.used.extend((0..length).map(|j| (page(j), j % slots)));
        }
        side
    }

    /// Each sequence's clamped length, which with this chance a tensor gives.
    fn lengths(
        &mut self,
        problem: &Problem,
        side: &mut Side,
        prefix: &str,
        percent: u32,
    ) -> Vec<i64> {
        let most = side.positions.value;
        let mut lengths = vec![most; problem.batch.value as usize];
        self.maybe("lengths", percent, |this| {
            lengths.fill_with(|| this.part("length", |this| this.used_length(most)));
            if let (true, Some(first)) = (this.choose.chance(5), lengths.first_mut()) {
                *first = this.choose.pick(&[i32::MAX.into(), 1 << 32, i64::MIN]);
            }
            let batch = std::slice::from_ref(&problem.batch);
            let tensor = this.metadata("lengths", batch, &mut lengths);
            side.options.push(format!("{prefix}_len = {}", tensor.name));
        });
        lengths.iter().map(|&n| n.clamp(0, most)).collect()
    }

    fn used_length(&mut self, most: i64) -> i64 {
        match self.choose.weighted(&[6, 10, 2, 1, 1]) {
            0 => most,
            1 => self.choose.between(0, most),
            2 => self.choose.between(0, 2),
            3 => most + 3,
            _ => -4,
        }
    }

    /// `values` become what the chosen type holds.
    fn metadata(&mut self, stem: &str, dims: &[Dim], values: &mut [i64]) -> Tensor {
        let dtype = [DType::I32, DType::I64, DType::U32][self.choose.weighted(&[6, 2, 1])];
        for value in values.iter_mut() {
            let least = if stem == "offsets" && dtype == DType::U32 {
                0
            } else {
                i64::MIN
            };
            *value = dtype.round(Scalar::Int(least.max(*value))).int();
        }
        let input = self.input(stem, dtype, dims, |_, at| Scalar::Int(values[at]));
        self.disguised(input)
    }
}

fn four_axes(problem: &Problem, outer: &Dim, heads: &Dim, rows: &Dim) -> Side {
    let (head_axis, row_axis) = if problem.heads_first { (1, 2) } else { (2, 1) };
    let mut dims = vec![outer.clone(); 3];
    (dims[head_axis], dims[row_axis]) = (heads.clone(), rows.clone());
    Side {
        dims,
        row_axis,
        positions: rows.clone(),
        options: Vec::new(),
        used: HashSet::new(),
    }
}
