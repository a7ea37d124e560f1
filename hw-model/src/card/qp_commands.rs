//! The commands that move a QP through its states.

use uhca_fw_cmds::command::{QueryQp, Rst2Init, Rts2Sqd};
use uhca_fw_cmds::context::{Changes, QpContext, QpState, QpTransition, Service};
use uhca_fw_cmds::hcr::{Hcr, Opcode, Status};
use uhca_fw_cmds::icm::Object;
use uhca_fw_cmds::wqe::UNIT_BYTES;
use uhca_fw_cmds::{Family, mlx4};
use uhca_ib_wire::Qpn;

use super::Card;
use super::receive_queue::ReceiveQueue;
use super::refusal::{Answer, Refusal};
use super::resources::Timer;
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
            return Err(Refusal::broken(
                Status::BAD_OPCODE,
                Rule::UnknownCommand,
                format!("{:?}", call.control),
            ));
        }
        // Every transition has the same mailbox.
        self.serve::<Rst2Init>(call, |card, modifier, transition| {
            match (opcode, states(opcode)) {
                (Opcode::RST2INIT_QP, _) => card.create_qp(number, transition.context),
                // TO_ERR_QP, which starts from any state.
                (_, None) => card
                    .with_qp(number, |qp, chip| qp.fail(chip))
                    .ok_or_else(in_reset),
                (_, Some((from, to))) => card.move_qp(
                    number,
                    from,
                    to,
                    transition,
                    modifier & Rts2Sqd::NOTIFY != 0,
                ),
            }
        })
    }

    pub(super) fn place_special_qps(
        &mut self,
        kind: usize,
        first: u32,
        alignment: u32,
    ) -> Answer<()> {
        let usable = self.chip.reserved(Object::Qp)..self.chip.tables.capacity(Object::Qp);
        if first != 0 && !(first.is_multiple_of(alignment) && usable.contains(&first)) {
            let detail = format!("special QPs start on a multiple of {alignment} in {usable:?}");
            return Err(Refusal::broken(
                Status::BAD_PARAMETER,
                Rule::ReservedObject,
                detail,
            ));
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

    fn create_qp(&mut self, number: u32, context: QpContext) -> Answer<()> {
        let chip = &mut self.chip;
        let index = chip.index(Object::Qp, number);
        if self.volatile.qps.contains_key(&index) {
            return Err(Refusal::broken(
                Status::BAD_QP_STATE,
                Rule::ObjectState,
                "the QP is not in reset",
            ));
        }
        chip.claim(Object::Qp, index, false)?;
        let special = (self.volatile.special_qps.iter())
            .position(|first| first.is_some_and(|first| number.wrapping_sub(first) < 2));
        let features = chip.spec.limits.features;
        let offered = match context.service {
            Service::RC => features.rc,
            Service::UC => features.uc,
            Service::UD => features.ud,
            other => other == Service::MLX,
        };
        Refusal::unless_context(
            offered && special.is_some() == (context.service == Service::MLX),
            "service",
            &context,
        )?;
        Refusal::unless_context([0, number].contains(&context.number), "number", &context)?;
        let context = QpContext { number, ..context };
        chip.check_queues(&context)?;
        chip.count_users(&context, 1);
        chip.hold_queue(Object::Qp, Named("QP", number));

        let (send_start, receive_start) = match chip.family {
            Family::Mthca => (context.send_offset, context.receive_offset),
            Family::Mlx4 => {
                let stride = |log: u8| (UNIT_BYTES as u32) << log;
                let receives = if context.uses_srq {
                    0
                } else {
                    1 << context.log_receive_entries
                };
                mlx4::queue_offsets(
                    (
                        1 << context.log_send_entries,
                        stride(context.log_send_stride),
                    ),
                    (receives, stride(context.log_receive_stride)),
                )
            }
        };
        let (send, receive) = (
            SendQueue::new(chip, &context, send_start),
            ReceiveQueue::new(chip, &context, receive_start),
        );
        chip.memory.count_queue(send.ring.buffer, 1);
        let qp = Qp::new(
            Qpn::new(special.map_or(number, |kind| kind as u32)),
            QpContext {
                state: QpState::INIT,
                ..context
            },
            send,
            receive,
        );
        self.volatile.qps.insert(index, Box::new(qp));
        Ok(())
    }

    fn move_qp(
        &mut self,
        number: u32,
        from: QpState,
        to: QpState,
        transition: QpTransition,
        notify: bool,
    ) -> Answer<()> {
        let moved = self.with_qp(number, |qp, chip| {
            let state = qp.context.state;
            if state != from && (state, from) != (QpState::DRAINING, QpState::SQD) {
                // The card changes these states by itself, so a correct driver can be surprised.
                let status = Status::BAD_QP_STATE;
                return Err(match state {
                    QpState::ERROR | QpState::SQE => Refusal::plain(status),
                    _ => Refusal::broken(
                        status,
                        Rule::ObjectState,
                        format!("the QP is in {state:?}"),
                    ),
                });
            }
            let changes = &transition.changes;
            Refusal::unless_context(allows(from, to, changes), "changes", changes)?;
            let mut context = merge(qp.context, transition, from, to);
            context.state = if from == to { state } else { to };
            if to != QpState::INIT {
                chip.check_connection(&context)?;
            }
            if to == QpState::RTR
                && let Some((start, bytes)) = chip.responder_entries(&context)
            {
                chip.hold(Named("QP", number), start, bytes);
            }
            qp.enter(chip, context, from, notify);
            Ok(())
        });
        moved.ok_or_else(in_reset)?
    }

    /// Forgets a QP, from any state but reset. Returns its last context.
    pub(super) fn reset_qp(&mut self, modifier: u32) -> Answer<QpTransition> {
        let number = QpContext::number(modifier);
        let last = self.query_qp(number)?;
        if let Some(qp) = self
            .volatile
            .qps
            .remove(&self.chip.index(Object::Qp, number))
        {
            self.chip.cancel(qp.timer, Timer::Qp(qp.context.number));
            self.chip.count_users(&qp.context, -1);
            self.chip.memory.count_queue(qp.send.ring.buffer, -1);
            self.chip.let_go_of_queue(Object::Qp, number);
            if let Some((start, _)) = self.chip.responder_entries(&qp.context) {
                self.chip.let_go(Named("QP", qp.context.number), start);
            }
        }
        Ok(last)
    }
}

/// Firmware knows nothing of a QP in reset, and takes only RST2INIT for it.
fn in_reset() -> Refusal {
    Refusal::broken(
        Status::BAD_QP_STATE,
        Rule::ObjectState,
        "the QP is in reset",
    )
}

/// Whether the InfiniBand specification lets a transition make these changes, on some transport.
fn allows(from: QpState, to: QpState, changes: &Changes) -> bool {
    let of_path = changes.port || changes.pkey_index || changes.route || changes.responder_depth;
    let of_requester =
        changes.timeout || changes.retries || changes.rnr_retries || changes.requester_depth;
    match (from, to) {
        (QpState::INIT, _) | (_, QpState::SQD) => true,
        (QpState::RTR, _) => !of_path,
        _ => !of_path && !of_requester,
    }
}

/// The old context, with what the transition requires and the options that it has a bit for.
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
    let Changes { schedule, .. } = changes;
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
