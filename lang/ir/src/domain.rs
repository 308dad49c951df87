//! Which pairs of a query and a key exist, and where each sequence's rows are stored.

use crate::{Along, BinaryOp, Exprs, Program, SIZE_LIMIT, Tensor, Type, Value, Var};

/// The pairs that count: in each sequence and head, each query with each key that the mask allows.
#[derive(Clone, Copy, Debug)]
pub struct Domain {
    /// The number of sequences, as an expression of the sizes.
    pub batch: Value,
    /// Never paged.
    pub queries: Side,
    /// The keys, and their values.
    pub keys: Side,
    /// A boolean over `Batch`, `Head`, `Query`, `Key`, `QLen` and `KvLen`. Backends use a
    /// [`crate::Sweep`] instead.
    pub mask: Value,
    /// Only in a raw program: the optimiser turns it into computed operands, or into a mask.
    pub selection: Option<Selection>,
}

/// For each query, the only blocks of keys that it can see.
#[derive(Clone, Copy, Debug)]
pub struct Selection {
    /// Integers, with the axes of the queries: the key heads or 1, and last the blocks.
    pub list: Tensor,
    /// The keys in a block.
    pub size: u32,
    /// Whether a key counts once for each time that a list names it. Among `scores` it cannot.
    pub counts_repeats: bool,
}

/// Each sequence's queries, or its keys. Lengths and offsets are clamped, since nobody has checked
/// them. Every field follows from `storage` and the operand's shape.
#[derive(Clone, Copy, Debug)]
pub struct Side {
    /// The tensors that describe the sequences.
    pub storage: Storage,
    /// Over `Batch`: the sequence's first row of a packed operand, in `0..=capacity`; else 0. It
    /// also holds at `Batch == batch`, where it is the last offset.
    pub start: Value,
    /// Over `Batch`: the value of `Var::QLen` or `Var::KvLen`. `start + len` is within `capacity`.
    pub len: Value,
    /// The most rows that one sequence can have, as an expression of the sizes.
    pub capacity: Value,
    /// Where a paged key is.
    pub page: Option<Page>,
}

/// How a sequence finds its rows in an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Storage {
    /// Each sequence has its own index along the batch axis, and uses its first `len` rows.
    Dense { len: Option<Tensor> },
    /// The sequences follow each other along one axis, and each uses its first `len` rows.
    Packed {
        offsets: Tensor,
        len: Option<Tensor>,
    },
    /// The operand is a pool of pages, and each row of `table` lists one sequence's.
    Paged { table: Tensor, len: Option<Tensor> },
}

/// The page of a key.
#[derive(Clone, Copy, Debug)]
pub struct Page {
    /// Over `Batch` and `Key`: the table's entry, unchecked. Where it is outside the pool the key
    /// is not seen, and a backend must read nothing.
    pub number: Value,
    /// The keys in a page.
    pub size: u32,
    /// The number of pages, as an expression of the sizes.
    pub pool: Value,
}

/// The order of batch, head, sequence and depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Layout {
    Bhsd,
    Bshd,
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

impl Domain {
    /// The queries or the keys.
    pub fn side(&self, along: Along) -> Side {
        match along {
            Along::Queries => self.queries,
            Along::Keys => self.keys,
        }
    }

    /// The lengths, offsets and page tables of both sides, and the selection's list.
    pub fn metadata(&self) -> impl Iterator<Item = Tensor> + use<> {
        self.queries
            .storage
            .tensors()
            .chain(self.keys.storage.tensors())
            .chain(self.selection.map(|selection| selection.list))
    }

    pub(crate) fn values_mut(&mut self) -> Vec<&mut Value> {
        let mut values = vec![&mut self.batch, &mut self.mask];
        for side in [&mut self.queries, &mut self.keys] {
            values.extend([&mut side.start, &mut side.len, &mut side.capacity]);
            if let Some(page) = &mut side.page {
                values.extend([&mut page.number, &mut page.pool]);
            }
        }
        values
    }
}

