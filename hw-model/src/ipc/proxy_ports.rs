//! Proxy ports, which stand for the ports of another process in this one's network.

use uhca_ib_wire::mad::PortState;

use crate::fabric::{End, Face, Network, NodeId, Occupant, StandIn};
use crate::link::{Lids, Load};
use crate::port::{Port, Signal};

impl Network {
    /// Puts stand-ins in the first free place. They are off until they are given a face.
    pub fn seat_far(&mut self) -> Option<usize> {
        let place = self.take_place()?;
        let stand_in = || StandIn {
            port: Port::stand_in(),
            face: Face::default(),
            drops: 0,
        };
        self.places[place].stand_ins = vec![stand_in(), stand_in()];
        self.places[place].occupant = Some(Occupant::Far);
        Some(place)
    }

    /// Takes the stand-ins away, which to their neighbours is a pulled cable.
    pub fn unseat_far(&mut self, place: usize) {
        self.places[place].occupant = None;
        self.places[place].stand_ins.clear();
        self.vacant.insert(place);
        for port in 1..=2 {
            self.retrain(NodeId::Place(place).port(port));
        }
    }

    /// What the stand-in `at` sees at the other end of its cable.
    pub fn face_towards(&mut self, at: End) -> Face {
        let drops = self.stand_in(at).map_or(0, |stand_in| stand_in.drops);
        let socket = self.socket(at).copied().unwrap_or_default();
        let peer = socket.peer.filter(|_| !socket.pulled);
        let Some(port) = peer.and_then(|peer| self.port_mut(peer)) else {
            return Face {
                drops,
                ..Face::default()
            };
        };
        let (widths, speeds) = (port.offer()).map_or((0, 0), |offer| (offer.widths, offer.speeds));
        Face {
            widths,
            speeds,
            drops,
            lids: Lids::new(port.lid(), port.path_mask()),
        }
    }

    /// Whether the port at the other end of the cable of `at` is active.
    pub fn is_active_towards(&mut self, at: End) -> bool {
        let port = self.peer(at).and_then(|peer| self.port_mut(peer));
        port.is_some_and(|port| port.state() == PortState::Active)
    }

    /// Has the stand-in `at` show what the real port now does.
    pub fn set_face(&mut self, at: End, face: Face) {
        let Some(stand_in) = self.stand_in(at) else {
            return;
        };
        let Face { widths, speeds, .. } = face;
        let offer = (widths != 0).then_some(Signal { widths, speeds });
        let before = std::mem::replace(&mut stand_in.face, face);
        stand_in.port.mimic(offer);
        // Not through `StandIn::set_link`: the other end must not hear of its own drop.
        if before.drops != face.drops || offer.is_none() {
            stand_in.port.set_link(None);
        }
        self.retrain(at);
    }

    /// Counts at each of `hops` what has gone round them.
    pub fn count_along(&mut self, hops: &[[End; 2]], packets: u64, words: u64) {
        for &[entry, exit] in hops {
            if let Some(port) = self.port_mut(entry) {
                port.counters.add_received(packets, words);
            }
            if let Some(port) = self.port_mut(exit) {
                port.counters.add_sent(packets, words);
            }
        }
    }

    /// Whether every packet must come by, to be saved or spoilt.
    pub fn meddles(&self) -> bool {
        self.capture.is_some() || !self.links.are_clear()
    }

    /// Has the card that sent `load` to the stand-in `at` keep to the joined fabric's rate. Else
    /// it would fill the link to that fabric, where its acknowledgements and timers would wait.
    #[inline]
    pub fn keep_to_joined_rate(&mut self, at: End, load: Load) {
        if self.links.pacing().rate != 0
            && let Some(from) = self.peer(at)
        {
            self.links.pace(from, load, self.now);
            self.review_credit(from);
        }
    }
}
