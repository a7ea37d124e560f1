//! The loop that gives each end its turns, and keeps an eye on the time, the user and the peer.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::pacer::Pace;
use crate::bench::kind::Side;
use crate::bench::peer::{Peer, await_readable};
use crate::bench::plan::time_for;
use crate::bench::traffic::{Pass, Traffic};
use crate::bench::{Interrupted, WINDING_DOWN};
use crate::signals::Signals;

const LONGEST_SLEEP: Duration = Duration::from_millis(5);
/// A message that can be lost is taken to be, after this much more than its size explains.
const LOSS: Duration = Duration::from_millis(250);
const STEPS_PER_SIZE: u64 = 1000;

/// The ends that this thread runs, the client first.
pub type Players<'a> = [(Side, Box<dyn Traffic + 'a>)];

/// What a wait makes of a silence.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Silence {
    /// A failure, once the plan's patience is out.
    Fails,
    /// Nothing: the peer is busy, and says so.
    Passes,
    /// The end, as the rest was lost.
    Ends,
}

/// What follows a turn in which nothing moved.
#[derive(Clone, Copy)]
enum Rest {
    Spin,
    /// Poll for this player, which has nothing to poll for, so that its model card works.
    Poll(usize),
    Sleep,
}

pub struct Watch {
    pub peer: Peer,
    /// Whether either end's user has pressed Ctrl-C.
    pub is_halted: bool,
    signals: Signals,
    /// A model card does its work when it is polled, and a real one is better left alone.
    is_model: bool,
    /// It shows only on a terminal.
    bar: ProgressBar,
    /// Where the bar stands at the start of this pass, if it is to move.
    bar_start: Option<u64>,
    began: Duration,
    is_stopped: bool,
}

impl Watch {
    pub fn new(peer: Peer, signals: Signals, is_model: bool, sizes: usize) -> Result<Self> {
        let style = ProgressStyle::with_template("{msg:>14} [{wide_bar}] {percent:>3}%")?;
        let bar = ProgressBar::new(sizes as u64 * STEPS_PER_SIZE)
            .with_style(style.progress_chars("=> "))
            .with_finish(ProgressFinish::AndClear);
        Ok(Self {
            peer,
            is_halted: false,
            signals,
            is_model,
            bar,
            bar_start: None,
            began: Duration::ZERO,
            is_stopped: false,
        })
    }

    /// `place` is that of its size among the plan's, if it is the timed pass.
    pub fn begin(&mut self, pass: &Pass, place: Option<usize>) {
        self.bar_start = place.map(|place| place as u64 * STEPS_PER_SIZE);
        if let Some(start) = self.bar_start {
            self.bar.set_position(start);
            self.bar.set_message(format!("{} bytes", pass.bytes));
        }
        (self.began, self.is_stopped) = (pass.clock.now(), false);
    }

    /// Whether to wind down.
    pub fn heed_signals(&mut self) -> bool {
        let is_ours = self.signals.is_interrupted();
        match &mut self.peer {
            Peer::Uhca(notes) if notes.has_stopped() => self.is_halted = true,
            Peer::Uhca(notes) if is_ours && !self.is_halted => notes.stop(),
            _ => {}
        }
        self.is_halted |= is_ours;
        self.is_halted
    }

