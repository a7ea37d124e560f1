//! The port numbers of the host's own addresses, which the processes on a model fabric share.
//!
//! Each has a card of its own, so `127.0.0.1` alone names none. A process that binds a number locks
//! the first byte of that number's range in an empty file, and when it listens, as many more as its
//! LID. The kernel thus refuses a second holder, tells a client the LID, and forgets both when the
//! process ends. No child inherits such a lock.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{c_int, c_short};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use uhca::cm::ServiceId;
use uhca::{DeviceName, Lid};

use crate::process::{self, PerProcess, lock};

const NAME: &str = "ports.lock";
/// More than any unicast LID, so that the kernel never merges two of a process's locks.
const RANGE_BYTES: i64 = 1 << 16;
/// How long a client waits for a server that it has met to listen again.
const GRACE: Duration = Duration::from_secs(2);

/// The services that [`server`] has found.
static MET: PerProcess<Mutex<BTreeSet<ServiceId>>> = PerProcess::new();

/// Never closed, as that would release all of the process's locks.
static FILE: PerProcess<OnceLock<Option<File>>> = PerProcess::new();

fn open() -> Option<File> {
    let DeviceName::Fabric { dir, .. } = process::name()? else {
        return None;
    };
    let mut options = File::options();
    let file = options.create(true).append(true).open(dir.join(NAME));
    file.inspect_err(|error| tracing::warn!("cannot open {NAME} in {dir:?}: {error}"))
        .ok()
}

/// Applies `command` to the first `bytes` of a service's range. Off a model fabric it does nothing.
fn control(
    command: c_int,
    kind: c_int,
    service: ServiceId,
    bytes: i64,
) -> Option<io::Result<libc::flock>> {
    let file = FILE.get().get_or_init(open).as_ref()?;
    let mut range = libc::flock {
        l_type: kind as c_short,
        l_whence: libc::SEEK_SET as c_short,
        l_start: i64::from(service.0 as u32) * RANGE_BYTES,
        l_len: bytes,
        l_pid: 0,
    };
    // SAFETY: the file is open, and both commands take a `flock`.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) };
    Some(match status {
        0 => Ok(range),
        _ => Err(io::Error::last_os_error()),
    })
}

/// The LID at which another process listens for `service`.
pub fn listener(service: ServiceId) -> Option<Lid> {
    // With no other holder, the length comes back as it was.
    let held = control(libc::F_GETLK, libc::F_WRLCK, service, 1)?.ok()?;
    Some(Lid(u16::try_from(held.l_len - 1).ok()?)).filter(|lid| lid.is_unicast())
}

/// [`listener`], for a client that is about to connect.
///
/// perftest's server, for one, listens a second time just as its client connects. On Linux the
/// client's path query gives it time enough, but here both ends may share one processor.
pub fn server(service: ServiceId) -> Option<Lid> {
    let (is_expected, start) = (lock(MET.get()).contains(&service), Instant::now());
    let mut found = listener(service);
    while found.is_none() && is_expected && start.elapsed() < GRACE {
        thread::sleep(Duration::from_millis(1));
        found = listener(service);
    }
    match found {
        Some(_) => lock(MET.get()).insert(service),
        None => lock(MET.get()).remove(&service),
    };
    found
}

/// A service that no other process can have.
pub struct Claim(ServiceId);

impl Claim {
    pub fn new(service: ServiceId) -> io::Result<Self> {
        control(libc::F_SETLK, libc::F_WRLCK, service, 1).transpose()?;
        Ok(Self(service))
    }

    /// Sends its clients to `lid`.
    pub fn announce(&self, lid: Lid) {
        control(libc::F_SETLK, libc::F_WRLCK, self.0, 1 + i64::from(lid.0));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        control(libc::F_SETLK, libc::F_UNLCK, self.0, RANGE_BYTES);
    }
}
