//! The operators of two operands, and `if`.
//!
//! A cheap one takes each operand in its own shape. A costly one takes them in the result's, where
//! its loop is flat enough for the compiler to vectorise.
#![allow(unsafe_code)]

use attnc_ir::{BinaryOp, Scalar, Type};
use bytemuck::Pod;

use super::register::{CHUNK, Extent, Integer, Kind, Register, Shape, Sources};
use super::register::{with_bits, with_integer};
use super::unary::{all_fit_i32, map};
use crate::buffer::Buffer;
use crate::simd::math;

/// Whether an operator on operands of this type is for [`costly`].
pub(super) fn is_costly(op: BinaryOp, ty: Type) -> bool {
    matches!(op, BinaryOp::Pow | BinaryOp::Rem) || op == BinaryOp::Div && ty == Type::Int
}

/// The chunks of a cheap operator's result, and where its operands have theirs.
#[derive(Clone, Copy)]
pub(super) struct Chunks<'a> {
    from: Sources<'a>,
    shape: Shape,
    /// A single row, unless some operand is the same along just one side.
    extent: Extent,
}

/// An operand's chunks.
#[derive(Clone, Copy)]
struct Operand<'a, T> {
    values: &'a [T],
    row_step: usize,
    step: usize,
}

impl<'a> Chunks<'a> {
    /// An operand that the result repeats along its rows has a whole chunk of each value.
    #[inline(always)]
    pub fn new(from: Sources<'a>, operands: &[Register], shape: Shape, extent: Extent) -> Self {
        let is_flat = |operand: &Register| [shape, Shape::Uniform].contains(&operand.shape);
        let extent = if operands.iter().all(is_flat) {
            Extent::row(extent.area())
        } else {
            extent
        };
        Chunks {
            from,
            shape,
            extent,
        }
    }

    #[inline(always)]
    fn operand<T: Pod>(self, register: Register) -> Operand<'a, T> {
        let (row_step, step) = match register.shape {
            own if own == self.shape => (self.extent.inner, CHUNK),
            Shape::Uniform => (0, 0),
            Shape::Outer => (CHUNK, 0),
            Shape::Inner | Shape::Full => (0, CHUNK),
        };
        let values = self.from.get(register);
        let Extent { outer, inner } = self.extent;
        let last_chunk = (outer - 1) * row_step + (inner - 1) / CHUNK * step;
        assert!(
            last_chunk + CHUNK <= values.len(),
            "a register has a chunk to spare"
        );
        Operand {
            values,
            row_step,
            step,
        }
    }

    /// Has `fill` write each chunk of the result, given its row and its number there.
    #[inline(always)]
    fn for_each<R: Pod>(self, to: &mut Buffer, fill: impl Fn(usize, usize, &mut [R; CHUNK])) {
        let to = to.cast_mut::<R>();
        let Extent { outer, inner } = self.extent;
        for row in 0..outer {
            let chunks = &mut to[row * inner..].as_chunks_mut().0[..inner.div_ceil(CHUNK)];
            for (number, chunk) in chunks.iter_mut().enumerate() {
                fill(row, number, chunk);
            }
        }
    }

    #[inline(always)]
    fn zip<A: Pod, R: Pod>(self, [a, b]: [Register; 2], to: &mut Buffer, f: impl Fn(A, A) -> R) {
        let a = self.operand::<A>(a);
        let b = self.operand::<A>(b);
        self.for_each(
            to,
            #[inline(always)]
            |row, number, to| {
                // SAFETY: both are operands of these chunks.
                let (a, b) = unsafe { (a.chunk(row, number), b.chunk(row, number)) };
                for lane in 0..CHUNK {
                    to[lane] = f(a[lane], b[lane]);
                }
            },
        );
    }
}

impl<T: Pod> Operand<'_, T> {
    /// # Safety
    /// The row and the number are from [`Chunks::for_each`], of the chunks that gave this operand.
    #[inline(always)]
    unsafe fn chunk(self, row: usize, number: usize) -> [T; CHUNK] {
        // Wrapping spares the loop the overflow checks of a debug build.
        let row_start = row.wrapping_mul(self.row_step);
        let start = row_start.wrapping_add(number.wrapping_mul(self.step));
        // SAFETY: the caller's promise, and `Chunks::operand` has checked the last chunk.
        unsafe { self.values.as_ptr().add(start).cast::<[T; CHUNK]>().read() }
    }
}

#[inline(always)]
pub(super) fn select(chunks: Chunks, [condition, yes, no]: [Register; 3], to: &mut Buffer) {
    let condition = chunks.operand::<i32>(condition);
    with_bits!(yes, T => {
        let yes = chunks.operand::<T>(yes);
        let no = chunks.operand::<T>(no);
        chunks.for_each(to, #[inline(always)] |row, number, to| {
            // SAFETY: all are operands of these chunks.
            let (condition, yes, no) = unsafe {
                (condition.chunk(row, number), yes.chunk(row, number), no.chunk(row, number))
            };
            for lane in 0..CHUNK {
                let chosen = (condition[lane] as T).wrapping_neg();
                to[lane] = yes[lane] & chosen | no[lane] & !chosen;
            }
        });
    });
}

