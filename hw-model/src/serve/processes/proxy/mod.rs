//! What the hub says in the name of a member that is stopped or gone.
//!
//! On Linux a port's SMA and connection manager are in the kernel, which answers while a program is
//! stopped, and ends its connections when it dies. A member has both in its own process. All of its
//! MADs cross the hub, which so learns enough to take the kernel's part.

mod connections;
mod farewells;
mod sma;

use uhca_ib_wire::cm::Message;
use uhca_ib_wire::mad::Mad;

use crate::transport::{Burst, Header};
use connections::Connections;
pub use farewells::Farewells;
use sma::Sma;

#[derive(Default)]
pub struct Proxy {
    connections: Connections,
    sma: Sma,
}

impl Proxy {
    /// Learns from a burst that the member has sent from `port`.
    #[inline]
    pub fn note_sent(&mut self, port: u8, burst: &Burst) {
        if let Some(mad) = mad_in(burst) {
            self.sma.note(port, &mad);
            if let Some(message) = Message::from_mad(&mad) {
                (self.connections).note_sent(port, &burst.header, &mad, &message);
            }
        }
    }

    /// Learns from a burst that has reached the member's `port`.
    pub fn note_received(&mut self, port: u8, burst: &Burst) {
        if let Some(mad) = mad_in(burst)
            && let Some(message) = Message::from_mad(&mad)
        {
            (self.connections).note_received(port, &reversed(&burst.header), &mad, &message);
        }
    }

    /// The answer to a burst that the member is not there to read, if a kernel would give one.
    pub fn answer(&self, port: u8, burst: &Burst) -> Option<Burst> {
        let mad = mad_in(burst)?;
        let answer = match Message::from_mad(&mad) {
            Some(message) => connections::receipt(&message)?.to_mad(mad.transaction.get()),
            None => self.sma.answer(port, mad)?,
        };
        Some(packet(reversed(&burst.header), &answer))
    }

    /// The MADs that end the connections of `port`.
    pub fn farewells(&self, port: u8) -> impl Iterator<Item = Burst> {
        (self.connections.farewells(port)).map(|(header, mad)| packet(header, &mad))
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
