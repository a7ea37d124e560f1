//! The client of the subnet administrator (SA): path records, node records and multicast joins.

mod multicast;
mod node_records;
mod path;
mod query;

pub(crate) use multicast::GroupTable;
pub use multicast::{Group, JoinOptions, JoinState, Membership};
pub use path::{PathQuery, PathRecord};
