//! What crosses a link: bursts of packets, and batches of bursts. Cards, ports and switches share
//! these types.

mod batch;
mod burst;
mod ipc;
mod packets;

pub(crate) use batch::{Siding, Train};
pub(crate) use burst::{Burst, Header, MAX_BURST_BYTES, Operation, Target};
pub(crate) use ipc::{Jam, Lids, Probe};
pub(crate) use packets::Load;
