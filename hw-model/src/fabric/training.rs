//! The time that a served card's link takes to come up. Other links take none.
//!
//! Drivers count on that time. Linux's `mlx4_ib` starts its ports long before it listens for their
//! events, so it never hears of one that goes active at once. On silicon the driver is far quicker
//! than the link. An emulated guest can be any amount slower, so here the link keeps to its pace.

use std::time::Duration;

use super::cables::PortId;
use super::network::Network;
use super::timers::Alarm;

const SHORTEST: Duration = Duration::from_millis(500);
/// For a host that never stops setting things up.
const LONGEST: Duration = Duration::from_secs(20);

impl Network {
    /// Whether the link on a cable can be up now, given whether it `is_training`: both ends offer
    /// one, and do not have it yet. If it cannot, an alarm has the cable looked at again.
    pub(super) fn has_trained(&mut self, ends: [PortId; 2], is_training: bool) -> bool {
        let (cable, now) = (ends[0].min(ends[1]), self.now);
        let hosts = ends
            .into_iter()
            .filter_map(|end| self.guest_is_ready_at(end));
        let ready = hosts.max().filter(|_| is_training);
        let Some(connector) = self.connector(cable) else {
            return true;
        };
        let since = connector.training_since.unwrap_or(now);
        let due = ready.map(|ready| ready.clamp(since + SHORTEST, since + LONGEST));
        let due = due.filter(|&due| now < due);
        connector.training_since = due.map(|_| since);
        self.timers.set(Alarm::Trained(cable), due);
        due.is_none()
    }

    /// `None` unless the port is a served card's.
    fn guest_is_ready_at(&self, end: PortId) -> Option<Duration> {
        let card = &self.nodes[self.card_at(end)?].card;
        card.has_guest.then(|| card.host_is_ready_at(SHORTEST))
    }
}
