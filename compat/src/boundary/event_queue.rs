//! The queue behind completion channels, asynchronous events, rdma_cm channels and libfabric's EQs.

use std::ffi::{c_int, c_void};
use std::hash::Hash;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::time::Duration;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::guards::set_errno;
use super::{Errno, Result, minus_one};
use crate::keyed_queue::KeyedQueue;
use crate::sync::lock;

/// A queue whose descriptor is readable exactly while it has items. An item's key names its object.
pub struct EventQueue<K, T> {
    items: Mutex<KeyedQueue<K, T>>,
    /// A datagram socket that is its own peer, and holds one byte while there are items. Unlike an
    /// eventfd, it can be waited on by a call that takes nothing and heeds the program's `O_NONBLOCK`.
    socket: OwnedFd,
    /// Whether dropping the queue wakes the threads that wait on it. Closing alone does not.
    wakes_on_drop: bool,
}

impl<K: Copy + Eq + Hash, T> EventQueue<K, T> {
    pub fn new() -> Result<Self> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::DGRAM);
        let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        // The kernel picks an abstract name. Others can send to it only until it is connected.
        net::bind(&socket, &net::SocketAddrUnix::new_unnamed())?;
        net::connect(&socket, &net::getsockname(&socket)?)?;
        while net::recv(&socket, &mut [0], RecvFlags::DONTWAIT).is_ok() {}
        Ok(Self {
            items: Mutex::new(KeyedQueue::new()),
            socket,
            wakes_on_drop: true,
        })
    }

    /// A queue whose descriptor is only ever polled. It is non-blocking, and dropping it wakes nobody.
    pub fn for_polling() -> Result<Self> {
        let mut queue = Self::new()?;
        queue.wakes_on_drop = false;
        rustix::io::ioctl_fionbio(&queue.socket, true)?;
        Ok(queue)
    }

    pub fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// Sleeps until there may be an item. Unlike [`wait_for_event`], this cannot be cancelled.
    pub fn wait(&self) -> Result {
        let (_, length) = net::recv(&self.socket, &mut [0], RecvFlags::PEEK)?;
        Errno::IO.unless(length > 0)
    }

    /// Appends an item, which wakes one sleeping thread and is an edge for `epoll`.
    pub fn push(&self, key: K, item: T) {
        let items = &mut *lock(&self.items);
        // This fails only if the program has closed the descriptor, and so waits for nothing.
        let _ = net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
        if !items.is_empty() {
            self.take_byte();
        }
        items.push(key, item);
    }

    /// Gives the oldest item to `take`, before any other call can find it gone.
    pub fn pop<R>(&self, take: impl FnOnce(T) -> R) -> Option<R> {
        let items = &mut *lock(&self.items);
        self.remove(items, KeyedQueue::pop).map(take)
    }

    /// Shows the oldest item to `read`, and removes it if that succeeds and `consume` is set.
    /// `EAGAIN` if there is none.
    pub fn read<R>(&self, consume: bool, read: impl FnOnce(K, &mut T) -> Result<R>) -> Result<R> {
        let items = &mut *lock(&self.items);
        let (key, item) = items.first_mut().ok_or(Errno::AGAIN)?;
        let found = read(key, item)?;
        if consume {
            self.remove(items, KeyedQueue::pop);
        }
        Ok(found)
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.items).is_empty()
    }

    pub fn count(&self, key: K) -> usize {
        lock(&self.items).count(key)
    }

    pub fn remove_if(&self, key: K, wanted: impl Fn(&T) -> bool) -> Vec<T> {
        self.remove(&mut lock(&self.items), |items| items.remove_if(key, wanted))
    }

    /// Runs `remove`, and makes the descriptor unreadable if that has taken the last item.
    fn remove<R>(
        &self,
        items: &mut KeyedQueue<K, T>,
        remove: impl FnOnce(&mut KeyedQueue<K, T>) -> R,
    ) -> R {
        let had_items = !items.is_empty();
        let removed = remove(items);
        if had_items && items.is_empty() {
            self.take_byte();
        }
        removed
    }

    fn take_byte(&self) {
        let _ = net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT);
    }
}

impl<K, T> Drop for EventQueue<K, T> {
    fn drop(&mut self) {
        if self.wakes_on_drop {
            let _ = net::shutdown(&self.socket, net::Shutdown::Read);
        }
    }
}

/// The outcome of polling an [`EventQueue`].
pub enum Polled {
    Found,
    /// No event, and the descriptor to wait on.
    Empty(RawFd),
}

// Declared here since `pthread_cancel` unwinds out of them.
unsafe extern "C-unwind" {
    safe fn pthread_testcancel();
    #[link_name = "recv"]
    fn cancellable_recv(socket: c_int, into: *mut c_void, bytes: usize, flags: c_int) -> isize;
    #[link_name = "poll"]
    fn cancellable_poll(watched: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
}

/// Sleeps until `descriptor` is readable, unless the time runs out or a signal comes. The thread can
/// be cancelled here, so the caller must be as [`wait_for_event`] is.
pub fn becomes_readable(descriptor: RawFd, timeout: Option<Duration>) -> bool {
    let rounded_up = |time: Duration| time.as_nanos().div_ceil(1_000_000).try_into();
    let milliseconds = timeout.map_or(-1, |time| rounded_up(time).unwrap_or(c_int::MAX));
    let mut watched = libc::pollfd {
        fd: descriptor,
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: there is the one entry.
    unsafe { cancellable_poll(&raw mut watched, 1, milliseconds) };
    watched.revents & libc::POLLIN != 0
}

/// The guard for an `extern "C-unwind"` function that waits for an event, and fails with -1.
///
/// It sleeps outside the guard, and with nothing to drop (hence `Copy`), so that the thread can be
/// cancelled there. If the queue is dropped meanwhile, it fails with `EIO` and does not poll again.
pub fn wait_for_event(poll: impl Fn() -> Result<Polled> + Copy) -> c_int {
    // Otherwise a thread that always finds an event could never be cancelled.
    pthread_testcancel();
    loop {
        let mut empty = None;
        let outcome = minus_one(|| {
            if let Polled::Empty(descriptor) = poll()? {
                empty = Some(descriptor);
            }
            Ok(0)
        });
        let Some(descriptor) = empty else {
            return outcome;
        };
        let mut byte = 0u8;
        // SAFETY: the buffer holds the one byte.
        match unsafe { cancellable_recv(descriptor, (&raw mut byte).cast(), 1, libc::MSG_PEEK) } {
            1 => continue,
            0 => set_errno(libc::EIO),
            _ => {}
        }
        return -1;
    }
}
