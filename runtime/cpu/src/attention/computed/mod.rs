//! Operands that are computed on the way to the products, a few rows at a time.
//!
//! Bytecode can compute any operand. Two forms that [`form`] finds take less: a *gather* is read
//! where it is stored, and an operand that is *scaled*, a stored code times a factor that many
//! columns share, is decoded in one pass, or for most signed [`bytes`] by the products themselves.

mod bytes;
mod codes;
mod form;
mod gather;
mod reader;
mod scale;
mod staging;

use std::sync::Arc;

use attnc_ir::{Attention, Axes, DType, Expr, Program, Tensor, Value, Var};

use self::bytes::Splitting;
pub(super) use self::bytes::{ScaledBytes, ScaledTile};
use self::codes::Codes;
pub(super) use self::form::MAX_SOURCES;
use self::form::{Columns, Scaled, StoredChunks};
pub(super) use self::gather::{GatherCode, Gathers, Source};
pub(super) use self::reader::{HeadRows, OperandReader};
use self::scale::CHUNK_COLUMNS;
pub(super) use self::scale::PROGRESS_ROWS;
pub(super) use self::staging::Staging;
use crate::code::{Bytecode, Compiler, MAX_SIDE, Shape, Variables};

/// The most rows that are computed together, over all heads.
pub(super) const MAX_ROWS: usize = MAX_SIDE;

/// How an operand's rows are found.
pub(super) struct OperandCode {
    /// The type in which the products get them.
    pub dtype: DType,
    /// The stored rows behind them. A gather has one, which it is.
    pub sources: Vec<Source>,
    /// Absent if the rows are read where they are stored.
    computation: Option<Arc<Computation>>,
}

/// What computes an operand's elements.
struct Computation {
    axes: Axes,
    dtype: DType,
    depth: usize,
    scaling: Option<Scaling>,
    /// Without a scaling, the elements. With one, the factor of each chunk of each row and then each
    /// row's guards, unless the factors are stored.
    bytecode: Option<Bytecode>,
}

/// How each *chunk* of neighbouring columns is decoded.
struct Scaling {
    /// The first column of each chunk.
    columns: Vec<usize>,
    codes: Codes,
    code_places: Places,
    /// Present if the factors are stored as they are, and there are no guards.
    factor_places: Option<Places>,
    guards: usize,
    /// Present if a product can scale the codes as it reads them.
    splitting: Option<Splitting>,
}

/// Where something is stored for each chunk.
struct Places {
    /// Its number among the operand's sources.
    source: usize,
    /// For each chunk, the indices within a row of the source.
    indices: Vec<Vec<i64>>,
}

impl OperandCode {
    pub fn stored(dtype: DType) -> OperandCode {
        OperandCode {
            dtype,
            sources: Vec::new(),
            computation: None,
        }
    }

    pub fn of_queries(program: &Program, op: &Attention) -> OperandCode {
        let q = op.operands.q;
        let axes = op.q_axes();
        let by_row = axes.batch.into_iter().chain([axes.head, axes.row]);
        let columns = Columns::of(program, q);
        let compiler = RowCompiler::new(&columns, axes, by_row);
        let compile = |&element| Arc::new(compiler.whole(element));
        OperandCode {
            dtype: program.tensors[q].dtype,
            sources: Vec::new(),
            computation: op.computed.get(&q).map(compile),
        }
    }

    /// For `k` or `v`. `heads_vary` says whether a task may have several key heads.
    pub fn of_keys(program: &Program, op: &Attention, tensor: Tensor, heads_vary: bool) -> Self {
        let mut code = OperandCode::stored(program.tensors[tensor].dtype);
        let Some(&element) = op.computed.get(&tensor) else {
            return code;
        };
        let columns = Columns::of(program, tensor);
        if let Some(gather) = op.gather(program, tensor) {
            code.dtype = program.tensors[gather.base].dtype;
            code.sources.push(Source::of_gather(gather, columns.count));
            return code;
        }
        let axes = op.kv_axes();
        let page_axis = axes.batch.filter(|_| op.domain.keys.page.is_some());
        let head_axis = heads_vary.then_some(axes.head);
        let by_row = [page_axis, head_axis, Some(axes.row)].into_iter().flatten();
        let compiler = RowCompiler::new(&columns, axes, by_row);
        let computation = match columns.as_scaled(element) {
            Some(scaled) => compiler.scaled(scaled, &mut code.sources),
            None => compiler.whole(element),
        };
        for load in columns.loads_by_key(axes, element) {
            if code.sources.len() < MAX_SOURCES {
                columns.add_source(axes, load, &mut code.sources);
            }
        }
        code.computation = Some(Arc::new(computation));
        code
    }

