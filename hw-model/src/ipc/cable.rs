//! The link between a member and the hub, which stands for the cables of both of a card's ports.

use std::collections::VecDeque;
use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::link::Link;
use super::record::{Head, kind};
use crate::fabric::{End, Face, Network, NodeId};
use crate::host::Payload;
use crate::link::Probe;

pub const PORTS: [u8; 2] = [1, 2];

pub struct Cable {
    pub link: Link,
    /// Where the stand-ins for the other process's ports are.
    pub place: usize,
    /// What the other process has been told of each port.
    shown: [Face; 2],
    /// The records about peers that wait for room: their kinds, and the peers' serial numbers.
    posted: VecDeque<(u8, u32)>,
}

impl Cable {
    pub fn new(link: Link, place: usize) -> Self {
        Self {
            link,
            place,
            shown: Default::default(),
            posted: VecDeque::new(),
        }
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

    /// Takes a probe that has come for this cable, by any link.
    pub fn take_probe(&self, network: &mut Network, head: &Head, payload: &Payload) -> Option<()> {
        let probe = Probe::read_from_bytes(&payload.to_vec()).ok()?;
        network.far.probes.push((self.end(head.port), probe));
        Some(())
    }

    /// Sends a record about a peer, now or once there is room.
    pub fn post(&mut self, kind: u8, peer: u32, now: Duration) {
        // Only a member that talks nonsense repeats itself.
        if !self.posted.contains(&(kind, peer)) {
            self.posted.push_back((kind, peer));
        }
        self.send_posted(now);
    }

    pub fn send_posted(&mut self, now: Duration) {
        while let Some(&(kind, peer)) = self.posted.front()
            && self.link.tell(kind, 0, peer.as_bytes(), now)
        {
            self.posted.pop_front();
        }
    }
}
