//! A whole test, for the one or two ends that this process has: connect, then for each size warm
//! up, measure and check.

mod pacer;
mod pass;
mod perftest;
mod runner;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use runner::Runner;

use super::Interrupted;
use super::clock::Clock;
use super::end::AnyEnd;
use super::kind::Test;
use super::peer::Peer;
use super::plan::{Length, Plan};
use super::row::{Row, Unit};
use super::traffic::{Pass, Stats};

pub struct Session<'a> {
    pub plan: &'a Plan,
    pub clock: &'a Clock,
    pub unit: Unit,
    /// The client first.
    pub ends: Vec<Box<dyn AnyEnd>>,
    pub runner: &'a mut Runner,
}

impl Session<'_> {
    /// Adds a row for each size. After Ctrl-C the last is of the messages so far.
    pub fn run(&mut self, rows: &mut Vec<Row>) -> Result<()> {
        let plan = self.plan;
        self.connect()?;
        for (size_index, &bytes) in plan.sizes.iter().enumerate() {
            let row = self.measure(size_index, bytes);
            rows.extend(row.with_context(|| format!("{} failed at {bytes} bytes", plan.test))?);
            ensure!(!self.runner.is_interrupted, Interrupted);
        }
        if let Peer::Perftest(perftest) = &mut self.runner.peer {
            perftest.finish(plan.test)?;
        }
        self.ends.iter_mut().try_for_each(|end| end.leave_groups())
    }

    /// From a value for each local end to the client's and the server's. It is also a barrier.
    fn gather<T: Serialize + DeserializeOwned>(&mut self, mut values: Vec<T>) -> Result<[T; 2]> {
        if let Peer::Uhca(uhca) = &mut self.runner.peer {
            let theirs = uhca.exchange(&values[0])?;
            values.insert(self.ends[0].side().other() as usize, theirs);
        }
        values.try_into().ok().context("an end is missing")
    }

    fn connect(&mut self) -> Result<()> {
        let plan = self.plan;
        if let (Peer::Perftest(perftest), [end]) = (&mut self.runner.peer, &mut self.ends[..]) {
            return perftest.set_up(plan.test, &end.addresses(), |peers| {
                end.connect(plan, peers)
            });
        }
        let addresses = self.gather(self.ends.iter().map(|end| end.addresses()).collect())?;
        (self.ends.iter_mut())
            .try_for_each(|end| end.connect(plan, &addresses[end.side().other() as usize]))
    }

    fn measure(&mut self, size_index: usize, bytes: u32) -> Result<Option<Row>> {
        let (plan, clock) = (self.plan, self.clock);
        let pass = Pass {
            plan,
            clock,
            bytes,
            length: plan.length,
            timed: Some(size_index),
        };
        let warm_up = Pass {
            length: Length::Messages(plan.warm_up),
            timed: None,
            ..pass
        };
        for end in &self.ends {
            end.memory().fill(bytes)?;
        }
        if plan.against_perftest {
            return self.measure_with_perftest(&warm_up, &pass);
        }
        if plan.warm_up > 0 {
            self.run_with_uhca(&warm_up)?;
        }
        let (stats, is_whole) = self.run_with_uhca(&pass)?;
        for end in self.ends.iter().filter(|_| is_whole) {
            let requests = [end.side(), end.side().other()].map(|side| stats[side as usize].sent);
            end.memory().check(plan, bytes, requests)?;
        }
        // Neither end has a figure until both have checked.
        self.gather(vec![(); self.ends.len()])?;
        let row = Row::of(plan, bytes, stats).context("no message was answered; check the link");
        row.map(Some)
    }

    /// Runs a pass between `uhca` ends, and says whether its last message is known to have arrived.
    fn run_with_uhca(&mut self, pass: &Pass) -> Result<([Stats; 2], bool)> {
        ensure!(!self.runner.poll_interrupt(), Interrupted);
        for end in &self.ends {
            end.memory().clear(pass.bytes)?;
        }
        let stats = self.run_pass(pass)?;
        let mut stats = self.gather(stats)?;
        let final_send = match self.plan.test {
            _ if pass.counts_arrivals() => None,
            Test::WriteBw => {
                let own = self.run_pass(&pass.final_send())?;
                Some(self.gather(own)?)
            }
            _ => return Ok((stats, true)),
        };
        let [client, server] = final_send.as_ref().unwrap_or(&stats);
        ensure!(
            pass.timed.is_none() || client.received > 0 || server.received > 0,
            "no message is known to have arrived; check that the ports are on one subnet, and on \
             UC or UD, which never resend, that it drops no packets"
        );
        let is_whole = [client.sent, server.sent] == [server.received, client.received];
        ensure!(
            is_whole || self.plan.may_lose(),
            "more messages arrived than were sent"
        );
        // On UC and UD a request completes once it has left. One clock also knows when it came.
        if self.plan.may_lose() && matches!(self.runner.peer, Peer::Local) {
            let arrivals = [server.receiving.end, client.receiving.end];
            for (sender, arrival) in stats.iter_mut().zip(arrivals) {
                sender.sending.end = sender.sending.end.max(arrival);
            }
        }
        Ok((stats, is_whole))
    }
}
