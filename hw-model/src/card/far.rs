//! What a card does differently for a peer in another process: it waits for credits, it
//! acknowledges a message before it completes the receive, and it takes probes.

use uhca_fw_cmds::context::QpState;
use uhca_fw_cmds::cqe::{Cqe, Outcome};
use uhca_ib_wire::{Lid, Qpn};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Card, Chip};
use crate::transport::{Burst, Probe};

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

    /// Whether a QP has replies that it is yet to send.
    pub fn owes_replies(&mut self, qpn: u32) -> bool {
        self.is_bus_master() && self.with_qp(qpn, |qp, _| qp.responder.has_replies()) == Some(true)
    }

    pub fn take_echo(&mut self, echo: &Probe) {
        if self.is_bus_master() {
            self.with_qp(echo.destination, |qp, chip| qp.take_echo(chip, echo));
        }
    }

    /// Whether the QP1 of a port, counted from 1, is running and has no receive.
    pub fn lacks_mad_receive(&mut self, port: u8) -> bool {
        let first = self.volatile.special_qps[Qpn::GENERAL_SERVICES.get() as usize];
        let qpn = first
            .zip(port.checked_sub(1))
            .filter(|_| self.is_bus_master());
        let lacks = qpn.and_then(|(first, index)| {
            self.with_qp(first + u32::from(index), |qp, chip| {
                qp.context.state == QpState::RTS && qp.receive.available(chip) == 0
            })
        });
        lacks == Some(true)
    }

    pub fn release_receipt(&mut self) {
        if let Withholding::Holding(receipt) = std::mem::take(&mut self.chip.withholding) {
            self.with_qp(receipt.cqe.qpn, |_, chip| chip.issue(receipt));
        }
    }
}
