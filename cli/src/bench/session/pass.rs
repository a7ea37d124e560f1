//! One pass, from the first request until each message has come or is given up.

use anyhow::{Context, Result};

use super::Session;
use super::runner::{Players, Silence, Watch};
use crate::bench::kind::Side;
use crate::bench::peer::Peer;
use crate::bench::traffic::{Pass, Tally};

impl Session<'_> {
    /// Runs a pass, and returns what each end in this process saw. A timed one has a `size_index`.
    pub(super) fn play(&mut self, pass: &Pass, place: Option<usize>) -> Result<Vec<Tally>> {
        let before = Vec::from_iter(self.ends.iter().map(|end| end.pushed()));
        let mut tallies = self.run_traffic(pass, place)?;
        for ((tally, end), before) in tallies.iter_mut().zip(&self.ends).zip(before) {
            tally.pushed = end.pushed() - before;
        }
        Ok(tallies)
    }

    fn run_traffic(&mut self, pass: &Pass, place: Option<usize>) -> Result<Vec<Tally>> {
        let (mut players, watch) = (Vec::new(), &mut *self.watch);
        for end in &mut self.ends {
            players.push((end.side(), end.traffic(pass)?));
        }
        if let Peer::Uhca(notes) = &mut watch.peer {
            notes.swap(&())?;
        }
        watch.begin(pass, place);
        for sender in [self.plan.leader(), self.plan.leader().other()] {
            see_through(watch, pass, &mut players, sender).with_context(|| {
                let (_, first) = &players[0];
                let count = first.sent().max(first.received());
                format!("after {count} of its messages")
            })?;
        }
        Ok(players.iter().map(|(_, traffic)| traffic.tally()).collect())
    }
}

/// Runs until `sender` has made all its requests, and then until the other side has its messages.
fn see_through(watch: &mut Watch, pass: &Pass, players: &mut Players, sender: Side) -> Result<()> {
    let plan = pass.plan;
    let index_of = |side| players.iter().position(|&(own, _)| own == side);
    let is_counted = pass.counts_arrivals() && plan.makes_requests(sender);
    let receiver = index_of(sender.other()).filter(|_| is_counted);

    let sent = match index_of(sender) {
        Some(from) => {
            watch.run(pass, players, Silence::Fails, |players, _| {
                !players[from].1.is_sending()
            })?;
            let sent = players[from].1.sent();
            if let Peer::Uhca(notes) = &mut watch.peer {
                notes.tell(&sent);
            }
            Some(sent)
        }
        // perftest tells no count, so only `-n` gives one.
        None if plan.against_perftest => plan.total(pass.length),
        None => {
            watch.run(pass, players, Silence::Passes, |_, watch| {
                watch.peer.has_moved_on()
            })?;
            let Peer::Uhca(notes) = &mut watch.peer else {
                return Ok(());
            };
            Some(notes.hear()?)
        }
    };

    // perftest is not told of Ctrl-C, and would go on sending.
    let is_cut_off = |watch: &Watch| plan.against_perftest && watch.is_halted;
    // Against perftest a silence is no loss: it may not even have begun.
    let silence = match plan.may_lose() && !plan.against_perftest {
        true => Silence::Ends,
        false => Silence::Fails,
    };
    match (receiver, sent) {
        (Some(to), Some(sent)) => watch.run(pass, players, silence, |players, watch| {
            players[to].1.received() >= sent || is_cut_off(watch)
        }),
        (Some(_), None) if sender == plan.leader() => {
            watch.run(pass, players, silence, |_, watch| {
                watch.peer.has_moved_on() || is_cut_off(watch)
            })
        }
        _ => Ok(()),
    }
}
