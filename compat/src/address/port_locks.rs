//! File locks on the port numbers of the host's addresses, which a model fabric's processes share.
//!
//! Each process has a card of its own, so `127.0.0.1` alone names none. A process that binds a number
//! locks that number's byte in an empty file. When it listens, it also locks as many bytes of the
//! number's range as its LID. The kernel thus refuses a second holder, tells a client the LID, and
//! forgets both when the process ends. No child inherits such a lock. IPv4 and IPv6 have bytes of
//! their own.
//!
//! The kernel looks through all of a file's locks at each call. So the bytes of consecutive numbers
//! are adjacent, which makes one lock of a run of them.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{c_int, c_short};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use uhca::cm::ServiceId;
use uhca::{DeviceName, Lid};

use crate::process;
use crate::sync::{PerProcess, lock};

const NAME: &str = "ports.lock";
/// Where the ranges begin, past the bytes of all numbers.
const RANGES: i64 = 1 << 33;
/// More than any unicast LID, so that the kernel never merges two of a process's locks.
const RANGE_BYTES: i64 = 1 << 16;
/// How long a client waits for a server that it has seen before to listen again.
const RELISTEN_TIMEOUT: Duration = Duration::from_secs(2);

/// A service ID, and whether it is IPv6's.
pub type Key = (ServiceId, bool);

/// The services that [`server`] has found.
static SEEN_SERVERS: PerProcess<Mutex<BTreeSet<Key>>> = PerProcess::new();

/// Never closed, as that would release all of the process's locks.
static FILE: PerProcess<OnceLock<Option<File>>> = PerProcess::new();

fn open() -> Option<File> {
    let DeviceName::Fabric { dir, .. } = process::name()? else {
        return None;
    };
    let mut options = File::options();
    let file = options
        .create(true)
        .read(true)
        .append(true)
        .open(dir.join(NAME));
    file.inspect_err(|error| tracing::warn!("cannot open {NAME} in {dir:?}: {error}"))
        .ok()
}

fn byte_of((service, v6): Key) -> i64 {
    i64::from(v6) << u32::BITS | i64::from(service.0 as u32)
}

/// `part` of a service's range.
fn in_range(key: Key, part: Range<i64>) -> Range<i64> {
    let start = RANGES + byte_of(key) * RANGE_BYTES;
    start + part.start..start + part.end
}

/// Applies `command` to `bytes` of the file. Off a model fabric it does nothing.
fn control(command: c_int, kind: c_int, bytes: Range<i64>) -> Option<io::Result<libc::flock>> {
    let file = FILE.get().get_or_init(open).as_ref()?;
    let mut range = libc::flock {
        l_type: kind as c_short,
        l_whence: libc::SEEK_SET as c_short,
        l_start: bytes.start,
        l_len: bytes.end - bytes.start,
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
pub fn listener(service: Key) -> Option<Lid> {
    let held = control(libc::F_GETLK, libc::F_WRLCK, in_range(service, 0..1))?.ok()?;
    let lid = Lid(held.l_len.try_into().ok()?);
    (c_int::from(held.l_type) != libc::F_UNLCK && lid.is_unicast()).then_some(lid)
}

/// [`listener`], for a client that is about to connect.
///
/// perftest's server, for one, listens a second time just as its client connects. On Linux the
/// client's path query gives it time enough, but here both ends may share one processor.
pub fn server(service: Key) -> Option<Lid> {
    let (is_expected, start) = (lock(SEEN_SERVERS.get()).contains(&service), Instant::now());
    let mut found = listener(service);
    while found.is_none() && is_expected && start.elapsed() < RELISTEN_TIMEOUT {
        thread::sleep(Duration::from_millis(1));
        found = listener(service);
    }
    match found {
        Some(_) => lock(SEEN_SERVERS.get()).insert(service),
        None => lock(SEEN_SERVERS.get()).remove(&service),
    };
    found
}

/// A process's lock on a service in one IP family, from the weakest to the strongest.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    #[default]
    None,
    Shared,
    /// The only holder, with the LID that it listens at, or 0.
    Exclusive(u16),
}

/// Changes the claims for IPv4 and IPv6, both or neither.
pub fn change(service: ServiceId, from: [Claim; 2], to: [Claim; 2]) -> io::Result<()> {
    let changed = [false, true].into_iter().zip(from.into_iter().zip(to));
    let mut changed = changed.filter(|(_, (from, to))| from != to);
    let undo = changed.clone();
    let outcome = changed.try_for_each(|(v6, (_, to))| claim((service, v6), to));
    outcome.inspect_err(|_| undo.for_each(|(v6, (from, _))| _ = claim((service, v6), from)))
}

fn claim(key: Key, claim: Claim) -> io::Result<()> {
    let (kind, lid) = match claim {
        Claim::None => (libc::F_UNLCK, 0),
        Claim::Shared => (libc::F_RDLCK, 0),
        Claim::Exclusive(lid) => (libc::F_WRLCK, i64::from(lid)),
    };
    let set = |kind, bytes| control(libc::F_SETLK, kind, bytes).transpose();
    // The LID's range is unlocked first, so that the number's next holder finds it free.
    let _ = set(libc::F_UNLCK, in_range(key, lid..RANGE_BYTES));
    set(kind, byte_of(key)..byte_of(key) + 1)?;
    if lid != 0 {
        set(libc::F_WRLCK, in_range(key, 0..lid))?;
    }
    Ok(())
}
