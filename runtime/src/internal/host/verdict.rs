//! Compares a run's outputs with what they should be.

use std::collections::HashMap;

use attnc_ir::{DType, Expr, Op, Program, Scalar, Tensor, TensorKind, UnaryOp, reference};

use super::{Arguments, HostTensor};
use crate::{Error, Result};

/// A shorter row is judged with its neighbours: alone it can cancel to almost nothing.
const SHORTEST_ROW: usize = 8;

/// The right answer for each `out` and `inout`, in the order of their declaration.
pub struct Expected(Vec<Answer>);

struct Answer {
    /// As the output's type stores them.
    stored: Vec<u8>,
    exact: Vec<f64>,
    tolerance: Tolerance,
}

#[derive(Clone, Copy, Default)]
struct Tolerance {
    /// That of the narrowest type on the way to the tensor.
    share: f64,
    /// An `lse` is a logarithm, so its error is absolute.
    logarithm: bool,
}

impl Expected {
    /// Runs the f64 reference. Call it before a run changes an `inout`.
    pub fn from_reference(program: &Program, arguments: &Arguments) -> Result<Expected> {
        let tensors = program.parameters().map(|(tensor, _)| tensor);
        let inputs: HashMap<_, _> = tensors.zip(&arguments.tensors).collect();
        let outputs = reference(program, &arguments.sizes, |tensor| inputs[&tensor].bytes());
        let tolerances = tolerances(program);
        let answers = outputs
            .map_err(Error::shapes)?
            .into_iter()
            .map(|output| Answer {
                stored: output.bytes,
                exact: output.unrounded,
                tolerance: tolerances.get(&output.tensor).copied().unwrap_or_default(),
            });
        Ok(Expected(answers.collect()))
    }

    /// Takes the outputs of another run as the answer, for programs too large for the reference.
    pub fn from_run(program: &Program, run: &Arguments) -> Expected {
        let tolerances = tolerances(program);
        let outputs = program
            .parameters()
            .filter(|(_, info)| info.kind != TensorKind::In);
        let answers = outputs.zip(run.outputs()).map(|((tensor, _), own)| Answer {
            stored: own.bytes().to_vec(),
            exact: (0..own.count())
                .map(|at| own.get(at).float().into())
                .collect(),
            tolerance: tolerances.get(&tensor).copied().unwrap_or_default(),
        });
        Expected(answers.collect())
    }

    /// Each output's worst error, as a share of what is allowed. Above 1 it fails.
    pub fn judge(&self, arguments: &Arguments) -> Result<Vec<(String, f64)>> {
        let pairs = arguments.outputs().zip(&self.0);
        pairs
            .map(|(got, answer)| Ok((got.name.clone(), answer.judge(got)?)))
            .collect()
    }
}

impl Answer {
    fn judge(&self, got: &HostTensor) -> Result<f64> {
        let row = got.shape.last().map_or(1, |&row| row.max(1));
        let (mut worst, mut wrong, mut first) = (0f64, 0, None);
        let mut start = 0;
        for rows in self.exact.chunks(SHORTEST_ROW.next_multiple_of(row)) {
            let largest = largest(rows);
            for exact in rows.chunks(row) {
                let size = if self::largest(exact) == 0.0 {
                    0.0
                } else {
                    largest
                };
                for index in start..start + exact.len() {
                    let share = self.share(got, index, size);
                    worst = worst.max(share);
                    if share > 1.0 {
                        wrong += 1;
                        first.get_or_insert(index);
                    }
                }
                start += exact.len();
            }
        }
        let Some(index) = first else {
            return Ok(worst);
        };
        let element = format!("{}{:?}", got.name, position(&got.shape, index));
        let problem = format!(
            "is {}, but it should be {}; {wrong} of {} elements differ",
            shown(got.get(index)),
            shown(got.dtype.read(&self.stored, index)),
            got.count()
        );
        Err(Error::argument(&element, problem))
    }

