//! Events that a program waits for on a descriptor, as it would for the kernel's.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::time::Duration;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::guards::set_errno;
use super::{Errno, Result, minus_one};
use crate::process::lock;

/// A queue whose descriptor is readable exactly while it has items.
pub struct Mailbox<T> {
    items: Mutex<VecDeque<T>>,
    /// A datagram socket that is its own peer, and holds one byte while there are items. Unlike an
    /// eventfd, it can be waited on by a call that takes nothing and heeds the program's `O_NONBLOCK`.
    socket: OwnedFd,
}

impl<T> Mailbox<T> {
    pub fn new() -> Result<Self> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::DGRAM);
        let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        // The kernel picks an abstract name. Others can send to it only until it is connected.
        net::bind(&socket, &net::SocketAddrUnix::new_unnamed())?;
        net::connect(&socket, &net::getsockname(&socket)?)?;
        while net::recv(&socket, &mut [0], RecvFlags::DONTWAIT).is_ok() {}
        Ok(Self {
            items: Mutex::default(),
            socket,
        })
    }

    pub fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// Sleeps until there may be an item. Unlike [`waiting`], this cannot be cancelled.
    pub fn wait(&self) -> Result {
        let (_, length) = net::recv(&self.socket, &mut [0], RecvFlags::PEEK)?;
        Errno::IO.unless(length > 0)
    }

    /// Runs `change` under the lock. Each item that it adds wakes one sleeping thread, and is an
    /// edge for `epoll`.
    pub fn change<R>(&self, change: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let mut items = lock(&self.items);
        let before = items.len();
        let result = change(&mut items);
        // These fail only if the program has closed the descriptor, and so waits for nothing.
        let take_byte = || _ = net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT);
        for earlier in before..items.len() {
            let _ = net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
            if earlier > 0 {
                take_byte();
            }
        }
        if before > 0 && items.is_empty() {
            take_byte();
        }
        result
    }
}

impl<T> Drop for Mailbox<T> {
    fn drop(&mut self) {
        // Closing alone would leave a waiting thread asleep.
        let _ = net::shutdown(&self.socket, net::Shutdown::Read);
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
