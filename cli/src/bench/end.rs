//! One end of a test: a QP, its CQs and its memory.

use anyhow::{Context, Result, ensure};
use uhca::{Access, Cq, Device, Endpoint, Mr, Pd, Qp, QpOptions, Span};

use super::arguments::Operation;
use super::pattern::SHIFT;
use super::plan::Plan;
use super::wire::Wire;

/// Messages land on a cache line, after room for any transport's header.
const LINE: usize = 64;

pub struct End<T: Wire> {
    pub qp: Qp<T>,
    pub peer: T::Address,
    /// What it sends starts at 0.
    pub memory: Mr,
    /// Where in `memory` messages arrive.
    pub landing: usize,
    send_cq: Cq,
    receive_cq: Cq,
}

/// An end that does not know its peer yet.
struct Unconnected<T: Wire> {
    pd: Pd,
    options: QpOptions,
    qp: Qp<T>,
    send_cq: Cq,
    receive_cq: Cq,
}

impl<T: Wire> Unconnected<T> {
    fn new(plan: &Plan, card: &Device) -> Result<Self> {
        let options = QpOptions::default()
            .port(plan.port)
            .send_depth(plan.send_depth)
            .receive_depth(plan.receive_depth)
            .send_segments(1)
            .receive_segments(1)
            .inline_bytes(plan.inline_bytes);
        let pd = card.create_pd()?;
        let send_cq = card.create_cq(plan.send_depth)?;
        let receive_cq = card.create_cq(plan.receive_depth)?;
        Ok(Self {
            qp: pd.create_qp(&send_cq, &receive_cq, &options)?,
            pd,
            options,
            send_cq,
            receive_cq,
        })
    }

    fn connect(mut self, plan: &Plan, peer: &Endpoint) -> Result<End<T>> {
        let access = match plan.test.operation() {
            Operation::Send => Access::empty(),
            Operation::Write => Access::REMOTE_WRITE,
            Operation::Read => Access::REMOTE_READ,
            Operation::Atomic => Access::REMOTE_ATOMIC,
        };
        // Only in a ping-pong does one end both send and receive. Locked memory is scarce.
        let room = (plan.largest_size() + SHIFT).next_multiple_of(LINE);
        let landing = LINE + if plan.test.is_ping_pong() { room } else { 0 };
        Ok(End {
            peer: T::connect(&mut self.qp, &self.pd, &self.options, peer)?,
            memory: self.pd.region(landing + room, access)?,
            landing,
            qp: self.qp,
            send_cq: self.send_cq,
            receive_cq: self.receive_cq,
        })
    }
}

impl<T: Wire> End<T> {
    /// Makes an end on each card, and connects the two.
    pub fn pair(plan: &Plan, [near, far]: [&Device; 2]) -> Result<[Self; 2]> {
        let (near, far) = (Unconnected::new(plan, near)?, Unconnected::new(plan, far)?);
        let (to_near, to_far) = (near.qp.endpoint()?, far.qp.endpoint()?);
        Ok([near.connect(plan, &to_far)?, far.connect(plan, &to_near)?])
    }

    /// The id of the next request to have completed, if one has.
    #[inline(always)]
    pub fn poll_send(&mut self) -> Result<Option<u64>> {
        let Some(done) = self.send_cq.poll()? else {
            return Ok(None);
        };
        Ok(Some(done.ok().context("a request failed")?.id))
    }

    /// Whether another message has come, which must fill `sink`.
    #[inline(always)]
    pub fn poll_receive(&mut self, sink: Span) -> Result<bool> {
        let Some(done) = self.receive_cq.poll()? else {
            return Ok(false);
        };
        let (found, expected) = (done.ok().context("a receive failed")?.bytes, sink.bytes());
        ensure!(
            found == expected,
            "wrong data arrived: a receive got {found} bytes, and should have got {expected}"
        );
        Ok(true)
    }
}
