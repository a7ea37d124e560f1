//! InfiniHost's contexts. As under Linux, the owner of a queue's memory fills in a struct of the
//! user ABI, and the context is built from that.

use std::ops::Range;

use uhca_fw_cmds::command::{InitIb, ResetMthcaQp, ResizeMthcaCq};
use uhca_fw_cmds::context::{
    CqContext, QpContext, QpState, QpTransition, Rights, Service, SrqContext,
};
use uhca_fw_cmds::icm::{InitHca, Object};
use uhca_fw_cmds::mthca::abi::{AllocUcontextResp, CreateCq, CreateQp, CreateSrq};
use uhca_fw_cmds::mthca::{self, RecordKind, RecordTag};
use uhca_fw_cmds::port::{PortLimits, PortStart};
use uhca_fw_cmds::trace::Kind;
use uhca_fw_cmds::uar::ArmDoorbell;
use uhca_fw_cmds::{Layout, PAGE_BYTES, Word, pci};
use zerocopy::IntoBytes;

use super::records::Records;
use super::send::Linked;
use crate::Result;
use crate::family::{CqParts, Dialect, Doorbell, QpParts, Writer};
use crate::firmware::{Commands, Exposure, Firmware, RingAddress, Undo};
use crate::pci::{Counter, Dma, Pci};
use crate::rings::{Geometry, SendFormat};

/// What Linux sets, for want of any other knowledge of these fields.
const LOG_ACK_INTERVAL: u8 = 10;
const LOG_FLIGHT: u8 = 9;
const USER_SCHEDULE_QUEUE: u8 = 2;
const SRQ_EQ: u8 = 1;

pub(super) struct Mthca {
    records: Records,
    eq_arm: usize,
    eq_consumers: usize,
}

impl Mthca {
    pub fn new(firmware: &Firmware, uars: Range<u32>) -> Self {
        let tables = &firmware.tables;
        let context = AllocUcontextResp {
            qp_tab_size: tables.capacity(Object::Qp),
            uarc_size: (PAGE_BYTES as u32) << tables.log_record_pages,
        };
        let in_bar = |bus_address: u64| bus_address as usize % pci::REGISTER_BAR_BYTES;
        Self {
            records: Records::new(uars, context),
            eq_arm: in_bar(firmware.about.eq_arm) + mthca::EQ_ARM_OFFSET,
            eq_consumers: in_bar(firmware.about.eq_consumers),
        }
    }
}

impl Dialect for Mthca {
    fn start_port(&self, commands: &Commands, port: u8, limits: &PortLimits) -> Result<()> {
        let PortLimits {
            max_mtu,
            widths,
            lanes,
            log_gids,
            log_pkeys,
            ..
        } = *limits;
        let start = PortStart {
            max_mtu,
            widths,
            lanes,
            gids: 1 << log_gids,
            pkeys: 1 << log_pkeys,
            ..Default::default()
        };
        commands.run::<InitIb>(port.into(), &start)
    }

    fn rearm_eq(&self, pci: &Pci, eq: u32, consumer: u32) {
        let (consumer, mask) = ([Word::new(consumer)], [Word::new(1 << eq)]);
        pci.tracer
            .show(Kind::EqDoorbell, eq, &[consumer.as_bytes()]);
        pci.registers.write(
            self.eq_consumers + eq as usize * mthca::EQ_CONSUMER_STRIDE,
            consumer,
        );
        pci.tracer.show(Kind::EqArm, 0, &[mask.as_bytes()]);
        pci.registers.write(self.eq_arm, mask);
    }

    fn expose(
        &self,
        firmware: &Firmware,
        buffer: &Dma,
        pd: u32,
        writer: Writer,
        undo: &mut Undo,
    ) -> Result<RingAddress> {
        let rights = Rights {
            local_read: true,
            local_write: writer == Writer::Card,
            ..Default::default()
        };
        let region = firmware.register(
            buffer,
            Exposure {
                pd,
                start: 0,
                rights,
                exclusive: true,
                replaces: None,
            },
            undo,
        )?;
        Ok(RingAddress {
            lkey: region.key(),
            pd,
            ..Default::default()
        })
    }

    fn prepare_cq(
        &self,
        firmware: &Firmware,
        number: u32,
        ring: RingAddress,
        undo: &mut Undo,
    ) -> Result<CqParts> {
        let place = self.records.reserve(undo)?;
        let consumer = place.take(firmware, RecordKind::CQ_CONSUMER, number, undo)?;
        let arm = place.take(firmware, RecordKind::CQ_ARM, number, undo)?;
        let create = CreateCq {
            lkey: ring.lkey,
            pdn: ring.pd,
            arm_db_page: arm.page(),
            set_db_page: consumer.page(),
            arm_db_index: arm.index,
            set_db_index: consumer.index,
        };
        Ok(CqParts {
            context: CqContext {
                uar: place.uar,
                ..cq_context(create, number)
            },
            consumer_record: consumer.memory,
            arm_record: arm.memory,
        })
    }

