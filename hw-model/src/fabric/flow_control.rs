//! Flow control on links that have a rate or a delay: a sender waits for its cable.

use super::cables::{End, index_of};
use super::forward::Origin;
use super::lossy_links::{Credit, Crossing};
use super::network::Network;
use super::timers::Alarm;
use crate::link::Train;

impl Network {
    /// Stops or resumes the data of whoever sends from a port, as its cable has room. Returns
    /// whether it may send.
    pub fn review_credit(&mut self, from: End) -> bool {
        let credit = self.links.credit(from, self.now);
        if let Credit::At(time) = credit {
            self.timers.set(Alarm::Credit(from), Some(time));
        }
        let may_send = credit == Credit::Now;
        if let Some(card) = self.card_at(from) {
            self.nodes[card].card.pause(index_of(from.port), !may_send);
        }
        may_send
    }

    /// The cable of a port that was waiting may have room again.
    pub(super) fn return_credit(&mut self, from: End) {
        if self.review_credit(from) {
            match self.card_at(from) {
                Some(card) => self.with_card(card, |_| ()),
                None => self.far.has_credit = true,
            }
        }
    }

    /// Hands on one packet that has crossed its cable. Returns whether there was one.
    #[cold]
    pub(super) fn deliver_arrival(&mut self) -> bool {
        let jam = self.far.outside.as_ref().and_then(|outside| outside.jam());
        let Some(Crossing { from, to, packet }) = self.links.arrived(self.now, jam.as_ref()) else {
            return false;
        };
        self.arrive(to, &Train::of(&packet), Origin::Card);
        while let Some(probe) = self.links.arrived_probe(from) {
            self.route_probe(from, probe);
        }
        self.return_credit(from);
        true
    }
}
