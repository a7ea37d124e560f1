//! Telling each peer that its connection is over, as the kernel does for a process that exits.

use std::sync::{Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use super::endpoint::Endpoint;
use crate::process::{PerProcess, lock};

const LONGEST_WAIT: Duration = Duration::from_secs(2);

static ENDPOINTS: PerProcess<Mutex<Vec<Weak<Endpoint>>>> = PerProcess::new();

pub fn watch(endpoint: &Weak<Endpoint>) {
    let mut all = lock(ENDPOINTS.get());
    all.retain(|other| other.strong_count() > 0);
    all.push(endpoint.clone());
}

pub fn exit() {
    let all = lock_soon(ENDPOINTS.get()).map_or(Vec::new(), |all| all.clone());
    for endpoint in all.iter().filter_map(Weak::upgrade) {
        endpoint.hang_up();
    }
}

/// Another thread soon lets go of a lock, but a call that a signal's handler exits from never does.
pub fn lock_soon<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    let start = Instant::now();
    while start.elapsed() < LONGEST_WAIT {
        match mutex.try_lock() {
            Ok(guard) => return Some(guard),
            Err(_) => std::thread::sleep(Duration::from_millis(1)),
        }
    }
    None
}
