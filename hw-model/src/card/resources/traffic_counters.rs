//! mlx4's counters of traffic, each for the QPs whose contexts name it.

use rustc_hash::FxHashMap;
use uhca_fw_cmds::command::QueryTraffic;
use uhca_fw_cmds::mlx4::TrafficCounts;

use super::Resources;
use crate::card::refusal::{Answer, check_field};
use crate::link::WireSize;

/// The counters, by index. Bytes are counted as a port counts them, which is a guess.
#[derive(Default)]
pub struct TrafficCounters(FxHashMap<u8, TrafficCounts>);

impl Resources {
    /// Adds to a counter, for a card whose INIT_HCA has asked for them. The last one stays at zero.
    #[inline(never)]
    pub fn count_traffic(&mut self, counter: u8, sent: bool, size: WireSize) {
        if u32::from(counter) + 1 >= self.spec.limits.counters {
            return;
        }
        let counts = self.traffic.0.entry(counter).or_default();
        let (packets, bytes) = match sent {
            true => (&mut counts.sent_packets, &mut counts.sent_bytes),
            false => (&mut counts.received_packets, &mut counts.received_bytes),
        };
        *packets += size.packets;
        *bytes += size.words * size_of::<u32>() as u64;
    }

    pub fn query_traffic(&mut self, modifier: u32) -> Answer<TrafficCounts> {
        let index = modifier & !QueryTraffic::CLEAR;
        let exists = self.tables.counters && index < self.spec.limits.counters;
        check_field(exists, "counter", &index)?;
        let counts = match modifier & QueryTraffic::CLEAR {
            0 => self.traffic.0.get(&(index as u8)).copied(),
            _ => self.traffic.0.remove(&(index as u8)),
        };
        Ok(counts.unwrap_or_default())
    }
}
