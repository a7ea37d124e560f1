//! Sleeping on a queue's descriptors.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::abi::*;
use super::errors::UNSUPPORTED;
use crate::boundary::{Errno, Result};
use crate::sync::lock;

/// Whether a queue with this wait object can be waited for. Ours is always a descriptor.
pub fn is_wanted(wait_object: u32) -> Result<bool> {
    match wait_object {
        FI_WAIT_NONE => Ok(false),
        FI_WAIT_UNSPEC | FI_WAIT_FD => Ok(true),
        _ => Err(UNSUPPORTED),
    }
}

/// The threads that wait on a CQ, for `fi_cq_signal`. The descriptor is readable until each signalled
/// thread has left, and one that comes later cannot take another's signal.
pub struct Waiters {
    counts: Mutex<Counts>,
    /// An eventfd that counts the waiters who have been signalled and have not yet left.
    pub signalled: OwnedFd,
}

#[derive(Default)]
struct Counts {
    signals: u64,
    /// The threads that have begun to wait since the last signal.
    unsignalled: u64,
    /// The last signal found no waiter, so the next waiter takes it.
    is_pending: bool,
}

pub struct Waiter<'a> {
    waiters: &'a Waiters,
    signals_before: u64,
}

impl Waiters {
    pub fn new() -> Result<Self> {
        let flags = EventfdFlags::SEMAPHORE | EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC;
        Ok(Self {
            counts: Mutex::default(),
            signalled: eventfd(0, flags)?,
        })
    }

    pub fn enter(&self) -> Waiter<'_> {
        let mut counts = lock(&self.counts);
        counts.unsignalled += 1;
        Waiter {
            waiters: self,
            signals_before: counts.signals,
        }
    }

    pub fn signal(&self) {
        let mut counts = lock(&self.counts);
        counts.signals += 1;
        counts.is_pending = counts.unsignalled == 0;
        let woken = std::mem::take(&mut counts.unsignalled);
        // The write fails only at 2^64.
        let _ = rustix::io::write(&self.signalled, &woken.to_ne_bytes());
    }
}

impl Waiter<'_> {
    pub fn is_signalled(&self) -> bool {
        let mut counts = lock(&self.waiters.counts);
        counts.signals != self.signals_before || std::mem::take(&mut counts.is_pending)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut counts = lock(&self.waiters.counts);
        if counts.signals == self.signals_before {
            counts.unsignalled -= 1;
        } else {
            let _ = rustix::io::read(&self.waiters.signalled, &mut [0; size_of::<u64>()]);
        }
    }
}

pub struct Deadline(Option<Instant>);

impl Deadline {
    /// A negative time-out never expires.
    pub fn after(milliseconds: c_int) -> Self {
        let timeout = u64::try_from(milliseconds).map(Duration::from_millis);
        Self(timeout.ok().map(|timeout| Instant::now() + timeout))
    }

    pub fn left(&self) -> Option<Duration> {
        (self.0).map(|end| end.saturating_duration_since(Instant::now()))
    }

    /// Sleeps until one of `descriptors` is readable. The deadline or a signal gives `EAGAIN`.
    pub fn sleep<const N: usize>(&self, descriptors: [BorrowedFd; N]) -> Result {
        let left = self.left();
        Errno::AGAIN.unless(left != Some(Duration::ZERO))?;
        let left = left.map(Timespec::try_from).transpose()?;
        let mut watched = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        match poll(&mut watched, left.as_ref()) {
            Ok(0) | Err(rustix::io::Errno::INTR) => Err(Errno::AGAIN),
            ended => Ok(ended.map(drop)?),
        }
    }
}
