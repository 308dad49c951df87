//! The driver's state, and the checks that every call goes through.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use attnc_sim::{Device, Module};

use crate::capture::Capture;
use crate::exports::SYMBOLS;
use crate::graph::Work;
use crate::kernel::Function;
use crate::pointers::Out;
use crate::settings::Settings;
use crate::status::*;
use crate::stream::{Event, Stream};

/// An opaque pointer to C. No two objects ever get the same one.
pub type Handle = usize;

#[derive(Default)]
pub struct Driver {
    pub settings: Settings,
    initialised: bool,
    /// The device's primary context, while something retains it.
    primary: Handle,
    retains: u64,
    pub context: Context,
    /// What was still alive when its context ended.
    abandoned: u64,
    calls: u64,
    calls_by_symbol: HashMap<&'static str, u64>,
    pub kernels: u64,
}

/// Everything that ends with the context.
#[derive(Default)]
pub struct Context {
    pub device: Device,
    /// The size of each allocation.
    pub allocations: BTreeMap<u64, u64>,
    pub modules: BTreeMap<Handle, Module>,
    pub functions: BTreeMap<Handle, Function>,
    pub streams: BTreeMap<Handle, Stream>,
    pub events: BTreeMap<Handle, Event>,
    pub captures: BTreeMap<Handle, Capture>,
    pub graphs: BTreeMap<Handle, Vec<Work>>,
    pub executables: BTreeMap<Handle, Vec<Work>>,
    /// A kernel's fault, which every later call returns.
    pub fault: Option<Status>,
}

/// What a call needs before it can run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    Nothing,
    Init,
    Context,
    /// It releases something, and does so even when it then reports a failure.
    Release,
}

thread_local! {
    static CURRENT: Cell<Handle> = const { Cell::new(0) };
}

pub fn lock() -> MutexGuard<'static, Driver> {
    static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);
    DRIVER.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(0x10, Ordering::Relaxed)
}

/// Stores `object` under a new handle, which goes to `out`.
pub fn create<T>(objects: &mut BTreeMap<Handle, T>, out: Out<Handle>, object: T) -> Result {
    let handle = new_handle();
    out.put(handle)?;
    objects.insert(handle, object);
    Ok(())
}

pub fn destroy<T>(objects: &mut BTreeMap<Handle, T>, handle: Handle) -> Result {
    objects.remove(&handle).map(drop).ok_or(INVALID_HANDLE)
}

impl Driver {
    /// Runs one driver call and gives its `CUresult`.
    pub fn call(
        &mut self,
        symbol: &'static str,
        needs: Needs,
        work: impl FnOnce(&mut Self) -> Result,
    ) -> u32 {
        self.calls += 1;
        *self.calls_by_symbol.entry(symbol).or_default() += 1;
        let injected =
            (self.calls == self.settings.fail_at).then_some(Status(self.settings.fail_with as u32));
        let result = match (needs, injected) {
            (Needs::Init | Needs::Context | Needs::Release, _) if !self.initialised => {
                Err(NOT_INITIALIZED)
            }
            (Needs::Release, _) => {
                work(self).and(injected.or(self.context.fault).map_or(Ok(()), Err))
            }
            // A capture that fails to end has still ended, with no graph.
            (_, Some(failure)) if symbol == "cuStreamEndCapture" => {
                self.spoil_captures(|capture| capture.is_on_this_thread());
                work(self).or(Ok(())).and(Err(failure))
            }
            (_, Some(failure)) => Err(failure),
            (Needs::Context, _) => self
                .check_current()
                .and(self.context.fault.map_or(Ok(()), Err))
                .and_then(|()| work(self)),
            (Needs::Nothing | Needs::Init, _) => work(self),
        };
        let code = result.err().map_or(0, |status| status.0);
        if self.settings.log != 0 {
            eprintln!("stand-in call {}: {symbol} -> {code}", self.calls);
        }
        code
    }

    /// Starts afresh, except that a client which has called `cuInit` need not do so again.
    pub fn reset(&mut self) {
        *self = Self {
            initialised: self.initialised,
            ..Self::default()
        };
    }

    pub fn counter(&mut self, name: &str) -> Option<u64> {
        Some(match name {
            "calls" => self.calls,
            "kernels" => self.kernels,
            "allocated" => self.context.allocated(),
            "live" => self.retains + self.abandoned + self.context.live(),
            _ if SYMBOLS.contains(&name) => self.calls_by_symbol.get(name).copied().unwrap_or(0),
            _ => *self.settings.named(name)?,
        })
    }

    pub fn init(&mut self, flags: u32) -> Result {
        ensure(flags == 0, INVALID_VALUE)?;
        ensure(self.settings.devices > 0, NO_DEVICE)?;
        self.initialised = true;
        Ok(())
    }

    pub fn check_current(&self) -> Result {
        ensure(
            self.retains > 0 && CURRENT.get() == self.primary,
            INVALID_CONTEXT,
        )
    }

    pub fn retain_context(&mut self, out: Out<Handle>, device: i32) -> Result {
        self.check_device(device)?;
        if self.retains == 0 {
            self.primary = new_handle();
        }
        out.put(self.primary)?;
        self.retains += 1;
        Ok(())
    }

    pub fn release_context(&mut self, device: i32) -> Result {
        self.check_device(device)?;
        self.retains = self.retains.checked_sub(1).ok_or(INVALID_CONTEXT)?;
        if self.retains == 0 {
            self.abandoned += std::mem::take(&mut self.context).live();
        }
        Ok(())
    }

    pub fn current_context(&self, out: Out<Handle>) -> Result {
        out.put(CURRENT.get())
    }

    pub fn set_current_context(&self, context: Handle) -> Result {
        ensure(
            context == 0 || self.retains > 0 && context == self.primary,
            INVALID_CONTEXT,
        )?;
        CURRENT.set(context);
        Ok(())
    }

    pub fn context_device(&self, out: Out<i32>) -> Result {
        out.put(0)
    }

    pub fn synchronize_context(&mut self) -> Result {
        ensure(!self.spoil_captures(|_| true), STREAM_CAPTURE_UNSUPPORTED)
    }
}

impl Context {
    pub fn allocated(&self) -> u64 {
        self.allocations.values().sum()
    }

    fn live(&self) -> u64 {
        let counts = [
            self.allocations.len(),
            self.modules.len(),
            self.streams.len(),
            self.events.len(),
            self.captures.len(),
            self.graphs.len(),
            self.executables.len(),
        ];
        counts.iter().sum::<usize>() as u64
    }
}
