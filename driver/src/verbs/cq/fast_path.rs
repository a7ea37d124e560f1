//! The fast path of a poll, for any success: one CQE, or a run with the same QP and opcode.
//!
//! A run's CQEs are checked and given back together, before any of their requests is passed on. So the
//! consumer index is written once, and whoever posts again at once cannot overrun the CQ. An SRQ's WQEs
//! are free a moment sooner, as in Linux's libraries, for another thread that posts.

use std::hint::cold_path;
use std::iter::repeat;

use uhca_fw_cmds::cqe::{Arrival, ConsumerRecord, Cqe, Outcome, RawEntry};
use uhca_fw_cmds::{Family, Layout};

use super::Cq;
use super::decode::Arrivals;
use super::qp_table::{CqQp, QpTable, QpUpdates, Receives, WqeIndex};
use super::run::{Copies, LONGEST_RUN, NO_DETAILS, Run};
use crate::pci::DoorbellRecord;
use crate::queue::{Consumer, EntryRing, Outstanding, SharedSlots, WrSlot, Written};
use crate::verbs::completion::Completion;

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
    pub(super) fn cursor(
        &mut self,
        family: Family,
    ) -> (CqCursor<'_>, &mut QpTable, &mut Box<Copies>) {
        let cursor = CqCursor {
            family,
            ring: &self.ring,
            index: self.consumer,
            consumer: &mut self.consumer,
            record: &self.consumer_record,
            updates: &self.shared.updates,
        };
        (cursor, &mut self.qp_table, &mut self.copies)
    }

    /// Takes one success, and gives what `each` makes of it. With a call for each kind of request,
    /// the fields that the kind lacks are constants there.
    #[inline(always)]
    pub(super) fn take_one<R>(&mut self, each: &mut impl FnMut(Completion) -> R) -> Option<R> {
        match self.family {
            Family::Mthca => self.take_one_of(Family::Mthca, each),
            Family::Mlx4 => self.take_one_of(Family::Mlx4, each),
        }
    }

    #[inline(always)]
    fn take_one_of<R>(
        &mut self,
        family: Family,
        each: &mut impl FnMut(Completion) -> R,
    ) -> Option<R> {
        let (cursor, qp_table, _) = self.cursor(family);
        let (entry, cqe, qp) = cursor.peek(qp_table)?;
        let Some(arrival) = success(family, &cqe)? else {
            let (sends, wqe_index) = qp.sends.as_mut()?;
            let mut slots = cursor.sends(entry, 1, sends, wqe_index)?;
            cursor.advance_past(entry);
            let slot = slots.next()?;
            if !slot.is_awaited() {
                cold_path();
                return None;
            }
            return Some(each(Completion::of(cqe.qpn, slot)));
        };
        let arrivals = |arrival, are_datagrams| Arrivals {
            family,
            arrival,
            are_datagrams,
        };
        match (arrival, qp.takes_datagrams) {
            (Arrival::Send, false) => {
                cursor.take_arrival(arrivals(Arrival::Send, false), entry, qp, each)
            }
            (Arrival::Send, true) => {
                cursor.take_arrival(arrivals(Arrival::Send, true), entry, qp, each)
            }
            (_, false) => cursor.take_arrival(arrivals(arrival, false), entry, qp, each),
            (_, true) => cursor.take_arrival(arrivals(arrival, true), entry, qp, each),
        }
    }

    /// Takes up to `most` successes. Not inlined, so that its loops and those that pass the
    /// requests on each have the registers to themselves.
    #[inline(never)]
    pub(super) fn take_run(&mut self, most: usize) -> Option<Run<'_>> {
        let most = most.min(LONGEST_RUN);
        match self.family {
            Family::Mthca => self.take_run_of(Family::Mthca, most),
            Family::Mlx4 => self.take_run_of(Family::Mlx4, most),
        }
    }

    #[inline(always)]
    fn take_run_of(&mut self, family: Family, most: usize) -> Option<Run<'_>> {
        let (cursor, qp_table, copies) = self.cursor(family);
        let (entry, cqe, qp) = cursor.peek(qp_table)?;
        let Some(arrival) = success(family, &cqe)? else {
            let (sends, wqe_index) = qp.sends.as_mut()?;
            let slots = cursor.sends(entry, most, sends, wqe_index)?;
            cursor.advance(slots.len());
            return Some(Run::Plain(cqe.qpn, slots));
        };
        let arrivals = qp.arrivals(family, arrival);
        if !arrivals.are_plain() || !matches!(qp.receives, Receives::Own(_)) {
            return cursor.take_with_copies(arrival, entry, most, qp, copies);
        }
        let Receives::Own(receives) = &mut qp.receives else {
            return None;
        };
        let slots = cursor.take_own(arrivals, entry, most, receives, &mut [(); _], |_| ())?;
        Some(Run::Plain(cqe.qpn, slots))
    }
}

