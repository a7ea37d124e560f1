//! A link to another process: its rings, its credits, and a socket that wakes it or tells of its end.

mod wakeup;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use zerocopy::IntoBytes;

use super::epoll::{EpollSet, Watched};
use super::ping_pong::PingPong;
use super::poll_policy::Activity;
use super::record::{RecordHead, kind};
use super::ring::{self, Corrupt, Rings, Side, Wakeup, record_bytes};
use crate::host::Payload;
use crate::link::{Burst, MAX_BURST_BYTES, Probe};
pub use wakeup::Requests;

/// How long a full link stalls its sender while nothing is taken from it: 4.096 µs × 2^18, which
/// opensm gives the packet at the head of a switch's queue.
pub const LIFETIME: Duration = Duration::from_nanos(4096 << 18);
/// Kept free of requests and read responses, so that acknowledgements can pass on a full link.
const RESERVE: u32 = 128 << 10;
/// With less room a link is full. Asking before a burst is built means that none is ever queued.
const ENOUGH: u32 = record_bytes(MAX_BURST_BYTES) + RESERVE;
/// A process that takes nothing for this long is not running. An SM waits twice as long before
/// it asks again.
const UNRESPONSIVE_AFTER: Duration = Duration::from_millis(50);

/// One end of a link, as it is handed to another process.
pub struct LinkFds {
    pub memory: OwnedFd,
    pub waker: OwnedFd,
    pub side: Side,
}

impl LinkFds {
    pub fn pair() -> io::Result<[Self; 2]> {
        let (memory, (first, second)) = (ring::create()?, UnixStream::pair()?);
        let fds = |memory, waker: UnixStream, side| Self {
            memory,
            waker: waker.into(),
            side,
        };
        Ok([
            fds(memory.try_clone()?, first, Side::First),
            fds(memory, second, Side::Second),
        ])
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    Free,
    /// Nothing has been taken since then.
    Full(Duration),
    /// Full for a whole lifetime: it stalls nobody, and drops what it is given.
    Stuck,
}

pub struct IpcLink {
    rings: Rings,
    /// The socket that wakes the other process. It goes when that does, but the ring is still read.
    waker: Option<Watched<OwnedFd>>,
    corrupt: bool,
    flow: Flow,
    /// When it was last seen to be stuck.
    stuck_at: Option<Duration>,
    /// What is left of the bytes that waited when the round began.
    quota: u32,
    /// The record whose payload is borrowed.
    current: Option<RecordHead>,
    /// Whether the next record cannot be passed on yet, and so is no work.
    blocked: bool,
    /// No record may be read yet.
    held: bool,
    /// A record that the other process had not taken, and when.
    unread: Option<(u32, Duration)>,
    /// Whether a thread polls, so that this side need not be woken.
    polled_for: bool,
    activity: Activity,
    /// The peer's one-sided requests since the links' thread last asked.
    one_sided: u32,
    /// The polls in a row that have yielded to the peer's thread.
    yields: u32,
    /// Only a link between two cards counts its rounds.
    pub ping_pong: PingPong,
    /// The wakeups that this round's work calls for, whose requests may have come too late to be
    /// seen.
    progress: [Option<Wakeup>; 2],
}

impl IpcLink {
    pub fn open(fds: LinkFds, epoll: &EpollSet) -> io::Result<Self> {
        Ok(Self {
            rings: Rings::open(fds.memory, fds.side)?,
            waker: Some(epoll.watch(fds.waker)?),
            corrupt: false,
            flow: Flow::Free,
            stuck_at: None,
            quota: 0,
            current: None,
            blocked: false,
            held: false,
            unread: None,
            polled_for: false,
            activity: Activity::default(),
            one_sided: 0,
            yields: 0,
            ping_pong: PingPong::default(),
            progress: [None; 2],
        })
    }

    pub fn rings(&self) -> &Rings {
        &self.rings
    }

    /// Whether it is to be given nothing but acknowledgements.
    pub fn is_full(&self) -> bool {
        matches!(self.flow, Flow::Full(_))
    }

    /// Whether it is short of room, be it stalling its sender or dropping.
    pub fn is_congested(&self) -> bool {
        self.flow != Flow::Free
    }

    /// Whether the other process has long taken nothing. Ask just before sending: this also starts
    /// the clock for that record.
    pub fn is_unresponsive(&mut self, now: Duration) -> bool {
        let oldest = self.rings.read_position();
        let unread = self.unread.filter(|&(record, _)| record == oldest);
        let (_, since) = *self.unread.insert(unread.unwrap_or((oldest, now)));
        now >= since + UNRESPONSIVE_AFTER
    }

    /// When it stops stalling its sender, unless room comes first.
    pub fn deadline(&self) -> Option<Duration> {
        match self.flow {
            Flow::Full(since) => Some(since + LIFETIME),
            _ => None,
        }
    }

    /// Whether nothing more will arrive.
    pub fn is_closed(&self) -> bool {
        self.corrupt || self.waker.is_none() && self.rings.waiting() == 0
    }

