//! The receive that an arriving message uses: taking, filling and completing it.

use uhca_fw_cmds::cqe::{Arrival, Cqe, Outcome, Syndrome};
use uhca_ib_wire::Qpn;

use super::Qp;
use super::responder::Rejection;
use crate::card::receive_queue::Receive;
use crate::card::resources::{MessagePart, ReceiveCqe, Resources, receive_entries};
use crate::host::Payload;
use crate::link::Header;

impl Qp {
    /// The receive for the arriving message, taken from the queue if it has none yet.
    pub(super) fn current_receive(&mut self, res: &mut Resources) -> Result<&Receive, Rejection> {
        if self.responder.receive.is_none()
            && let Err(denied) = self.receive.take(res, &mut self.responder.receive)
        {
            self.fail_on_ring_error(res, denied);
            return Err(Rejection::Fatal);
        }
        self.responder.receive.as_ref().ok_or(Rejection::Rnr)
    }

    /// Takes the next receive for no message, unless one is in use. Returns its id for a CQE.
    pub fn discard_receive(&mut self, res: &mut Resources) -> Option<u32> {
        let mut next = None;
        if self.responder.receive.is_none() {
            self.receive.take(res, &mut next).ok()?;
        }
        next.map(|receive| receive.id)
    }

    pub(super) fn store_in_receive(
        &mut self,
        res: &mut Resources,
        offset: u32,
        payload: &Payload,
        last: bool,
    ) -> Result<(), Rejection> {
        let mut carry = self.responder.carry;
        let receive = self.current_receive(res)?;
        if u64::from(offset) + u64::from(payload.len()) > receive.room() {
            return Err(Rejection::Receive(Syndrome::LOCAL_LENGTH));
        }
        let part = MessagePart {
            payload,
            offset,
            last,
            carry: &mut carry,
        };
        let stored = res.scatter(&receive.sges, receive.pd, part);
        self.responder.carry = carry;
        stored.map_err(|_| Rejection::Receive(Syndrome::LOCAL_PROTECTION))
    }

    pub(super) fn complete_receive(
        &mut self,
        res: &mut Resources,
        header: &Header,
        arrival: Arrival,
        bytes: u32,
        source_qpn: u32,
    ) {
        let Some(receive) = self.responder.receive.take() else {
            return;
        };
        let port = &res.ports[self.port];
        // QP1 belongs to every partition of its port.
        let pkey_index = match self.wire_qpn {
            Qpn::QP1 => port.tables.pkey_index(header.pkey).unwrap_or_default(),
            _ => self.context.pkey_index,
        };
        let cqe = Cqe {
            qpn: self.context.number,
            wqe: receive.id,
            bytes,
            path_bits: port.path_bits(header.dlid),
            immediate: header
                .immediate
                .or(header.invalidate)
                .unwrap_or(Cqe::pkey_in_immediate(res.family, pkey_index)),
            source_qpn,
            slid: header.slid.0,
            level: header.sl,
            global: header.grh.is_some(),
            ..Default::default()
        };
        res.complete_receive(ReceiveCqe {
            cq: self.context.receive_cq,
            cqe,
            outcome: Outcome::Received(arrival),
            solicited: header.solicited,
        });
    }

    /// Ends the receive in use with an error, which fails the QP.
    pub(super) fn fail_receive(&mut self, res: &mut Resources, syndrome: Syndrome) {
        if let Some(receive) = self.responder.receive.take() {
            res.complete_in_error(&self.context, receive.id, false, syndrome);
        }
        self.fail(res);
    }

    /// Flushes the QP's receives, and returns whether it had any. An SRQ's stay, for the other QPs.
    pub(super) fn flush_receives(&mut self, res: &mut Resources) -> bool {
        let mut takes = 0..receive_entries(&self.context);
        let (current, mut flushed) = (&mut self.responder.receive, false);
        while (current.is_some()
            || takes.next().is_some() && self.receive.take(res, current).is_ok())
            && let Some(receive) = current.take()
        {
            res.complete_in_error(&self.context, receive.id, false, Syndrome::FLUSHED);
            flushed = true;
        }
        flushed
    }
}
