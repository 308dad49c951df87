//! cudarc's slices and views as arguments.
#![allow(unsafe_code)]

use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, SyncOnDrop, ValidAsZeroBits, sys,
};

use super::Cuda;
use super::api::call;
use crate::arg::RawArg;
use crate::device::DevicePlan;
use crate::{Device, Element, F8E4M3, Result, Tensor, TensorMut};

// SAFETY: it is one plain byte.
unsafe impl DeviceRepr for F8E4M3 {}
// SAFETY: every byte is a value.
unsafe impl ValidAsZeroBits for F8E4M3 {}

impl<'a, T: Element, const RANK: usize> Tensor<'a, T, RANK, Device> {
    /// A row-major tensor at the start of `data`, for plans on `stream`.
    ///
    /// If the context tracks events, the stream waits here for earlier uses, which a capture
    /// forbids: make the tensor before your own capture begins.
    pub fn on_device(
        data: &'a impl DevicePtr<T>,
        stream: &'a CudaStream,
        shape: [usize; RANK],
    ) -> Self {
        Self::lent(data.num_bytes(), data.device_ptr(stream), shape, false)
    }

    fn lent(
        bytes: usize,
        (address, mut sync): (u64, SyncOnDrop<'a>),
        shape: [usize; RANK],
        writable: bool,
    ) -> Self {
        // Each run records the event itself, so that a tensor needs no destructor.
        let event = match &mut sync {
            SyncOnDrop::Record(use_of) => use_of.take().map(|(event, _)| event.cu_event()),
            SyncOnDrop::Sync(_) => None,
        };
        Tensor::of(RawArg {
            event: event.map_or(0, |event| event.expose_provenance()),
            ..RawArg::dense(T::DTYPE, &shape, address, bytes, writable)
        })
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

/// Tells cudarc's event tracking that the stream has used the bound slices, even if the run that
/// gave `outcome` stopped half way. A capture uses nothing yet.
pub(super) fn record_uses(
    plan: &DevicePlan<Cuda>,
    workspace: Option<&RawArg>,
    outcome: Result<()>,
) -> Result<()> {
    let mut tracked = plan
        .binder()
        .args()
        .chain(workspace)
        .filter(|arg| arg.event != 0)
        .peekable();
    if tracked.peek().is_none() || plan.is_capturing()? {
        return outcome;
    }
    let record = |arg: &RawArg| {
        let event = std::ptr::with_exposed_provenance_mut(arg.event);
        // SAFETY: the event belongs to a slice that is still borrowed.
        unsafe { call!(cuEventRecord(event, plan.driver.stream.cu_stream())) }
    };
    outcome.and(tracked.try_for_each(record))
}
