//! What differs between the operations: the memory, the request, and the proof that it worked.

use anyhow::{Result, ensure};
use uhca::{Batch, Connected, Inline, Mr, Rc, Refused, Remote, Request, Span};

use super::end::End;
use super::pattern::Pattern;
use super::plan::Plan;
use super::wire::Wire;

pub const ATOMIC_BYTES: usize = size_of::<u64>();
/// No two of its bytes are alike, so that a wrong byte order shows.
const FIRST_COUNT: u64 = 0x0123_4567_89ab_cdef;

/// All that one end's requests of one size need, worked out before the clock starts.
pub struct Flow {
    pub bytes: u32,
    /// For even messages, and for odd ones.
    messages: [Message; 2],
    /// What the responder's receives name, if the messages take any.
    pub sink: Option<Span>,
}

pub struct Message {
    local: Span,
    remote: Remote,
    /// The bytes of `local`, if they travel in the request.
    inline: Option<Vec<u8>>,
    pub last_byte: u8,
}

impl Flow {
    /// `place` gives a message's offsets in `local` and in `remote`.
    fn new(
        plan: &Plan,
        bytes: u32,
        [local, remote]: [&Mr; 2],
        place: impl Fn(u64) -> (usize, usize),
    ) -> Result<Self> {
        let pattern = pattern(bytes);
        let message = |number| -> Result<Message> {
            let (here, there) = place(number);
            Ok(Message {
                local: local.span(here..here + bytes as usize)?,
                remote: remote.remote().offset(there as u64),
                inline: (bytes <= plan.inline_bytes).then(|| pattern.message(number)),
                last_byte: pattern.last_byte_of(number),
            })
        };
        Ok(Self {
            bytes,
            messages: [message(0)?, message(1)?],
            sink: None,
        })
    }

    /// The pattern, from the requester to the responder.
    fn outward<T: Wire>(plan: &Plan, bytes: u32, from: &End<T>, to: &End<T>) -> Result<Self> {
        pattern(bytes).fill(&from.memory)?;
        pattern(bytes).clear(&to.memory, to.landing)?;
        Self::new(plan, bytes, [&from.memory, &to.memory], |number| {
            (Pattern::start_of(number), to.landing)
        })
    }

    #[inline(always)]
    pub fn message(&self, number: u64) -> &Message {
        &self.messages[number as usize % 2]
    }

    fn check_landed<T: Wire>(&self, plan: &Plan, at: &End<T>) -> Result<()> {
        pattern(self.bytes).check(plan.iterations - 1, &at.memory, at.landing)
    }
}

fn pattern(bytes: u32) -> Pattern {
    Pattern {
        message_bytes: bytes as usize,
    }
}

/// An operation that the transport `T` has.
pub trait Verb<T: Wire> {
    /// Readies both ends for the plan's messages of one size.
    fn prepare(
        plan: &Plan,
        bytes: u32,
        requester: &mut End<T>,
        responder: &mut End<T>,
    ) -> Result<Flow>;

    fn stage(
        batch: &mut Batch<'_, T>,
        peer: &T::Address,
        message: &Message,
        request: Request,
    ) -> Result<(), Refused>;

    /// Checks what they left behind, once every request has completed.
    fn check(
        plan: &Plan,
        flow: &Flow,
        requester: &mut End<T>,
        responder: &mut End<T>,
    ) -> Result<()>;

    /// Posts the message of this number, which is also its id, with a doorbell of its own.
    #[inline(always)]
    fn post(requester: &mut End<T>, flow: &Flow, number: u64, signalled: bool) -> Result<()> {
        let request = Request::new(number).signalled(signalled);
        let mut batch = requester.qp.batch();
        Self::stage(&mut batch, &requester.peer, flow.message(number), request)?;
        batch.submit();
        Ok(())
    }
}

pub struct Send;

impl<T: Wire> Verb<T> for Send {
    fn prepare(
        plan: &Plan,
        bytes: u32,
        requester: &mut End<T>,
        responder: &mut End<T>,
    ) -> Result<Flow> {
        let flow = Flow::outward(plan, bytes, requester, responder)?;
        let landing = responder.landing;
        let sink = (responder.memory).span(landing - T::HEADER_BYTES..landing + bytes as usize)?;
        for number in 0..plan.iterations.min(plan.receive_depth.into()) {
            responder.qp.post_receive(sink, number)?;
        }
        Ok(Flow {
            sink: Some(sink),
            ..flow
        })
    }

