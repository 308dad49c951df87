//! The `attention` operation.

use serde::{Deserialize, Serialize};

use crate::{Program, Tensor, Value};

/// `q . k`, scale, score, mask, sink, softmax, `. v`.
///
/// Every extent of `q`, `k` and `v`, and the number of keys that a page table can name, is below
/// [`crate::SIZE_LIMIT`]: the program's checks see to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attention {
    /// The queries.
    pub q: Tensor,
    /// The keys.
    pub k: Tensor,
    /// The values.
    pub v: Tensor,
    /// The order of the axes wherever there are four.
    pub layout: Layout,
    /// The number of sequences, as an expression of the sizes.
    pub batch: Value,
    /// How a sequence finds its queries.
    pub queries: Queries,
    /// How a sequence finds its keys.
    pub keys: Keys,
    /// A float that is the same for the whole launch.
    pub scale: Value,
    /// A float over `Score`, `Batch`, `Head`, `Query`, `Key`, `QLen` and `KvLen`.
    pub score: Value,
    /// A boolean over the same, less `Score`. Backends use [`Folded`] instead.
    pub mask: Value,
    /// A float over `Head`, `QLen` and `KvLen`.
    pub sink: Option<Value>,
    /// The result, of a float type. Only fusion makes it a view.
    pub out: Tensor,
    /// The f32 logarithm of each row's denominator.
    pub lse: Option<Tensor>,
    /// From fusion: the float to store, over `Var::Result` and the result's `Var::Index`. It
    /// applies to every element, also where the result is zero because no sequence has the row.
    pub epilogue: Option<Value>,
    /// What sparsity folding derived.
    pub folded: Option<Folded>,
}

/// The order of batch, head, sequence and depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Layout {
    Bhsd,
    Bshd,
}

/// The query side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Queries {
    Dense { len: Option<Tensor> },
    Packed { offsets: Tensor },
}

/// The key side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Keys {
    Dense { len: Option<Tensor> },
    Packed { offsets: Tensor },
    Paged { table: Tensor, len: Option<Tensor> },
}

/// An attention's metadata and mask, as the expressions that backends evaluate.
///
/// A row sees key `j` exactly when `first <= j && j < end && residual`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Folded {
    /// Over `Batch`: the sequence's first row of a packed `q`, clamped to `0..=rows`; else 0. It
    /// also holds at `Batch == batch`, where it is the last offset.
    pub q_start: Value,
    /// Over `Batch`: the value of `Var::QLen`. The rows lie within `q`.
    pub q_len: Value,
    /// As `q_start`, for packed keys.
    pub kv_start: Value,
    /// Over `Batch`: the value of `Var::KvLen`.
    pub kv_len: Value,
    /// Over `Batch` and `Key`: the table's entry for that key, unchecked. `residual` is false where
    /// it is outside the pool, but a backend must still read nothing there.
    pub page: Option<Value>,
    /// Over a row (`Batch`, `Head`, `Query` and the lengths): its first key, in `0..=KvLen`.
    pub first: Value,
    /// Over a row: one past its last key, in `0..=KvLen`. A row with no keys has `end <= first`.
    pub end: Value,
    /// What the range leaves of the mask; `None` if the range is exact.
    pub residual: Option<TileTests>,
}

/// A mask, and what can be said of it over a whole tile, whatever that tile's size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TileTests {
    /// Over a row and `Key`.
    pub element: Value,
    /// Over `Batch`, the lengths and a tile's corners: false only if no element is true.
    pub may: Value,
    /// Over the same: true only if every element is.
    pub must: Value,
    /// Over the same, less `LastKey`: a key in `FirstKey..=KvLen` such that no element is true
    /// from `FirstKey` up to it. It lets the key loop leap over gaps.
    pub next: Value,
}

/// Which axes of an operand are which. The last is the depth, which `lse` lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axes {
    /// The sequence or the page; a packed operand has none.
    pub batch: Option<usize>,
    /// The head.
    pub head: usize,
    /// The query, the key or the slot.
    pub row: usize,
}

/// The extents of an attention's operands.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// Query heads.
    pub heads: Value,
    /// Key heads.
    pub kv_heads: Value,
    /// The extent of `q` along its rows.
    pub q_rows: Value,
    /// The extent of `k` along its rows; for a pool, the constant page size.
    pub kv_rows: Value,
    /// The head dimension of `q` and `k`.
    pub dim: usize,
    /// The head dimension of `v` and the result.
    pub value_dim: usize,
}

impl Layout {
    /// The axes of an operand in this layout.
    pub fn axes(self, packed: bool) -> Axes {
        match (packed, self) {
            (true, _) => Axes {
                batch: None,
                head: 1,
                row: 0,
            },
            (false, Layout::Bhsd) => Axes {
                batch: Some(0),
                head: 1,
                row: 2,
            },
            (false, Layout::Bshd) => Axes {
                batch: Some(0),
                head: 2,
                row: 1,
            },
        }
    }
}

impl Attention {
    /// The axes of `q`, the result and `lse`.
    pub fn q_axes(&self) -> Axes {
        self.layout
            .axes(matches!(self.queries, Queries::Packed { .. }))
    }

    /// The axes of `k` and `v`.
    pub fn kv_axes(&self) -> Axes {
        self.layout.axes(matches!(self.keys, Keys::Packed { .. }))
    }

    /// The extents, in a program that verifies.
    pub fn geometry(&self, program: &Program) -> Geometry {
        let [q, k, v] = [self.q, self.k, self.v].map(|tensor| &program.tensors[tensor].shape);
        let depth = |shape: &[Value]| {
            let last = shape
                .last()
                .and_then(|&extent| program.exprs.as_int(extent));
            last.expect("head dimensions are constants") as usize
        };
        Geometry {
            heads: q[self.q_axes().head],
            kv_heads: k[self.kv_axes().head],
            q_rows: q[self.q_axes().row],
            kv_rows: k[self.kv_axes().row],
            dim: depth(q),
            value_dim: depth(v),
        }
    }

    pub(crate) fn values_mut(&mut self) -> Vec<&mut Value> {
        let mut values = vec![
            &mut self.batch,
            &mut self.scale,
            &mut self.score,
            &mut self.mask,
        ];
        values.extend(self.sink.iter_mut().chain(&mut self.epilogue));
        if let Some(folded) = &mut self.folded {
            let Folded {
                q_start,
                q_len,
                kv_start,
                kv_len,
                page,
                first,
                end,
                residual,
            } = folded;
            values.extend(
                [q_start, q_len, kv_start, kv_len, first, end]
                    .into_iter()
                    .chain(page),
            );
            if let Some(TileTests {
                element,
                may,
                must,
                next,
            }) = residual
            {
                values.extend([element, may, must, next]);
            }
        }
        values
    }
}