#[inline(always)]
pub(super) fn cheap(chunks: Chunks, op: BinaryOp, operands: [Register; 2], to: &mut Buffer) {
    use BinaryOp::*;
    macro_rules! zip {
        ($T:ty, $f:expr) => {
            chunks.zip::<$T, _>(operands, to, $f)
        };
    }
    if operands[0].kind == Kind::F32 {
        return match op {
            Add => zip!(f32, |a, b| a + b),
            Sub => zip!(f32, |a, b| a - b),
            Mul => zip!(f32, |a, b| a * b),
            Div => zip!(f32, |a, b| a / b),
            Min => zip!(f32, f32::min),
            Max => zip!(f32, f32::max),
            Eq => zip!(f32, |a, b| i32::from(a == b)),
            Ne => zip!(f32, |a, b| i32::from(a != b)),
            Lt => zip!(f32, |a, b| i32::from(a < b)),
            Le => zip!(f32, |a, b| i32::from(a <= b)),
            Rem | Pow | And | Or | Xor | Shl | Shr => unreachable!("{op:?} of floats"),
        };
    }
    with_integer!(operands[0], T => {
        let is_shift = |b: T| b.cast_unsigned() < T::BITS as _;
        match op {
            Add => zip!(T, T::wrapping_add),
            Sub => zip!(T, T::wrapping_sub),
            Mul => zip!(T, T::wrapping_mul),
            Min => zip!(T, T::min),
            Max => zip!(T, T::max),
            And => zip!(T, |a, b| a & b),
            Or => zip!(T, |a, b| a | b),
            Xor => zip!(T, |a, b| a ^ b),
            Shl => zip!(T, |a, b| if is_shift(b) { a.wrapping_shl(b as u32) } else { 0 }),
            Shr => zip!(T, |a, b| a.wrapping_shr(if is_shift(b) { b as u32 } else { T::BITS - 1 })),
            Eq => zip!(T, |a, b| i32::from(a == b)),
            Ne => zip!(T, |a, b| i32::from(a != b)),
            Lt => zip!(T, |a, b| i32::from(a < b)),
            Le => zip!(T, |a, b| i32::from(a <= b)),
            Div | Rem | Pow => unreachable!("{op:?} of integers"),
        }
    });
}

/// The operands have the result's shape, but an integer's divisor may be uniform.
#[inline(always)]
pub(super) fn costly(
    op: BinaryOp,
    [a, b]: [Register; 2],
    extent: Extent,
    from: Sources,
    to: &mut Buffer,
) {
    let count = extent.area();
    let b_count = b.shape.count(extent);
    if a.kind == Kind::F32 {
        return of_floats(op, &from.get(a)[..count], &from.get(b)[..count], to);
    }
    with_integer!(a, T => divide::<T>(op, &from.get(a)[..count], &from.get(b)[..b_count], to));
}

#[inline(always)]
fn zip<A: Copy, R: Pod>(a: &[A], b: &[A], to: &mut Buffer, f: impl Fn(A, A) -> R) {
    for (to, (&a, &b)) in to.cast_mut().iter_mut().zip(a.iter().zip(b)) {
        *to = f(a, b);
    }
}

#[inline(always)]
fn of_floats(op: BinaryOp, a: &[f32], b: &[f32], to: &mut Buffer) {
    let all_finite = b.iter().fold(true, |all, b| all & b.is_finite());
    if op == BinaryOp::Pow && all_finite {
        return zip(
            a,
            b,
            to,
            #[inline(always)]
            #[allow(clippy::redundant_closure, reason = "the closure forces the inlining")]
            |a, b| math::pow(a, b),
        );
    }
    // A power must not depend on its neighbours.
    zip(a, b, to, |a, b| match op {
        BinaryOp::Pow if b.is_finite() => math::pow(a, b),
        _ => op.apply(Scalar::Float(a), Scalar::Float(b)).float(),
    });
}

/// No instruction set divides vectors of integers, but f64 does it exactly for 32 bits. `b` may
/// have one value for all.
#[inline(always)]
fn divide<T: Integer>(op: BinaryOp, a: &[T], b: &[T], to: &mut Buffer) {
    if !all_fit_i32(a) || !all_fit_i32(b) {
        for (n, (to, &a)) in to.cast_mut::<T>().iter_mut().zip(a).enumerate() {
            let b = b[n.min(b.len() - 1)];
            *to = T::wrapping_from(op.apply(Scalar::Int(a.into()), Scalar::Int(b.into())).int());
        }
        return;
    }
    let wide = |x: T| f64::from(x.into() as i32);
    let remainder = |a: T, b: T, quotient: i64| {
        T::wrapping_from(a.into().wrapping_sub(quotient.wrapping_mul(b.into())))
    };
    if let &[b] = b {
        let reciprocal = wide(b).recip();
        let quotient = |a: T| floor_quotient(wide(a), wide(b), reciprocal);
        match op {
            BinaryOp::Div => map(a, to, |a| T::wrapping_from(quotient(a))),
            _ => map(a, to, |a| remainder(a, b, quotient(a))),
        }
    } else {
        let quotient = |a: T, b: T| floor_quotient(wide(a), wide(b), wide(b).recip());
        match op {
            BinaryOp::Div => zip(a, b, to, |a, b| T::wrapping_from(quotient(a, b))),
            _ => zip(a, b, to, |a, b| remainder(a, b, quotient(a, b))),
        }
    }
}

/// Adding a half to `a` keeps the quotient further from any integer than rounding can move it.
#[inline(always)]
fn floor_quotient(a: f64, b: f64, reciprocal: f64) -> i64 {
    let quotient = (a + 0.5f64.copysign(b)) * reciprocal;
    let rounded = (quotient - 0.5 + math::WIDE_ROUNDER).to_bits();
    let floor = rounded.wrapping_sub(math::WIDE_ROUNDER.to_bits()) as i64;
    if b == 0.0 { 0 } else { floor }
}
