//! Sharing an operation's tasks among a team.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use crate::{Error, Team};

/// Each worker's scratch for one operation. Nothing in it outlasts a task, so a panic spoils none.
pub(crate) struct Seats<T>(Vec<Seat<T>>);

/// Apart from its neighbours' cache lines.
#[repr(align(128))]
struct Seat<T>(Mutex<T>);

/// The tasks that nobody has taken yet, in order.
pub(crate) struct Queue {
    next: AtomicUsize,
    count: usize,
}

impl<T: Clone + Send> Seats<T> {
    pub fn new(workers: usize, scratch: T) -> Self {
        let copies = std::iter::repeat_n(scratch, workers);
        Seats(copies.map(|scratch| Seat(Mutex::new(scratch))).collect())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Has at most `workers` workers empty a queue of `tasks`.
    pub fn run(
        &self,
        team: &dyn Team,
        workers: usize,
        tasks: usize,
        work: impl Fn(&mut T, &Queue) + Sync,
    ) -> Result<(), Error> {
        if tasks == 0 {
            return Ok(());
        }
        let queue = Queue {
            next: AtomicUsize::new(0),
            count: tasks,
        };
        let sit = |seat: usize| {
            let scratch = self.0[seat].0.lock();
            work(&mut scratch.unwrap_or_else(PoisonError::into_inner), &queue);
        };
        let seats = workers.clamp(1, tasks.min(self.count()));
        team.run(seats, &sit).map_err(Error::Worker)
    }
}

impl Iterator for &Queue {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        Some(self.next.fetch_add(1, Ordering::Relaxed)).filter(|&task| task < self.count)
    }
}
