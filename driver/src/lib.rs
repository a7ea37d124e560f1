//! A userspace driver for Mellanox InfiniHost III and ConnectX InfiniBand cards.
//!
//! [`Device::open`] takes a card that is bound to `vfio-pci`, or a model of one, from reset to
//! ready. The rest is verbs: a [`Pd`] makes memory and [`Qp`]s, requests go out in a [`Batch`], and
//! [`Completion`]s come back through a [`Cq`], or as [`futures`]. Nothing here has run on silicon.
//!
//! ```
#![doc = include_str!("../examples/rdma_write.rs")]
//! ```
//!
//! # Who owns memory
//!
//! A [`Buffer`] is yours to read and write as a slice. Posting it moves it into the queue, and its
//! completion hands it back. An [`Mr`] is memory that the card or a peer may touch at any time: it
//! is only ever copied into and out of, and is posted by [`Span`]. Every handle keeps its parents
//! alive, so they can be dropped in any order.

#[macro_use(settings)]
extern crate uhca_ib_wire;

/// Implements `Debug` for a handle, which shows what identifies it and not all that it holds: as a
/// struct with these fields, or as a tuple with this one.
macro_rules! impl_debug {
    ($name:ident$(<$t:ident: $bound:ident>)?, |$it:ident| { $($field:ident: $value:expr),* }) => {
        impl$(<$t: $bound>)? std::fmt::Debug for $name$(<$t>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $it = self;
                f.debug_struct(stringify!($name))$(.field(stringify!($field), &$value))*.finish()
            }
        }
    };
    ($name:ident$(<$t:ident$(: $bound:ident)?>)?, |$it:ident| $value:expr) => {
        impl$(<$t$(: $bound)?>)? std::fmt::Debug for $name$(<$t>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $it = self;
                f.debug_tuple(stringify!($name)).field(&$value).finish()
            }
        }
    };
}

mod allocators;
mod cards;
pub mod cm;
mod device;
mod error;
pub mod futures;
mod hca;
pub mod host;
#[cfg(feature = "model")]
pub mod kit;
mod mad;
#[cfg(feature = "model")]
pub mod model;
mod open;
mod options;
mod pci;
mod pci_address;
mod qp_state;
mod queue;
mod sa;
#[cfg(feature = "model")]
pub mod selftest;
pub mod share;
mod sm;
pub mod subnet;
mod sync;
mod trace;
mod uverbs;
mod verbs;

pub use device::{Device, DeviceInfo};
pub use error::{Error, HostError, NoBlueFlame, Result};
pub use hca::{CqId, Event, Limits, SrqId};
pub use host::pcie::{PcieLink, PcieRate, PcieSizes};
pub use mad::{AgentOptions, Delivery, Flow, MadAgent, Patience, Traffic};
#[cfg(feature = "model")]
pub use model::card::ModelCard;
pub use open::DeviceName;
#[cfg(feature = "model")]
#[doc(hidden)]
pub use open::model_settings::ModelSettings;
pub use options::Options;
pub use pci_address::{ParsePciAddressError, PciAddress};
pub use qp_state::QpState;
pub use queue::{
    Buffer, Inline, Operation, Quick, RawInline, RawSpan, RawSpans, Reason, Refused, Request, Sink,
    Source, Span,
};
pub use sa::{Group, JoinOptions, JoinState, Membership, PathQuery, PathRecord};
pub use sm::{Manager, SmRole};
#[cfg(feature = "env-log")]
pub use trace::{log_from_env, log_from_env_in_tests};
#[doc(hidden)]
pub use uhca_fw_cmds::Family;
pub use uhca_fw_cmds::hcr::{Opcode, Status as CommandStatus};
pub use uhca_ib_wire::mad::{Mad, PortState, Rate, Speed};
pub use uhca_ib_wire::{Gid, GlobalRoute, Guid, Lid, MadAddress, Mtu, Path, Pkey, Psn, Qpn};
pub use uverbs::{Access, Attributes, MrRights, Port, QpOptions};
pub use verbs::{
    Ah, Attachment, Batch, Channel, Completion, Connected, Cq, Endpoint, EventChannel, Failed, Mr,
    Mw, MwType, Pd, Qp, RawBind, RawMw, Rc, ReceiveBatch, ReceiveQueue, Remote, SendQueue, Sender,
    Srq, SrqBatch, Status, Transport, Trigger, Uc, Ud,
};
