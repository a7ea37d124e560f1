//! Polling: from CQEs to completions.

use std::sync::atomic::Ordering;

use uhca_fw_cmds::cqe::{Cqe, Failure, Outcome, RawEntry};
use uhca_fw_cmds::trace::Kind;
use uhca_fw_cmds::{Family, Layout};
use zerocopy::IntoBytes;

use super::Cq;
use crate::error::{Error, Result};
use crate::queue::WrSlot;
use crate::verbs::completion::{Completion, Status};
use crate::verbs::explanation::Explanation;

impl Cq {
    /// Takes the next completion, if there is one.
    ///
    /// This takes no lock, allocates nothing and makes no system call, except just after one of
    /// its QPs was made, reset or dropped.
    #[inline(always)]
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        match self.take_one(&mut std::convert::identity) {
            Some(completion) => Ok(Some(completion)),
            None => {
                // Were the slow path to write straight into the caller's result, the fast path too
                // would have to go through memory, with every field, wanted or not.
                let mut completion = None;
                self.poll_into(&mut completion)?;
                Ok(completion)
            }
        }
    }

    /// Passes up to `most` completions to `each`, in order, and returns how many.
    ///
    /// For several, this costs about half of what [`Cq::poll`] does. A request's place is free by
    /// the time that `each` has it, so `each` can post again. An error waits for the next call if
    /// this one has passed anything on. If `each` panics, some later completions may be dropped.
    #[inline(always)]
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll_each(&mut self, most: usize, mut each: impl FnMut(Completion)) -> Result<usize> {
        if most == 1 && self.poll_quickly(&mut each) {
            return Ok(1);
        }
        let mut left = most;
        while left > 0 {
            if most > 1
                && let Some(run) = self.take_run(left)
            {
                left -= run.pass_on(&mut each);
                continue;
            }
            match self.poll_slow(left == most) {
                Ok(Some(completion)) => each(completion),
                Err(error) if left == most => return Err(error),
                // An error in a later round persists, so the next call reports it.
                Ok(None) | Err(_) => break,
            }
            left -= 1;
        }
        Ok(most - left)
    }

    /// Passes the next completion to `take` if it is an ordinary success, and says whether it was.
    ///
    /// This is the part of [`Cq::poll`] that makes no call, for a caller that keeps the rest out of
    /// line. If it is false, only a full poll can tell whether the CQ is empty.
    #[inline(always)]
    #[doc(hidden)]
    pub fn poll_quickly(&mut self, mut take: impl FnMut(Completion)) -> bool {
        self.take_one(&mut take).is_some()
    }

    /// A poll for the event loop, which an ordinary empty poll would re-enter. It gives the CQE
    /// too, and is only for a CQ whose requests are all signalled.
    pub(crate) fn poll_entry(&mut self) -> Result<Option<(Completion, Cqe)>> {
        let Some(entry) = self.ring.peek(self.family, self.consumer) else {
            return Ok(None);
        };
        let cqe = Cqe::decode_for(self.family, &entry);
        Ok(self.poll_slow(true)?.map(|completion| (completion, cqe)))
    }

    /// As [`Cq::poll`], but never calls `idle`, which would re-enter the event loop. It is only for a
    /// CQ whose requests are all signalled.
    pub(crate) fn poll_without_idling(&mut self) -> Result<Option<Completion>> {
        match self.poll_slow(false)? {
            None if self.is_empty() => self.check_failure(),
            // A CQE that has only just come, or that makes no sense.
            None => self.poll_slow(true),
            completion => Ok(completion),
        }
    }

    #[inline(never)]
    fn poll_into(&mut self, completion: &mut Option<Completion>) -> Result<()> {
        self.poll_slow(true).map(|polled| *completion = polled)
    }

    /// The slow path, for a completion of any kind. Unless this is the `first` of a call, a CQE
    /// that makes no sense is left for the next, and an empty CQ is not checked for failure.
    #[inline(never)]
    fn poll_slow(&mut self, first: bool) -> Result<Option<Completion>> {
        let family = self.family;
        loop {
            let entry = self.ring.peek(family, self.consumer);
            // After the CQE is read: any QP that could cause it had logged its update by then.
            if self.shared.updates.is_pending() {
                let left = (self.qp_table).apply_updates(&self.shared.updates, self.consumer);
                if self.tracer.is_some() {
                    self.qp_table.clear_cache();
                }
                if let Some(left) = left {
                    return self.flush_request(left).map(Some);
                }
            }
            let Some(entry) = entry else {
                return if first { self.on_empty() } else { Ok(None) };
            };
            let index = self.consumer;
            let taken = match self.take(&entry) {
                Some(completion) => Ok(completion),
                None if first => Err(self.reject(entry)),
                None => return Ok(None),
            };
            if self.tracer.is_some() {
                self.trace(index, &entry);
            }
            if let Some(completion) = taken? {
                return Ok(Some(completion));
            }
        }
    }

    /// Traces CQE number `index` once it is used up, and keeps the next poll on the slow path.
    #[cold]
    fn trace(&mut self, index: u32, entry: &RawEntry) {
        self.qp_table.clear_cache();
        if let Some(tracer) = self.tracer.as_ref().filter(|_| self.consumer != index) {
            tracer.show(Kind::Cqe, self.shared.number, &[entry.as_bytes()]);
        }
    }

    /// Ends the oldest request that `entry` completes, and gives its completion if that is wanted.
    /// `None` if `entry` matches no request.
    fn take(&mut self, entry: &RawEntry) -> Option<Option<Completion>> {
        let (family, cqe) = (self.family, Cqe::decode_for(self.family, entry));
        let (outcome, (cursor, qp_table, _)) = (cqe.outcome(family), self.cursor(family));
        let qp = qp_table.lookup(cqe.qpn)?;
        let (slot, is_named) = match outcome.is_send() {
            true => self.end_send(family, &cqe)?,
            false => {
                let written = cursor.written()?;
                let mut slot = cursor.take_receive(written, &mut qp.receives, |_| true)?;
                if let Outcome::Received(arrival) = outcome {
                    let arrivals = qp.arrivals(family, arrival);
                    return Some(Some(match arrivals.fill(&mut slot, entry) {
                        true => {
                            Completion::received(cqe.qpn, slot, arrival, &arrivals.details(entry))
                        }
                        false => Completion::of(cqe.qpn, slot).failed(Status::LocalLength, 0),
                    }));
                }
                (slot, true)
            }
        };

        let is_awaited = slot.is_awaited();
        let completion = Completion::of(cqe.qpn, slot);
        Some(match outcome {
            Outcome::Failed { .. } if is_named => {
                let failure = Failure::decode_for(family, entry);
                let status = Status::from_syndrome(failure.syndrome);
                Some(Completion {
                    explanation: self.explain(cqe.qpn, status).map(Explanation::new),
                    ..completion.failed(status, failure.vendor_syndrome)
                })
            }
            _ => is_awaited.then_some(completion),
        })
    }

    #[cold]
    fn explain(&self, qpn: u32, status: Status) -> Option<String> {
        use Status::*;
        let by_peer = match status {
            RemoteInvalidRequest | RemoteAccess | RemoteOperation => true,
            LocalLength | LocalProtection | LocalAccess => false,
            _ => return None,
        };
        self.ucontext().pci.function.why_refused(qpn, by_peer)
    }

    /// Ends the oldest send that `cqe` completes, and says whether it is the one that `cqe` names.
    /// Earlier sends were unsignalled, and succeeded; the CQE stays until its own send's turn.
    #[inline(always)]
    fn end_send(&mut self, family: Family, cqe: &Cqe) -> Option<(WrSlot, bool)> {
        let (sends, wqe_index) = self.qp_table.cached(cqe.qpn)?.sends.as_mut()?;
        let sends = sends.outstanding();
        let before = wqe_index.between(sends.oldest(), wqe_index.index(family, cqe.wqe));
        let slot = sends.first(before + 1)?.next()?;
        if before == 0 {
            self.advance(family);
        }
        Some((slot, before == 0))
    }

    /// Gives the entry at the consumer index back to the card.
    #[inline(always)]
    pub(super) fn advance(&mut self, family: Family) {
        self.cursor(family).0.advance(1);
    }

    #[cold]
    fn reject(&mut self, entry: RawEntry) -> Error {
        self.advance(self.family);
        Error::bad_answer(format!(
            "a completion for no posted request, {:?}",
            Cqe::decode_for(self.family, &entry)
        ))
    }

    /// Returns a request that the card will never end, unless it may still be using the buffer.
    #[cold]
    fn flush_request(&self, (qpn, slot): (u32, WrSlot)) -> Result<Completion> {
        let pci = &self.ucontext().pci;
        if pci.memory.is_exposed() {
            pci.check()?;
        }
        Ok(Completion::of(qpn, slot).failed(Status::Flushed, 0))
    }

    fn on_empty(&mut self) -> Result<Option<Completion>> {
        self.ucontext().event_loop.idle();
        self.check_failure()
    }

    /// What an empty CQ gives: a failed card's requests and then its error, or the CQ's overrun.
    #[inline(always)]
    fn check_failure(&mut self) -> Result<Option<Completion>> {
        if let Err(failure) = self.ucontext().pci.check() {
            // The card may have written a last entry between our look and its being stopped.
            if !self.is_empty() {
                return Ok(None);
            }
            return self
                .qp_table
                .take_any()
                .map_or(Err(failure), |left| self.flush_request(left).map(Some));
        }
        if self.shared.cq_events.failed.load(Ordering::Acquire) && self.is_empty() {
            return Err(Error::CqOverrun {
                cq: self.shared.number,
            });
        }
        Ok(None)
    }
}
