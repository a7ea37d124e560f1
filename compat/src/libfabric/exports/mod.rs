//! What libfabric and its programs call. Each function turns its arguments into Rust's types, and
//! hands them to the object that they are for.
//!
//! An `unsafe` block here trusts a program to pass what that call's manual page says.

#![allow(unsafe_code)]

mod arguments;
mod av;
mod cm;
mod control;
mod cq;
mod domain;
mod eq;
mod fabric;
mod handle;
mod info;
mod transfer;

pub use handle::disconnect_all;

use super::abi::{Unsupported, fi_provider, version};
use super::errors;
use crate::boundary;

const PROVIDER: &std::ffi::CStr = c"uhca";
const PROVIDER_VERSION: u32 = version(
    number(env!("CARGO_PKG_VERSION_MAJOR")),
    number(env!("CARGO_PKG_VERSION_MINOR")),
);
/// libfabric skips a provider that is older than the program. Within a major version a call that
/// our tables lack fails by their `size`, so any will do.
const NEWEST_API: u32 = version(2, u16::MAX as u32);

const UNSUPPORTED: Unsupported = {
    extern "C" fn unsupported() -> isize {
        -errors::UNSUPPORTED.0 as isize
    }
    Some(unsupported)
};

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("Cargo has checked the version"),
    }
}

/// The provider's entry point.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    /// Only libfabric touches it, and writes to its `context`.
    static mut DESCRIPTION: fi_provider = fi_provider {
        version: PROVIDER_VERSION,
        fi_version: NEWEST_API,
        context: [0; _],
        name: PROVIDER.as_ptr(),
        getinfo: Some(info::get),
        fabric: Some(fabric::open),
        cleanup: None,
    };
    boundary::pointer(|| {
        // `fi_getinfo` logs with no card open. Opening one reports a bad filter.
        let _ = uhca::log_from_env();
        Ok(&raw mut DESCRIPTION)
    })
}
