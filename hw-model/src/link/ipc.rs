//! What the links between processes ([`crate::ipc`]) carry or say besides bursts.

use std::time::Duration;

use uhca_ib_wire::Lid;
use uhca_ib_wire::transport::ack_timeout;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// An LMC has three bits.
const WIDEST_PATH_MASK: u16 = (1 << 7) - 1;

/// The LIDs of a port.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LidRange {
    base: u16,
    path_mask: u16,
}

impl LidRange {
    pub fn new(base: Lid, path_mask: u16) -> Self {
        let base = base.0;
        Self { base, path_mask }
    }

    #[inline]
    pub fn contains(self, lid: Lid) -> bool {
        (lid.0 ^ self.base) & !(self.path_mask & WIDEST_PATH_MASK) == 0
    }

    pub fn iter(self) -> impl Iterator<Item = Lid> {
        let mask = self.path_mask & WIDEST_PATH_MASK;
        (self.base & !mask..=self.base | mask).map(Lid)
    }
}

/// The destinations behind the links that are full.
pub enum FullLinks {
    Everywhere,
    Towards(Vec<LidRange>),
}

impl FullLinks {
    /// Whether data for `dlid` must wait. Data that may go anywhere must.
    pub fn blocks(&self, dlid: Option<Lid>) -> bool {
        match (self, dlid) {
            (Self::Towards(ports), Some(dlid)) if dlid.is_unicast() => {
                ports.iter().any(|lids| lids.contains(dlid))
            }
            _ => true,
        }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Probe {
    /// When the time-out came, on the requester's clock. It tells one time-out from the next.
    pub overdue_nanos: u64,
    pub src_qpn: u32,
    pub dest_qpn: u32,
    pub slid: u16,
    pub dlid: u16,
    pub timeout: u8,
    pub is_echo: u8,
    /// Not 0 if a link on its way has dropped data because a process was not running.
    pub is_waived: u8,
    pub spare: u8,
}

impl Probe {
    pub fn slid(&self) -> Lid {
        Lid(self.slid)
    }

    pub fn dlid(&self) -> Lid {
        Lid(self.dlid)
    }

    /// The requester's ACK time-out.
    pub fn timeout(&self) -> Duration {
        ack_timeout(self.timeout).unwrap_or(Duration::MAX)
    }

    pub fn is_echo(&self) -> bool {
        self.is_echo != 0
    }

    /// Exempts the retry that it leads to from `retry_cnt`.
    pub fn waive_retry(&mut self) {
        self.is_waived = 1;
    }

    /// The answer to a probe, which says that nothing is on its way to the requester.
    pub fn echo(self) -> Self {
        Self {
            src_qpn: self.dest_qpn,
            dest_qpn: self.src_qpn,
            slid: self.dlid,
            dlid: self.slid,
            is_echo: 1,
            ..self
        }
    }
}
