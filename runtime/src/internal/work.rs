//! The useful work in each operation, for rates.
#![allow(unsafe_code)]

use std::cell::Cell;

use attnc_ir::{Attention, Evaluator, Expr, Inputs, Op, Scalar, Tensor, TensorKind, Value, Var};

use crate::arg::{Data, host_bytes};
use crate::bind::Binder;
use crate::{Arg, Host, Options, Program, Result};

/// Beyond so many rows in all, or keys in one row, a sample stands for the rest.
const SAMPLED_ROWS: i64 = 4096;
const SAMPLED_KEYS: i64 = 128;

/// What an operation has to do, whatever a backend really does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    /// For an attention: two for each multiply-add of a pair that the mask leaves. `None` also if
    /// that depends on what the program computes.
    pub flops: Option<u64>,
    /// The size of what it reads and writes; of a cache, only the part within the lengths.
    pub bytes: u64,
}

/// The work of each operation, in the order of [`Event::operation`](crate::profile::Event).
pub fn work<'a>(
    program: &Program,
    args: impl IntoIterator<Item = (&'a str, Arg<'a, Host>)>,
) -> Result<Vec<Work>> {
    let mut binder = Binder::new(program, 0, &Options::new())?;
    binder.bind(args)?;
    let count = |op| {
        let mut counter = Counter {
            memory: Memory {
                binder: &binder,
                missed: Cell::new(false),
            },
            program: &binder.compiled().program,
            evaluator: Evaluator::default(),
        };
        counter.operation(op)
    };
    Ok(binder.compiled().program.ops.iter().map(count).collect())
}

struct Counter<'a> {
    memory: Memory<'a>,
    program: &'a attnc_ir::Program,
    evaluator: Evaluator,
}

impl Counter<'_> {
    fn operation(&mut self, op: &Op) -> Work {
        let (target, shape, value) = match op {
            Op::Attention(attention) => return self.attention(attention),
            Op::Map(map) => (
                map.target,
                &self.program.tensors[map.target].shape,
                map.value,
            ),
            Op::Scatter(scatter) => (scatter.target, &scatter.shape, scatter.value),
            Op::Merge(_) => unreachable!("the verifier finds the program optimised"),
        };
        let exprs = &self.program.exprs;
        let loaded = |value| match exprs[value] {
            Expr::Load(tensor, ..) => Some(tensor),
            _ => None,
        };
        let reads = exprs.reachable([value]).into_iter();
        let mut reads: Vec<Tensor> = reads.filter_map(loaded).collect();
        reads.sort_unstable();
        reads.dedup();
        let written = self.elements(shape) * self.element_bytes(target);
        Work {
            flops: None,
            bytes: (written + reads.into_iter().map(|t| self.bytes(t)).sum::<f64>()) as u64,
        }
    }

    fn attention(&mut self, op: &Attention) -> Work {
        let folded = op.folded.as_ref().expect("the program is optimised");
        let geometry = op.geometry(self.program);
        let [batch, heads, kv_heads] =
            [op.batch, geometry.heads, geometry.kv_heads].map(|value| self.int(value));
        let (mut pairs, mut keys) = (0.0, 0.0);
        for sequence in 0..batch {
            self.evaluator.set_int(Var::Batch, sequence);
            let [q_len, kv_len] = [folded.q_len, folded.kv_len].map(|value| self.int(value));
            self.evaluator.set_int(Var::QLen, q_len);
            self.evaluator.set_int(Var::KvLen, kv_len);
            let (mut lowest, mut highest) = (kv_len, 0);
            let most = (SAMPLED_ROWS / batch).max(16);
            for (row, weight) in sample(0, heads * q_len, most, sequence) {
                self.evaluator.set_int(Var::Head, row % heads);
                self.evaluator.set_int(Var::Query, row / heads);
                let [first, end] = [folded.first, folded.end].map(|value| self.int(value));
                if first < end {
                    (lowest, highest) = (lowest.min(first), highest.max(end));
                    let mask = folded.residual.map(|tests| tests.element);
                    pairs += weight * self.visible(mask, first, end, row);
                }
            }
            keys += (highest - lowest).max(0) as f64 * kv_heads as f64;
        }
        let (dims, known) = (geometry.dim + geometry.value_dim, !self.memory.missed.get());
        let is_view_of_k =
            matches!(&self.program.tensors[op.v].kind, TensorKind::View(view) if view.base == op.k);
        let stored = if is_view_of_k { geometry.dim } else { dims };
        let cache = if known {
            keys * stored as f64 * self.element_bytes(op.k)
        } else {
            self.bytes(op.k) + self.bytes(op.v)
        };
        Work {
            flops: known.then_some((2.0 * pairs * dims as f64).round() as u64),
            bytes: (cache + self.bytes(op.q) + self.bytes(op.out)) as u64,
        }
    }

    /// How many keys in `first..end` pass `mask`.
    fn visible(&mut self, mask: Option<Value>, first: i64, end: i64, seed: i64) -> f64 {
        let Some(mask) = mask else {
            return (end - first) as f64;
        };
        let passing = sample(first, end, SAMPLED_KEYS, seed).filter(|&(key, _)| {
            self.evaluator.set_int(Var::Key, key);
            self.evaluator.get(self.program, &self.memory, mask).bool()
        });
        passing.map(|(_, weight)| weight).sum()
    }

    fn int(&mut self, value: Value) -> i64 {
        self.evaluator.int(self.program, &self.memory, value)
    }

    fn elements(&mut self, shape: &[Value]) -> f64 {
        shape.iter().map(|&n| self.int(n).max(0) as f64).product()
    }

    fn element_bytes(&self, tensor: Tensor) -> f64 {
        self.program.tensors[tensor].dtype.bytes() as f64
    }

    fn bytes(&mut self, tensor: Tensor) -> f64 {
        self.elements(&self.program.tensors[tensor].shape) * self.element_bytes(tensor)
    }
}

