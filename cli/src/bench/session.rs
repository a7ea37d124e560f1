//! A whole test, for the one or two ends that this process has: connect, then for each size warm
//! up, measure and check.

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Interrupted;
use super::clock::Clock;
use super::end::Station;
use super::peer::{Peer, Summary};
use super::plan::{Length, Plan};
use super::row::{Bandwidth, Delivery, Figures, Row, Unit};
use super::test::{Metric, Side, Test};
use super::traffic::{Pass, Tally};
use super::watch::{Players, Silence, Watch};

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
        if let Peer::Perftest { rounds, .. } = &mut self.watch.peer {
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
        if let (Peer::Perftest { rounds, .. }, [end]) = (&mut self.watch.peer, &mut self.ends[..]) {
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
        self.ends
            .iter()
            .try_for_each(|end| end.memory().fill(bytes))?;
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
        self.ends
            .iter()
            .try_for_each(|end| end.memory().clear(pass.bytes))?;
        let tallies = self.play(pass, place)?;
        let tallies = self.pool(tallies)?;
        let fence = match self.plan.test {
            Test::WriteBw => Some(
                self.play(&pass.fence(), None)
                    .and_then(|own| self.pool(own))?,
            ),
            _ if pass.counts_arrivals() => None,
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
        Ok((tallies, is_whole))
    }

    /// Runs a pass, and returns what each end here saw.
    fn play(&mut self, pass: &Pass, place: Option<usize>) -> Result<Vec<Tally>> {
        let players = self
            .ends
            .iter_mut()
            .map(|end| Ok((end.side(), end.traffic(pass)?)));
        let (players, watch) = (&mut players.collect::<Result<Vec<_>>>()?, &mut *self.watch);
        if let Peer::Uhca(notes) = &mut watch.peer {
            notes.swap(&())?;
        }
        watch.begin(pass, place);
        let leader = self.plan.leader();
        let played = [leader, leader.other()]
            .into_iter()
            .try_for_each(|sender| see_through(watch, pass, players, sender));
        played.with_context(|| {
            let (_, first) = &players[0];
            format!("after {} messages", first.sent().max(first.received()))
        })?;
        Ok(players.iter().map(|(_, traffic)| traffic.tally()).collect())
    }

    fn measure_with_perftest(
        &mut self,
        warm_up: &Pass,
        pass: &Pass,
        place: usize,
    ) -> Result<Option<Row>> {
        let (plan, side, bytes) = (self.plan, self.ends[0].side(), pass.bytes);
        if plan.warm_up > 0 {
            self.play(warm_up, None)?;
        }
        ensure!(!self.watch.heed_signals(), Interrupted);
        if let Peer::Perftest { rounds, .. } = &mut self.watch.peer {
            rounds.begin_size(plan)?;
        }
        let own = self.play(pass, Some(place))?.remove(0);
        let (sends, receives) = (
            plan.makes_requests(side),
            plan.counts_arrivals() && plan.makes_requests(side.other()),
        );
        ensure!(
            !receives || own.received > 0 || self.watch.is_halted,
            "no message arrived"
        );
        let summary = |messages, bandwidth| Summary {
            bytes: bytes.into(),
            messages,
            bandwidth,
        };
        let out = sends.then(|| summary(own.sent, Bandwidth::sent(&own)));
        let told = match &mut self.watch.peer {
            Peer::Perftest { rounds, .. } if !self.watch.is_halted => rounds.end_size(
                plan,
                &out.unwrap_or(summary(0, Bandwidth::default())),
                self.unit,
            )?,
            _ => None,
        };
        let back =
            told.or((own.received > 0).then(|| summary(own.received, Bandwidth::received(&own))));

        // The server of a one-sided test has only what the client tells it.
        let directions = || out.into_iter().chain(back);
        let figures = match plan.test.metric() {
            Metric::Latency => own.latency.clone().map(Figures::Latency),
            Metric::Bandwidth => directions()
                .map(|way| way.bandwidth)
                .reduce(Bandwidth::plus)
                .map(Figures::Bandwidth),
        };
        let delivery = match receives {
            true => Delivery {
                sent: plan.total(plan.length).filter(|_| !self.watch.is_halted),
                received: Some(own.received),
            },
            false => Delivery {
                sent: Some(own.sent),
                received: None,
            },
        };
        Ok(figures
            .zip(directions().next())
            .map(|(figures, first)| Row {
                bytes,
                iterations: first.messages,
                figures,
                delivery: Delivery::is_reported(plan).then_some(delivery),
            }))
    }
}

/// Runs until `sender` has made all its requests, and then until the other side has its messages.
fn see_through(watch: &mut Watch, pass: &Pass, players: &mut Players, sender: Side) -> Result<()> {
    let plan = pass.plan;
    let place_of = |side| players.iter().position(|player| player.0 == side);
    let (from, to) = (place_of(sender), place_of(sender.other()));
    let is_counted = pass.counts_arrivals() && plan.makes_requests(sender);
    let has_left = |watch: &Watch| plan.against_perftest && watch.is_halted;

    let sent = if let Some(from) = from {
        watch.run(pass, players, Silence::Fails, |players, _| {
            !players[from].1.is_sending()
        })?;
        if let Peer::Uhca(notes) = &mut watch.peer {
            notes.tell(&players[from].1.sent());
        }
        players[from].1.sent()
    } else if !plan.against_perftest {
        watch.run(pass, players, Silence::Passes, |_, watch| {
            watch.peer.has_moved_on()
        })?;
        let Peer::Uhca(notes) = &mut watch.peer else {
            return Ok(());
        };
        notes.hear()?
    } else if let Some(total) = plan.total(pass.length) {
        total
    } else if is_counted && sender == plan.leader() {
        return watch.run(pass, players, Silence::Fails, |_, watch| {
            watch.peer.has_moved_on() || has_left(watch)
        });
    } else {
        0
    };

    let Some(to) = to.filter(|_| is_counted) else {
        return Ok(());
    };
    // perftest may not even have begun.
    let silence = if plan.may_lose() && !plan.against_perftest {
        Silence::Ends
    } else {
        Silence::Fails
    };
    watch.run(pass, players, silence, |players, watch| {
        players[to].1.received() >= sent || has_left(watch)
    })
}
