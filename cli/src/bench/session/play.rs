//! One pass, from the first request until each message has come or is given up.

use anyhow::{Context, Result};

use super::Session;
use super::watch::{Players, Silence, Watch};
use crate::bench::peer::Peer;
use crate::bench::test::Side;
use crate::bench::traffic::{Pass, Tally};

impl Session<'_> {
    /// Runs a pass, and returns what each end here saw.
    pub(super) fn play(&mut self, pass: &Pass, place: Option<usize>) -> Result<Vec<Tally>> {
        let before = Vec::from_iter(self.ends.iter().map(|end| end.pushed()));
        let mut tallies = self.run_traffic(pass, place)?;
        for ((tally, end), before) in tallies.iter_mut().zip(&self.ends).zip(before) {
            tally.pushed = end.pushed() - before;
        }
        Ok(tallies)
    }

    fn run_traffic(&mut self, pass: &Pass, place: Option<usize>) -> Result<Vec<Tally>> {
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
            format!(
                "after {} of its messages",
                first.sent().max(first.received())
            )
        })?;
        Ok(players.iter().map(|(_, traffic)| traffic.tally()).collect())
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
