//! The link between a member and the hub, which stands for the cables of both of a card's ports.

use zerocopy::{FromBytes, IntoBytes};

use super::link::Link;
use super::record::{Head, kind};
use crate::fabric::{End, Face, Network, NodeId};
use crate::transport::Payload;

pub const PORTS: [u8; 2] = [1, 2];

pub struct Cable {
    pub link: Link,
    /// Where the stand-ins for the other process's ports are.
    pub place: usize,
    /// What the other process has been told of each port.
    shown: [Face; 2],
}

impl Cable {
    pub fn new(link: Link, place: usize) -> Self {
        let shown = Default::default();
        Self { link, place, shown }
    }

    pub fn end(&self, port: u8) -> End {
        NodeId::Place(self.place).port(port)
    }

    /// Tells the other process of any change at this end. Returns whether it is now up to date.
    pub fn show(&mut self, network: &mut Network) -> bool {
        let mut told = true;
        for (port, shown) in PORTS.into_iter().zip(&mut self.shown) {
            let face = network.face_towards(NodeId::Place(self.place).port(port));
            if face != *shown
                && self
                    .link
                    .tell(kind::FACE, port, face.as_bytes(), network.now)
            {
                *shown = face;
            }
            told &= face == *shown;
        }
        told
    }

    /// Takes a record that [`Self::show`] sent.
    pub fn see(&mut self, network: &mut Network, head: &Head, payload: &Payload) -> Option<()> {
        let face = Face::read_from_bytes(&payload.to_vec()).ok()?;
        network.set_face(self.end(head.port), face);
        Some(())
    }
}
