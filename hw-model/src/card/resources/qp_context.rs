//! The checks of a QP's context, and what it says of the card's other objects.

use uhca_fw_cmds::context::{AddressPath, PageTable, QpContext, Service};
use uhca_fw_cmds::icm::InitHca;
use uhca_fw_cmds::wqe::{MIN_STRIDE_BYTES, UNIT_BYTES};
use uhca_fw_cmds::{Family, mthca};
use uhca_ib_wire::Mtu;

use super::Resources;
use crate::card::refusal::{Answer, check_field};

/// The size of a QP's own receive queue.
pub fn receive_entries(context: &QpContext) -> u32 {
    u32::from(!context.uses_srq) << context.log_receive_entries
}

impl Resources {
    /// Checks the parts of a context that never change.
    pub fn check_queues(&mut self, context: &QpContext) -> Answer<()> {
        self.check_pd(context.pd)?;
        self.check_uar(context.uar)?;
        self.check_records(Some(context.send_record), context.receive_record)?;
        let limits = self.spec.limits;
        let send_stride = UNIT_BYTES << context.log_send_stride;
        let receive_stride = UNIT_BYTES << context.log_receive_stride;
        let receive_bytes = receive_stride * receive_entries(context) as usize;
        let send_offset = context.send_offset as usize;
        let receive_offset = context.receive_offset as usize;
        // A size cannot be 0, so Linux gives a QP with no receives a ring of one on top of its sends.
        let apart = context.log_receive_entries == 0 && send_offset == receive_offset
            || send_offset >= receive_offset + receive_bytes
            || receive_offset >= send_offset + (send_stride << context.log_send_entries);
        let start = usize::from(context.page_offset) * PageTable::WQE_UNIT as usize;
        let is_aligned = start.is_multiple_of(send_stride)
            && (context.uses_srq || start.is_multiple_of(receive_stride));
        let fits = |stride: usize, least: usize, most: u16| {
            (least..=usize::from(most).next_power_of_two()).contains(&stride)
        };
        let (least_receive, send_offset_ok) = match self.family {
            Family::Mthca => (
                MIN_STRIDE_BYTES,
                apart && send_offset.is_multiple_of(send_stride),
            ),
            Family::Mlx4 => (UNIT_BYTES, true),
        };
        let check = |is_valid, field| check_field(is_valid, field, context);
        check(self.cq(context.send_cq).is_some(), "send_cq")?;
        check(self.cq(context.receive_cq).is_some(), "receive_cq")?;
        check(!context.uses_srq || self.srq(context.srq).is_some(), "srq")?;
        let send_depth_ok = context.log_send_entries <= limits.log_qp_depth;
        check(send_depth_ok, "log_send_entries")?;
        // With an SRQ, Linux leaves nonsense in both receive fields.
        let receive_depth_ok = context.log_receive_entries <= limits.log_qp_depth;
        check(context.uses_srq || receive_depth_ok, "log_receive_entries")?;
        let send_stride_ok = fits(send_stride, MIN_STRIDE_BYTES, limits.send_wqe_bytes);
        check(send_stride_ok, "log_send_stride")?;
        let receive_stride_ok = fits(receive_stride, least_receive, limits.receive_wqe_bytes);
        check(context.uses_srq || receive_stride_ok, "log_receive_stride")?;
        check(send_offset_ok, "send_offset")?;
        check(
            receive_offset.is_multiple_of(receive_stride),
            "receive_offset",
        )?;
        check(is_aligned, "page_offset")
    }

    /// Checks the parts of a context that a QP needs from RTR on.
    pub fn check_connection(&self, context: &QpContext) -> Answer<()> {
        let limits = &self.spec.limits;
        let Some(port) = self.ports.get(self.port_index(context)) else {
            return check_field(false, "port", context);
        };
        let (port, route) = (port.limits, &context.route);
        let (rate_ok, log_max_dest_rd_atomic) = match self.family {
            Family::Mthca => (true, limits.log_responder_depth),
            Family::Mlx4 => (
                AddressPath::mlx4_qp_takes(route.rate, limits.rates),
                self.tables.log_responder_depth,
            ),
        };
        let check = |is_valid, field| check_field(is_valid, field, context);
        check(rate_ok, "rate")?;
        let mtu_ok = Mtu::from_code(context.mtu).is_some() && context.mtu <= port.max_mtu;
        check(mtu_ok, "mtu")?;
        let pkey_index_ok = u32::from(context.pkey_index) < 1 << port.log_pkeys;
        check(pkey_index_ok, "pkey_index")?;
        let gid_index_ok = !route.global || u32::from(route.gid_index) < 1 << port.log_gids;
        check(gid_index_ok, "gid_index")?;
        let rd_atomic_ok = context.log_requester_depth <= limits.log_requester_depth;
        check(rd_atomic_ok, "log_requester_depth")?;
        let dest_rd_atomic_ok = context.log_responder_depth <= log_max_dest_rd_atomic;
        check(dest_rd_atomic_ok, "log_responder_depth")?;
        self.responder_entries(context)
            .map_or(Ok(()), |(start, bytes)| self.check_icm(start, bytes))
    }

    /// The ICM address and size of an mthca QP's RDB entries, for the reads and atomics that it
    /// serves.
    pub fn responder_entries(&self, context: &QpContext) -> Option<(u64, u64)> {
        let high = (self.tables.responder_base * InitHca::BASE_UNIT) & !u64::from(u32::MAX);
        let bytes = u64::from(mthca::RESPONDER_ENTRY_BYTES) << context.log_responder_depth;
        let start = high | u64::from(context.responder_entries);
        match self.family {
            Family::Mthca => (context.service == Service::RC).then_some((start, bytes)),
            Family::Mlx4 => None,
        }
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
