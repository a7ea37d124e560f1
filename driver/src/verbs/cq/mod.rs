//! Completion queues.

mod decode;
mod fast_path;
mod poll;
mod qp_table;
mod run;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

pub(crate) use qp_table::{CqQp, Receives, WqeIndex};
use qp_table::{QpTable, QpUpdates};
use run::Copies;

use uhca_fw_cmds::cqe::{Cqe, RawEntry};
use uhca_fw_cmds::trace::Kind;
use uhca_fw_cmds::uar::{self, ArmDoorbell};
use uhca_fw_cmds::{Family, Layout};
use zerocopy::IntoBytes;

use super::completion::Completion;
use super::context::Context;
use crate::error::{Result, within};
use crate::hca::{CqEvents, CqId, Notify};
use crate::pci::{Dma, DoorbellRecord};
use crate::queue::{Doorbell, EntryRing};
use crate::sync::lock;
use crate::trace::Tracer;
use crate::uverbs::{Handle, Kept, Ucontext};

/// Which completions an armed CQ reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trigger {
    /// Any.
    Any,
    /// A receive whose sender asked for it, or a failure.
    Solicited,
}

/// A completion queue, which any number of QPs can share.
///
/// Every buffer that is posted comes back through it once. If its QP is reset or dropped first, it
/// comes back as [`Flushed`](crate::Status::Flushed).
#[doc(alias = "ibv_cq")]
pub struct Cq {
    family: Family,
    ring: EntryRing,
    consumer: u32,
    consumer_record: DoorbellRecord,
    qp_table: QpTable,
    copies: Box<Copies>,
    tracer: Option<Tracer>,
    arm_record: Dma,
    arm_doorbell: Doorbell,
    pub(crate) shared: Arc<SharedCq>,
}

/// What a CQ's QPs keep alive.
pub(crate) struct SharedCq {
    /// Dropped first, so that the card lets go of the queue before its ring is freed.
    kept: Kept,
    pub handle: Handle,
    pub updates: QpUpdates,
    pub number: u32,
    pub cq_events: Arc<CqEvents>,
    pub context: Arc<Context>,
}

/// An empty ring for `depth` completions, and the slot that the card leaves unused.
fn new_ring(ucontext: &Ucontext, depth: u32) -> Result<EntryRing> {
    within("a CQ's depth", depth, 1, ucontext.facts.limits.cq_depth)?;
    EntryRing::new(&ucontext.pci, depth + 1, ucontext.facts.wide_cqes)
}

impl Drop for SharedCq {
    fn drop(&mut self) {
        drop(std::mem::take(&mut self.kept));
        // Its last events must not reach the next CQ with its number.
        let ucontext = &self.context.ucontext;
        ucontext.take_events();
        ucontext.event_loop.forget_cq(self.number, &self.cq_events);
    }
}

impl Cq {
    pub(crate) fn new(context: &Arc<Context>, depth: u32, channel: Option<Notify>) -> Result<Self> {
        let (ucontext, control) = (&context.ucontext, context.control());
        let (family, ring) = (ucontext.family(), new_ring(ucontext, depth)?);
        let (mut ring_kept, mut kept) = (Kept::default(), Kept::default());
        let (queue, finish) =
            ucontext
                .provider
                .prepare_cq(ring.memory(), &mut ring_kept, &mut kept)?;
        let eq = ucontext.eq_for_cq(&mut kept);
        let (handle, abi) = control.create_cq(queue, ring.log_entries(), eq)?;
        let (handle, number) = (kept.keep_handle(control, handle), abi.cqn);
        let parts = finish(number);
        // Another thread may be half-way through dropping the last CQ with this number.
        if ucontext.event_loop.watches_cq(number) {
            ucontext.take_events();
        }
        let cq_events = Arc::new(CqEvents::new(channel));
        ucontext.event_loop.watch_cq(number, cq_events.clone());
        let updates = QpUpdates::new(family, ring.clone(), ring_kept);
        Ok(Self {
            family,
            ring,
            consumer: 0,
            consumer_record: DoorbellRecord::new(&parts.consumer_record),
            qp_table: QpTable::new(),
            copies: Copies::new(),
            tracer: ucontext.pci.tracer.for_queue(Kind::Cqe),
            arm_record: parts.arm_record,
            arm_doorbell: Doorbell::new(&ucontext.pci, parts.uar, uar::ARM_OFFSET),
            shared: Arc::new(SharedCq {
                kept,
                handle,
                updates,
                number,
                cq_events,
                context: context.clone(),
            }),
        })
    }

    /// The CQ's name in notifications.
    pub fn id(&self) -> CqId {
        CqId(self.shared.number)
    }

    /// How many completions it can hold (`cqe`).
    pub fn depth(&self) -> u32 {
        self.ring.entries() - 1
    }

    /// How many entries the card has written to it so far, modulo 2^32. If that has not changed,
    /// it has completed nothing, whatever has been polled.
    pub fn written(&self) -> u32 {
        // The unread entries are a run, whose end is found in steps that grow and then shrink.
        let (mut unread, mut step) = (0, 1);
        while step > 0 {
            let last = self.consumer.wrapping_add(unread + step - 1);
            if unread + step <= self.depth() && self.ring.is_written(self.family, last) {
                (unread, step) = (unread + step, step * 2);
            } else {
                step /= 2;
            }
        }
        self.consumer.wrapping_add(unread)
    }

    fn ucontext(&self) -> &Ucontext {
        &self.shared.context.ucontext
    }

    fn is_empty(&self) -> bool {
        !self.ring.is_written(self.family, self.consumer)
    }

