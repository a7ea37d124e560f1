//! What [`crate::ipc`] needs of a port: to be the proxy of one in another process, and to say
//! beforehand what it would let through.

use uhca_fw_cmds::port::PortLimits;
use uhca_ib_wire::mad::PortState;
use uhca_ib_wire::{Guid, Mtu, Pkey};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{LinkMode, Port};
use crate::link::{Header, WireSize};

const SL_COUNT: u8 = 16;

/// Data packets that are sure to pass a port, or a row of them.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct PacketFilter {
    largest: u16,
    /// A bit for each SL.
    sls: u16,
    /// Not 0 if partitions are enforced, and so only the default P_Key is known to pass.
    partitioned: u16,
}

impl PacketFilter {
    pub const CLEAR: Self = Self {
        largest: u16::MAX,
        sls: u16::MAX,
        partitioned: 0,
    };

    pub fn and(self, other: Self) -> Self {
        Self {
            largest: self.largest.min(other.largest),
            sls: self.sls & other.sls,
            partitioned: self.partitioned | other.partitioned,
        }
    }

    #[inline]
    pub fn admits(self, header: &Header, size: WireSize) -> bool {
        size.largest <= self.largest.into()
            && self.sls >> (header.sl % SL_COUNT) & 1 != 0
            && (self.partitioned == 0 || header.pkey == Pkey::DEFAULT)
    }
}

impl Port {
    /// A proxy port, which only trains. The real port filters and counts the packets.
    pub fn proxy() -> Self {
        let limits = PortLimits {
            max_mtu: Mtu::B4096.code(),
            lanes: 1,
            ..Default::default()
        };
        Self::new(Guid::default(), limits, 1, 0)
    }

    /// Makes a proxy port offer what the real port does.
    pub fn mirror_offer(&mut self, offer: Option<LinkMode>) {
        self.start(offer.is_some());
        if let Some(LinkMode { widths, speeds }) = offer {
            self.info.widths_enabled = widths;
            self.enable_speeds(speeds);
        }
    }

    /// Makes a proxy port let everything through, if it has a link.
    pub fn pass_all(&mut self) {
        if self.linked {
            (self.state, self.mtu) = (PortState::Active, Mtu::B4096);
        }
    }

    pub fn path_mask(&self) -> u16 {
        self.path_mask
    }

    /// What [`Self::may_receive`] would pass, with no other effect.
    pub fn ingress_filter(&self) -> Option<PacketFilter> {
        self.filter(self.enforces_inbound)
    }

    /// What [`Self::may_transmit`] would pass.
    pub fn egress_filter(&self, entry: u8) -> Option<PacketFilter> {
        let sls = (0..SL_COUNT).filter(|&sl| self.tables.has_data_vl(entry, sl));
        Some(PacketFilter {
            largest: self.mtu.bytes() as u16,
            sls: sls.map(|sl| 1 << sl).sum(),
            ..(self.filter(self.enforces_outbound)).filter(|_| self.has_credits)?
        })
    }

    fn filter(&self, enforces: bool) -> Option<PacketFilter> {
        let shut = enforces && self.tables.pkey_index(Pkey::DEFAULT).is_none();
        (self.state == PortState::Active && !shut).then_some(PacketFilter {
            partitioned: enforces.into(),
            ..PacketFilter::CLEAR
        })
    }
}
