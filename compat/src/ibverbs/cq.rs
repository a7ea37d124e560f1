//! Completion queues and their channels.

use std::ffi::{c_int, c_uint};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use uhca::{Completion, Operation, Qpn, Status, Trigger};

use super::abi::*;
use super::context::Context;
use super::notices::{Name, Notices};
use super::set_aside::SetAside;
use crate::boundary::{Errno, Object, Result, Section, Unacked, optional};
use crate::sync::lock;

/// A channel has only one kind of event.
const COMPLETED: c_uint = 0;

pub type Channel = Object<ibv_comp_channel, ChannelState>;
pub type Cq = Object<ibv_cq, CqState>;

pub struct ChannelState {
    pub notices: Arc<Notices>,
}

pub struct CqState {
    pub queue: Mutex<Queue>,
    pub events: Unacked,
    /// The completion that an extended poll has come to.
    pub current: Section<ibv_wc>,
    name: Name,
    channel: Option<Arc<Channel>>,
}

pub struct Queue {
    cq: uhca::Cq,
    /// What [`Queue::purge`] has taken out for other QPs. They come before all that is still in.
    set_aside: SetAside,
    /// How many entries the card had written when the program last took an event.
    reported: u32,
}

impl Channel {
    pub fn open(context: &Context) -> Result<*mut ibv_comp_channel> {
        let notices = Notices::new()?;
        let c = ibv_comp_channel {
            context: context.handle(),
            fd: notices.descriptor(),
            refcnt: 0,
        };
        Ok(context.objects.insert(c, ChannelState { notices }).c())
    }
}

impl Cq {
    /// Makes the CQ that `c` describes, with at least its depth.
    pub fn open(context: &Context, c: ibv_cq) -> Result<*mut ibv_cq> {
        let (channel, depth) = (c.channel, c.cqe);
        let held: Option<Arc<Channel>> = optional(channel, |c| context.objects.find(c))?;
        let cq = match held.as_ref().map(|channel| channel.notices.clone()) {
            Some(notices) => {
                let notify = move |cq| notices.report(Name::Cq(cq), COMPLETED);
                (context.device).create_cq_notifying(depth.try_into()?, notify)?
            }
            None => context.device.create_cq(depth.try_into()?)?,
        };
        let c = ibv_cq {
            context: context.handle(),
            cqe: cq.depth().try_into()?,
            ..c
        };
        let (name, set_aside) = (Name::Cq(cq.id()), SetAside::default());
        let state = CqState {
            queue: Mutex::new(Queue {
                cq,
                set_aside,
                reported: 0,
            }),
            events: Unacked::default(),
            current: Section::default(),
            name,
            channel: held,
        };
        let cq = context.objects.insert(c, state);
        for notices in cq.notices(context) {
            notices.watch(name, cq.c(), &cq.events);
        }
        Ok(cq.c())
    }

    pub fn close(context: &Context, c: *mut ibv_cq) -> Result {
        let cq: Arc<Self> = context.objects.remove_unused(c)?;
        for notices in cq.notices(context) {
            notices.forget(cq.name);
        }
        cq.events.wait();
        Ok(())
    }
}

impl CqState {
    fn notices<'a>(&'a self, context: &'a Context) -> impl Iterator<Item = &'a Arc<Notices>> {
        let of_channel = self.channel.iter().map(|channel| &channel.notices);
        of_channel.chain([&context.notices])
    }

    pub fn arm(&self, trigger: Trigger) {
        let mut queue = lock(&self.queue);
        match &self.channel {
            // Linux's libraries count an event only when it is taken. Until then they arm with the
            // last arming's sequence number, which the card ignores.
            Some(channel) if channel.notices.has(self.name) => {}
            Some(channel) if queue.hides_news(trigger) => {
                queue.mark_reported();
                channel.notices.report(self.name, COMPLETED);
            }
            _ => queue.cq.arm(trigger),
        }
    }
}

impl Queue {
    pub fn inner(&self) -> &uhca::Cq {
        &self.cq
    }

    /// To be called as the program is given an event, after which it polls all that is here.
    pub fn mark_reported(&mut self) {
        self.reported = self.cq.written();
    }

    /// Whether the card might answer an arming at once, had we left it what is set aside.
    fn hides_news(&self, trigger: Trigger) -> bool {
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
        self.set_aside.iter().any(counts) && self.cq.written() != self.reported
    }

    /// Fills the start of `room`, and returns how much of it.
    #[inline(always)]
    pub fn poll(&mut self, room: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
        if room.len() == 1 && self.set_aside.is_empty() {
            self.poll_ring(room)
        } else {
            self.poll_several(room)
        }
    }

    /// Out of line, so that a poll for one has the registers to itself.
    #[inline(never)]
    fn poll_several(&mut self, room: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
        if self.set_aside.is_empty() {
            self.poll_ring(room)
        } else {
            self.poll_set_aside(room)
        }
    }

    #[inline(always)]
    fn poll_ring(&mut self, room: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
        let (most, mut places) = (room.len(), room.iter_mut());
        let polled = self.cq.poll_each(
            most,
            #[inline(always)]
            |completion| {
                if let Some(place) = places.next() {
                    fill(place, completion);
                }
            },
        );
        polled.or_else(empty_if_overrun)
    }

    #[cold]
    fn poll_set_aside(&mut self, room: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
        let count = room.len().min(self.set_aside.len());
        let (first, rest) = room.split_at_mut(count);
        for (place, completion) in first.iter_mut().zip(self.set_aside.drain()) {
            fill(place, completion);
        }
        // Fewer than were asked for must mean that there are no more. An error comes again.
        let more = (!rest.is_empty()).then(|| self.poll_several(rest).unwrap_or(0));
        Ok(count + more.unwrap_or(0))
    }

    /// Drops all that is left of a QP that has just been reset or destroyed, as libmlx4 does.
    /// Programs free what the ids stand for at that point.
    pub fn purge(&mut self, qpn: Qpn) {
        self.set_aside.discard(qpn);
        // Others may go on completing, but no more than a ring of theirs comes before its last.
        let most = self.set_aside.len() + self.cq.depth() as usize;
        while self.set_aside.len() <= most
            && let Ok(Some(completion)) = self.cq.poll()
        {
            if completion.qpn != qpn {
                self.set_aside.push(completion);
            }
        }
    }

    pub fn moderate(&mut self, wanted: &ibv_modify_cq_attr) -> Result {
        Errno::INVAL.unless(wanted.attr_mask == IBV_CQ_ATTR_MODERATE)?;
        let period = Duration::from_micros(wanted.cq_period.into());
        Ok(self.cq.moderate(wanted.cq_count, period)?)
    }

    /// Returns the depth that it then has.
    pub fn resize(&mut self, depth: c_int) -> Result<c_int> {
        Errno::INVAL.unless(usize::try_from(depth)? >= self.set_aside.len())?;
        self.cq.resize(depth.try_into()?)?;
        Ok(self.cq.depth().try_into()?)
    }
}

/// As on Linux, only the asynchronous event tells of an overrun.
#[cold]
fn empty_if_overrun(error: uhca::Error) -> Result<usize> {
    match error {
        uhca::Error::CqOverrun { .. } => Ok(0),
        error => Err(error.into()),
    }
}

#[inline(always)]
fn fill(place: &mut MaybeUninit<ibv_wc>, completion: Completion) {
    // It has no buffer, so nothing to drop.
    place.write(entry(&ManuallyDrop::new(completion)));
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
