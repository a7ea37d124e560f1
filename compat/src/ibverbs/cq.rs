//! Completion queues and their channels.

use std::ffi::{c_int, c_uint};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::Arc;
use std::time::Duration;

use uhca::{Completion, Operation, Qpn, Status, Trigger};

use super::abi::*;
use super::context::Context;
use super::events::{Events, Source};
use crate::boundary::{Errno, Object, Result, Spinlock, Unacked, optional};
use crate::keyed_queue::KeyedQueue;
use crate::sync::QueueLock;

/// A channel has only one kind of event.
const COMPLETED: c_uint = 0;

pub type Channel = Object<ibv_comp_channel, ChannelInner>;
pub type Cq = Object<ibv_cq, CqInner>;

pub struct ChannelInner {
    pub events: Arc<Events>,
}

pub struct CqInner {
    pub queue: QueueLock<Poller>,
    pub unacked: Unacked,
    /// The current completion of an extended poll, locked from `start_poll` to `end_poll`.
    pub current: Spinlock<ibv_wc>,
    source: Source,
    channel: Option<Arc<Channel>>,
}

pub struct Poller {
    cq: uhca::Cq,
    /// Other QPs' completions that [`Poller::purge`] has polled. They precede those in the ring.
    saved: KeyedQueue<Qpn, Completion>,
    /// How many entries the card had written when the program last took an event.
    reported: u32,
}

impl Channel {
    pub fn create(context: &Context) -> Result<*mut ibv_comp_channel> {
        let events = Events::new()?;
        let c = ibv_comp_channel {
            context: context.handle(),
            fd: events.descriptor(),
            refcnt: 0,
        };
        Ok(context.objects.insert(c, ChannelInner { events }).c())
    }
}

impl Cq {
    /// Makes the CQ that `c` describes, with at least its depth.
    pub fn create(context: &Context, c: ibv_cq) -> Result<*mut ibv_cq> {
        let (channel, depth) = (c.channel, c.cqe);
        let held: Option<Arc<Channel>> = optional(channel, |c| context.objects.find(c))?;
        let cq = match held.as_ref().map(|channel| channel.events.clone()) {
            Some(events) => {
                let notify = move |cq| events.report(Source::Cq(cq), COMPLETED);
                (context.device).create_cq_notifying(depth.try_into()?, notify)?
            }
            None => context.device.create_cq(depth.try_into()?)?,
        };
        let c = ibv_cq {
            context: context.handle(),
            cqe: cq.depth().try_into()?,
            ..c
        };
        let (source, saved) = (Source::Cq(cq.id()), KeyedQueue::new());
        let state = CqInner {
            queue: QueueLock::new(Poller {
                cq,
                saved,
                reported: 0,
            }),
            unacked: Unacked::default(),
            current: Spinlock::new(ibv_wc::default()),
            source,
            channel: held,
        };
        let cq = context.objects.insert(c, state);
        for events in cq.events(context) {
            events.register(source, cq.c(), &cq.unacked);
        }
        Ok(cq.c())
    }

    pub fn destroy(context: &Context, c: *mut ibv_cq) -> Result {
        let cq: Arc<Self> = context.objects.remove_unused(c)?;
        for events in cq.events(context) {
            events.unregister(cq.source);
        }
        cq.unacked.wait();
        Ok(())
    }
}

impl CqInner {
    fn events<'a>(&'a self, context: &'a Context) -> impl Iterator<Item = &'a Arc<Events>> {
        let of_channel = self.channel.iter().map(|channel| &channel.events);
        of_channel.chain([&context.events])
    }

    pub fn arm(&self, trigger: Trigger) {
        let mut queue = self.queue.lock();
        match &self.channel {
            // Linux's libraries count an event only when it is taken. Until then they arm with the
            // last arming's sequence number, which the card ignores.
            Some(channel) if channel.events.has(self.source) => {}
            Some(channel) if queue.has_unreported(trigger) => {
                queue.mark_reported();
                channel.events.report(self.source, COMPLETED);
            }
            _ => queue.cq.arm(trigger),
        }
    }
}

impl Poller {
    pub fn inner(&self) -> &uhca::Cq {
        &self.cq
    }

    /// Records that the program is given an event, after which it polls all that has completed.
    pub fn mark_reported(&mut self) {
        self.reported = self.cq.written();
    }

    /// Whether the card might answer an arming at once, had the saved completions stayed in the ring.
    fn has_unreported(&self, trigger: Trigger) -> bool {
        // No CQE says whether its message was solicited, so any receive may have been.
        let counts = |completion: &Completion| {
            let operation = completion.operation;
            trigger == Trigger::Any
                || completion.status != Status::Success
                || matches!(
                    operation,
                    Operation::Receive | Operation::ReceiveRdmaWithImm
                )
        };
        self.saved.iter().any(counts) && self.cq.written() != self.reported
    }

