//! CUDA, as a driver. It calls `sys`, since cudarc's safe layer cannot give a JIT log, and waits on
//! events that a capture forbids.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use attnc_ir::{DType, Launch, TensorMap};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{CudaStream, result};

use super::api::{self, call};
use super::kernels::{self, Kernels};
use crate::device::{Buffer, Call, Driver, EncodedMap, MapPlace};
use crate::{Error, Program, Result};

/// The driver that added `cuEventElapsedTime_v2`, which cudarc's newer bindings call.
const NEW_EVENT_TIMER: u32 = 12_080;

/// A program's kernels on one stream. Call [`Cuda::enter`] before anything else on a thread.
#[derive(Clone)]
pub(crate) struct Cuda {
    pub(super) stream: Arc<CudaStream>,
    /// Where launches go: `stream`, except while a graph is recorded.
    pub(super) launch_stream: sys::CUstream,
    kernels: Kernels,
    /// Room for a launch's argument pointers, so that it allocates only once.
    arguments: Vec<*mut c_void>,
    version: u32,
    multiprocessors: u32,
    memory_bytes: u64,
}

// SAFETY: the driver's handles belong to no thread, and `arguments` is dead between launches.
unsafe impl Send for Cuda {}
// SAFETY: as above; a shared reference only reads them.
unsafe impl Sync for Cuda {}

pub(crate) struct Allocation {
    address: u64,
    stream: Arc<CudaStream>,
}

pub(crate) struct Timestamp(sys::CUevent);

impl Cuda {
    /// Loads the best build for the stream's GPU, and says which that is.
    pub fn load(program: &Program, stream: &Arc<CudaStream>) -> Result<(Self, usize)> {
        let (version, context) = (api::version()?, stream.context());
        enter_outside_capture(stream, "a plan cannot be made")?;
        let shared = Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
        let build = kernels::choose(program, capability(stream)?, attribute(stream, shared)?)?;
        let cuda = Cuda {
            stream: stream.clone(),
            launch_stream: stream.cu_stream(),
            arguments: Vec::new(),
            version,
            multiprocessors: attribute(
                stream,
                Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            )?,
            memory_bytes: memory_bytes(stream)?,
            kernels: Kernels::load(program, build, context, version)?,
        };
        Ok((cuda, build))
    }

    /// Makes the stream's context this thread's.
    pub fn enter(&self) -> Result<()> {
        api::enter(self.stream.context())
    }

    /// As [`Cuda::enter`], before work that would spoil a capture.
    pub fn enter_outside_capture(&self, refusal: &str) -> Result<()> {
        enter_outside_capture(&self.stream, refusal)
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.stream.cu_stream())) }
    }
}

/// The compute capability, times ten.
pub(crate) fn capability(stream: &CudaStream) -> Result<u32> {
    let major = attribute(
        stream,
        Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
    )?;
    let minor = attribute(
        stream,
        Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    )?;
    Ok(10 * major + minor)
}

fn attribute(stream: &CudaStream, which: Attribute) -> Result<u32> {
    let (mut value, device) = (0, stream.context().cu_device());
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuDeviceGetAttribute(&mut value, which, device)) }?;
    Ok(value.cast_unsigned())
}

fn memory_bytes(stream: &CudaStream) -> Result<u64> {
    let mut bytes = 0;
    // SAFETY: the pointer is to a local.
    unsafe {
        call!(cuDeviceTotalMem_v2(
            &mut bytes,
            stream.context().cu_device()
        ))
    }?;
    Ok(bytes as u64)
}

fn is_capturing(stream: &CudaStream) -> Result<bool> {
    let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut status = none;
    // SAFETY: the stream is alive, and the pointer is to a local.
    unsafe { call!(cuStreamIsCapturing(stream.cu_stream(), &mut status)) }?;
    Ok(status != none)
}

fn enter_outside_capture(stream: &CudaStream, refusal: &str) -> Result<()> {
    api::enter(stream.context())?;
    if is_capturing(stream)? {
        return Err(Error::capture(format!(
            "{refusal} while its stream is being captured; make it before the capture begins"
        )));
    }
    Ok(())
}

impl Driver for Cuda {
    type Buffer = Allocation;
    type Mark = Timestamp;

    fn multiprocessors(&self) -> u32 {
        self.multiprocessors
    }

    fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }

    fn is_capturing(&self) -> Result<bool> {
        is_capturing(&self.stream)
    }

    fn alloc(&self, bytes: u64, purpose: &str) -> Result<Allocation> {
        let (mut address, stream) = (0, self.stream.clone());
        // SAFETY: the stream is alive, and the pointer is to a local.
        let outcome = unsafe {
            if stream.context().has_async_alloc() {
                call!(cuMemAllocAsync(
                    &mut address,
                    bytes as usize,
                    stream.cu_stream()
                ))
            } else {
                call!(cuMemAlloc_v2(&mut address, bytes as usize))
            }
        };
        match outcome {
            Err(Error::Driver { code, .. })
                if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32 =>
            {
                Err(Error::OutOfMemory {
                    bytes,
                    purpose: format!("{purpose} on the GPU"),
                })
            }
            outcome => outcome.map(|()| Allocation { address, stream }),
        }
    }

    fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let (from, stream) = (bytes.as_ptr().cast(), self.stream.cu_stream());
        // SAFETY: the caller's allocation has room, and the copy ends before the borrow does.
        unsafe { call!(cuMemcpyHtoDAsync_v2(address, from, bytes.len(), stream)) }?;
        self.synchronize()
    }

    fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let (to, stream) = (bytes.as_mut_ptr().cast(), self.stream.cu_stream());
        // SAFETY: as for an upload.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to, address, bytes.len(), stream)) }?;
        self.synchronize()
    }

    fn set_word(&self, address: u64, bits: u32) -> Result<()> {
        // SAFETY: the word lies in one of the plan's allocations.
        unsafe { call!(cuMemsetD32Async(address, bits, 1, self.stream.cu_stream())) }
    }

    fn encode(&self, map: &TensorMap, place: &MapPlace) -> Result<EncodedMap> {
        let (mut encoded, element_strides) = (EncodedMap([0; 128]), [1; 5]);
        let element = match map.dtype {
            DType::Bf16 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            _ => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        };
        // SAFETY: `encoded` has a map's size and alignment, and the verifier finds each array as
        // long as the rank needs, which is at most 5.
        unsafe {
            call!(cuTensorMapEncodeTiled(
                std::ptr::from_mut(&mut encoded).cast(),
                element,
                place.extents.len() as u32,
                std::ptr::without_provenance_mut(place.address as usize),
                place.extents.as_ptr(),
                place.strides.as_ptr(),
                map.box_extents.as_ptr(),
                element_strides.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))
        }?;
        Ok(encoded)
    }

    fn launch(&mut self, index: usize, launch: &Launch, call: Call) -> Result<()> {
        let arguments = call.arguments();
        self.arguments.clear();
        (self.arguments).extend(arguments.map(|bytes| bytes.as_ptr().cast_mut().cast()));
        // SAFETY: the kernel's signature and these arguments come from one launch plan, and the
        // binder has checked the memory that they name. The driver only reads them.
        let outcome = unsafe {
            result::launch_kernel(
                self.kernels.functions[index],
                (call.blocks, 1, 1),
                (launch.threads, 1, 1),
                launch.shared_bytes,
                self.launch_stream,
                &mut self.arguments,
            )
        };
        outcome.map_err(|error| Error::Launch {
            kernel: launch.kernel.clone(),
            problem: api::describe(error.0),
        })
    }

    fn mark(&self) -> Result<Timestamp> {
        let mut event = null_mut();
        // SAFETY: the pointer is to a local, and the event is recorded only once it exists.
        unsafe {
            call!(cuEventCreate(&mut event, 0))?;
            let timestamp = Timestamp(event);
            call!(cuEventRecord(event, self.stream.cu_stream())).map(|()| timestamp)
        }
    }

    fn elapsed(&self, start: &Timestamp, end: &Timestamp) -> Result<Duration> {
        type Timer = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
        const NAME: &str = "cuEventElapsedTime";
        let mut milliseconds = 0.0;
        // SAFETY: both events are recorded, and `Timer` is that function's type in cuda.h.
        unsafe {
            call!(cuEventSynchronize(end.0))?;
            if self.version >= NEW_EVENT_TIMER {
                milliseconds = result::event::elapsed(start.0, end.0).map_err(api::failed(NAME))?;
            } else {
                let version = self.version;
                let timer = api::library()?.get::<Timer>(NAME);
                let timer = timer.map_err(|_| Error::OldDriver { version })?;
                api::check(NAME, timer(&mut milliseconds, start.0, end.0))?;
            }
        }
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl Buffer for Allocation {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let (context, stream) = (self.stream.context(), self.stream.cu_stream());
        // An error here has nobody to go to.
        _ = api::enter(context);
        // SAFETY: the memory is ours, and is freed after the stream's earlier work.
        unsafe {
            if context.has_async_alloc() {
                _ = sys::cuMemFreeAsync(self.address, stream);
            } else {
                _ = sys::cuStreamSynchronize(stream);
                _ = sys::cuMemFree_v2(self.address);
            }
        }
    }
}

impl Drop for Timestamp {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        _ = unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}
