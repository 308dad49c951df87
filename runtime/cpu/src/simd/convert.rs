//! Rows of stored numbers, to and from the lanes of vectors.

use attnc_ir::DType;
use bytemuck::Pod;
use half::{bf16, f16};

pub(crate) use super::bytes::{Bits, E4M3, E5M2, Truth};
use super::{MAX_LANES, Simd};

/// A stored number that can be read into a lane.
pub(crate) trait Widen: Pod {
    /// # Safety
    /// `from` is valid for a vector's worth of elements.
    unsafe fn read<S: Simd>(simd: S, from: *const Self) -> S::Vector;

    /// The first elements of a slice.
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        // SAFETY: the slice has just been cut to a vector's length.
        unsafe { Self::read(simd, from[..S::LANES].as_ptr()) }
    }

    /// The slices have one length.
    #[inline(always)]
    fn widen<S: Simd>(simd: S, from: &[Self], to: &mut [f32]) {
        by_vectors::<S, _, _>(
            from,
            to,
            #[inline(always)]
            |from, to| simd.store(to, Self::load(simd, from)),
        );
    }
}

/// A stored float.
pub(crate) trait Float: Widen {
    const DTYPE: DType;

    /// Rounds a vector to nearest even, into the first elements of a slice.
    fn store<S: Simd>(simd: S, to: &mut [Self], x: S::Vector);

    /// Rounds to nearest even. The slices have one length.
    #[inline(always)]
    fn narrow<S: Simd>(simd: S, from: &[f32], to: &mut [Self]) {
        by_vectors::<S, _, _>(
            from,
            to,
            #[inline(always)]
            |from, to| Self::store(simd, to, simd.load(from)),
        );
    }

    /// As [`Float::narrow`], after a multiplication.
    #[inline(always)]
    fn narrow_scaled<S: Simd>(simd: S, from: &[f32], factor: f32, to: &mut [Self]) {
        by_vectors::<S, _, _>(
            from,
            to,
            #[inline(always)]
            |from, to| Self::store(simd, to, simd.mul(simd.load(from), simd.splat(factor))),
        );
    }
}

/// Has `convert` take a vector's worth of two slices of one length at a time. A last vector that is
/// not whole overlaps the one before it.
#[inline(always)]
fn by_vectors<S: Simd, A: Pod, B: Pod>(from: &[A], to: &mut [B], convert: impl Fn(&[A], &mut [B])) {
    let len = from.len();
    let to = &mut to[..len];
    let Some(last) = len.checked_sub(S::LANES) else {
        let mut padded = [A::zeroed(); MAX_LANES];
        let mut converted = [B::zeroed(); MAX_LANES];
        padded[..len].copy_from_slice(from);
        convert(&padded[..S::LANES], &mut converted[..S::LANES]);
        return to.copy_from_slice(&converted[..len]);
    };
    let pairs = from.chunks_exact(2 * S::LANES);
    for (from, to) in pairs.zip(to.chunks_exact_mut(2 * S::LANES)) {
        convert(&from[..S::LANES], &mut to[..S::LANES]);
        convert(&from[S::LANES..], &mut to[S::LANES..]);
    }
    for at in (len - len % (2 * S::LANES)..len).step_by(S::LANES) {
        let vector = at.min(last)..at.min(last) + S::LANES;
        convert(&from[vector.clone()], &mut to[vector]);
    }
}

/// Evaluates `$body` with `$T` as the [`Float`] for an element type.
macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            attnc_ir::DType::F16 => {
                type $T = half::f16;
                $body
            }
            attnc_ir::DType::Bf16 => {
                type $T = half::bf16;
                $body
            }
            attnc_ir::DType::F8E4M3 => {
                type $T = $crate::simd::convert::E4M3;
                $body
            }
            attnc_ir::DType::F8E5M2 => {
                type $T = $crate::simd::convert::E5M2;
                $body
            }
            attnc_ir::DType::F32 => {
                type $T = f32;
                $body
            }
            other @ (attnc_ir::DType::I32
            | attnc_ir::DType::U32
            | attnc_ir::DType::I64
            | attnc_ir::DType::I8
            | attnc_ir::DType::U8
            | attnc_ir::DType::Bool) => unreachable!("{other:?} is not a float type"),
        }
    };
}
pub(crate) use with_float;

impl Widen for f32 {
    #[inline(always)]
    unsafe fn read<S: Simd>(simd: S, from: *const f32) -> S::Vector {
        // SAFETY: the caller's promise.
        unsafe { simd.read(from) }
    }
}

impl Float for f32 {
    const DTYPE: DType = DType::F32;

    #[inline(always)]
    fn store<S: Simd>(simd: S, to: &mut [f32], x: S::Vector) {
        simd.store(to, x);
    }
}

impl Widen for f16 {
    #[inline(always)]
    unsafe fn read<S: Simd>(simd: S, from: *const f16) -> S::Vector {
        // SAFETY: the caller's promise.
        unsafe { simd.read_f16(from.cast()) }
    }
}

impl Float for f16 {
    const DTYPE: DType = DType::F16;

    #[inline(always)]
    fn store<S: Simd>(simd: S, to: &mut [f16], x: S::Vector) {
        // SAFETY: the slice has just been cut to a vector's length.
        unsafe { simd.write_f16(to[..S::LANES].as_mut_ptr().cast(), x) }
    }
}

impl Widen for bf16 {
    #[inline(always)]
    unsafe fn read<S: Simd>(simd: S, from: *const bf16) -> S::Vector {
        // SAFETY: the caller's promise.
        unsafe { simd.read_bf16(from.cast()) }
    }
}

impl Float for bf16 {
    const DTYPE: DType = DType::Bf16;

    #[inline(always)]
    fn store<S: Simd>(simd: S, to: &mut [bf16], x: S::Vector) {
        // SAFETY: the slice has just been cut to a vector's length.
        unsafe { simd.write_bf16(to[..S::LANES].as_mut_ptr().cast(), x) }
    }
}
