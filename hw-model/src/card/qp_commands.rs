//! The commands that move a QP through its states.

use uhca_fw_cmds::command::{QueryQp, Rst2Init, Rts2Sqd};
use uhca_fw_cmds::context::{Changes, PageTable, QpContext, QpState, QpTransition, Route, Service};
use uhca_fw_cmds::hcr::{Hcr, Opcode, Status};
use uhca_fw_cmds::icm::{InitHca, Object};
use uhca_fw_cmds::wqe::{MIN_STRIDE_BYTES, UNIT_BYTES};
use uhca_fw_cmds::{Family, mlx4, mthca};
use uhca_ib_wire::{Mtu, Qpn};

use super::command::{Answer, Refusal};
use super::{Card, Chip, ReceiveQueue, SendQueue, Timer};
use crate::Rule;
use crate::rules::Named;
use crate::transport::Qp;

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

impl Chip {
    /// Checks the parts of a context that never change.
    fn check_queues(&mut self, context: &QpContext) -> Answer<()> {
        self.check_pd(context.pd)?;
        self.check_uar(context.uar)?;
        self.check_records(Some(context.send_record), context.receive_record)?;
        let limits = self.spec.limits;
        let receive_bytes = if context.uses_srq {
            0
        } else {
            UNIT_BYTES << context.log_receive_stride << context.log_receive_entries
        };
        let send_stride = UNIT_BYTES << context.log_send_stride;
        let (send_offset, receive_offset) = (
            context.send_offset as usize,
            context.receive_offset as usize,
        );
        // A size cannot be 0, so Linux gives a QP with no receives a ring of one on top of its sends.
        let apart = context.log_receive_entries == 0 && send_offset == receive_offset
            || send_offset >= receive_offset + receive_bytes
            || receive_offset >= send_offset + (send_stride << context.log_send_entries);
        let start = usize::from(context.page_offset) * PageTable::WQE_UNIT as usize;
        let is_aligned = start.is_multiple_of(send_stride)
            && (context.uses_srq || start.is_multiple_of(UNIT_BYTES << context.log_receive_stride));
        let fits = |log_stride: u8, least: usize, most: u16| {
            (least..=usize::from(most).next_power_of_two()).contains(&(UNIT_BYTES << log_stride))
        };
        let least_receive = if self.family == Family::Mthca {
            MIN_STRIDE_BYTES
        } else {
            UNIT_BYTES
        };
        let checks = [
            (self.cq(context.send_cq).is_some(), "send_cq"),
            (self.cq(context.receive_cq).is_some(), "receive_cq"),
            (!context.uses_srq || self.srq(context.srq).is_some(), "srq"),
            (
                context.log_send_entries <= limits.log_qp_depth,
                "log_send_entries",
            ),
            // With an SRQ, Linux leaves nonsense in both receive fields.
            (
                context.uses_srq || context.log_receive_entries <= limits.log_qp_depth,
                "log_receive_entries",
            ),
            (
                fits(
                    context.log_send_stride,
                    MIN_STRIDE_BYTES,
                    limits.send_wqe_bytes,
                ),
                "log_send_stride",
            ),
            (
                context.uses_srq
                    || fits(
                        context.log_receive_stride,
                        least_receive,
                        limits.receive_wqe_bytes,
                    ),
                "log_receive_stride",
            ),
            (
                self.family == Family::Mlx4 || apart && send_offset.is_multiple_of(send_stride),
                "send_offset",
            ),
            (
                receive_offset.is_multiple_of(UNIT_BYTES << context.log_receive_stride),
                "receive_offset",
            ),
            (is_aligned, "page_offset"),
        ];
        checks
            .into_iter()
            .try_for_each(|(sound, field)| Refusal::unless_context(sound, field, context))
    }

    /// Checks the parts of a context that a QP needs from ready-to-receive on.
    fn check_connection(&self, context: &QpContext) -> Answer<()> {
        let limits = &self.spec.limits;
        let port = self.ports.get(self.port_index(context));
        let port = port.map(|port| port.limits);
        let responder_room = if self.family == Family::Mthca {
            limits.log_responder_depth
        } else {
            self.tables.log_responder_depth
        };
        let checks = [
            (port.is_some(), "port"),
            (
                self.family == Family::Mthca
                    || Route::mlx4_qp_takes(context.route.rate, limits.rates),
                "rate",
            ),
            (
                port.is_some_and(|port| {
                    Mtu::from_code(context.mtu).is_some() && context.mtu <= port.max_mtu
                }),
                "mtu",
            ),
            (
                port.is_some_and(|port| u32::from(context.pkey_index) < 1 << port.log_pkeys),
                "pkey_index",
            ),
            (
                !context.route.global
                    || port.is_some_and(|port| {
                        u32::from(context.route.gid_index) < 1 << port.log_gids
                    }),
                "gid_index",
            ),
            (
                context.log_requester_depth <= limits.log_requester_depth,
                "log_requester_depth",
            ),
            (
                context.log_responder_depth <= responder_room,
                "log_responder_depth",
            ),
        ];
        checks
            .into_iter()
            .try_for_each(|(sound, field)| Refusal::unless_context(sound, field, context))?;
        self.responder_entries(context)
            .map_or(Ok(()), |(start, bytes)| self.check_icm(start, bytes))
    }

    /// Where in ICM an mthca QP keeps the reads and atomics that it serves, and how many bytes.
    fn responder_entries(&self, context: &QpContext) -> Option<(u64, u64)> {
        let high = (self.tables.responder_base * InitHca::BASE_UNIT) & !u64::from(u32::MAX);
        let bytes = u64::from(mthca::RESPONDER_ENTRY_BYTES) << context.log_responder_depth;
        (self.family == Family::Mthca && context.service == Service::RC)
            .then_some((high | u64::from(context.responder_entries), bytes))
    }

    /// The port of a QP, counted from 0.
    #[inline]
    pub fn port_index(&self, context: &QpContext) -> usize {
        match self.family {
            Family::Mthca => usize::from(context.port).wrapping_sub(1),
            Family::Mlx4 => context.schedule.second_port.into(),
        }
    }

    /// Notes that a QP has begun or ceased to use the queues that it names.
    fn count_users(&mut self, context: &QpContext, change: i32) {
        for number in [context.send_cq, context.receive_cq] {
            if let Some(cq) = self.cq(number) {
                cq.users = cq.users.saturating_add_signed(change);
            }
        }
        if let Some(srq) = self.srq(context.srq).filter(|_| context.uses_srq) {
            srq.users = srq.users.saturating_add_signed(change);
        }
    }
}
