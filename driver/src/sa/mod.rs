//! The client of the SA (SA): path records, node records and multicast joins.

mod multicast;
mod node_records;
mod path;
mod query;

pub(crate) use multicast::GroupTable;
pub use multicast::{Group, JoinOptions, JoinState, Membership};
pub use path::{PathQuery, PathRecord};
