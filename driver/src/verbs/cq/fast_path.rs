//! The fast path of a poll: a run of CQEs with the same QP and opcode.
//!
//! The CQEs are checked and given back together, before any of their requests is passed on. So the
//! consumer index is written once, and whoever posts again at once cannot overrun the CQ.

use uhca_fw_cmds::cqe::{Arrival, ConsumerRecord, Cqe, Outcome, RawEntry};
use uhca_fw_cmds::{Family, Layout};

use super::Cq;
use super::qp_table::{QpTable, QpUpdates, Receives, WqeIndex};
use crate::pci::DoorbellRecord;
use crate::queue::{Consumer, EntryRing, Outstanding, WrSlot};

/// Bounds what is spent on a run that turns out not to be one.
pub(super) const LONGEST_RUN: usize = 32;

/// Requests whose CQEs are given back, and which so must leave their queue even in a panic.
pub(super) struct Completed<'a>(pub Outstanding<'a>);

impl Drop for Completed<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        for slot in &mut self.0 {
            std::hint::cold_path();
            drop(slot);
        }
    }
}

/// A CQ's consumer index, and what must be written to advance it.
pub(super) struct CqCursor<'a> {
    family: Family,
    ring: &'a EntryRing,
    index: u32,
    consumer: &'a mut u32,
    record: &'a DoorbellRecord,
    updates: &'a QpUpdates,
}

impl Cq {
    #[inline(always)]
    pub(super) fn cursor(&mut self, family: Family) -> (CqCursor<'_>, &mut QpTable) {
        let cursor = CqCursor {
            family,
            ring: &self.ring,
            index: self.consumer,
            consumer: &mut self.consumer,
            record: &self.consumer_record,
            updates: &self.shared.updates,
        };
        (cursor, &mut self.qp_table)
    }

    /// Takes up to `most` of the usual entries: successes that say no more than their length.
    /// Returns their QP and requests. It calls nothing, so all that it reads stays in registers.
    #[inline(always)]
    pub(super) fn take_run(
        &mut self,
        family: Family,
        most: usize,
    ) -> Option<(u32, Outstanding<'_>)> {
        let (cursor, qp_table) = self.cursor(family);
        let entry = cursor.ring.peek_usual(family, cursor.index)?;
        // Checked after the CQE is read: any QP that could cause it had logged its update by then.
        if cursor.updates.is_pending() {
            return None;
        }
        let cqe = Cqe::decode_for(family, &entry);
        let qp = qp_table.cached(cqe.qpn)?;
        let slots = match (cqe.outcome(family), &mut qp.sends, &mut qp.receives) {
            (Outcome::Sent(_), Some((sends, wqe_index)), _) => {
                cursor.take_sends(&entry, most, sends, wqe_index)
            }
            (Outcome::Received(Arrival::Send), _, Receives::Messages(receives)) => {
                cursor.take_receives(&entry, most, receives)
            }
            _ => None,
        };
        Some((cqe.qpn, slots?))
    }
}

impl CqCursor<'_> {
    /// The length of the run that starts with `first`.
    #[inline(always)]
    fn run(&self, first: &RawEntry, most: usize) -> usize {
        if most == 1 {
            return 1;
        }
        let len = self.ring.run_length(self.index, first, most);
        // The later entries may be of a new QP with the same number.
        if self.updates.is_pending() { 1 } else { len }
    }

    #[inline(always)]
    fn take_sends<'a>(
        self,
        first: &RawEntry,
        most: usize,
        sends: &'a mut Consumer,
        wqe_index: &WqeIndex,
    ) -> Option<Outstanding<'a>> {
        let mut sends = sends.outstanding();
        let (named, oldest) = (Cqe::decode_for(self.family, first).wqe, sends.oldest());
        let (before, mut len) = (wqe_index.before(self.family, named, oldest), 1);
        if before > 0 {
            std::hint::cold_path();
            // Unsignalled sends come first. Any that has a buffer to return takes the slow path.
            sends = sends.pass_silent(before)?;
        } else if let run @ 2.. = self.run(first, most) {
            // A CQE completes all the sends before its own, so only the last need be read.
            let index = self.index.wrapping_add(run as u32 - 1);
            let last = self.ring.decode_run(self.family, index, 1).next()?;
            if wqe_index.before(self.family, last.wqe, oldest) == run - 1 {
                len = run;
            }
        }
        let slots = sends.first(len)?;
        self.advance(len);
        Some(slots)
    }

    #[inline(always)]
    fn take_receives<'a>(
        self,
        first: &RawEntry,
        most: usize,
        receives: &'a mut Consumer,
    ) -> Option<Outstanding<'a>> {
        let len = self.run(first, most);
        let mut slots = receives.outstanding().first(len)?;
        // If one fails, the slots before it have only had their length cut to what they received.
        let fill =
            |slot: &mut WrSlot, cqe: Cqe| (cqe.bytes <= slot.bytes).then(|| slot.bytes = cqe.bytes);
        if len == 1 {
            fill(slots.slots().next()?, Cqe::decode_for(self.family, first))?;
        } else {
            let mut each = slots.slots();
            for cqe in self.ring.decode_run(self.family, self.index, len) {
                fill(each.next()?, cqe)?;
            }
        }
        self.advance(len);
        Some(slots)
    }

    /// Gives `len` CQEs back: writes the consumer index to the CQ's doorbell record (`set_ci_db`).
    #[inline(always)]
    pub fn advance(self, len: usize) {
        let index = self.index.wrapping_add(len as u32);
        *self.consumer = index;
        self.updates.set_consumer(index);
        self.ring.give_back(self.family, self.index, len);
        let record = ConsumerRecord {
            index,
            ..Default::default()
        };
        self.record.release(record.encode_for(self.family));
    }
}
