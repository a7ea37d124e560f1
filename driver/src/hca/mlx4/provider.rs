//! What libmlx4 does for a new queue: it allocates a doorbell record, and shares out BlueFlame.

use std::sync::Arc;

use uhca_fw_cmds::context::SpecialQps;
use uhca_fw_cmds::mlx4::{self, ArmRecord, SendDoorbell};
use uhca_fw_cmds::mthca::abi::{CreateCq, CreateQp, CreateSrq};
use uhca_fw_cmds::uar::ArmDoorbell;
use uhca_fw_cmds::{Layout, PAGE_BYTES, Word};

use crate::allocators::IndexAllocator;
use crate::error::Result;
use crate::hca::firmware::Firmware;
use crate::hca::mpt::RingMapping;
use crate::hca::provider::{CqParts, Mlx4Memory, Prepared, Provider, QueueMemory};
use crate::hca::undo::Undo;
use crate::options::Options;
use crate::pci::{Dma, DoorbellRecord};
use crate::queue::{BlueFlame, Doorbell, Geometry, Mlx4Sq, SendFormat};

/// A doorbell record has a cache line to itself, as different threads write different queues'.
const RECORD_BYTES: usize = 64;

pub(super) struct Mlx4Provider {
    firmware: Arc<Firmware>,
    /// The UAR of every queue.
    uar: u32,
    /// The BlueFlame registers in our UAR's page. A QP has one to itself, so needs no lock.
    registers: IndexAllocator,
    register_bytes: usize,
}

impl Mlx4Provider {
    pub fn new(firmware: &Arc<Firmware>, options: &Options) -> Self {
        let limits = &firmware.limits;
        let register_bytes: usize = 1 << limits.log_blueflame_bytes;
        let in_bar = 2 * limits.uar_pages() as usize * PAGE_BYTES <= firmware.pci.doorbells.len();
        // Early firmware claims more registers than a page can hold.
        let fit = (PAGE_BYTES / register_bytes).min(1 << limits.log_blueflame_registers) as u32;
        let registers = if options.blueflame && limits.blueflame && in_bar {
            fit
        } else {
            0
        };
        Self {
            firmware: firmware.clone(),
            uar: mlx4::EQ_UARS,
            registers: IndexAllocator::new("BlueFlame registers", None, 0..registers),
            register_bytes,
        }
    }

    /// Allocates a queue's doorbell record.
    fn prepare<A>(&self, ring: RingMapping, undo: &mut Undo) -> Result<(QueueMemory<A>, Dma)> {
        let pool = &self.firmware.pci.memory;
        let record = pool.allocate(RECORD_BYTES, RECORD_BYTES)?;
        let memory = Mlx4Memory {
            uar: self.uar,
            pages: ring.pages,
            record: undo.keep_dma(&record).start,
        };
        Ok((QueueMemory::Mlx4(memory), record))
    }

    fn blueflame(&self) -> Option<BlueFlame> {
        let register = Arc::new(self.registers.take().ok()?);
        let page = self.firmware.limits.uar_pages() + self.uar;
        let offset = page as usize * PAGE_BYTES + register.index as usize * self.register_bytes;
        Some(BlueFlame {
            offset,
            half_bytes: self.register_bytes / 2,
            requests: 0,
            _register: register,
        })
    }
}

impl Provider for Mlx4Provider {
    fn prepare_cq(&self, ring: RingMapping, undo: &mut Undo) -> Prepared<'_, CreateCq, CqParts> {
        let (memory, records) = self.prepare(ring, undo)?;
        let parts = CqParts {
            uar: self.uar,
            arm_record: records.part(mlx4::ARM_RECORD_OFFSET, size_of::<Word>()),
            consumer_record: records,
        };
        Ok((memory, Box::new(|_| parts)))
    }

    fn record_arming(&self, record: &Dma, doorbell: &ArmDoorbell) {
        let arm = ArmRecord {
            sequence: doorbell.sequence,
            trigger: doorbell.trigger,
            consumer: doorbell.consumer,
            ..Default::default()
        };
        DoorbellRecord::new(record).release(arm.encode());
    }

    fn prepare_srq(&self, ring: RingMapping, undo: &mut Undo) -> Prepared<'_, CreateSrq, Dma> {
        let (memory, record) = self.prepare(ring, undo)?;
        Ok((memory, Box::new(|_| record)))
    }

    fn queue_offsets(&self, send: Geometry, receive: Geometry) -> (usize, usize) {
        let (send, receive) = mlx4::queue_offsets(
            (send.entries, send.stride as u32),
            (receive.entries, receive.stride as u32),
        );
        (send as usize, receive as usize)
    }

    fn prepare_qp(
        &self,
        ring: RingMapping,
        _: usize,
        undo: &mut Undo,
    ) -> Prepared<'_, CreateQp, (SendFormat, Dma)> {
        let (memory, receive_record) = self.prepare(ring, undo)?;
        let finish = move |qpn| {
            // The registers are few, and are for the user's QPs.
            let is_users = qpn >= SpecialQps::after(&self.firmware.limits).end();
            let sq = Mlx4Sq {
                doorbell: Doorbell::new(&self.firmware.pci, self.uar, mlx4::SEND_DOORBELL_OFFSET),
                doorbell_word: SendDoorbell {
                    qpn,
                    ..Default::default()
                }
                .encode(),
                qpn,
                blueflame: is_users.then(|| self.blueflame()).flatten(),
            };
            (SendFormat::Mlx4(sq), receive_record)
        };
        Ok((memory, Box::new(finish)))
    }
}
