//! Runs programs on CPU workers.
#![allow(unsafe_code)]

use std::fmt;
use std::time::Instant;

use attnc_cpu::{Engine, Level, Team};
use attnc_ir::Tensor;

use crate::arg::Data;
use crate::bind::Binder;
pub use crate::pool::Pool;
use crate::profile::{self, Event, Profiler};
use crate::{Arg, Error, Host, Options, Program, Result};

/// A program that is ready to run on a [`Pool`], with scratch memory of its own.
///
/// A run with the shapes and strides of the last one allocates nothing. Several threads may run
/// different plans on one pool at once.
pub struct Plan {
    binder: Binder,
    engine: Engine,
    pool: Pool,
    /// The binder's generation that the engine has the sizes of.
    generation: u64,
    /// Each parameter, with a place for its value if it is passed as one.
    parameters: Vec<(Tensor, u32)>,
}

impl Plan {
    /// A plan that uses every worker of `pool`.
    pub fn new(program: &Program, pool: &Pool, options: &Options) -> Result<Self> {
        Self::with_workers(program, pool, pool.workers(), options)
    }

    /// A plan that uses at most `workers` of them. Its results have the same bits.
    pub fn with_workers(
        program: &Program,
        pool: &Pool,
        workers: usize,
        options: &Options,
    ) -> Result<Self> {
        Self::at_level(program, pool, workers, options, Level::best())
    }

    pub(crate) fn at_level(
        program: &Program,
        pool: &Pool,
        workers: usize,
        options: &Options,
        level: Level,
    ) -> Result<Self> {
        let most = pool.workers();
        if !(1..=most).contains(&workers) {
            return Err(Error::options(format!(
                "`workers` is {workers}, but a plan on this pool takes from 1 to {most}"
            )));
        }
        let options = Options {
            on_cpu: true,
            ..options.clone()
        };
        let binder = Binder::new(program, 0, &options)?;
        let parameters = binder.compiled().program.parameters();
        Ok(Plan {
            engine: Engine::new(binder.compiled(), workers, level),
            pool: pool.clone(),
            generation: 0,
            parameters: parameters.map(|(tensor, _)| (tensor, 0)).collect(),
            binder,
        })
    }

    /// Runs the program, with one named argument for each parameter, in any order.
    pub fn run<'a>(
        &mut self,
        args: impl IntoIterator<Item = (&'a str, Arg<'a, Host>)>,
    ) -> Result<()> {
        self.binder.bind(args)?;
        self.run_bound()
    }

    /// The binder's arguments are still borrowed.
    fn run_bound(&mut self) -> Result<()> {
        let profiler = profile::current();
        let timed = profiler.as_deref().map(|to| (to, Instant::now()));
        self.binder.check_metadata(|address, count| {
            // SAFETY: the binder asks only for the span of a bound parameter.
            Ok(unsafe { crate::arg::host_bytes(address, count) }.to_vec())
        })?;
        self.point_engine()?;
        let binder = &self.binder;
        for op in 0..binder.compiled().program.ops.len() {
            let start = timed.map(|_| Instant::now());
            let crew = Crew {
                pool: &self.pool,
                watcher: timed.map(|(profiler, _)| (profiler, binder, op)),
            };
            // SAFETY: the engine was just given every parameter, and the binder vouches for them.
            let tiles = unsafe { self.engine.run(op, &crew) }?;
            if let Some(((profiler, _), start)) = timed.zip(start) {
                let mut event = Event::operation(binder, op, start, start.elapsed());
                event.tiles =
                    tiles.map(|attnc_cpu::Tiles { skipped, all }| profile::Tiles { skipped, all });
                profiler.record(&event);
            }
        }
        if let Some((profiler, start)) = timed {
            profiler.record(&Event::program(binder, start, start.elapsed()));
        }
        Ok(())
    }

    fn point_engine(&mut self) -> Result<()> {
        let (binder, shapes) = (&self.binder, self.binder.shapes());
        if self.generation != binder.generation() {
            self.engine.resize(&shapes.sizes, binder.options().splits)?;
            self.generation = binder.generation();
        }
        for (tensor, cell) in &mut self.parameters {
            let address = match binder.data(*tensor) {
                Data::Memory { address, .. } => {
                    std::ptr::with_exposed_provenance_mut(address as usize)
                }
                Data::Value(bits) => {
                    *cell = bits;
                    std::ptr::from_mut(cell).cast()
                }
            };
            (self.engine).bind(*tensor, address, shapes.layout(*tensor).strides());
        }
        Ok(())
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = &self.binder.compiled().program.name;
        f.debug_tuple("Plan").field(name).finish()
    }
}

/// The pool, working on one operation.
struct Crew<'a> {
    pool: &'a Pool,
    /// The calling thread's profiler, and the operation.
    watcher: Option<(&'a dyn Profiler, &'a Binder, usize)>,
}

impl Team for Crew<'_> {
    fn run(&self, seats: usize, work: &(dyn Fn(usize) + Sync)) -> Result<(), String> {
        let Some((profiler, binder, op)) = self.watcher else {
            return self.pool.run(seats, work);
        };
        self.pool.run(seats, &|seat| {
            let start = Instant::now();
            work(seat);
            profiler.record(&Event {
                category: "worker",
                depth: 2,
                worker: Some(seat),
                ..Event::operation(binder, op, start, start.elapsed())
            });
        })
    }
}

impl From<attnc_cpu::Error> for Error {
    fn from(error: attnc_cpu::Error) -> Self {
        match error {
            attnc_cpu::Error::Shapes(message) => Error::shapes(message),
            attnc_cpu::Error::Worker(message) => Error::worker(message),
            attnc_cpu::Error::OutOfMemory(bytes) => Error::OutOfMemory {
                bytes,
                purpose: "workspace".into(),
            },
        }
    }
}
