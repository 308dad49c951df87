//! Times warm runs.

use std::time::{Duration, Instant};

use clap::Args;

use crate::backend::{Backend, Step};
use crate::failure::Result;

/// Clocks and caches settle within this.
const WARM_UP: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(1);
const FEWEST_RUNS: usize = 5;
const MOST_RUNS: usize = 10_000;

#[derive(Args)]
#[command(next_help_heading = "Running")]
pub struct TimingOptions {
    /// How many runs are timed [default: a second's worth, and at least 5]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    runs: Option<u32>,
}

/// At least one time, the shortest first.
pub struct Times(Vec<Duration>);

impl TimingOptions {
    pub fn measure(&self, backend: &Backend, step: Step) -> Result<Times> {
        // An interpreter has nothing to warm up, and its time means little.
        let runs = self.runs.or(backend.is_interpreted().then_some(1));
        let start = Instant::now();
        while !backend.is_interpreted() && start.elapsed() < WARM_UP {
            step()?;
        }
        let (start, mut times) = (Instant::now(), Vec::new());
        while match runs {
            Some(runs) => times.len() < runs as usize,
            None => {
                times.len() < FEWEST_RUNS || (times.len() < MOST_RUNS && start.elapsed() < PATIENCE)
            }
        } {
            times.push(step()?);
        }
        Ok(Times::new(times).expect("there is at least one run"))
    }
}

impl Times {
    pub fn new(mut times: Vec<Duration>) -> Option<Times> {
        times.sort_unstable();
        (!times.is_empty()).then_some(Times(times))
    }

    pub fn runs(&self) -> usize {
        self.0.len()
    }

    pub fn min_ms(&self) -> f64 {
        self.ms(0)
    }

    pub fn median_ms(&self) -> f64 {
        self.ms((self.runs() - 1) / 2)
            .midpoint(self.ms(self.runs() / 2))
    }

    pub fn max_ms(&self) -> f64 {
        self.ms(self.runs() - 1)
    }

    fn ms(&self, rank: usize) -> f64 {
        self.0[rank].as_secs_f64() * 1e3
    }
}
