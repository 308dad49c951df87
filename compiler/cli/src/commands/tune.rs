//! `attnc tune`.

use std::fs::File;
use std::time::SystemTime;

use attnc_compiler::internal::{self, Tuned};
use attnc_compiler::{Compiler, Schedule, Target};
use attnc_runtime::Module;
use attnc_runtime::internal::{Arguments, Expected, Gpu, Lengths};
use clap::Args;

use crate::backend::Backend;
use crate::console::Console;
use crate::failure::{Failure, Result, refuse, wrong_call};
use crate::job::{self, Job, JobOptions};
use crate::module_file::is_module;
use crate::outputs::Outputs;
use crate::timing::TimingOptions;

/// A rival must beat the compiler's own choice by more than a GPU's clocks wander.
const MARGIN: f64 = 0.99;

#[derive(Args)]
#[command(after_help = "\
The winner goes to <source's stem>.tuned.json. Later builds of the source with the same target and
the same -D use it, from build.rs too. Without --target, an H100 or H200 tunes sm_90a.

Examples:
  attnc tune prog.attn --size B=4,M=4096,N=4096
  attnc tune prog.attn --inputs in.safetensors -D D=64 --dry-run")]
pub struct Tune {
    /// Prints the times, and saves nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    timing: TimingOptions,
}

/// Runs one program with one schedule after another, always from the same inputs.
struct Contest<'a> {
    options: &'a Tune,
    backend: Backend,
    compiler: Compiler,
    job: Job,
    inputs: Arguments,
    /// What the first schedule gave.
    expected: Option<Expected>,
}

impl Tune {
    pub fn run(mut self, console: Console) -> Result {
        if self.job.compile.schedule.is_some() {
            wrong_call!("`tune` tries every schedule; to time one, use `attnc bench --schedule`");
        }
        if is_module(&self.job.file) {
            let file = self.job.file.display();
            wrong_call!("`{file}` is compiled already: `tune` needs its source");
        }
        let gpu = Gpu::open().map_err(|cause| {
            Failure::Refused(format!("`tune` times kernels on an NVIDIA GPU: {cause}"))
        })?;
        let hopper = (gpu.capability() == 90).then_some(Target::Sm90a);
        let target = self.job.compile.target.or(hopper).unwrap_or_default();
        self.job.compile.target = Some(target);

        let job = self.job.load(Lengths::Full, console)?;
        let name = job.program.name().to_owned();
        let measured = format!("{}, {}", gpu.name(), job::shown(&job.sizes()));
        console.print(format_args!("`{name}` for {target} on {measured}\n"))?;
        let mut contest = Contest {
            options: &self,
            backend: Backend::Cuda(gpu),
            compiler: internal::with_sizes(self.job.compile.compiler(), job.sizes()),
            inputs: job.arguments.clone(),
            job,
            expected: None,
        };
        if contest.backend.is_interpreted() {
            console.note("these are an interpreter's times: they say nothing about a GPU");
        }
        let (winner, speedup) = contest.hold(console)?;
        console.print(format_args!(
            "the winner is {winner}, at {speedup:.2} times the default's speed\n"
        ))?;
        if self.dry_run {
            return Ok(());
        }
        self.save(&name, winner, &measured, console)
    }

    fn save(&self, program: &str, winner: Schedule, measured: &str, console: Console) -> Result {
        let (source, path) = (&self.job.file, Tuned::path(&self.job.file));
        let earlier = Tuned::read(&path).map_err(Failure::Refused)?;
        let is_new = earlier.is_none();
        let mut tuned = earlier.unwrap_or_default();
        tuned.set(&self.job.compile.compiler(), program, winner, measured);
        let mut outputs = Outputs::sparing(&[source]);
        outputs.add(&path, tuned.json())?;
        outputs.commit()?;
        // Cargo cannot watch for a file to appear, but it does watch the source.
        let touch = |file: File| file.set_modified(SystemTime::now());
        if is_new
            && File::options()
                .append(true)
                .open(source)
                .and_then(touch)
                .is_err()
        {
            console.note("cargo notices the new file once the source changes");
        }
        console.print(format_args!("saved in `{}`\n", path.display()))
    }
}

impl Contest<'_> {
    /// The fastest schedule, and how many times as fast as the default it is.
    fn hold(&mut self, console: Console) -> Result<(Schedule, f64)> {
        let candidates = self.candidates()?;
        let line = |schedule: &str, ms: &str| console.print(format!("{schedule:38}{ms}\n"));
        line("schedule", " median ms")?;
        let usual = self.time(candidates[0])?;
        line(
            &candidates[0].to_string(),
            &format!("{usual:10.4}  default"),
        )?;
        let mut best = (candidates[0], usual);
        for &schedule in &candidates[1..] {
            let outcome = match self.time(schedule) {
                Ok(ms) => {
                    if ms < best.1.min(MARGIN * usual) {
                        best = (schedule, ms);
                    }
                    format!("{ms:10.4}")
                }
                Err(Failure::Refused(cause)) => format!("  left out: {cause}"),
                Err(failure) => return Err(failure),
            };
            line(&schedule.to_string(), &outcome)?;
        }
        Ok((best.0, usual / best.1))
    }

    /// The schedules that fit every attention of the program, the compiler's own choice first.
    fn candidates(&self) -> Result<Vec<Schedule>> {
        let name = self.job.program.name();
        let untuned = internal::only(self.compiler.clone(), name);
        let module = untuned.compile_file(&self.options.job.file)?;
        let tiles = internal::plans(&module)[0].tiles.values();
        let tiles: Vec<_> = tiles.filter(|tile| tile.chosen.is_some()).collect();
        let mut candidates = Vec::new();
        for tile in &tiles {
            for schedule in tile.chosen.iter().chain(&tile.candidates) {
                let fits = tiles.iter().all(|own| own.candidates.contains(schedule));
                if fits && !candidates.contains(schedule) {
                    candidates.push(*schedule);
                }
            }
        }
        match (tiles.len(), candidates.len()) {
            (0, _) => refuse!("`{name}` has no prefill kernel, and only those have a schedule"),
            (_, 0) => refuse!("no schedule fits every attention of `{name}`"),
            _ => Ok(candidates),
        }
    }

    /// The median in milliseconds, of a schedule that gives the same outputs as the first.
    fn time(&mut self, schedule: Schedule) -> Result<f64> {
        let name = self.job.program.name().to_owned();
        let compiler = internal::only(self.compiler.clone(), &name).schedule(schedule);
        let compiled = compiler.compile_file(&self.options.job.file)?;
        self.job.program = Module::load(compiled.ptx().to_owned())?.program(&name)?;
        self.job.arguments = self.inputs.clone();
        self.backend.run_once(&mut self.job)?;
        let outputs = &self.job.arguments;
        match &self.expected {
            None => self.expected = Some(Expected::from_run(self.job.plainest(), outputs)),
            Some(expected) => {
                if let Err(error) = expected.judge(outputs) {
                    refuse!("its result differs from the default's: {error}");
                }
            }
        }
        let (timing, backend) = (&self.options.timing, &self.backend);
        let (times, _) = backend.drive(&mut self.job, |step| timing.measure(backend, step))?;
        Ok(times.median_ms())
    }
}
