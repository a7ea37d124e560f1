//! Who looks at a link, and when its bell is rung.

use std::os::fd::RawFd;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::Link;
use crate::ipc::poll_policy::Activity;
use crate::ipc::ring::Wish;

impl Link {
    /// Whether a round would find a record, room that is waited for, or an end. This makes no system call.
    pub fn has_news(&self) -> bool {
        self.rings.waiting() > 0 && !self.blocked
            || self.corrupt
            || self.is_congested() && self.rings.has_credits()
    }

    /// As [`Self::has_news`], for the program's own poll.
    pub fn poll(&mut self) -> bool {
        self.activity.polled = true;
        self.has_news()
    }

    /// What has happened since the last call.
    pub fn activity(&mut self) -> Activity {
        Activity {
            news: self.has_news(),
            ..std::mem::take(&mut self.activity)
        }
    }

    /// Has the other process ring for any news or, while the program polls, stop ringing.
    pub fn rest(&mut self, polled_for: bool) {
        (self.polled_for, self.activity) = (polled_for, Activity::default());
        if !polled_for {
            self.rings.wish(Wish::Record);
            if self.is_congested() {
                self.rings.wish(Wish::Room);
            }
        }
    }

    pub(super) fn meet(&mut self, wish: Wish) {
        self.met[wish as usize] = Some(wish);
        self.grant(wish);
    }

    /// Makes sure that the other process does not sleep through what this round has done.
    pub fn end_round(&mut self) {
        if self.met.iter().any(Option::is_some) {
            self.rings.flush();
            for wish in std::mem::take(&mut self.met).into_iter().flatten() {
                self.grant(wish);
            }
        }
    }

    fn grant(&mut self, wish: Wish) {
        if self.rings.grant(wish)
            && let Some(bell) = &self.bell
        {
            // A socket that is full has rung already, and one that is closed is heard of anyway.
            let _ = send(&**bell, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    /// Silences the bell, if that is the socket which is `ready`.
    pub fn hear(&mut self, ready: RawFd) {
        if let Some(bell) = self.bell.as_ref().filter(|bell| bell.is(ready)) {
            match recv(&**bell, &mut [0; 64], RecvFlags::DONTWAIT) {
                Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
                _ => self.bell = None,
            }
        }
    }
}
