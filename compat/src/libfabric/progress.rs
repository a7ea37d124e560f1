//! The progress thread, which answers peers and moves QPs without a call from the program.
//!
//! The driver's event thread cannot do this: what it wakes must not wait for the device.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle};

use crate::boundary::{self, Result};
use crate::process::without_signals;

pub trait Progress: Send + Sync {
    /// Handles what the object was woken for, which may be nothing by now. Calls come in the order of
    /// the wake-ups.
    fn progress(&self);
}

/// An object to make progress on. `None` ends the thread.
type Job = Option<Weak<dyn Progress>>;

pub struct ProgressThread {
    jobs: Sender<Job>,
    thread: Option<JoinHandle<()>>,
}

struct ProgressWaker {
    jobs: Sender<Job>,
    object: Weak<dyn Progress>,
}

impl ProgressThread {
    pub fn start() -> Result<Self> {
        let (jobs, queue) = channel::<Job>();
        let work = move || {
            let objects = queue.iter().map_while(|job| job);
            for object in objects.filter_map(|object| object.upgrade()) {
                boundary::errno(|| {
                    object.progress();
                    Ok(())
                });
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
        Arc::new(ProgressWaker { jobs, object }).into()
    }
}

impl Wake for ProgressWaker {
    fn wake(self: Arc<Self>) {
        // This fails only once the fabric has closed.
        let _ = self.jobs.send(Some(self.object.clone()));
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        let _ = self.jobs.send(None);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
