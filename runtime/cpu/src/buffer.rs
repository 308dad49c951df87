//! Scratch memory that starts on a cache line.

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};

use crate::Error;
use crate::simd::LINE;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; LINE]);

/// Floats, zero at first, in whole cache lines.
#[derive(Clone, Default)]
pub(crate) struct Buffer(Vec<Line>);

impl Buffer {
    pub fn new(floats: usize) -> Buffer {
        Buffer(vec![Line::zeroed(); (floats * 4).div_ceil(LINE)])
    }

    /// Makes room for `bytes`. The contents are lost if it grows.
    pub fn reserve_bytes(&mut self, bytes: u64) -> Result<(), Error> {
        let lines = bytes.div_ceil(LINE as u64);
        grow(&mut self.0, lines, Line::zeroed)
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }

    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Deref for Buffer {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// Replaces a list that is shorter than `length`, and fails where `Vec` would abort.
pub(crate) fn grow<T>(list: &mut Vec<T>, length: u64, fill: impl Fn() -> T) -> Result<(), Error> {
    if (list.len() as u64) < length {
        let refused = Error::OutOfMemory(length.saturating_mul(size_of::<T>() as u64));
        let length = usize::try_from(length).map_err(|_| refused.clone())?;
        *list = Vec::new();
        list.try_reserve_exact(length).map_err(|_| refused)?;
        list.resize_with(length, fill);
    }
    Ok(())
}
