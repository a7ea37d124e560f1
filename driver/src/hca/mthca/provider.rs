//! What libmthca does for a new queue: it takes doorbell records, and fills in the user ABI.

use uhca_fw_cmds::mthca::abi::{CreateCq, CreateQp, CreateSrq};
use uhca_fw_cmds::mthca::{RecordKind, RecordTag, SEND_DOORBELL_OFFSET};
use uhca_fw_cmds::uar::ArmDoorbell;
use uhca_fw_cmds::{Layout, Word};
use zerocopy::IntoBytes;

use super::doorbell_records::DoorbellRecords;
use crate::hca::mpt::RingMapping;
use crate::hca::provider::{CqParts, Prepared, Provider, QueueMemory};
use crate::hca::undo::Undo;
use crate::pci::{Dma, DoorbellRecord};
use crate::queue::{Doorbell, Geometry, MthcaSq, SendFormat};

impl Provider for DoorbellRecords {
    fn prepare_cq(&self, ring: RingMapping, undo: &mut Undo) -> Prepared<'_, CreateCq, CqParts> {
        let kinds = [RecordKind::CQ_CONSUMER, RecordKind::CQ_ARM];
        let (uar, [consumer, arm]) = self.take(kinds, undo)?;
        let abi = CreateCq {
            lkey: ring.lkey,
            pdn: ring.pd,
            arm_db_page: arm.page(),
            set_db_page: consumer.page(),
            arm_db_index: arm.index,
            set_db_index: consumer.index,
        };
        let finish = move |cq| CqParts {
            uar,
            consumer_record: consumer.tag(cq),
            arm_record: arm.tag(cq),
        };
        Ok((QueueMemory::Mthca { uar, abi }, Box::new(finish)))
    }

    fn record_arming(&self, record: &Dma, doorbell: &ArmDoorbell) {
        let [tag] = RecordTag {
            queue: doorbell.cq,
            kind: RecordKind::CQ_ARM,
            sequence: doorbell.sequence,
            trigger: doorbell.trigger,
            ..Default::default()
        }
        .encode();
        // Aligned, so both words go in one store.
        record.write(0, [Word::new(doorbell.consumer), tag].as_bytes());
    }

    fn prepare_srq(&self, ring: RingMapping, undo: &mut Undo) -> Prepared<'_, CreateSrq, Dma> {
        let (uar, [record]) = self.take([RecordKind::SRQ], undo)?;
        let abi = CreateSrq {
            lkey: ring.lkey,
            db_index: record.index,
            db_page: record.page(),
        };
        let finish = move |srq| record.tag(srq);
        Ok((QueueMemory::Mthca { uar, abi }, Box::new(finish)))
    }

    fn queue_offsets(&self, send: Geometry, receive: Geometry) -> (usize, usize) {
        (receive.bytes().next_multiple_of(send.stride), 0)
    }

    fn prepare_qp(
        &self,
        ring: RingMapping,
        send_offset: usize,
        undo: &mut Undo,
    ) -> Prepared<'_, CreateQp, (SendFormat, Dma)> {
        let (uar, [send, receive]) = self.take([RecordKind::SEND, RecordKind::RECEIVE], undo)?;
        let abi = CreateQp {
            lkey: ring.lkey,
            reserved: 0,
            sq_db_page: send.page(),
            rq_db_page: receive.page(),
            sq_db_index: send.index,
            rq_db_index: receive.index,
        };
        let finish = move |qpn| {
            let sq = MthcaSq {
                doorbell: Doorbell::new(&self.firmware.pci, uar, SEND_DOORBELL_OFFSET),
                record: DoorbellRecord::new(&send.tag(qpn)),
                qpn,
                offset: send_offset as u32,
            };
            (SendFormat::Mthca(sq), receive.tag(qpn))
        };
        Ok((QueueMemory::Mthca { uar, abi }, Box::new(finish)))
    }
}
