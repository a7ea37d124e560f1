//! Sleeping on a queue's descriptors.

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::abi::*;
use super::errors::UNSERVED;
use crate::boundary::{Errno, Result};
use crate::sync::lock;

/// Whether a queue with this wait object can be waited for. Ours is always a descriptor.
pub fn is_wanted(wait_object: u32) -> Result<bool> {
    match wait_object {
        FI_WAIT_NONE => Ok(false),
        FI_WAIT_UNSPEC | FI_WAIT_FD => Ok(true),
        _ => Err(UNSERVED),
    }
}

/// The threads that wait for a queue. Its descriptor is readable until each that has been called
/// has left, and one that comes later cannot take another's call.
pub struct Sleepers {
    roll: Mutex<Roll>,
    /// An eventfd that counts the waiters who have been signalled and have not yet left.
    called: OwnedFd,
}

#[derive(Default)]
struct Roll {
    calls: u64,
    /// Those who have entered since the last call.
    uncalled: u64,
    /// The last call found nobody, so it is for the next to enter.
    is_owed: bool,
}

pub struct Sleeper<'a> {
    among: &'a Sleepers,
    calls_before: u64,
}

impl Sleepers {
    pub fn new() -> Result<Self> {
        let flags = EventfdFlags::SEMAPHORE | EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC;
        Ok(Self {
            roll: Mutex::default(),
            called: eventfd(0, flags)?,
        })
    }

    pub fn enter(&self) -> Sleeper<'_> {
        let mut roll = lock(&self.roll);
        roll.uncalled += 1;
        Sleeper {
            among: self,
            calls_before: roll.calls,
        }
    }

    pub fn call(&self) {
        let mut roll = lock(&self.roll);
        roll.calls += 1;
        roll.is_owed = roll.uncalled == 0;
        let woken = std::mem::take(&mut roll.uncalled);
        // The write fails only at 2^64.
        let _ = rustix::io::write(&self.called, &woken.to_ne_bytes());
    }
}

impl AsFd for Sleepers {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.called.as_fd()
    }
}

impl Sleeper<'_> {
    pub fn is_called(&self) -> bool {
        let mut roll = lock(&self.among.roll);
        roll.calls != self.calls_before || std::mem::take(&mut roll.is_owed)
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        let mut roll = lock(&self.among.roll);
        if roll.calls == self.calls_before {
            roll.uncalled -= 1;
        } else {
            let _ = rustix::io::read(&self.among.called, &mut [0; size_of::<u64>()]);
        }
    }
}

pub struct Deadline(Option<Instant>);

impl Deadline {
    /// A negative time is for ever.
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
