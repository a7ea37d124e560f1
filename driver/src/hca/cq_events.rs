//! The delivery of a CQ's completion events to its channel.
//!
//! The card and the channel are armed separately: `Cq::wait` arms only the card, and a QP's drop
//! disarms only the channel. An event that finds the channel disarmed is remembered, because the
//! card will not report those completions again.

use std::mem::replace;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use super::event::CqId;
use crate::sync::lock;

/// Delivers a CQ's notifications: to its channel, or to a function of the user's.
pub(crate) type Notify = Box<dyn Fn(CqId) + Send + Sync>;

/// A CQ's event state, which the event loop updates.
#[derive(Default)]
pub(crate) struct CqEvents {
    events: AtomicU32,
    pub failed: AtomicBool,
    arming: Mutex<Arming>,
    channel: Option<Notify>,
}

#[derive(Default, PartialEq, Eq)]
enum Arming {
    #[default]
    Disarmed,
    /// The channel is owed a notification.
    Armed,
    /// An event came while the channel was disarmed.
    Missed,
}

impl CqEvents {
    pub fn new(channel: Option<Notify>) -> Self {
        Self {
            channel,
            ..Default::default()
        }
    }

    /// How many completion events the CQ has raised.
    pub fn events(&self) -> u32 {
        self.events.load(Ordering::Acquire)
    }

    /// Arms the channel, and says whether it has missed an event.
    pub fn arm(&self) -> bool {
        replace(&mut *lock(&self.arming), Arming::Armed) == Arming::Missed
    }

    /// Forgets a missed event if the CQ `is_empty`, since its completions have then been polled.
    pub fn forget_missed(&self, is_empty: impl FnOnce() -> bool) {
        let mut arming = lock(&self.arming);
        if *arming == Arming::Missed && is_empty() {
            *arming = Arming::Disarmed;
        }
    }

    /// Takes a completion event of CQ `number`.
    pub fn take_event(&self, number: u32) {
        // Counted first, so that whoever the channel wakes arms with the new sequence number.
        self.events.fetch_add(1, Ordering::Release);
        let mut arming = lock(&self.arming);
        if !self.fire(&mut arming, number) {
            *arming = Arming::Missed;
        }
    }

    /// Notifies the channel, if armed, that a poll of CQ `number` has something to return.
    pub fn notify(&self, number: u32) {
        self.fire(&mut lock(&self.arming), number);
    }

    fn fire(&self, arming: &mut Arming, number: u32) -> bool {
        let is_armed = *arming == Arming::Armed;
        if is_armed {
            *arming = Arming::Disarmed;
            if let Some(channel) = &self.channel {
                channel(CqId(number));
            }
        }
        is_armed
    }
}
