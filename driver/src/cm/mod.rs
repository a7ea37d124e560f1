//! The connection manager: connects QPs by service, as Linux's `ib_cm` and `rdma_cm` do.
//!
//! A server [listens](crate::Device::listen) and [accepts](Incoming::accept), a client
//! [connects](crate::Device::connect), and both [establish](Connection::establish). Only the calls
//! that take a time-out wait, so one thread can play both ends.
//!
//! ```
#![doc = include_str!("../../examples/connect.rs")]
//! ```
//!
//! Each call that moves a QP has a counterpart that leaves that to its caller:
//!
//! | Moves the QP | Does not |
//! |---|---|
//! | [`Incoming::accept`] | [`Incoming::attributes`], then [`Incoming::reply`] |
//! | [`Connection::establish`] | an [`Event`], [`Connection::attributes`], then [`Connection::confirm`] |
//! | [`Connection::disconnect`] | [`Connection::hang_up`] |

mod agent;
mod connection;
mod convert;
mod ip;
mod listener;
mod sidr;

pub(crate) use agent::Agent;
pub use connection::Connection;
pub use ip::{Hosts, UDP_QKEY};
pub use listener::{Incoming, Listener};
pub use sidr::Lookup;
pub use uhca_cm::{Event, Failure, Found, Kind, Offer, QpInfo, Terms};
pub use uhca_ib_wire::cm::{IpHeader, RejectReason, ServiceId, SidrStatus};
pub use uhca_ib_wire::mad::{PortSpace, mgid_of};
