//! One vector interface over each instruction set.
//!
//! A value of a type that implements [`Simd`] proves that the processor has its instructions, so
//! the arithmetic is safe. Vector code runs inside [`vectorised!`], which also lets the compiler
//! vectorise plain loops for that instruction set.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
pub(crate) mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod bytes;
pub(crate) mod convert;
pub(crate) mod math;
pub(crate) mod rows;
mod unrolled;

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use bytemuck::Pod;

#[cfg(target_arch = "x86_64")]
pub(crate) use self::{amx::Amx, avx2::Avx2, avx512::Avx512, avx512::Avx512Bf16};
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
pub(crate) use unrolled::Unrolled;

/// The most lanes in any vector. Scratch rows are padded to a multiple of it.
pub(crate) const MAX_LANES: usize = 16;
/// The fewest lanes in any vector.
pub(crate) const MIN_LANES: usize = 4;
/// The bytes in a cache line.
pub(crate) const CACHE_LINE: usize = 64;

/// Compiles a block as a function of its own, with the instructions of `$simd`. Whatever it calls
/// with vectors must be `#[inline(always)]`.
macro_rules! vectorised {
    ($simd:expr, $body:expr) => {
        $simd.enable(
            #[inline(always)]
            move || $body,
        )
    };
}
pub(crate) use vectorised;

/// Calls a closure from a function of its own, which may use more instructions than the build's
/// target has. The caller vouches that the processor has them.
///
/// As methods of the closure, these functions are compiled with the module that it is written in.
/// Plain generic functions would put every kernel of an instruction set into one codegen unit,
/// which any edit would rebuild.
trait Kernel<R>: FnOnce() -> R + Sized {
    #[inline(never)]
    fn out_of_line(self) -> R {
        self()
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn with_avx2(self) -> R {
        self()
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn with_avx512(self) -> R {
        self()
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
    unsafe fn with_avx512_bf16(self) -> R {
        self()
    }
}

impl<R, F: FnOnce() -> R> Kernel<R> for F {}

/// Implements methods of [`Simd`] by intrinsics that need nothing but the instruction set.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $ty),*) -> $result {
            // SAFETY: `self` proves that the processor has these instructions.
            unsafe { $body }
        }
    )*};
}

/// Implements the methods of [`Simd`] that go through a pointer.
macro_rules! accesses {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name(self, $($argument: $ty),*) $(-> $result)? {
            // SAFETY: `self` proves the instructions, and the caller vouches for the memory.
            unsafe { $body }
        }
    )*};
}
use accesses;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

/// Where each of 32 nibbles is among 16 bytes.
#[derive(Clone, Copy)]
pub(crate) struct NibbleOrder {
    pub byte: [u8; 32],
    /// All bits are set for the high half of the byte, and none for the low one.
    pub is_high: [u8; 32],
}

impl NibbleOrder {
    #[inline(always)]
    fn pick<T: Copy>(&self, table: &[T; 16], bytes: &[u8; 16], to: &mut [T; 32]) {
        for (number, to) in to.iter_mut().enumerate() {
            let byte = bytes[usize::from(self.byte[number] & 15)];
            *to = table[usize::from(byte >> (self.is_high[number] & 4) & 15)];
        }
    }
}

/// Arithmetic on vectors of f32, lane by lane.
pub(crate) trait Lanes: Copy {
    type Vector: Copy;
    type Mask: Copy;

