//! Exponentials, logarithms and sines. All of them pass a NaN on.

use std::f32::consts::{LN_2, LOG2_E};

use super::Lanes;

/// Adding it rounds a small float to an integer, and leaves that as an exponent in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32 + 127.0;
/// Adding it rounds an f64 below 2^51 to an integer, and leaves that in the low bits.
pub(crate) const WIDE_ROUNDER: f64 = 1.5 * (1u64 << 52) as f64;
/// `(2^f - 1) / f` from -1/2 to 1/2, highest power first. It gives `2^f` within 1e-7.
#[allow(clippy::approx_constant)]
const SHORT: [f32; 5] = [0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147];
/// The same, and itself within 1e-7.
const LONG: [f32; 6] = [
    0.00015403512,
    0.0013390735,
    0.009618238,
    0.055503573,
    0.24022649,
    LN_2,
];

/// The logarithm of the smallest weight, whose products are not yet subnormal.
pub(crate) const WEIGHT_FLOOR: f32 = -100.0 * LN_2;

/// The logarithm of the weight that even an f64 rounds to zero.
pub(super) const F64_UNDERFLOW: f32 = -1075.0 * LN_2;

/// [`sine`] takes angles up to this size.
pub(crate) const LARGEST_ANGLE: f32 = (1 << 24) as f32;

#[inline(always)]
pub(super) fn polynomial<S: Lanes, const N: usize>(
    simd: S,
    terms: [f32; N],
    x: S::Vector,
) -> S::Vector {
    let mut sum = simd.splat(terms[0]);
    for &term in &terms[1..] {
        sum = simd.mul_add(sum, x, simd.splat(term));
    }
    sum
}

/// Splits `x * factor` into the nearest integer, with [`ROUNDER`] added, and the rest.
#[inline(always)]
fn split<S: Lanes>(simd: S, x: S::Vector, factor: f32) -> (S::Vector, S::Vector) {
    let factor = simd.splat(factor);
    let rounder = simd.splat(ROUNDER);
    let whole = simd.mul_add(x, factor, rounder);
    let rest = simd.mul_add(x, factor, simd.sub(rounder, whole));
    (whole, rest)
}

#[inline(always)]
fn clamp<S: Lanes>(simd: S, x: S::Vector, bound: f32) -> S::Vector {
    simd.at_most(simd.at_least(x, simd.splat(-bound)), simd.splat(bound))
}

/// `e^x` for `x <= 0`, as the weight of a value.
///
/// It stops falling at 2^-100, since subnormal products would be slow. It becomes 0 only where an
/// f64 does, so that an infinite value with a tiny weight stays infinite.
#[inline(always)]
pub(crate) fn softmax_weight<S: Lanes>(simd: S, x: S::Vector) -> S::Vector {
    let weight = normal_exp(simd, simd.at_least(x, simd.splat(WEIGHT_FLOOR)));
    let vanishes = simd.less(x, simd.splat(F64_UNDERFLOW));
    simd.select(vanishes, simd.splat(0.0), weight)
}

/// `e^x`, where that is a normal float.
#[inline(always)]
pub(crate) fn normal_exp<S: Lanes>(simd: S, x: S::Vector) -> S::Vector {
    let (whole, rest) = split(simd, x, LOG2_E);
    let digits = simd.mul_add(polynomial(simd, SHORT, rest), rest, simd.splat(1.0));
    simd.mul(digits, simd.low_bits_as_exponent(whole))
}

/// `2^(x * factor)`. It scales in two steps, to overflow and underflow as a float does.
#[inline(always)]
fn power<S: Lanes>(simd: S, x: S::Vector, factor: f32) -> S::Vector {
    let rounder = simd.splat(ROUNDER);
    let (whole, rest) = split(simd, clamp(simd, x, 160.0), factor);
    let digits = simd.mul_add(polynomial(simd, LONG, rest), rest, simd.splat(1.0));
    let half = simd.mul_add(simd.sub(whole, rounder), simd.splat(0.5), rounder);
    let other = simd.add(simd.sub(whole, half), rounder);
    let digits = simd.mul(digits, simd.low_bits_as_exponent(half));
    simd.mul(digits, simd.low_bits_as_exponent(other))
}

#[inline(always)]
pub(crate) fn exp2<S: Lanes>(simd: S, x: S::Vector) -> S::Vector {
    power(simd, x, 1.0)
}

#[inline(always)]
pub(crate) fn exp<S: Lanes>(simd: S, x: S::Vector) -> S::Vector {
    power(simd, x, LOG2_E)
}

#[inline(always)]
pub(crate) fn sigmoid<S: Lanes>(simd: S, x: S::Vector) -> S::Vector {
    let one = simd.splat(1.0);
    simd.div(one, simd.add(one, power(simd, x, -LOG2_E)))
}