    pub fn is_corrupt(&self) -> bool {
        self.corrupt
    }

    /// Ends the link, as the other process has sent an invalid record.
    pub fn mark_corrupt(&mut self) {
        (self.corrupt, self.waker, self.flow) = (true, None, Flow::Stuck);
    }

    /// Leaves what arrives unread, until [`Self::release`].
    pub fn hold(&mut self) {
        (self.held, self.blocked) = (true, true);
    }

    /// Lets this round see what waits.
    pub fn release(&mut self, now: Duration) {
        self.held = false;
        self.begin_round(now);
    }

    /// Ends the link once it is empty, as the other process has gone.
    pub fn hang_up(&mut self, now: Duration) {
        self.waker = None;
        self.release(now);
    }

    /// Sends a burst, which from then on outlives this process. If there is no room, it is lost.
    pub fn send_burst(&mut self, port: u8, burst: &Burst, now: Duration) {
        if self.flow == Flow::Stuck {
            self.update_flow(now);
        }
        if self.flow != Flow::Stuck || burst.payload.len() == 0 || burst.is_mad() {
            self.send(
                RecordHead::of_burst(port, &burst.header),
                &burst.payload,
                now,
            );
        }
    }

    /// Sends a probe, unless it would take the room of acknowledgements and MADs.
    pub fn send_probe(&mut self, port: u8, mut probe: Probe, now: Duration) {
        // Data that a stuck link dropped is missed a time-out after the link recovers, or a probe
        // later.
        let recently = probe.timeout().saturating_add(LIFETIME);
        if (self.stuck_at).is_some_and(|time| now.saturating_sub(time) <= recently) {
            probe.waive_retry();
        }
        if self.rings.room() >= RESERVE / 2 {
            self.send_control(kind::PROBE, port, probe.as_bytes(), now);
        }
    }

    /// Pushes a record. A full link is freed only as a round begins, when its senders try again.
    fn send(&mut self, head: RecordHead, payload: &Payload, now: Duration) -> bool {
        if !self.rings.push(head, payload) {
            return false;
        }
        self.note_progress(Wakeup::Record);
        if self.flow == Flow::Free && self.rings.room() < ENOUGH {
            self.flow = Flow::Full(now);
            self.update_flow(now);
            if self.is_full() && !self.polled_for {
                self.rings.request_wakeup(Wakeup::Room);
                self.update_flow(now);
            }
        }
        true
    }

    /// Sends something other than a burst. Returns whether there was room.
    pub fn send_control(&mut self, kind: u8, port: u8, bytes: &[u8], now: Duration) -> bool {
        let mut payload = Payload::default();
        payload.set_owned(bytes);
        let sent = self.send(RecordHead::new(kind, port), &payload, now);
        self.end_round();
        sent
    }

    /// Lets a full link go on, or gives up on it. Credits are looked at only then, as the word
    /// that holds them is in the other processor's cache.
    fn update_flow(&mut self, now: Duration) {
        if self.flow == Flow::Free {
            return;
        }
        let Ok(moved) = self.rings.collect_credits() else {
            return self.mark_corrupt();
        };
        self.activity.work(moved.into());
        if self.flow == Flow::Stuck {
            self.stuck_at = Some(now);
        }
        self.flow = match self.flow {
            _ if self.waker.is_none() => Flow::Stuck,
            _ if self.rings.room() >= ENOUGH => Flow::Free,
            _ if moved => Flow::Full(now),
            Flow::Full(since) if now < since + LIFETIME => Flow::Full(since),
            _ => Flow::Stuck,
        };
    }

    /// Lets [`Self::next`] see what waits now, and no more: a busy link cannot starve another.
    pub fn begin_round(&mut self, now: Duration) {
        self.update_flow(now);
        self.quota = if self.held { 0 } else { self.rings.waiting() };
        self.blocked = self.held;
    }

    /// The next record of this round. `burst` gets its payload, which holds until the next call,
    /// and its header if it has one.
    pub fn next(&mut self, burst: &mut Burst) -> Option<RecordHead> {
        if let Some(head) = self.current.take() {
            self.rings.pop(&head);
            self.note_progress(Wakeup::Room);
            self.activity.work(1);
            self.yields = 0;
        }
        if self.quota > 0 && !self.corrupt {
            match self.read(burst) {
                Ok(head) => self.current = Some(head),
                Err(Corrupt) => self.mark_corrupt(),
            }
        }
        self.current
    }

    fn read(&mut self, burst: &mut Burst) -> Result<RecordHead, Corrupt> {
        let head = self.rings.peek(&mut burst.payload)?.ok_or(Corrupt)?;
        if head.kind == kind::BURST {
            burst.header = head.header()?;
        }
        self.quota = self.quota.saturating_sub(record_bytes(head.payload_bytes));
        Ok(head)
    }

    /// Leaves the last record, and those after it, for a later round.
    pub fn put_back(&mut self) {
        (self.current, self.quota, self.blocked) = (None, 0, true);
    }

    pub fn unblock(&mut self) {
        self.blocked = false;
    }
}
