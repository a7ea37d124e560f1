//! libibverbs.
//!
//! [`exports`] has the exported functions, and all that touches a program's pointers.

pub mod abi;
mod address;
mod attributes;
mod context;
mod cq;
mod description;
mod domain;
mod drafts;
mod exports;
mod notices;
mod qp;
mod set_aside;
mod srq;

pub use address::address_of;
pub use attributes::{TIMER_BITS, describe};
pub use exports::*;
