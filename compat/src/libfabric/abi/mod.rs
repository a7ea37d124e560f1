//! libfabric's ABI, as of 1.17. Later versions only add to the ends of structs.
//!
//! A pointer that we pass along and never follow, such as a program's context, is a `usize`.

mod constants;
mod structs;
mod tables;

pub use constants::*;
pub use structs::*;
pub use tables::*;

/// A `struct fid *`, or a pointer to any struct that starts with a `fid`: null, or an open object
/// of some provider.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Handle(pub(super) *mut fid);

// SAFETY: each of our objects is `Send` and `Sync`, and we never write to a `fid`.
#[allow(unsafe_code)]
unsafe impl Send for Handle {}
// SAFETY: as above.
#[allow(unsafe_code)]
unsafe impl Sync for Handle {}

/// The number of a version of the API.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}
