//! The bytecode's interpreter.

use attnc_ir::{BinaryOp, Captures, Inputs, MAX_RANK, SIZE_LIMIT, Scalar, Type};
use bytemuck::{Pod, cast_slice_mut};

use super::gather::{self, Index};
use super::{AREA, Action, Code, Context, Extent, Instruction, Reduction, Register, SIDE};
use super::{Shape, arithmetic};
use crate::level::with_simd;
use crate::simd::{MAX_LANES, Simd, vectorised};

impl Code {
    /// Brings the results up to date for a rectangle of at most [`SIDE`] and [`AREA`].
    pub fn run(&mut self, context: Context, extent: Extent) {
        let old = self.extent.replace(extent);
        let changed = std::mem::replace(&mut self.changed, Captures::NONE);
        // An instruction sees the extent through its own shape, which includes its operands'.
        let resized =
            |shape: Shape| old.is_none_or(|old| shape.within(old) != shape.within(extent));
        for instruction in &self.instructions {
            if instruction.captures.intersects(changed) || resized(instruction.result.shape) {
                instruction.run(context, extent, self.registers.bytes_mut());
            }
        }
    }
}

impl Instruction {
    fn run(&self, context: Context, extent: Extent, registers: &mut [u8]) {
        let result = self.result;
        if let Action::Reduce(reduction) = &self.action {
            return reduction.run(context, extent, result, registers);
        }
        let (from, to) = registers.split_at_mut(result.byte);
        let (from, count) = (&*from, result.shape.count(extent));
        match self.action {
            Action::Constant(scalar) => put(to, 0, scalar),
            Action::Launch(var) => put(to, 0, Scalar::Int(context.memory.launch(var))),
            Action::Load(tensor, ref indices) => {
                let mut at = [Index::default(); MAX_RANK];
                for (at, &index) in at.iter_mut().zip(indices) {
                    *at = Index(index.shape, index.of(from, index.shape.count(extent)));
                }
                let (tensor, extent) = (context.memory.stored(tensor), result.shape.within(extent));
                gather::load(context.level, tensor, &at[..indices.len()], extent, to);
            }
            Action::Search(table, operands) => {
                let [low, high, key] = operands.map(|x| x.of::<i64>(from, count));
                for (n, to) in first_mut::<i64>(to, count).iter_mut().enumerate() {
                    *to = context.program.search(table, low[n], high[n], key[n]);
                }
            }
            _ => with_simd!(context.level, simd => {
                vectorised!(simd, self.lanewise(simd, extent, from, to))
            }),
        }
    }

    #[inline(always)]
    fn lanewise<S: Simd>(&self, simd: S, extent: Extent, from: &[u8], to: &mut [u8]) {
        let Register { ty, shape, .. } = self.result;
        let count = shape.count(extent);
        match (&self.action, ty) {
            (&Action::Spread(x), Type::Bool) => spread::<u8>(x, shape.within(extent), from, to),
            (&Action::Spread(x), Type::Float) => spread::<u32>(x, shape.within(extent), from, to),
            (&Action::Spread(x), Type::Int) => spread::<u64>(x, shape.within(extent), from, to),
            (&Action::Select(x), Type::Bool) => select::<u8>(x, count, from, to),
            (&Action::Select(x), Type::Float) => select::<u32>(x, count, from, to),
            (&Action::Select(x), Type::Int) => select::<u64>(x, count, from, to),
            (&Action::Unary(op, x), _) => arithmetic::unary(simd, op, x, count, from, to),
            (&Action::Binary(op, x), _) => arithmetic::binary(op, x, count, from, to),
            (&Action::Bits(op, x, n), _) => arithmetic::bits(op, x.of(from, count), n, to),
            _ => unreachable!("the other actions are not lane by lane"),
        }
    }
}

