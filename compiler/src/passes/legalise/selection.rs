//! `select`. Each query becomes a sequence of its own, whose keys are those on its list: `k` and `v`
//! are then views that gather rows, and a key head's query heads share each read.

use attnc_ir::{
    Affine, Attention, BinaryOp, DType, Domain, Expr, Layout, Map, Op, Operands, Program,
};
use attnc_ir::{Exprs, Page, Value, Var, View, Weighting};
use attnc_ir::{ReduceOp, SIZE_LIMIT, Selection, Side, Storage, Tensor, TensorInfo, TensorKind};

use super::Output;
use super::rows::{Query, Rows, key_head};
use super::views::element;
use crate::passes::build::shape;

/// The axes of the new attention, which has [`Layout::Bshd`].
const SEQUENCE: usize = 0;
const ROW: usize = 1;
const HEAD: usize = 2;
const DEPTH: usize = 3;

/// The attention that stands for `op`, and the copies of its results to those of `op`.
pub(super) fn per_query(
    program: &mut Program,
    op: &Attention,
    selection: Selection,
    output: &mut Output,
) -> (Attention, Vec<Op>) {
    output.notes.push(format!(
        "each query of `{}` is a sequence of its own, whose keys are those that `{}` lists",
        program.tensors[op.out].name, program.tensors[selection.list].name
    ));
    let queries = op.domain.queries;
    let mut rewriter = Rewriter {
        op,
        selection,
        pages: None,
        rows: Rows::new(program, op, output),
        sequences: match queries.storage.is_packed() {
            true => queries.capacity,
            false => program.exprs.mul(op.domain.batch, queries.capacity),
        },
    };
    if let Some(page) = op.domain.keys.page {
        rewriter.look_up_pages(program, page, output);
    }
    let rewritten = rewriter.attention(program, output);
    let lse = op.weighting.lse().zip(rewritten.weighting.lse());
    let results = [(op.out, rewritten.out)].into_iter().chain(lse);
    let copies = results.map(|(target, rows)| rewriter.copy_back(program, target, rows));
    (rewritten, copies.collect())
}

/// Makes the mask test each key against the list, for `scores` and backward passes, whose keys keep
/// their places.
/// It gives how many times the list names a key.
pub(super) fn join_mask(program: &mut Program, op: &mut Attention, selection: Selection) -> Value {
    let exprs = &mut program.exprs;
    let [sequence, head, query, key, position] =
        [Var::Batch, Var::Head, Var::Query, Var::Key, Var::Counter(0)].map(|var| exprs.var(var));
    let row = exprs.add(op.domain.queries.start, query);
    let kv_head = key_head(program, op, head);
    let place = Place {
        outer: sequence,
        row,
    };
    let entry = list_entry(program, op, selection, place, kv_head, position);
    let entries = list_length(program, selection);

    let exprs = &mut program.exprs;
    let block = exprs.with_int(BinaryOp::Div, key, selection.size.into());
    let names_block = exprs.equal(entry, block);
    let [zero, one] = [0, 1].map(|x| exprs.int(x));
    let count = exprs.select(names_block, one, zero);
    let mentions = exprs.intern(Expr::Reduce(ReduceOp::Sum, 0, [entries, count]));
    let is_listed = exprs.lt(zero, mentions);
    op.domain.mask = exprs.and(op.domain.mask, is_listed);
    mentions
}

/// Builds the attention that has a sequence for each row of `op`'s queries.
struct Rewriter<'a> {
    op: &'a Attention,
    selection: Selection,
    /// If the keys are paged: the page of each entry of the list, and shaped like it.
    pages: Option<Tensor>,
    rows: Rows<'a>,
    sequences: Value,
}

/// A row of the original `q`, in any head.
#[derive(Clone, Copy)]
struct Place {
    outer: Value,
    row: Value,
}

/// What one of the new attention's keys was.
struct ListedKey {
    query: Query,
    key: Value,
    /// Whether the query's sequence has it.
    exists: Value,
    /// Its row of `k` and `v`, if so.
    row: Vec<Value>,
}

