//! A program's arguments as owned tensors on the host, with made-up inputs and a judge of results.

mod random;
pub mod sizes;
mod verdict;

use std::fmt;
use std::ops::Range;

use attnc_ir::{DType, Evaluator, Program, Scalar, SizesOnly, TensorInfo, TensorKind, Type};

pub use self::random::Lengths;
pub use self::verdict::Expected;
use crate::error::quoted;
use crate::{Arg, Error, Host, Result};

/// A cache line, so that timings do not depend on where the allocator puts a tensor.
const ALIGNMENT: usize = 64;

/// A parameter's row-major elements.
#[allow(missing_docs)]
pub struct HostTensor {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub kind: TensorKind,
    storage: Vec<u8>,
}

/// Every parameter of a program, in the order of their declaration.
#[derive(Clone)]
pub struct Arguments {
    /// The run-time sizes, in order.
    pub sizes: Vec<i64>,
    /// The parameters.
    pub tensors: Vec<HostTensor>,
}

impl HostTensor {
    /// A tensor of the parameter's type.
    pub fn zeros(info: &TensorInfo, shape: Vec<usize>) -> Result<HostTensor> {
        let times = |bytes: usize, &extent: &usize| bytes.saturating_mul(extent);
        let bytes = shape.iter().fold(info.dtype.bytes(), times);
        let storage = bytemuck::try_zeroed_vec(bytes.saturating_add(ALIGNMENT));
        let storage = storage.map_err(|()| Error::OutOfMemory {
            bytes: bytes as u64,
            purpose: format!("`{}`", info.name),
        })?;
        Ok(HostTensor {
            name: info.name.clone(),
            dtype: info.dtype,
            shape,
            kind: info.kind.clone(),
            storage,
        })
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        (self.storage.len() - ALIGNMENT) / self.dtype.bytes()
    }

    /// The elements, little-endian.
    pub fn bytes(&self) -> &[u8] {
        &self.storage[self.span()]
    }

    /// As [`HostTensor::bytes`], for writing.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let span = self.span();
        &mut self.storage[span]
    }

    /// The element at a row-major position.
    pub fn get(&self, index: usize) -> Scalar {
        self.dtype.read(self.bytes(), index)
    }

    /// Sets each element from its row-major position.
    pub fn fill(&mut self, mut value: impl FnMut(usize) -> Scalar) {
        let (dtype, count, bytes) = (self.dtype, self.count(), self.bytes_mut());
        (0..count).for_each(|index| dtype.write(bytes, index, value(index)));
    }

    fn set(&mut self, text: &str) -> Result<()> {
        let (name, dtype, count) = (&self.name, self.dtype, self.count());
        let parse = |word: &str| {
            let value = match (dtype.ty(), word) {
                (Type::Bool, "true" | "1") => Some(Scalar::Bool(true)),
                (Type::Bool, "false" | "0") => Some(Scalar::Bool(false)),
                (Type::Bool, _) => None,
                (Type::Int, _) => (word.parse().ok().map(Scalar::Int))
                    .filter(|&value| dtype.round(value) == value),
                (Type::Float, _) => word.parse().ok().map(Scalar::Float),
            };
            value.ok_or_else(|| {
                Error::argument(name, format!("is {dtype}, which cannot hold `{word}`"))
            })
        };
        let words = text
            .split([',', ' ', '[', ']'])
            .filter(|word| !word.is_empty());
        let values = words.map(parse).collect::<Result<Vec<_>>>()?;
        if ![1, count].contains(&values.len()) {
            let problem = format!(
                "has {count} elements, but {} values were given",
                values.len()
            );
            return Err(Error::argument(name, problem));
        }
        self.fill(|index| values[index % values.len()]);
        Ok(())
    }

    fn span(&self) -> Range<usize> {
        let start = self.storage.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        start..start + self.storage.len() - ALIGNMENT
    }
}

/// A copy has an alignment of its own.
impl Clone for HostTensor {
    fn clone(&self) -> Self {
        let mut copy = HostTensor {
            name: self.name.clone(),
            dtype: self.dtype,
            shape: self.shape.clone(),
            kind: self.kind.clone(),
            storage: vec![0; self.storage.len()],
        };
        copy.bytes_mut().copy_from_slice(self.bytes());
        copy
    }
}

/// As a parameter is declared.
impl fmt::Display for HostTensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}{:?}", self.name, self.dtype, self.shape)
    }
}

impl Arguments {
    /// Zeros at these sizes, except for the tensors that are `given`.
    pub fn new(program: &Program, sizes: Vec<i64>, mut given: Vec<HostTensor>) -> Result<Self> {
        let mut evaluator = Evaluator::default();
        let tensor = |(tensor, info): (_, &TensorInfo)| {
            if let Some(at) = given.iter().position(|own| own.name == info.name) {
                return Ok(given.swap_remove(at));
            }
            let shape = evaluator.shape(program, &SizesOnly(&sizes), tensor);
            HostTensor::zeros(info, shape.iter().map(|&n| n.max(0) as usize).collect())
        };
        let tensors = program.parameters().map(tensor).collect::<Result<_>>()?;
        Ok(Arguments { sizes, tensors })
    }

    /// The `in` and `inout` tensors.
    pub fn inputs(&self) -> impl Iterator<Item = &HostTensor> {
        self.tensors
            .iter()
            .filter(|own| own.kind != TensorKind::Out)
    }

    /// The `out` and `inout` tensors.
    pub fn outputs(&self) -> impl Iterator<Item = &HostTensor> {
        self.tensors.iter().filter(|own| own.kind != TensorKind::In)
    }

    /// Sets an input's elements from text such as `0, 5, 17`: one value for all, or one for each.
    pub fn set(&mut self, name: &str, values: &str) -> Result<()> {
        let mut inputs = self
            .tensors
            .iter_mut()
            .filter(|own| own.kind != TensorKind::Out);
        if let Some(tensor) = inputs.find(|own| own.name == name) {
            return tensor.set(values);
        }
        let inputs = quoted(self.inputs().map(|own| &*own.name));
        Err(Error::argument(
            name,
            format!("is not one of the inputs, which are {inputs}"),
        ))
    }

    /// As the runtime takes them.
    pub fn bind(&mut self) -> impl Iterator<Item = (&str, Arg<'_, Host>)> {
        self.tensors.iter_mut().map(|own| {
            let (dtype, span) = (crate::DType::from_ir(own.dtype), own.span());
            let bytes = &mut own.storage[span];
            let arg = match own.kind {
                TensorKind::In => Arg::from_bytes(dtype, bytes, &own.shape),
                _ => Arg::from_bytes_mut(dtype, bytes, &own.shape),
            };
            (own.name.as_str(), arg)
        })
    }
}
