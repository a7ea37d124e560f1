//! The count of events that an object's destruction waits for.

use std::sync::{Arc, Condvar, Mutex, PoisonError};

use crate::sync::lock;

/// How many events of an object the program has taken and not acknowledged.
#[derive(Clone, Default)]
pub struct Unacked(Arc<(Mutex<u64>, Condvar)>);

impl Unacked {
    pub fn add(&self) {
        *lock(&self.0.0) += 1;
    }

    /// Takes `self` by value, since the object may be gone as soon as the count is 0.
    pub fn ack(self, events: u64) {
        let (count, lowered) = &*self.0;
        let mut count = lock(count);
        *count = count.saturating_sub(events);
        lowered.notify_all();
    }

    /// Waits, with no time limit, until the count is 0.
    pub fn wait(&self) {
        let (count, lowered) = &*self.0;
        let none = lowered.wait_while(lock(count), |count| *count > 0);
        drop(none.unwrap_or_else(PoisonError::into_inner));
    }
}
