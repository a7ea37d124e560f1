//! What crosses a link: bursts of packets, and batches of bursts. Cards, ports and switches share
//! these types.

mod batch;
mod burst;
mod ipc;
mod packets;

pub(crate) use batch::{Batch, BatchBuffer};
pub(crate) use burst::{Burst, Header, MAX_BURST_BYTES, Operation, RemoteRange};
pub(crate) use ipc::{FullLinks, LidRange, Probe};
pub(crate) use packets::WireSize;
