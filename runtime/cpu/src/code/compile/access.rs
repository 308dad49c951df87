//! Sorts the indices of a load or a store by the side of the rectangle along which they vary.

use attnc_ir::{Captures, DType, Expr, Linear, Scalar, Tensor, UnaryOp, Value, Var};

use super::{Compiler, kind_of_element, kind_of_range};
use crate::code::bytecode::{
    Access, Action, Axis, Bytecode, Index, Instruction, Locate, SharedTerm,
};
use crate::code::register::{Kind, Shape};

/// A store of a value for each index of a shape.
#[derive(Clone, Copy)]
pub(crate) struct Write<'a> {
    pub target: Tensor,
    pub value: Value,
    /// Where each value goes. Without it, to its own index.
    pub position: Option<&'a [Value]>,
    /// Where it is false, nothing is stored.
    pub guard: Option<Value>,
    /// Whether the value is added to what is there.
    pub adds: bool,
}

/// The indices of an access, before they are sorted.
#[derive(Default)]
struct Indices {
    plain: Vec<Index>,
    /// The terms of the rows and of the columns.
    shared: Option<[SharedTerm; 2]>,
}

impl Compiler<'_> {
    /// Compiles a store. The bytecode has no results.
    pub fn store(mut self, write: Write) -> Bytecode {
        self.target = Some(write.target);
        let mut indices = match write.position {
            Some(position) => self.indices(position),
            None => self.own_indices(write.target),
        };
        let always = Some(Scalar::Bool(true));
        if let Some(guard) = write.guard.filter(|&g| self.exprs.as_const(g) != always) {
            indices.plain.push(Index {
                axis: Axis::Guard,
                values: self.value(guard),
            });
        }
        let to = self.access(write.target, indices, Shape::Full);

        let dtype = self.program.tensors[write.target].dtype;
        let action = if write.adds {
            let value = self.value(write.value);
            Action::Add(to, self.broadcast(value, Shape::Full))
        } else if let Some(from) = self.as_copy(write.value, dtype, &to) {
            Action::Copy { from, to }
        } else {
            let value = self.value(write.value);
            Action::Store(to, self.broadcast(value, Shape::Full))
        };
        self.push(Shape::Full, Captures::NONE, action);
        self.finish(Vec::new())
    }

    /// Compiles the addition of `terms`, a float that the caller gives for each element.
    pub fn add(mut self, terms: Var, target: Tensor, position: &[Value]) -> Bytecode {
        self.target = Some(target);
        let to = self.read(target, position, Shape::Full);
        let terms = self.variable(terms, Kind::F32);
        self.push(Shape::Full, Captures::NONE, Action::Add(to, terms));
        self.finish(Vec::new())
    }

    pub(super) fn read(&mut self, tensor: Tensor, at: &[Value], shape: Shape) -> Access {
        let indices = self.indices(at);
        self.access(tensor, indices, shape)
    }

    /// The load whose bytes a store of `value` writes, if there is one, and neither needs a register
    /// for each element. Its last index must move with the columns, or vectors would be faster.
    fn as_copy(&mut self, value: Value, stored: DType, to: &Access) -> Option<Access> {
        let exprs = self.exprs;
        let (tensor, at) = match exprs[value] {
            Expr::Unary(UnaryOp::Round(dtype), x) if dtype == stored => {
                return self.as_copy(x, stored, to);
            }
            // Any byte but zero is true, and is stored as 1.
            Expr::Load(tensor, dtype, ref at) if dtype == stored && dtype != DType::Bool => {
                (tensor, at)
            }
            _ => return None,
        };
        let last = Linear::atom(*at.last()?).expand(exprs);
        let moves_with_columns = last.terms.iter().any(|&(atom, factor)| {
            factor == 1
                && matches!(exprs[atom], Expr::Var(_))
                && self.shape_of(atom) == Shape::Inner
        });
        let is_copy = moves_with_columns
            && stored.round_trips()
            && at.iter().all(|&index| self.shape_of(index) != Shape::Full);
        let is_full = |own: &Instruction| own.shape == Shape::Full;
        let is_copy =
            is_copy && to.full.is_empty() && !self.scope().instructions.iter().any(is_full);
        is_copy.then(|| self.read(tensor, at, Shape::Full))
    }

    fn own_indices(&mut self, target: Tensor) -> Indices {
        let mut indices = Indices::default();
        for (axis, &extent) in self.program.tensors[target].shape.iter().enumerate() {
            let kind = kind_of_range(self.ranges.of(self.exprs, extent));
            indices.plain.push(Index {
                axis: Axis::Of(axis),
                values: self.variable(Var::Index(axis as u8), kind),
            });
        }
        indices
    }

    fn indices(&mut self, at: &[Value]) -> Indices {
        let mut indices = Indices::default();
        // The last axis gains most from being the shared one, as its elements are adjacent.
        for (axis, &index) in at.iter().enumerate().rev() {
            if indices.shared.is_none()
                && let Some(terms) = self.split_by_side(axis, index)
            {
                indices.shared = Some(terms);
            } else {
                indices.plain.push(Index {
                    axis: Axis::Of(axis),
                    values: self.value(index),
                });
            }
        }
        indices
    }

    /// An index that varies by element as a term for each row plus a term for each column.
    fn split_by_side(&mut self, axis: usize, index: Value) -> Option<[SharedTerm; 2]> {
        if self.shape_of(index) != Shape::Full {
            return None;
        }
        let sum = Linear::atom(index).expand(self.exprs);
        if (sum.terms.iter()).any(|&(atom, _)| self.shape_of(atom) == Shape::Full) {
            return None;
        }
        let (by_column, by_row) = sum.split(|atom, _| self.shape_of(atom) == Shape::Inner);
        Some([by_row, by_column].map(|part| {
            let terms = part.terms.iter();
            SharedTerm {
                axis,
                constant: part.constant,
                terms: terms.map(|&(x, factor)| (self.value(x), factor)).collect(),
            }
        }))
    }

    /// An access that varies along only one side has that side as the columns of a single row.
    fn access(&mut self, tensor: Tensor, indices: Indices, shape: Shape) -> Access {
        let (row_shape, column_shape) = match shape {
            Shape::Full => (Shape::Outer, Shape::Inner),
            Shape::Uniform | Shape::Outer | Shape::Inner => (Shape::Uniform, shape),
        };
        let mut rows = Locate {
            tensor,
            indices: Vec::new(),
            shared: None,
            may_read_around: false,
        };
        // Around an element of the target lie others, which another task may be writing.
        let fits_lanes = kind_of_element(self.program.tensors[tensor].dtype) != Kind::I64;
        let mut columns = Locate {
            may_read_around: fits_lanes && self.target != Some(tensor),
            ..rows.clone()
        };
        let mut full = Vec::new();
        for index in indices.plain {
            match index.values.shape {
                Shape::Full => full.push(index),
                Shape::Uniform => rows.indices.push(index),
                own if own == row_shape => rows.indices.push(index),
                Shape::Outer | Shape::Inner => columns.indices.push(index),
            }
        }
        if let Some([by_row, by_column]) = indices.shared {
            rows.shared = Some(by_row);
            columns.shared = Some(by_column);
        }
        Access {
            tensor,
            shared_axis: rows.shared.as_ref().map(|shared| shared.axis),
            rows: self.locate(rows, row_shape),
            columns: self.locate(columns, column_shape),
            full,
        }
    }

    /// Gives the number of the side.
    fn locate(&mut self, locate: Locate, shape: Shape) -> usize {
        let number = self.sides;
        let key = (shape, locate.clone());
        let action = Action::Locate(number, locate);
        let captures = (action.operands().iter()).fold(Captures::MEMORY, |all, operand| {
            all | self.registers[operand.number].captures
        });
        self.hoisted(captures, shape, |this| {
            if let Some(&known) = this.scope().sides.get(&key) {
                return known;
            }
            this.scope().sides.insert(key, number);
            this.sides += 1;
            this.push(shape, captures, action);
            number
        })
    }
}
