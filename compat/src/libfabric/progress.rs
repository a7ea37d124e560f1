//! The progress thread, which answers peers and moves QPs without a call from the program.
//!
//! The driver's event thread cannot do this: what it wakes must not wait for the device.

use std::sync::Weak;
use std::sync::mpsc::{Sender, channel};
use std::task::Waker;
use std::thread::{self, JoinHandle};

use crate::boundary::{self, Result};
use crate::process::without_signals;
use crate::sync;

pub trait Progress: Send + Sync {
    /// Handles what the object was woken for, which may be nothing by now. Calls come in the order of
    /// the wake-ups.
    fn progress(&self) -> Result;
}

/// An object to make progress on. `None` ends the thread.
type Job = Option<Weak<dyn Progress>>;

pub struct ProgressThread {
    jobs: Sender<Job>,
    thread: Option<JoinHandle<()>>,
}

impl ProgressThread {
    pub fn start() -> Result<Self> {
        let (jobs, queue) = channel::<Job>();
        let work = move || {
            let objects = queue.iter().map_while(|job| job);
            for object in objects.filter_map(|object| object.upgrade()) {
                // The program hears nothing of a failure, such as a request that we reject.
                boundary::errno(|| object.progress());
            }
        };
        let thread = thread::Builder::new().name("uhca-libfabric".into());
        Ok(Self {
            jobs,
            thread: Some(without_signals(|| thread.spawn(work))?),
        })
    }

    /// A waker that queues `object` for the thread.
    pub fn waker(&self, object: Weak<dyn Progress>) -> Waker {
        let jobs = self.jobs.clone();
        // The send fails only once the fabric has closed.
        sync::waker(move || _ = jobs.send(Some(object.clone())))
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        let _ = self.jobs.send(None);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
