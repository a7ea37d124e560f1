//! libibverbs.

pub mod abi;