impl Rewriter<'_> {
    fn attention(&self, program: &mut Program, output: &mut Output) -> Attention {
        let op = self.op;
        let operands = Operands {
            q: self.queries(program),
            k: self.gathered(program, op.operands.k),
            v: self.gathered(program, op.operands.v),
            layout: Layout::Bshd,
        };
        let side = |program: &mut Program, operand, len| {
            Side::new(program, operand, Layout::Bshd, Storage::Dense { len })
                .expect("the operand has four axes")
        };
        let query_counts = self.query_counts(program, output);
        let queries = side(program, operands.q, query_counts);
        let keys = side(program, operands.k, None);

        let [sequence, head, slot] =
            [Var::Batch, Var::Head, Var::Key].map(|var| program.exprs.var(var));
        let kv_head = key_head(program, op, head);
        let ListedKey {
            query, key, exists, ..
        } = self.listed_key(program, sequence, kv_head, slot);
        let out = self.result(program, op.out);
        let lse = op.weighting.lse().map(|lse| self.result(program, lse));
        let exprs = &mut program.exprs;
        let mask = query.apply(exprs, op.domain.mask, key);
        Attention {
            domain: Domain {
                batch: self.sequences,
                queries,
                keys,
                mask: exprs.and(exists, mask),
                selection: None,
            },
            operands,
            score: query.apply(exprs, op.score, key),
            weighting: match op.weighting {
                Weighting::Softmax { sink, .. } => Weighting::Softmax {
                    sink: sink.map(|sink| query.apply(exprs, sink, key)),
                    lse,
                },
                other => other,
            },
            weight: op.weight.map(|weight| query.apply(exprs, weight, key)),
            out,
            ..op.clone()
        }
    }

    /// Whether a new sequence's number is an index of `q`, so that no division is needed.
    fn has_one_axis(&self, program: &Program) -> bool {
        let queries = self.op.domain.queries;
        queries.storage.is_packed() || program.exprs.as_int(queries.capacity) == Some(1)
    }

    fn place(&self, program: &mut Program, sequence: Value) -> Place {
        let queries = self.op.domain.queries;
        let has_one_axis = self.has_one_axis(program);
        let exprs = &mut program.exprs;
        let zero = exprs.int(0);
        match queries.storage {
            Storage::Packed { .. } => Place {
                outer: zero,
                row: sequence,
            },
            _ if has_one_axis => Place {
                outer: sequence,
                row: zero,
            },
            _ => Place {
                outer: exprs.div(sequence, queries.capacity),
                row: exprs.rem(sequence, queries.capacity),
            },
        }
    }

    fn listed_key(
        &self,
        program: &mut Program,
        sequence: Value,
        kv_head: Value,
        slot: Value,
    ) -> ListedKey {
        let size = i64::from(self.selection.size);
        let place = self.place(program, sequence);
        let position = program.exprs.with_int(BinaryOp::Div, slot, size);
        let entry = list_entry(program, self.op, self.selection, place, kv_head, position);
        let query = self.rows.query(program, place.outer, place.row);
        let key = key_in_block(&mut program.exprs, entry, size, slot);
        let (outer, row) = match self.pages.zip(self.op.domain.keys.page) {
            Some((list, page)) => {
                let pages = Selection {
                    list,
                    ..self.selection
                };
                (
                    list_entry(program, self.op, pages, place, kv_head, position),
                    program.exprs.with_int(BinaryOp::Rem, key, page.size.into()),
                )
            }
            None => (
                query.sequence,
                query.key_row(&mut program.exprs, self.op, key),
            ),
        };
        ListedKey {
            query,
            key,
            exists: program.exprs.in_range(key, query.kv_len),
            row: self.op.kv_axes().arrange(outer, kv_head, row),
        }
    }

    /// Replaces the list by one of runs that each lie within a page that is present, and stores
    /// their pages beside it. The kernel's tile tests can then bound its keys.
    fn look_up_pages(&mut self, program: &mut Program, page: Page, output: &mut Output) {
        let Selection { list, size, .. } = self.selection;
        let run = greatest_common_divisor(size, page.size);
        let runs_in_block = i64::from(size / run);
        let mut shape = shape(program, list);
        let mut at = program.indices(shape.len());
        let last = shape.len() - 1;
        shape[last] = program
            .exprs
            .with_int(BinaryOp::Mul, shape[last], runs_in_block);
        let query = self.rows.query(program, at[0], at[self.op.q_axes().row]);
        let slot = program.exprs.with_int(BinaryOp::Mul, at[last], run.into());
        at[last] = program
            .exprs
            .with_int(BinaryOp::Div, at[last], runs_in_block);
        let entry = program.load(list, at);

        let exprs = &mut program.exprs;
        let key = key_in_block(exprs, entry, size.into(), slot);
        let number = query.apply(exprs, page.number, key);
        let in_sequence = exprs.in_range(key, query.kv_len);
        let in_pool = exprs.in_range(number, page.pool);
        let exists = exprs.and(in_sequence, in_pool);
        let own_run = exprs.with_int(BinaryOp::Div, key, run.into());
        let nothing = exprs.int(-1);
        let listed_run = exprs.select(exists, own_run, nothing);

        let mut store = |role: &str, value| {
            let name = format!("{}.{role}", program.tensors[self.op.out].name);
            let table = program.temporary(name, DType::I32, shape.clone());
            output.ops.push(Op::Map(Map::new(table, value)));
            table
        };
        self.selection = Selection {
            list: store("runs", listed_run),
            size: run,
            ..self.selection
        };
        self.pages = Some(store("pages", number));
    }

    /// `q`, with a sequence for each of its rows.
    fn queries(&self, program: &mut Program) -> Tensor {
        let q = self.op.operands.q;
        let axes = self.op.q_axes();
        let one = program.exprs.int(1);
        let mut info = self.reshaped(program, q, "rows", one);
        let is_computed = program.tensors[q].kind == TensorKind::Computed;
        if self.has_one_axis(program) && !is_computed {
            let offset = program.exprs.int(0);
            let along = |own| Affine {
                offset,
                factors: (0..=DEPTH).map(|axis| (axis == own).into()).collect(),
            };
            let row = if axes.batch.is_some() { ROW } else { SEQUENCE };
            let own_axes = axes.arrange(SEQUENCE, HEAD, row).into_iter().chain([DEPTH]);
            info.kind = TensorKind::View(View {
                base: q,
                indices: own_axes.map(along).collect(),
            });
            return program.tensors.push(info);
        }
        let at = program.indices(DEPTH + 1);
        let place = self.place(program, at[SEQUENCE]);
        let row = axes.arrange(place.outer, at[HEAD], place.row);
        let body = self.element_at(program, q, row);
        computed(program, info, body)
    }

    /// `k` or `v`, with the rows that each query lists. One that its sequence lacks is zeros.
    fn gathered(&self, program: &mut Program, operand: Tensor) -> Tensor {
        let entries = list_length(program, self.selection);
        let keys = program
            .exprs
            .with_int(BinaryOp::Mul, entries, self.selection.size.into());
        let mut info = self.reshaped(program, operand, "selected", keys);
        info.shape[HEAD] = self.op.geometry(program).kv_heads;
        let at = program.indices(DEPTH + 1);
        let ListedKey { exists, row, .. } =
            self.listed_key(program, at[SEQUENCE], at[HEAD], at[ROW]);
        let element = self.element_at(program, operand, row);
        let zero = program.exprs.float(0.0);
        let body = program.exprs.select(exists, element, zero);
        computed(program, info, body)
    }

    /// A computed view of `q`'s type, with so many rows, the query heads and the operand's depth.
    fn reshaped(&self, program: &Program, operand: Tensor, role: &str, rows: Value) -> TensorInfo {
        let info = &program.tensors[operand];
        let depth = info.shape[info.shape.len() - 1];
        TensorInfo {
            name: format!("{}.{role}", info.name),
            dtype: self.dtype(program),
            shape: vec![self.sequences, rows, self.op.geometry(program).heads, depth],
            kind: TensorKind::Computed,
        }
    }

    fn dtype(&self, program: &Program) -> DType {
        program.tensors[self.op.operands.q].dtype
    }

    /// The element of a row that lies within `operand`, at the new operand's depth.
    fn element_at(&self, program: &mut Program, operand: Tensor, mut row: Vec<Value>) -> Value {
        row.push(program.exprs.var(Var::Index(DEPTH as u8)));
        let element = element(program, operand, self.dtype(program));
        program.exprs.instantiate(element, &row)
    }

    /// The new `q_len`, unless every row holds a query. It is clamped to 0 or 1, like any length.
    fn query_counts(&self, program: &mut Program, output: &mut Output) -> Option<Tensor> {
        if self.rows.owners.is_some() {
            return self.rows.owners;
        }
        self.op.domain.queries.storage.lengths()?;
        let name = format!("{}.queries", program.tensors[self.op.out].name);
        let counts = program.temporary(name, DType::I32, vec![self.sequences]);
        let sequence = program.exprs.var(Var::Index(0));
        let place = self.place(program, sequence);
        let query = self.rows.query(program, place.outer, place.row);
        let value = program.exprs.sub(query.q_len, query.index);
        output.ops.push(Op::Map(Map::new(counts, value)));
        Some(counts)
    }

    /// A temporary that takes the place of the result or of `lse`.
    fn result(&self, program: &mut Program, target: Tensor) -> Tensor {
        let axes = self.op.q_axes();
        let own = shape(program, target);
        let mut shape = vec![self.sequences, program.exprs.int(1), own[axes.head]];
        shape.extend(own.get(2 + usize::from(axes.batch.is_some())));
        let info = &program.tensors[target];
        program.temporary(format!("{}.rows", info.name), info.dtype, shape)
    }

    /// Where the shapes allow it, fusion makes the attention write the target itself.
    fn copy_back(&self, program: &mut Program, target: Tensor, rows: Tensor) -> Op {
        let axes = self.op.q_axes();
        let at = program.indices(program.tensors[target].shape.len());
        let exprs = &mut program.exprs;
        let sequence = axes.batch.map_or(at[axes.row], |axis| {
            let first = exprs.mul(at[axis], self.op.domain.queries.capacity);
            exprs.add(first, at[axes.row])
        });
        let mut from = vec![sequence, exprs.int(0), at[axes.head]];
        from.extend(at.get(2 + usize::from(axes.batch.is_some())));
        let value = program.load(rows, from);
        Op::Map(Map::new(target, value))
    }
}

