//! libibverbs.
//!
//! [`exports`] has the exported functions, and all that touches a program's pointers.

pub mod abi;
mod address;
mod attributes;
mod context;
mod cq;
mod domain;
mod events;
mod exports;
mod qp;
mod query;
mod srq;
mod wr_list;

pub use address::ah_attr_of;
pub use attributes::{TIMER_BITS, qp_attr_of};
pub use exports::*;
