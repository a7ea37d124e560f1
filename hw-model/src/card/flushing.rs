//! Finding the receives that are posted to failed QPs.
//!
//! No doorbell announces a receive, yet Linux's `ib_drain_rq` waits for one to be flushed, so the
//! card must look. A QP does that itself for a while after it fails, which is when most come. From
//! then on one timer sweeps all such QPs, at a pace whose cost does not grow with their number.

use std::collections::BTreeSet;
use std::time::Duration;

use uhca_fw_cmds::context::QpState;
use uhca_fw_cmds::icm::Object;

use super::{Card, Chip, Timer};

/// The pause for each QP, after a sweep that found a receive.
const PAUSE_PER_QP: Duration = Duration::from_micros(1);
/// Fewer QPs are swept no more often than this many, as waking costs more than looking.
const FEW: usize = 256;
/// Each sweep that finds nothing doubles the pause, up to this many times.
const MOST_DOUBLINGS: u32 = 7;

/// The failed QPs that have stopped looking for themselves. While there are any, a sweep is due.
#[derive(Default)]
pub struct Sweep {
    /// One that has been reset stays until the next sweep.
    qps: BTreeSet<u32>,
    doublings: u32,
}

impl Chip {
    /// Has the sweeps take over from a failed QP.
    pub fn add_to_sweep(&mut self, qpn: u32) {
        let was_idle = self.sweep.qps.is_empty();
        self.sweep.qps.insert(qpn);
        if was_idle {
            self.schedule_sweep(MOST_DOUBLINGS);
        }
    }

    fn schedule_sweep(&mut self, doublings: u32) {
        self.sweep.doublings = doublings.min(MOST_DOUBLINGS);
        let pause = PAUSE_PER_QP * self.sweep.qps.len().max(FEW) as u32;
        let due = self.now + pause * (1 << self.sweep.doublings);
        self.timers.insert((due, Timer::Sweep));
    }
}

impl Card {
    /// Whether a QP has receives to flush. `None` if it is no longer a failed one.
    fn has_receives(&mut self, qpn: u32) -> Option<bool> {
        let qp = self.volatile.qps.get(&self.chip.index(Object::Qp, qpn))?;
        let context = &qp.context;
        (context.number == qpn && context.state == QpState::ERROR && !context.uses_srq)
            .then(|| qp.receive.available(&mut self.chip) > 0)
    }

    pub(super) fn sweep_would_flush(&mut self) -> bool {
        let qps = Vec::from_iter(self.chip.sweep.qps.iter().copied());
        (qps.into_iter()).any(|qpn| self.has_receives(qpn) == Some(true))
    }

    pub(super) fn sweep(&mut self) {
        let (mut qps, mut posted) = (std::mem::take(&mut self.chip.sweep.qps), Vec::new());
        self.chip.counters.flush_polls += qps.len() as u64;
        qps.retain(|&qpn| {
            let has_receives = self.has_receives(qpn);
            posted.extend((has_receives == Some(true)).then_some(qpn));
            has_receives == Some(false)
        });
        self.chip.sweep.qps = qps;
        if !self.chip.sweep.qps.is_empty() {
            let doublings = self.chip.sweep.doublings + 1;
            (self.chip).schedule_sweep(if posted.is_empty() { doublings } else { 0 });
        }
        // These flush, and look for themselves again.
        for qpn in posted {
            self.catch_up_if_overfull();
            self.with_qp(qpn, |qp, chip| qp.fail(chip));
        }
    }
}
