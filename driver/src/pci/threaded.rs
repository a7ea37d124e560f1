//! The runtime of a real card or a live model: the event loop has a thread.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::Backend;
use super::function::{EVENT_VECTOR, Function};
use super::runtime::{HEALTH_INTERVAL, Runtime, Stop, Task};
use crate::error::{Error, Result};
use crate::options::Options;
use crate::sync::lock;

/// The time of a [`Threaded`] runtime.
pub(crate) trait Clock: Send + Sync + 'static {
    fn now(&self) -> Duration;

    fn sleep(&self, time: Duration);

    /// See [`Runtime::idle`].
    fn idle(&self) {}
}

/// The wall clock, from this instant on.
impl Clock for Instant {
    fn now(&self) -> Duration {
        self.elapsed()
    }

    fn sleep(&self, time: Duration) {
        thread::sleep(time);
    }
}

pub(crate) struct Threaded<C> {
    function: Arc<dyn Function>,
    clock: C,
    thread: OnceLock<ThreadId>,
    /// Held from a waiter's look until it sleeps, so that no notification falls between them.
    waiters: Mutex<()>,
    progress: Condvar,
}

impl<C: Clock> Threaded<C> {
    pub fn backend(function: Arc<dyn Function>, clock: C) -> Backend {
        let runtime = Self {
            function: function.clone(),
            clock,
            thread: OnceLock::new(),
            waiters: Mutex::default(),
            progress: Condvar::new(),
        };
        (function, Arc::new(runtime))
    }

    fn run(&self, task: &dyn Task, stop: &AtomicBool) {
        // Signals are the program's to handle. This fails only for an invalid argument.
        let _ = nix::sys::signal::SigSet::all().thread_block();
        self.thread.get_or_init(|| thread::current().id());
        let mut due = Some(Duration::ZERO);
        while !stop.load(Ordering::Acquire) {
            // Every wait relies on this thread, so it must outlive a callback's panic.
            let step = || self.sleep_and_step(task, due.unwrap_or(Duration::MAX));
            due = panic::catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| {
                task.fail();
                None
            });
        }
    }

    fn sleep_and_step(&self, task: &dyn Task, deadline: Duration) -> Option<Duration> {
        let timeout = deadline.saturating_sub(self.now()).min(HEALTH_INTERVAL);
        task.step(self.function.wait(EVENT_VECTOR, timeout))
    }
}

impl<C: Clock> Runtime for Threaded<C> {
    fn now(&self) -> Duration {
        self.clock.now()
    }

    fn sleep(&self, time: Duration) {
        self.clock.sleep(time);
    }

    /// The children of one `fork` inherit the same generator, so their process ids are mixed in.
    fn seed(&self) -> u64 {
        fastrand::u64(..) ^ u64::from(std::process::id())
    }

    fn start(self: Arc<Self>, task: Arc<dyn Task>, options: &Options) -> Result<Stop> {
        let (stop, reserved_cpu) = (Arc::new(AtomicBool::new(false)), options.reserved_cpu);
        let thread = thread::Builder::new().name("uhca-events".into()).spawn({
            let (runtime, stop) = (self.clone(), stop.clone());
            move || {
                reserved_cpu.inspect(|&cpu| keep_off(cpu));
                runtime.run(&*task, &stop)
            }
        });
        let thread =
            thread.map_err(|cause| Error::system("start the device's event thread", cause))?;
        Ok(Box::new(move || {
            stop.store(true, Ordering::Release);
            self.function.wake(EVENT_VECTOR);
            // A callback may drop the last handle. The thread then ends once that has returned.
            if thread.thread().id() == thread::current().id() {
                return Ok(());
            }
            (thread.join())
                .map_err(|_| Error::bad_answer("something that made the event thread panic"))
        }))
    }

    fn idle(&self, _: &dyn Task) {
        self.clock.idle();
    }

    fn wait_until(&self, task: &dyn Task, deadline: Duration, ready: &mut dyn FnMut() -> bool) {
        let mut due = Some(Duration::ZERO);
        loop {
            let waiters = lock(&self.waiters);
            if ready() {
                return;
            }
            let left = deadline.saturating_sub(self.now());
            if left.is_zero() {
                return;
            }
            if self.thread.get() == Some(&thread::current().id()) {
                // A callback is waiting, and nobody else takes steps.
                drop(waiters);
                due = self.sleep_and_step(task, due.map_or(deadline, |due| due.min(deadline)));
            } else {
                drop(self.progress.wait_timeout(waiters, left));
            }
        }
    }

    fn notify_waiters(&self) {
        let _waiters = lock(&self.waiters);
        self.progress.notify_all();
    }
}

/// Keeps this thread off `cpu`. Linux refuses to leave a thread with no CPU, and it then stays put.
fn keep_off(cpu: usize) {
    if let (Ok(mut allowed), true) = (sched_getaffinity(None), cpu < CpuSet::MAX_CPU) {
        allowed.unset(cpu);
        let _ = sched_setaffinity(None, &allowed);
    }
}
