//! The PCI Express link between a card and its slot.

use std::fmt;

use uhca_fw_cmds::pci::{self, capability};

use super::{Pci, PcieSizes};
use crate::{Port, PortState, Result};

/// The millions of transfers a second of each generation.
const GENERATIONS: [u32; 6] = [2_500, 5_000, 8_000, 16_000, 32_000, 64_000];

/// The speed and width of a PCIe link. It shows as `8 GT/s x8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PcieRate {
    /// Millions of transfers a second on each lane.
    pub lane_mts: u32,
    /// Its lanes.
    pub lanes: u8,
}

/// A card's PCIe link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PcieLink {
    /// What the card and its slot agreed on.
    pub negotiated: PcieRate,
    /// The best that the card can do.
    pub possible: PcieRate,
    /// The sizes that the card runs with, if it is open.
    pub sizes: Option<PcieSizes>,
    /// Those that the host had set. Only root can put them back after a reset that loses them.
    pub host_sizes: Option<PcieSizes>,
}

impl PcieRate {
    pub(super) fn new(lane_mts: u32, lanes: u8) -> Option<Self> {
        (lane_mts > 0 && lanes > 0).then_some(Self { lane_mts, lanes })
    }

    /// The Mb/s that it carries each way after line coding, headers included.
    pub fn data_mbps(self) -> u64 {
        let (data, coded) = if self.lane_mts < GENERATIONS[2] {
            (8, 10)
        } else {
            (128, 130)
        };
        u64::from(self.lane_mts) * u64::from(self.lanes) * data / coded
    }
}

impl fmt::Display for PcieRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} GT/s x{}", f64::from(self.lane_mts) / 1e3, self.lanes)
    }
}

impl PcieLink {
    /// Whether a better slot would move more data: the link is slower than the card can go, and
    /// no faster than the fastest cable in `ports`. Without a cable, the first is enough.
    pub fn slot_is_ceiling(&self, ports: &[Port]) -> bool {
        let cabled = ports.iter().filter(|port| port.state != PortState::Down);
        let data_mbps = |port: &Port| u64::from(port.lanes) * u64::from(port.speed.data_mbps());
        let slot = self.negotiated.data_mbps();
        slot < self.possible.data_mbps()
            && cabled.map(data_mbps).max().is_none_or(|most| slot <= most)
    }
}

impl Pci {
    /// `None` if configuration space describes none.
    pub fn link(&self) -> Result<Option<PcieLink>> {
        let Some(express) = self.find_capability(capability::EXPRESS)? else {
            return Ok(None);
        };
        let rate = |register: u16| -> Result<Option<PcieRate>> {
            let link = pci::Link::from_bits(u16::from_le_bytes(self.config(express + register)?));
            let speed = GENERATIONS.get(usize::from(link.generation).wrapping_sub(1));
            Ok(speed.and_then(|&speed| PcieRate::new(speed, link.lanes)))
        };
        let rates = rate(capability::LINK_STATUS)?.zip(rate(capability::LINK_FEATURES)?);
        Ok(rates.map(|(negotiated, possible)| PcieLink {
            negotiated,
            possible,
            sizes: self.sizes.get().map(|sizes| sizes.card),
            host_sizes: self.sizes.get().map(|sizes| sizes.host),
        }))
    }
}
