//! Choosing a target for a GPU, and loading its PTX once for each context.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use attnc_ir::Launch;
use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUjit_option, CUresult};

use super::api::{self, call};
use crate::{Error, Program, Result};

const LOG_BYTES: usize = 8192;

/// The contexts in which one build is loaded.
#[derive(Default)]
pub(crate) struct Cache(Mutex<Vec<Weak<Loaded>>>);

/// One program's functions, in the order of its launches.
#[derive(Clone)]
pub(super) struct Kernels {
    pub functions: Vec<sys::CUfunction>,
    _module: Arc<Loaded>,
}

struct Loaded {
    handle: sys::CUmodule,
    context: Arc<CudaContext>,
}

// SAFETY: the driver lets any thread use a module.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}

/// The newest of the module's builds that runs on a GPU of this `capability` (times ten), which
/// gives a block `shared_bytes`.
pub(super) fn choose(program: &Program, capability: u32, shared_bytes: u32) -> Result<usize> {
    let builds = &program.module.builds;
    let rank = |build: usize| {
        let name = builds[build].manifest.target.strip_prefix("sm_")?;
        let (number, exact) = name.strip_suffix('a').map_or((name, false), |n| (n, true));
        let oldest: u32 = number.parse().ok()?;
        (oldest == capability || oldest < capability && !exact).then_some((oldest, exact))
    };
    let needs = |build: usize| {
        let launches = program.compiled(build).launch.launches.iter();
        launches.fold(0, |most, launch| launch.shared_bytes.max(most))
    };
    let runnable = || (0..builds.len()).filter(|&build| rank(build).is_some());
    let fitting = runnable().filter(|&build| needs(build) <= shared_bytes);
    fitting.max_by_key(|&build| rank(build)).ok_or_else(|| {
        let targets: Vec<_> = builds.iter().map(|b| b.manifest.target.as_str()).collect();
        let (name, targets) = (program.name(), targets.join(", "));
        Error::unsupported_gpu(match runnable().map(needs).min() {
            _ if capability < 80 => format!(
                "this GPU is sm_{capability}, but attnc's kernels need sm_80 or later; use the CPU backend"
            ),
            None => format!(
                "this GPU is sm_{capability}, but the module is for {targets}; compile it for sm_80 too"
            ),
            Some(needed) => format!(
                "`{name}` needs {needed} bytes of shared memory, but this GPU has {shared_bytes}; compile it for sm_80, or with smaller tiles"
            ),
        })
    })
}

impl Kernels {
    /// `context` is current, and `version` is the driver's.
    pub fn load(
        program: &Program,
        build: usize,
        context: &Arc<CudaContext>,
        version: u32,
    ) -> Result<Self> {
        let source = &program.module.builds[build];
        let mut cache = (source.loaded.0.lock()).unwrap_or_else(PoisonError::into_inner);
        cache.retain(|loaded| loaded.strong_count() > 0);
        let mut alive = cache.iter().filter_map(Weak::upgrade);
        let module = match alive.find(|loaded| loaded.context.cu_ctx() == context.cu_ctx()) {
            Some(module) => module,
            None => {
                let module = Arc::new(Loaded::new(&source.ptx, context, version)?);
                cache.push(Arc::downgrade(&module));
                module
            }
        };
        let launches = program.compiled(build).launch.launches.iter();
        let functions = launches.map(|launch| module.function(launch));
        Ok(Kernels {
            functions: functions.collect::<Result<_>>()?,
            _module: module,
        })
    }
}

impl Loaded {
    fn new(ptx: &str, context: &Arc<CudaContext>, version: u32) -> Result<Self> {
        let text = CString::new(ptx).map_err(|_| damaged("it has a NUL byte"))?;
        let (mut handle, mut log) = (std::ptr::null_mut(), vec![0u8; LOG_BYTES + 1]);
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values: [*mut c_void; 2] = [
            log.as_mut_ptr().cast(),
            std::ptr::without_provenance_mut(LOG_BYTES),
        ];
        // SAFETY: the text ends in a NUL, both arrays have two entries, and the log has that size.
        let code = unsafe {
            let (options, values) = (options.as_mut_ptr(), values.as_mut_ptr());
            sys::cuModuleLoadDataEx(&mut handle, text.as_ptr().cast(), 2, options, values)
        };
        match code {
            CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => Err(Error::OldDriver { version }),
            CUresult::CUDA_ERROR_INVALID_PTX
            | CUresult::CUDA_ERROR_INVALID_IMAGE
            | CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU
            | CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND => {
                let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
                let log = format!("{}\n{}", api::describe(code), log.to_string_lossy());
                Err(Error::Jit {
                    log: log.trim_end().into(),
                })
            }
            _ => api::check("cuModuleLoadDataEx", code).map(|()| Loaded {
                handle,
                context: context.clone(),
            }),
        }
    }

    fn function(&self, launch: &Launch) -> Result<sys::CUfunction> {
        let name = CString::new(&*launch.kernel).expect("the verifier checks kernels' names");
        let mut function = std::ptr::null_mut();
        // SAFETY: the module is loaded, and the name ends in a NUL.
        match unsafe { sys::cuModuleGetFunction(&mut function, self.handle, name.as_ptr()) } {
            CUresult::CUDA_ERROR_NOT_FOUND => {
                return Err(damaged(&format!("it has no kernel `{}`", launch.kernel)));
            }
            code => api::check("cuModuleGetFunction", code)?,
        }
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let bytes = launch.shared_bytes.cast_signed();
        // SAFETY: the driver has just given us this function.
        unsafe { call!(cuFuncSetAttribute(function, limit, bytes)) }?;
        Ok(function)
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // Its kernels may still run, on any stream. An error here has nobody to go to.
        _ = api::enter(&self.context);
        // SAFETY: nothing else holds the module or its functions.
        unsafe {
            _ = sys::cuCtxSynchronize();
            _ = sys::cuModuleUnload(self.handle);
        }
    }
}

fn damaged(how: &str) -> Error {
    Error::module(format!(
        "the module is damaged: {how}; compile the program again"
    ))
}
