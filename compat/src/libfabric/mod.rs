//! The libfabric provider `uhca`.
//!
//! [`exports`] holds what libfabric calls, and with [`sg_list`] the `unsafe` code. Most other modules
//! are one of libfabric's objects, over the driver's API. A child holds an `Arc` of each object that
//! it uses, which is how closing that one knows to fail.
//!
//! Locks are taken in this order: an endpoint, one of its groups or its address vector, and then an
//! event queue or its CQs.

mod abi;
mod av;
mod cm_data;
mod connected;
mod connreq;
mod cq;
mod datagram;
mod domain;
mod endpoint;
mod eq;
mod errors;
mod exports;
mod info;
mod multicast;
mod name;
mod passive;
mod progress;
mod queues;
mod requests;
mod sg_list;
mod wait;

pub use exports::disconnect_all;