/// The key that `slot` stands for, in the block that a list's `entry` names.
fn key_in_block(exprs: &mut Exprs, entry: Value, size: i64, slot: Value) -> Value {
    // The list is untrusted. Past these bounds it names nothing either, and nothing can wrap.
    let raised = exprs.with_int(BinaryOp::Max, entry, -1);
    let block = exprs.with_int(BinaryOp::Min, raised, (SIZE_LIMIT - 1) / size + 1);
    let first = exprs.with_int(BinaryOp::Mul, block, size);
    let within_block = exprs.with_int(BinaryOp::Rem, slot, size);
    exprs.add(first, within_block)
}

fn greatest_common_divisor(a: u32, b: u32) -> u32 {
    if b == 0 {
        a
    } else {
        greatest_common_divisor(b, a % b)
    }
}

fn computed(program: &mut Program, info: TensorInfo, body: Value) -> Tensor {
    let view = program.tensors.push(info);
    program.bodies.insert(view, body);
    view
}

fn list_length(program: &Program, selection: Selection) -> Value {
    let shape = &program.tensors[selection.list].shape;
    shape[shape.len() - 1]
}

fn list_entry(
    program: &mut Program,
    op: &Attention,
    selection: Selection,
    place: Place,
    kv_head: Value,
    position: Value,
) -> Value {
    let heads = program.tensors[selection.list].shape[op.q_axes().head];
    let mut head = kv_head;
    if heads != op.geometry(program).kv_heads {
        let last = program.exprs.with_int(BinaryOp::Sub, heads, 1);
        head = program.exprs.min(kv_head, last);
    }
    let mut at = op.q_axes().arrange(place.outer, head, place.row);
    at.push(position);
    program.load(selection.list, at)
}
