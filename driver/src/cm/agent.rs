//! Joins the protocol to a port's MADs and clock, and to the threads that hold its handles.

use std::hash::BuildHasher;
use std::mem::take;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use rustc_hash::FxBuildHasher;
use uhca_ib_wire::cm::Message;

use super::machine::{Card, Exchange, Id, Letter, Machine};
use crate::mad::{Handler, MadPort};
use crate::verbs::Hca;
use crate::{Device, Error, Event, Mad, MadAddress, Mtu, PathRecord, Result, lock};

/// A port's connection manager.
pub(crate) struct Agent(Mutex<Machine>);

impl Agent {
    pub fn new(hca: &Hca, port: u8) -> Result<Self> {
        let (guid, limits) = (hca.info.node_guid, &hca.info.limits);
        let depth = |most: u32| u8::try_from(most).unwrap_or(u8::MAX);
        let card = Card {
            guid,
            port,
            ack_delay: hca.firmware.limits.ack_delay,
            max_mtu: Mtu::from_code(hca.port_limits(port)?.max_mtu).unwrap_or(Mtu::B256),
            responder_resources: depth(limits.max_dest_rd_atomic),
            initiator_depth: depth(limits.max_rd_atomic),
        };
        let seed = hca.firmware.pci.function.seed();
        let seed = FxBuildHasher.hash_one((guid, port, seed));
        Ok(Self(Mutex::new(Machine::new(card, seed))))
    }

    /// Runs `work`, and then, with no lock held, sends and wakes what that called for.
    fn act<T>(&self, port: &MadPort, work: impl FnOnce(&mut Machine) -> T) -> T {
        let now = port.now();
        let mut machine = lock(&self.0);
        machine.now = machine.now.max(now);
        let result = work(&mut machine);
        let (letters, woken) = (take(&mut machine.outbox), take(&mut machine.woken));
        drop(machine);
        for letter in letters {
            // One that cannot be sent is as good as lost, and the protocol allows for that.
            let _ = port.send(&letter.message.to_mad(letter.transaction), &letter.peer);
        }
        woken.into_iter().for_each(Waker::wake);
        result
    }
}

impl Handler for Agent {
    fn receive(&self, port: &MadPort, mad: &Mad, from: &MadAddress) -> bool {
        let Some(message) = Message::from_mad(mad) else {
            return false;
        };
        let letter = Letter {
            peer: *from,
            transaction: mad.transaction.get(),
            message,
        };
        let own_gid = port.settings().gid;
        self.act(port, |machine| machine.receive(&letter, own_gid));
        true
    }

    fn changed(&self, port: &MadPort, event: Event) {
        if let Event::Established(qpn) = event {
            self.act(port, |machine| machine.on_first_packet(qpn));
        }
    }

    fn step(&self, port: &MadPort, _now: Duration) -> Option<Duration> {
        self.act(port, Machine::run_timers)
    }
}

/// A handle's way to its port's connection manager. It keeps the device open.
#[derive(Clone)]
pub(super) struct Line {
    pub port: Arc<MadPort>,
    pub device: Device,
}

impl Line {
    pub fn new(device: &Device, port: u8) -> Result<Self> {
        Ok(Self {
            port: device.0.mad_port(port)?.clone(),
            device: device.clone(),
        })
    }

    /// To the port at which `path` starts, which must be active.
    pub fn along(device: &Device, path: &PathRecord) -> Result<Self> {
        let line = (1..=device.info().ports)
            .filter_map(|port| Self::new(device, port).ok())
            .find(|line| line.port.settings().gid == path.sgid)
            .ok_or(Error::OtherDevice { what: "path" })?;
        line.port.require_active()?;
        Ok(line)
    }

    /// For work that neither sends nor sets a timer.
    pub fn look<T>(&self, work: impl FnOnce(&mut Machine) -> T) -> T {
        work(&mut lock(&self.port.connections.0))
    }

    pub fn act<T>(&self, work: impl FnOnce(&mut Machine) -> T) -> T {
        let result = self.port.connections.act(&self.port, work);
        self.port.rouse();
        result
    }

    /// What `find` finds, now or after a moment's service.
    pub fn take<T>(&self, find: impl Fn(&mut Machine) -> Option<T>) -> Option<T> {
        self.look(&find).or_else(|| {
            self.device.0.service.idle();
            self.look(&find)
        })
    }

    /// What `find` finds within `timeout`.
    pub fn wait<T>(
        &self,
        timeout: Duration,
        find: impl Fn(&mut Machine) -> Option<T>,
    ) -> Result<T> {
        let (service, mut found) = (&self.device.0.service, None);
        service.wait(service.deadline(timeout), || {
            found = self.look(&find);
            found.is_some()
        })?;
        found.ok_or(Error::TimedOut {
            waited: timeout,
            stall: None,
        })
    }
}

/// An exchange, which ends when this is dropped.
pub(super) struct Held {
    pub line: Line,
    pub id: Id,
}

impl Held {
    pub fn look<T>(&self, work: impl FnOnce(&mut Exchange) -> T) -> T {
        self.line.look(|machine| work(machine.exchange(self.id)))
    }

    pub fn act<T>(&self, work: impl FnOnce(&mut Machine, Id) -> T) -> T {
        self.line.act(|machine| work(machine, self.id))
    }

    pub fn take<T>(&self, find: impl Fn(&mut Exchange) -> Option<T>) -> Option<T> {
        self.line.take(|machine| find(machine.exchange(self.id)))
    }

    pub fn wait<T>(
        &self,
        timeout: Duration,
        find: impl Fn(&mut Exchange) -> Option<T>,
    ) -> Result<T> {
        (self.line).wait(timeout, |machine| find(machine.exchange(self.id)))
    }

    /// Sets the waker, and wakes it as often as `owed` says, for what it has missed.
    pub fn set_waker(&self, waker: Waker, owed: impl FnOnce(&mut Exchange) -> usize) {
        // A waker and its drop may run anything, so those come after the lock.
        let (owed, _former) =
            self.look(|exchange| (owed(exchange), exchange.waker.replace(waker.clone())));
        (0..owed).for_each(|_| waker.wake_by_ref());
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        drop(self.look(|exchange| exchange.waker.take()));
        self.act(Machine::release);
    }
}
