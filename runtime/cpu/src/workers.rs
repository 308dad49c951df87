//! Sharing an operation's tasks among workers.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use crate::buffer::try_with_capacity;
use crate::error::{Error, OutOfMemory};

/// The threads that share an operation.
pub trait Executor {
    /// Calls `work(0)`, and at the same time `work(worker)` for as many other workers below
    /// `workers` as it has threads for. It returns when all those calls have, with the message of
    /// a panic if there was one.
    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) -> Result<(), String>;
}

/// Each worker's scratch for one operation. Nothing in it outlasts a run, so a panic spoils none.
pub(crate) struct PerWorker<T>(Vec<CacheAligned<Mutex<T>>>);

/// Keeps a value out of its neighbours' cache lines, which cores fetch in pairs.
#[repr(align(128))]
struct CacheAligned<T>(T);

/// The numbers of the tasks that no worker has taken yet, in order.
pub(crate) struct TaskQueue {
    next: AtomicUsize,
    count: usize,
}

impl<T: Send> PerWorker<T> {
    pub fn new(
        workers: usize,
        new_scratch: impl Fn() -> Result<T, OutOfMemory>,
    ) -> Result<Self, OutOfMemory> {
        let mut all = try_with_capacity(workers as u64)?;
        for _ in 0..workers {
            all.push(CacheAligned(Mutex::new(new_scratch()?)));
        }
        Ok(PerWorker(all))
    }

    pub fn workers(&self) -> usize {
        self.0.len()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let locks = self.0.iter_mut().map(|CacheAligned(lock)| lock.get_mut());
        locks.map(|scratch| scratch.unwrap_or_else(PoisonError::into_inner))
    }

    /// Has at most `workers` workers empty a queue of `tasks`.
    pub fn run(
        &self,
        executor: &dyn Executor,
        workers: usize,
        tasks: usize,
        work: impl Fn(&mut T, &TaskQueue) + Sync,
    ) -> Result<(), Error> {
        if tasks == 0 {
            return Ok(());
        }
        let queue = TaskQueue {
            next: AtomicUsize::new(0),
            count: tasks,
        };
        let work_as = |worker: usize| {
            let CacheAligned(scratch) = &self.0[worker];
            let mut scratch = scratch.lock().unwrap_or_else(PoisonError::into_inner);
            work(&mut scratch, &queue);
        };
        let workers = workers.clamp(1, tasks.min(self.workers()));
        executor.run(workers, &work_as).map_err(Error::Worker)
    }
}

impl TaskQueue {
    /// The tasks that no worker has taken.
    pub fn left(&self) -> usize {
        self.count.saturating_sub(self.next.load(Ordering::Relaxed))
    }

    /// The items of the tasks that this worker takes, where `items` are dealt `per_task` at a time.
    pub fn items(&self, per_task: usize, items: usize) -> impl Iterator<Item = usize> {
        self.flat_map(move |task| task * per_task..items.min((task + 1) * per_task))
    }
}

impl Iterator for &TaskQueue {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        let task = self.next.fetch_add(1, Ordering::Relaxed);
        (task < self.count).then_some(task)
    }
}
