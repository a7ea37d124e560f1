//! Event queues, and the interrupts that they raise.

use uhca_fw_cmds::Family;
use uhca_fw_cmds::command::MapEq;
use uhca_fw_cmds::context::EqContext;
use uhca_fw_cmds::cqe::RawEntry;
use uhca_fw_cmds::eqe::EventKind;
use uhca_fw_cmds::icm::Object;
use uhca_fw_cmds::trace::Kind;
use zerocopy::IntoBytes;

use super::Chip;
use super::entry_ring::{Buffer, Entries};
use crate::card::refusal::{Answer, Refusal};
use crate::card::seeded::Deed;
use crate::rules::{Named, Rule};

/// Linux's largest EQ has an entry for each of 2^16 CQs, and some to spare.
const LOG_MAX_ENTRIES: u8 = 22;

pub struct Eq {
    context: EqContext,
    entries: Entries,
    armed: bool,
}

impl Chip {
    pub fn create_eq(&mut self, number: u32, context: EqContext) -> Answer<()> {
        self.claim(Object::Eq, number, self.eqs.contains_key(&number))?;
        Refusal::unless_context(
            context.log_entries <= LOG_MAX_ENTRIES,
            "log_entries",
            &context,
        )?;
        let vector = context
            .interrupt
            .saturating_sub(EqContext::vector_bias(self.family));
        Refusal::unless_context(vector < self.spec.pci.msix_vectors, "interrupt", &context)?;
        let buffer = Buffer {
            translated: context.translated,
            lkey: context.lkey,
            pd: context.pd,
            start: context.start,
            pages: context.pages,
            page_offset: context.page_offset,
        };
        let ring = buffer.ring(self, &context)?;
        let entries = Entries::new(
            Named("EQ", number),
            ring,
            context.log_entries,
            self.tables.wide_eqes,
        );
        entries.prepare(self.family, &self.memory)?;
        self.hold_queue(Object::Eq, Named("EQ", number));
        self.memory.count_queue(ring, 1);
        self.eqs.insert(
            number,
            Eq {
                context,
                entries,
                armed: context.state == EqContext::ARMED,
            },
        );
        Ok(())
    }

    pub fn destroy_eq(&mut self, number: u32) -> Answer<EqContext> {
        Refusal::if_in_use(self.cqs.values().any(|cq| cq.eq() == number))?;
        let eq = self
            .eqs
            .remove(&number)
            .ok_or_else(Refusal::not_handed_over)?;
        self.let_go_of_queue(Object::Eq, number);
        self.memory.count_queue(eq.entries.ring, -1);
        Ok(eq.context)
    }

    pub fn map_eq(&mut self, modifier: u32, mask: u64) -> Answer<()> {
        let number = modifier & !MapEq::UNMAP;
        self.eqs.get(&number).ok_or_else(Refusal::not_handed_over)?;
        for (kind, route) in (0..).map(EventKind).zip(&mut self.routes) {
            if mask & kind.mask() != 0 {
                *route = (modifier & MapEq::UNMAP == 0).then_some(number);
            }
        }
        Ok(())
    }

    /// Takes a consumer index, an arming, or both. Linux sends these to EQs that are gone, too.
    pub fn ring_eq(&mut self, number: u32, consumer: Option<u32>, arm: bool) {
        let Some(eq) = self.eqs.get_mut(&number) else {
            return;
        };
        if let Some(index) = consumer {
            if self.family == Family::Mthca && self.lateness.is_some() {
                eq.entries
                    .check_given_back(&self.memory, &mut self.rules, index);
            }
            eq.entries.learn_consumer(&mut self.rules, index);
        }
        eq.armed |= arm;
        self.interrupt_if_due(number);
    }

    /// Writes an event to the EQ that MAP_EQ gave its kind, if any.
    pub fn raise(&mut self, kind: EventKind, event: RawEntry) {
        if let Some(number) = self.routes[usize::from(kind.0)] {
            self.raise_on(number, event);
        }
    }

    pub(super) fn raise_on(&mut self, eq: u32, entry: RawEntry) {
        match &mut self.lateness {
            Some(late) => late.put_off(self.now, Deed::Raise { eq, entry }),
            None => self.write_eqe(eq, entry),
        }
        if self.faults.on_eqe() {
            let entry = self.nonsense_eqe(entry);
            self.raise_on(eq, entry);
        }
    }

    pub fn write_eqe(&mut self, number: u32, event: RawEntry) {
        self.trace(Kind::Eqe, number, event.as_bytes());
        let Some(eq) = self.eqs.get_mut(&number) else {
            return;
        };
        if eq.entries.is_full(0) && !eq.context.ignores_overrun {
            self.rules.broke(
                Rule::EqOverflow,
                Named("EQ", number),
                format_args!("it is full, with the consumer at {}", eq.entries.consumer),
            );
        } else if let Err(denied) =
            eq.entries
                .push(self.family, &self.memory, &mut self.rules, event)
        {
            denied.blame(&mut self.rules, Named("EQ", number));
        }
        self.interrupt_if_due(number);
    }

    fn interrupt_if_due(&mut self, number: u32) {
        let Some(eq) = self.eqs.get_mut(&number) else {
            return;
        };
        if eq.armed && eq.entries.since(eq.entries.consumer) > 0 {
            eq.armed = false;
            // The model has no INTx line.
            let vector = eq
                .context
                .interrupt
                .checked_sub(EqContext::vector_bias(self.family));
            match (vector, &mut self.lateness) {
                (Some(vector), Some(late)) => late.put_off(self.now, Deed::Interrupt(vector)),
                (vector, _) => self.interrupts.extend(vector),
            }
        }
    }
}
