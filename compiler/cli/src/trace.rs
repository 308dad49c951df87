//! Collects the profiler's events, and writes them in Chrome's trace format.

use std::sync::{Arc, Mutex, PoisonError};

use attnc_runtime::profile::{self, Event, Profiler};
use serde_json::{Map, Value, json};

use crate::failure::Result;

#[derive(Default)]
struct Recorder(Mutex<Vec<Event>>);

impl Profiler for Recorder {
    fn record(&self, event: &Event) {
        let mut events = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        events.push(event.clone());
    }
}

/// Does `work` with a profiler installed, and gives the events too.
pub fn record<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Vec<Event>)> {
    let recorder = Arc::new(Recorder::default());
    let _guard = profile::install(recorder.clone());
    let outcome = work()?;
    let mut events = recorder.0.lock().unwrap_or_else(PoisonError::into_inner);
    Ok((outcome, std::mem::take(&mut events)))
}

/// One track for the calling thread and one for each worker, in a process named after `device`.
pub fn chrome(events: &[Event], device: &str) -> String {
    let track = |event: &Event| event.worker.map_or(0, |worker| worker + 1);
    let label = |kind: &str, track: usize, name: &str| json!({ "ph": "M", "name": kind, "pid": 1, "tid": track, "args": { "name": name } });
    let workers = 0..events.iter().map(track).max().unwrap_or(0);
    let mut entries = vec![
        label("process_name", 0, device),
        label("thread_name", 0, "program"),
    ];
    entries.extend(workers.map(|n| label("thread_name", n + 1, &format!("worker {n}"))));
    let origin = events.iter().map(|event| event.start).min();
    let mut ordered: Vec<_> = events.iter().collect();
    ordered.sort_by_key(|event| (event.start, event.depth));
    entries.extend(ordered.into_iter().map(|event| {
        let shapes = event
            .shapes
            .iter()
            .map(|(name, shape)| (name.clone(), json!(shape)));
        let mut args = json!({ "shapes": shapes.collect::<Map<_, _>>() });
        if let Some(tiles) = event.tiles {
            args["tiles"] = json!({ "skipped": tiles.skipped, "all": tiles.all });
        }
        json!({
            "ph": "X",
            "name": event.name,
            "cat": event.category,
            "ts": (event.start - origin.unwrap_or(event.start)).as_secs_f64() * 1e6,
            "dur": event.duration.as_secs_f64() * 1e6,
            "pid": 1,
            "tid": track(event),
            "args": args,
        })
    }));
    format!("{}\n", json!({ "traceEvents": Value::from(entries) }))
}
