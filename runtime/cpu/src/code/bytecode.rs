//! The instructions.

use std::sync::Arc;

use attnc_ir::{BinaryOp, Captures, ReduceOp, Scalar, Tensor, UnaryOp, Var};

use super::register::{MAX_AREA, MAX_SIDE, Register, Shape};

/// Some compiled expressions. Clones share everything.
#[derive(Clone)]
pub(crate) struct Bytecode {
    pub(super) instructions: Arc<[Instruction]>,
    /// The variables that the caller sets.
    pub(super) variables: Arc<[(Var, Register)]>,
    pub(super) results: Arc<[Register]>,
    /// Each register's slot.
    pub(super) slot_of: Arc<[usize]>,
    pub(super) slot_bytes: Arc<[usize]>,
    /// How many [`Locate`]s there are.
    pub(super) sides: usize,
}

#[derive(Debug)]
pub(super) struct Instruction {
    /// How it varies over the rectangle.
    pub shape: Shape,
    /// What it depends on.
    pub captures: Captures,
    /// Where this is zero, its result does not matter.
    pub guard: Option<Register>,
    pub action: Action,
}

#[derive(Debug)]
pub(super) enum Action {
    /// Fills a register.
    Compute(Register, Compute),
    /// Fills the side that has this number.
    Locate(usize, Locate),
    Store(Access, Register),
    /// Adds floats to an f32 tensor.
    Add(Access, Register),
    /// A load and a store of one type, with no register between them.
    Copy {
        from: Access,
        to: Access,
    },
}

#[derive(Debug)]
pub(super) enum Compute {
    Constant(Scalar),
    /// A variable that is fixed for a whole run.
    Launch(Var),
    Load(Access),
    Search(Tensor, [Register; 3]),
    Reduce(Box<Reduction>),
    Convert(Conversion, Register),
    Unary(UnaryOp, Register),
    /// With a factor for the operand, and one for the result.
    Tanh([f32; 2], Register),
    Cheap(BinaryOp, [Register; 2]),
    Costly(BinaryOp, [Register; 2]),
    Select([Register; 3]),
}

/// The same values in another form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Conversion {
    /// From `i32` to `i64`.
    Widen,
    /// To a shape that includes their own.
    Broadcast(Shape),
    /// To a whole chunk of each.
    Splat,
}

/// An element of a tensor for each element of a rectangle. Its offset is the sum of a part for its
/// row, a part for its column, and what the `full` indices add.
#[derive(Debug)]
pub(super) struct Access {
    pub tensor: Tensor,
    /// The number of the rows' side.
    pub rows: usize,
    /// The number of the columns' side.
    pub columns: usize,
    /// An axis whose index is a term for the row plus a term for the column, such as `j - i`.
    pub shared_axis: Option<usize>,
    /// Any other index that varies by element.
    pub full: Vec<Index>,
}

/// The indices of an [`Access`] that vary along one side of the rectangle.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Locate {
    pub tensor: Tensor,
    pub indices: Vec<Index>,
    pub shared: Option<SharedTerm>,
    /// Whether a load may read the elements around those that it needs.
    pub may_read_around: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Index {
    pub axis: Axis,
    pub values: Register,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Axis {
    Of(usize),
    /// A store's guard, which moves nothing and is out of range where it is false.
    Guard,
}

/// One side's term of the index along a shared axis: `constant + sum(factor * register)`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct SharedTerm {
    pub axis: usize,
    pub constant: i64,
    pub terms: Vec<(Register, i64)>,
}

/// It has one body at least. With both, the count decides.
#[derive(Debug)]
pub(super) struct Reduction {
    pub op: ReduceOp,
    pub count: Register,
    /// The running results. For a sum of floats they are f64, so that a long one does not drift.
    pub totals: Register,
    /// Takes one term of every element at a time. The counter is uniform.
    pub by_term: Option<Body>,
    /// Has a row for each element, along which the counter runs.
    pub by_element: Option<Body>,
}

#[derive(Debug)]
pub(super) struct Body {
    pub counter: Register,
    /// For each element, or uniform.
    pub count: Register,
    /// What a body that goes by element needs of each one.
    pub imports: Vec<Import>,
    pub instructions: Vec<Instruction>,
    pub term: Register,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Import {
    pub outside: Register,
    /// It has a value for each of the body's rows.
    pub inside: Register,
}

impl Bytecode {
    /// The most elements in a rectangle. A copy has no register that would limit them.
    pub fn max_area(&self) -> usize {
        match self.instructions.last().map(|last| &last.action) {
            Some(Action::Copy { .. }) => MAX_SIDE * MAX_SIDE,
            _ => MAX_AREA,
        }
    }
}

impl Action {
    /// The registers that it writes, without those of a reduction's bodies.
    pub fn results(&self) -> Vec<Register> {
        match self {
            Action::Compute(result, Compute::Reduce(reduction)) => vec![*result, reduction.totals],
            Action::Compute(result, _) => vec![*result],
            Action::Locate(..) | Action::Store(..) | Action::Add(..) | Action::Copy { .. } => {
                Vec::new()
            }
        }
    }

    /// The registers that it reads, with those of a reduction's bodies.
    pub fn operands(&self) -> Vec<Register> {
        let values = |indices: &[Index]| -> Vec<_> { indices.iter().map(|i| i.values).collect() };
        match self {
            Action::Compute(_, compute) => match compute {
                Compute::Constant(_) | Compute::Launch(_) => Vec::new(),
                Compute::Load(access) => values(&access.full),
                Compute::Convert(_, x) | Compute::Unary(_, x) | Compute::Tanh(_, x) => vec![*x],
                Compute::Cheap(_, pair) | Compute::Costly(_, pair) => pair.to_vec(),
                Compute::Search(_, triple) | Compute::Select(triple) => triple.to_vec(),
                Compute::Reduce(reduction) => reduction.operands(),
            },
            Action::Locate(_, locate) => {
                let terms = locate.shared.iter().flat_map(|shared| &shared.terms);
                [values(&locate.indices), terms.map(|term| term.0).collect()].concat()
            }
            Action::Store(to, value) | Action::Add(to, value) => {
                [values(&to.full), vec![*value]].concat()
            }
            Action::Copy { .. } => Vec::new(),
        }
    }
}

impl Reduction {
    pub fn bodies(&self) -> impl Iterator<Item = &Body> {
        self.by_term.iter().chain(&self.by_element)
    }

    fn operands(&self) -> Vec<Register> {
        let mut all = vec![self.count];
        for body in self.bodies() {
            all.extend([body.count, body.term]);
            all.extend(body.imports.iter().map(|import| import.outside));
            all.extend(body.instructions.iter().flat_map(|i| i.action.operands()));
        }
        all
    }
}
