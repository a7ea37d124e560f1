//! Polling QPs in the error state for receives to flush.
//!
//! No doorbell announces a receive, yet Linux's `ib_drain_rq` waits for one to be flushed, so the
//! card must poll. A QP does that itself for a while after it fails, which is when most come. From
//! then on one timer scans all such QPs, at a rate whose cost does not grow with their number.

use std::collections::BTreeSet;
use std::time::Duration;

use uhca_fw_cmds::context::QpState;
use uhca_fw_cmds::icm::Object;

use super::Card;
use super::resources::{Timer, TimerSet};

/// The pause before a scan, for each QP of its width.
const PAUSE_PER_QP: Duration = Duration::from_micros(1);
/// The width after a scan that found a receive. Each that finds none doubles it.
const NARROWEST: usize = 256;
/// The width stops growing at this many times the QPs that there are.
const IDLE_FACTOR: usize = 128;

/// The failed QPs that have stopped polling for themselves. While there are any, a scan is due.
#[derive(Default)]
pub struct FlushPoll {
    /// A QP that has been reset stays until a scan meets it.
    qps: BTreeSet<u32>,
    /// The QP that last had a receive. Programs mostly drain QPs in order, so its neighbours are next.
    centre: u32,
    /// How many QPs around the centre the next scan may poll.
    width: usize,
    /// When a scan must cover every QP, however often narrow ones find receives.
    whole_due: Duration,
}

impl FlushPoll {
    fn widest(&self) -> usize {
        IDLE_FACTOR * self.qps.len().max(NARROWEST)
    }

    fn next_qps(&mut self, now: Duration) -> Vec<u32> {
        let reach = self.width / 2;
        if reach >= self.qps.len() || now >= self.whole_due {
            self.whole_due = now + PAUSE_PER_QP * self.widest() as u32;
            return self.qps.iter().copied().collect();
        }
        let below = self.qps.range(..self.centre).rev().take(reach);
        let above = self.qps.range(self.centre..).take(reach);
        below.chain(above).copied().collect()
    }

    /// Takes over from a failed QP that has stopped polling for itself.
    pub fn add(&mut self, qpn: u32, now: Duration, timers: &mut TimerSet) {
        let was_idle = self.qps.is_empty();
        self.qps.insert(qpn);
        if was_idle {
            self.schedule(usize::MAX, now, timers);
        }
    }

    fn schedule(&mut self, width: usize, now: Duration, timers: &mut TimerSet) {
        self.width = width.min(self.widest());
        timers.insert(now + PAUSE_PER_QP * self.width as u32, Timer::FlushPoll);
    }
}

impl Card {
    /// Whether a QP has receives to flush. `None` if it has left the error state.
    fn has_receives(&mut self, qpn: u32) -> Option<bool> {
        let qp = self.volatile.qps.get(self.res.index(Object::Qp, qpn))?;
        let context = &qp.context;
        (context.number == qpn && context.state == QpState::ERROR && !context.uses_srq)
            .then(|| qp.receive.available(&mut self.res) > 0)
    }

    pub(super) fn has_receives_to_flush(&mut self) -> bool {
        let qps = Vec::from_iter(self.res.flush_poll.qps.iter().copied());
        (qps.into_iter()).any(|qpn| self.has_receives(qpn) == Some(true))
    }

    pub(super) fn flush_poll(&mut self) {
        let (mut width, mut posted) = (2 * self.res.flush_poll.width, Vec::new());
        for qpn in self.res.flush_poll.next_qps(self.res.now) {
            self.res.counters.flush_polls += 1;
            match self.has_receives(qpn) {
                Some(false) => continue,
                Some(true) => {
                    (self.res.flush_poll.centre, width) = (qpn, NARROWEST);
                    posted.push(qpn);
                }
                None => {}
            }
            self.res.flush_poll.qps.remove(&qpn);
        }
        if !self.res.flush_poll.qps.is_empty() {
            (self.res.flush_poll).schedule(width, self.res.now, &mut self.res.timers);
        }
        // These flush, and poll for themselves again.
        for qpn in posted {
            self.run_delayed_if_overfull();
            self.with_qp(qpn, |qp, res| qp.fail(res));
        }
    }
}
