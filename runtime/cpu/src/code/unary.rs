//! The operators of one operand. What is rare falls back on the IR's own definition.

use attnc_ir::{DType, Scalar, UnaryOp, mix};
use bytemuck::{Pod, Zeroable};

use super::register::{CHUNK, Integer, Kind, Register, Sources};
use crate::buffer::Buffer;
use crate::simd::convert::{Float, Widen, with_float};
use crate::simd::{Lanes, Simd, Unrolled, math};

/// Applies a function of [`Lanes`] to whole chunks, four vectors at a time where it can.
macro_rules! by_vectors {
    ($simd:ident, $padded:expr, $to:ident, |$lanes:ident, $x:ident| $result:expr) => {{
        let four = Unrolled::<S, 4>($simd);
        let mut to = $to[..$padded.len()].chunks_exact_mut(4 * S::LANES);
        let mut from = $padded.chunks_exact(4 * S::LANES);
        for (to, from) in (&mut to).zip(&mut from) {
            let ($lanes, $x) = (four, four.load(from));
            four.store(to, $result);
        }
        let to = to.into_remainder().chunks_exact_mut(S::LANES);
        for (to, from) in to.zip(from.remainder().chunks_exact(S::LANES)) {
            let ($lanes, $x) = ($simd, $simd.load(from));
            $simd.store(to, $result);
        }
    }};
}

/// `outer * tanh(inner * x)`.
#[inline(always)]
pub(super) fn tanh<S: Simd>(
    simd: S,
    [inner, outer]: [f32; 2],
    x: Register,
    count: usize,
    from: Sources,
    to: &mut Buffer,
) {
    let padded = &from.get::<f32>(x)[..count.next_multiple_of(CHUNK)];
    by_vectors!(simd, padded, to, |lanes, x| {
        let tanh = math::tanh(lanes, lanes.mul(x, lanes.splat(inner)));
        lanes.mul(tanh, lanes.splat(outer))
    });
}

#[inline(always)]
pub(super) fn run<S: Simd>(
    simd: S,
    op: UnaryOp,
    x: Register,
    count: usize,
    from: Sources,
    to: &mut Buffer,
) {
    let padded = count.next_multiple_of(CHUNK);
    match x.kind {
        Kind::I32 => of_i32(op, &from.get(x)[..padded], to),
        Kind::I64 => of_i64(op, &from.get(x)[..count], to),
        Kind::F32 => of_floats(simd, op, &from.get(x)[..padded], count, to),
    }
}

#[inline(always)]
pub(super) fn map<A: Copy, R: Pod>(x: &[A], to: &mut Buffer, f: impl Fn(A) -> R) {
    for (to, &x) in to.cast_mut()[..x.len()].iter_mut().zip(x) {
        *to = f(x);
    }
}

/// It has no early exit, so that it is vectorised.
#[inline(always)]
pub(super) fn all_fit_i32<T: Integer>(values: &[T]) -> bool {
    let high_bits = |x: i64| x.wrapping_add(1 << 31) & !0xffff_ffff;
    values.iter().fold(0, |bits, &x| bits | high_bits(x.into())) == 0
}

#[inline(always)]
fn of_i32(op: UnaryOp, x: &[i32], to: &mut Buffer) {
    match op {
        UnaryOp::Neg => map(x, to, i32::wrapping_neg),
        UnaryOp::Abs => map(x, to, i32::wrapping_abs),
        UnaryOp::Not => map(x, to, |x| !x),
        UnaryOp::ToFloat => map(x, to, |x| x as f32),
        UnaryOp::Mix => map(x, to, mix),
        UnaryOp::Round(DType::I8) => map(x, to, |x| i32::from(x as i8)),
        UnaryOp::Round(DType::U8) => map(x, to, |x| i32::from(x as u8)),
        _ => map(x, to, |x| op.apply(Scalar::Int(x.into())).int() as i32),
    }
}

