//! Locking, wakers, and globals that a forked child does not share with its parent.

mod fork;
mod queue_lock;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

pub use fork::{Generation, PerProcess, set_child_hook};
pub use queue_lock::{QueueGuard, QueueLock};

/// Locks a mutex whose data stays sound even if a holder panicked.
#[inline(always)]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Locks a mutex at exit, or gives up: a signal handler may be exiting from a call that holds it.
pub fn lock_at_exit<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let start = Instant::now();
    while start.elapsed() < TIMEOUT {
        match mutex.try_lock() {
            Ok(guard) => return Some(guard),
            Err(_) => thread::sleep(Duration::from_millis(1)),
        }
    }
    None
}

/// A waker that calls `wake`.
pub fn waker(wake: impl Fn() + Send + Sync + 'static) -> Waker {
    struct Calls<F>(F);
    impl<F: Fn()> Wake for Calls<F> {
        fn wake(self: Arc<Self>) {
            self.0();
        }
    }
    Arc::new(Calls(wake)).into()
}
