//! Links between processes: each holds its own card, cabled to the process that has the switches.
//!
//! Each [`client`] has a [`link`] in shared memory to the fabric's process, the [`server`], and
//! through it to the switches. Two clients that exchange data become peers, with a link of their
//! own. The server tells each which LIDs its switches would carry to a peer, and unicast data for
//! those goes straight there.
//!
//! What this needs of a lower layer is in a module of that layer which is also called `ipc`.

mod broken_rules;
mod cable;
mod call;
mod client;
mod control;
mod counters;
mod directory;
mod epoll;
mod handshake;
mod link;
mod paths;
mod ping_pong;
mod poll_policy;
mod proxy_ports;
mod record;
mod ring;
mod server;
mod spin;
mod spin_policy;
#[cfg(test)]
mod tests;
mod thread;

pub use control::{ListedCard, inject_into};
pub use server::{FabricServer, JoinedCard};
