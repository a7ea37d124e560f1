//! The port numbers of the host's own addresses, which the processes on a model fabric share.
//!
//! Each has a card of its own, so `127.0.0.1` alone names none. A process that binds a number locks
//! the first byte of that number's range in an empty file, and when it listens, as many more as its
//! LID. The kernel thus refuses a second holder, tells a client the LID, and forgets both when the
//! process ends. No child inherits such a lock. IPv4 and IPv6 have a range each.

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

use crate::process::{self, PerProcess, lock};

const NAME: &str = "ports.lock";
/// More than any unicast LID, so that the kernel never merges two of a process's locks.
const RANGE_BYTES: i64 = 1 << 16;
/// How long a client waits for a server that it has met to listen again.
const GRACE: Duration = Duration::from_secs(2);

/// A service, and whether it is that of IPv6.
pub type Key = (ServiceId, bool);

/// The services that [`server`] has found.
static MET: PerProcess<Mutex<BTreeSet<Key>>> = PerProcess::new();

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

/// Applies `command` to `bytes` of a service's range. Off a model fabric it does nothing.
fn control(
    command: c_int,
    kind: c_int,
    (service, v6): Key,
    bytes: Range<i64>,
) -> Option<io::Result<libc::flock>> {
    let file = FILE.get().get_or_init(open).as_ref()?;
    let mut range = libc::flock {
        l_type: kind as c_short,
        l_whence: libc::SEEK_SET as c_short,
        l_start: (2 * i64::from(service.0 as u32) + i64::from(v6)) * RANGE_BYTES + bytes.start,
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
    // With no other holder, the length comes back as it was.
    let held = control(libc::F_GETLK, libc::F_WRLCK, service, 0..1)?.ok()?;
    Some(Lid(u16::try_from(held.l_len - 1).ok()?)).filter(|lid| lid.is_unicast())
}

/// [`listener`], for a client that is about to connect.
///
/// perftest's server, for one, listens a second time just as its client connects. On Linux the
/// client's path query gives it time enough, but here both ends may share one processor.
pub fn server(service: Key) -> Option<Lid> {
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

/// What a process holds of a service in one family, from the least to the most.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    #[default]
    None,
    Shared,
    /// With the LID that it listens at, or 0.
    Sole(u16),
}

/// Goes `from` one claim for each of IPv4 and IPv6 `to` another, or else changes nothing.
pub fn change(service: ServiceId, from: [Claim; 2], to: [Claim; 2]) -> io::Result<()> {
    let changed = [false, true].into_iter().zip(from.into_iter().zip(to));
    let mut changed = changed.filter(|(_, (from, to))| from != to);
    let undo = changed.clone();
    let outcome = changed.try_for_each(|(v6, (_, to))| claim((service, v6), to));
    outcome.inspect_err(|_| undo.for_each(|(v6, (from, _))| _ = claim((service, v6), from)))
}

fn claim(key: Key, claim: Claim) -> io::Result<()> {
    let (kind, end) = match claim {
        Claim::None => (libc::F_UNLCK, 1),
        Claim::Shared => (libc::F_RDLCK, 1),
        Claim::Sole(lid) => (libc::F_WRLCK, 1 + i64::from(lid)),
    };
    control(libc::F_SETLK, kind, key, 0..end).transpose()?;
    control(libc::F_SETLK, libc::F_UNLCK, key, end..RANGE_BYTES);
    Ok(())
}
