//! Event queues (EQs).

use std::sync::Arc;

use uhca_fw_cmds::command::{Hw2SwEq, MapEq, Sw2HwEq};
use uhca_fw_cmds::context::EqContext;
use uhca_fw_cmds::cqe::RawEntry;
use uhca_fw_cmds::eqe::EventKind;
use uhca_fw_cmds::icm::Object;
use uhca_fw_cmds::trace::Kind;
use zerocopy::IntoBytes;

use super::family::{FamilyOps, Writer};
use super::firmware::Firmware;
use super::undo::Undo;
use crate::error::Result;
use crate::pci::Pci;
use crate::queue::EntryRing;

pub(crate) struct Eq {
    pub number: u32,
    ring: EntryRing,
    consumer: u32,
    ops: Arc<dyn FamilyOps>,
}

/// The event queues that share an interrupt vector.
#[derive(Default)]
pub(crate) struct EqSet {
    pub queues: Vec<Eq>,
    /// Set by whoever an interrupt wakes. The event may be taken already, yet it disarmed an EQ.
    pub interrupted: bool,
    /// The interrupts since the last event.
    spurious: u8,
}

/// After this many spurious interrupts, arming would only bring the next.
const MAX_SPURIOUS: u8 = 16;

impl Eq {
    /// Spare entries, so that the consumer index need be written only once in this many events.
    pub const SPARE: u32 = 128;

    /// An armed EQ with room for `pending` events, to which those of `kinds` are routed.
    pub fn new(
        firmware: &Firmware,
        ops: &Arc<dyn FamilyOps>,
        pd: u32,
        pending: u32,
        vector: usize,
        kinds: &[EventKind],
        undo: &mut Undo,
    ) -> Result<Self> {
        let entries = pending + Self::SPARE;
        let ring = EntryRing::new(&firmware.pci, entries, firmware.tables.wide_eqes)?;
        let buffer = undo.keep_dma(ring.memory());
        let address = ops.map_ring(firmware, buffer, pd, Writer::Card, undo)?;
        let number = undo.keep_index(firmware.allocate(Object::Eq)?);
        let context = EqContext {
            hardware_owns: true,
            translated: true,
            state: EqContext::ARMED,
            log_entries: ring.log_entries(),
            interrupt: vector as u16 + EqContext::vector_bias(firmware.family),
            pd,
            lkey: address.lkey,
            pages: address.pages,
            ..Default::default()
        };
        firmware.commands.run::<Sw2HwEq>(number, &context)?;
        undo.push(move |commands| commands.hw2sw::<Hw2SwEq>(number));

        let mask = kinds.iter().fold(0, |mask, kind| mask | kind.mask());
        if mask != 0 {
            firmware.commands.run::<MapEq>(number, &mask)?;
            undo.push(move |commands| commands.run::<MapEq>(number | MapEq::UNMAP, &mask));
        }
        ops.rearm_eq(&firmware.pci, number, 0);
        Ok(Self {
            number,
            ring,
            consumer: 0,
            ops: ops.clone(),
        })
    }

    /// Hands at most a ringful of EQEs to `handle`, and rearms after any, or if `may_be_disarmed`.
    fn drain(&mut self, pci: &Pci, may_be_disarmed: bool, mut handle: impl FnMut(RawEntry)) {
        let family = pci.card.family;
        let mut unreported: u32 = 0;
        for _ in 0..self.ring.entries() {
            let Some(entry) = self.ring.peek(family, self.consumer) else {
                break;
            };
            self.ring.give_back(family, self.consumer, 1);
            self.consumer = self.consumer.wrapping_add(1);
            pci.tracer.show(Kind::Eqe, self.number, &[entry.as_bytes()]);
            handle(entry);
            unreported = (unreported + 1) % Self::SPARE;
            if unreported == 0 {
                self.ops.rearm_eq(pci, self.number, self.consumer);
            }
        }
        if may_be_disarmed || unreported > 0 {
            self.ops.rearm_eq(pci, self.number, self.consumer);
        }
    }
}

impl EqSet {
    pub fn of(first: Eq) -> Self {
        Self {
            queues: vec![first],
            ..Self::default()
        }
    }

    /// Hands each EQ's waiting events to `handle`, and rearms the EQ.
    pub fn drain(&mut self, pci: &Pci, mut handle: impl FnMut(RawEntry)) {
        let interrupted = std::mem::take(&mut self.interrupted);
        let may_be_disarmed = interrupted && self.spurious < MAX_SPURIOUS;
        for queue in &mut self.queues {
            queue.drain(pci, may_be_disarmed, |entry| {
                self.spurious = 0;
                handle(entry);
            });
        }
        self.spurious = self.spurious.saturating_add(interrupted.into());
    }
}
