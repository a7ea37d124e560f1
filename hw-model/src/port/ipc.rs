//! What links to other processes need of a port: to stand in for one there, and to say beforehand
//! what it would let through.

use uhca_fw_cmds::port::PortLimits;
use uhca_ib_wire::mad::PortState;
use uhca_ib_wire::{Guid, Mtu, Pkey};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Port, Signal};
use crate::link::{Header, Load};

const LEVELS: u8 = 16;

/// Data packets that are sure to pass a port, or a row of them.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Passage {
    largest: u16,
    /// A bit for each service level.
    levels: u16,
    /// Not 0 if partitions are enforced, and so only the default P_Key is known to pass.
    partitioned: u16,
}

impl Passage {
    pub const CLEAR: Self = Self {
        largest: u16::MAX,
        levels: u16::MAX,
        partitioned: 0,
    };

    pub fn and(self, other: Self) -> Self {
        Self {
            largest: self.largest.min(other.largest),
            levels: self.levels & other.levels,
            partitioned: self.partitioned | other.partitioned,
        }
    }

    #[inline]
    pub fn admits(self, header: &Header, load: Load) -> bool {
        load.largest <= self.largest.into()
            && self.levels >> (header.sl % LEVELS) & 1 != 0
            && (self.partitioned == 0 || header.pkey == Pkey::DEFAULT)
    }
}

impl Port {
    /// A port that only trains. The one in the other process judges and counts the packets.
    pub fn stand_in() -> Self {
        let limits = PortLimits {
            max_mtu: Mtu::B4096.code(),
            lanes: 1,
            ..Default::default()
        };
        Self::new(Guid::default(), limits, 1, 0)
    }

    /// Has a stand-in offer what the real port does.
    pub fn mimic(&mut self, offer: Option<Signal>) {
        self.start(offer.is_some());
        if let Some(Signal { widths, speeds }) = offer {
            self.info.widths_enabled = widths;
            self.enable_speeds(speeds);
        }
    }

    /// Has a stand-in let everything through, if it has a link.
    pub fn stand_aside(&mut self) {
        if self.linked {
            (self.state, self.mtu) = (PortState::Active, Mtu::B4096);
        }
    }

    pub fn path_mask(&self) -> u16 {
        self.path_mask
    }

    /// What [`Self::lets_in`] would pass, with no other effect.
    pub fn passage_in(&self) -> Option<Passage> {
        self.passage(self.enforces_inbound)
    }

    /// What [`Self::lets_out`] would pass.
    pub fn passage_out(&self, entry: u8) -> Option<Passage> {
        let levels = (0..LEVELS).filter(|&sl| self.tables.has_lane(entry, sl));
        Some(Passage {
            largest: self.mtu.bytes() as u16,
            levels: levels.map(|sl| 1 << sl).sum(),
            ..(self.passage(self.enforces_outbound)).filter(|_| self.has_credits)?
        })
    }

    fn passage(&self, enforces: bool) -> Option<Passage> {
        let shut = enforces && self.tables.pkey_index(Pkey::DEFAULT).is_none();
        (self.state == PortState::Active && !shut).then_some(Passage {
            partitioned: enforces.into(),
            ..Passage::CLEAR
        })
    }
}
