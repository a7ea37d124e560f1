//! Listing a directory of [`sysfs`](super::sysfs). The program gets a real stream on a substitute,
//! and only the entries are ours.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{c_char, c_int};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use libc::{DIR, dirent64};

use super::files::{node_at, similar_path};
use super::sysfs::Node;
use crate::boundary::c_text;
use crate::sync::{PerProcess, lock};

/// The open listings, by the address of their `DIR`.
static LISTINGS: PerProcess<Mutex<HashMap<usize, Listing>>> = PerProcess::new();
/// The number of open listings, so that other directories cost no lock.
static OPEN: AtomicUsize = AtomicUsize::new(0);

struct Listing {
    entries: Vec<dirent64>,
    read: usize,
}

impl Listing {
    fn of(names: &[String]) -> Self {
        let names = names.iter().map(String::as_str);
        let entry = |(name, position)| dirent64 {
            d_ino: position as _,
            d_off: position,
            d_reclen: size_of::<dirent64>() as _,
            d_type: libc::DT_UNKNOWN,
            d_name: c_text(name),
        };
        let entries = [".", ".."].into_iter().chain(names).zip(1..).map(entry);
        Self {
            entries: entries.collect(),
            read: 0,
        }
    }

    /// The next entry, or null.
    fn read(&mut self) -> *mut dirent64 {
        let entry = self.entries.get_mut(self.read).inspect(|_| self.read += 1);
        entry.map_or(null_mut(), std::ptr::from_mut)
    }
}

fn with_listings<T>(work: impl FnOnce(&mut HashMap<usize, Listing>) -> Option<T>) -> Option<T> {
    (OPEN.load(Ordering::Relaxed) != 0).then(|| work(&mut lock(LISTINGS.get())))?
}

fn with_listing<T>(stream: *mut DIR, work: impl FnOnce(&mut Listing) -> T) -> Option<T> {
    with_listings(|listings| listings.get_mut(&stream.addr()).map(work))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn opendir(path: *const c_char) -> *mut DIR {
    let next = next!(opendir: fn(*const c_char) -> *mut DIR);
    // SAFETY: the program keeps the C library's contract.
    let node = unsafe { node_at(path) };
    let substitute = node.as_ref().map(|node| similar_path(node).as_ptr());
    // SAFETY: likewise.
    let stream = unsafe { next(substitute.unwrap_or(path)) };
    if let Some(Node::Directory(names)) = node.filter(|_| !stream.is_null()) {
        lock(LISTINGS.get()).insert(stream.addr(), Listing::of(&names));
        OPEN.fetch_add(1, Ordering::Relaxed);
    }
    stream
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn readdir64(stream: *mut DIR) -> *mut dirent64 {
    let next = next!(readdir64: fn(*mut DIR) -> *mut dirent64);
    // SAFETY: the program keeps the C library's contract.
    with_listing(stream, Listing::read).unwrap_or_else(|| unsafe { next(stream) })
}

/// The two kinds of entry are one where pointers have 64 bits.
#[cfg(target_pointer_width = "64")]
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn readdir(stream: *mut DIR) -> *mut dirent64 {
    let next = next!(readdir: fn(*mut DIR) -> *mut dirent64);
    // SAFETY: the program keeps the C library's contract.
    with_listing(stream, Listing::read).unwrap_or_else(|| unsafe { next(stream) })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rewinddir(stream: *mut DIR) {
    let next = next!(rewinddir: fn(*mut DIR));
    with_listing(stream, |listing| listing.read = 0);
    // SAFETY: the program keeps the C library's contract.
    unsafe { next(stream) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn closedir(stream: *mut DIR) -> c_int {
    let next = next!(closedir: fn(*mut DIR) -> c_int);
    if with_listings(|listings| listings.remove(&stream.addr())).is_some() {
        OPEN.fetch_sub(1, Ordering::Relaxed);
    }
    // SAFETY: the program keeps the C library's contract.
    unsafe { next(stream) }
}
