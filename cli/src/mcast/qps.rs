//! The members on one card: joining, sending and receiving.

use std::time::Duration;

use anyhow::{Context, Result};
use uhca::{
    Attributes, Completion, Cq, Device, Error, Group, JoinOptions, JoinState, Membership, Mr, Mtu,
    Pd, Qp, QpOptions, QpState, Request, Ud,
};
use uhca_ib_wire::header::Grh;

use super::Arguments;
use crate::signals::Signals;

/// The sends of one member that are in flight at once.
pub const BURST: u32 = 64;
/// Room for any datagram, whatever `-S` says.
const RECEIVE_BYTES: usize = Grh::BYTES + Mtu::B4096.bytes() as usize;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Sender,
    Receiver,
}

/// One QP's part in the run, and its messages so far.
#[derive(Clone, Copy)]
pub struct Tally {
    pub role: Role,
    pub state: JoinState,
    pub qpn: u32,
    pub sent: u32,
    pub received: u32,
}

impl Tally {
    pub fn expects_messages(&self) -> bool {
        (self.role, self.state) == (Role::Receiver, JoinState::Full)
    }
}

struct Member {
    membership: Membership,
    qp: Qp<Ud>,
    tally: Tally,
    /// The receives that it has yet to post.
    unposted: u32,
}

pub struct Station {
    members: Vec<Member>,
    cq: Cq,
    /// Nobody looks at a message, so all share this: one half to send from, and one to receive in.
    memory: Mr,
    pd: Pd,
    pub port: u8,
    pub group: Group,
}

/// The join that Linux's `rdma_cm` would make for these flags.
pub fn terms(arguments: &Arguments, device: &Device, port: u8) -> Result<JoinOptions> {
    let pkey = arguments.pkey().unwrap_or(device.pkeys(port)?[0]);
    let wanted = JoinOptions::of(arguments.mgid(pkey))
        .port(port)
        .pkey(arguments.pkey());
    (device.rdma_cm_group(&wanted, arguments.port_space))
        .context("cannot read the partition's broadcast group")
}

impl Station {
    /// Joins a QP for each of `parts`, of which there is at least one. All join the first's group.
    pub fn join(
        arguments: &Arguments,
        device: &Device,
        mut terms: JoinOptions,
        parts: &[(Role, JoinState)],
    ) -> Result<Self> {
        let (limits, port) = (device.info().limits, terms.port);
        let qps = parts.len() as u32;
        let most = limits.receive_depth.min(limits.cq_depth / qps);
        let depth = arguments.count.max(BURST).min(most);
        let (pd, cq) = (device.create_pd()?, device.create_cq(depth * qps)?);
        let memory = pd.region(2 * RECEIVE_BYTES, uhca::Access::empty())?;
        let pkey_index = (terms.pkey).map_or(Ok(0), |pkey| device.pkey_index(port, pkey))?;

        let (mut members, mut group) = (Vec::new(), None);
        for (id, &(role, state)) in (0u64..).zip(parts) {
            let receives = match role {
                Role::Sender => 0,
                Role::Receiver => depth.min(arguments.count),
            };
            let options = QpOptions::default()
                .port(port)
                .qkey(terms.qkey)
                .send_depth(BURST)
                .receive_depth(receives.max(1))
                .max_recv_sge(1);
            let mut qp: Qp<Ud> = pd.create_qp(&cq, &cq, &options)?;
            qp.modify(QpState::Init, &Attributes::default().pkey_index(pkey_index))?;
            qp.activate()?;
            for _ in 0..receives {
                qp.post_receive(memory.span(RECEIVE_BYTES..)?, id)?;
            }
            let membership = qp.join(&terms.state(state))?;
            let joined = group.insert(membership.wait()?);
            joined.check_length(arguments.size as usize)?;
            terms.mgid = joined.mgid;
            members.push(Member {
                membership,
                tally: Tally {
                    role,
                    state,
                    qpn: qp.qpn().get(),
                    sent: 0,
                    received: 0,
                },
                qp,
                unposted: arguments.count - receives,
            });
        }
        Ok(Self {
            members,
            cq,
            memory,
            pd,
            port,
            group: group.context("nobody is to join")?,
        })
    }

    /// Has each member send `count` messages, at most a [`BURST`], and waits until they have left.
    pub fn send(&mut self, arguments: &Arguments, count: u32) -> Result<()> {
        let message = self.memory.span(..arguments.size as usize)?;
        for member in &mut self.members {
            // A manager that has restarted may have given the group another LID.
            let group = member.membership.wait()?;
            let request = Request::new(0).immediate(member.tally.qpn);
            let ah = self.pd.create_ah(self.port, &group.path)?;
            let mut batch = member.qp.batch();
            for left in (0..count).rev() {
                batch.send_to(
                    message,
                    &ah,
                    Group::QPN,
                    group.qkey,
                    request.signalled(left == 0),
                )?;
            }
            batch.submit();
            let patience = arguments.wait.max(Duration::from_secs(1));
            self.cq.wait(patience)?.ok().context("a send failed")?;
            member.tally.sent += count;
        }
        Ok(())
    }

    /// Receives until each full member has `count` messages, or none has come for `patience`. With
    /// no full member, that is all of `patience`.
    pub fn receive(&mut self, count: u32, patience: Duration, signals: &Signals) -> Result<()> {
        while !signals.is_interrupted() && self.fewest_received().is_none_or(|got| got < count) {
            let mut waits = signals.slices(patience).map(|slice| self.cq.wait(slice));
            match waits.find(|outcome| !matches!(outcome, Err(Error::TimedOut { .. }))) {
                Some(completion) => self.record(completion?)?,
                None => break,
            }
        }
        while let Some(completion) = self.cq.poll()? {
            self.record(completion)?;
        }
        Ok(())
    }

    /// The count of the full member that is furthest behind.
    fn fewest_received(&self) -> Option<u32> {
        let tallies = self.members.iter().map(|member| member.tally);
        let full = tallies.filter(Tally::expects_messages);
        full.map(|tally| tally.received).min()
    }

    fn record(&mut self, completion: Completion) -> Result<()> {
        let id = completion.ok().context("a receive failed")?.id;
        let member = &mut self.members[id as usize];
        member.tally.received += 1;
        if member.unposted > 0 {
            member.unposted -= 1;
            let sge = self.memory.span(RECEIVE_BYTES..)?;
            member.qp.post_receive(sge, id)?;
        }
        Ok(())
    }

    /// Each tells the administrator as it is dropped, and the card's close waits for that.
    pub fn leave(self) -> impl Iterator<Item = Tally> {
        self.members.into_iter().map(|member| member.tally)
    }
}
