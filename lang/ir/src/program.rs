//! Programs: tensors, and the operations that write them.

use std::sync::Arc;

use cranelift_entity::{PrimaryMap, entity_impl};
use serde::{Deserialize, Serialize};

use crate::{Attention, DType, Expr, Exprs, Pattern, PatternData, Value};

/// One `program` of a source file.
///
/// The front end makes it *raw*. The passes leave it *optimised*, which is what backends take:
/// - there is no [`Op::Merge`], no [`Expr::Entry`], and no load from or scatter to a view;
/// - every attention has its [`crate::Folded`] part;
/// - a view that attention reads or writes has a base that is not a view, lies within that base,
///   has no negative factor, and runs along the base's last axis from a constant offset;
/// - no operation reads what it writes, except a map that reads the very element it writes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Program {
    /// Its name in the source.
    pub name: String,
    /// Every expression.
    pub exprs: Exprs,
    /// The run-time sizes.
    pub sizes: PrimaryMap<Size, SizeInfo>,
    /// Every tensor. Parameters are in the order of their declaration; a scalar has rank 0.
    pub tensors: PrimaryMap<Tensor, TensorInfo>,
    /// Raw programs only.
    #[serde(skip)]
    pub patterns: PrimaryMap<Pattern, Arc<PatternData>>,
    /// The operations, in the order in which they take effect.
    pub ops: Vec<Op>,
    /// What the sizes must satisfy, besides their bounds and the parameters' shapes.
    pub checks: Vec<Check>,
}

/// A run-time size.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Size(u32);
entity_impl!(Size, "size");

/// A size is `extent(tensor, axis) - offset`, at least 0 and below [`crate::SIZE_LIMIT`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SizeInfo {
    /// Its name in the source.
    pub name: String,
    /// Its `where` bound, inclusive.
    pub max: Option<i64>,
    /// The input that it is found from.
    pub tensor: Tensor,
    /// The axis of that input.
    pub axis: usize,
    /// The constant that the input's dimension adds to it.
    pub offset: i64,
}

/// A parameter, a temporary, a table or a view.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Tensor(u32);
entity_impl!(Tensor, "t");

/// What a [`Tensor`] is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TensorInfo {
    /// Its name in the source, or one that a pass made up.
    pub name: String,
    /// Its element type.
    pub dtype: DType,
    /// Its extents, as expressions of the sizes.
    pub shape: Vec<Value>,
    /// Where its elements are.
    pub kind: TensorKind,
}

/// Where a tensor's elements are. Only parameters have strides; the rest are row-major.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TensorKind {
    /// An `in` parameter.
    In,
    /// An `out` parameter.
    Out,
    /// An `inout` parameter.
    InOut,
    /// In the workspace.
    Temporary,
    /// Constant, with a constant shape; these are its little-endian bytes.
    Table(#[serde(with = "crate::format::bytes")] Vec<u8>),
    /// Within another tensor.
    View(View),
    /// Nowhere: a pass found no further use for it.
    Removed,
}

/// An affine window on an earlier tensor. It reads zero outside either shape.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct View {
    /// The tensor that holds the elements.
    pub base: Tensor,
    /// For each axis of the base, the index along it.
    pub indices: Vec<Affine>,
}

/// `offset + sum(factors[axis] * index[axis])` over a view's axes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Affine {
    /// An expression of the sizes.
    pub offset: Value,
    /// One for each axis of the view.
    pub factors: Vec<i64>,
}

/// One statement.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Op {
    Map(Map),
    Scatter(Scatter),
    Attention(Box<Attention>),
    Merge(Merge),
}

/// Writes every element of a tensor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Map {
    /// Never a view.
    pub target: Tensor,
    /// Over `Var::Index`, and of the target's [`DType::ty`].
    pub value: Value,
}

