//! cudarc's slices and views as arguments.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, SyncOnDrop, ValidAsZeroBits,
};

use crate::arg::RawArg;
use crate::tensor::Guard;
use crate::{Device, Element, F8E4M3, Tensor, TensorMut};

// SAFETY: it is one plain byte.
unsafe impl DeviceRepr for F8E4M3 {}
// SAFETY: every byte is a value.
unsafe impl ValidAsZeroBits for F8E4M3 {}

impl<'a, T: Element, const RANK: usize> Tensor<'a, T, RANK, Device> {
    /// A row-major tensor at the start of `data`, for plans on `stream`.
    ///
    /// If the context tracks events, make it before your own capture begins, and drop it after.
    pub fn on_device(
        data: &'a impl DevicePtr<T>,
        stream: &'a CudaStream,
        shape: [usize; RANK],
    ) -> Self {
        Self::lent(data.num_bytes(), data.device_ptr(stream), shape, false)
    }

    fn lent(
        bytes: usize,
        (address, sync): (u64, SyncOnDrop<'a>),
        shape: [usize; RANK],
        writable: bool,
    ) -> Self {
        let guard = Guard {
            _sync: Some(sync),
            borrow: PhantomData,
        };
        Tensor::guarded(
            RawArg::dense(T::DTYPE, &shape, address, bytes, writable),
            guard,
        )
    }
}

impl<'a, T: Element, const RANK: usize> TensorMut<'a, T, RANK, Device> {
    /// As [`Tensor::on_device`].
    pub fn on_device(
        data: &'a mut impl DevicePtrMut<T>,
        stream: &'a CudaStream,
        shape: [usize; RANK],
    ) -> Self {
        let bytes = data.num_bytes();
        TensorMut(Tensor::lent(
            bytes,
            data.device_ptr_mut(stream),
            shape,
            true,
        ))
    }
}
