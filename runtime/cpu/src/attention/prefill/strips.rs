//! A task's queries and running sums, with the rows along the lanes.

use std::ops::Range;

use super::product::Product;
use crate::attention::computed::{OperandReader, Staging};
use crate::attention::matrix::{Matrix, MatrixMut};
use crate::attention::operands::Operands;
use crate::attention::rows::TaskRows;
use crate::attention::schedule::Task;
use crate::attention::spec::Spec;
use crate::attention::stage;
use crate::attention::sums::RowSums;
use crate::attention::tiles::MAX_STRIPS;
use crate::attention::weighting::{MAX_STRIP_ROWS, RowStats, StripStats};
use crate::buffer::{Buffer, try_filled};
use crate::code::MAX_SIDE;
use crate::error::OutOfMemory;
use crate::level::Level;
use crate::simd::MAX_LANES;

/// A task's queries and results take at most this many words, to stay in the second-level cache.
const RESIDENT_WORDS: usize = 64 * 1024;
/// Unless that would leave it fewer rows than this.
const MIN_TASK_ROWS: usize = 64;

/// The size of a strip's matrices, in words.
#[derive(Clone, Copy)]
pub(super) struct StripShape {
    pub rows: usize,
    pub query_columns: usize,
    /// In whole granules of the product.
    pub result_columns: usize,
}

/// Every strip of a task.
pub(super) struct Strips {
    pub shape: StripShape,
    level: Level,
    queries: Buffer,
    results: Buffer,
    stats: Vec<StripStats>,
    tiles_summed: [usize; MAX_STRIPS],
    /// One strip's queries before they are transposed, or its results after.
    row_major: Buffer,
    /// The stats that go with those results.
    row_stats: [RowStats; MAX_STRIP_ROWS],
    reader: OperandReader,
    staging: Staging,
}

impl StripShape {
    pub fn new(spec: &Spec, product: &(dyn Product + 'static)) -> StripShape {
        StripShape {
            rows: 2 * spec.level.lanes(),
            query_columns: product.steps(spec.head_dim),
            result_columns: spec.value_dim.next_multiple_of(product.granule()),
        }
    }

    /// A power of two.
    pub fn max_task_rows(self) -> usize {
        let fitting = RESIDENT_WORDS / (self.query_pitch() + self.result_pitch());
        (1 << fitting.ilog2()).clamp(MIN_TASK_ROWS, MAX_SIDE)
    }

    /// A strip's rows in the task.
    pub fn rows_of(self, strip: usize) -> Range<usize> {
        strip * self.rows..(strip + 1) * self.rows
    }

    /// The columns with the padding that transposition needs, as it takes whole squares.
    fn query_pitch(self) -> usize {
        self.query_columns.next_multiple_of(MAX_LANES)
    }

    fn result_pitch(self) -> usize {
        self.result_columns.next_multiple_of(MAX_LANES)
    }

    fn queries_start(self, strip: usize) -> usize {
        strip * self.rows * self.query_pitch()
    }

    fn results_start(self, strip: usize) -> usize {
        strip * self.rows * self.result_pitch()
    }
}

impl Strips {
    pub fn new(spec: &Spec, shape: StripShape) -> Result<Strips, OutOfMemory> {
        let task_rows = shape.max_task_rows();
        let strips = task_rows / shape.rows;
        assert!(strips <= MAX_STRIPS);
        Ok(Strips {
            shape,
            level: spec.level,
            reader: OperandReader::new(&spec.queries)?,
            staging: Staging::new(shape.rows * spec.queries.staged_row_bytes())?,
            queries: Buffer::new(task_rows * shape.query_pitch())?,
            results: Buffer::new(task_rows * shape.result_pitch())?,
            stats: try_filled(strips, StripStats::EMPTY)?,
            tiles_summed: [0; MAX_STRIPS],
            row_major: Buffer::new(shape.rows * shape.query_pitch().max(shape.result_pitch()))?,
            row_stats: [RowStats::EMPTY; MAX_STRIP_ROWS],
        })
    }

    /// See [`OperandReader::invalidate`].
    pub fn invalidate(&mut self) {
        self.reader.invalidate();
    }

    /// Starts a task. A strip's queries and sums are stale until it is set up for its first tile.
    pub fn begin(&mut self) {
        self.tiles_summed.fill(0);
    }

    pub fn tiles_summed(&self, strip: usize) -> usize {
        self.tiles_summed[strip]
    }

    /// Notes that a strip takes one more tile.
    pub fn count_tile(&mut self, strip: usize) {
        self.tiles_summed[strip] += 1;
    }

    pub fn load_queries(
        &mut self,
        product: &dyn Product,
        task: &Task,
        rows: &TaskRows,
        strip: usize,
    ) {
        let shape = self.shape;
        let Operands { context, q, .. } = task.operands;
        let offsets = &mut [0; MAX_STRIP_ROWS][..shape.rows];
        let index_of = |row| rows.index(task, shape.rows_of(strip).start + row);
        let q = self
            .reader
            .queries(*context, q, index_of, offsets, &mut self.staging);
        let columns = &mut self.queries[shape.queries_start(strip)..];
        if product.elements_per_word() == 1 && q.depth >= self.level.lanes() {
            return stage::columns(self.level, q, offsets, columns);
        }
        let packed = MatrixMut::new(&mut self.row_major, shape.query_pitch());
        product.pack_queries(self.level, q, offsets, packed);
        stage::transpose(
            self.level,
            Matrix::new(&self.row_major, shape.query_pitch()),
            MatrixMut::new(columns, shape.rows),
        );
    }

    pub fn clear_sums(&mut self, strip: usize) {
        for results in self.results_from(strip).take(1) {
            results.fill(0.0);
        }
        self.stats[strip] = StripStats::EMPTY;
    }

    /// A row-major copy of a strip's sums, without the rows that only pad it.
    pub fn sums(&mut self, task: &Task, strip: usize) -> RowSums<'_> {
        if self.tiles_summed[strip] == 0 {
            self.clear_sums(strip);
        }
        let shape = self.shape;
        stage::transpose(
            self.level,
            Matrix::new(&self.results[shape.results_start(strip)..], shape.rows),
            MatrixMut::new(&mut self.row_major, shape.result_pitch()),
        );
        let first_row = shape.rows_of(strip).start;
        let stats = &mut self.row_stats[..shape.rows.min(task.rows.len() - first_row)];
        for (row, stats) in stats.iter_mut().enumerate() {
            *stats = self.stats[strip].row(row);
        }
        RowSums {
            first_row,
            stats,
            values: MatrixMut::new(&mut self.row_major, shape.result_pitch()),
        }
    }

    pub fn queries(&self, strip: usize) -> &[f32] {
        let shape = self.shape;
        &self.queries[shape.queries_start(strip)..][..shape.query_columns * shape.rows]
    }

    pub fn stats(&mut self, strip: usize) -> &mut StripStats {
        &mut self.stats[strip]
    }

    /// The weighted values of each strip, from this one on. There are none for `scores`.
    pub fn results_from(&mut self, strip: usize) -> impl Iterator<Item = &mut [f32]> {
        let shape = self.shape;
        let all = &mut self.results[shape.results_start(strip)..];
        let strips = all.chunks_mut(shape.results_start(1).max(1));
        strips.map(move |results| &mut results[..shape.result_columns * shape.rows])
    }
}
