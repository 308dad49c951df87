//! The instructions that multiply the 32-bit words of a product.

#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx512, Avx512Bf16};
use crate::simd::{Lanes, Simd};

/// A vector of words.
pub(super) type Vector<W> = <<W as Words>::Simd as Lanes>::Vector;

/// What a word holds, and how two are multiplied.
pub(super) trait Words: Copy {
    type Simd: Simd;

    fn simd(self) -> Self::Simd;

    /// As [`Simd::enable`].
    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        self.simd().enable(work)
    }

    /// Adds the product of each lane's words to its sum.
    fn multiply_add(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self>;
}

/// A word is an f32.
#[derive(Clone, Copy)]
pub(super) struct Floats<S>(pub S);

/// A word is two bf16, which are widened before they are multiplied.
#[derive(Clone, Copy)]
pub(super) struct EmulatedPairs<S>(pub S);

impl<S: Simd> Words for Floats<S> {
    type Simd = S;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn multiply_add(self, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector {
        self.0.mul_add(a, b, sum)
    }
}

impl<S: Simd> Words for EmulatedPairs<S> {
    type Simd = S;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn multiply_add(self, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector {
        let simd = self.0;
        let [a_low, a_high] = simd.split_bf16(a);
        let [b_low, b_high] = simd.split_bf16(b);
        simd.mul_add(a_low, b_low, simd.mul_add(a_high, b_high, sum))
    }
}

#[cfg(target_arch = "x86_64")]
impl Words for Avx512Bf16 {
    type Simd = Avx512;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.base()
    }

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        Avx512Bf16::enable(self, work)
    }

    #[inline(always)]
    fn multiply_add(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.dot_add(a, b, sum)
    }
}
