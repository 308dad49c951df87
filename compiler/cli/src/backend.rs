//! Where a program runs.

use std::fmt;
use std::time::{Duration, Instant};

use attnc_runtime::internal::{self, Gpu, SimOptions, SimStats};
use attnc_runtime::{Error, cpu, cuda};
use clap::{Args, ValueEnum};

use crate::console::Console;
use crate::failure::{Result, wrong_call};
use crate::job::Job;

#[derive(Args)]
#[command(next_help_heading = "Running")]
pub struct BackendOptions {
    /// Where it runs
    #[arg(long, default_value = "auto")]
    pub backend: Choice,
    /// CPU workers, from 1 to 256 [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    threads: Option<u16>,
    #[command(flatten)]
    interpreter: InterpreterOptions,
}

#[derive(Args)]
#[command(next_help_heading = "The PTX interpreter")]
pub struct InterpreterOptions {
    /// Decides how warps interleave and when asynchronous operations complete [default: 0]
    #[arg(long, value_name = "N")]
    pub sim_seed: Option<u64>,
    /// Moves the result of each approximate instruction by up to its documented error
    #[arg(long)]
    pub perturb: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Choice {
    /// CUDA if it is usable, else the CPU
    Auto,
    /// The first NVIDIA GPU
    Cuda,
    /// CPU workers
    Cpu,
    /// The PTX interpreter, with its sanitizer
    Sim,
}

pub enum Backend {
    Cuda(Gpu),
    Cpu(cpu::Pool),
    Sim(SimOptions),
}

/// Runs a prepared program once, and gives the time that it took.
pub type Step<'a> = &'a mut dyn FnMut() -> Result<Duration>;

impl BackendOptions {
    pub fn validate(&self) -> Result {
        let InterpreterOptions { sim_seed, perturb } = self.interpreter;
        if self.backend != Choice::Sim && (perturb || sim_seed.is_some()) {
            wrong_call!("`--sim-seed` and `--perturb` need `--backend sim`");
        }
        Ok(())
    }

    pub fn open(&self, job: &Job, console: Console) -> Result<Backend> {
        let cpu = || {
            let pool = self.threads.map(|threads| cpu::Pool::new(threads.into()));
            pool.unwrap_or_else(cpu::Pool::for_all_cores)
                .map(Backend::Cpu)
        };
        Ok(match self.backend {
            Choice::Cuda => Backend::Cuda(Gpu::open()?),
            Choice::Cpu => cpu()?,
            Choice::Sim => Backend::Sim(SimOptions {
                seed: self.interpreter.sim_seed.unwrap_or(0),
                perturb: self.interpreter.perturb,
                threads: self.threads.map_or(0, usize::from),
                progress: Some(console.progress("blocks")),
                ..SimOptions::default()
            }),
            Choice::Auto => {
                let (backend, why) = match usable_gpu(job) {
                    Ok(gpu) => (Backend::Cuda(gpu), String::new()),
                    Err(Error::NoDriver { problem: why, .. }) => {
                        (cpu()?, format!("; CUDA is not available: {why}"))
                    }
                    Err(error) => (cpu()?, format!("; CUDA is not usable: {error}")),
                };
                console.note(format_args!("running on {backend}{why}"));
                backend
            }
        })
    }
}

/// A GPU is usable if it loads the module.
fn usable_gpu(job: &Job) -> Result<Gpu, Error> {
    let gpu = Gpu::open()?;
    cuda::Plan::new(&job.program, &cuda::stream(0)?, &job.options)?;
    Ok(gpu)
}

impl Backend {
    /// Prepares the job and lets `work` run it as often as it likes. The outputs are then in the
    /// job's arguments. The interpreter also gives its counts for the last run.
    pub fn drive<T>(
        &self,
        job: &mut Job,
        work: impl FnOnce(Step) -> Result<T>,
    ) -> Result<(T, Option<SimStats>)> {
        let Job {
            program,
            options,
            arguments,
            ..
        } = job;
        let mut stats = None;
        let outcome = match self {
            Backend::Cuda(gpu) => {
                let mut staged = gpu.stage(program, options, arguments.bind())?;
                let outcome = work(&mut || Ok(staged.run()?))?;
                staged.finish()?;
                outcome
            }
            Backend::Cpu(pool) => {
                let mut plan = cpu::Plan::new(program, pool, options)?;
                work(&mut || timed(|| plan.run(arguments.bind())))?
            }
            Backend::Sim(sim) => work(&mut || {
                timed(|| {
                    stats = Some(internal::simulate(program, options, sim, arguments.bind())?);
                    Ok(())
                })
            })?,
        };
        Ok((outcome, stats))
    }

    pub fn run_once(&self, job: &mut Job) -> Result<Option<SimStats>> {
        Ok(self.drive(job, |step| step())?.1)
    }

    /// As `--backend` takes it.
    pub fn name(&self) -> &'static str {
        match self {
            Backend::Cuda(_) => "cuda",
            Backend::Cpu(_) => "cpu",
            Backend::Sim(_) => "sim",
        }
    }

    /// The tests' stand-in driver is an interpreter too, and its name says so.
    pub fn is_interpreted(&self) -> bool {
        match self {
            Backend::Cuda(gpu) => gpu.name().contains("not a GPU"),
            Backend::Cpu(_) => false,
            Backend::Sim(_) => true,
        }
    }
}

fn timed(run: impl FnOnce() -> Result<(), Error>) -> Result<Duration> {
    let start = Instant::now();
    run()?;
    Ok(start.elapsed())
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Backend::Cuda(gpu) => write!(f, "CUDA ({})", gpu.name()),
            Backend::Cpu(pool) if pool.workers() == 1 => f.write_str("the CPU with 1 worker"),
            Backend::Cpu(pool) => write!(f, "the CPU with {} workers", pool.workers()),
            Backend::Sim(_) => f.write_str("the PTX interpreter"),
        }
    }
}