/// Nothing for a CQE that is a failure. For a success, what has arrived, if it is a receive's.
#[inline(always)]
fn success(family: Family, cqe: &Cqe) -> Option<Option<Arrival>> {
    // Asking this first keeps the compiler from testing for every outcome in turn.
    if cqe.send {
        if let Outcome::Sent(_) = cqe.outcome(family) {
            return Some(None);
        }
    } else if let Outcome::Received(arrival) = cqe.outcome(family) {
        return Some(Some(arrival));
    }
    cold_path();
    None
}

/// Passes a run's `entries` to `accept`, each with its index and one of `items`, and returns how many
/// it took.
#[inline(always)]
fn count_accepted<'a, T>(
    entries: impl Iterator<Item = Option<Written<'a>>>,
    items: impl Iterator<Item = T>,
    mut accept: impl FnMut(usize, &RawEntry, T) -> bool,
) -> usize {
    let mut len = 0;
    for (entry, item) in entries.zip(items) {
        match entry {
            Some(entry) if accept(len, &entry.read(), item) => len += 1,
            _ => {
                cold_path();
                break;
            }
        }
    }
    len
}

impl<'c> CqCursor<'c> {
    /// The next CQE.
    #[inline(always)]
    pub fn written(&self) -> Option<Written<'c>> {
        self.ring.written(self.family, self.index)
    }

    /// The same, decoded and with its QP, unless the table needs attention.
    #[inline(always)]
    fn peek<'a>(&self, qp_table: &'a mut QpTable) -> Option<(Written<'c>, Cqe, &'a mut CqQp)> {
        let entry = self.written()?;
        // Checked after the CQE is read: any QP that could cause it had logged its update by then.
        if !self.is_table_current() {
            return None;
        }
        let cqe = Cqe::decode_for(self.family, &entry.read());
        let qp = qp_table.cached(cqe.qpn)?;
        Some((entry, cqe, qp))
    }

    /// Whether the CQEs that have been read are of the QP that was found for them, and not perhaps
    /// of a new one with the same number.
    #[inline(always)]
    fn is_table_current(&self) -> bool {
        !self.updates.is_pending()
    }

    /// Up to `most` sends, which have the CQEs from the `first` on.
    #[inline(always)]
    fn sends<'a>(
        &self,
        first: Written<'_>,
        most: usize,
        sends: &'a mut Consumer,
        wqe_index: &WqeIndex,
    ) -> Option<Outstanding<'a>> {
        let named = |entry| wqe_index.index(self.family, Cqe::decode_for(self.family, &entry).wqe);
        let first_named = named(first.read());
        let (mut sends, mut len) = (sends.outstanding(), 1);
        let oldest = sends.oldest();
        if let silent @ 1.. = wqe_index.between(oldest, first_named) {
            cold_path();
            // Unsignalled sends come first. Any that has a buffer to return takes the slow path.
            sends = sends.pass_silent(silent)?;
        } else if most > 1
            && let entries = self.ring.run(self.index, first, most)
            && let run @ 2.. = count_accepted(entries, repeat(()), |_, _, ()| true)
            && self.is_table_current()
            // A CQE completes all the sends before its own, so only the last need be read.
            && let last = self.ring.reread(self.index.wrapping_add(run as u32 - 1))
            && wqe_index.between(oldest, named(last)) == run - 1
        {
            len = run;
        }
        sends.first(len)
    }

    /// Takes the receive that `entry`, the next, is for, if `accept` agrees.
    #[inline(always)]
    pub fn take_receive(
        self,
        entry: Written<'_>,
        receives: &mut Receives,
        accept: impl FnOnce(&mut WrSlot) -> bool,
    ) -> Option<WrSlot> {
        if let Receives::Own(receives) = receives {
            let mut slots = receives.outstanding();
            if !accept(slots.slots(1)?.next()?) {
                return None;
            }
            self.advance_past(entry);
            return slots.next();
        }
        // An SRQ's locked instruction costs far more than a jump out of line.
        cold_path();
        let Receives::Shared(slots, wqe_index) = receives else {
            return None;
        };
        let wqe = Cqe::decode_for(self.family, &entry.read()).wqe;
        let slot = slots.take_if(wqe_index.index(self.family, wqe), accept)?;
        self.advance_past(entry);
        Some(slot)
    }

    /// The same for a success, of which it gives what `each` makes.
    #[inline(always)]
    fn take_arrival<R>(
        self,
        arrivals: Arrivals,
        entry: Written<'_>,
        qp: &mut CqQp,
        each: &mut impl FnMut(Completion) -> R,
    ) -> Option<R> {
        let (qpn, mut copy) = (qp.qpn, RawEntry::default());
        let slot = self.take_receive(
            entry,
            &mut qp.receives,
            #[inline(always)]
            |slot| {
                copy = entry.read();
                arrivals.fill(slot, &copy)
            },
        )?;
        let details = arrivals.details(&copy);
        Some(each(Completion::received(
            qpn,
            slot,
            arrivals.arrival,
            &details,
        )))
    }

    /// Takes a run of receives that have details, or are an SRQ's. Inlined, its loops would take
    /// registers from those of plain runs.
    #[inline(never)]
    fn take_with_copies<'a>(
        self,
        arrival: Arrival,
        first: Written<'_>,
        most: usize,
        qp: &'a mut CqQp,
        copies: &'a mut Copies,
    ) -> Option<Run<'a>> {
        // Known here, the bound spares the copies a check for each CQE.
        let (of, most) = (|family| Self { family, ..self }, most.min(LONGEST_RUN));
        match self.family {
            Family::Mthca => of(Family::Mthca).take_copied(arrival, first, most, qp, copies),
            Family::Mlx4 => of(Family::Mlx4).take_copied(arrival, first, most, qp, copies),
        }
    }

    #[inline(always)]
    fn take_copied<'a>(
        self,
        arrival: Arrival,
        first: Written<'_>,
        most: usize,
        qp: &'a mut CqQp,
        copies: &'a mut Copies,
    ) -> Option<Run<'a>> {
        let (qpn, arrivals) = (qp.qpn, qp.arrivals(self.family, arrival));
        let Copies {
            immediates,
            details,
            slots: taken,
        } = copies;
        Some(match &mut qp.receives {
            Receives::Own(own) => {
                if arrivals.are_datagrams {
                    let slots = self.take_own(
                        arrivals,
                        first,
                        most,
                        own,
                        details,
                        #[inline(always)]
                        |entry| arrivals.datagram_details(entry),
                    )?;
                    Run::Datagrams(arrival, qpn, slots, details)
                } else {
                    let slots = self.take_own(
                        arrivals,
                        first,
                        most,
                        own,
                        immediates,
                        #[inline(always)]
                        |entry| arrivals.immediate(entry),
                    )?;
                    Run::Messages(arrival, qpn, slots, immediates)
                }
            }
            Receives::Shared(shared, wqe_index) => {
                let (srq, taken) = ((&**shared, *wqe_index), &mut taken[..most]);
                if arrivals.are_plain() {
                    let slots =
                        self.take_shared(arrivals, first, srq, taken, &mut [(); _], |_| ())?;
                    return Some(Run::SharedReceives(arrival, qpn, slots, &NO_DETAILS));
                }
                let slots = self.take_shared(
                    arrivals,
                    first,
                    srq,
                    taken,
                    details,
                    #[inline(always)]
                    |entry| arrivals.details(entry),
                )?;
                Run::SharedReceives(arrival, qpn, slots, details)
            }
            Receives::Elsewhere => return None,
        })
    }

    /// Takes a run of a QP's own receives, and fills `kept` with what `decode` makes of each CQE.
    #[inline(always)]
    fn take_own<'a, D>(
        self,
        arrivals: Arrivals,
        first: Written<'_>,
        most: usize,
        receives: &'a mut Consumer,
        kept: &mut [D; LONGEST_RUN],
        decode: impl Fn(&RawEntry) -> D,
    ) -> Option<Outstanding<'a>> {
        let mut slots = receives.outstanding();
        let entries = self.ring.run(self.index, first, most.min(slots.len()));
        let (places, kept) = (slots.slots(entries.len())?, &mut kept[..entries.len()]);
        // A slot that is filled and then not taken is either filled again, or flushed.
        let len = count_accepted(
            entries,
            places,
            #[inline(always)]
            |index, entry, slot| {
                kept[index] = decode(entry);
                arrivals.fill(slot, entry)
            },
        );
        if len == 0 || !self.is_table_current() {
            return None;
        }
        self.advance(len);
        slots.first(len)
    }

    /// The same for an SRQ's, which are moved to `taken`.
    #[inline(always)]
    fn take_shared<'a, D>(
        self,
        arrivals: Arrivals,
        first: Written<'_>,
        (slots, wqe_index): (&SharedSlots, WqeIndex),
        taken: &'a mut [WrSlot],
        kept: &mut [D; LONGEST_RUN],
        decode: impl Fn(&RawEntry) -> D,
    ) -> Option<&'a mut [WrSlot]> {
        let entries = self.ring.run(self.index, first, taken.len());
        let (taken, kept) = (&mut taken[..entries.len()], &mut kept[..entries.len()]);
        let len = count_accepted(
            entries,
            repeat(()),
            #[inline(always)]
            |index, entry, ()| {
                let wqe = wqe_index.index(self.family, Cqe::decode_for(self.family, entry).wqe);
                kept[index] = decode(entry);
                // A slot cannot be put back, so the table is checked for each.
                if self.is_table_current()
                    && let Some(slot) = slots.take_if(
                        wqe,
                        #[inline(always)]
                        |slot| arrivals.fill(slot, entry),
                    )
                {
                    taken[index].refill(slot);
                    return true;
                }
                false
            },
        );
        if len == 0 {
            return None;
        }
        self.advance(len);
        Some(&mut taken[..len])
    }

    /// Gives `len` CQEs back.
    #[inline(always)]
    pub fn advance(self, len: usize) {
        let (family, ring, index) = (self.family, self.ring, self.index);
        self.advance_with(
            len,
            #[inline(always)]
            || ring.give_back(family, index, len),
        );
    }

    /// The same for just the next, which need not be found again.
    #[inline(always)]
    fn advance_past(self, entry: Written<'_>) {
        let family = self.family;
        self.advance_with(
            1,
            #[inline(always)]
            || entry.give_back(family),
        );
    }

    /// Ends by writing the consumer index to the CQ's doorbell record (`set_ci_db`).
    #[inline(always)]
    fn advance_with(self, len: usize, give_back: impl FnOnce()) {
        let index = self.index.wrapping_add(len as u32);
        *self.consumer = index;
        self.updates.set_consumer(index);
        give_back();
        let record = ConsumerRecord {
            index,
            ..Default::default()
        };
        self.record.release(record.encode_for(self.family));
    }
}
