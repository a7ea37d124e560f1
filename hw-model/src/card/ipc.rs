//! What a card does differently for a peer in another process: it waits for credits, it
//! acknowledges a message before it completes the receive, and it takes probes.

use uhca_fw_cmds::context::QpState;
use uhca_ib_wire::Qpn;
use zerocopy::{FromBytes, IntoBytes};

use super::Card;
use super::resources::Withholding;
use crate::link::{Burst, Probe};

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
