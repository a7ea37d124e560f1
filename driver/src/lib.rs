//! A userspace driver for Mellanox InfiniHost III and ConnectX InfiniBand cards.
//!
//! [`Device::open`] takes a card that is bound to `vfio-pci`, or a model of one, from reset to
//! ready. The rest is verbs: a [`Pd`] makes memory and [`Qp`]s, requests go out in a [`Batch`], and
//! [`Completion`]s come back through a [`Cq`]. Nothing here has run on silicon.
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

mod cards;
pub mod cm;
mod error;
mod family;
mod firmware;
pub mod host;
#[cfg(feature = "model")]
pub mod kit;
mod mad;
mod mlx4;
mod mthca;
mod name;
mod numbers;
mod options;
mod pci;
mod ranges;
mod rings;
#[cfg(feature = "model")]
pub mod selftest;
pub mod subnet;
mod trace;
mod verbs;

pub use error::{Error, Result};
pub use mad::{
    Flow, Group, JoinOptions, JoinState, Manager, Membership, PathQuery, PathRecord, Patience,
    SmRole, Traffic,
};
pub use name::DeviceName;
#[cfg(feature = "model")]
pub use name::ModelCard;
pub use options::Options;
#[cfg(feature = "model")]
pub use pci::model;
pub use pci::vfio::{HostError, ParsePciAddressError, PciAddress};
pub use pci::{PcieLink, PcieRate, PcieSizes};
#[cfg(feature = "env-log")]
pub use trace::{log_from_env, log_from_env_in_tests};
pub use uhca_fw_cmds::hcr::{Opcode, Status as CommandStatus};
pub use uhca_ib_wire::mad::{Mad, PortState, Rate, Speed};
pub use uhca_ib_wire::{Gid, GlobalRoute, Guid, Lid, MadAddress, Mtu, Path, Pkey, Psn, Qpn};
pub use verbs::*;

/// Locks a mutex whose data stays sound even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