impl Side {
    /// Describes the rows of `operand`. The program need not have been verified: this gives `None`
    /// if a tensor has the wrong type or too few axes, or if a page's size is no positive constant.
    pub fn new<Ops: ?Sized>(
        program: &mut Program<Ops>,
        operand: Tensor,
        layout: Layout,
        storage: Storage,
    ) -> Option<Side> {
        for tensor in storage.tensors() {
            program
                .tensors
                .get(tensor)
                .filter(|info| info.dtype.ty() == Type::Int)?;
        }
        let rows = extent(program, operand, layout.axes(storage).row)?;
        let sequence = program.exprs.var(Var::Batch);
        let mut side = Side {
            storage,
            start: program.exprs.int(0),
            len: rows,
            capacity: rows,
            page: None,
        };
        if let Storage::Paged { table, .. } = storage {
            let size = program
                .exprs
                .as_int(rows)
                .filter(|size| (1..SIZE_LIMIT).contains(size))?;
            let pages_per_sequence = extent(program, table, 1)?;
            let key = program.exprs.var(Var::Key);
            let column = program.exprs.div(key, rows);
            side.capacity = Side::paged_capacity(&mut program.exprs, pages_per_sequence, rows);
            side.page = Some(Page {
                number: program.load(table, vec![sequence, column]),
                size: size as u32,
                pool: extent(program, operand, 0)?,
            });
        }
        // The launch's checks keep the capacity below the limit; this lets ranges see that too.
        let largest = program.exprs.int(SIZE_LIMIT - 1);
        let limit = clamp(&mut program.exprs, side.capacity, largest);
        let mut read = |tensor: Tensor, index: Value| {
            let element = program.load(tensor, vec![index]);
            clamp(&mut program.exprs, element, limit)
        };
        match storage {
            Storage::Dense { len } | Storage::Paged { len, .. } => {
                side.len = len.map_or(limit, |len| read(len, sequence));
            }
            Storage::Packed { offsets, len } => {
                side.start = read(offsets, sequence);
                let used = len.map(|len| read(len, sequence));
                let next_sequence = program.exprs.with_int(BinaryOp::Add, sequence, 1);
                let next_start = program.load(offsets, vec![next_sequence]);
                let end = clamp(&mut program.exprs, next_start, limit);
                let rows = program.exprs.sub(end, side.start);
                let rows = program.exprs.with_int(BinaryOp::Max, rows, 0);
                side.len = used.map_or(rows, |used| program.exprs.min(rows, used));
            }
        }
        Some(side)
    }

    /// The keys that one row of a page table can name.
    pub fn paged_capacity(exprs: &mut Exprs, pages_per_sequence: Value, page_size: Value) -> Value {
        exprs.mul(pages_per_sequence, page_size)
    }
}

impl Storage {
    /// Whether the operand has no batch axis.
    pub fn is_packed(self) -> bool {
        matches!(self, Storage::Packed { .. })
    }

    /// The tensor that says how many rows each sequence uses.
    pub fn lengths(self) -> Option<Tensor> {
        match self {
            Storage::Dense { len } | Storage::Packed { len, .. } | Storage::Paged { len, .. } => {
                len
            }
        }
    }

    /// The tensors that it names.
    pub fn tensors(mut self) -> impl Iterator<Item = Tensor> {
        let tensors: Vec<Tensor> = self.tensors_mut().map(|tensor| *tensor).collect();
        tensors.into_iter()
    }

    /// As [`Storage::tensors`], for rewriting.
    pub fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let tensors = match self {
            Storage::Dense { len } => [len.as_mut(), None],
            Storage::Packed { offsets, len } => [Some(offsets), len.as_mut()],
            Storage::Paged { table, len } => [Some(table), len.as_mut()],
        };
        tensors.into_iter().flatten()
    }
}

impl Axes {
    /// The indices of a row. A packed operand ignores `outer`.
    pub fn arrange<T: Copy>(self, outer: T, head: T, row: T) -> Vec<T> {
        let mut at = vec![outer; 2 + usize::from(self.batch.is_some())];
        at[self.head] = head;
        at[self.row] = row;
        at
    }
}

impl Layout {
    /// The axes of an operand in this layout.
    pub fn axes(self, storage: Storage) -> Axes {
        match self {
            _ if storage.is_packed() => Axes {
                batch: None,
                head: 1,
                row: 0,
            },
            Layout::Bhsd => Axes {
                batch: Some(0),
                head: 1,
                row: 2,
            },
            Layout::Bshd => Axes {
                batch: Some(0),
                head: 2,
                row: 1,
            },
        }
    }
}

fn extent<Ops: ?Sized>(program: &Program<Ops>, tensor: Tensor, axis: usize) -> Option<Value> {
    let extent = *program.tensors.get(tensor)?.shape.get(axis)?;
    (program.exprs.ty(extent) == Type::Int).then_some(extent)
}

/// `value`, held within `0..=high`.
fn clamp(exprs: &mut Exprs, value: Value, high: Value) -> Value {
    let raised = exprs.with_int(BinaryOp::Max, value, 0);
    exprs.min(raised, high)
}
