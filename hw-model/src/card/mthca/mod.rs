//! InfiniHost's own registers, commands and send ring, put into common terms.

mod send_ring;

use uhca_fw_cmds::command::{Command, InitIb, MadIfc, ResetMthcaQp, ResizeMthcaCq};
use uhca_fw_cmds::hcr::{Hcr, Opcode, Status};
use uhca_fw_cmds::mthca::{self, SendDoorbell};
use uhca_fw_cmds::trace::Kind;
use uhca_fw_cmds::Word;
use zerocopy::IntoBytes;

use super::Card;
use super::bring_up::Phase;
use super::refusal::{Answer, Refusal};
use super::send_queue::Cursor;
pub use send_ring::LinkedCursor;

impl Card {
    pub(super) fn write_mthca_register(&mut self, offset: usize, word: Word) -> bool {
        let firmware = &self.chip.spec.firmware;
        let consumer = offset.wrapping_sub(firmware.eq_consumers as usize);
        let eq = consumer / mthca::EQ_CONSUMER_STRIDE;
        if offset == firmware.eq_arm as usize + mthca::EQ_ARM_OFFSET {
            self.chip.trace(Kind::EqArm, 0, word.as_bytes());
            let armed = (0..mthca::EQS).filter(|eq| word.get() >> eq & 1 != 0);
            armed.for_each(|eq| self.chip.ring_eq(eq, None, true));
        } else if eq < mthca::EQS as usize && consumer.is_multiple_of(mthca::EQ_CONSUMER_STRIDE) {
            self.chip
                .trace(Kind::EqDoorbell, eq as u32, word.as_bytes());
            self.chip.ring_eq(eq as u32, Some(word.get()), false);
        } else {
            return false;
        }
        true
    }

    pub(super) fn dispatch_mthca(&mut self, call: &Hcr) -> Answer<u64> {
        let running = self.volatile.firmware.phase == Phase::Running;
        match (call.control.opcode, call.control.variant) {
            (Opcode::ENABLE_LAM | Opcode::DISABLE_LAM | Opcode::SYS_DIS, _) => {
                Err(Refusal::plain(Status::NO_ATTACHED_MEMORY))
            }
            (Opcode::INIT_PORT, _) if running => {
                self.serve::<InitIb>(call, |card, port, start| card.chip.start_port(port, start))
            }
            (Opcode::CONF_SPECIAL_QP, kind @ (0 | 1)) if running => self
                .place_special_qps(kind.into(), call.modifier, 2)
                .map(|()| 0),
            (Opcode::MODIFY_CQ, ResizeMthcaCq::VARIANT) if running => self
                .serve::<ResizeMthcaCq>(call, |card, number, context| {
                    card.chip.resize_cq(number, context)
                }),
            // iPXE asks after port 2 of every InfiniHost, and goes on without an answer.
            (Opcode::MAD_IFC, _)
                if running && (MadIfc::port(call.modifier), self.chip.ports.len()) == (2, 1) =>
            {
                Err(Refusal::plain(Status::BAD_PARAMETER))
            }
            (Opcode::TO_RST_QP, _) if running => {
                self.serve::<ResetMthcaQp>(call, |card, number, ()| card.reset_qp(number))
            }
            _ => self.dispatch_running(call),
        }
    }

    pub(super) fn ring_mthca(&mut self, uar: u32, doorbell: SendDoorbell) {
        self.chip.counters.doorbells += 1;
        self.ring_send_queue(doorbell.qpn, uar, |chip, ring, cursor| {
            if let Cursor::Linked(cursor) = cursor {
                cursor.announce(chip, ring, doorbell);
            }
        });
    }
}
