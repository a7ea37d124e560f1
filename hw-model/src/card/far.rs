//! What a card does differently for a peer in another process: it waits for credits, and it
//! acknowledges a message before it completes the receive.

use uhca_fw_cmds::cqe::{Cqe, Outcome};
use uhca_ib_wire::Lid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Card, Chip};
use crate::transport::Burst;

/// An LMC has three bits.
const WIDEST_PATH_MASK: u16 = (1 << 7) - 1;

/// The LIDs of a port.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Lids {
    base: u16,
    path_mask: u16,
}

impl Lids {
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

/// Where the links that are full lead.
pub enum Jam {
    Everywhere,
    Towards(Vec<Lids>),
}

impl Jam {
    /// Whether data for `dlid` must wait. What may go anywhere does.
    pub fn stops(&self, dlid: Option<Lid>) -> bool {
        match (self, dlid) {
            (Self::Towards(ports), Some(dlid)) if dlid.is_unicast() => {
                ports.iter().any(|lids| lids.contains(dlid))
            }
            _ => true,
        }
    }
}

/// The completion of a receive.
pub struct Receipt {
    pub cq: u32,
    pub cqe: Cqe,
    pub outcome: Outcome,
    pub solicited: bool,
}

#[derive(Default)]
pub enum Withholding {
    #[default]
    Off,
    Ready,
    Holding(Receipt),
}

impl Chip {
    /// Reports a receive that succeeded, now or at [`Card::release_receipt`].
    #[inline]
    pub fn issue(&mut self, receipt: Receipt) {
        if let Withholding::Ready = self.withholding {
            self.withholding = Withholding::Holding(receipt);
        } else {
            self.complete(receipt.cq, receipt.cqe, receipt.outcome, receipt.solicited);
        }
    }
}

impl Card {
    /// Has the completion that the next burst causes wait for [`Self::release_receipt`].
    pub fn withhold_receipt(&mut self) {
        self.chip.withholding = Withholding::Ready;
    }

    /// Fills `burst` with the ACK for that completion, if it has one, and returns its port's index.
    pub fn acknowledge_receipt(&mut self, burst: &mut Burst) -> Option<usize> {
        let Withholding::Holding(receipt) = &self.chip.withholding else {
            return None;
        };
        let port = self.with_qp(receipt.cqe.qpn, |qp, chip| {
            let ready = qp.responder.owes_no_data() && qp.respond(chip, burst);
            ready.then_some(qp.port)
        })??;
        self.chip.counters.packets_sent += 1;
        Some(port)
    }

    pub fn release_receipt(&mut self) {
        if let Withholding::Holding(receipt) = std::mem::take(&mut self.chip.withholding) {
            self.with_qp(receipt.cqe.qpn, |_, chip| chip.issue(receipt));
        }
    }
}
