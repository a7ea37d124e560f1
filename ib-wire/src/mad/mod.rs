//! Management datagrams: one [`Mad`] for every class, and the [`Attribute`]s that it carries.

#[macro_use]
mod fields;

mod counters;
mod datagram;
mod mgid;
mod node;
mod port;
mod rate;
mod records;
mod route;
pub mod sa;
mod speed;
mod subnet;
mod switch;

pub use counters::{PortCounters, PortCountersExtended};
pub use datagram::{Attribute, ClassPortInfo, MAD_BYTES, Mad, class, method, status};
pub use mgid::{PortSpace, broadcast_mgid, mgid_of};
pub use node::{
    GuidInfo, MellanoxPortInfo, NodeDescription, NodeInfo, PkeyTable, SlToVlTable,
    VlArbitrationTable,
};
pub use port::{PortInfo, PortState, capability};
pub use rate::Rate;
pub use records::{
    McMemberRecord, NodeRecord, PathRecord, PortInfoRecord, SmInfoRecord, join_state, selector,
};
pub use route::{At, Hop, Route, SmpFields};
pub use speed::Speed;
pub use subnet::{Notice, SmInfo};
pub use switch::{LinearTable, MulticastTable, SwitchInfo};

/// The Q_Key of every QP1.
pub const GENERAL_SERVICES_QKEY: u32 = 0x8001_0000;
