//! The link between a client and the server, which stands for the cables of both of a card's ports.

use std::collections::VecDeque;
use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::link::IpcLink;
use super::record::{RecordHead, kind};
use crate::fabric::{Network, NodeId, PortId, PortStatus};
use crate::host::Payload;
use crate::link::Probe;

pub const PORTS: [u8; 2] = [1, 2];

pub struct Cable {
    pub link: IpcLink,
    /// The place of the proxy ports for the other process.
    pub place: usize,
    /// What the other process has been told of each port.
    sent_status: [PortStatus; 2],
    /// The records about peers that wait for room: their kinds, and the peers' serial numbers.
    peer_records: VecDeque<(u8, u32)>,
}

impl Cable {
    pub fn new(link: IpcLink, place: usize) -> Self {
        Self {
            link,
            place,
            sent_status: Default::default(),
            peer_records: VecDeque::new(),
        }
    }

    pub fn end(&self, port: u8) -> PortId {
        NodeId::Place(self.place).port(port)
    }

    /// Tells the other process of any change at this end. Returns whether it is now up to date.
    pub fn send_status(&mut self, network: &mut Network) -> bool {
        let mut is_sent = true;
        for (port, sent_status) in PORTS.into_iter().zip(&mut self.sent_status) {
            let status = network.status_towards(NodeId::Place(self.place).port(port));
            if status != *sent_status
                && self
                    .link
                    .send_control(kind::PORT_STATUS, port, status.as_bytes(), network.now)
            {
                *sent_status = status;
            }
            is_sent &= status == *sent_status;
        }
        is_sent
    }

    /// Takes a record that [`Self::send_status`] sent.
    pub fn receive_status(
        &mut self,
        network: &mut Network,
        head: &RecordHead,
        payload: &Payload,
    ) -> Option<()> {
        let status = PortStatus::read_from_bytes(&payload.to_vec()).ok()?;
        network.set_proxy_status(self.end(head.port), status);
        Some(())
    }

    /// Takes a probe that has come for this cable, by any link.
    pub fn take_probe(
        &self,
        network: &mut Network,
        head: &RecordHead,
        payload: &Payload,
    ) -> Option<()> {
        let probe = Probe::read_from_bytes(&payload.to_vec()).ok()?;
        network.ipc.probes.push((self.end(head.port), probe));
        Some(())
    }

    /// Sends a record about a peer, now or once there is room.
    pub fn queue_peer_record(&mut self, kind: u8, peer: u32, now: Duration) {
        // Only a faulty client repeats itself.
        if !self.peer_records.contains(&(kind, peer)) {
            self.peer_records.push_back((kind, peer));
        }
        self.send_peer_records(now);
    }

    pub fn send_peer_records(&mut self, now: Duration) {
        while let Some(&(kind, peer)) = self.peer_records.front()
            && self.link.send_control(kind, 0, peer.as_bytes(), now)
        {
            self.peer_records.pop_front();
        }
    }
}
