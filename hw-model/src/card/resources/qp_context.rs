//! The checks of a QP's context, and what it says of the card's other objects.

use uhca_fw_cmds::context::{PageTable, QpContext, Route, Service};
use uhca_fw_cmds::icm::InitHca;
use uhca_fw_cmds::wqe::{MIN_STRIDE_BYTES, UNIT_BYTES};
use uhca_fw_cmds::{Family, mthca};
use uhca_ib_wire::Mtu;

use super::Chip;
use crate::card::refusal::{Answer, Refusal};

impl Chip {
    /// Checks the parts of a context that never change.
    pub fn check_queues(&mut self, context: &QpContext) -> Answer<()> {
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
    pub fn check_connection(&self, context: &QpContext) -> Answer<()> {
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
    pub fn responder_entries(&self, context: &QpContext) -> Option<(u64, u64)> {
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
    pub fn count_users(&mut self, context: &QpContext, change: i32) {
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