    fn splat(self, x: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Gives `b` where `a` is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Keeps an `x` that is NaN.
    fn at_least(self, x: Self::Vector, bound: Self::Vector) -> Self::Vector;
    /// Keeps an `x` that is NaN.
    fn at_most(self, x: Self::Vector, bound: Self::Vector) -> Self::Vector;
    /// Moves the lowest bits to where the exponent is.
    fn low_bits_as_exponent(self, x: Self::Vector) -> Self::Vector;
    fn less(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    fn select(self, mask: Self::Mask, yes: Self::Vector, no: Self::Vector) -> Self::Vector;
}

/// An instruction set. A pointer must be valid for [`Simd::LANES`] elements. That of
/// [`Simd::read`] need not be aligned.
pub(crate) trait Simd: Lanes + Send + Sync {
    const LANES: usize;
    /// How many vector registers there are, which sets the products' blocking.
    const REGISTERS: usize;
    /// Whether its speed is worth a kernel for each stored type.
    const IS_NATIVE: bool = true;

    /// See [`vectorised!`].
    fn enable<R>(self, work: impl FnOnce() -> R) -> R;

    fn any(self, mask: Self::Mask) -> bool;
    /// The low and the high bf16 of each lane.
    fn split_bf16(self, x: Self::Vector) -> [Self::Vector; 2];
    /// The sum of each vector's lanes.
    fn sum_lanes(self, vectors: [Self::Vector; 4]) -> [f32; 4];

    unsafe fn read(self, from: *const f32) -> Self::Vector;
    unsafe fn read_f16(self, from: *const u16) -> Self::Vector;
    unsafe fn read_bf16(self, from: *const u16) -> Self::Vector;
    unsafe fn read_e4m3(self, from: *const u8) -> Self::Vector;
    unsafe fn write(self, to: *mut f32, x: Self::Vector);
    unsafe fn write_f16(self, to: *mut u16, x: Self::Vector);

    /// Rounds to nearest even, and keeps a NaN.
    #[inline(always)]
    unsafe fn write_bf16(self, to: *mut u16, x: Self::Vector) {
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes, x);
        for (lane, x) in lanes[..Self::LANES].iter().enumerate() {
            let bits = x.to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            let bits = if x.is_nan() { bits | 1 << 22 } else { rounded };
            // SAFETY: the caller vouches for a vector's worth of elements.
            unsafe { to.add(lane).write((bits >> 16) as u16) };
        }
    }

    /// Gives each lane a bf16 of both rows, that of `low` first.
    #[inline(always)]
    unsafe fn read_pairs(self, low: *const u16, high: *const u16) -> Self::Vector {
        let mut pairs = [0.0; MAX_LANES];
        for (lane, pair) in pairs[..Self::LANES].iter_mut().enumerate() {
            // SAFETY: the caller vouches for a vector's worth of each.
            let [low, high] = unsafe { [*low.add(lane), *high.add(lane)] };
            *pair = f32::from_bits(u32::from(low) | u32::from(high) << 16);
        }
        self.load(&pairs)
    }

    /// [`math::softmax_weight`] of several vectors, whose steps alternate.
    #[inline(always)]
    fn softmax_weights<const N: usize>(self, x: [Self::Vector; N]) -> [Self::Vector; N] {
        math::softmax_weight(Unrolled::<Self, N>(self), x)
    }

    /// Gives each lane the one that `picks` names, among the lanes of two vectors.
    #[inline(always)]
    fn permute(self, [low, high]: [Self::Vector; 2], picks: &[u32]) -> Self::Vector {
        let mut both = [0.0; 2 * MAX_LANES];
        self.store(&mut both, low);
        self.store(&mut both[Self::LANES..], high);
        let mut picked = [0.0; MAX_LANES];
        for (lane, &pick) in picked.iter_mut().zip(&picks[..Self::LANES]) {
            *lane = both[pick as usize % (2 * Self::LANES)];
        }
        self.load(&picked)
    }

    /// Gives the entry of `table` that each nibble names.
    #[inline(always)]
    fn pick_by_nibbles<T: Pod>(
        self,
        table: &[T; 16],
        order: &NibbleOrder,
        bytes: &[u8; 16],
        to: &mut [T; 32],
    ) {
        order.pick(table, bytes, to);
    }

    /// Transposes a square of `LANES` vectors. `row` gives each, and `column` takes each result.
    #[inline(always)]
    fn transpose(
        self,
        row: impl Fn(usize) -> Self::Vector,
        mut column: impl FnMut(usize, Self::Vector),
    ) {
        let mut rows = [[0.0; MAX_LANES]; MAX_LANES];
        for (number, lanes) in rows[..Self::LANES].iter_mut().enumerate() {
            self.store(lanes, row(number));
        }
        for number in 0..Self::LANES {
            let mut lanes = [0.0; MAX_LANES];
            for (lane, row) in lanes[..Self::LANES].iter_mut().zip(&rows) {
                *lane = row[number];
            }
            column(number, self.load(&lanes));
        }
    }

    /// The first lanes of a slice.
    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::Vector {
        // SAFETY: the slice has just been cut to a vector's length.
        unsafe { self.read(from[..Self::LANES].as_ptr()) }
    }

    /// [`Simd::read_pairs`] of the first elements of two slices.
    #[inline(always)]
    fn load_pairs(self, low: &[u16], high: &[u16]) -> Self::Vector {
        // SAFETY: the slices have just been cut to a vector's length.
        unsafe { self.read_pairs(low[..Self::LANES].as_ptr(), high[..Self::LANES].as_ptr()) }
    }

    /// Overwrites the first lanes of a slice.
    #[inline(always)]
    fn store(self, to: &mut [f32], x: Self::Vector) {
        // SAFETY: the slice has just been cut to a vector's length.
        unsafe { self.write(to[..Self::LANES].as_mut_ptr(), x) }
    }
}

/// Starts to bring a cache line into the second-level cache. Any address is harmless.
#[inline(always)]
pub(crate) fn prefetch(address: usize) {
    let address = std::ptr::without_provenance::<u8>(address);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults and changes no register.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    _ = address;
}