/// For each index of `shape`, writes one element of a tensor. All values are over `Var::Index`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scatter {
    /// An `inout`, or in a raw program a view of one.
    pub target: Tensor,
    /// The source's shape.
    pub shape: Vec<Value>,
    /// Of the target's [`DType::ty`].
    pub value: Value,
    /// Where it goes. The write is dropped if that is out of range.
    pub position: Vec<Value>,
    /// The write is dropped unless this holds. In a raw program it is `None`, which stands for
    /// "every read that `position` selects is in range"; in an optimised one it is always given.
    pub guard: Option<Value>,
}

/// Joins two attentions over disjoint keys. Each pair is a result and its `lse`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Merge {
    /// What is joined.
    pub sides: [(Tensor, Tensor); 2],
    /// The joined result.
    pub out: Tensor,
    /// Its `lse`, if the program keeps it.
    pub lse: Option<Tensor>,
}

/// A condition that the host tests before a launch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Check {
    /// Over the launch's variables.
    pub condition: Value,
    /// The error, with a `{}` for each operand.
    pub message: String,
    /// The integers that the message shows.
    pub operands: Vec<Value>,
}

impl Program {
    /// The parameters, in the order of their declaration.
    pub fn parameters(&self) -> impl Iterator<Item = (Tensor, &TensorInfo)> {
        self.tensors
            .iter()
            .filter(|(_, info)| info.kind.is_parameter())
    }

    /// A read of `tensor`.
    pub fn load(&mut self, tensor: Tensor, indices: Vec<Value>) -> Value {
        self.exprs
            .intern(Expr::Load(tensor, self.tensors[tensor].dtype, indices))
    }

    /// The tensor that holds the elements of `tensor`: itself, unless it is a view.
    pub fn storage(&self, mut tensor: Tensor) -> Tensor {
        while let TensorKind::View(view) = &self.tensors[tensor].kind {
            tensor = view.base;
        }
        tensor
    }

    /// Every place outside the arena that holds a value.
    pub fn values_mut(&mut self) -> Vec<&mut Value> {
        let mut values = Vec::new();
        for info in self.tensors.values_mut() {
            values.extend(&mut info.shape);
            if let TensorKind::View(view) = &mut info.kind {
                values.extend(view.indices.iter_mut().map(|index| &mut index.offset));
            }
        }
        values.extend(self.ops.iter_mut().flat_map(Op::values_mut));
        values.extend(self.checks.iter_mut().flat_map(Check::values_mut));
        values
    }
}

impl TensorKind {
    /// Whether the caller binds it.
    pub fn is_parameter(&self) -> bool {
        matches!(self, TensorKind::In | TensorKind::Out | TensorKind::InOut)
    }
}

impl Op {
    /// Every expression that the operation holds.
    pub fn values_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Op::Map(map) => vec![&mut map.value],
            Op::Scatter(Scatter {
                target: _,
                shape,
                value,
                position,
                guard,
            }) => shape
                .iter_mut()
                .chain([value])
                .chain(position)
                .chain(guard)
                .collect(),
            Op::Attention(attention) => attention.values_mut(),
            Op::Merge(_) => Vec::new(),
        }
    }

    /// The tensors that the operation writes, views as they are.
    pub fn targets(&self) -> Vec<Tensor> {
        match self {
            Op::Map(Map { target, .. }) | Op::Scatter(Scatter { target, .. }) => vec![*target],
            Op::Attention(attention) => [attention.out].into_iter().chain(attention.lse).collect(),
            Op::Merge(merge) => [merge.out].into_iter().chain(merge.lse).collect(),
        }
    }

    /// The kind of operation, for people.
    pub fn category(&self) -> &'static str {
        match self {
            Op::Map(_) => "closure",
            Op::Scatter(_) => "scatter",
            Op::Attention(_) => "attention",
            Op::Merge(_) => "merge",
        }
    }
}

impl Check {
    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        [&mut self.condition].into_iter().chain(&mut self.operands)
    }
}
