//! The operators, over arrays. What is rare falls back on the IR's own definition.

use attnc_ir::{BinaryOp, DType, Scalar, Type, UnaryOp};
use bytemuck::{Pod, Zeroable};

use super::Register;
use super::run::first_mut;
use crate::simd::convert::{Float, with_float};
use crate::simd::{Abreast, Simd, math};

#[inline(always)]
fn map<A: Copy, R: Pod>(x: &[A], to: &mut [u8], f: impl Fn(A) -> R) {
    for (to, &x) in first_mut(to, x.len()).iter_mut().zip(x) {
        *to = f(x);
    }
}

#[inline(always)]
fn zip<A: Copy, R: Pod>((a, b): (&[A], &[A]), to: &mut [u8], f: impl Fn(A, A) -> R) {
    for (to, (&a, &b)) in first_mut(to, a.len()).iter_mut().zip(a.iter().zip(b)) {
        *to = f(a, b);
    }
}

#[inline(always)]
pub(super) fn unary<S: Simd>(
    simd: S,
    op: UnaryOp,
    x: Register,
    count: usize,
    from: &[u8],
    to: &mut [u8],
) {
    match x.ty {
        Type::Bool if op == UnaryOp::Not => map(x.of::<u8>(from, count), to, |x| x ^ 1),
        Type::Bool => map(x.of::<u8>(from, count), to, |x| x),
        Type::Int => of_integers(op, x.of(from, count), to),
        Type::Float => {
            let padded = x.of(from, count.next_multiple_of(S::LANES));
            of_floats(simd, op, padded, count, to);
        }
    }
}

#[inline(always)]
fn of_integers(op: UnaryOp, x: &[i64], to: &mut [u8]) {
    // Few instruction sets convert 64-bit integers.
    let excess = |all: i64, x: &i64| all | x.wrapping_add(1 << 31) & !0xffff_ffff;
    match op {
        UnaryOp::Neg => map(x, to, i64::wrapping_neg),
        UnaryOp::Abs => map(x, to, i64::wrapping_abs),
        UnaryOp::Not => map(x, to, |x| !x),
        UnaryOp::ToFloat if x.iter().fold(0, excess) == 0 => map(x, to, |x| x as i32 as f32),
        UnaryOp::ToFloat => map(x, to, |x| x as f32),
        _ => map(x, to, |x| op.apply(Scalar::Int(x)).int()),
    }
}

#[inline(always)]
fn of_floats<S: Simd>(simd: S, op: UnaryOp, padded: &[f32], count: usize, to: &mut [u8]) {
    macro_rules! vectors {
        ($function:path) => {{
            let (four, to) = (Abreast::<S, 4>(simd), first_mut::<f32>(to, padded.len()));
            let mut to = to.chunks_exact_mut(4 * S::LANES);
            let mut x = padded.chunks_exact(4 * S::LANES);
            for (to, x) in (&mut to).zip(&mut x) {
                four.store(to, $function(four, four.load(x)));
            }
            let to = to.into_remainder().chunks_exact_mut(S::LANES);
            for (to, x) in to.zip(x.remainder().chunks_exact(S::LANES)) {
                simd.store(to, $function(simd, simd.load(x)));
            }
        }};
    }
    let x = &padded[..count];
    let moderate = || {
        x.iter()
            .fold(true, |all, x| all & (x.abs() <= math::LARGEST_ANGLE))
    };
    match op {
        UnaryOp::Neg => map(x, to, |x| -x),
        UnaryOp::Abs => map(x, to, f32::abs),
        UnaryOp::ToInt => map(x, to, |x| i64::from(x as i32)),
        UnaryOp::Round(dtype) => round(simd, dtype, x, first_mut(to, count)),
        UnaryOp::Exp => vectors!(math::exp),
        UnaryOp::Exp2 => vectors!(math::exp2),
        UnaryOp::Tanh => vectors!(math::tanh),
        UnaryOp::Sigmoid => vectors!(math::sigmoid),
        UnaryOp::Sqrt => map(x, to, f32::sqrt),
        UnaryOp::Rsqrt => map(x, to, |x| x.sqrt().recip()),
        UnaryOp::Floor => map(x, to, f32::floor),
        UnaryOp::Ceil => map(x, to, f32::ceil),
        UnaryOp::Sin if moderate() => map(x, to, |x| math::sine(x, 0.0)),
        UnaryOp::Cos if moderate() => map(x, to, |x| math::sine(x, 0.5)),
        // An angle's result must not depend on its neighbours.
        _ => map(x, to, |x| match op {
            UnaryOp::Sin if x.abs() <= math::LARGEST_ANGLE => math::sine(x, 0.0),
            UnaryOp::Cos if x.abs() <= math::LARGEST_ANGLE => math::sine(x, 0.5),
            _ => op.apply(Scalar::Float(x)).float(),
        }),
    }
}

