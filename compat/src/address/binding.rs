//! Port numbers that are taken, and listening on them.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Waker;

use uhca::Device;
use uhca::cm::{Incoming, Listener, ServiceId};

use super::neighbours::Claim;
use super::{Error, Result, Space, default_port, is_the_hosts, local_port, ports};
use crate::process::{PerProcess, lock};

/// Linux's default range.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

static TAKEN: PerProcess<Mutex<Taken>> = PerProcess::new();

#[derive(Default)]
struct Taken {
    /// Each on one of the card's ports, or on all.
    services: BTreeSet<(ServiceId, Option<u8>)>,
    /// How many numbers have been chosen, so that one is not used again at once.
    chosen: usize,
}

/// A port number, which is ours until this is dropped.
pub struct Binding {
    address: SocketAddr,
    service: ServiceId,
    port: Option<u8>,
    claim: Option<Claim>,
}

impl Binding {
    /// Takes the port number of `address`, or for 0 a free one.
    pub fn new(device: &Device, space: Space, address: SocketAddr) -> Result<Self> {
        let (port, is_shared) = (
            local_port(device, address.ip())?,
            is_the_hosts(address.ip()),
        );
        let mut taken = lock(TAKEN.get());
        let numbers = match address.port() {
            0 => EPHEMERAL,
            given => given..=given,
        };
        taken.chosen += 1;
        let first = (std::process::id() as usize + taken.chosen) % numbers.len();
        for number in (numbers.clone().skip(first)).chain(numbers.take(first)) {
            let service = space(number);
            let mut holders = (taken.services).range((service, None)..=(service, Some(u8::MAX)));
            if holders.any(|&(_, other)| port.zip(other).is_none_or(|(a, b)| a == b)) {
                continue;
            }
            let Ok(claim) = is_shared.then(|| Claim::new(service)).transpose() else {
                continue;
            };
            taken.services.insert((service, port));
            return Ok(Self {
                address: SocketAddr::new(address.ip(), number),
                service,
                port,
                claim,
            });
        }
        Err(Error::InUse(address))
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The card's port. The wildcard has none.
    pub fn port(&self) -> Option<u8> {
        self.port
    }

    /// Listens on its port, or for the wildcard on each.
    pub fn listen(&self, device: &Device, backlog: u32) -> Result<Listeners> {
        let numbers = ports(device).map(|port| port.number);
        let listen = |port| Ok((port, device.listen(port, self.service, backlog)?));
        let each = numbers.filter(|&port| self.port.is_none_or(|own| own == port));
        let each = each.map(listen).collect::<Result<_>>()?;
        if let Some(claim) = &self.claim {
            let port = self.port.map_or_else(|| default_port(device), Ok)?;
            claim.announce(device.port(port)?.lid);
        }
        Ok(Listeners {
            each,
            turn: AtomicUsize::new(0),
        })
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        // Under the lock, or this would undo the claim of the number's next holder.
        let mut taken = lock(TAKEN.get());
        self.claim = None;
        taken.services.remove(&(self.service, self.port));
    }
}

/// One service's listeners, with their ports.
pub struct Listeners {
    each: Vec<(u8, Listener)>,
    turn: AtomicUsize,
}

impl Listeners {
    /// Has `waker` woken once for each request.
    pub fn set_waker(&self, waker: &Waker) {
        for (_, listener) in &self.each {
            listener.set_waker(waker.clone());
        }
    }

    /// A request, and the port that it came to. The ports take turns.
    pub fn take(&self) -> Option<(u8, Incoming)> {
        let turn = self.turn.fetch_add(1, Ordering::Relaxed);
        let (later, first) = self.each.split_at(turn.checked_rem(self.each.len())?);
        (first.iter().chain(later)).find_map(|(port, listener)| Some((*port, listener.take()?)))
    }
}
