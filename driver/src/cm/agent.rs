//! The CM's MAD agent, which joins the state machine to a port and to the program's threads.

use std::hash::BuildHasher;
use std::mem::take;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use rustc_hash::FxBuildHasher;
use uhca_cm::{CallError, CmId, CmMad, ConnectionManager, LocalId, LocalPort, PrimaryPath};
use uhca_ib_wire::cm::Message;
use uhca_ib_wire::mad::{Mad, class};
use uhca_ib_wire::{Guid, MadAddress, Mtu};

use super::convert::primary_path;
use crate::error::{Error, Result};
use crate::hca::{Event, Hca};
use crate::mad::{Agent, MadPort};
use crate::sa::PathRecord;
use crate::sync::lock;
use crate::verbs::Context;

/// A port's connection manager.
pub(crate) struct CmAgent(Mutex<ConnectionManager>);

impl CmAgent {
    pub fn register(mad_port: &mut MadPort, hca: &Hca, guid: Guid) -> Result<()> {
        let (port, limits) = (mad_port.number, &hca.limits);
        let depth = |most: u32| u8::try_from(most).unwrap_or(u8::MAX);
        let local = LocalPort {
            guid,
            port,
            ack_delay: hca.firmware.limits.ack_delay,
            max_mtu: Mtu::from_code(hca.port_limits(port)?.max_mtu).unwrap_or(Mtu::B256),
            responder_resources: depth(limits.max_dest_rd_atomic),
            initiator_depth: depth(limits.max_rd_atomic),
        };
        let seed = hca.pci().runtime.seed();
        let seed = FxBuildHasher.hash_one((guid, port, seed));
        mad_port.register(Self(Mutex::new(ConnectionManager::new(local, seed))));
        Ok(())
    }

    /// Runs `work`, then sends the resulting MADs and wakes the wakers, with no lock held.
    fn drive<T>(&self, port: &MadPort, work: impl FnOnce(&mut ConnectionManager) -> T) -> T {
        let now = port.now();
        let mut cm = lock(&self.0);
        cm.now = cm.now.max(now);
        let result = work(&mut cm);
        let (mads, woken) = (take(&mut cm.outbox), take(&mut cm.woken));
        drop(cm);
        for cm_mad in mads {
            // A MAD that cannot be sent is as good as lost, and the protocol allows for that.
            let _ = port.send(&cm_mad.message.to_mad(cm_mad.transaction), &cm_mad.peer);
        }
        woken.into_iter().for_each(Waker::wake);
        result
    }
}

impl Agent for CmAgent {
    fn classes(&self) -> &'static [u8] {
        &[class::CM]
    }

    fn receive(&self, port: &MadPort, mad: &Mad, from: &MadAddress) -> bool {
        let Some(message) = Message::from_mad(mad) else {
            return false;
        };
        let cm_mad = CmMad {
            peer: *from,
            transaction: mad.transaction.get(),
            message,
        };
        let own_gid = port.settings().gid;
        self.drive(port, |cm| cm.receive(&cm_mad, own_gid));
        true
    }

    fn changed(&self, port: &MadPort, event: Event) {
        if let Event::Established(qpn) = event {
            self.drive(port, |cm| cm.on_comm_est(qpn));
        }
    }

    fn step(&self, port: &MadPort, _now: Duration) -> Option<Duration> {
        self.drive(port, ConnectionManager::run_timers)
    }
}

/// A handle to a port's connection manager. It keeps the device open.
#[derive(Clone)]
pub(super) struct AgentHandle {
    pub port: Arc<MadPort>,
    pub context: Arc<Context>,
}

impl AgentHandle {
    pub fn new(context: &Arc<Context>, port: u8) -> Result<Self> {
        Ok(Self {
            port: MadPort::of(context, port)?.clone(),
            context: context.clone(),
        })
    }

    /// The handle to the port at which `path` starts, which must be active.
    fn along(context: &Arc<Context>, path: &PathRecord) -> Result<Self> {
        let agent = (1..=context.hca.firmware.limits.ports)
            .filter_map(|port| Self::new(context, port).ok())
            .find(|agent| agent.port.settings().gid == path.sgid)
            .ok_or(Error::OtherDevice { what: "path" })?;
        agent.port.require_active()?;
        Ok(agent)
    }

    /// Runs `work`, which must neither send nor set a timer.
    pub fn with<T>(&self, work: impl FnOnce(&mut ConnectionManager) -> T) -> T {
        work(&mut lock(&self.port.agent::<CmAgent>().0))
    }

    /// Runs `work`, sends its MADs, and has the event loop look at the timers.
    pub fn drive<T>(&self, work: impl FnOnce(&mut ConnectionManager) -> T) -> T {
        let result = self.port.agent::<CmAgent>().drive(&self.port, work);
        self.port.wake();
        result
    }

    /// Calls `find`, and if that finds nothing, again after a step of the event loop.
    pub fn take<T>(&self, find: impl Fn(&mut ConnectionManager) -> Option<T>) -> Option<T> {
        self.with(&find).or_else(|| {
            self.port.event_loop.idle();
            self.with(&find)
        })
    }

    /// Calls `find` until it finds something, for up to `timeout`.
    pub fn wait<T>(
        &self,
        timeout: Duration,
        find: impl Fn(&mut ConnectionManager) -> Option<T>,
    ) -> Result<T> {
        (self.port.event_loop).wait_for_value(timeout, || self.with(&find))
    }
}

/// The owner of a cm_id, which releases it when dropped.
pub(crate) struct IdHandle {
    pub(super) agent: AgentHandle,
    pub id: LocalId,
}

impl IdHandle {
    /// Has `send` make a cm_id, with a REQ or SIDR REQ along `path`.
    pub fn start(
        context: &Arc<Context>,
        path: &PathRecord,
        send: impl FnOnce(&mut ConnectionManager, &PrimaryPath) -> Result<LocalId, CallError>,
    ) -> Result<Self> {
        let agent = AgentHandle::along(context, path)?;
        let id = agent.drive(|cm| send(cm, &primary_path(path)))?;
        Ok(Self { agent, id })
    }

    pub fn with<T>(&self, work: impl FnOnce(&mut CmId) -> T) -> T {
        self.agent.with(|cm| work(cm.cm_id(self.id)))
    }

    pub fn drive<T>(&self, work: impl FnOnce(&mut ConnectionManager, LocalId) -> T) -> T {
        self.agent.drive(|cm| work(cm, self.id))
    }

    pub fn take<T>(&self, find: impl Fn(&mut CmId) -> Option<T>) -> Option<T> {
        self.agent.take(|cm| find(cm.cm_id(self.id)))
    }

    pub fn wait<T>(&self, timeout: Duration, find: impl Fn(&mut CmId) -> Option<T>) -> Result<T> {
        (self.agent).wait(timeout, |cm| find(cm.cm_id(self.id)))
    }

    /// Sets the waker, and wakes it once for each `missed` event.
    pub fn set_waker(&self, waker: Waker, missed: impl FnOnce(&mut CmId) -> usize) {
        // Waking or dropping a waker may run anything, so both come after the lock.
        let (missed, _former) =
            self.with(|cm_id| (missed(cm_id), cm_id.waker.replace(waker.clone())));
        (0..missed).for_each(|_| waker.wake_by_ref());
    }
}

impl Drop for IdHandle {
    fn drop(&mut self) {
        drop(self.with(|cm_id| cm_id.waker.take()));
        self.drive(ConnectionManager::release);
    }
}