    /// Gives turns until `done`.
    pub fn run(
        &mut self,
        pass: &Pass,
        players: &mut Players,
        silence: Silence,
        done: impl Fn(&Players, &Self) -> bool,
    ) -> Result<()> {
        let (rest, mut pace) = (self.rest(pass, players), Pace::starting(pass.clock.now()));
        loop {
            let mut has_moved = false;
            for _ in 0..pace.turns {
                if done(players, self) {
                    return Ok(());
                }
                let mut moved = false;
                for (_, traffic) in players.iter_mut() {
                    moved |= traffic.turn()?;
                }
                match rest {
                    _ if moved => has_moved = true,
                    Rest::Spin => {}
                    Rest::Poll(place) => _ = players[place].1.queues().poll_send()?,
                    Rest::Sleep => {
                        let files = players.iter_mut().map(|(_, end)| end.queues().arm());
                        if let Some(files) = files.collect::<Option<Vec<_>>>() {
                            await_readable(&files, LONGEST_SLEEP)?;
                        }
                        break;
                    }
                }
            }

            let now = pass.clock.now();
            if pace.look(now, has_moved) {
                self.peer.glance(pass.plan.test)?;
                self.show(pass, players, now);
            }
            let is_over = self.heed_signals() || self.is_late(pass, players, now);
            if is_over && !std::mem::replace(&mut self.is_stopped, true) {
                players.iter_mut().for_each(|(_, traffic)| traffic.stop());
            }
            if pace.quiet >= LOSS && self.judge(pass, players, silence, pace.quiet)? {
                return Ok(());
            }
        }
    }

    fn is_late(&mut self, pass: &Pass, players: &Players, now: Duration) -> bool {
        let plan = pass.plan;
        // perftest calibrates its clock before it first answers, and its time starts only then.
        if plan.against_perftest && plan.test.is_ping_pong() && players[0].1.received() == 0 {
            self.began = now;
        }
        (pass.length.time()).is_some_and(|time| now - self.began >= time)
    }

    fn rest(&self, pass: &Pass, players: &Players) -> Rest {
        let is_passive = |(side, _): &(Side, _)| pass.plan.is_passive(*side) && !pass.is_fence();
        match players.iter().position(is_passive) {
            _ if pass.plan.events => Rest::Sleep,
            Some(place) if self.is_model => Rest::Poll(place),
            Some(_) if players.len() == 1 => Rest::Sleep,
            _ => Rest::Spin,
        }
    }

    /// Deals with a silence, and says whether it ends the wait.
    #[cold]
    fn judge(
        &self,
        pass: &Pass,
        players: &mut Players,
        silence: Silence,
        quiet: Duration,
    ) -> Result<bool> {
        let plan = pass.plan;
        ensure!(!self.is_halted || quiet < WINDING_DOWN, Interrupted);
        let is_overdue = quiet >= LOSS + 2 * time_for(pass.bytes);
        // perftest would wait for a lost message for ever. At the end of its time it stops answering.
        let skips = match plan.against_perftest {
            true => self.is_stopped,
            false => plan.may_lose(),
        };
        if is_overdue && skips {
            for (_, traffic) in players.iter_mut() {
                traffic.give_up()?;
            }
        }
        let has_left = plan.against_perftest && self.peer.has_moved_on();
        let is_sending = players.iter().any(|(_, traffic)| traffic.is_sending());
        match silence {
            Silence::Ends => return Ok(is_overdue),
            Silence::Passes => return Ok(false),
            _ if has_left && !is_sending && plan.may_lose() => return Ok(true),
            // A request of ours may be slow even so, and says for itself when it has failed.
            _ if has_left
                && (!is_sending || plan.test.is_ping_pong())
                && quiet >= WINDING_DOWN.min(plan.patience) =>
            {
                bail!("the peer has ended its test")
            }
            _ => {}
        }
        ensure!(
            quiet < plan.patience,
            "nothing happened for {:.0?}; check that the ports are on one subnet, or raise --wait",
            plan.patience
        );
        Ok(false)
    }

    fn show(&self, pass: &Pass, players: &Players, now: Duration) {
        let (Some(start), Some((_, traffic))) = (self.bar_start, players.first()) else {
            return;
        };
        let share = match (pass.plan.total(pass.length), pass.length.time()) {
            (_, Some(time)) => (now - self.began).div_duration_f64(time),
            (total, _) => traffic.sent().max(traffic.received()) as f64 / total.unwrap_or(1) as f64,
        };
        self.bar
            .set_position(start + (share.min(1.0) * STEPS_PER_SIZE as f64) as u64);
    }
}
