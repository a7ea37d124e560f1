//! Where the dynamic linker looks for the libraries of one object.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

const RTLD_DL_LINKMAP: i32 = 2;

/// `Dl_serinfo`, which its paths and then their text follow.
#[repr(C)]
#[derive(Clone, Default)]
struct Search {
    bytes: usize,
    paths: c_uint,
}

/// `Dl_serpath`.
#[repr(C)]
struct SearchPath {
    name: *const c_char,
    flags: c_uint,
}

/// The folders that are searched for the code at `caller` before those that are searched for us.
pub fn own_folders(caller: *const c_void) -> Vec<Vec<u8>> {
    let mut theirs = folders(caller).unwrap_or_default();
    let mut ours = folders(own_folders as _).unwrap_or_default();
    while !theirs.is_empty() && theirs.last() == ours.pop().as_ref() {
        theirs.pop();
    }
    theirs
}

fn folders(code: *const c_void) -> Option<Vec<Vec<u8>>> {
    let (mut info, mut object, mut head) = (MaybeUninit::uninit(), null_mut(), Search::default());
    // SAFETY: each call has space for what it writes. To glibc, a link map is a handle.
    unsafe {
        (libc::dladdr1(code, info.as_mut_ptr(), &raw mut object, RTLD_DL_LINKMAP) != 0)
            .then_some(())?;
        (libc::dlinfo(object, libc::RTLD_DI_SERINFOSIZE, (&raw mut head).cast()) == 0)
            .then_some(())?;
        let mut out = vec![head.clone(); head.bytes.div_ceil(size_of::<Search>())];
        let out = out.as_mut_ptr();
        (libc::dlinfo(object, libc::RTLD_DI_SERINFO, out.cast()) == 0).then_some(())?;
        let paths = std::slice::from_raw_parts(out.add(1).cast(), head.paths as usize);
        let name = |path: &SearchPath| CStr::from_ptr(path.name).to_bytes().to_vec();
        Some(paths.iter().map(name).collect())
    }
}
