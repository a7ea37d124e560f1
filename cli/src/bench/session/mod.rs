//! A whole test, for the one or two ends that this process has: connect, then for each size warm
//! up, measure and check.

mod pacer;
mod pass;
mod perftest;
mod runner;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use runner::Watch;

use super::Interrupted;
use super::clock::Clock;
use super::end::Station;
use super::kind::Test;
use super::peer::Peer;
use super::plan::{Length, Plan};
use super::row::{Row, Unit};
use super::traffic::{Pass, Tally};

pub struct Session<'a> {
    pub plan: &'a Plan,
    pub clock: &'a Clock,
    pub unit: Unit,
    /// The client first.
    pub ends: Vec<Box<dyn Station>>,
    pub watch: &'a mut Watch,
}

impl Session<'_> {
    /// Adds a row for each size. After Ctrl-C the last is of the messages so far.
    pub fn run(&mut self, rows: &mut Vec<Row>) -> Result<()> {
        let plan = self.plan;
        self.connect()?;
        for (place, &bytes) in plan.sizes.iter().enumerate() {
            let row = self.measure(place, bytes);
            rows.extend(row.with_context(|| format!("{} failed at {bytes} bytes", plan.test))?);
            ensure!(!self.watch.is_halted, Interrupted);
        }
        if let Peer::Perftest(rounds) = &mut self.watch.peer {
            rounds.finish(plan.test)?;
        }
        self.ends.iter_mut().try_for_each(|end| end.leave_groups())
    }

    /// From a value for each end here to the client's and the server's. It is also a barrier.
    fn pool<T: Serialize + DeserializeOwned>(&mut self, mut values: Vec<T>) -> Result<[T; 2]> {
        if let Peer::Uhca(notes) = &mut self.watch.peer {
            let theirs = notes.swap(&values[0])?;
            values.insert(self.ends[0].side().other() as usize, theirs);
        }
        values.try_into().ok().context("an end is missing")
    }

    fn connect(&mut self) -> Result<()> {
        let plan = self.plan;
        if let (Peer::Perftest(rounds), [end]) = (&mut self.watch.peer, &mut self.ends[..]) {
            return rounds.set_up(plan.test, &end.addresses(), |peers| {
                end.connect(plan, peers)
            });
        }
        let addresses = self.pool(self.ends.iter().map(|end| end.addresses()).collect())?;
        (self.ends.iter_mut())
            .try_for_each(|end| end.connect(plan, &addresses[end.side().other() as usize]))
    }

    fn measure(&mut self, place: usize, bytes: u32) -> Result<Option<Row>> {
        let (plan, clock) = (self.plan, self.clock);
        let pass = Pass {
            plan,
            clock,
            bytes,
            length: plan.length,
        };
        let warm_up = Pass {
            length: Length::Messages(plan.warm_up),
            ..pass
        };
        for end in &self.ends {
            end.memory().fill(bytes)?;
        }
        if plan.against_perftest {
            return self.measure_with_perftest(&warm_up, &pass, place);
        }
        if plan.warm_up > 0 {
            self.deliver(&warm_up, None)?;
        }
        let (tallies, is_whole) = self.deliver(&pass, Some(place))?;
        for end in self.ends.iter().filter(|_| is_whole) {
            let requests = [end.side(), end.side().other()].map(|side| tallies[side as usize].sent);
            end.memory().check(plan, bytes, requests)?;
        }
        // Neither end has a figure until both have checked.
        self.pool(vec![(); self.ends.len()])?;
        let row = Row::of(plan, bytes, tallies).context("no message was answered; check the link");
        row.map(Some)
    }

    /// Runs a pass between two ends of ours, and says whether its last message is known to be there.
    fn deliver(&mut self, pass: &Pass, place: Option<usize>) -> Result<([Tally; 2], bool)> {
        ensure!(!self.watch.heed_signals(), Interrupted);
        for end in &self.ends {
            end.memory().clear(pass.bytes)?;
        }
        let tallies = self.play(pass, place)?;
        let mut tallies = self.pool(tallies)?;
        let fence = match self.plan.test {
            _ if pass.counts_arrivals() => None,
            Test::WriteBw => {
                let own = self.play(&pass.fence(), None)?;
                Some(self.pool(own)?)
            }
            _ => return Ok((tallies, true)),
        };
        let [client, server] = fence.as_ref().unwrap_or(&tallies);
        ensure!(
            place.is_none() || client.received > 0 || server.received > 0,
            "no message is known to have arrived; check that the ports are on one subnet, and on \
             UC or UD, which never resend, that it drops no packets"
        );
        let is_whole = [client.sent, server.sent] == [server.received, client.received];
        ensure!(
            is_whole || self.plan.may_lose(),
            "more messages arrived than were sent"
        );
        // On UC and UD a request completes once it has left. One clock also knows when it came.
        if self.plan.may_lose() && matches!(self.watch.peer, Peer::Here) {
            let arrivals = [server.receiving.end, client.receiving.end];
            for (sender, arrival) in tallies.iter_mut().zip(arrivals) {
                sender.sending.end = sender.sending.end.max(arrival);
            }
        }
        Ok((tallies, is_whole))
    }
}
