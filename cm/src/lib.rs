//! The state machine of InfiniBand's connection manager (CM): calls, MADs and time in, MADs and
//! events out.
//!
//! A [`ConnectionManager`] serves one port, and has a [`CmId`] for each connection or SIDR lookup.
//! Its caller gives it the port and a clock, and moves the QPs as their [`QpParams`] say.
//!
//! ```text
//! active               passive
//! connect  -- REQ -->  listen        An MRA answers a repeated REQ or REP that
//!          <-- REP --  reply         the program has yet to act on.
//! confirm  -- RTU -->                A REJ ends the attempt at any step.
//! hang_up  -- DREQ ->
//!          <- DREP --  hang_up       Both ends then sit out a time-wait.
//! ```

#![forbid(unsafe_code)]

mod active;
mod cm_id;
mod error;
mod event;
mod listen;
mod manager;
mod params;
mod passive;
mod sidr;
mod teardown;

pub use cm_id::{CmId, LocalId, State};
pub use error::{CallError, Failure};
pub use event::{Event, SidrReply};
pub use listen::{Backlog, Filter};
pub use manager::{CmMad, ConnectionManager, LocalPort};
pub use params::{PeerParams, PrimaryPath, QpInfo, QpParams, QpType, Terms};
pub use teardown::MAX_RELEASED;
