//! `attnc bench`.

use std::fmt::Write;
use std::path::PathBuf;

use attnc_runtime::internal::{self, Lengths, Work};
use attnc_runtime::profile::Event;
use clap::{Args, ValueHint};
use serde_json::{Map, Value, json};

use super::run::agreement;
use crate::backend::{Backend, BackendOptions};
use crate::console::Console;
use crate::failure::Result;
use crate::job::{self, Job, JobOptions};
use crate::timing::{Times, TimingOptions};
use crate::trace;

/// The profiler costs time, so it watches runs of its own, after those that give the total.
const PROFILED_RUNS: usize = 5;

#[derive(Args)]
#[command(after_help = "\
Examples:
  attnc bench prog.attn --size B=1,M=4096,N=4096
  attnc bench prog.attn --target sm_90a --backend cuda --size N=16384 --json
  attnc bench prog.ptx --inputs in.safetensors --threads 8 --trace trace.json")]
pub struct Bench {
    /// Prints JSON instead of a table
    #[arg(long)]
    json: bool,
    /// First compares the outputs with the f64 reference, which is slow
    #[arg(long)]
    check: bool,
    /// Saves the profiler's events in Chrome's trace format, for Perfetto
    #[arg(long, value_name = "OUT.json", value_hint = ValueHint::FilePath)]
    trace: Option<PathBuf>,
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    backend: BackendOptions,
    #[command(flatten)]
    timing: TimingOptions,
}

struct Measurement<'a> {
    job: &'a Job,
    backend: &'a Backend,
    times: Times,
    operations: Vec<Row>,
}

/// An operation, or the whole program.
struct Row {
    name: String,
    kind: &'static str,
    ms: f64,
    work: Work,
    /// Those skipped, and all.
    tiles: Option<(u64, u64)>,
}

impl Bench {
    pub fn run(self, console: Console) -> Result {
        self.backend.validate()?;
        let mut job = self.job.load(Lengths::Full, console)?;
        let mut outputs = job.outputs();
        self.trace.iter().try_for_each(|path| outputs.vet(path))?;
        let backend = self.backend.open(&job, console)?;
        let work = internal::work(&job.program, job.arguments.bind())?;
        if self.check {
            let (_, shares) = job.checking(true, |job| backend.run_once(job))?;
            agreement(&shares)
                .lines()
                .for_each(|line| console.note(line));
        }
        let ((times, events), _) = backend.drive(&mut job, |step| {
            let times = self.timing.measure(&backend, step)?;
            let mut runs = 0..times.runs().min(PROFILED_RUNS);
            let ((), events) = trace::record(|| runs.try_for_each(|_| step().map(drop)))?;
            Ok((times, events))
        })?;
        if let Some(path) = &self.trace {
            outputs.add(path, trace::chrome(&events, &backend.to_string()))?;
        }
        let operations = work.into_iter().enumerate();
        let measurement = Measurement {
            job: &job,
            backend: &backend,
            times,
            operations: operations
                .filter_map(|(op, work)| Row::of(op, work, &events))
                .collect(),
        };
        console.print(match self.json {
            true => format!("{:#}\n", measurement.json()),
            false => measurement.table(),
        })?;
        outputs.commit()
    }
}

impl Row {
    /// `None` if the operation had nothing to do.
    fn of(op: usize, work: Work, events: &[Event]) -> Option<Row> {
        let own = |event: &&Event| event.depth == 1 && event.operation == Some(op);
        let times = Times::new(
            events
                .iter()
                .filter(own)
                .map(|event| event.duration)
                .collect(),
        )?;
        let event = events.iter().find(own)?;
        Some(Row {
            name: event.name.clone(),
            kind: event.category,
            ms: times.median_ms(),
            work,
            tiles: event.tiles.map(|tiles| (tiles.skipped, tiles.all)),
        })
    }
}

