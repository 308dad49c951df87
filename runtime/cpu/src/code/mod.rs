//! Expressions as bytecode that works on a rectangle of elements at a time.
//!
//! A register holds one value for each element, each row or each column, or one for all, so a term
//! costs only as much as it varies. An instruction runs again only once a variable that it
//! depends on has changed, which hoists it out of the caller's loops.

mod arithmetic;
mod compile;
pub(crate) mod gather;
mod run;

use std::ops::BitOr;

use attnc_ir::{BinaryOp, Captures, Program, ReduceOp, Scalar, Tensor, Type, UnaryOp, Var};
use bytemuck::Pod;

use crate::Level;
use crate::buffer::Buffer;
use crate::memory::Memory;

/// The longest side of a rectangle.
pub(crate) const SIDE: usize = 256;
/// The most elements in a rectangle.
pub(crate) const AREA: usize = 2048;

/// What bytecode reads, and the instructions that it may use.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub program: &'a Program,
    pub memory: &'a Memory,
    pub level: Level,
}

/// Along which sides of the rectangle a value varies. The inner side is adjacent in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Shape {
    Uniform,
    Outer,
    Inner,
    Full,
}

/// The sides of a rectangle, neither of them zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Extent {
    pub outer: usize,
    pub inner: usize,
}

/// An array of `f32`, `i64`, or `u8` that is 0 or 1. It lies after those it is computed from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Register {
    byte: usize,
    ty: Type,
    shape: Shape,
}

#[derive(Clone, Debug)]
struct Instruction {
    result: Register,
    captures: Captures,
    action: Action,
}

#[derive(Clone, Debug)]
enum Action {
    Constant(Scalar),
    Launch(Var),
    /// Repeats a register until it has the result's shape.
    Spread(Register),
    Unary(UnaryOp, Register),
    Binary(BinaryOp, [Register; 2]),
    /// `Shr` or `And` with a constant: what division by a power of two becomes.
    Bits(BinaryOp, Register, i64),
    Select([Register; 3]),
    Load(Tensor, Vec<Register>),
    Search(Tensor, [Register; 3]),
    Reduce(Reduction),
}

#[derive(Clone, Debug)]
struct Reduction {
    op: ReduceOp,
    count: Register,
    /// It runs along the inner side if nothing else in the term does.
    counter: Register,
    body: Vec<Instruction>,
    term: Register,
}

/// Some expressions, with the registers that one worker evaluates them in.
#[derive(Clone)]
pub(crate) struct Code {
    instructions: Vec<Instruction>,
    variables: Vec<(Var, Register)>,
    results: Vec<Register>,
    registers: Buffer,
    /// The variables that were set since the last run.
    changed: Captures,
    /// The rectangle of the last run, unless its results are forgotten.
    extent: Option<Extent>,
}

impl Code {
    /// Call it when the sizes or the tensors may have changed.
    pub fn forget(&mut self) {
        self.extent = None;
    }

    /// Gives an integer variable its values, as many as its shape takes.
    #[inline]
    pub fn set(&mut self, var: Var, values: impl IntoIterator<Item = i64>) {
        let Some(register) = self.variable(var) else {
            return;
        };
        let old = register.of_mut::<i64>(self.registers.bytes_mut(), register.shape.capacity());
        let mut differences = 0;
        for (old, new) in old.iter_mut().zip(values) {
            differences |= *old ^ new;
            *old = new;
        }
        if differences != 0 {
            self.changed = self.changed | Captures::var(var);
        }
    }

    /// Replaces each element by the first result, with `var` standing for the element.
    pub fn transform(&mut self, context: Context, var: Var, extent: Extent, values: &mut [f32]) {
        if let Some(register) = self.variable(var) {
            (register.of_mut(self.registers.bytes_mut(), values.len())).copy_from_slice(values);
            self.changed = self.changed | Captures::var(var);
        }
        self.run(context, extent);
        values.copy_from_slice(self.result(0));
    }

    /// A result of the last run.
    #[inline]
    pub fn result<T: Pod>(&self, number: usize) -> &[T] {
        let register = self.results[number];
        let count = register.shape.count(self.extent.unwrap_or_default());
        register.of(self.registers.bytes(), count)
    }

    pub fn shape(&self, number: usize) -> Shape {
        self.results[number].shape
    }

    fn variable(&self, var: Var) -> Option<Register> {
        let found = self.variables.iter().find(|(own, _)| *own == var);
        found.map(|&(_, register)| register)
    }
}

impl Shape {
    #[inline(always)]
    pub fn count(self, extent: Extent) -> usize {
        match self {
            Shape::Uniform => 1,
            Shape::Outer => extent.outer,
            Shape::Inner => extent.inner,
            Shape::Full => extent.outer * extent.inner,
        }
    }

    fn capacity(self) -> usize {
        match self {
            Shape::Uniform => 1,
            Shape::Outer | Shape::Inner => SIDE,
            Shape::Full => AREA,
        }
    }

    /// Where a register of this shape has its value for an element.
    #[inline(always)]
    pub fn index(self, extent: Extent, outer: usize, inner: usize) -> usize {
        match self {
            Shape::Uniform => 0,
            Shape::Outer => outer,
            Shape::Inner => inner,
            Shape::Full => outer * extent.inner + inner,
        }
    }

    /// The part of a rectangle that a register of this shape has values for.
    #[inline(always)]
    fn within(self, extent: Extent) -> Extent {
        let side = |along, length| if self | along == self { length } else { 1 };
        Extent {
            outer: side(Shape::Outer, extent.outer),
            inner: side(Shape::Inner, extent.inner),
        }
    }
}

impl BitOr for Shape {
    type Output = Shape;

    #[inline(always)]
    fn bitor(self, other: Shape) -> Shape {
        [Shape::Uniform, Shape::Outer, Shape::Inner, Shape::Full][self as usize | other as usize]
    }
}

impl Register {
    #[inline(always)]
    fn of<T: Pod>(self, registers: &[u8], count: usize) -> &[T] {
        bytemuck::cast_slice(&registers[self.byte..][..count * size_of::<T>()])
    }

    #[inline(always)]
    fn of_mut<T: Pod>(self, registers: &mut [u8], count: usize) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut registers[self.byte..][..count * size_of::<T>()])
    }
}