    /// One element's error as a share of what is allowed in a row of this size.
    fn share(&self, got: &HostTensor, index: usize, size: f64) -> f64 {
        let (value, stored) = (got.get(index), got.dtype.read(&self.stored, index));
        let (Scalar::Float(value), Scalar::Float(stored)) = (value, stored) else {
            return if value == stored { 0.0 } else { f64::INFINITY };
        };
        let exact = self.exact[index];
        let allowed = match self.tolerance.logarithm {
            true => self.tolerance.share + 1e-6 * exact.abs(),
            false if size == 0.0 => 0.0,
            false => (self.tolerance.share * size).max(finest_step(got.dtype)),
        };
        match (f64::from(value) - exact).abs() / allowed {
            share @ ..=1.0 => share,
            _ if value == stored || (value.is_nan() && stored.is_nan()) => 0.0,
            _ => f64::INFINITY,
        }
    }
}

/// Follows the operations, so that f32 results of f32 operands are held to f32's tolerance.
fn tolerances(program: &Program) -> HashMap<Tensor, Tolerance> {
    let mut found: HashMap<Tensor, Tolerance> = HashMap::new();
    for op in &program.ops {
        let (mut reads, mut rounding, lse) = match op {
            Op::Attention(op) => (
                vec![op.q, op.k, op.v],
                tolerance(program.tensors[op.q].dtype),
                op.lse,
            ),
            Op::Merge(op) => (
                op.sides.iter().flat_map(|side| [side.0, side.1]).collect(),
                0.0,
                op.lse,
            ),
            Op::Map(_) | Op::Scatter(_) => (Vec::new(), 0.0, None),
        };
        let roots: Vec<_> = op
            .clone()
            .values_mut()
            .into_iter()
            .map(|value| *value)
            .collect();
        for value in program.exprs.reachable(roots) {
            match program.exprs[value] {
                Expr::Load(tensor, ..) => reads.push(tensor),
                Expr::Unary(UnaryOp::Round(dtype), _) => rounding = rounding.max(tolerance(dtype)),
                _ => {}
            }
        }
        let inherited = reads
            .iter()
            .filter_map(|&read| found.get(&program.storage(read)));
        // The reference rounds to f8e4m3 too, so that step's size is not handed on.
        let inherited = inherited.fold(rounding, |most, read| most.max(read.share));
        let inherited = inherited.min(tolerance(DType::Bf16));
        for target in op.targets() {
            let own = found.entry(program.storage(target)).or_default();
            own.share = own
                .share
                .max(inherited)
                .max(tolerance(program.tensors[target].dtype));
            own.logarithm = Some(target) == lse;
        }
    }
    found
}

/// The error allowed, as a share of the largest value in a row.
fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F32 => 1e-4,
        DType::F16 => 3e-3,
        DType::Bf16 => 2e-2,
        DType::F8E4M3 => 7e-2,
        DType::I32 | DType::U32 | DType::I64 | DType::U8 | DType::Bool => 0.0,
    }
}

/// The gap between neighbouring values near 0, where a type keeps fewer digits. A GPU flushes what
/// lies below f32's normal range.
fn finest_step(dtype: DType) -> f64 {
    match dtype {
        DType::F32 | DType::Bf16 => f32::MIN_POSITIVE.into(),
        DType::F16 => 0.5f64.powi(24),
        DType::F8E4M3 => 0.5f64.powi(9),
        DType::I32 | DType::U32 | DType::I64 | DType::U8 | DType::Bool => 0.0,
    }
}

fn largest(values: &[f64]) -> f64 {
    let finite = values.iter().filter(|value| value.is_finite());
    finite.fold(0.0, |most, value| value.abs().max(most))
}

fn position(shape: &[usize], mut index: usize) -> Vec<usize> {
    let mut at = vec![0; shape.len()];
    for (place, &extent) in at.iter_mut().zip(shape).rev() {
        (index, *place) = (index / extent, index % extent);
    }
    at
}

fn shown(value: Scalar) -> String {
    match value {
        Scalar::Bool(x) => x.to_string(),
        Scalar::Int(x) => x.to_string(),
        Scalar::Float(x) => format!("{x:?}"),
    }
}
