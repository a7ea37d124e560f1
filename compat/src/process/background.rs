//! Threads for work that the kernel would do while the caller goes on.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::thread;

use super::without_signals;
use crate::boundary::Result;
use crate::sync::{PerProcess, lock};

/// Further jobs are queued.
const MAX_THREADS: usize = 16;

static JOBS: PerProcess<Mutex<Jobs>> = PerProcess::new();

#[derive(Default)]
struct Jobs {
    waiting: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
}

/// Runs `job` on a pool thread. The threads end when no job is left.
pub fn in_background(job: impl FnOnce() + Send + 'static) -> Result {
    let mut jobs = lock(JOBS.get());
    if jobs.threads < MAX_THREADS {
        let thread = thread::Builder::new().name("uhca-resolver".into());
        without_signals(|| thread.spawn(work))?;
        jobs.threads += 1;
    }
    jobs.waiting.push_back(Box::new(job));
    Ok(())
}

fn work() {
    loop {
        let mut jobs = lock(JOBS.get());
        let Some(job) = jobs.waiting.pop_front() else {
            jobs.threads -= 1;
            return;
        };
        drop(jobs);
        job();
    }
}
