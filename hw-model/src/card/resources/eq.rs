//! Event queues: SW2HW_EQ, HW2SW_EQ and MAP_EQ, writing EQEs, and MSI-X interrupts.

use uhca_fw_cmds::Layout;
use uhca_fw_cmds::command::MapEq;
use uhca_fw_cmds::context::EqContext;
use uhca_fw_cmds::cqe::RawEntry;
use uhca_fw_cmds::eqe::{Eqe, EventKind};
use uhca_fw_cmds::icm::Object;
use uhca_fw_cmds::trace::Kind;
use zerocopy::IntoBytes;

use super::Resources;
use super::entry_ring::EntryRing;
use crate::card::refusal::{Answer, check_field, check_unused, not_handed_over};
use crate::card::seeded::Delayed;
use crate::rules::{Named, Rule};

/// Linux's largest EQ has an entry for each of 2^16 CQs, and some to spare.
const LOG_MAX_ENTRIES: u8 = 22;

/// An interrupt is a write of this many bytes.
const MSI_X_BYTES: u32 = 4;

pub struct Eq {
    context: EqContext,
    entries: EntryRing,
    armed: bool,
}

pub fn event_about(kind: EventKind, object: u32) -> RawEntry {
    let mut event = Eqe::default();
    (event.kind, event.object) = (kind, object);
    event.encode()
}

impl Resources {
    pub fn sw2hw_eq(&mut self, number: u32, context: EqContext) -> Answer<()> {
        self.check_available(Object::Eq, number, self.eqs.contains_key(&number))?;
        let fits = context.log_entries <= LOG_MAX_ENTRIES;
        check_field(fits, "log_entries", &context)?;
        let bias = EqContext::vector_bias(self.family);
        let vector = context.interrupt.saturating_sub(bias);
        check_field(vector < self.spec.pci.msix_vectors, "interrupt", &context)?;
        let entries = EntryRing::of_eq(self, number, &context)?;
        entries.prepare(self.family, &self.memory)?;
        self.guard_queue(Object::Eq, Named("EQ", number));
        self.memory.count_queue(entries.ring, 1);
        let armed = context.state == EqContext::ARMED;
        let eq = Eq {
            context,
            entries,
            armed,
        };
        self.eqs.insert(number, eq);
        Ok(())
    }

    pub fn hw2sw_eq(&mut self, number: u32) -> Answer<EqContext> {
        check_unused(self.cqs.iter().filter(|cq| cq.eq() == number).count() as u32)?;
        let eq = self.eqs.remove(&number).ok_or_else(not_handed_over)?;
        self.unguard_queue(Object::Eq, number);
        self.memory.count_queue(eq.entries.ring, -1);
        Ok(eq.context)
    }

    pub fn map_eq(&mut self, modifier: u32, mask: u64) -> Answer<()> {
        let number = modifier & !MapEq::UNMAP;
        self.eqs.get(&number).ok_or_else(not_handed_over)?;
        for (kind, route) in (0..).map(EventKind).zip(&mut self.eq_of_event) {
            if mask & kind.mask() != 0 {
                *route = (modifier & MapEq::UNMAP == 0).then_some(number);
            }
        }
        Ok(())
    }

    /// An EQ doorbell: a consumer index, an arming, or both. Linux rings EQs that are gone, too.
    pub fn ring_eq(&mut self, number: u32, consumer: Option<u32>, arm: bool) {
        let Some(eq) = self.eqs.get_mut(&number) else {
            return;
        };
        if let Some(index) = consumer {
            if self.quirks.host_returns_entries && self.delays.is_some() {
                eq.entries
                    .check_returned(&self.memory, &mut self.rules, index);
            }
            eq.entries.set_consumer(&mut self.rules, index);
        }
        eq.armed |= arm;
        self.interrupt_if_due(number);
    }

    /// Writes an event to the EQ that MAP_EQ gave its kind, if any.
    pub fn raise(&mut self, kind: EventKind, event: RawEntry) {
        if let Some(number) = self.eq_of_event[usize::from(kind.0)] {
            self.push_eqe(number, event);
        }
    }

    pub(super) fn push_eqe(&mut self, eq: u32, entry: RawEntry) {
        match &mut self.delays {
            Some(delays) => delays.defer(self.now, Delayed::Eqe { eq, entry }),
            None => self.write_eqe(eq, entry),
        }
        if self.faults.on_eqe() {
            let entry = self.nonsense_eqe(entry);
            self.push_eqe(eq, entry);
        }
    }

    pub fn write_eqe(&mut self, number: u32, event: RawEntry) {
        self.trace(Kind::Eqe, number, event.as_bytes());
        let Some(eq) = self.eqs.get_mut(&number) else {
            return;
        };
        if eq.entries.is_full(0) && !eq.context.ignores_overrun {
            let detail = format_args!("it is full, with the consumer at {}", eq.entries.consumer);
            self.rules
                .broke(Rule::EqOverflow, Named("EQ", number), detail);
        } else if let Err(denied) =
            eq.entries
                .push(self.family, &self.memory, &mut self.rules, event)
        {
            denied.report(&mut self.rules, Named("EQ", number));
        } else {
            self.counters.bus.write(eq.entries.stride);
        }
        self.interrupt_if_due(number);
    }

    fn interrupt_if_due(&mut self, number: u32) {
        let Some(eq) = self.eqs.get_mut(&number) else {
            return;
        };
        if eq.armed && eq.entries.since(eq.entries.consumer) > 0 {
            eq.armed = false;
            self.counters.bus.write(MSI_X_BYTES);
            // The model has no INTx line.
            let bias = EqContext::vector_bias(self.family);
            let vector = eq.context.interrupt.checked_sub(bias);
            match (vector, &mut self.delays) {
                (Some(vector), Some(delays)) => delays.defer(self.now, Delayed::Interrupt(vector)),
                (vector, _) => self.interrupts.extend(vector),
            }
        }
    }

    /// Raises an affiliated asynchronous event: one about a QP, CQ or SRQ.
    pub fn raise_async_event(&mut self, kind: EventKind, object: u32) {
        self.raise(kind, event_about(kind, object));
    }
}