/// By way of `e^2x - 1`, which keeps its relative accuracy near 0: a soft cap multiplies the error.
#[inline(always)]
pub(crate) fn tanh<S: Lanes>(simd: S, x: S::Vector) -> S::Vector {
    let (whole, rest) = split(simd, clamp(simd, x, 15.0), 2.0 * LOG2_E);
    let scale = simd.low_bits_as_exponent(whole);
    let excess = simd.mul(polynomial(simd, LONG, rest), rest);
    let less_one = simd.mul_add(excess, scale, simd.sub(scale, simd.splat(1.0)));
    simd.div(less_one, simd.add(less_one, simd.splat(2.0)))
}

/// Within 5e-7 of itself.
#[inline(always)]
pub(crate) fn erf<S: Lanes>(simd: S, x: S::Vector) -> S::Vector {
    /// `atanh(erf(x)) / x` in powers of `x^2`, the highest first. From 4 on, `erf` rounds to 1.
    #[allow(clippy::approx_constant)]
    const SLOPE: [f32; 8] = [
        5.6886282e-9,
        2.2177675e-8,
        -4.754807e-6,
        8.446248e-5,
        -0.00061462616,
        -0.00019543283,
        0.1027699,
        1.1283792,
    ];
    let x = clamp(simd, x, 4.0);
    tanh(simd, simd.mul(x, polynomial(simd, SLOPE, simd.mul(x, x))))
}

/// `ln(1 + x)`, without a branch.
#[inline(always)]
pub(crate) fn log1p(x: f32) -> f32 {
    // Below this the sum would lose digits of `x`, and the logarithm rounds to `x`.
    const TINY: f32 = 1.0 / (1 << 25) as f32;
    let logarithm = (log2(1.0 + f64::from(x)) * std::f64::consts::LN_2) as f32;
    if x.abs() < TINY { x } else { logarithm }
}

/// `sin(x + shift * pi)`, without a branch, so that a loop over it is vectorised.
#[inline(always)]
pub(crate) fn sine(x: f32, shift: f64) -> f32 {
    use std::f64::consts::{FRAC_1_PI, PI};
    let half_turns = f64::from(x) * FRAC_1_PI + shift + WIDE_ROUNDER;
    let rest = f64::from(x) - (half_turns - WIDE_ROUNDER - shift) * PI;
    let mut series = 1.0;
    for n in [12.0, 10.0, 8.0, 6.0, 4.0, 2.0] {
        series = 1.0 - series * (rest * rest * (1.0 / (n * (n + 1.0))));
    }
    f64::from_bits((series * rest).to_bits() ^ half_turns.to_bits() << 63) as f32
}

/// The logarithm to base 2 of what is not subnormal, within 1e-13 of itself and exact for a power of two. Like [`sine`], it
/// has no branch.
#[inline(always)]
pub(crate) fn log2(x: f64) -> f64 {
    use std::f64::consts::{FRAC_1_SQRT_2, LOG2_E};
    const FRACTION: u64 = (1 << 52) - 1;
    // The mantissa is taken from 1/sqrt(2) to sqrt(2), where the series converges fastest.
    let bits = x.to_bits();
    let moved = bits.wrapping_add(1f64.to_bits() - FRAC_1_SQRT_2.to_bits());
    let exponent = f64::from_bits(WIDE_ROUNDER.to_bits() | moved >> 52) - (WIDE_ROUNDER + 1023.0);
    let mantissa = f64::from_bits((moved & FRACTION) + FRAC_1_SQRT_2.to_bits());
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let mut series = 0.0;
    for n in [15.0, 13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = series * (ratio * ratio) + 2.0 * LOG2_E / n;
    }
    let finite = exponent + series * ratio;
    let special = if x < 0.0 { f64::NAN } else { x };
    let special = if x == 0.0 { f64::NEG_INFINITY } else { special };
    if x > 0.0 && x < f64::INFINITY {
        finite
    } else {
        special
    }
}

/// `base` to the power of a finite `exponent`, without a branch.
#[inline(always)]
pub(crate) fn pow(base: f32, exponent: f32) -> f32 {
    let power = (log2(base.abs().into()) * f64::from(exponent)).clamp(-200.0, 200.0);
    let whole = power + WIDE_ROUNDER;
    let rest = (power - (whole - WIDE_ROUNDER)) * std::f64::consts::LN_2;
    let mut series = 0.0;
    for factorial in [
        3628800.0, 362880.0, 40320.0, 5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0,
    ] {
        series = series * rest + 1.0 / factorial;
    }
    let size = (series * f64::from_bits(whole.to_bits().wrapping_add(1023) << 52)) as f32;

    let is_integer = exponent.trunc() == exponent;
    let is_odd = is_integer & ((0.5 * exponent).trunc() != 0.5 * exponent);
    let signed = if is_odd { size.copysign(base) } else { size };
    let has_no_root = (base < 0.0) & (base > f32::NEG_INFINITY) & !is_integer;
    let result = if has_no_root { f32::NAN } else { signed };
    if exponent == 0.0 { 1.0 } else { result }
}
