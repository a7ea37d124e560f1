//! A small InfiniBand subnet manager and administrator: MADs and time in, MADs out.
//!
//! A [`Manager`] keeps a map of the subnet, and sends whatever brings the subnet nearer to what the
//! map says it should be. Its host gives it a port, on a card or a switch, and a clock:
//!
//! ```
//! use std::time::Duration;
//! use uhca_subnet::{Manager, Options};
//!
//! let mut manager = Manager::new(Options::default());
//! let now = Duration::ZERO;
//! while let Some((mad, _to)) = manager.poll(now) {
//!     // The first question is for the host's own agent. Its answer goes to `manager.receive`.
//!     assert!(mad.is_directed() && mad.hop_count == 0);
//! }
//! assert!(manager.next_deadline() > Some(now));
//! ```

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod admin;
mod discovery;
mod election;
mod event;
mod lids;
mod manager;
mod map;
mod options;
mod requests;
mod routing;
mod setup;
mod switch;
mod trouble;

pub use event::{Cause, Event, Role};
pub use manager::{Manager, Peer};
pub use options::Options;

/// The most cards and switches that a manager takes on.
pub const MAX_NODES: usize = 2048;
/// The most switches among them.
pub const MAX_SWITCHES: usize = 256;
/// The most multicast groups, where every switch has room for as many.
pub const MAX_GROUPS: u16 = 1024;

/// How long a packet may take, as a power of two times 4.096 µs: about a second.
const PACKET_LIFE: u8 = 18;