impl Measurement<'_> {
    fn total(&self) -> Row {
        let rows = || self.operations.iter();
        let attentions = rows().filter(|row| row.kind == "attention");
        let flops: Option<u64> = attentions.map(|row| row.work.flops).sum();
        Row {
            name: self.job.program.name().to_owned(),
            kind: "program",
            ms: self.times.median_ms(),
            work: Work {
                flops: flops.filter(|&flops| flops > 0),
                bytes: rows().map(|row| row.work.bytes).sum(),
            },
            tiles: rows()
                .filter_map(|row| row.tiles)
                .reduce(|a, b| (a.0 + b.0, a.1 + b.1)),
        }
    }

    /// GFLOP/s and GB/s. An interpreter's would be mistaken for a GPU's.
    fn rates(&self, row: &Row) -> [Option<f64>; 2] {
        let real = !self.backend.is_interpreted() && row.ms > 0.0;
        let rate = |amount: Option<u64>| Some(amount.filter(|_| real)? as f64 / row.ms / 1e6);
        [rate(row.work.flops), rate(Some(row.work.bytes))]
    }

    fn json(&self) -> Value {
        let row = |row: &Row| {
            let [gflops, gbytes] = self.rates(row);
            json!({
                "name": row.name,
                "kind": row.kind,
                "median_ms": row.ms,
                "flops": row.work.flops,
                "bytes": row.work.bytes,
                "gflop_per_s": gflops,
                "gb_per_s": gbytes,
                "tiles_skipped": row.tiles.map(|tiles| tiles.0),
                "tiles": row.tiles.map(|tiles| tiles.1),
            })
        };
        let sizes = self
            .job
            .sizes()
            .into_iter()
            .map(|(name, n)| (name, n.into()));
        let mut all = row(&self.total());
        all["backend"] = self.backend.name().into();
        all["device"] = self.backend.to_string().into();
        all["interpreted"] = self.backend.is_interpreted().into();
        all["sizes"] = sizes.collect::<Map<_, _>>().into();
        all["runs"] = self.times.runs().into();
        all["min_ms"] = self.times.min_ms().into();
        all["max_ms"] = self.times.max_ms().into();
        all["operations"] = self.operations.iter().map(row).collect();
        all
    }

    fn table(&self) -> String {
        let (total, times) = (self.total(), &self.times);
        let mut text = format!("`{}` on {}", total.name, self.backend);
        if let sizes @ [_, ..] = &*self.job.sizes() {
            text += &format!(", {}", job::shown(sizes));
        }
        text += "\n";
        if self.backend.is_interpreted() {
            text += "These are an interpreter's times. They say nothing about a GPU.\n";
        }
        let rows = || self.operations.iter().chain([&total]);
        let width = rows().map(|row| row.name.len()).fold(9, usize::max);
        let mut line = |[name, kind, ms, flops, bytes, tiles]: [&str; 6]| {
            writeln!(
                text,
                "{name:width$}  {kind:9} {ms:>10} {flops:>15} {bytes:>8} {tiles:>14}"
            )
            .expect("strings grow");
        };
        line([
            "operation",
            "kind",
            "ms",
            "useful GFLOP/s",
            "GB/s",
            "tiles skipped",
        ]);
        for row in rows() {
            let figure =
                |x: Option<f64>, unit| x.map_or("-".to_owned(), |x| format!("{x:.1}{unit}"));
            let [flops, bytes] = self.rates(row).map(|rate| figure(rate, ""));
            let skipped = row
                .tiles
                .map(|(skipped, all)| 100.0 * skipped as f64 / all.max(1) as f64);
            let ms = format!("{:.3}", row.ms);
            line([
                &row.name,
                row.kind,
                &ms,
                &flops,
                &bytes,
                &figure(skipped, "%"),
            ]);
        }
        text + &format!(
            "median {:.3} ms, from {:.3} to {:.3}, runs: {}\n",
            times.median_ms(),
            times.min_ms(),
            times.max_ms(),
            times.runs()
        )
    }
}
