//! A subnet manager, hosted on one of our ports.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use uhca_ib_wire::mad::{capability, class};

use super::{Handler, MadPort};
use crate::{Device, Error, Event, Mad, MadAddress, Result, lock};

/// What may wait for a manager that is still busy with an earlier step.
const INBOX_DEPTH: usize = 4096;

/// A subnet manager and administrator, as [`Device::host_manager`] runs one.
///
/// The device's service calls it, with no lock held. Times are on one clock, with any origin.
pub trait Manager: Send {
    /// Takes a MAD that is a manager's business: a request to the administrator, SMInfo, a trap, or
    /// the response to an SMP of its own.
    fn receive(&mut self, now: Duration, mad: &Mad, from: &MadAddress);

    /// Hears that its port has changed. The card reports no link that has only come as far as INIT.
    fn changed(&mut self, _now: Duration, _event: Event) {}

    /// Sends what it has to, as [`Device::send_mad`] would, and says when it is next to be called.
    /// It is also called at the start, and after the other two.
    fn step(&mut self, now: Duration, send: &mut dyn FnMut(&Mad, &MadAddress)) -> Option<Duration>;
}

/// The role of subnet manager on a port, which ends when this is dropped.
#[must_use = "the manager stops when this is dropped"]
pub struct SmRole {
    port: Arc<MadPort>,
    _device: Device,
}

#[derive(Default)]
pub(super) struct Hosted(Mutex<Seat>);

#[derive(Default)]
struct Seat {
    is_taken: bool,
    /// How many managers have had it.
    terms: u64,
    /// `None` also while it runs.
    manager: Option<Box<dyn Manager>>,
    inbox: VecDeque<Input>,
}

#[expect(clippy::large_enum_variant, reason = "nearly all are MADs")]
enum Input {
    Mad(Mad, MadAddress),
    Change(Event),
}

impl Device {
    /// Runs `manager` on `port`, which then shows other managers that it has one.
    pub fn host_manager(&self, port: u8, manager: impl Manager + 'static) -> Result<SmRole> {
        let port = self.0.mad_port(port)?.clone();
        if self.0.dialect.is_secure_host() {
            return Err(Error::SecureHost);
        }
        let mut seat = lock(&port.manager.0);
        if seat.is_taken {
            return Err(Error::ManagerHosted { port: port.number });
        }
        port.offer(capability::IS_SM, true)?;
        seat.is_taken = true;
        seat.manager = Some(Box::new(manager));
        drop(seat);
        port.rouse();
        Ok(SmRole {
            port,
            _device: self.clone(),
        })
    }
}

impl Drop for SmRole {
    fn drop(&mut self) {
        let mut seat = lock(&self.port.manager.0);
        let vacant = Seat {
            terms: seat.terms + 1,
            ..Seat::default()
        };
        let _former = std::mem::replace(&mut *seat, vacant);
        // A failure has stopped the card, and every later call reports it.
        let _ = self.port.offer(capability::IS_SM, false);
        drop(seat);
    }
}

impl Hosted {
    fn post(&self, input: Input) -> bool {
        let mut seat = lock(&self.0);
        if seat.is_taken && seat.inbox.len() < INBOX_DEPTH {
            seat.inbox.push_back(input);
        }
        seat.is_taken
    }
}

impl Handler for Hosted {
    fn receive(&self, _: &MadPort, mad: &Mad, from: &MadAddress) -> bool {
        (mad.is_smp() || mad.class == class::SA) && self.post(Input::Mad(*mad, *from))
    }

    fn changed(&self, _: &MadPort, event: Event) {
        if !matches!(event, Event::Established(_)) {
            self.post(Input::Change(event));
        }
    }

    fn step(&self, port: &MadPort, now: Duration) -> Option<Duration> {
        let mut seat = lock(&self.0);
        let (mut manager, term) = (seat.manager.take()?, seat.terms);
        let inbox = std::mem::take(&mut seat.inbox);
        drop(seat);
        for input in inbox {
            match input {
                Input::Mad(mad, from) => manager.receive(now, &mad, &from),
                Input::Change(event) => manager.changed(now, event),
            }
        }
        // A MAD that cannot be sent is one that was lost, which a manager must expect anyway.
        let due = manager.step(now, &mut |mad, to| drop(port.send(mad, to)));

        let mut seat = lock(&self.0);
        if seat.terms != term {
            drop(seat);
            return None;
        }
        seat.manager = Some(manager);
        if seat.inbox.is_empty() {
            due
        } else {
            Some(now)
        }
    }
}

impl fmt::Debug for SmRole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ManagerRole")
            .field("port", &self.port.number)
            .finish()
    }
}
