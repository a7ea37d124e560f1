//! Every deadline of a fabric, in one place.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::cables::PortId;
use crate::deadlines::Deadlines;

/// What a deadline is for. Each has at most one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Alarm {
    /// The earliest of a card's own timers.
    Card(usize),
    /// A switch is to send its trap.
    Trap(usize),
    /// The built-in SM is to ask again.
    Sm,
    /// A cable that flaps is to come back.
    Plug(PortId),
    /// A served card's link may have finished training.
    Trained(PortId),
    /// A port's cable has room for more data.
    Credit(PortId),
    /// The next scheduled fault is due.
    Fault,
    /// A probe has waited for as long as the packets on its path.
    Probe,
}

#[derive(Default)]
pub struct Timers {
    by_time: Deadlines<Alarm>,
    by_alarm: FxHashMap<Alarm, Duration>,
}

impl Timers {
    /// Replaces the alarm's deadline, or with `None` cancels it.
    pub fn set(&mut self, alarm: Alarm, deadline: Option<Duration>) {
        if let Some(old) = self.by_alarm.remove(&alarm) {
            self.by_time.remove(old, alarm);
        }
        if let Some(deadline) = deadline {
            self.by_alarm.insert(alarm, deadline);
            self.by_time.insert(deadline, alarm);
        }
    }

    pub fn alarms(&self) -> impl Iterator<Item = Alarm> {
        self.by_time.purposes()
    }

    #[inline]
    pub fn next(&self) -> Option<Duration> {
        self.by_time.next()
    }

    #[inline]
    pub fn is_due(&self, now: Duration) -> bool {
        self.by_time.is_due(now)
    }

    #[inline]
    pub fn pop_due(&mut self, now: Duration) -> Option<Alarm> {
        if !self.is_due(now) {
            return None;
        }
        let alarm = self.by_time.pop_first()?;
        self.by_alarm.remove(&alarm);
        Some(alarm)
    }
}
