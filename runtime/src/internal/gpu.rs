//! Host tensors on a GPU.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaStream;

use super::staged::Staging;
use crate::bind::Binder;
use crate::cuda::{self, Cuda};
use crate::device::Driver;
use crate::{Arg, Host, Options, Program, Result};

/// The first GPU, with a stream.
#[derive(Debug)]
pub struct Gpu {
    stream: Arc<CudaStream>,
    name: String,
    capability: u32,
}

/// A program whose inputs have been uploaded.
pub struct Staged<'a>(Staging<'a, Cuda>);

impl Gpu {
    /// Fails if there is no driver, no GPU, or a driver that is too old.
    pub fn open() -> Result<Self> {
        let stream = cuda::stream(0)?;
        Ok(Gpu {
            name: (stream.context().name()).map_err(cuda::failed("cuDeviceGetName"))?,
            capability: cuda::capability(&stream)?,
            stream,
        })
    }

    /// The driver's name for it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its compute capability, times ten.
    pub fn capability(&self) -> u32 {
        self.capability
    }

    /// Loads the program and uploads its inputs. The GPU's memory is one more budget.
    pub fn stage<'a>(
        &self,
        program: &Program,
        options: &Options,
        args: impl IntoIterator<Item = (&'a str, Arg<'a, Host>)>,
    ) -> Result<Staged<'a>> {
        let (driver, build) = Cuda::load(program, &self.stream)?;
        let memory = driver.memory_bytes();
        let within = |budget: Option<u64>| budget.map_or(memory, |bytes| bytes.min(memory));
        let options = (options.clone())
            .max_buffer(within(options.max_buffer))
            .max_memory(within(options.max_memory));
        let mut host = Binder::new(program, build, &options)?;
        host.bind(args)?;
        Staging::new(driver, host).map(Staged)
    }
}

impl Staged<'_> {
    /// Runs once and waits. It gives the time between CUDA events around the run.
    pub fn run(&mut self) -> Result<Duration> {
        let plan = &mut self.0.plan;
        plan.driver.enter()?;
        let start = plan.driver.mark()?;
        plan.run(None)?;
        plan.driver.elapsed(&start, &plan.driver.mark()?)
    }

    /// Copies every `out` and `inout` to the host.
    pub fn finish(self) -> Result<()> {
        self.0.plan.driver.enter()?;
        self.0.download(|_, _, _, _| Ok(()))
    }
}
