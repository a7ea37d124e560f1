//! The loop that gives each end its turns, and keeps an eye on the time, the user and the peer.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::peer::{Peer, await_readable};
use super::plan::time_for;
use super::test::Side;
use super::traffic::{Pass, Traffic};
use super::{Interrupted, WINDING_DOWN};
use crate::signals::Signals;

/// The clock is read about this often, however long a turn takes.
const LOOK: Duration = Duration::from_micros(200);
const MOST_TURNS_PER_LOOK: u32 = 1 << 10;
/// The peer and the progress bar cost system calls, so they get less while messages flow.
const BUSY_GLANCE: Duration = Duration::from_millis(100);
const IDLE_GLANCE: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(5);
/// A longer gap between looks means that this thread was not running, and says nothing of the link.
const LONGEST_GAP: Duration = Duration::from_millis(20);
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
        let plan = pass.plan;
        let is_passive = |side| plan.is_passive(side) && !pass.is_fence();
        let sleeps =
            plan.events || (!self.is_model && players.iter().all(|player| is_passive(player.0)));
        let (mut looked, mut stride, mut quiet) = (pass.clock.now(), 1, Duration::ZERO);
        let mut glanced = looked;
        loop {
            let mut has_moved = false;
            for _ in 0..stride {
                if done(players, self) {
                    return Ok(());
                }
                let mut moved = false;
                for (_, traffic) in players.iter_mut() {
                    moved |= traffic.turn()?;
                }
                has_moved |= moved;
                if !moved && sleeps {
                    let files: Vec<_> = players
                        .iter_mut()
                        .map(|(_, traffic)| traffic.queues().arm())
                        .collect();
                    await_readable(&files, LONGEST_SLEEP)?;
                    break;
                }
                if !moved
                    && self.is_model
                    && let Some((side, traffic)) = players.last_mut()
                    && is_passive(*side)
                {
                    traffic.queues().poll_send()?;
                }
            }

            let now = pass.clock.now();
            let gap = now - std::mem::replace(&mut looked, now);
            stride = if gap < LOOK {
                MOST_TURNS_PER_LOOK.min(2 * stride)
            } else {
                1.max(stride / 8)
            };
            quiet = if has_moved {
                Duration::ZERO
            } else {
                quiet + gap.min(LONGEST_GAP)
            };
            if now - glanced
                >= if quiet < IDLE_GLANCE {
                    BUSY_GLANCE
                } else {
                    IDLE_GLANCE
                }
            {
                glanced = now;
                self.peer.glance(plan.test)?;
                self.show(pass, players, now);
            }
            let is_late = pass
                .length
                .time()
                .is_some_and(|time| now - self.began >= time);
            if (self.heed_signals() || is_late) && !std::mem::replace(&mut self.is_stopped, true) {
                players.iter_mut().for_each(|(_, traffic)| traffic.stop());
            }
            if quiet >= LOSS && self.judge(pass, players, silence, quiet)? {
                return Ok(());
            }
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
            players
                .iter_mut()
                .try_for_each(|(_, traffic)| traffic.give_up())?;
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
