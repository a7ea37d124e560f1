//! Events that a program waits for on a descriptor, as it would for the kernel's.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use rustix::net::{RecvFlags, SendFlags};

use super::guards::set_errno;
use super::{Errno, Result, minus_one};
use crate::process::lock;

/// A queue whose descriptor is readable exactly while it has items.
pub struct Mailbox<T> {
    items: Mutex<VecDeque<T>>,
    /// It holds one byte while there are items. Unlike an eventfd, it can be waited on by a call
    /// that takes nothing and heeds the program's `O_NONBLOCK`.
    readable: UnixStream,
    writable: UnixStream,
}

impl<T> Mailbox<T> {
    pub fn new() -> Result<Self> {
        let (readable, writable) = UnixStream::pair()?;
        Ok(Self {
            items: Mutex::default(),
            readable,
            writable,
        })
    }

    pub fn descriptor(&self) -> RawFd {
        self.readable.as_raw_fd()
    }

    /// Sleeps until there may be an item. Unlike [`waiting`], this cannot be cancelled.
    pub fn wait(&self) -> Result {
        let (_, length) = rustix::net::recv(&self.readable, &mut [0], RecvFlags::PEEK)?;
        Errno::IO.unless(length > 0)
    }

    /// Runs `change` under the lock. Each change that adds an item is an edge for `epoll`.
    pub fn change<R>(&self, change: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let mut items = lock(&self.items);
        let before = items.len();
        let result = change(&mut items);
        let has_grown = items.len() > before;
        // These fail only if the program has closed the descriptor, and so waits for nothing.
        if has_grown {
            let _ = rustix::net::send(&self.writable, &[0], SendFlags::NOSIGNAL);
        }
        if before > 0 && (has_grown || items.is_empty()) {
            let _ = rustix::net::recv(&self.readable, &mut [0], RecvFlags::DONTWAIT);
        }
        result
    }
}

/// How a look into a [`Mailbox`] ended.
pub enum Look {
    Found,
    /// With the mailbox's descriptor.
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
/// be cancelled here, so the caller must be as [`waiting`] is.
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

/// For an `extern "C-unwind"` function that waits for an event, and fails with -1.
///
/// It sleeps outside the guard, and with nothing to drop (hence `Copy`), so that the thread can be
/// cancelled there. If the mailbox goes meanwhile, it fails with `EIO` and does not look again.
pub fn waiting(look: impl Fn() -> Result<Look> + Copy) -> c_int {
    // Or a thread that always finds an event could never be cancelled.
    pthread_testcancel();
    loop {
        let mut empty = None;
        let outcome = minus_one(|| {
            if let Look::Empty(descriptor) = look()? {
                empty = Some(descriptor);
            }
            Ok(0)
        });
        let Some(descriptor) = empty else {
            return outcome;
        };
        let mut byte = 0u8;
        // SAFETY: there is room for the one byte.
        match unsafe { cancellable_recv(descriptor, (&raw mut byte).cast(), 1, libc::MSG_PEEK) } {
            1 => continue,
            0 => set_errno(libc::EIO),
            _ => {}
        }
        return -1;
    }
}
