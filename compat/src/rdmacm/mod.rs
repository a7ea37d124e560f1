//! librdmacm, over the driver's connection manager.
//!
//! The CM's wakers queue a pending event on an id's [`channel`]. The thread that takes it does the
//! rest, such as moving the QP, as it would in the real library.

mod abi;
mod bind;
mod channel;
mod connect;
mod event;
mod exports;
mod field;
mod id;
mod multicast;
mod qp_attr;
mod queues;
mod resolve;
mod sockaddr;

pub use id::disconnect_all;
