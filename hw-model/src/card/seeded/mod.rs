//! A seeded card, which reads as early and completes as late as silicon may.
//!
//! An eager card does all at once, which hides a driver's races. A seeded one has a [`delay`] before
//! each thing that it does, [`prefetch`]es WQEs, keeps an [`mtt_cache`], and reads a queue after each
//! store that its [`store_watch`] is told of.

mod delay;
mod mtt_cache;
mod prefetch;
mod store_watch;

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use uhca_fw_cmds::Word;

use super::Card;
use super::memory::PAGE;
pub use delay::{Deed, Lateness};
pub use mtt_cache::Cache;
pub use prefetch::Prefetched;
pub use store_watch::{Counted, Watch};

impl Card {
    pub fn seed(&mut self, seed: u64) {
        // Each card has a stream of its own.
        let random = Rng::with_seed(Rng::with_seed(seed).u64(..) ^ self.chip.number as u64);
        let line = VecDeque::new();
        self.chip.lateness = Some(Lateness { random, line });
        self.chip.memory.caches = true;
    }

    /// Does what was put off until `time` or earlier.
    pub(super) fn catch_up(&mut self, time: Duration) {
        while let Some(late) = &mut self.chip.lateness
            && late.next_deadline().is_some_and(|due| due <= time)
            && let Some((_, deed)) = late.line.pop_front()
        {
            match deed {
                Deed::Start(qpn) => {
                    self.with_qp(qpn, |qp, _| qp.requester.may_proceed = true);
                }
                Deed::Complete {
                    cq,
                    qpn,
                    entry,
                    solicited,
                } => {
                    self.chip.write_cqe(cq, entry, solicited);
                    if std::mem::take(&mut self.chip.lost_completion) {
                        self.with_qp(qpn, |qp, chip| qp.fail_fatally(chip));
                    }
                }
                Deed::Raise { eq, entry } => self.chip.write_eqe(eq, entry),
                Deed::Interrupt(vector) => self.chip.interrupts.push(vector),
            }
        }
    }

    /// Looks at the queue, if there is one, that the word at this bus address is part of.
    pub fn notice(&mut self, iova: u64) {
        if !self.is_bus_master() {
            return;
        }
        let watch = &self.chip.watch;
        let counted = watch.records.get(&(iova - iova % size_of::<Word>() as u64));
        match (
            counted.copied(),
            watch.send_rings.get(&(iova / PAGE)).copied(),
        ) {
            (Some(Counted::Sends(qpn)), _) => self.look_at_sends(qpn, None),
            (Some(Counted::Receives(qpn)), _) => {
                self.with_qp(qpn, |qp, chip| qp.receive.prefetch(chip));
            }
            (Some(Counted::SharedReceives(srq)), _) => self.chip.prefetch_shared(srq),
            (Some(Counted::Completions(cq)), _) => self.chip.refresh_consumer(cq),
            (None, Some((qpn, page_offset))) => {
                self.look_at_sends(
                    qpn,
                    Some((page_offset.wrapping_add((iova % PAGE) as u32), iova)),
                );
            }
            (None, None) => {}
        }
    }

    fn look_at_sends(&mut self, qpn: u32, stored: Option<(u32, u64)>) {
        self.with_qp(qpn, |qp, chip| qp.send.notice(chip, stored));
    }
}
