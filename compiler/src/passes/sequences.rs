//! Where each sequence's queries and keys are, from lengths and offsets that nobody has checked.

use attnc_ir::{Attention, BinaryOp, Keys, Program, Queries, SIZE_LIMIT, Tensor, Value, Var};

use super::algebra::Algebra;

/// The fields of [`attnc_ir::Folded`] that do not depend on the mask.
pub(super) struct Sequences {
    pub q_start: Value,
    pub q_len: Value,
    pub kv_start: Value,
    pub kv_len: Value,
    pub page: Option<Value>,
}

impl Sequences {
    pub fn of(program: &mut Program, attention: &Attention) -> Sequences {
        let geometry = attention.geometry(program);
        // Nothing is assumed of `Batch`: the starts are also asked for one past the last sequence.
        let a = &mut Algebra::new(program);
        let [q_rows, kv_rows] = [geometry.q_rows, geometry.kv_rows].map(|rows| a.simplify(rows));
        let (q_start, q_len) = match attention.queries {
            Queries::Dense { len } => dense(a, len, q_rows),
            Queries::Packed { offsets } => packed(a, offsets, q_rows),
        };
        let mut page = None;
        let (kv_start, kv_len) = match attention.keys {
            Keys::Dense { len } => dense(a, len, kv_rows),
            Keys::Packed { offsets } => packed(a, offsets, kv_rows),
            Keys::Paged { table, len } => {
                let (batch, key) = (a.var(Var::Batch), a.var(Var::Key));
                let column = a.div(key, kv_rows);
                page = Some(a.load(table, vec![batch, column]));
                let width = a.simplify(a.program.tensors[table].shape[1]);
                let capacity = a.mul(width, kv_rows);
                dense(a, len, capacity)
            }
        };
        Sequences {
            q_start,
            q_len,
            kv_start,
            kv_len,
            page,
        }
    }
}

fn dense(a: &mut Algebra, len: Option<Tensor>, rows: Value) -> (Value, Value) {
    let batch = a.var(Var::Batch);
    let rows = narrowed(a, rows);
    (
        a.int(0),
        len.map_or(rows, |len| clamped(a, len, batch, rows)),
    )
}

fn packed(a: &mut Algebra, offsets: Tensor, rows: Value) -> (Value, Value) {
    let batch = a.var(Var::Batch);
    let rows = narrowed(a, rows);
    let next = a.with_int(BinaryOp::Add, batch, 1);
    let [start, end] = [batch, next].map(|at| clamped(a, offsets, at, rows));
    let len = a.sub(end, start);
    (start, a.with_int(BinaryOp::Max, len, 0))
}

fn clamped(a: &mut Algebra, tensor: Tensor, at: Value, rows: Value) -> Value {
    let read = a.load(tensor, vec![at]);
    let raised = a.with_int(BinaryOp::Max, read, 0);
    a.min(raised, rows)
}

/// The launch's checks keep an extent below the limit; this lets ranges see that too.
fn narrowed(a: &mut Algebra, rows: Value) -> Value {
    a.clamp(rows, attnc_ir::Range::new(0, SIZE_LIMIT - 1))
}
