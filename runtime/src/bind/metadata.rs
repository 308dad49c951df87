//! The checked mode: finds lengths, offsets and pages that the kernels would clamp or skip.

use std::collections::HashMap;

use attnc_ir::{Attention, Evaluator, Inputs, Keys, Op, Program, Queries, Scalar, Tensor};
use attnc_ir::{TensorKind, Var};

use super::Shapes;
use crate::{Error, Result};

/// Checks the metadata that the caller passed; what the program computes is not there yet.
/// `fetch` copies a parameter's whole span.
pub(super) fn check(
    program: &Program,
    shapes: &Shapes,
    fetch: &mut dyn FnMut(Tensor) -> Result<Vec<u8>>,
) -> Result<()> {
    let mut written = Vec::new();
    for op in &program.ops {
        if let Op::Attention(attention) = op {
            let mut checker = Checker {
                program,
                shapes,
                copies: HashMap::new(),
            };
            for tensor in metadata(attention).map(|tensor| program.storage(tensor)) {
                if program.tensors[tensor].kind.is_parameter() && !written.contains(&tensor) {
                    checker.copies.insert(tensor, fetch(tensor)?);
                }
            }
            checker.attention(attention)?;
        }
        written.extend(
            op.targets()
                .into_iter()
                .map(|tensor| program.storage(tensor)),
        );
    }
    Ok(())
}

fn metadata(attention: &Attention) -> impl Iterator<Item = Tensor> {
    let queries = match attention.queries {
        Queries::Dense { len } => len,
        Queries::Packed { offsets } => Some(offsets),
    };
    let keys = match attention.keys {
        Keys::Dense { len } => [len, None],
        Keys::Packed { offsets } => [Some(offsets), None],
        Keys::Paged { table, len } => [Some(table), len],
    };
    keys.into_iter().chain([queries]).flatten()
}

struct Checker<'a> {
    program: &'a Program,
    shapes: &'a Shapes,
    copies: HashMap<Tensor, Vec<u8>>,
}

impl Checker<'_> {
    fn attention(&self, attention: &Attention) -> Result<()> {
        let (geometry, evaluator) = (attention.geometry(self.program), &mut Evaluator::default());
        let [batch, q_rows, kv_rows] = [attention.batch, geometry.q_rows, geometry.kv_rows]
            .map(|value| evaluator.int(self.program, self, value));
        match attention.queries {
            Queries::Dense { len } => self.lengths(evaluator, len, batch, q_rows, "queries")?,
            Queries::Packed { offsets } => self.offsets(evaluator, offsets, batch, q_rows)?,
        }
        match attention.keys {
            Keys::Dense { len } => self.lengths(evaluator, len, batch, kv_rows, "keys"),
            Keys::Packed { offsets } => self.offsets(evaluator, offsets, batch, kv_rows),
            Keys::Paged { table, len } => {
                let width = evaluator.shape(self.program, self, table)[1];
                let pool = evaluator.shape(self.program, self, attention.k)[0];
                let room = width.saturating_mul(kv_rows);
                self.lengths(evaluator, len, batch, room, "keys")?;
                for sequence in 0..batch {
                    let keys = len.map_or(Some(room), |len| self.read(evaluator, len, &[sequence]));
                    for page in (0..width).take_while(|page| page * kv_rows < keys.unwrap_or(0)) {
                        // -1 is how engines say that a page is absent on purpose.
                        self.require(evaluator, table, &[sequence, page], -1, pool - 1, || {
                            format!("but the pool has {pool} pages, and an absent page is -1")
                        })?;
                    }
                }
                Ok(())
            }
        }
    }

    fn lengths(
        &self,
        evaluator: &mut Evaluator,
        len: Option<Tensor>,
        batch: i64,
        room: i64,
        of: &str,
    ) -> Result<()> {
        let Some(len) = len else { return Ok(()) };
        (0..batch).try_for_each(|sequence| {
            let problem = || format!("but a sequence has from 0 to {room} {of}");
            self.require(evaluator, len, &[sequence], 0, room, problem)
        })
    }

    fn offsets(
        &self,
        evaluator: &mut Evaluator,
        offsets: Tensor,
        batch: i64,
        rows: i64,
    ) -> Result<()> {
        (0..=batch).try_for_each(|at| {
            let low = self.read(evaluator, offsets, &[at - 1]).unwrap_or(0);
            let problem = || format!("but offsets never fall and stay within the rows: it must be from {low} to {rows}");
            self.require(evaluator, offsets, &[at], low, rows, problem)
        })
    }

    fn require(
        &self,
        evaluator: &mut Evaluator,
        tensor: Tensor,
        index: &[i64],
        low: i64,
        high: i64,
        problem: impl Fn() -> String,
    ) -> Result<()> {
        let info = &self.program.tensors[tensor];
        let absent =
            |value| low < 0 && info.dtype == attnc_ir::DType::U32 && value == i64::from(u32::MAX);
        match self.read(evaluator, tensor, index) {
            Some(value) if !(low..=high).contains(&value) && !absent(value) => {
                Err(Error::Metadata {
                    name: info.name.clone(),
                    index: index.to_vec(),
                    value,
                    problem: problem(),
                })
            }
            _ => Ok(()),
        }
    }

    /// `None` out of range, or if the program has yet to compute it.
    fn read(&self, evaluator: &mut Evaluator, tensor: Tensor, index: &[i64]) -> Option<i64> {
        let storage = self.program.storage(tensor);
        let constant = matches!(self.program.tensors[storage].kind, TensorKind::Table(_));
        let known = constant || self.copies.contains_key(&storage);
        known
            .then(|| evaluator.read(self.program, self, tensor, index))?
            .map(Scalar::int)
    }
}

impl Inputs for Checker<'_> {
    fn launch(&self, var: Var) -> i64 {
        self.shapes.launch(var)
    }

    fn element(&self, tensor: Tensor, indices: &[i64]) -> Scalar {
        let layout = self.shapes.layout(tensor);
        layout
            .dtype
            .read(&self.copies[&tensor], layout.position(indices))
    }
}
