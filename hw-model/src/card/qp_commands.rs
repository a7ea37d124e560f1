//! The commands that move a QP through its states, QUERY_QP and CONF_SPECIAL_QP.

use uhca_fw_cmds::command::{QueryQp, Rst2Init, Rts2Sqd};
use uhca_fw_cmds::context::{OptParamMask, QpContext, QpState, QpTransition, Service};
use uhca_fw_cmds::hcr::{Hcr, Opcode, Status};
use uhca_fw_cmds::icm::Object;
use uhca_fw_cmds::wqe::UNIT_BYTES;
use uhca_fw_cmds::{Family, mlx4};
use uhca_ib_wire::Qpn;

use super::Card;
use super::receive_queue::ReceiveQueue;
use super::refusal::{Answer, Refusal, check_field, refuse};
use super::resources::{Timer, receive_entries};
use super::send_queue::SendQueue;
use super::transport::Qp;
use crate::rules::{Named, Rule};

/// The state that a transition starts from, and the one that it leads to.
fn states(opcode: Opcode) -> Option<(QpState, QpState)> {
    Some(match opcode {
        Opcode::INIT2INIT_QP => (QpState::INIT, QpState::INIT),
        Opcode::INIT2RTR_QP => (QpState::INIT, QpState::RTR),
        Opcode::RTR2RTS_QP => (QpState::RTR, QpState::RTS),
        Opcode::RTS2RTS_QP => (QpState::RTS, QpState::RTS),
        Opcode::RTS2SQD_QP => (QpState::RTS, QpState::DRAINING),
        Opcode::SQD2SQD_QP => (QpState::SQD, QpState::SQD),
        Opcode::SQD2RTS_QP => (QpState::SQD, QpState::RTS),
        Opcode::SQERR2RTS_QP => (QpState::SQE, QpState::RTS),
        _ => return None,
    })
}

impl Card {
    pub(super) fn dispatch_qp(&mut self, call: &Hcr) -> Answer<u64> {
        let (opcode, number) = (call.control.opcode, QpContext::number(call.modifier));
        if opcode == Opcode::QUERY_QP {
            return self.serve::<QueryQp>(call, |card, _, ()| card.query_qp(number));
        }
        if !matches!(opcode, Opcode::RST2INIT_QP | Opcode::TO_ERR_QP) && states(opcode).is_none() {
            let detail = format!("{:?}", call.control);
            return refuse(Status::BAD_OPCODE, Rule::UnknownCommand, detail);
        }
        // Every transition has the same mailbox.
        self.serve::<Rst2Init>(call, |card, modifier, transition| {
            let notify = modifier & Rts2Sqd::NOTIFY != 0;
            match (opcode, states(opcode)) {
                (Opcode::RST2INIT_QP, _) => card.rst2init_qp(number, transition.context),
                // TO_ERR_QP, which starts from any state.
                (_, None) => card
                    .with_qp(number, |qp, res| qp.fail(res))
                    .ok_or_else(in_reset),
                (_, Some((from, to))) => card.modify_qp(number, from, to, transition, notify),
            }
        })
    }

    pub(super) fn conf_special_qp(
        &mut self,
        kind: usize,
        first: u32,
        alignment: u32,
    ) -> Answer<()> {
        let usable = self.res.reserved(Object::Qp)..self.res.tables.capacity(Object::Qp);
        if first != 0 && !(first.is_multiple_of(alignment) && usable.contains(&first)) {
            let detail = format!("special QPs start on a multiple of {alignment} in {usable:?}");
            return refuse(Status::BAD_PARAMETER, Rule::ReservedObject, detail);
        }
        self.volatile.special_qps[kind] = Some(first).filter(|&first| first != 0);
        Ok(())
    }

    fn query_qp(&mut self, number: u32) -> Answer<QpTransition> {
        let context = self.with_qp(number, |qp, _| qp.snapshot());
        Ok(QpTransition {
            context: context.ok_or_else(in_reset)?,
            ..Default::default()
        })
    }

    fn rst2init_qp(&mut self, number: u32, context: QpContext) -> Answer<()> {
        let res = &mut self.res;
        let index = res.index(Object::Qp, number);
        if self.volatile.qps.get(index).is_some() {
            let detail = "the QP is not in reset";
            return refuse(Status::BAD_QP_STATE, Rule::ObjectState, detail);
        }
        res.check_available(Object::Qp, index, false)?;
        let special = (self.volatile.special_qps.iter())
            .position(|first| first.is_some_and(|first| number.wrapping_sub(first) < 2));
        let features = res.spec.limits.features;
        let offered = match context.service {
            Service::RC => features.rc,
            Service::UC => features.uc,
            Service::UD => features.ud,
            other => other == Service::MLX,
        };
        let service_ok = offered && special.is_some() == (context.service == Service::MLX);
        check_field(service_ok, "service", &context)?;
        check_field([0, number].contains(&context.number), "number", &context)?;
        let context = QpContext { number, ..context };
        res.check_queues(&context)?;
        res.count_users(&context, 1);
        res.guard_queue(Object::Qp, Named("QP", number));

        let (send_start, receive_start) = match res.family {
            Family::Mthca => (context.send_offset, context.receive_offset),
            Family::Mlx4 => {
                let stride = |log: u8| (UNIT_BYTES as u32) << log;
                let sends = (
                    1 << context.log_send_entries,
                    stride(context.log_send_stride),
                );
                let receive_stride = stride(context.log_receive_stride);
                mlx4::queue_offsets(sends, (receive_entries(&context), receive_stride))
            }
        };
        let send = SendQueue::new(res, &context, send_start);
        let receive = ReceiveQueue::new(res, &context, receive_start);
        res.memory.count_queue(send.ring.buffer, 1);
        let wire_qpn = Qpn::new(special.map_or(number, |kind| kind as u32));
        let qp = Qp::new(wire_qpn, context, send, receive);
        self.volatile.qps.insert(index, qp);
        Ok(())
    }

