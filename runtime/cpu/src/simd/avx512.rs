//! AVX-512, as Skylake and Zen 4 have it.

use std::arch::x86_64::*;
use std::f32::consts::LOG2_E;
use std::mem::transmute;

use bytemuck::Pod;

use super::math::{F64_UNDERFLOW, WEIGHT_FLOOR, polynomial};
use super::{Avx2, Kernel, Lanes, NibbleOrder, Simd, Unrolled, accesses, intrinsics};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512(Avx2);

/// Proves that the processor also has `vdpbf16ps`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512Bf16(Avx512);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        Avx2::detect().filter(|_| present).map(Avx512)
    }
}

impl Avx512Bf16 {
    pub fn detect() -> Option<Self> {
        let base = Avx512::detect()?;
        is_x86_feature_detected!("avx512bf16").then_some(Avx512Bf16(base))
    }

    #[inline(always)]
    pub fn base(self) -> Avx512 {
        self.0
    }

    /// As [`Simd::enable`].
    #[inline(always)]
    pub fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe { work.with_avx512_bf16() }
    }

    /// Adds the dot product of each lane's two bf16 pairs to `c`.
    #[inline(always)]
    pub fn dot_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: `self` proves the instruction, and any bits are a valid vector of bf16.
        unsafe {
            let (a, b) = (
                transmute::<__m512, __m512bh>(a),
                transmute::<__m512, __m512bh>(b),
            );
            _mm512_dpbf16_ps(c, a, b)
        }
    }
}

impl Lanes for Avx512 {
    type Vector = __m512;
    type Mask = __mmask16;