#[inline(always)]
fn of_i64(op: UnaryOp, x: &[i64], to: &mut Buffer) {
    match op {
        UnaryOp::Neg => map(x, to, i64::wrapping_neg),
        UnaryOp::Abs => map(x, to, i64::wrapping_abs),
        UnaryOp::Not => map(x, to, |x| !x),
        UnaryOp::Mix => map(x, to, |x| mix(x as i32)),
        UnaryOp::Round(DType::I32) => map(x, to, |x| i64::from(x as i32)),
        // Few instruction sets convert 64-bit integers.
        UnaryOp::ToFloat if all_fit_i32(x) => map(x, to, |x| x as i32 as f32),
        UnaryOp::ToFloat => map(x, to, |x| x as f32),
        _ => map(x, to, |x| op.apply(Scalar::Int(x)).int()),
    }
}

#[inline(always)]
fn of_floats<S: Simd>(simd: S, op: UnaryOp, padded: &[f32], count: usize, to: &mut Buffer) {
    macro_rules! vectors {
        ($function:path) => {
            by_vectors!(simd, padded, to, |lanes, x| $function(lanes, x))
        };
    }
    /// A closure of this size would not be inlined, and so would lose the instruction set.
    macro_rules! scalars {
        ($values:expr, $x:ident => $result:expr) => {
            map(
                $values,
                to,
                #[inline(always)]
                |$x: f32| $result,
            )
        };
    }
    let x = &padded[..count];
    let is_small_angle = |x: f32| x.abs() <= math::LARGEST_ANGLE;
    let all_small_angles = || x.iter().fold(true, |all, &x| all & is_small_angle(x));
    match op {
        UnaryOp::Neg => map(padded, to, |x| -x),
        UnaryOp::Abs => map(padded, to, f32::abs),
        UnaryOp::ToInt => scalars!(padded, x => to_i32(x)),
        UnaryOp::Round(dtype) => round(simd, dtype, padded, to),
        UnaryOp::Exp => vectors!(math::exp),
        UnaryOp::Exp2 => vectors!(math::exp2),
        UnaryOp::Sigmoid => vectors!(math::sigmoid),
        UnaryOp::Log => scalars!(x, x => (math::log2(x.into()) * std::f64::consts::LN_2) as f32),
        UnaryOp::Log2 => scalars!(x, x => math::log2(x.into()) as f32),
        UnaryOp::Log1p => scalars!(x, x => math::log1p(x)),
        UnaryOp::Erf => vectors!(math::erf),
        UnaryOp::Nearest => map(padded, to, f32::round_ties_even),
        UnaryOp::Sqrt => map(padded, to, f32::sqrt),
        UnaryOp::Rsqrt => map(padded, to, |x| x.sqrt().recip()),
        UnaryOp::Floor => map(padded, to, f32::floor),
        UnaryOp::Ceil => map(padded, to, f32::ceil),
        UnaryOp::Sin if all_small_angles() => scalars!(x, x => math::sine(x, 0.0)),
        UnaryOp::Cos if all_small_angles() => scalars!(x, x => math::sine(x, 0.5)),
        // An angle's result must not depend on its neighbours.
        _ => map(x, to, |x| match op {
            UnaryOp::Sin if is_small_angle(x) => math::sine(x, 0.0),
            UnaryOp::Cos if is_small_angle(x) => math::sine(x, 0.5),
            _ => op.apply(Scalar::Float(x)).float(),
        }),
    }
}

/// `x as i32`, in a form that is vectorised.
#[inline(always)]
fn to_i32(x: f32) -> i32 {
    let whole = if x.is_nan() { 0.0 } else { x.trunc() };
    let saturated = f64::from(whole).clamp(i32::MIN.into(), i32::MAX.into());
    (saturated + math::WIDE_ROUNDER).to_bits() as i32
}

#[inline(always)]
fn round<S: Simd>(simd: S, dtype: DType, x: &[f32], to: &mut [f32]) {
    with_float!(dtype, T => {
        for (x, to) in x.chunks_exact(S::LANES).zip(to.chunks_exact_mut(S::LANES)) {
            let mut rounded = [T::zeroed(); CHUNK];
            T::store(simd, &mut rounded, simd.load(x));
            simd.store(to, T::load(simd, &rounded));
        }
    });
}
