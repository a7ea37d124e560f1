//! Keeping a program in its poll while it and a peer answer each other's RDMA writes.
//!
//! Such a program polls for its write's completion, and then spins on memory for the answer, which
//! a thread would have to be woken to store. If the ACK stays on the link until the answer is there
//! too, the program's own poll takes both. To the program, its write was slow to complete.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use crate::link::{Burst, Operation};

/// The rounds in a row before ACKs are kept back. They grow whenever that was not worthwhile.
const ROUNDS: RangeInclusive<u32> = 4..=1 << 15;
/// The short waits that pay for a long one at their end. Each saves at least as long as it takes.
const WORTHWHILE: Duration = Duration::from_millis(2);
/// The empty polls after a completion that only drain the CQ.
const DRAINING_POLLS: u32 = 2;
/// The limits of an ACK's wait: on average, which leaves room for an emulated peer, and at most.
const MEAN_WAIT: Duration = Duration::from_micros(128);
const LONGEST_WAIT: Duration = Duration::from_millis(1);
/// After this much waiting the rounds are counted anew. The peer's writes may no longer be answers,
/// and would then be setting the pace of ours.
const TOTAL_WAIT: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub enum Packet {
    /// A whole RDMA write, of which the responder's program is not told.
    Write,
    Ack,
    Other,
}

impl Packet {
    #[inline]
    pub fn of(Burst { header, .. }: &Burst) -> Self {
        match header.operation {
            Operation::Write(_) if header.first && header.last && header.is_one_sided() => {
                Self::Write
            }
            Operation::Acknowledge(_) => Self::Ack,
            _ => Self::Other,
        }
    }
}

/// What a round waits for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Awaited {
    #[default]
    OwnWrite,
    Ack,
    Answer,
}

#[derive(Default)]
pub struct PingPong {
    awaited: Awaited,
    /// The program's empty polls since that was first awaited.
    polls: u32,
    rounds: u32,
    failures: u32,
    /// When this round's ACK was first kept back.
    kept_since: Option<Instant>,
    /// By how much the last waits were longer than [`MEAN_WAIT`].
    excess: Duration,
    waited: Duration,
}

impl PingPong {
    fn rounds_needed(&self) -> u32 {
        (ROUNDS
            .start()
            .saturating_mul(8u32.saturating_pow(self.failures)))
        .min(*ROUNDS.end())
    }

    /// Whether the program's next poll could take the next answer.
    #[inline]
    pub fn is_under_way(&self) -> bool {
        self.rounds > 0 && self.rounds >= self.rounds_needed() && self.awaited != Awaited::Answer
    }

    /// Starts to count the rounds again.
    #[inline]
    pub fn end(&mut self) {
        if self.rounds == 0 {
            return;
        }
        let failures = match self.rounds.checked_sub(self.rounds_needed()) {
            None => self.failures,
            Some(further) if (WORTHWHILE..MEAN_WAIT * further).contains(&self.waited) => 0,
            Some(_) => self.failures.saturating_add(1),
        };
        *self = Self {
            failures,
            ..Self::default()
        };
    }

    #[inline]
    fn go_on(&mut self, as_expected: bool, awaited: Awaited) {
        if !as_expected {
            self.end();
        }
        (self.awaited, self.polls) = (awaited, 0);
    }

    #[inline]
    pub fn sent(&mut self, packet: Packet) {
        match packet {
            Packet::Write => self.go_on(self.awaited == Awaited::OwnWrite, Awaited::Ack),
            Packet::Ack => {}
            Packet::Other => self.go_on(false, Awaited::OwnWrite),
        }
    }

    #[inline]
    pub fn received(&mut self, packet: Packet, now: impl FnOnce() -> Instant) {
        match (packet, self.awaited) {
            (Packet::Ack, Awaited::Ack) if self.polls > 0 => self.go_on(true, Awaited::Answer),
            (Packet::Write, Awaited::Answer) if self.polls <= DRAINING_POLLS => {
                let wait = (self.kept_since.take()).map_or(Duration::ZERO, |since| now() - since);
                self.excess = (self.excess + wait).saturating_sub(MEAN_WAIT);
                (self.waited, self.rounds) = (self.waited + wait, self.rounds.saturating_add(1));
                let goes_on = self.excess < LONGEST_WAIT && self.waited < TOTAL_WAIT;
                self.go_on(goes_on, Awaited::OwnWrite);
            }
            _ => self.go_on(false, Awaited::OwnWrite),
        }
    }

