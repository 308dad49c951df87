//! Arguments whose type and rank the Rust compiler checks: the fields of generated bindings.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use crate::arg::{RawArg, host_address};
use crate::{Arg, DType, Element, Host};

/// A borrowed input with `RANK` axes of `T`, in memory `M`. See [`Arg`] for what a run checks.
#[derive(Debug)]
pub struct Tensor<'a, T, const RANK: usize, M = Host> {
    raw: RawArg,
    borrow: PhantomData<(&'a [T], M)>,
}

/// As [`Tensor`], for an `out` or an `inout`.
#[derive(Debug)]
pub struct TensorMut<'a, T, const RANK: usize, M = Host>(pub(crate) Tensor<'a, T, RANK, M>);

/// A run-time scalar: a value (`0.5.into()`), or a tensor of rank 0 that is read when the program
/// runs.
#[derive(Debug)]
pub struct Scalar<'a, T, M = Host>(Tensor<'a, T, 0, M>);

impl<'a, T: Element, const RANK: usize> Tensor<'a, T, RANK, Host> {
    /// A row-major tensor at the start of `data`.
    pub fn new(data: &'a [T], shape: [usize; RANK]) -> Self {
        let raw = RawArg::dense(
            T::DTYPE,
            &shape,
            host_address(data.as_ptr()),
            size_of_val(data),
            false,
        );
        Tensor::of(raw)
    }
}

impl<'a, T: Element, const RANK: usize, M> Tensor<'a, T, RANK, M> {
    /// A tensor whose first element is at `address`.
    ///
    /// # Safety
    /// As for [`Arg::from_raw`].
    pub unsafe fn from_raw(address: u64, shape: [usize; RANK], strides: [usize; RANK]) -> Self {
        Tensor::of(RawArg::foreign(T::DTYPE, address, &shape, &strides, false))
    }

    /// Replaces the strides. The run checks that they stay within the buffer.
    #[must_use]
    pub fn with_strides(mut self, strides: [usize; RANK]) -> Self {
        self.raw.layout.set_strides(&strides);
        self
    }

    /// Lends the tensor to a run.
    pub fn arg(&self) -> Arg<'a, M> {
        Arg::new(self.raw)
    }

    /// The caller ties the lifetime to the borrow that `raw` came from.
    pub(crate) fn of(raw: RawArg) -> Self {
        Tensor {
            raw,
            borrow: PhantomData,
        }
    }
}

impl<'a, T: Element, const RANK: usize> TensorMut<'a, T, RANK, Host> {
    /// A row-major tensor at the start of `data`.
    pub fn new(data: &'a mut [T], shape: [usize; RANK]) -> Self {
        let bytes = size_of_val(data);
        let raw = RawArg::dense(
            T::DTYPE,
            &shape,
            host_address(data.as_mut_ptr()),
            bytes,
            true,
        );
        TensorMut(Tensor::of(raw))
    }
}

impl<T: Element, const RANK: usize, M> TensorMut<'_, T, RANK, M> {
    /// A tensor whose first element is at `address`.
    ///
    /// # Safety
    /// As for [`Arg::from_raw`].
    pub unsafe fn from_raw(address: u64, shape: [usize; RANK], strides: [usize; RANK]) -> Self {
        TensorMut(Tensor::of(RawArg::foreign(
            T::DTYPE,
            address,
            &shape,
            &strides,
            true,
        )))
    }

    /// Replaces the strides. The run checks that they stay within the buffer.
    #[must_use]
    pub fn with_strides(self, strides: [usize; RANK]) -> Self {
        TensorMut(self.0.with_strides(strides))
    }

    /// Lends the tensor to a run.
    pub fn arg(&mut self) -> Arg<'_, M> {
        Arg::new(self.0.raw)
    }
}

impl<T: Element, M> Scalar<'_, T, M> {
    /// Lends the scalar to a run.
    pub fn arg(&self) -> Arg<'_, M> {
        self.0.arg()
    }
}

impl<M> From<i32> for Scalar<'_, i32, M> {
    fn from(value: i32) -> Self {
        Scalar(Tensor::of(RawArg::value(DType::I32, value.cast_unsigned())))
    }
}

impl<M> From<f32> for Scalar<'_, f32, M> {
    fn from(value: f32) -> Self {
        Scalar(Tensor::of(RawArg::value(DType::F32, value.to_bits())))
    }
}

impl<'a, T, M> From<Tensor<'a, T, 0, M>> for Scalar<'a, T, M> {
    fn from(tensor: Tensor<'a, T, 0, M>) -> Self {
        Scalar(tensor)
    }
}

impl<T, const RANK: usize, M> Clone for Tensor<'_, T, RANK, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, const RANK: usize, M> Copy for Tensor<'_, T, RANK, M> {}

impl<T, M> Clone for Scalar<'_, T, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, M> Copy for Scalar<'_, T, M> {}
