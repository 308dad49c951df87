//! Runs programs on NVIDIA GPUs, through [`cudarc`].
//!
//! A [`Plan`] works on the caller's stream and device memory. Like any kernel launch, a run returns
//! before the GPU has finished.

mod api;
mod driver;
mod graph;
mod kernels;
mod slices;

use std::fmt;
use std::sync::Arc;

pub use cudarc;
use cudarc::driver::CudaStream;

pub use self::api::stream;
pub(crate) use self::driver::Cuda;
pub use self::graph::Graph;
pub(crate) use self::kernels::Cache;
use self::slices::record_uses;
#[cfg(feature = "sim")]
pub(crate) use self::{api::failed, driver::capability};
use crate::bind::Binder;
use crate::device::DevicePlan;
use crate::{Arg, Device, Options, Program, Result, TensorMut};

/// A program that is loaded on a GPU, for one stream.
///
/// A run with the shapes and strides of the last one neither allocates nor waits. Plans for the
/// programs of one [`Module`](crate::Module) share its kernels, so each further plan is cheap.
/// Dropping the last of them, graphs included, waits for the GPU and unloads the kernels, which
/// spoils any stream capture in the context.
pub struct Plan(DevicePlan<Cuda>);

impl Plan {
    /// Loads the best of the module's targets that the stream's GPU runs, and uploads its tables.
    pub fn new(program: &Program, stream: &Arc<CudaStream>, options: &Options) -> Result<Self> {
        let (driver, build) = Cuda::load(program, stream)?;
        DevicePlan::new(driver, Binder::new(program, build, options)?).map(Plan)
    }

    /// The target that was chosen, such as `sm_90a`.
    pub fn target(&self) -> &str {
        self.0.binder().target()
    }

    /// Starts the program, with one named argument for each parameter, in any order.
    ///
    /// Inside your own stream capture it records its launches. Call [`Plan::prepare`] before the
    /// capture begins, and keep the plan for as long as the graph. A scalar's value is then frozen
    /// in the graph; to change it between replays, pass a device tensor of rank 0.
    pub fn run<'a>(
        &mut self,
        args: impl IntoIterator<Item = (&'a str, Arg<'a, Device>)>,
    ) -> Result<()> {
        let outcome = self.bind(args)?.run(None);
        record_uses(&self.0, None, outcome)
    }

    /// As [`Plan::run`], in a workspace that plans on one stream can share. It must be aligned to
    /// 256 bytes, and have [`Program::workspace_bytes`].
    pub fn run_with_workspace<'a>(
        &mut self,
        workspace: &mut TensorMut<'_, u8, 1, Device>,
        args: impl IntoIterator<Item = (&'a str, Arg<'a, Device>)>,
    ) -> Result<()> {
        let workspace = workspace.arg().raw;
        slices::check_loan(&self.0, "<workspace>", &workspace)?;
        let outcome = self.bind(args)?.run(Some(workspace));
        record_uses(&self.0, Some(&workspace), outcome)
    }

    /// Checks the arguments and grows the workspace to what they need. It runs nothing.
    ///
    /// Call it for each shape that you will capture: a smaller batch can need more.
    pub fn prepare<'a>(
        &mut self,
        args: impl IntoIterator<Item = (&'a str, Arg<'a, Device>)>,
    ) -> Result<()> {
        let plan = self.bind(args)?;
        plan.prepare(None, plan.is_capturing()?)
    }

    /// Records a CUDA graph for these addresses and shapes. It runs nothing, so no tensor changes.
    pub fn capture<'a>(
        &self,
        args: impl IntoIterator<Item = (&'a str, Arg<'a, Device>)>,
    ) -> Result<Graph> {
        let driver = self.0.driver.clone();
        driver.enter_outside_capture("a graph cannot be made")?;
        let mut plan = DevicePlan::new(driver, self.0.binder().clone())?;
        slices::bind(&mut plan, args)?;
        Graph::record(plan)
    }

    fn bind<'a>(
        &mut self,
        args: impl IntoIterator<Item = (&'a str, Arg<'a, Device>)>,
    ) -> Result<&mut DevicePlan<Cuda>> {
        slices::bind(&mut self.0, args)?;
        self.0.driver.enter()?;
        Ok(&mut self.0)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = &self.0.binder().compiled().program.name;
        (f.debug_tuple("Plan").field(name).field(&self.target())).finish()
    }
}