    fn record_arming(&self, record: &Dma, doorbell: &ArmDoorbell) {
        let ArmDoorbell {
            sequence,
            trigger,
            cq,
            consumer,
            ..
        } = *doorbell;
        let [tag] = RecordTag {
            queue: cq,
            kind: RecordKind::CQ_ARM,
            sequence,
            trigger,
            ..Default::default()
        }
        .encode();
        // Aligned, so both words go in one store.
        record.write(0, [Word::new(consumer), tag].as_bytes());
    }

    fn resize_cq(&self, commands: &Commands, number: u32, context: &CqContext) -> Result<()> {
        commands.run::<ResizeMthcaCq>(number, context)
    }

    fn prepare_srq(
        &self,
        firmware: &Firmware,
        number: u32,
        ring: RingAddress,
        undo: &mut Undo,
    ) -> Result<(SrqContext, Dma)> {
        let place = self.records.reserve(undo)?;
        let record = place.take(firmware, RecordKind::SRQ, number, undo)?;
        let create = CreateSrq {
            lkey: ring.lkey,
            db_index: record.index,
            db_page: record.page(),
        };
        Ok((
            SrqContext {
                lkey: create.lkey,
                record: create.db_index.into(),
                uar: place.uar,
                eq: SRQ_EQ,
                ..Default::default()
            },
            record.memory,
        ))
    }

    fn queue_offsets(&self, send: Geometry, receive: Geometry) -> (usize, usize) {
        (receive.bytes().next_multiple_of(send.stride), 0)
    }

    fn prepare_qp(
        &self,
        firmware: &Firmware,
        number: u32,
        ring: RingAddress,
        send_offset: usize,
        undo: &mut Undo,
    ) -> Result<QpParts> {
        let index = number % firmware.tables.capacity(Object::Qp);
        let bytes = u64::from(mthca::RESPONDER_ENTRY_BYTES) << firmware.quirks.log_responder_depth;
        let responder_entries =
            firmware.tables.responder_base * InitHca::BASE_UNIT + u64::from(index) * bytes;
        firmware.icm.back(responder_entries, bytes)?;

        let place = self.records.reserve(undo)?;
        let send = place.take(firmware, RecordKind::SEND, number, undo)?;
        let receive = place.take(firmware, RecordKind::RECEIVE, number, undo)?;
        let create = CreateQp {
            lkey: ring.lkey,
            reserved: 0,
            sq_db_page: send.page(),
            rq_db_page: receive.page(),
            sq_db_index: send.index,
            rq_db_index: receive.index,
        };
        let context = QpContext {
            uar: place.uar,
            send_offset: send_offset as u32,
            responder_entries: responder_entries as u32,
            ..qp_context(create)
        };
        let doorbell = Doorbell::new(&firmware.pci, place.uar, mthca::SEND_DOORBELL_OFFSET);
        let send = SendFormat::Linked(Linked {
            doorbell,
            record: Counter::new(&send.memory),
            qpn: number,
            offset: send_offset as u32,
        });
        Ok(QpParts {
            context,
            send,
            receive_record: receive.memory,
        })
    }

    fn finish_transition(
        &self,
        QpTransition {
            changes, context, ..
        }: &mut QpTransition,
        port: u8,
        from: QpState,
    ) {
        // A connection's new path names its port again.
        changes.port |= changes.route && from == QpState::SQD;
        let is_special = context.service == Service::MLX;
        context.port = if changes.port || is_special { port } else { 0 };
        context.signal_all_sends = is_special;

        (context.alternate_rnr_retries, changes.alternate_rnr_retries) =
            (context.rnr_retries, changes.rnr_retries);
        if context.state == QpState::RTR && context.service == Service::RC {
            (context.schedule_queue, changes.schedule) = (USER_SCHEDULE_QUEUE, true);
        }
    }

    fn reset_qp(&self, commands: &Commands, number: u32) -> Result<()> {
        commands.run::<ResetMthcaQp>(number, &()).map(drop)
    }
}

fn cq_context(create: CreateCq, number: u32) -> CqContext {
    CqContext {
        translated: true,
        number,
        lkey: create.lkey,
        pd: create.pdn,
        consumer_record: create.set_db_index.into(),
        arm_record: create.arm_db_index.into(),
        ..Default::default()
    }
}

fn qp_context(create: CreateQp) -> QpContext {
    QpContext {
        lkey: create.lkey,
        send_record: create.sq_db_index.into(),
        receive_record: create.rq_db_index.into(),
        descriptor_events: true,
        signal_all_receives: true,
        log_ack_interval: LOG_ACK_INTERVAL,
        log_flight: LOG_FLIGHT,
        ..Default::default()
    }
}
