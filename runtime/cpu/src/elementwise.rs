//! Tensor closures and `scatter`.

use attnc_ir::{Exprs, MAX_RANK, Map, Scatter, Type, Value, Var};

use crate::code::gather::{self, Index, Values};
use crate::code::{AREA, Code, Context, Extent, SIDE, Shape};

/// A shape, cut into rectangles: pieces of the last axis, by rows of all the others.
pub(crate) struct Grid {
    shape: [i64; MAX_RANK],
    rank: usize,
    rows: usize,
    columns: usize,
    step: Extent,
}

/// One rectangle of a [`Grid`].
struct Piece {
    extent: Extent,
    /// For each axis, its index in each row; for the last, in each column.
    indices: [[i64; SIDE]; MAX_RANK],
}

impl Grid {
    pub fn new(extents: impl IntoIterator<Item = i64>) -> Grid {
        let (mut shape, mut rank) = ([1; MAX_RANK], 0);
        for extent in extents {
            shape[rank] = extent.max(0);
            rank += 1;
        }
        let last = rank.max(1) - 1;
        let rows = (shape[..last].iter()).fold(1, |rows, &n| (n as usize).saturating_mul(rows));
        let columns = shape[last] as usize;
        let inner = columns.clamp(1, SIDE);
        // Half the largest rectangle keeps more registers in the first-level cache.
        let outer = (AREA / 2 / inner).min(SIDE);
        Grid {
            shape,
            rank,
            rows,
            columns,
            step: Extent { outer, inner },
        }
    }

    pub fn pieces(&self) -> usize {
        (self.rows.div_ceil(self.step.outer)).saturating_mul(self.columns.div_ceil(self.step.inner))
    }

    /// Runs `code` on each of some pieces, then `finish`.
    fn walk(
        &self,
        context: Context,
        code: &mut Code,
        pieces: impl Iterator<Item = usize>,
        mut finish: impl FnMut(&Code, &Piece),
    ) {
        let mut piece = Piece {
            extent: self.step,
            indices: [[0; SIDE]; MAX_RANK],
        };
        code.forget();
        for number in pieces {
            self.locate(number, &mut piece);
            for axis in 0..self.rank {
                let count = along(axis, self.rank).count(piece.extent);
                let indices = piece.indices[axis][..count].iter().copied();
                code.set(Var::Index(axis as u8), indices);
            }
            code.run(context, piece.extent);
            finish(code, &piece);
        }
    }

    fn locate(&self, number: usize, piece: &mut Piece) {
        let across = self.columns.div_ceil(self.step.inner);
        let (row, column) = (
            number / across * self.step.outer,
            number % across * self.step.inner,
        );
        piece.extent = Extent {
            outer: self.step.outer.min(self.rows - row),
            inner: self.step.inner.min(self.columns - column),
        };
        let last = self.rank.max(1) - 1;
        for (index, n) in piece.indices[last][..piece.extent.inner]
            .iter_mut()
            .zip(column..)
        {
            *index = n as i64;
        }
        let (mut at, mut rest) = ([0; MAX_RANK], row as i64);
        for axis in (0..last).rev() {
            (at[axis], rest) = (rest % self.shape[axis], rest / self.shape[axis]);
        }
        for row in 0..piece.extent.outer {
            let mut carry = 1;
            for axis in (0..last).rev() {
                piece.indices[axis][row] = at[axis];
                at[axis] += carry;
                carry = i64::from(at[axis] == self.shape[axis]);
                at[axis] *= 1 - carry;
            }
        }
    }
}

/// How a rectangle's index along an axis varies.
pub(crate) fn along(axis: usize, rank: usize) -> Shape {
    if axis + 1 == rank {
        Shape::Inner
    } else {
        Shape::Outer
    }
}

/// Compiles expressions over the indices of a tensor, and over attention's result.
pub(crate) fn compile(exprs: &Exprs, roots: &[(Value, Shape)], rank: usize) -> Code {
    Code::new(exprs, roots, &|var| match var {
        Var::Index(axis) => along(axis.into(), rank),
        _ => Shape::Full,
    })
}

pub(crate) fn compile_scatter(exprs: &Exprs, scatter: &Scatter) -> Code {
    let guard = scatter.guard.expect("an optimised scatter has a guard");
    let mut roots = vec![(scatter.value, Shape::Full), (guard, Shape::Full)];
    roots.extend(scatter.position.iter().map(|&at| (at, Shape::Uniform)));
    compile(exprs, &roots, scatter.shape.len())
}

pub(crate) fn map(
    context: Context,
    map: &Map,
    grid: &Grid,
    code: &mut Code,
    pieces: impl Iterator<Item = usize>,
) {
    let target = context.memory.stored(map.target);
    grid.walk(context, code, pieces, |code, piece| {
        let at: [Index; MAX_RANK] =
            std::array::from_fn(|axis| Index(along(axis, grid.rank), &piece.indices[axis]));
        let (at, values) = (&at[..grid.rank], values(code, target.dtype.ty()));
        gather::store(context.level, target, (at, None), piece.extent, values);
    });
}

/// One worker does all of it, so that the same write always wins a contested place.
pub(crate) fn scatter(context: Context, scatter: &Scatter, grid: &Grid, code: &mut Code) {
    let target = context.memory.stored(scatter.target);
    grid.walk(context, code, 0..grid.pieces(), |code, piece| {
        let mut at = [Index::default(); MAX_RANK];
        for (axis, at) in at[..target.rank].iter_mut().enumerate() {
            *at = Index(code.shape(2 + axis), code.result(2 + axis));
        }
        let place = (&at[..target.rank], Some(code.result(1)));
        let values = values(code, target.dtype.ty());
        gather::store(context.level, target, place, piece.extent, values);
    });
}

fn values(code: &Code, ty: Type) -> Values<'_> {
    Values(match ty {
        Type::Bool => code.result(0),
        Type::Int => bytemuck::cast_slice(code.result::<i64>(0)),
        Type::Float => bytemuck::cast_slice(code.result::<f32>(0)),
    })
}
