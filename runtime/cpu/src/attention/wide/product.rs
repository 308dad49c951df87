//! The register-blocked product that gives both the scores and the weighted values.
#![allow(unsafe_code)]

use super::fetch::Fetcher;
use crate::Level;
use crate::level::{Pairs, with_simd};
use crate::simd::{Lanes, Simd, vectorised};

/// Each line of the result is a weighted sum of the lines of `right`, one for each *step*. A line
/// is a strip of two vectors.
pub(super) struct Product<'a> {
    /// The weights, and the distance between their rows.
    pub left: (&'a [f32], usize),
    pub right: &'a [f32],
    pub kind: Kind<'a>,
}

#[derive(Clone, Copy)]
pub(super) enum Kind<'a> {
    /// `left` has a row for each line. The sums are multiplied by `scale` and stored.
    Scores { scale: f32 },
    /// `left` has a row for each step. The sums are added to the result times this line.
    Values { decay: &'a [f32] },
}

impl Product<'_> {
    /// `result` has an even number of lines. With `pairs`, each float of `left` and `right` is the
    /// bits of two bf16.
    pub fn run(&self, level: Level, pairs: Option<Pairs>, ahead: &mut Fetcher, result: &mut [f32]) {
        match pairs {
            None => with_simd!(level, simd => vectorised!(simd, {
                self.blocks(simd, #[inline(always)] |a, b, c| simd.mul_add(a, b, c), ahead, result);
            })),
            #[cfg(target_arch = "x86_64")]
            Some(Pairs::Instruction(dots)) => vectorised!(dots, {
                self.blocks(
                    dots.0,
                    #[inline(always)]
                    |a, b, c| dots.dot_add(a, b, c),
                    ahead,
                    result,
                );
            }),
            Some(Pairs::Emulated) => self.emulate(2 * level.lanes(), result),
        }
    }

    #[inline(always)]
    fn blocks<S: Simd>(
        &self,
        simd: S,
        multiply_add: impl Fn(S::Vector, S::Vector, S::Vector) -> S::Vector + Copy,
        ahead: &mut Fetcher,
        result: &mut [f32],
    ) {
        // Each kind gets loops of its own, in which one pitch is a constant.
        match self.kind {
            Kind::Scores { scale } => {
                let scale = simd.splat(scale);
                self.lines(
                    simd,
                    (self.left.1, 1),
                    multiply_add,
                    #[inline(always)]
                    |_, _, sum| simd.mul(sum, scale),
                    ahead,
                    result,
                );
            }
            Kind::Values { decay } => {
                let decay = [simd.load(decay), simd.load(&decay[S::LANES..])];
                self.lines(
                    simd,
                    (1, self.left.1),
                    multiply_add,
                    #[inline(always)]
                    |half, old, sum| simd.mul_add(old, decay[half], sum),
                    ahead,
                    result,
                );
            }
        }
    }

    #[inline(always)]
    fn lines<S: Simd>(
        &self,
        simd: S,
        pitches: (usize, usize),
        multiply_add: impl Fn(S::Vector, S::Vector, S::Vector) -> S::Vector + Copy,
        finish: impl Fn(usize, S::Vector, S::Vector) -> S::Vector,
        ahead: &mut Fetcher,
        result: &mut [f32],
    ) {
        let (width, mut line) = (2 * S::LANES, 0);
        macro_rules! block {
            ($lines:literal) => {{
                let left = &self.left.0[line * pitches.0..];
                let sums = sums::<S, $lines>(simd, multiply_add, left, pitches, self.right);
                let places = &mut result[line * width..][..$lines * width];
                for (n, &sum) in sums.as_flattened().iter().enumerate() {
                    let place = &mut places[n * S::LANES..];
                    simd.store(place, finish(n % 2, simd.load(place), sum));
                }
                $lines
            }};
        }
        while line < result.len() / width {
            ahead.advance(S::LANES);
            // Under four lines, the sums would wait for each other.
            line += match result.len() / width - line {
                8 | 12.. if S::REGISTERS > 16 => block!(8),
                5 | 10 => block!(5),
                6 | 11.. => block!(6),
                4.. => block!(4),
                _ => block!(2),
            };
        }
    }

    /// What the instruction for pairs gives, so that any processor can test the code around it.
    fn emulate(&self, width: usize, result: &mut [f32]) {
        let halves = |x: f32| [x.to_bits() << 16, x.to_bits() & !0xffff].map(f32::from_bits);
        let (line_pitch, step_pitch) = match self.kind {
            Kind::Scores { .. } => (self.left.1, 1),
            Kind::Values { .. } => (1, self.left.1),
        };
        for (n, result) in result.iter_mut().enumerate() {
            let (left, mut sum) = (&self.left.0[n / width * line_pitch..], 0.0);
            for (step, right) in self.right.chunks_exact(width).enumerate() {
                let (a, b) = (halves(left[step * step_pitch]), halves(right[n % width]));
                sum += a[1] * b[1] + a[0] * b[0];
            }
            *result = match self.kind {
                Kind::Scores { scale } => sum * scale,
                Kind::Values { decay } => *result * decay[n % width] + sum,
            };
        }
    }
}

/// The sums of a few lines, which stay in registers.
#[inline(always)]
fn sums<S: Simd, const LINES: usize>(
    simd: S,
    multiply_add: impl Fn(S::Vector, S::Vector, S::Vector) -> S::Vector,
    left: &[f32],
    (line_pitch, step_pitch): (usize, usize),
    right: &[f32],
) -> [[S::Vector; 2]; LINES] {
    let width = 2 * S::LANES;
    let reach = (LINES - 1) * line_pitch + (right.len() / width - 1) * step_pitch;
    let (mut left, mut sums) = (left[..=reach].as_ptr(), [[simd.splat(0.0); 2]; LINES]);
    macro_rules! step {
        ($right:expr) => {
            let right = [simd.load($right), simd.load(&$right[S::LANES..])];
            for (line, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the slice was cut to hold the last line's last step.
                let factor = simd.splat(unsafe { *left.add(line.unchecked_mul(line_pitch)) });
                sums[0] = multiply_add(factor, right[0], sums[0]);
                sums[1] = multiply_add(factor, right[1], sums[1]);
            }
            left = left.wrapping_add(step_pitch);
        };
    }
    let mut twos = right.chunks_exact(2 * width);
    for two in &mut twos {
        step!(two);
        step!(&two[width..]);
    }
    for last in twos.remainder().chunks_exact(width).take(1) {
        step!(last);
    }
    sums
}
