//! One end of a test: its QPs, CQs and memory. It never knows where the other end runs.

mod address;
mod cqs;
mod memory;
mod pattern;
pub mod qp_type;
pub mod verb;

use std::marker::PhantomData;

use anyhow::{Result, ensure};
use uhca::{Completion, Device, Membership, Qp, QpOptions, Request, Span, Srq};

pub use address::Address;
pub use cqs::Queues;
pub use memory::{Memory, Message};
pub use pattern::Pattern;
pub use qp_type::Wire;
use qp_type::{Route, Site};
use verb::{Send, Verb};

use super::kind::{Metric, Side};
use super::plan::Plan;
use super::traffic::{Pass, Rally, RoundTrips, Stream, Traffic};

/// An end, whatever its transport and verb. Only its loops are compiled for each pairing of those.
pub trait Station {
    fn side(&self) -> Side;
    fn memory(&self) -> &Memory;
    /// One for each QP.
    fn addresses(&self) -> Vec<Address>;
    fn connect(&mut self, plan: &Plan, peers: &[Address]) -> Result<()>;
    fn traffic<'a>(&'a mut self, pass: &'a Pass) -> Result<Box<dyn Traffic + 'a>>;
    /// The requests so far that went by BlueFlame.
    fn pushed(&self) -> u64;
    fn leave_groups(&mut self) -> Result<()>;
}

/// Makes an end.
pub type Opener = fn(&Plan, Side, &Device) -> Result<Box<dyn Station>>;

pub fn open<T: Wire, V: Verb<T>>(
    plan: &Plan,
    side: Side,
    card: &Device,
) -> Result<Box<dyn Station>> {
    let end = End::new(plan, side, card)?;
    Ok(Box::new(Paired::<T, V>(end, PhantomData)))
}

pub struct End<T: Wire> {
    pub qps: Vec<Qp<T>>,
    /// One for each QP, once connected.
    pub routes: Vec<Route<T>>,
    pub queues: Queues,
    pub memory: Memory,
    pub site: Site,
    srq: Option<Srq>,
    sink: Span,
    addresses: Vec<Address>,
}

impl<T: Wire> End<T> {
    fn new(plan: &Plan, side: Side, card: &Device) -> Result<Self> {
        let pd = card.create_pd()?;
        let memory = Memory::new(plan, side, &pd)?;
        let create_srq = || pd.create_srq(plan.receive_depth, 1);
        let mut end = Self {
            qps: Vec::new(),
            routes: Vec::new(),
            queues: Queues::new(plan, card)?,
            srq: plan.srq.then(create_srq).transpose()?,
            sink: memory.sink(plan, T::HEADER_BYTES)?,
            memory,
            site: Site {
                side,
                card: card.clone(),
                pd,
                memberships: Vec::new(),
            },
            addresses: Vec::new(),
        };
        (0..plan.qps).try_for_each(|_| end.add_qp(plan))?;
        if plan.makes_requests(side.other()) {
            for queue in 0..plan.receive_queues() {
                (0..plan.receive_depth).try_for_each(|_| end.post_receive(queue.into()))?;
            }
        }
        Ok(end)
    }

    fn add_qp(&mut self, plan: &Plan) -> Result<()> {
        let options = QpOptions::default()
            .port(plan.port.number)
            .send_depth(plan.send_depth)
            .receive_depth(plan.receive_depth)
            .max_send_sge(1)
            .max_recv_sge(1)
            .inline_bytes(plan.inline_bytes);
        let pd = &self.site.pd;
        let (sends, receives) = (&self.queues.sends, &self.queues.receives);
        let qp = self.qps.push_mut(match &self.srq {
            Some(srq) => pd.create_qp_with_srq(sends, receives, srq, &options)?,
            None => pd.create_qp(sends, receives, &options)?,
        });
        let endpoint = qp.endpoint()?;
        let address = self.addresses.push_mut(Address {
            lid: endpoint.lid,
            reads: plan.reads_in_flight as u16,
            qpn: endpoint.qpn,
            psn: endpoint.psn,
            memory: self.memory.offered(),
            gid: plan.group.map(|_| plan.port.gid),
        });
        T::open(qp, plan, &mut self.site, address)
    }

    /// Makes one request on the first QP.
    #[inline(always)]
    pub fn post_one<V: Verb<T>>(&mut self, message: &Message, request: Request) -> Result<()> {
        let mut batch = self.qps[0].batch();
        V::stage(&mut batch, &self.routes[0], message, request)?;
        batch.submit();
        Ok(())
    }

    /// A receive's id is the number of its queue.
    #[inline(always)]
    pub fn post_receive(&mut self, queue: u64) -> Result<()> {
        match &mut self.srq {
            Some(srq) => srq.post(self.sink, queue)?,
            None => self.qps[queue as usize].post_receive(self.sink, queue)?,
        }
        Ok(())
    }

    /// The next message, if one has come. It must have these `bytes`.
    #[inline(always)]
    pub fn receive(&mut self, bytes: u32) -> Result<Option<Completion>> {
        let Some(done) = self.queues.poll_receive()? else {
            return Ok(None);
        };
        let found = done.bytes.saturating_sub(T::HEADER_BYTES as u32);
        ensure!(
            found == bytes,
            "a message of {found} bytes came in place of one of {bytes}"
        );
        Ok(Some(done))
    }
}

struct Paired<T: Wire, V>(End<T>, PhantomData<V>);

impl<T: Wire, V: Verb<T>> Station for Paired<T, V> {
    fn side(&self) -> Side {
        self.0.site.side
    }

    fn memory(&self) -> &Memory {
        &self.0.memory
    }

    fn addresses(&self) -> Vec<Address> {
        self.0.addresses.clone()
    }

    fn connect(&mut self, plan: &Plan, peers: &[Address]) -> Result<()> {
        let end = &mut self.0;
        let count = peers.len();
        ensure!(count == end.qps.len(), "the peer has {count} QPs");
        for (qp, peer) in end.qps.iter_mut().zip(peers) {
            end.routes.push(Route {
                qp: T::connect(qp, plan, &mut end.site, peer)?,
                memory: peer.memory,
            });
        }
        Ok(())
    }

    fn traffic<'a>(&'a mut self, pass: &'a Pass) -> Result<Box<dyn Traffic + 'a>> {
        let (end, test) = (&mut self.0, pass.plan.test);
        Ok(if pass.is_fence() {
            Box::new(Stream::<T, Send>::new(end, pass)?)
        } else if test.metric() == Metric::Bandwidth {
            Box::new(Stream::<T, V>::new(end, pass)?)
        } else if test.is_ping_pong() {
            Box::new(Rally::<T, V>::new(end, pass)?)
        } else {
            Box::new(RoundTrips::<T, V>::new(end, pass)?)
        })
    }

    fn pushed(&self) -> u64 {
        self.0.qps.iter().map(Qp::blueflame_requests).sum()
    }

    fn leave_groups(&mut self) -> Result<()> {
        let mut memberships = self.0.site.memberships.drain(..);
        Ok(memberships.try_for_each(Membership::leave)?)
    }
}
