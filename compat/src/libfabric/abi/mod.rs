//! libfabric's ABI, as of 1.17. Later versions only add to the ends of structs.
//!
//! A pointer that we pass along and never follow, such as a program's context, is a `usize`.

mod constants;
mod structs;
mod tables;

pub use constants::*;
pub use structs::*;
pub use tables::*;

/// The number of a version of the API.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}
