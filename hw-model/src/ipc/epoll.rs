//! The sockets that one thread sleeps on.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

// Not rustix's, whose wait leaves an unused argument unset, which valgrind reports to our users.

/// An epoll set. Clones are handles to the same set, which may change during a wait.
#[derive(Clone)]
pub struct EpollSet(Arc<Epoll>);

/// A socket that is in the set until this is dropped.
pub struct Watched<S: AsFd> {
    socket: S,
    set: EpollSet,
}

impl EpollSet {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?)))
    }

    /// Has `socket` end every wait while it can be read.
    pub fn watch<S: AsFd>(&self, socket: S) -> io::Result<Watched<S>> {
        self.add(socket, EpollFlags::EPOLLIN)
    }

    /// Has each new connection end one wait. One that cannot be accepted, for lack of descriptors,
    /// would otherwise keep the thread spinning.
    pub fn watch_listener<S: AsFd>(&self, socket: S) -> io::Result<Watched<S>> {
        self.add(socket, EpollFlags::EPOLLIN | EpollFlags::EPOLLET)
    }

    fn add<S: AsFd>(&self, socket: S, flags: EpollFlags) -> io::Result<Watched<S>> {
        let name = socket.as_fd().as_raw_fd() as u64;
        self.0.add(&socket, EpollEvent::new(flags, name))?;
        let set = self.clone();
        Ok(Watched { socket, set })
    }

    /// Sleeps until some are ready, and names them. The capacity of `events` says how many at most.
    pub fn wait<'a>(
        &self,
        events: &'a mut Vec<EpollEvent>,
        timeout: Option<Duration>,
    ) -> impl ExactSizeIterator<Item = RawFd> + Clone + 'a {
        let timeout = timeout.and_then(|timeout| EpollTimeout::try_from(timeout).ok());
        events.resize(events.capacity(), EpollEvent::empty());
        // Only a signal can make this fail, and then none is ready.
        let ready = self.0.wait(events, timeout).unwrap_or(0);
        events[..ready].iter().map(|event| event.data() as RawFd)
    }
}

impl<S: AsFd> Watched<S> {
    pub fn is(&self, ready: RawFd) -> bool {
        self.socket.as_fd().as_raw_fd() == ready
    }
}

impl<S: AsFd> Deref for Watched<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.socket
    }
}

impl<S: AsFd> Drop for Watched<S> {
    /// Leaves the set. Closing is not enough while another process has a copy of the descriptor.
    fn drop(&mut self) {
        let _ = self.set.0.delete(&self.socket);
    }
}
