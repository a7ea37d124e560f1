//! The sockets that one thread sleeps on.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};

/// Clones are handles to the same set, which may change during a wait.
#[derive(Clone)]
pub struct Sockets(Arc<OwnedFd>);

/// A socket that is in the set until this is dropped.
pub struct Watched<S: AsFd> {
    socket: S,
    set: Sockets,
}

impl Sockets {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(epoll::create(CreateFlags::CLOEXEC)?)))
    }

    /// Has `socket` end every wait while it can be read.
    pub fn watch<S: AsFd>(&self, socket: S) -> io::Result<Watched<S>> {
        self.add(socket, EventFlags::IN)
    }

    /// Has each caller end one wait. One that cannot be accepted, for lack of descriptors, would
    /// otherwise keep the thread spinning.
    pub fn watch_listener<S: AsFd>(&self, socket: S) -> io::Result<Watched<S>> {
        self.add(socket, EventFlags::IN | EventFlags::ET)
    }

    fn add<S: AsFd>(&self, socket: S, flags: EventFlags) -> io::Result<Watched<S>> {
        let name = EventData::new_u64(socket.as_fd().as_raw_fd() as u64);
        epoll::add(&*self.0, &socket, name, flags)?;
        let set = self.clone();
        Ok(Watched { socket, set })
    }

    /// Sleeps until some are ready, and names them. `events` says how many at most.
    pub fn wait<'a>(
        &self,
        events: &'a mut Vec<Event>,
        timeout: Option<Duration>,
    ) -> impl ExactSizeIterator<Item = RawFd> + Clone + 'a {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        events.clear();
        // Only a signal can make this fail, and then none is ready.
        let _ = epoll::wait(&*self.0, spare_capacity(events), timeout.as_ref());
        events.iter().map(|event| event.data.u64() as RawFd)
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
    /// Closing is not enough while another process still has a copy of the descriptor.
    fn drop(&mut self) {
        let _ = epoll::delete(&*self.set.0, &self.socket);
    }
}
