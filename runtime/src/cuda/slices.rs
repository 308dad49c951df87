//! cudarc's slices and views as arguments.
#![allow(unsafe_code)]

use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, SyncOnDrop, ValidAsZeroBits, sys,
};

use super::Cuda;
use super::api::call;
use crate::arg::{Loan, RawArg};
use crate::device::DevicePlan;
use crate::{Arg, Device, Element, Error, F8E4M3, Result, Tensor, TensorMut};

// SAFETY: it is one plain byte.
unsafe impl DeviceRepr for F8E4M3 {}
// SAFETY: every byte is a value.
unsafe impl ValidAsZeroBits for F8E4M3 {}

impl<'a, T: Element, const RANK: usize> Tensor<'a, T, RANK, Device> {
    /// A row-major tensor at the start of `data`, for plans on `stream`. Others refuse it.
    ///
    /// If the context tracks events, the stream waits here for earlier uses, which a capture
    /// forbids: make the tensor before your own capture begins.
    pub fn on_device(
        data: &'a impl DevicePtr<T>,
        stream: &'a CudaStream,
        shape: [usize; RANK],
    ) -> Self {
        let (bytes, loan) = (data.num_bytes(), loan(data.stream(), stream));
        Self::lent(bytes, data.device_ptr(stream), loan, shape, false)
    }

    fn lent(
        bytes: usize,
        (address, mut sync): (u64, SyncOnDrop<'a>),
        loan: Loan,
        shape: [usize; RANK],
        writable: bool,
    ) -> Self {
        // Each run records the event itself, so that a tensor needs no destructor.
        let tracked = match &mut sync {
            SyncOnDrop::Record(use_of) => use_of.take(),
            SyncOnDrop::Sync(_) => None,
        };
        let event = tracked
            .filter(|(_, stream)| stream.context().is_managing_stream_synchronization())
            .map(|(event, _)| event.cu_event().expose_provenance());
        Tensor::of(RawArg {
            loan: Some(Loan { event, ..loan }),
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
        let (bytes, loan) = (data.num_bytes(), loan(data.stream(), stream));
        TensorMut(Tensor::lent(
            bytes,
            data.device_ptr_mut(stream),
            loan,
            shape,
            true,
        ))
    }
}

/// Of a slice that belongs to `owner`, for use on `stream`.
fn loan(owner: &CudaStream, stream: &CudaStream) -> Loan {
    Loan {
        context: owner.context().cu_ctx().addr(),
        stream: stream.cu_stream().addr(),
        event: None,
    }
}

/// Refuses a slice whose earlier uses the plan's stream has not waited for, or cannot reach.
pub(super) fn check_loan(plan: &DevicePlan<Cuda>, name: &str, arg: &RawArg) -> Result<()> {
    let own = loan(&plan.driver.stream, &plan.driver.stream);
    let problem = match arg.loan {
        Some(given) if given.context != own.context => {
            "belongs to another CUDA context than the plan; copy it to the plan's GPU"
        }
        Some(given) if given.stream != own.stream => {
            "was made for another stream; give `on_device` the plan's stream"
        }
        _ => return Ok(()),
    };
    Err(Error::argument(name, problem))
}

/// Binds a run's arguments.
pub(super) fn bind<'a>(
    plan: &mut DevicePlan<Cuda>,
    args: impl IntoIterator<Item = (&'a str, Arg<'a, Device>)>,
) -> Result<()> {
    plan.bind(args)?;
    let binder = plan.binder();
    let mut parameters = binder.compiled().program.parameters();
    parameters.try_for_each(|(tensor, info)| check_loan(plan, &info.name, binder.arg(tensor)))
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
        .filter_map(|arg| arg.loan?.event)
        .peekable();
    if tracked.peek().is_none() || plan.is_capturing()? {
        return outcome;
    }
    let record = |event| {
        let event = std::ptr::with_exposed_provenance_mut(event);
        // SAFETY: the event belongs to a slice that is still borrowed.
        unsafe { call!(cuEventRecord(event, plan.driver.stream.cu_stream())) }
    };
    outcome.and(tracked.try_for_each(record))
}
