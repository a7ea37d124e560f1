//! When a QP works: at its doorbell, and at its timers.

use std::time::Duration;

use uhca_fw_cmds::icm::Object;

use super::Card;
use super::resources::{Chip, Timer};
use super::seeded::{Deed, Lateness};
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

impl Card {
    /// Lets a QP work, then gives it the turns and the timer that it now needs.
    #[inline]
    pub(super) fn with_qp<T>(
        &mut self,
        number: u32,
        work: impl FnOnce(&mut Qp, &mut Chip) -> T,
    ) -> Option<T> {
        let (chip, turns) = (&mut self.chip, &mut self.volatile.turns);
        let qp = self.volatile.qps.get_mut(&chip.index(Object::Qp, number));
        let qp = qp.filter(|qp| qp.context.number == number)?;
        chip.memory.set_in_turn(true);
        chip.memory.privileged = qp.context.reserved_lkey;
        let result = work(qp, chip);
        chip.memory.set_in_turn(false);
        if chip.lost_completion {
            qp.fail_fatally(chip);
            chip.lost_completion = false;
        }
        if !chip.nonsense_cqes.is_empty() {
            chip.push_nonsense_cqes(qp);
        }
        if chip.is_seeded() {
            chip.memory.cache.report(&mut chip.rules);
        }

        if qp.responder.has_replies() && !std::mem::replace(&mut qp.responder.in_line, true) {
            turns.responding.push_back(number);
        }
        if qp.requester.may_proceed && !std::mem::replace(&mut qp.requester.in_line, true) {
            turns.requesting.push_back(number);
        }
        // A timer that is early is left to fire, so that most messages do not touch the set.
        if let Some(deadline) = qp
            .deadline()
            .filter(|&deadline| qp.timer.is_none_or(|set| deadline < set))
        {
            chip.cancel(qp.timer.replace(deadline), Timer::Qp(number));
            chip.timers.insert((deadline, Timer::Qp(number)));
        }
        Some(result)
    }

    /// A doorbell for a send queue, with what its family does to the ring's cursor.
    pub(super) fn ring_send_queue(
        &mut self,
        number: u32,
        uar: u32,
        announce: impl FnOnce(&mut Chip, &SendRing, &mut Cursor),
    ) {
        let rung = self.with_qp(number, |qp, chip| {
            if chip.is_own_uar(Named("QP", number), qp.context.uar, uar) {
                announce(chip, &qp.send.ring, &mut qp.send.cursor);
                if chip.is_seeded() {
                    qp.send.notice(chip, None);
                }
                match &mut chip.lateness {
                    Some(late) => late.put_off(chip.now, Deed::Start(number)),
                    None => qp.requester.may_proceed = true,
                }
            }
        });
        if rung.is_none() {
            self.chip.rules.broke(
                Rule::Doorbell,
                Named("QP", number),
                format_args!("it was rung on UAR {uar} while in reset"),
            );
        }
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Duration> {
        let works = self.is_bus_master();
        let timer = self.chip.timers.first().filter(|_| works);
        let late = (self.chip.lateness.as_ref())
            .filter(|late| works || late.is_overfull())
            .and_then(Lateness::next_deadline);
        let own = earlier(late, self.volatile.hcr.due);
        earlier(timer.map(|(deadline, _)| *deadline), own)
    }

    /// One QP can put off a ringful of flushes, and many may take their turns in one call.
    #[inline(always)]
    pub(super) fn catch_up_if_overfull(&mut self) {
        if self
            .chip
            .lateness
            .as_ref()
            .is_some_and(Lateness::is_overfull)
        {
            self.catch_up(Duration::ZERO);
        }
    }

    pub fn fire_timers(&mut self) {
        self.run_late_command();
        if !self.is_bus_master() {
            if let Some(late) = &mut self.chip.lateness {
                late.drop_excess();
            }
            return;
        }
        self.catch_up(self.chip.now);
        while self
            .chip
            .timers
            .first()
            .is_some_and(|(deadline, _)| *deadline <= self.chip.now)
        {
            self.catch_up_if_overfull();
            match self.chip.timers.pop_first() {
                Some((_, Timer::Cq(number))) => self.chip.notify_if_due(number),
                Some((_, Timer::Qp(number))) => {
                    self.with_qp(number, |qp, chip| qp.wake(chip));
                }
                Some((_, Timer::Sweep)) => self.sweep(),
                None => {}
            }
        }
    }
}
