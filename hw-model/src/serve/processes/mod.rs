//! A fabric across processes: each holds its own card, cabled to the process that has the switches.
//!
//! Each [`member`] has a [`link`] in shared memory to the fabric's process, the [`hub`], and through
//! it to the switches. Two members that exchange data become [`peers`], with a link of their own.
//! The hub tells each which LIDs its switches would carry to a peer, and unicast data for those goes
//! straight there.

mod attendant;
mod cable;
mod directory;
mod handshake;
mod hub;
mod join;
mod link;
mod member;
mod paths;
mod peers;
mod proxy;
mod record;
mod ring;
mod rules;
mod seat;
mod server;
mod sockets;
mod vigil;

pub use server::FabricServer;

#[cfg(test)]
mod noise;
