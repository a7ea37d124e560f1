//! The QPs of one card that join the group: joining, sending and receiving.

use std::time::Duration;

use anyhow::{Context, Result};
use uhca::{
    Attributes, Completion, Cq, Device, Error, Group, JoinOptions, JoinState, Membership, Mr, Mtu,
    Pd, Qp, QpOptions, QpState, Request, Ud,
};
use uhca_ib_wire::header::Grh;

use super::Arguments;
use crate::signals::Signals;

/// The sends that one QP has outstanding at once.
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
pub struct Counters {
    pub role: Role,
    pub state: JoinState,
    pub qpn: u32,
    pub sent: u32,
    pub received: u32,
}

impl Counters {
    pub fn expects_messages(&self) -> bool {
        (self.role, self.state) == (Role::Receiver, JoinState::Full)
    }
}

struct JoinedQp {
    membership: Membership,
    qp: Qp<Ud>,
    counters: Counters,
    /// The receives that it has yet to post.
    unposted: u32,
}

pub struct QpSet {
    members: Vec<JoinedQp>,
    cq: Cq,
    /// Nobody looks at a message, so all share this: one half to send from, and one to receive in.
    memory: Mr,
    pd: Pd,
    pub port: u8,
    pub group: Group,
}

/// The join that Linux's `rdma_cm` would make for these flags.
pub fn join_options(arguments: &Arguments, device: &Device, port: u8) -> Result<JoinOptions> {
    let pkey = arguments.pkey().unwrap_or(device.pkeys(port)?[0]);
    let wanted = JoinOptions::of(arguments.mgid(pkey))
        .port(port)
        .pkey(arguments.pkey());
    (device.rdma_cm_group(&wanted, arguments.port_space))
        .context("cannot read the partition's broadcast group")
}

impl QpSet {
    /// Joins a QP for each of `roles`, of which there is at least one. All join the first's group.
    pub fn join(
        arguments: &Arguments,
        device: &Device,
        mut join: JoinOptions,
        roles: &[(Role, JoinState)],
    ) -> Result<Self> {
        let (limits, port) = (device.info().limits, join.port);
        let qp_count = roles.len() as u32;
        let most = limits.receive_depth.min(limits.cq_depth / qp_count);
        let depth = arguments.count.max(BURST).min(most);
        let (pd, cq) = (device.create_pd()?, device.create_cq(depth * qp_count)?);
        let memory = pd.region(2 * RECEIVE_BYTES, uhca::Access::empty())?;
        let pkey_index = (join.pkey).map_or(Ok(0), |pkey| device.pkey_index(port, pkey))?;

        let (mut members, mut group) = (Vec::new(), None);
        for (id, &(role, state)) in (0u64..).zip(roles) {
            let receives = match role {
                Role::Sender => 0,
                Role::Receiver => depth.min(arguments.count),
            };
            let options = QpOptions::default()
                .port(port)
                .qkey(join.qkey)
                .send_depth(BURST)
                .receive_depth(receives.max(1))
                .max_recv_sge(1);
            let mut qp: Qp<Ud> = pd.create_qp(&cq, &cq, &options)?;
            qp.modify(QpState::Init, &Attributes::default().pkey_index(pkey_index))?;
            qp.activate()?;
            for _ in 0..receives {
                qp.post_receive(memory.span(RECEIVE_BYTES..)?, id)?;
            }
            let membership = qp.join(&join.state(state))?;
            let joined = group.insert(membership.wait()?);
            joined.check_length(arguments.size as usize)?;
            join.mgid = joined.mgid;
            members.push(JoinedQp {
                membership,
                counters: Counters {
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

    /// Has each QP send `count` messages, at most a [`BURST`], and waits until they have left.
    pub fn send(&mut self, arguments: &Arguments, count: u32) -> Result<()> {
        let message = self.memory.span(..arguments.size as usize)?;
        for member in &mut self.members {
            // An SM that has restarted may have given the group another MLID.
            let group = member.membership.wait()?;
            let qpn = member.counters.qpn;
            let ah = self.pd.create_ah(self.port, &group.path)?;
            let mut batch = member.qp.batch();
            for left in (0..count).rev() {
                let request = Request::new(0).immediate(qpn).signalled(left == 0);
                batch.send_to(message, &ah, Group::QPN, group.qkey, request)?;
            }
            batch.submit();
            let timeout = arguments.wait.max(Duration::from_secs(1));
            self.cq.wait(timeout)?.ok().context("a send failed")?;
            member.counters.sent += count;
        }
        Ok(())
    }

    /// Receives until each full member has `count` messages, or none has come for `timeout`. With
    /// no full member, it listens for all of `timeout`.
    pub fn receive(&mut self, count: u32, timeout: Duration, signals: &Signals) -> Result<()> {
        while !signals.is_interrupted() && self.fewest_received().is_none_or(|got| got < count) {
            let mut waits = signals.slices(timeout).map(|slice| self.cq.wait(slice));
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
        let all = self.members.iter().map(|member| member.counters);
        let full = all.filter(Counters::expects_messages);
        full.map(|counters| counters.received).min()
    }

    fn record(&mut self, completion: Completion) -> Result<()> {
        let id = completion.ok().context("a receive failed")?.id;
        let member = &mut self.members[id as usize];
        member.counters.received += 1;
        if member.unposted > 0 {
            member.unposted -= 1;
            let sge = self.memory.span(RECEIVE_BYTES..)?;
            member.qp.post_receive(sge, id)?;
        }
        Ok(())
    }

    /// Each membership tells the SA as it is dropped, and the card's close waits for that.
    pub fn leave(self) -> impl Iterator<Item = Counters> {
        self.members.into_iter().map(|member| member.counters)
    }
}
