//! A fabric across processes: each holds its own card, cabled to the process that has the switches.
//!
//! Each [`member`] has a [`link`] in shared memory to the fabric's process, the [`hub`], and through
//! it to the switches. Two members that exchange data become [`peers`], with a link of their own.
//! The hub tells each which LIDs its switches would carry to a peer, and unicast data for those goes
//! straight there.

mod broken_rules;
mod cable;
mod client;
mod directory;
mod epoll;
mod handshake;
mod link;
mod paths;
mod poll_policy;
mod proxy_ports;
mod record;
mod ring;
mod server;
#[cfg(test)]
mod tests;
mod thread;

pub use server::FabricServer;
