//! From a CQ's events to its channel.
//!
//! The card's arming and the channel's are not one: `Cq::wait` arms only the card, and a QP's drop
//! disarms only the channel. An event that finds the channel disarmed is remembered, because the
//! card will not report those completions again.

use std::mem::replace;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use super::event::CqId;
use crate::sync::lock;

/// Delivers a CQ's notifications: to its channel, or to a function of the user's.
pub(crate) type Notify = Box<dyn Fn(CqId) + Send + Sync>;

/// What the service tells a CQ.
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
    /// An event has come while it was disarmed.
    Missed,
}

impl CqEvents {
    pub fn new(channel: Option<Notify>) -> Self {
        Self {
            channel,
            ..Default::default()
        }
    }

    /// The CQ's completion events so far.
    pub fn events(&self) -> u32 {
        self.events.load(Ordering::Acquire)
    }

    /// Arms the channel, and says whether it has missed an event.
    pub fn arm(&self) -> bool {
        replace(&mut *lock(&self.arming), Arming::Armed) == Arming::Missed
    }

    /// Forgets a missed event if the CQ `is_empty`, and so has nothing left that it was for.
    pub fn forget_missed(&self, is_empty: impl FnOnce() -> bool) {
        let mut arming = lock(&self.arming);
        if *arming == Arming::Missed && is_empty() {
            *arming = Arming::Disarmed;
        }
    }

    /// Takes a completion event of CQ `number`.
    pub fn take_event(&self, number: u32) {
        // Counted first, so that whoever the channel wakes arms with the new number.
        self.events.fetch_add(1, Ordering::Release);
        let mut arming = lock(&self.arming);
        if !self.fire(&mut arming, number) {
            *arming = Arming::Missed;
        }
    }

    /// Tells the channel that a poll of CQ `number` has something to say, if it is armed.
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