    /// Polls into `wc` if that takes no call, and says whether it did.
    #[inline(always)]
    pub fn poll_quickly(&mut self, wc: &mut MaybeUninit<ibv_wc>) -> bool {
        self.saved.is_empty()
            && self.cq.poll_quickly(
                #[inline(always)]
                |completion| fill(wc, completion),
            )
    }

    /// Polls into the start of `out`, and returns how many completions there are.
    #[inline(never)]
    pub fn poll(&mut self, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
        if !self.saved.is_empty() {
            return self.poll_saved(out);
        }
        let (max, mut wcs) = (out.len(), out.iter_mut());
        let polled = self.cq.poll_each(
            max,
            #[inline(always)]
            |completion| {
                if let Some(wc) = wcs.next() {
                    fill(wc, completion);
                }
            },
        );
        polled.map_err(Box::new).or_else(empty_if_overrun)
    }

    #[cold]
    fn poll_saved(&mut self, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
        let count = out.len().min(self.saved.len());
        let (first, rest) = out.split_at_mut(count);
        let saved = std::iter::from_fn(|| self.saved.pop());
        for (wc, completion) in first.iter_mut().zip(saved) {
            fill(wc, completion);
        }
        // Fewer than were asked for must mean that there are no more. An error comes again.
        let more = (!rest.is_empty()).then(|| self.poll(rest).unwrap_or(0));
        Ok(count + more.unwrap_or(0))
    }

    /// Drops the completions of a QP that has just been reset or destroyed, as `mlx4_cq_clean`
    /// and `mthca_cq_clean` do. Programs free what the `wr_id`s point to at that point.
    pub fn purge(&mut self, qpn: Qpn) {
        self.saved.remove_if(qpn, |_| true);
        // Other QPs may go on completing, but at most a ringful precedes this QP's last CQE.
        let max = self.saved.len() + self.cq.depth() as usize;
        while self.saved.len() <= max
            && let Ok(Some(completion)) = self.cq.poll()
        {
            if completion.qpn != qpn {
                self.saved.push(completion.qpn, completion);
            }
        }
    }

    pub fn moderate(&mut self, wanted: &ibv_modify_cq_attr) -> Result {
        Errno::INVAL.unless(wanted.attr_mask == IBV_CQ_ATTR_MODERATE)?;
        let period = Duration::from_micros(wanted.cq_period.into());
        Ok(self.cq.moderate(wanted.cq_count, period)?)
    }

    /// Returns the new depth.
    pub fn resize(&mut self, depth: c_int) -> Result<c_int> {
        Errno::INVAL.unless(usize::try_from(depth)? >= self.saved.len())?;
        self.cq.resize(depth.try_into()?)?;
        Ok(self.cq.depth().try_into()?)
    }
}

/// As on Linux, only the asynchronous event tells of an overrun. The error is boxed, since a call
/// that had its place in a poll's result would keep a count in memory too.
#[cold]
#[inline(never)]
#[expect(clippy::boxed_local, reason = "see above")]
fn empty_if_overrun(error: Box<uhca::Error>) -> Result<usize> {
    match *error {
        uhca::Error::CqOverrun { .. } => Ok(0),
        error => Err(error.into()),
    }
}

#[inline(always)]
fn fill(wc: &mut MaybeUninit<ibv_wc>, completion: Completion) {
    // The completion has no `Buffer`, so there is nothing to drop.
    wc.write(entry(&ManuallyDrop::new(completion)));
}

#[inline(always)]
fn entry(completion: &Completion) -> ibv_wc {
    let Completion {
        immediate,
        invalidated,
        sender,
        ..
    } = completion;
    let flag = |flag, is_set| if is_set { flag } else { 0 };
    ibv_wc {
        wr_id: completion.id,
        status: completion.status as c_uint,
        opcode: match completion.operation {
            Operation::Write => IBV_WC_RDMA_WRITE,
            Operation::Read => IBV_WC_RDMA_READ,
            Operation::CompareSwap => IBV_WC_COMP_SWAP,
            Operation::FetchAdd => IBV_WC_FETCH_ADD,
            Operation::Bind => IBV_WC_BIND_MW,
            Operation::Invalidate => IBV_WC_LOCAL_INV,
            Operation::Receive => IBV_WC_RECV,
            Operation::ReceiveRdmaWithImm => IBV_WC_RECV_RDMA_WITH_IMM,
            _ => IBV_WC_SEND,
        },
        vendor_err: completion.vendor_error.into(),
        byte_len: completion.bytes,
        imm_data: invalidated.unwrap_or(immediate.unwrap_or(0).to_be()),
        qp_num: completion.qpn.get(),
        src_qp: sender.qpn.get(),
        wc_flags: flag(IBV_WC_GRH, sender.has_grh)
            | flag(IBV_WC_WITH_IMM, immediate.is_some())
            | flag(IBV_WC_WITH_INV, invalidated.is_some()),
        pkey_index: sender.pkey_index.into(),
        slid: sender.lid.0,
        sl: sender.sl,
        dlid_path_bits: sender.path_bits,
    }
}