    #[inline(always)]
    fn stage(
        batch: &mut Batch<'_, T>,
        peer: &T::Address,
        message: &Message,
        request: Request,
    ) -> Result<(), Refused> {
        match &message.inline {
            Some(bytes) => T::send(batch, Inline(bytes), peer, request),
            None => T::send(batch, message.local, peer, request),
        }
    }

    fn check(plan: &Plan, flow: &Flow, _: &mut End<T>, responder: &mut End<T>) -> Result<()> {
        flow.check_landed(plan, responder)
    }
}

pub struct Write;

impl<T: Wire + Connected> Verb<T> for Write {
    fn prepare(
        plan: &Plan,
        bytes: u32,
        requester: &mut End<T>,
        responder: &mut End<T>,
    ) -> Result<Flow> {
        Flow::outward(plan, bytes, requester, responder)
    }

    #[inline(always)]
    fn stage(
        batch: &mut Batch<'_, T>,
        _: &T::Address,
        message: &Message,
        request: Request,
    ) -> Result<(), Refused> {
        match &message.inline {
            Some(bytes) => batch.write(Inline(bytes), message.remote, request),
            None => batch.write(message.local, message.remote, request),
        }
    }

    /// A write that has completed need not have landed. It has once a later send is received.
    fn check(
        plan: &Plan,
        flow: &Flow,
        requester: &mut End<T>,
        responder: &mut End<T>,
    ) -> Result<()> {
        let nothing = responder.memory.span(..0)?;
        responder.qp.post_receive(nothing, 0)?;
        let mut batch = requester.qp.batch();
        batch.send((), 0)?;
        batch.submit();
        let mut patience = plan.patience.clone();
        patience.until(|| Ok(requester.poll_send()?.is_some()))?;
        patience.until(|| responder.poll_receive(nothing))?;
        flow.check_landed(plan, responder)
    }
}

pub struct Read;

impl Verb<Rc> for Read {
    fn prepare(
        plan: &Plan,
        bytes: u32,
        requester: &mut End<Rc>,
        responder: &mut End<Rc>,
    ) -> Result<Flow> {
        pattern(bytes).fill(&responder.memory)?;
        pattern(bytes).clear(&requester.memory, requester.landing)?;
        Flow::new(
            plan,
            bytes,
            [&requester.memory, &responder.memory],
            |number| (requester.landing, Pattern::start_of(number)),
        )
    }

    #[inline(always)]
    fn stage(
        batch: &mut Batch<'_>,
        (): &(),
        message: &Message,
        request: Request,
    ) -> Result<(), Refused> {
        batch.read(message.local, message.remote, request)
    }

    fn check(plan: &Plan, flow: &Flow, requester: &mut End<Rc>, _: &mut End<Rc>) -> Result<()> {
        flow.check_landed(plan, requester)
    }
}

/// Adds 1 to a counter at the start of the responder's memory.
pub struct FetchAdd;

impl Verb<Rc> for FetchAdd {
    fn prepare(
        plan: &Plan,
        bytes: u32,
        requester: &mut End<Rc>,
        responder: &mut End<Rc>,
    ) -> Result<Flow> {
        responder.memory.write(0, &FIRST_COUNT.to_ne_bytes())?;
        Flow::new(plan, bytes, [&requester.memory, &responder.memory], |_| {
            (requester.landing, 0)
        })
    }

    #[inline(always)]
    fn stage(
        batch: &mut Batch<'_>,
        (): &(),
        message: &Message,
        request: Request,
    ) -> Result<(), Refused> {
        batch.fetch_add(message.local, message.remote, 1, request)
    }

    fn check(
        plan: &Plan,
        _: &Flow,
        requester: &mut End<Rc>,
        responder: &mut End<Rc>,
    ) -> Result<()> {
        let total = FIRST_COUNT.wrapping_add(plan.iterations);
        check_count("the counter", &responder.memory, 0, total)?;
        let (memory, at) = (&requester.memory, requester.landing);
        check_count("the last value fetched", memory, at, total.wrapping_sub(1))
    }
}

fn check_count(what: &str, memory: &Mr, offset: usize, expected: u64) -> Result<()> {
    let mut found = [0; ATOMIC_BYTES];
    memory.read(offset, &mut found)?;
    let found = u64::from_ne_bytes(found);
    ensure!(
        found == expected,
        "wrong data arrived: {what} is {found:#x}, and should be {expected:#x}; do not trust this \
         card, link or driver with atomics"
    );
    Ok(())
}