impl Reduction {
    fn run(&self, context: Context, extent: Extent, result: Register, registers: &mut [u8]) {
        let counts = self
            .count
            .of::<i64>(registers, self.count.shape.count(extent));
        let most = counts
            .iter()
            .fold(0, |most, &n| n.max(most))
            .min(SIZE_LIMIT) as usize;
        let own = result.shape.within(extent);
        for n in 0..own.outer * own.inner {
            put(
                &mut registers[result.byte..],
                n,
                self.op.identity(result.ty),
            );
        }
        let sideways = self.counter.shape == Shape::Inner;
        let step = if sideways {
            SIDE.min(AREA / own.outer)
        } else {
            1
        };
        for start in (0..most).step_by(step) {
            let terms = step.min(most - start);
            let inner = if sideways { terms } else { own.inner };
            for (counter, n) in self
                .counter
                .of_mut(registers, terms)
                .iter_mut()
                .zip(start..)
            {
                *counter = n as i64;
            }
            for instruction in &self.body {
                instruction.run(context, Extent { inner, ..own }, registers);
            }
            let (from, to) = registers.split_at_mut(result.byte);
            let step = Step { own, start, terms };
            match (result.ty, self.op.operator()) {
                (Type::Float, BinaryOp::Add) => self.join(step, from, to, |a: f32, b| a + b),
                (Type::Float, BinaryOp::Min) => self.join(step, from, to, f32::min),
                (Type::Float, _) => self.join(step, from, to, f32::max),
                (_, BinaryOp::Add) => self.join(step, from, to, i64::wrapping_add),
                (_, BinaryOp::Min) => self.join(step, from, to, i64::min),
                (_, _) => self.join(step, from, to, i64::max),
            }
        }
    }

    /// Joins terms in the order of the counter, so that the rectangle does not change the bits.
    fn join<T: Pod>(&self, step: Step, from: &[u8], to: &mut [u8], join: impl Fn(T, T) -> T) {
        let Step { own, start, terms } = step;
        let totals = first_mut::<T>(to, own.outer * own.inner);
        let values = self.term.of::<T>(from, totals.len() * terms);
        if self.count.shape == Shape::Uniform && terms == 1 {
            for (total, &value) in totals.iter_mut().zip(values) {
                *total = join(*total, value);
            }
            return;
        }
        let counts = self.count.of::<i64>(from, self.count.shape.count(own));
        let rows = totals
            .chunks_mut(own.inner)
            .zip(values.chunks(own.inner * terms));
        for (outer, (totals, values)) in rows.enumerate() {
            for (inner, (total, values)) in totals.iter_mut().zip(values.chunks(terms)).enumerate()
            {
                let count = counts[self.count.shape.index(own, outer, inner)];
                let left = count.saturating_sub(start as i64).clamp(0, terms as i64);
                *total = (values[..left as usize].iter()).fold(*total, |total, &x| join(total, x));
            }
        }
    }
}

/// One pass through a reduction's body: `terms` counters from `start`, for each result in `own`.
#[derive(Clone, Copy)]
struct Step {
    own: Extent,
    start: usize,
    terms: usize,
}

/// The first elements of the register that `bytes` starts with.
#[inline(always)]
pub(super) fn first_mut<T: Pod>(bytes: &mut [u8], count: usize) -> &mut [T] {
    cast_slice_mut(&mut bytes[..count * size_of::<T>()])
}

fn put(to: &mut [u8], index: usize, scalar: Scalar) {
    match scalar {
        Scalar::Bool(x) => to[index] = x.into(),
        Scalar::Int(x) => first_mut(to, index + 1)[index] = x,
        Scalar::Float(x) => first_mut(to, index + 1)[index] = x,
    }
}

/// Writes whole blocks of lanes, so a row spills into the next, or into the register's spare lanes.
#[inline(always)]
fn spread<T: Pod>(source: Register, extent: Extent, from: &[u8], to: &mut [u8]) {
    let count = extent.outer * extent.inner;
    let to = first_mut::<T>(to, count + MAX_LANES);
    let values = source.of::<T>(from, source.shape.count(extent) + MAX_LANES);
    if source.shape == Shape::Uniform {
        return to.fill(values[0]);
    }
    for outer in 0..extent.outer {
        for inner in (0..extent.inner).step_by(MAX_LANES) {
            let to = &mut to[outer * extent.inner + inner..][..MAX_LANES];
            match source.shape {
                Shape::Outer => to.fill(values[outer]),
                _ => to.copy_from_slice(&values[inner..][..MAX_LANES]),
            }
        }
    }
}

#[inline(always)]
fn select<T: Pod>([condition, yes, no]: [Register; 3], count: usize, from: &[u8], to: &mut [u8]) {
    let choices = yes.of::<T>(from, count).iter().zip(no.of::<T>(from, count));
    let chosen = condition.of::<u8>(from, count).iter().zip(choices);
    for (to, (&condition, (&yes, &no))) in first_mut(to, count).iter_mut().zip(chosen) {
        *to = if condition != 0 { yes } else { no };
    }
}