#[inline(always)]
fn round<S: Simd>(simd: S, dtype: DType, x: &[f32], to: &mut [f32]) {
    const CHUNK: usize = 128;
    with_float!(dtype, T => {
        let mut narrow = [T::zeroed(); CHUNK];
        for (x, to) in x.chunks(CHUNK).zip(to.chunks_mut(CHUNK)) {
            T::narrow(simd, x, &mut narrow[..x.len()]);
            T::widen(simd, &narrow[..x.len()], to);
        }
    });
}

#[inline(always)]
pub(super) fn binary(op: BinaryOp, [a, b]: [Register; 2], n: usize, from: &[u8], to: &mut [u8]) {
    use BinaryOp::*;
    match a.ty {
        Type::Bool => {
            let x = (a.of::<u8>(from, n), b.of::<u8>(from, n));
            match op {
                And => zip(x, to, |a, b| a & b),
                Or => zip(x, to, |a, b| a | b),
                Eq => zip(x, to, |a, b| a ^ b ^ 1),
                _ => zip(x, to, |a, b| a ^ b),
            }
        }
        Type::Int => {
            let x = (a.of::<i64>(from, n), b.of::<i64>(from, n));
            match op {
                Add => zip(x, to, i64::wrapping_add),
                Sub => zip(x, to, i64::wrapping_sub),
                Mul => zip(x, to, i64::wrapping_mul),
                Min => zip(x, to, i64::min),
                Max => zip(x, to, i64::max),
                And => zip(x, to, |a, b| a & b),
                Or => zip(x, to, |a, b| a | b),
                Xor => zip(x, to, |a, b| a ^ b),
                Eq | Ne | Lt | Le => compare(op, x, to),
                Div => zip(x, to, |a, b| {
                    if b > 0 {
                        a.div_euclid(b)
                    } else {
                        exact(op, a, b)
                    }
                }),
                Rem => zip(x, to, |a, b| {
                    if b > 0 {
                        a.rem_euclid(b)
                    } else {
                        exact(op, a, b)
                    }
                }),
                _ => zip(x, to, |a, b| exact(op, a, b)),
            }
        }
        Type::Float => {
            let x = (a.of::<f32>(from, n), b.of::<f32>(from, n));
            match op {
                Add => zip(x, to, |a, b| a + b),
                Sub => zip(x, to, |a, b| a - b),
                Mul => zip(x, to, |a, b| a * b),
                Div => zip(x, to, |a, b| a / b),
                Min => zip(x, to, f32::min),
                Max => zip(x, to, f32::max),
                Eq | Ne | Lt | Le => compare(op, x, to),
                _ => zip(x, to, |a, b| {
                    op.apply(Scalar::Float(a), Scalar::Float(b)).float()
                }),
            }
        }
    }
}

fn exact(op: BinaryOp, a: i64, b: i64) -> i64 {
    op.apply(Scalar::Int(a), Scalar::Int(b)).int()
}

#[inline(always)]
fn compare<T: Copy + PartialOrd>(op: BinaryOp, x: (&[T], &[T]), to: &mut [u8]) {
    match op {
        BinaryOp::Eq => zip(x, to, |a, b| u8::from(a == b)),
        BinaryOp::Ne => zip(x, to, |a, b| u8::from(a != b)),
        BinaryOp::Lt => zip(x, to, |a, b| u8::from(a < b)),
        _ => zip(x, to, |a, b| u8::from(a <= b)),
    }
}

#[inline(always)]
pub(super) fn bits(op: BinaryOp, x: &[i64], constant: i64, to: &mut [u8]) {
    match op {
        BinaryOp::Shr => map(x, to, |x| x >> (constant & 63)),
        _ => map(x, to, |x| x & constant),
    }
}
