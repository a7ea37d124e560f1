//! What a host writes with no command: registers, records, rings and MTT entries.

use uhca_fw_cmds::cqe::{ConsumerRecord, Owner};
use uhca_fw_cmds::mthca::RecordKind;
use uhca_fw_cmds::uar::{self, ArmDoorbell, Trigger};
use uhca_fw_cmds::{Layout, PAGE_BYTES, hcr, mlx4, pci};
use zerocopy::IntoBytes;

use super::Harness;
use super::keys::PAGES;
use crate::queues::{CQ, EQ, QP, Ring, STRIDE, UAR};

impl Harness {
    /// Tells the card how far the CQ has been read, and arms it.
    pub(super) fn arm_cq(&self) {
        let (host, fuzz) = (&self.host, &self.fuzz);
        let consumer =
            fuzz.number(&[0, self.sends.into(), (self.sends + self.receives).into()]) as u32;
        let record = ConsumerRecord {
            index: consumer,
            ..Default::default()
        };
        host.store(host.record(RecordKind::CQ_CONSUMER), record);
        if fuzz.one_in(4) {
            host.write(
                Ring::Completions.address(),
                [Owner::EMPTY.encode(); PAGE_BYTES / 4].as_bytes(),
            );
        }
        let (sequence, trigger) = (fuzz.below(4) as u8, Trigger(fuzz.pick(&[2, 2, 1, 0, 3])));
        let doorbell = ArmDoorbell {
            cq: CQ,
            sequence,
            trigger,
            consumer,
            ..Default::default()
        };
        host.doorbell(UAR, uar::ARM_OFFSET, doorbell);
    }

    /// Damages a WQE, a doorbell record or a MTT entry.
    pub(super) fn corrupt_memory(&self) {
        let (host, fuzz) = (&self.host, &self.fuzz);
        let ring = fuzz.pick(&[Ring::Events, Ring::Completions, Ring::Work, Ring::Shared]);
        let (address, len) = match fuzz.below(6) {
            0 => (host.receive_wqe(self.receives.saturating_sub(1)), 32),
            1 => (host.send_wqe(self.sends), 32),
            2 => (ring.address() + (fuzz.below(16) * STRIDE) as u64, 32),
            3 => (host.record(RecordKind(fuzz.below(8) as u8)), 8),
            4 => (self.mtt_entry(fuzz.below(PAGES.len())), 8),
            _ => (host.mtt_entry(ring), 8),
        };
        let mut bytes: [u8; 32] = host.read(address);
        fuzz.damage(&mut bytes[..len]);
        host.write(address, &bytes);
        host.slot.notice_store(address);
    }

    pub(super) fn access_a_register(&self) {
        let (slot, fuzz) = (&self.host.slot, &self.fuzz);
        let spec = slot.spec();
        let uar = u64::from(UAR) * PAGE_BYTES as u64;
        let (bar, start) = fuzz.pick(&[
            (pci::DOORBELL_BAR, uar + 0x10),
            (pci::DOORBELL_BAR, mlx4::EqDoorbell::offset(EQ) as u64),
            (
                pci::DOORBELL_BAR,
                uar + u64::from(spec.limits.uar_pages()) * PAGE_BYTES as u64,
            ),
            (pci::REGISTER_BAR, spec.firmware.eq_arm),
            (
                pci::REGISTER_BAR,
                spec.firmware.eq_consumers + 8 * u64::from(EQ),
            ),
            (pci::REGISTER_BAR, hcr::OFFSET as u64 + 4),
            (pci::REGISTER_BAR, pci::RESET_OFFSET as u64),
            (pci::REGISTER_BAR, mlx4::OWNERSHIP_OFFSET as u64),
            (pci::REGISTER_BAR, mlx4::FLASH_SEMAPHORE_OFFSET as u64),
            (fuzz.byte(), 0),
        ]);
        let offset = start.wrapping_add(fuzz.number(&[0, 0, 4, 8, 16, 24, 1]));
        let word = |_| {
            let low = u32::from(fuzz.byte());
            let usual = [low, QP << 8 | low, 1 << 24 | low, low << 24 | CQ].map(u64::from);
            (fuzz.number(&usual) as u32).to_be_bytes()
        };
        let len: usize = fuzz.pick(&[4, 4, 8, 8, 0, 1, 64]);
        let mut bytes: Vec<u8> = (0..len.div_ceil(4)).flat_map(word).take(len).collect();
        match fuzz.below(16) {
            ..11 => slot.write_bar(bar, offset, &bytes),
            11..14 => slot.read_bar(bar, offset, &mut bytes),
            14 => slot.read_config(fuzz.number(&[fuzz.byte().into()]) as u16, &mut bytes),
            _ => slot.write_config(fuzz.number(&[fuzz.byte().into()]) as u16, &bytes),
        }
    }
}