    /// Asks for one notification, on the CQ's [`Channel`](crate::Channel), when it holds a
    /// completion that has not been polled and came after its last notification: at once, if it
    /// already does. So poll it until it is empty between taking a notification and waiting again.
    ///
    /// Its overrun, the card's failure, and the reset or drop of one of its QPs notify too. A poll
    /// may find nothing after a notification, or nothing solicited.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self, trigger: Trigger) {
        let (shared, ucontext) = (&self.shared, self.ucontext());
        let cq_events = &shared.cq_events;
        if cq_events.arm() && !self.is_empty()
            || shared.updates.has_removals()
            || cq_events.failed.load(Ordering::Acquire)
            || ucontext.pci.check().is_err()
        {
            cq_events.notify(shared.number);
            return ucontext.event_loop.notify_waiters();
        }
        self.arm_after(self.events(), trigger);
    }

    /// How many completion events the CQ has raised.
    pub(crate) fn events(&self) -> u32 {
        self.shared.cq_events.events()
    }

    /// Rings the arm doorbell. If the CQ has raised more than `events`, the card ignores it; that
    /// event then wakes the waiter.
    pub(crate) fn arm_after(&mut self, events: u32, trigger: Trigger) {
        let doorbell = ArmDoorbell {
            sequence: ArmDoorbell::FIRST_SEQUENCE.wrapping_add(events as u8),
            trigger: if trigger == Trigger::Solicited {
                uar::Trigger::SOLICITED
            } else {
                uar::Trigger::ANY
            },
            cq: self.shared.number,
            consumer: self.consumer,
            ..Default::default()
        };
        let (provider, register) = (&self.ucontext().provider, &self.arm_doorbell);
        provider.record_arming(&self.arm_record, &doorbell);
        let words = doorbell.encode_for(self.family);
        if let Some(tracer) = &self.tracer {
            tracer.show(Kind::ArmDoorbell, register.uar(), &[words.as_bytes()]);
        }
        register.bar.write_pair(register.offset, words);
    }

    /// Sleeps until there is a completion, or fails with [`TimedOut`](crate::Error::TimedOut).
    pub fn wait(&mut self, timeout: Duration) -> Result<Completion> {
        let shared = self.shared.clone();
        let (event_loop, cq_events) = (&shared.context.ucontext.event_loop, &shared.cq_events);
        let deadline = event_loop.deadline(timeout);
        let mut in_time = true;
        loop {
            // Before the poll, since a card raises no second event for one completion.
            let events = cq_events.events();
            if let Some(completion) = self.poll()? {
                cq_events.forget_missed(|| self.is_empty());
                return Ok(completion);
            }
            if !in_time {
                return Err(event_loop.timed_out(timeout));
            }
            self.arm_after(events, Trigger::Any);
            let is_woken = || {
                cq_events.events() != events
                    || cq_events.failed.load(Ordering::Acquire)
                    || shared.updates.is_pending()
            };
            // A failed card's requests come back from the next poll, and then its error does.
            in_time =
                event_loop.wait(deadline, is_woken).unwrap_or(true) && event_loop.now() < deadline;
        }
    }

    /// Moves to a ring for at least `depth` completions, while the card goes on completing.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&mut self, depth: u32) -> Result<()> {
        let (shared, family) = (self.shared.clone(), self.family);
        // Linux never asks a card for the size that it has.
        if (self.ring.entries() / 2..=self.depth()).contains(&depth) {
            return Ok(());
        }
        let (ucontext, mut ring_kept) = (&shared.context.ucontext, Kept::default());
        let ring = new_ring(ucontext, depth)?;
        let new = ucontext
            .provider
            .prepare_resize(ring.memory(), &mut ring_kept)?;
        let mut log = lock(&shared.updates.log);
        let unread = |cq: &Self| {
            let (ring, first) = (cq.ring.clone(), cq.consumer);
            (0..ring.entries()).map_while(move |ahead| ring.peek(family, first.wrapping_add(ahead)))
        };
        let least = unread(self).count() as u64;
        within("a CQ's new depth", depth, least, u32::MAX)?;
        ucontext
            .control
            .resize_cq(shared.handle, new, ring.log_entries())?;

        // New entries now go to the new ring. mlx4 has ended the old one with a marker, which took
        // an index: moving the unread entries up to meet the new ones closes that gap.
        let gap = u32::from(ucontext.facts.quirks().marks_resized_cq);
        let is_marker = |entry: &RawEntry| {
            gap == 1 && Cqe::decode_for(family, entry).opcode == Cqe::MLX4_RESIZED
        };
        for (ahead, entry) in (gap..).zip(unread(self).take_while(|entry| !is_marker(entry))) {
            ring.put(family, self.consumer.wrapping_add(ahead), entry);
        }
        if gap == 1 {
            self.advance(family);
            log.shift();
        }
        (self.ring, log.ring, log.ring_kept) = (ring.clone(), ring, ring_kept);
        Ok(())
    }

    /// Holds each notification back until `count` completions have come, or `period` has passed
    /// since the first. Zero for either turns that off. ConnectX only.
    #[doc(alias = "ibv_modify_cq")]
    pub fn moderate(&mut self, count: u16, period: Duration) -> Result<()> {
        let what = "a CQ's moderation period in microseconds";
        within(what, period.as_micros(), 0, u16::MAX)?;
        let control = self.shared.context.control();
        control.moderate_cq(self.shared.handle, count, period.as_micros() as u16)
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        lock(&self.shared.updates.log).last_table =
            Some(std::mem::replace(&mut self.qp_table, QpTable::new()));
    }
}

impl_debug!(Cq, |cq| { id: cq.id(), depth: cq.depth() });
