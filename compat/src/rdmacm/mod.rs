//! librdmacm, over the driver's connection manager.
//!
//! The manager's wakers put a note on an id's [`channel`] for each thing that happens. The thread
//! that takes the note does the rest, such as moving the QP, as it would in the real library.

mod abi;
mod binding;
mod channel;
mod connecting;
mod event;
mod exports;
mod field;
mod id;
mod multicast;
mod name;
mod queues;
mod resolving;
mod transitions;

pub use id::disconnect_all;
