//! The SMA and CM that the server runs for a client that is stopped or gone.
//!
//! On Linux a port's SMA and CM are in the kernel, which answers while a program is stopped, and
//! ends its connections when it dies. A client has both in its own process. All of its MADs cross
//! the server, which so learns enough to take the kernel's part.

mod cm;
mod sma;
mod teardown;

use std::collections::BTreeSet;
use std::time::Duration;

use uhca_ib_wire::Lid;
use uhca_ib_wire::cm::Message;
use uhca_ib_wire::mad::Mad;

use crate::ipc::link::IpcLink;
use crate::link::{Burst, Header};
use cm::{Connections, mra};
use sma::Sma;
pub use teardown::TeardownQueue;

#[derive(Default)]
pub struct FallbackAgents {
    connections: Connections,
    sma: Sma,
    unread: Unread,
}

/// The REQs and REPs that have come since the client last read its link, by port, sender and
/// transaction.
#[derive(Default)]
struct Unread {
    read_position: u32,
    names: BTreeSet<(u8, Lid, u64)>,
}

impl Unread {
    /// More than a link holds.
    const MOST: usize = 1 << 12;

    fn has_or_adds(&mut self, name: (u8, Lid, u64), read_position: u32) -> bool {
        if std::mem::replace(&mut self.read_position, read_position) != read_position {
            self.names.clear();
        }
        match self.names.len() < Self::MOST {
            true => !self.names.insert(name),
            false => self.names.contains(&name),
        }
    }
}

impl FallbackAgents {
    /// Learns from a burst that the client has sent from `port`.
    #[inline]
    pub fn note_sent(&mut self, port: u8, burst: &Burst) {
        if let Some(mad) = mad_in(burst) {
            self.sma.note(port, &mad);
            if let Some(message) = Message::from_mad(&mad) {
                (self.connections).note_sent(port, &burst.header, &mad, &message);
            }
        }
    }

    /// Learns from a burst that has reached the client's `port`.
    pub fn note_received(&mut self, port: u8, burst: &Burst) {
        if let Some(mad) = mad_in(burst)
            && let Some(message) = Message::from_mad(&mad)
        {
            (self.connections).note_received(port, &reversed(&burst.header), &mad, &message);
        }
    }

    /// The answer to a burst that is about to go on the client's `link`, if the client is not there
    /// to read it and a kernel would give one.
    pub fn answer(
        &mut self,
        port: u8,
        burst: &Burst,
        link: &mut IpcLink,
        now: Duration,
    ) -> Option<Burst> {
        let (mad, is_unresponsive) = (mad_in(burst)?, link.is_unresponsive(now));
        let answer = match Message::from_mad(&mad) {
            Some(message) => {
                let (mra, transaction) = (mra(&message)?, mad.transaction.get());
                let name = (port, burst.header.slid, transaction);
                // An MRA for the first copy would hold up for a minute a REQ that a full backlog
                // then drops.
                let is_repeat = self.unread.has_or_adds(name, link.rings().read_position());
                is_repeat.then(|| mra.to_mad(transaction))?
            }
            None => is_unresponsive.then(|| self.sma.answer(port, mad))??,
        };
        Some(packet(reversed(&burst.header), &answer))
    }

    /// The MADs that end the connections of `port`.
    pub fn teardowns(&self, port: u8) -> impl Iterator<Item = Burst> {
        (self.connections.teardowns(port)).map(|(header, mad)| packet(header, &mad))
    }
}

#[inline]
fn mad_in(burst: &Burst) -> Option<Mad> {
    let is_whole = burst.is_mad() && !burst.header.damaged;
    is_whole.then(|| Mad::parse(&burst.payload.to_vec()))?
}

/// The header of an answer. A model fabric is one subnet, so it needs no GRH.
fn reversed(header: &Header) -> Header {
    Header {
        slid: header.dlid,
        dlid: header.slid,
        grh: None,
        ..*header
    }
}

fn packet(header: Header, mad: &Mad) -> Burst {
    Burst {
        header,
        ..Burst::of_mad(mad, header.slid, header.dlid)
    }
}
