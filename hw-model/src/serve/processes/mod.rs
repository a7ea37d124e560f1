//! A fabric across processes: each holds its own card, cabled to the process that has the switches.
//!
//! Every pair of processes has a [`link`] in shared memory. The fabric's process, the [`hub`], tells
//! each [`member`] which LIDs its switches would carry to another member, and unicast data for
//! those goes straight there. Everything else goes to the hub, and through its switches.

mod attendant;
mod cable;
mod directory;
mod handshake;
mod hub;
mod join;
mod link;
mod member;
mod paths;
mod record;
mod ring;
mod rules;
mod server;
mod sockets;
mod vigil;

pub use server::FabricServer;

#[cfg(test)]
mod noise;