    intrinsics! {
        fn splat(x: f32) -> __m512 = _mm512_set1_ps(x);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn at_least(x: __m512, bound: __m512) -> __m512 = _mm512_max_ps(bound, x);
        fn at_most(x: __m512, bound: __m512) -> __m512 = _mm512_min_ps(bound, x);
        fn low_bits_as_exponent(x: __m512) -> __m512 =
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(x)));
        fn less(a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b);
        fn select(mask: __mmask16, yes: __m512, no: __m512) -> __m512 =
            _mm512_mask_blend_ps(mask, no, yes);
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe { work.with_avx512() }
    }

    intrinsics! {
        fn any(mask: __mmask16) -> bool = _cvtmask16_u32(mask) != 0;
        fn split_bf16(x: __m512) -> [__m512; 2] = {
            let low = _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(x)));
            [low, _mm512_and_ps(x, _mm512_castsi512_ps(_mm512_set1_epi32(!0xffff)))]
        };
        fn sum_lanes(v: [__m512; 4]) -> [f32; 4] = {
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(v[0], v[1]), _mm512_unpackhi_ps(v[0], v[1]));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(v[2], v[3]), _mm512_unpackhi_ps(v[2], v[3]));
            let all = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let half = _mm256_add_ps(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps::<1>(all));
            let sums = _mm_add_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps::<1>(half));
            transmute::<__m128, [f32; 4]>(sums)
        };
    }

    accesses! {
        fn read(from: *const f32) -> __m512 = _mm512_loadu_ps(from);
        // Unlike `_mm512_cvtph_ps`, this form can take its operand from memory.
        fn read_f16(from: *const u16) -> __m512 =
            _mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(_mm256_loadu_si256(from.cast()));
        fn read_bf16(from: *const u16) -> __m512 = {
            let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
        };
        fn read_e4m3(from: *const u8) -> __m512 = {
            // As an f16 it is 256 times too small. Only a NaN carries into the exponent's top bit.
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            let carried = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
            let changed = _mm256_and_si256(carried, _mm256_set1_epi16(0x4000));
            let halves = _mm256_xor_si256(shifted, changed);
            _mm512_mul_ps(_mm512_cvtph_ps(halves), _mm512_set1_ps(256.0))
        };
        fn read_pairs(low: *const u16, high: *const u16) -> __m512 = {
            let low = _mm512_cvtepu16_epi32(_mm256_loadu_si256(low.cast()));
            let high = _mm512_cvtepu16_epi32(_mm256_loadu_si256(high.cast()));
            _mm512_castsi512_ps(_mm512_or_si512(low, _mm512_slli_epi32::<16>(high)))
        };
        fn write(to: *mut f32, x: __m512) = _mm512_storeu_ps(to, x);
        fn write_bf16(to: *mut u16, x: __m512) = {
            let bits = _mm512_castps_si512(x);
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let rounded = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd);
            let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(x, x);
            let kept = _mm512_mask_or_epi32(rounded, is_nan, bits, _mm512_set1_epi32(1 << 22));
            _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(kept)))
        };
        fn write_f16(to: *mut u16, x: __m512) = {
            let halves = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x);
            _mm256_storeu_si256(to.cast(), in_a_register(halves))
        };
    }

    /// One instruction takes a power's fraction, and one applies its whole part.
    #[inline(always)]
    fn softmax_weights<const N: usize>(self, x: [__m512; N]) -> [__m512; N] {
        /// `2^f` from 0 to 1, highest power first, within 1e-7.
        const TERMS: [f32; 6] = [
            0.0018671298,
            0.009017031,
            0.055799913,
            0.24016444,
            0.6931513,
            1.0,
        ];
        const FRACTION: i32 = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
        let all = Unrolled::<Self, N>(self);
        let bounded = all.at_least(x, all.splat(WEIGHT_FLOOR));
        let powers = all.mul(bounded, all.splat(LOG2_E));
        let mut fractions = powers;
        for fraction in &mut fractions {
            // SAFETY: `self` proves the instruction.
            *fraction = unsafe { _mm512_reduce_ps::<FRACTION>(*fraction) };
        }
        let mut weights = polynomial(all, TERMS, fractions);
        for n in 0..N {
            // SAFETY: `self` proves the instructions.
            weights[n] = unsafe {
                let counts = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(x[n], self.splat(F64_UNDERFLOW));
                _mm512_maskz_scalef_ps(counts, weights[n], powers[n])
            };
        }
        weights
    }

    #[inline(always)]
    fn permute(self, [low, high]: [__m512; 2], picks: &[u32]) -> __m512 {
        let picks = self.load(bytemuck::cast_slice(picks));
        // SAFETY: `self` proves the instructions.
        unsafe { _mm512_permutex2var_ps(low, _mm512_castps_si512(picks), high) }
    }

    #[inline(always)]
    fn pick_by_nibbles<T: Pod>(
        self,
        table: &[T; 16],
        order: &NibbleOrder,
        bytes: &[u8; 16],
        to: &mut [T; 32],
    ) {
        self.0.pick_by_nibbles(table, order, bytes, to);
    }

    #[inline(always)]
    fn transpose(self, row: impl Fn(usize) -> __m512, mut column: impl FnMut(usize, __m512)) {
        /// Transposes the squares of four in each quarter of four rows.
        macro_rules! squares {
            ($first:literal) => {{
                let [a, b, c, d] = [
                    row($first),
                    row($first + 1),
                    row($first + 2),
                    row($first + 3),
                ];
                let [low_ab, low_cd] = [_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d)];
                let [high_ab, high_cd] = [_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d)];
                [
                    _mm512_shuffle_ps::<0x44>(low_ab, low_cd),
                    _mm512_shuffle_ps::<0xee>(low_ab, low_cd),
                    _mm512_shuffle_ps::<0x44>(high_ab, high_cd),
                    _mm512_shuffle_ps::<0xee>(high_ab, high_cd),
                ]
            }};
        }
        // SAFETY: `self` proves the instructions.
        unsafe {
            let [a, b, c, d] = [squares!(0), squares!(4), squares!(8), squares!(12)];
            /// Puts the squares' quarters in their places.
            macro_rules! columns {
                ($($n:literal)*) => {$(
                    let low_ab = _mm512_shuffle_f32x4::<0x44>(a[$n], b[$n]);
                    let low_cd = _mm512_shuffle_f32x4::<0x44>(c[$n], d[$n]);
                    let high_ab = _mm512_shuffle_f32x4::<0xee>(a[$n], b[$n]);
                    let high_cd = _mm512_shuffle_f32x4::<0xee>(c[$n], d[$n]);
                    column($n, _mm512_shuffle_f32x4::<0x88>(low_ab, low_cd));
                    column($n + 4, _mm512_shuffle_f32x4::<0xdd>(low_ab, low_cd));
                    column($n + 8, _mm512_shuffle_f32x4::<0x88>(high_ab, high_cd));
                    column($n + 12, _mm512_shuffle_f32x4::<0xdd>(high_ab, high_cd));
                )*};
            }
            columns!(0 1 2 3);
        }
    }
}

/// Keeps the compiler from joining a conversion and its store into one instruction, which is slower.
#[inline]
#[target_feature(enable = "avx")]
fn in_a_register(mut x: __m256i) -> __m256i {
    // SAFETY: it has no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(ymm_reg) x, options(pure, nomem, nostack, preserves_flags));
    }
    x
}
