//! AVX2, with FMA and F16C.

use std::arch::x86_64::*;

use bytemuck::Pod;

use super::{Kernel, Lanes, NibbleOrder, Simd, accesses, intrinsics};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Avx2(()))
    }
}

impl Lanes for Avx2 {
    type Vector = __m256;
    type Mask = __m256;

    intrinsics! {
        fn splat(x: f32) -> __m256 = _mm256_set1_ps(x);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn at_least(x: __m256, bound: __m256) -> __m256 = _mm256_max_ps(bound, x);
        fn at_most(x: __m256, bound: __m256) -> __m256 = _mm256_min_ps(bound, x);
        fn low_bits_as_exponent(x: __m256) -> __m256 =
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(x)));
        fn less(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_LT_OQ>(a, b);
        fn select(mask: __m256, yes: __m256, no: __m256) -> __m256 = _mm256_blendv_ps(no, yes, mask);
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe { work.with_avx2() }
    }

    intrinsics! {
        fn any(mask: __m256) -> bool = _mm256_movemask_ps(mask) != 0;
        fn split_bf16(x: __m256) -> [__m256; 2] = {
            let low = _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(x)));
            [low, _mm256_and_ps(x, _mm256_castsi256_ps(_mm256_set1_epi32(!0xffff)))]
        };
        fn permute(both: [__m256; 2], picks: &[u32]) -> __m256 = {
            let picks = _mm256_castps_si256(Avx2(()).load(bytemuck::cast_slice(picks)));
            let from_high = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(picks));
            let low = _mm256_permutevar8x32_ps(both[0], picks);
            _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(both[1], picks), from_high)
        };
        fn sum_lanes(v: [__m256; 4]) -> [f32; 4] = {
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(v[0], v[1]), _mm256_unpackhi_ps(v[0], v[1]));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(v[2], v[3]), _mm256_unpackhi_ps(v[2], v[3]));
            let all = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            let sums = _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all));
            std::mem::transmute::<__m128, [f32; 4]>(sums)
        };
    }

    accesses! {
        fn read(from: *const f32) -> __m256 = _mm256_loadu_ps(from);
        fn read_f16(from: *const u16) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(from.cast()));
        fn read_bf16(from: *const u16) -> __m256 = {
            let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
        };
        fn read_e4m3(from: *const u8) -> __m256 = {
            // As an f16 it is 256 times too small. Only a NaN carries into the exponent's top bit.
            let shifted = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadl_epi64(from.cast())));
            let carried = _mm_add_epi16(shifted, _mm_set1_epi16(0x80));
            let halves = _mm_xor_si128(shifted, _mm_and_si128(carried, _mm_set1_epi16(0x4000)));
            _mm256_mul_ps(_mm256_cvtph_ps(halves), _mm256_set1_ps(256.0))
        };
        fn write(to: *mut f32, x: __m256) = _mm256_storeu_ps(to, x);
        fn write_bf16(to: *mut u16, x: __m256) = {
            let bits = _mm256_castps_si256(x);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
            let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(x, x));
            let quiet = _mm256_or_si256(bits, _mm256_set1_epi32(1 << 22));
            let words = _mm256_srli_epi32::<16>(_mm256_blendv_epi8(rounded, quiet, is_nan));
            let high = _mm256_extracti128_si256::<1>(words);
            _mm_storeu_si128(to.cast(), _mm_packus_epi32(_mm256_castsi256_si128(words), high))
        };
        fn write_f16(to: *mut u16, x: __m256) = {
            let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x);
            _mm_storeu_si128(to.cast(), in_a_register(halves))
        };
    }

    #[inline(always)]
    fn pick_by_nibbles<T: Pod>(
        self,
        table: &[T; 16],
        order: &NibbleOrder,
        bytes: &[u8; 16],
        to: &mut [T; 32],
    ) {
        if size_of::<T>() != size_of::<u16>() {
            return order.pick(table, bytes, to);
        }
        // SAFETY: `self` proves the instructions, and each access lies within its array.
        unsafe {
            macro_rules! twice {
                ($from:expr) => {
                    _mm256_broadcastsi128_si256(_mm_loadu_si128($from.as_ptr().cast()))
                };
            }
            let first = twice!(table);
            let second = twice!(table[8..]);
            let low_byte = _mm256_set1_epi16(0xff);
            let lows = _mm256_packus_epi16(
                _mm256_and_si256(first, low_byte),
                _mm256_and_si256(second, low_byte),
            );
            let highs = _mm256_packus_epi16(
                _mm256_srli_epi16::<8>(first),
                _mm256_srli_epi16::<8>(second),
            );

            // The middle quarters change places here, and the unpacking changes them back.
            let byte =
                _mm256_permute4x64_epi64::<0xd8>(_mm256_loadu_si256(order.byte.as_ptr().cast()));
            let is_high =
                _mm256_permute4x64_epi64::<0xd8>(_mm256_loadu_si256(order.is_high.as_ptr().cast()));
            let own = _mm256_shuffle_epi8(twice!(bytes), byte);
            let moved = _mm256_blendv_epi8(own, _mm256_srli_epi16::<4>(own), is_high);
            let nibbles = _mm256_and_si256(moved, _mm256_set1_epi8(15));

            let lows = _mm256_shuffle_epi8(lows, nibbles);
            let highs = _mm256_shuffle_epi8(highs, nibbles);
            _mm256_storeu_si256(to.as_mut_ptr().cast(), _mm256_unpacklo_epi8(lows, highs));
            _mm256_storeu_si256(
                to[16..].as_mut_ptr().cast(),
                _mm256_unpackhi_epi8(lows, highs),
            );
        }
    }

    #[inline(always)]
    fn transpose(self, row: impl Fn(usize) -> __m256, mut column: impl FnMut(usize, __m256)) {
        /// Transposes the squares of four in each half of four rows.
        macro_rules! squares {
            ($first:literal) => {{
                let [a, b, c, d] = [
                    row($first),
                    row($first + 1),
                    row($first + 2),
                    row($first + 3),
                ];
                let [low_ab, low_cd] = [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)];
                let [high_ab, high_cd] = [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)];
                [
                    _mm256_shuffle_ps::<0x44>(low_ab, low_cd),
                    _mm256_shuffle_ps::<0xee>(low_ab, low_cd),
                    _mm256_shuffle_ps::<0x44>(high_ab, high_cd),
                    _mm256_shuffle_ps::<0xee>(high_ab, high_cd),
                ]
            }};
        }
        // SAFETY: `self` proves the instructions.
        unsafe {
            let [upper, lower] = [squares!(0), squares!(4)];
            for n in 0..4 {
                column(n, _mm256_permute2f128_ps::<0x20>(upper[n], lower[n]));
                column(n + 4, _mm256_permute2f128_ps::<0x31>(upper[n], lower[n]));
            }
        }
    }
}

/// Keeps a conversion and its store apart. As one instruction they take Zen a third longer.
#[inline(always)]
fn in_a_register(mut x: __m128i) -> __m128i {
    // SAFETY: it has no instructions.
    unsafe {
        std::arch::asm!("/* {} */", inout(xmm_reg) x, options(pure, nomem, nostack, preserves_flags))
    };
    x
}
