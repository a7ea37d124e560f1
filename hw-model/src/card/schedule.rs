//! When a QP works: at its doorbell, and at its timers.

use std::time::Duration;

use uhca_fw_cmds::icm::Object;

use super::Card;
use super::resources::{Resources, Timer};
use super::seeded::{DelayQueue, Delayed};
use super::send_queue::{Cursor, SendRing};
use super::transport::Qp;
use crate::rules::{Named, Rule};

#[inline(always)]
pub fn earlier(one: Option<Duration>, other: Option<Duration>) -> Option<Duration> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        _ => one.or(other),
    }
}

#[cold]
fn end_unusual_turn(qp: &mut Qp, res: &mut Resources) {
    if res.lost_completion {
        qp.fail_fatally(res);
        res.lost_completion = false;
    }
    if !res.nonsense_cqes.is_empty() {
        res.push_nonsense_cqes(qp);
    }
    if res.is_seeded() {
        qp.set_timer(res);
        res.memory.tlb.restart(false);
        res.memory.mtt_cache.report(&mut res.rules);
    }
}

impl Card {
    /// Lets a QP work, then queues it if it has something to send.
    #[inline(always)]
    pub(super) fn with_qp<T>(
        &mut self,
        number: u32,
        work: impl FnOnce(&mut Qp, &mut Resources) -> T,
    ) -> Option<T> {
        let (res, turns) = (&mut self.res, &mut self.volatile.turns);
        let qp = self.volatile.qps.get_mut(res.index(Object::Qp, number));
        let qp = qp.filter(|qp| qp.context.number == number)?;
        if res.is_seeded() {
            res.memory.tlb.restart(true);
        }
        res.memory.privileged = qp.context.reserved_lkey;
        let result = work(qp, res);
        if res.lost_completion || !res.nonsense_cqes.is_empty() || res.is_seeded() {
            end_unusual_turn(qp, res);
        }

        if qp.can_reply() && !std::mem::replace(&mut qp.responder.is_queued, true) {
            turns.responding.push_back(number);
        }
        if qp.requester.may_send && !std::mem::replace(&mut qp.requester.is_queued, true) {
            turns.requesting.push_back(number);
        }
        Some(result)
    }

    /// A send doorbell. `update_cursor` does the family's own part.
    pub(super) fn ring_send_queue(
        &mut self,
        number: u32,
        uar: u32,
        update_cursor: impl FnOnce(&mut Resources, &SendRing, &mut Cursor),
    ) {
        let rung = self.with_qp(number, |qp, res| {
            if res.is_own_uar(Named("QP", number), qp.context.uar, uar) {
                update_cursor(res, &qp.send.ring, &mut qp.send.cursor);
                if res.is_seeded() {
                    qp.send.prefetch(res, None);
                }
                match &mut res.delays {
                    Some(delays) => delays.defer(res.now, Delayed::Doorbell(number)),
                    None => qp.requester.may_send = true,
                }
            }
        });
        if rung.is_none() {
            let detail = format_args!("it was rung on UAR {uar} while in reset");
            self.res
                .rules
                .broke(Rule::Doorbell, Named("QP", number), detail);
        }
    }

    #[inline(always)]
    pub fn next_deadline(&self) -> Option<Duration> {
        let timer = self.res.timers.next().filter(|_| self.is_bus_master());
        match &self.res.delays {
            None => timer,
            Some(delays) => earlier(timer, self.next_delayed(delays)),
        }
    }

    #[cold]
    fn next_delayed(&self, delays: &DelayQueue) -> Option<Duration> {
        let delayed = match self.is_bus_master() {
            true => earlier(delays.next_deadline(), delays.writes.next_due()),
            false => delays.next_deadline().filter(|_| delays.is_overfull()),
        };
        earlier(delayed, delays.command_due)
    }

    /// Bounds the delay queue: one QP can defer a ringful of flushes, and many may work in one call.
    #[inline(always)]
    pub(super) fn run_delayed_if_overfull(&mut self) {
        if self
            .res
            .delays
            .as_ref()
            .is_some_and(DelayQueue::is_overfull)
        {
            self.run_delayed(Duration::ZERO);
        }
    }

    pub fn fire_timers(&mut self) {
        if !self.is_bus_master() {
            return;
        }
        self.res.land(self.res.now);
        while self.res.timers.is_due(self.res.now) {
            self.run_delayed_if_overfull();
            match self.res.timers.pop_first() {
                Some(Timer::Cq(number)) => self.res.notify_if_due(number),
                Some(Timer::Qp(number)) => {
                    self.with_qp(number, |qp, res| qp.wake(res));
                }
                Some(Timer::FlushPoll) => self.flush_poll(),
                None => {}
            }
        }
    }
}
