//! One worker's registers for some bytecode.

use std::ops::Range;

use attnc_ir::{Captures, Var};
use bytemuck::Pod;

use super::access::{Lookahead, Side};
use super::bytecode::Bytecode;
use super::execute::{Context, Machine};
use super::register::{
    CHUNK, Extent, File, Integer, MAX_AREA, MAX_SIDE, Register, Shape, with_integer,
};
use crate::buffer::{Buffer, grow, try_with_capacity};
use crate::error::OutOfMemory;
use crate::tensor::Strided;

/// Evaluates bytecode. It keeps every value that does not vary by element until something that the
/// value depends on changes.
pub(crate) struct Interpreter {
    code: Bytecode,
    machine: Machine,
    /// The variables that have changed since the last run.
    changed: Captures,
    /// The rectangle of the last run, unless its values are no longer valid.
    extent: Option<Extent>,
}

impl Interpreter {
    pub fn new(code: &Bytecode) -> Result<Interpreter, OutOfMemory> {
        let mut slots = try_with_capacity(code.slot_bytes.len() as u64)?;
        for &bytes in code.slot_bytes.iter() {
            slots.push(Buffer::with_bytes(bytes)?);
        }
        let mut sides = Vec::new();
        grow(&mut sides, code.sides as u64, || Side::EMPTY)?;
        let spare = if sides.is_empty() {
            0
        } else {
            MAX_AREA + CHUNK
        };
        let machine = Machine {
            registers: File {
                slot_of: code.slot_of.clone(),
                slots,
            },
            sides,
            spare: Buffer::with_bytes(spare * size_of::<i64>())?,
            diversion: None,
            lookahead: Lookahead::default(),
        };
        Ok(Interpreter {
            code: code.clone(),
            machine,
            changed: Captures::NONE,
            extent: None,
        })
    }

    pub fn optional(code: &Option<Bytecode>) -> Result<Option<Interpreter>, OutOfMemory> {
        code.as_ref().map(Interpreter::new).transpose()
    }

    /// Drops the kept values. Call it when the sizes or the tensors may have changed.
    pub fn invalidate(&mut self) {
        self.extent = None;
    }

    /// Has what the bytecode adds go to another tensor, which has the target's shape and strides.
    pub fn divert(&mut self, to: Option<Strided>) {
        self.machine.diversion = to;
    }

    /// Gives an integer variable its values, as many as its shape takes.
    #[inline]
    pub fn set(&mut self, var: Var, values: impl IntoIterator<Item = i64>) {
        let Some(register) = self.variable(var) else {
            return;
        };
        let differs = with_integer!(register, T => {
            overwrite::<T>(self.machine.registers.get_mut(register), values)
        });
        if differs {
            self.changed = self.changed | Captures::var(var);
        }
    }

    /// As [`Interpreter::set`], with a value for each row or column. A uniform variable takes the
    /// first.
    #[inline]
    pub fn set_all(&mut self, var: Var, values: &[i64]) {
        let is_uniform = self
            .variable(var)
            .is_some_and(|x| x.shape == Shape::Uniform);
        let count = if is_uniform { 1 } else { values.len() };
        self.set(var, values[..count].iter().copied());
    }

    /// The register of a float variable that varies by element, if the bytecode uses it.
    #[inline]
    pub fn input(&mut self, var: Var) -> Option<&mut [f32]> {
        let register = self.variable(var)?;
        Some(self.machine.registers.get_mut(register))
    }

    /// Brings the results up to date for a rectangle, which must fit the registers.
    pub fn run(&mut self, context: Context, extent: Extent) {
        let old = self.extent.replace(extent);
        let changed = std::mem::replace(&mut self.changed, Captures::NONE);
        // An instruction sees the extent through its own shape, which includes its operands'.
        let is_stale = |shape| match shape {
            Shape::Uniform => old.is_none(),
            Shape::Outer => old.is_none_or(|old| old.outer != extent.outer),
            Shape::Inner => old.is_none_or(|old| old.inner != extent.inner),
            Shape::Full => true,
        };
        for instruction in self.code.instructions.iter() {
            let holds = |guard| self.machine.registers.get::<i32>(guard)[0] != 0;
            let is_due = instruction.captures.intersects(changed) || is_stale(instruction.shape);
            if is_due && instruction.guard.is_none_or(holds) {
                self.machine.execute(instruction, context, extent);
            }
        }
    }

    /// Replaces each of `values` by the first result, with `var` standing for the old value. Both
    /// vary by element. `values` is a [`full_register`], and changes places with theirs.
    pub fn transform(&mut self, context: Context, var: Var, extent: Extent, values: &mut Buffer) {
        if let Some(input) = self.variable(var) {
            self.machine.registers.swap(input, values);
        }
        self.run_into(context, extent, values);
    }

    /// Runs, and exchanges `result` for the first result. That varies by element, and `result` is a
    /// [`full_register`].
    pub fn run_into(&mut self, context: Context, extent: Extent, result: &mut Buffer) {
        self.run(context, extent);
        self.machine.registers.swap(self.code.results[0], result);
    }

    /// Has loads list what they would prefetch. A burst of prefetches stalls the core, so a caller
    /// that has long products spreads them over those.
    pub fn defer_prefetches(&mut self) {
        if self.code.sides > 0 {
            self.machine.lookahead.deferred.reserve(MAX_SIDE);
        }
    }

    /// Has loads prefetch for a next rectangle that lies below this one.
    pub fn prefetch_downwards(&mut self) {
        self.machine.lookahead.goes_down = true;
    }

    /// Empties the list of [`Interpreter::defer_prefetches`].
    pub fn take_prefetches(&mut self) -> impl Iterator<Item = Range<usize>> {
        self.machine.lookahead.deferred.drain(..)
    }

    /// A result of the last run.
    #[inline]
    pub fn result<T: Pod>(&self, number: usize) -> &[T] {
        let register = self.code.results[number];
        assert_eq!(register.kind.bytes(), size_of::<T>());
        let count = register.shape.count(self.extent.unwrap_or_default());
        &self.machine.registers.get(register)[..count]
    }

    /// A variable's register, if the bytecode uses it.
    fn variable(&self, var: Var) -> Option<Register> {
        let found = self.code.variables.iter().find(|(own, _)| *own == var);
        found.map(|&(_, register)| register)
    }
}

/// Room for a float for each element of any rectangle.
pub(crate) fn full_register() -> Result<Buffer, OutOfMemory> {
    Buffer::new(Shape::Full.room())
}

/// Says whether anything changed.
#[inline]
fn overwrite<T: Integer>(old: &mut [T], values: impl IntoIterator<Item = i64>) -> bool {
    let mut differs = false;
    for (old, new) in old.iter_mut().zip(values) {
        let new = T::wrapping_from(new);
        differs |= *old != new;
        *old = new;
    }
    differs
}
