//! Waking the process at the other end of a link.

use std::os::fd::RawFd;
use std::time::Instant;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::IpcLink;
use crate::fabric::Polled;
use crate::ipc::ping_pong::Packet;
use crate::ipc::poll_policy::Activity;
use crate::ipc::ring::{Waiter, Wakeup, record_bytes};
use crate::link::Burst;

/// The yields in vain after which polls sleep. They take about a time slice, so the peer's
/// thread then gives this CPU up.
const MOST_YIELDS: u32 = 1 << 13;

/// One-sided requests from another process.
#[derive(Clone, Copy)]
pub struct Requests {
    pub count: u32,
    /// Where that process polls, if it does.
    pub cpu: Option<usize>,
    /// Whether the last answers a write, and the program's own poll could take the next.
    pub is_ping_pong: bool,
}

impl IpcLink {
    /// Whether a round would do nothing at all for it.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.rings.waiting() == 0 && !self.is_congested() && self.waker.is_some()
    }

    /// Whether a round would find a record, room that is waited for, or an end. This makes no system call.
    pub fn has_work(&self) -> bool {
        self.rings.waiting() > 0 && !self.blocked
            || self.corrupt
            || self.is_congested() && self.rings.has_credits()
    }

    /// As [`Self::has_work`], for the program's own poll on `cpu`.
    #[inline]
    pub fn poll(&mut self, cpu: Option<usize>) -> Polled {
        self.activity.polled = true;
        self.ping_pong.note_empty_poll();
        self.rings.set_cpu(Waiter::Poller, cpu);
        if self.has_work() && !self.keeps_ack_back() {
            Polled::Work
        } else if cpu.is_none() || self.rings.their_cpu(Waiter::Spinner) != cpu {
            self.yields = 0;
            Polled::Nothing
        } else if self.yields < MOST_YIELDS {
            self.yields += 1;
            Polled::PeerNeedsCpu
        } else {
            Polled::PeerIsStarved
        }
    }

    #[inline]
    fn keeps_ack_back(&mut self) -> bool {
        let has_only_a_header = self.rings.waiting() == record_bytes(0);
        self.polled_for && has_only_a_header && self.ping_pong.keeps_ack_back(Instant::now)
    }

    /// Notes a burst from a peer's card.
    #[inline]
    pub fn note_received(&mut self, burst: &Burst) {
        self.one_sided = (self.one_sided).saturating_add(burst.header.is_one_sided().into());
        self.ping_pong.received(Packet::of(burst), Instant::now);
    }

    /// Those that have come since the last call, if any have.
    pub fn take_requests(&mut self) -> Option<Requests> {
        let count = std::mem::take(&mut self.one_sided);
        (count > 0).then(|| Requests {
            count,
            cpu: self.rings.their_cpu(Waiter::Poller),
            is_ping_pong: self.ping_pong.is_under_way(),
        })
    }

    /// Tells the other process where this one's thread spins, so that a poll there yields to it.
    #[inline]
    pub fn announce_spinner(&mut self, cpu: Option<usize>) {
        self.rings.set_cpu(Waiter::Spinner, cpu);
    }

    /// What has happened since the last call.
    pub fn activity(&mut self) -> Activity {
        Activity {
            has_work: self.has_work(),
            ..std::mem::take(&mut self.activity)
        }
    }

    /// Asks to be woken for any work or, while a thread polls, stops asking.
    pub fn prepare_to_sleep(&mut self, polled_for: bool) {
        (self.polled_for, self.activity) = (polled_for, Activity::default());
        if !polled_for {
            self.rings.request_wakeup(Wakeup::Record);
            if self.is_congested() {
                self.rings.request_wakeup(Wakeup::Room);
            }
        }
    }

    pub(super) fn note_progress(&mut self, wakeup: Wakeup) {
        self.progress[wakeup as usize] = Some(wakeup);
        self.wake_if_asked(wakeup);
    }

    /// Makes sure that the other process does not sleep through what this round has done.
    pub fn end_round(&mut self) {
        if self.progress.iter().any(Option::is_some) {
            self.rings.flush();
            for wakeup in std::mem::take(&mut self.progress).into_iter().flatten() {
                self.wake_if_asked(wakeup);
            }
        }
    }

    fn wake_if_asked(&mut self, wakeup: Wakeup) {
        if self.rings.take_wakeup_request(wakeup)
            && let Some(waker) = &self.waker
        {
            // A full socket holds a wakeup already, and a closed one is noticed anyway.
            let _ = send(&**waker, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    /// Drains the wakeup socket, if that is the one which is `ready`.
    pub fn on_readable(&mut self, ready: RawFd) {
        if let Some(waker) = self.waker.as_ref().filter(|waker| waker.is(ready)) {
            match recv(&**waker, &mut [0; 64], RecvFlags::DONTWAIT) {
                Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
                _ => self.waker = None,
            }
        }
    }
}