/// One index from each of up to `most` equal parts of `start..end`, with the size of its part.
/// The choice is scattered, so that it does not fall in step with a periodic mask.
fn sample(start: i64, end: i64, most: i64, seed: i64) -> impl Iterator<Item = (i64, f64)> {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let (count, parts) = (i128::from(end - start), (end - start).min(most));
    let edge = move |part: i64| start + (count * i128::from(part) / i128::from(parts)) as i64;
    (0..parts).map(move |part| {
        let (low, width) = (edge(part), edge(part + 1) - edge(part));
        let fraction = (part.wrapping_add(seed) as u64).wrapping_mul(GOLDEN);
        let within = (u128::from(fraction) * width as u128) >> 64;
        (low + within as i64, width as f64)
    })
}

/// The arguments, which are still borrowed.
struct Memory<'a> {
    binder: &'a Binder,
    /// Something was read that only a run would compute.
    missed: Cell<bool>,
}

impl Inputs for Memory<'_> {
    fn launch(&self, var: Var) -> i64 {
        self.binder.shapes().launch(var)
    }

    fn element(&self, tensor: Tensor, indices: &[i64]) -> Scalar {
        let info = &self.binder.compiled().program.tensors[tensor];
        if !matches!(info.kind, TensorKind::In | TensorKind::InOut) {
            self.missed.set(true);
            return info.dtype.ty().zero();
        }
        match self.binder.data(tensor) {
            Data::Value(bits) => info.dtype.read(&bits.to_le_bytes(), 0),
            Data::Memory { address, .. } => {
                let layout = self.binder.shapes().layout(tensor);
                // SAFETY: this is the span of a bound parameter.
                let bytes = unsafe { host_bytes(address, layout.span() as usize) };
                info.dtype.read(bytes, layout.position(indices))
            }
        }
    }
}
