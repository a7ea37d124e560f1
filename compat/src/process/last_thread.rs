//! Exit after the main thread's `pthread_exit`. The process should end with the program's last
//! thread, but the C library counts ours too, so a thread watches for that moment.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{OsString, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;
use std::{fs, io, thread};

use super::without_signals;
use crate::sync::PerProcess;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
const CARD_IS_OPEN: u8 = 1;
const MAIN_HAS_ENDED: u8 = 2;

static SEEN: PerProcess<AtomicU8> = PerProcess::new();

/// On the main thread, arranges to hear of its end. In a child this neither locks nor allocates.
pub fn watch_main_thread() {
    extern "C" fn has_ended(_: *mut c_void) {
        record(MAIN_HAS_ENDED);
    }
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    let create = || {
        let mut key = 0;
        // SAFETY: this library, and so the destructor, is never unloaded.
        (unsafe { libc::pthread_key_create(&raw mut key, Some(has_ended)) } == 0).then_some(key)
    };
    if let Some(key) = *KEY.get_or_init(create)
        && rustix::thread::gettid() == rustix::process::getpid()
    {
        // SAFETY: the key is ours, and its value is only ever compared with null.
        unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) };
    }
}

pub fn record_open_card() {
    record(CARD_IS_OPEN);
}

fn record(flag: u8) {
    let before = SEEN.get().fetch_or(flag, Ordering::AcqRel);
    if before == (CARD_IS_OPEN | MAIN_HAS_ENDED) ^ flag {
        let watch = || {
            while !only_ours_are_left().unwrap_or(false) {
                thread::sleep(POLL_INTERVAL);
            }
            std::process::exit(0)
        };
        let thread = thread::Builder::new().name("uhca-last".into());
        let _ = without_signals(|| thread.spawn(watch));
    }
}

/// A listing can miss threads that come and go, so it is checked against the kernel's count.
fn only_ours_are_left() -> io::Result<bool> {
    let before = ours()?;
    let status = fs::read_to_string("/proc/self/status")?;
    // The main thread is counted until the process ends.
    let expected = format!("Threads:\t{}", before.len() + 1);
    let has_line = |wanted: &str| status.lines().any(|line| line == wanted);
    Ok(has_line(&expected) && has_line("State:\tZ (zombie)") && ours()? == before)
}

/// The ids of our threads, by name. The program's inherit its name, which may begin as ours do.
fn ours() -> io::Result<BTreeSet<OsString>> {
    let (programs, mut found) = (fs::read("/proc/self/comm")?, BTreeSet::new());
    for task in fs::read_dir("/proc/self/task")? {
        let task = task?;
        let name = fs::read(task.path().join("comm"))?;
        if name.starts_with(b"uhca-") && name != programs {
            found.insert(task.file_name());
        }
    }
    Ok(found)
}
