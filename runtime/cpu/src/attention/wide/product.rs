//! The register-blocked product that gives both the scores and the weighted values.
#![allow(unsafe_code)]

use crate::Level;
use crate::attention::prefetch::Prefetcher;
use crate::level::{Pairs, with_simd};
use crate::simd::{Simd, vectorised};

/// The bytes that are prefetched for each block of lines.
const FETCHED: usize = 512;

/// `result[line] = sum(left[line, step] * right[step])`, where a line of `right` or of the result
/// is a strip of two vectors.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub left: &'a [f32],
    /// The distances in `left` between lines and between steps.
    pub line_pitch: usize,
    pub step_pitch: usize,
    pub right: &'a [f32],
    pub finish: Finish<'a>,
}

/// What becomes of a sum.
#[derive(Clone, Copy)]
pub(super) enum Finish<'a> {
    /// It is multiplied by this and stored.
    Scale(f32),
    /// It is added to the result, each line of which is first multiplied by this strip.
    Decay(&'a [f32]),
}

impl Product<'_> {
    /// `result` has an even number of lines. With `pairs`, each float of `left` and `right` is the
    /// bits of two bf16.
    pub fn run(
        self,
        level: Level,
        pairs: Option<Pairs>,
        ahead: &mut Prefetcher,
        result: &mut [f32],
    ) {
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
        self,
        simd: S,
        multiply_add: impl Fn(S::Vector, S::Vector, S::Vector) -> S::Vector + Copy,
        ahead: &mut Prefetcher,
        result: &mut [f32],
    ) {
        let (width, mut line) = (2 * S::LANES, 0);
        let lines = result.len() / width;
        while line < lines {
            let result = &mut result[line * width..];
            ahead.advance(FETCHED);
            // Under four lines, the sums would wait for each other.
            line += match lines - line {
                8 | 12.. if S::REGISTERS > 16 => {
                    self.block::<S, 8>(simd, multiply_add, line, result)
                }
                6 | 10.. => self.block::<S, 6>(simd, multiply_add, line, result),
                4.. => self.block::<S, 4>(simd, multiply_add, line, result),
                _ => self.block::<S, 2>(simd, multiply_add, line, result),
            };
        }
    }

    #[inline(always)]
    fn block<S: Simd, const LINES: usize>(
        self,
        simd: S,
        multiply_add: impl Fn(S::Vector, S::Vector, S::Vector) -> S::Vector,
        first: usize,
        result: &mut [f32],
    ) -> usize {
        let width = 2 * S::LANES;
        let steps = self.right.len() / width;
        let reach = (LINES - 1) * self.line_pitch + (steps - 1) * self.step_pitch;
        let mut left = self.left[first * self.line_pitch..][..=reach].as_ptr();
        let mut sums = [[simd.splat(0.0); 2]; LINES];
        for right in self.right.chunks_exact(width) {
            let right = [simd.load(right), simd.load(&right[S::LANES..])];
            for (line, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the slice was cut to hold the last line's last step.
                let factor = simd.splat(unsafe { *left.add(line.unchecked_mul(self.line_pitch)) });
                sums[0] = multiply_add(factor, right[0], sums[0]);
                sums[1] = multiply_add(factor, right[1], sums[1]);
            }
            left = left.wrapping_add(self.step_pitch);
        }
        let result = &mut result[..LINES * width];
        for half in 0..2 {
            match self.finish {
                Finish::Scale(scale) => {
                    for (line, sums) in sums.iter().enumerate() {
                        let to = &mut result[line * width + half * S::LANES..];
                        simd.store(to, simd.mul(sums[half], simd.splat(scale)));
                    }
                }
                Finish::Decay(decay) => {
                    let decay = simd.load(&decay[half * S::LANES..]);
                    for (line, sums) in sums.iter().enumerate() {
                        let to = &mut result[line * width + half * S::LANES..];
                        simd.store(to, simd.mul_add(simd.load(to), decay, sums[half]));
                    }
                }
            }
        }
        LINES
    }

    /// What the instruction for pairs gives, so that any processor can test the code around it.
    fn emulate(self, width: usize, result: &mut [f32]) {
        let halves = |x: f32| [x.to_bits() << 16, x.to_bits() & !0xffff].map(f32::from_bits);
        for (n, result) in result.iter_mut().enumerate() {
            let (left, mut sum) = (&self.left[n / width * self.line_pitch..], 0.0);
            for (step, right) in self.right.chunks_exact(width).enumerate() {
                let (a, b) = (
                    halves(left[step * self.step_pitch]),
                    halves(right[n % width]),
                );
                sum += a[1] * b[1] + a[0] * b[0];
            }
            *result = match self.finish {
                Finish::Scale(scale) => sum * scale,
                Finish::Decay(decay) => *result * decay[n % width] + sum,
            };
        }
    }
}