    fn modify_qp(
        &mut self,
        number: u32,
        from: QpState,
        to: QpState,
        transition: QpTransition,
        notify: bool,
    ) -> Answer<()> {
        let moved = self.with_qp(number, |qp, res| {
            let state = qp.context.state;
            if state != from && (state, from) != (QpState::DRAINING, QpState::SQD) {
                // The card changes these states by itself, so a correct driver can be surprised.
                let status = Status::BAD_QP_STATE;
                return match state {
                    QpState::ERROR | QpState::SQE => Err(Refusal::plain(status)),
                    _ => refuse(status, Rule::ObjectState, format!("the QP is in {state:?}")),
                };
            }
            let changes = &transition.changes;
            check_field(allows(from, to, changes), "changes", changes)?;
            let mut context = merge(qp.context, transition, from, to);
            context.state = if from == to { state } else { to };
            if to != QpState::INIT {
                res.check_connection(&context)?;
            }
            if to == QpState::RTR
                && let Some((start, bytes)) = res.responder_entries(&context)
            {
                res.guard(Named("QP", number), start, bytes);
            }
            qp.enter(res, context, from, notify);
            Ok(())
        });
        moved.ok_or_else(in_reset)?
    }

    /// TO_RST_QP, from any state but reset. Returns the QP's last context.
    pub(super) fn reset_qp(&mut self, modifier: u32) -> Answer<QpTransition> {
        let number = QpContext::number(modifier);
        let last = self.query_qp(number)?;
        let index = self.res.index(Object::Qp, number);
        if let Some(qp) = self.volatile.qps.remove(index) {
            self.res.cancel(qp.timer, Timer::Qp(qp.context.number));
            self.res.count_users(&qp.context, -1);
            self.res.memory.count_queue(qp.send.ring.buffer, -1);
            self.res.unguard_queue(Object::Qp, number);
            if let Some((start, _)) = self.res.responder_entries(&qp.context) {
                self.res.unguard(Named("QP", qp.context.number), start);
            }
        }
        Ok(last)
    }
}

/// The refusal for a QP in reset, which firmware knows nothing of, and takes only RST2INIT for.
fn in_reset() -> Refusal {
    let detail = "the QP is in reset";
    Refusal::broken(Status::BAD_QP_STATE, Rule::ObjectState, detail)
}

/// Whether the InfiniBand specification lets a transition make these changes, on some transport.
fn allows(from: QpState, to: QpState, changes: &OptParamMask) -> bool {
    let of_path = changes.port || changes.pkey_index || changes.route || changes.responder_depth;
    let of_requester =
        changes.timeout || changes.retries || changes.rnr_retries || changes.requester_depth;
    match (from, to) {
        (QpState::INIT, _) | (_, QpState::SQD) => true,
        (QpState::RTR, _) => !of_path,
        _ => !of_path && !of_requester,
    }
}

/// The old context, with what the transition requires and what its opt-param mask names.
fn merge(
    mut old: QpContext,
    QpTransition {
        changes,
        context: new,
        ..
    }: QpTransition,
    from: QpState,
    to: QpState,
) -> QpContext {
    macro_rules! take {
        ($($given:expr => $($($field:ident).+),+;)*) => {
            $(if $given { $(old.$($field).+ = new.$($field).+;)+ })*
        };
    }
    let OptParamMask { schedule, .. } = changes;
    take! {
        to == QpState::RTR => mtu, log_message_bytes, peer, receive_psn, route, schedule, responder_entries;
        from == QpState::RTR => send_psn, timeout, retries, rnr_retries;
        schedule => schedule, schedule_queue;
        changes.port => port;
        changes.pkey_index => pkey_index;
        changes.qkey => qkey;
        changes.counter => counter;
        changes.route => route;
        changes.timeout => timeout;
        changes.retries => retries;
        changes.rnr_retries => rnr_retries;
        changes.rnr_delay => rnr_delay;
        changes.requester_depth => log_requester_depth, may_request;
        changes.responder_depth => log_responder_depth;
        changes.serves_read => serves.read;
        changes.serves_write => serves.write;
        changes.serves_atomic => serves.atomic;
    }
    old
}