    pub fn is_staged(&self) -> bool {
        self.computation.is_some()
    }

    /// Whether [`OperandReader::scaled_bytes`] gives its tiles, unless their factors are huge.
    pub fn has_scaled_bytes(&self) -> bool {
        let scaling = self
            .computation
            .as_ref()
            .and_then(|own| own.scaling.as_ref());
        scaling.is_some_and(|scaling| scaling.splitting.is_some())
    }

    /// The bytes of a row in a [`Staging`], or 0 if the operand needs none.
    pub fn staged_row_bytes(&self) -> usize {
        let computation = self.computation.as_ref();
        computation.map_or(0, |own| own.depth * own.dtype.bytes())
    }
}

/// Compiles the expressions of one operand, for rectangles of its rows and columns.
struct RowCompiler<'a> {
    columns: &'a Columns<'a>,
    axes: Axes,
    variables: Variables,
}

impl<'a> RowCompiler<'a> {
    /// The rows that are computed together differ along `row_axes`.
    fn new(columns: &'a Columns, axes: Axes, row_axes: impl Iterator<Item = usize>) -> Self {
        let by_row = row_axes.map(|axis| Var::Index(axis as u8));
        RowCompiler {
            columns,
            axes,
            variables: Variables::new(by_row, [columns.index]),
        }
    }

    fn whole(&self, element: Value) -> Computation {
        self.finish(None, &[(element, Shape::Full)])
    }

    fn scaled(&self, scaled: Scaled, sources: &mut Vec<Source>) -> Computation {
        let mut places = |stored: StoredChunks| Places {
            source: self.columns.add_source(self.axes, stored.load, sources),
            indices: stored.indices,
        };
        let stored_factors = self.columns.as_stored_factors(scaled.factor);
        let stored_factors = stored_factors.filter(|_| scaled.guards.is_empty());
        let splitting = stored_factors
            .as_ref()
            .and_then(|factors| self.splitting(scaled.codes, factors));
        let scaling = Scaling {
            columns: self.columns.chunks(),
            codes: scaled.codes,
            code_places: places(scaled.stored_codes),
            factor_places: stored_factors.map(places),
            splitting,
            guards: scaled.guards.len(),
        };
        let mut roots = Vec::new();
        if scaling.factor_places.is_none() {
            roots.push((scaled.factor, Shape::Full));
            roots.extend(scaled.guards.iter().map(|&guard| (guard, Shape::Outer)));
        }
        self.finish(Some(scaling), &roots)
    }

    fn splitting(&self, codes: Codes, factors: &StoredChunks) -> Option<Splitting> {
        let program = self.columns.program;
        let has_whole_chunks = self.columns.count.is_multiple_of(CHUNK_COLUMNS);
        match (codes, &program.exprs[factors.load]) {
            (Codes::Signed, &Expr::Load(_, stored, _)) if has_whole_chunks => {
                Splitting::new(stored, program.tensors[self.columns.tensor].dtype)
            }
            _ => None,
        }
    }

    fn finish(&self, scaling: Option<Scaling>, roots: &[(Value, Shape)]) -> Computation {
        let program = self.columns.program;
        let info = &program.tensors[self.columns.tensor];
        let compiler = Compiler::new(program, self.variables).indexed_by(&info.shape);
        Computation {
            axes: self.axes,
            dtype: info.dtype,
            depth: self.columns.count,
            scaling,
            bytecode: (!roots.is_empty()).then(|| compiler.results(roots)),
        }
    }
}
