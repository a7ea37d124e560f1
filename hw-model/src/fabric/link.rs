//! Links that lose, repeat, reorder, delay and corrupt packets, from a seed, or that are slow.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use super::cables::End;
use crate::transport::Burst;

/// Packets that the links can hold. More are dropped, as a switch drops them past their lifetime.
const CAPACITY: usize = 1 << 14;
/// How long a reordered packet is overtaken for.
const OVERTAKING: Duration = Duration::from_micros(5);

/// What a packet has past the words that counters count.
const VCRC_BYTES: u64 = 2;

/// What goes wrong on a fabric's links. Each chance is per packet, from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LinkFaults {
    /// On a stepped fabric, the same seed gives the same faults.
    pub seed: u64,
    /// The chance that a packet is lost.
    pub drop: f64,
    /// The chance that it arrives twice.
    pub duplicate: f64,
    /// The chance that the packets just after it overtake it.
    pub reorder: f64,
    /// The chance that it is damaged, so that its CRC fails and the receiving port drops it.
    pub corrupt: f64,
    /// How long every packet takes.
    pub delay: Duration,
    /// The bits a second that each link carries each way, headers and CRCs included. Packets wait
    /// their turn, before the delay. With 0 they take no time.
    pub rate: u64,
}

/// The links of a fabric that has faults. Packets here own their bytes.
pub struct LossyLinks {
    faults: LinkFaults,
    random: Rng,
    /// Whether `faults` has none.
    faultless: bool,
    /// Each with the port that it is to reach: by time of arrival, then by order of sending.
    in_flight: BTreeMap<(Duration, u64), (End, Burst)>,
    sent: u64,
    /// When each port that is sent to has had all that is on its way, but for the delay.
    busy_until: Vec<(End, Duration)>,
}

impl Default for LossyLinks {
    fn default() -> Self {
        Self {
            faults: LinkFaults::default(),
            random: Rng::with_seed(0),
            faultless: true,
            in_flight: BTreeMap::new(),
            sent: 0,
            busy_until: Vec::new(),
        }
    }
}

impl LossyLinks {
    pub fn set(&mut self, faults: LinkFaults) {
        (self.faults, self.random) = (faults, Rng::with_seed(faults.seed));
        self.faultless = LinkFaults { seed: 0, ..faults } == LinkFaults::default();
    }

    /// Whether a burst can go straight to its card: nothing can happen to it, or be ahead of it.
    #[inline]
    pub fn are_clear(&self) -> bool {
        self.faultless && self.in_flight.is_empty()
    }

    /// Starts one packet on its way to the port `to`. Returns whether it will get there.
    pub fn carry(&mut self, to: End, mut packet: Burst, now: Duration) -> bool {
        let faults = self.faults;
        if self.happens(faults.drop) || self.in_flight.len() >= CAPACITY {
            return false;
        }
        packet.header.damaged |= self.happens(faults.corrupt);
        let now = self.queue(to, &packet, now);
        let copy = self.happens(faults.duplicate).then(|| packet.clone());
        for packet in [Some(packet), copy].into_iter().flatten() {
            let overtaken = if self.happens(faults.reorder) {
                OVERTAKING.mul_f64(self.random.f64())
            } else {
                Duration::ZERO
            };
            let arrival = now.saturating_add(faults.delay).saturating_add(overtaken);
            self.sent += 1;
            self.in_flight.insert((arrival, self.sent), (to, packet));
        }
        true
    }

    /// When the last bit of `packet` has left.
    fn queue(&mut self, to: End, packet: &Burst, now: Duration) -> Duration {
        if self.faults.rate == 0 {
            return now;
        }
        let known = self.busy_until.iter().position(|(end, _)| *end == to);
        let (_, until) = match known {
            Some(place) => &mut self.busy_until[place],
            None => self.busy_until.push_mut((to, now)),
        };
        let bits = 8 * (4 * packet.load().words + VCRC_BYTES);
        *until = now.max(*until) + Duration::from_secs_f64(bits as f64 / self.faults.rate as f64);
        *until
    }

    fn happens(&mut self, chance: f64) -> bool {
        self.random.f64() < chance
    }

    pub fn next_arrival(&self) -> Option<Duration> {
        self.in_flight.first_key_value().map(|((time, _), _)| *time)
    }

    pub fn arrived(&mut self, now: Duration) -> Option<(End, Burst)> {
        self.in_flight
            .first_entry()
            .filter(|entry| entry.key().0 <= now)
            .map(|entry| entry.remove())
    }
}
