//! Runs one instruction.

use attnc_ir::{Inputs, Program, Scalar};
use bytemuck::Pod;

use super::access::{self, Lookahead, Positions, Side};
use super::binary::{self, Chunks};
use super::bytecode::{Access, Action, Compute, Conversion, Instruction};
use super::register::{CHUNK, Extent, File, Kind, Register, Shape, Sources, with_bits};
use super::{reduce, unary};
use crate::buffer::Buffer;
use crate::level::{Level, with_simd};
use crate::memory::Memory;
use crate::simd::{Simd, vectorised};
use crate::tensor::Strided;

/// What bytecode reads, and the instructions that it may use.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub program: &'a Program,
    pub memory: &'a Memory,
    pub level: Level,
}

/// What instructions write.
pub(super) struct Machine {
    pub registers: File,
    pub sides: Vec<Side>,
    /// A full register that belongs to no value.
    pub spare: Buffer,
    /// See [`super::Interpreter::divert`].
    pub diversion: Option<Strided>,
    pub lookahead: Lookahead,
}

impl Machine {
    pub fn execute(&mut self, instruction: &Instruction, context: Context, extent: Extent) {
        let extent = instruction.shape.collapse(extent);
        match instruction.action {
            Action::Compute(result, ref compute) => self.compute(result, compute, context, extent),
            Action::Locate(number, ref locate) => {
                let side = &mut self.sides[number];
                let tensor = context.memory.stored(locate.tensor);
                let from = self.registers.sources();
                with_simd!(context.level, simd => vectorised!(simd, {
                    side.locate(simd, locate, tensor, extent.area(), from);
                }));
            }
            Action::Store(ref to, value) => {
                access::store(context.level, self.positions(context, to), value);
            }
            Action::Add(ref to, terms) => {
                let at = self.positions(context, to);
                access::add(context.level, at, self.diversion.as_ref(), terms);
            }
            Action::Copy { ref from, ref to } => {
                access::copy(&self.positions(context, from), &self.positions(context, to));
            }
        }
    }

    fn compute(&mut self, result: Register, compute: &Compute, context: Context, extent: Extent) {
        macro_rules! lanewise {
            (|$simd:ident, $from:ident, $to:ident| $body:expr) => {{
                let ($from, $to) = self.registers.split(result);
                with_simd!(context.level, $simd => vectorised!($simd, $body))
            }};
        }
        match *compute {
            Compute::Constant(scalar) => self.set_uniform(result, scalar),
            Compute::Launch(var) => {
                self.set_uniform(result, Scalar::Int(context.memory.launch(var)));
            }
            Compute::Load(ref access) => self.load(result, access, context),
            Compute::Search(table, operands) => {
                let (from, to) = self.registers.split(result);
                let [low, high, key] = operands.map(|x| from.get::<i64>(x));
                for (n, to) in to.cast_mut::<i64>()[..extent.area()].iter_mut().enumerate() {
                    *to = context.program.search(table, low[n], high[n], key[n]);
                }
            }
            Compute::Reduce(ref reduction) => reduce::run(self, reduction, result, context, extent),
            Compute::Convert(conversion, x) => {
                lanewise!(|simd, from, to| convert(conversion, x, extent, from, to));
            }
            Compute::Unary(op, x) => {
                lanewise!(|simd, from, to| unary::run(simd, op, x, extent.area(), from, to));
            }
            Compute::Tanh(factors, x) => {
                lanewise!(|simd, from, to| unary::tanh(simd, factors, x, extent.area(), from, to));
            }
            Compute::Cheap(op, operands) => lanewise!(|simd, from, to| {
                let chunks = Chunks::new(from, &operands, result.shape, extent);
                binary::cheap(chunks, op, operands, to);
            }),
            Compute::Costly(op, operands) => {
                lanewise!(|simd, from, to| binary::costly(op, operands, extent, from, to));
            }
            Compute::Select(operands) => lanewise!(|simd, from, to| {
                let chunks = Chunks::new(from, &operands, result.shape, extent);
                binary::select(chunks, operands, to);
            }),
        }
    }

    fn positions<'a>(&'a self, context: Context<'a>, access: &'a Access) -> Positions<'a> {
        Positions::new(context, access, &self.sides, self.registers.sources())
    }

    fn load(&mut self, result: Register, access: &Access, context: Context) {
        let (from, to) = self.registers.split(result);
        let at = Positions::new(context, access, &self.sides, from);
        access::load(context.level, at, &mut self.spare, &mut self.lookahead, to);
    }

    fn set_uniform(&mut self, register: Register, value: Scalar) {
        match register.kind {
            Kind::I32 => self.registers.get_mut(register)[0] = value.int() as i32,
            Kind::I64 => self.registers.get_mut(register)[0] = value.int(),
            Kind::F32 => self.registers.get_mut(register)[0] = value.float(),
        }
    }
}

#[inline(always)]
fn convert(conversion: Conversion, x: Register, extent: Extent, from: Sources, to: &mut Buffer) {
    let count = x.shape.count(extent);
    match conversion {
        Conversion::Widen => {
            let padded = &from.get::<i32>(x)[..count.next_multiple_of(CHUNK)];
            unary::map(padded, to, i64::from);
        }
        Conversion::Broadcast(_) => {
            with_bits!(x, T => broadcast::<T>(x.shape, extent, from.get(x), to.cast_mut()));
        }
        Conversion::Splat => with_bits!(x, T => {
            let chunks = to.cast_mut::<T>().as_chunks_mut::<CHUNK>().0;
            for (chunk, &value) in chunks[..count].iter_mut().zip(from.get::<T>(x)) {
                *chunk = [value; CHUNK];
            }
        }),
    }
}

#[inline(always)]
fn broadcast<T: Pod>(source: Shape, extent: Extent, values: &[T], to: &mut [T]) {
    if source == Shape::Uniform {
        return to[..extent.area()].fill(values[0]);
    }
    for outer in 0..extent.outer {
        for inner in (0..extent.inner).step_by(CHUNK) {
            let to = &mut to[outer * extent.inner + inner..][..CHUNK];
            if source == Shape::Outer {
                to.fill(values[outer]);
            } else {
                to.copy_from_slice(&values[inner..][..CHUNK]);
            }
        }
    }
}
