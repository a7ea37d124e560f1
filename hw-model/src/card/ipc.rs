//! What a card does for a peer in another process ([`crate::ipc`]): it acknowledges a message
//! before it completes the receive, and it takes probes.

use uhca_fw_cmds::context::QpState;
use uhca_ib_wire::Qpn;

use super::Card;
use super::resources::DeferredCqe;
use crate::link::{Burst, Probe};

impl Card {
    /// Makes the receive CQE of the next burst wait for [`Self::write_deferred_cqe`].
    pub fn defer_receive_cqe(&mut self) {
        self.res.deferred_cqe = DeferredCqe::Armed;
    }

    /// Fills `burst` with the ACK for the deferred CQE, if it has one, and returns its port's index.
    pub fn ack_deferred_cqe(&mut self, burst: &mut Burst) -> Option<usize> {
        let DeferredCqe::Deferred(receive) = &self.res.deferred_cqe else {
            return None;
        };
        let port = self.with_qp(receive.cqe.qpn, |qp, res| {
            let ready = qp.responder.owes_no_data() && qp.respond(res, burst);
            ready.then_some(qp.port)
        })??;
        self.res.counters.packets_sent += 1;
        Some(port)
    }

    /// Whether a QP has replies that it is yet to send.
    pub fn owes_replies(&mut self, qpn: u32) -> bool {
        self.is_bus_master() && self.with_qp(qpn, |qp, _| qp.responder.has_replies()) == Some(true)
    }

    pub fn take_echo(&mut self, echo: &Probe) {
        if self.is_bus_master() {
            self.with_qp(echo.dest_qpn, |qp, res| qp.take_echo(res, echo));
        }
    }

    /// Whether the QP1 of a port, counted from 1, is running and has no receive.
    pub fn lacks_mad_receive(&mut self, port: u8) -> bool {
        let first = self.volatile.special_qps[Qpn::QP1.get() as usize];
        let qpn = first
            .zip(port.checked_sub(1))
            .filter(|_| self.is_bus_master());
        let lacks = qpn.and_then(|(first, index)| {
            self.with_qp(first + u32::from(index), |qp, res| {
                qp.context.state == QpState::RTS && qp.receive.available(res) == 0
            })
        });
        lacks == Some(true)
    }

    pub fn write_deferred_cqe(&mut self) {
        if let DeferredCqe::Deferred(receive) = std::mem::take(&mut self.res.deferred_cqe) {
            self.with_qp(receive.cqe.qpn, |_, res| res.complete_receive(receive));
        }
    }
}
