//! InfiniBand names, headers and management datagrams.
//!
//! Everything here is a plain value: no state, no I/O, and no panic on any input.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod cm;
pub mod header;
pub mod mad;
mod names;
pub mod packet;
pub mod transport;

pub use names::{Gid, Guid, Lid, Mtu, Pkey, Psn, Qpn};
