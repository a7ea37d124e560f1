//! The C ABIs of libibverbs, librdmacm and a libfabric provider, in one shared object.
//!
//! Each exported function is thin. It runs inside one of `boundary`'s guards, turns its pointers
//! into references, and hands them to safe code over the driver's public API.

// `c_abi!` takes one step for each declaration.
#![recursion_limit = "512"]

#[macro_use]
mod c_abi;
#[macro_use]
mod boundary;

mod address;
mod discovery;
mod hooks;
mod ibverbs;
mod libfabric;
mod pages;
mod process;
mod rdmacm;
mod sync;