    #[inline]
    pub fn note_empty_poll(&mut self) {
        self.polls = self.polls.saturating_add(1);
    }

    /// Whether a poll that finds only an ACK on the link is to leave it there.
    #[inline]
    pub fn keeps_ack_back(&mut self, now: impl FnOnce() -> Instant) -> bool {
        if self.awaited != Awaited::Ack || !self.is_under_way() {
            return false;
        }
        let now = now();
        let keeps = self.excess + (now - *self.kept_since.get_or_insert(now)) < LONGEST_WAIT;
        if !keeps {
            self.end();
        }
        keeps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROSECOND: Duration = Duration::from_micros(1);

    /// One round, in which the program polls so often for the ACK and after it, and the answer
    /// comes `later` than the ACK. Returns by how much the completion was delayed, if it was.
    fn round(state: &mut PingPong, polls: [u32; 2], later: Duration) -> Option<Duration> {
        let (start, mut delay) = (Instant::now(), None);
        state.sent(Packet::Write);
        (0..polls[0]).for_each(|_| state.note_empty_poll());
        for time in (0..8).map(|eighths| later * eighths / 8) {
            if state.keeps_ack_back(|| start + time) {
                delay = Some(time + later / 8);
            }
        }
        state.received(Packet::Ack, || start + later);
        (0..polls[1]).for_each(|_| state.note_empty_poll());
        state.received(Packet::Write, || start + later);
        state.sent(Packet::Ack);
        delay
    }

    /// The delays in 100,000 such rounds.
    fn delays(polls: [u32; 2], later: Duration) -> Vec<Duration> {
        let mut state = PingPong::default();
        let delays = (0..100_000).filter_map(|_| round(&mut state, polls, later));
        delays.collect()
    }

    #[test]
    fn a_program_that_spins_for_prompt_answers_gets_nearly_all_in_its_poll() {
        assert_eq!(delays([1, 0], MICROSECOND), [MICROSECOND; 99_996]);
        assert!(delays([20, 1], 40 * MICROSECOND).len() > 99_900);
    }

    #[test]
    fn a_program_that_polls_all_the_time_or_never_is_not_delayed() {
        assert_eq!(delays([20, 20], MICROSECOND), []);
        assert_eq!(delays([0, 0], MICROSECOND), []);
    }

    #[test]
    fn slow_answers_are_seldom_waited_for() {
        for later in [150, 900, 5000].map(|micros| micros * MICROSECOND) {
            let total: Duration = delays([1, 0], later).iter().sum();
            assert!(total < Duration::from_millis(50), "{later:?}: {total:?}");
        }
    }

    #[test]
    fn a_ping_pong_that_often_pauses_is_seldom_waited_for() {
        let (mut state, pause) = (PingPong::default(), 2000 * MICROSECOND);
        let stalls = (0..500).filter(|_| {
            (0..200).for_each(|_| _ = round(&mut state, [1, 0], MICROSECOND));
            round(&mut state, [1, 0], pause).is_some()
        });
        assert!(stalls.count() < 10);
    }

    #[test]
    fn the_time_between_a_programs_polls_counts_as_waiting() {
        let (mut state, start) = (PingPong::default(), Instant::now());
        let kept = (0..100_000).filter(|_| {
            state.sent(Packet::Write);
            state.note_empty_poll();
            let is_kept = state.keeps_ack_back(|| start);
            for packet in [Packet::Ack, Packet::Write] {
                state.received(packet, || start + 400 * MICROSECOND);
            }
            is_kept
        });
        assert!(kept.count() < 30);
    }

    #[test]
    fn writes_that_have_ceased_to_be_answers_set_the_pace_for_a_quarter_of_a_second() {
        let (mut state, period) = (PingPong::default(), 50 * MICROSECOND);
        while round(&mut state, [1, 0], MICROSECOND).is_none() {}
        let delays = std::iter::from_fn(|| round(&mut state, [1, 0], period));
        assert_eq!(delays.take(100_000).count(), 5000);
        // Left alone, the program writes several times between two of the peer's.
        for _ in 0..1000 {
            state.sent(Packet::Write);
            state.note_empty_poll();
            state.received(Packet::Ack, Instant::now);
            assert_eq!(round(&mut state, [1, 0], period), None);
        }
    }
}
