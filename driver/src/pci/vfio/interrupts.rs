//! An MSI-X vector, as the eventfd that the kernel signals.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

/// An MSI-X vector. It stays fired until a wait has seen that, so it serves one waiter at a time.
pub(super) struct Vector(OwnedFd);

impl Vector {
    pub fn new() -> io::Result<Self> {
        let flags = EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC;
        Ok(Self(eventfd(0, flags)?))
    }

    /// Waits for the vector, `timeout` or a signal, and returns whether the vector fired.
    pub fn wait(&self, timeout: Duration) -> bool {
        // A timeout too long to express is as good as none.
        let timeout = Timespec::try_from(timeout).ok();
        let mut readable = [PollFd::new(&self.0, PollFlags::IN)];
        poll(&mut readable, timeout.as_ref()) == Ok(1)
            && rustix::io::read(&self.0, &mut [0; size_of::<u64>()]).is_ok()
    }

    pub fn fire(&self) {
        // An eventfd refuses only when it is full, and then it has fired already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl AsFd for Vector {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[test]
    fn one_wait_takes_all_that_fired_before_it() {
        let vector = Vector::new().unwrap();
        vector.fire();
        vector.fire();
        assert!(vector.wait(Duration::MAX));

        let (start, timeout) = (Instant::now(), Duration::from_millis(5));
        assert!(!vector.wait(timeout));
        assert!(start.elapsed() >= timeout);
    }
}
