//! Binding port numbers by rdma_cm's rules, and listening on them.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Waker;

use uhca::cm::{Incoming, Listener, ServiceId};
use uhca::{Device, Lid};

use super::port_locks::{self, Claim};
use super::{
    Error, Result, Space, is_any, is_on_host, local_port, port_or_default, ports, wildcard,
};
use crate::sync::{PerProcess, lock};

/// Linux's default range.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

static TABLE: PerProcess<Mutex<BindTable>> = PerProcess::new();

/// Which other bindings of the same address may use a port number.
#[derive(Clone, Copy, Default)]
pub struct Sharing {
    /// `SO_REUSEADDR`: others that set it too, until either listens.
    pub reuseaddr: bool,
    /// Those of the other IP family that set it too. Each then takes only its own family's requests.
    pub afonly: bool,
}

#[derive(Clone, Copy)]
struct Entry {
    serial: usize,
    address: IpAddr,
    sharing: Sharing,
    /// Whether the other processes on a model fabric have the address too.
    is_on_host: bool,
    listens_at: Option<Lid>,
}

impl Entry {
    fn covers(&self, v6: bool) -> bool {
        !self.sharing.afonly || self.address.is_ipv6() == v6
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let shares_a_family = [false, true].map(|v6| self.covers(v6) && other.covers(v6));
        shares_a_family.contains(&true)
            && !(self.sharing.reuseaddr && other.sharing.reuseaddr)
            && (is_any(self.address) || is_any(other.address) || self.address == other.address)
    }

    fn claim(&self, v6: bool) -> Claim {
        match (self.is_on_host && self.covers(v6), self.sharing.reuseaddr) {
            (false, _) => Claim::None,
            (true, true) => Claim::Shared,
            (true, false) => Claim::Exclusive(self.listens_at.map_or(0, |lid| lid.0)),
        }
    }
}

#[derive(Default)]
struct BindTable {
    entries: BTreeMap<ServiceId, Vec<Entry>>,
    last_serial: usize,
    /// The ephemeral number that was chosen last.
    chosen: Option<u16>,
}

impl BindTable {
    /// Replaces the entry with `serial` by `new`. On a conflict, the error says whether either entry
    /// is bound to the wildcard or loopback.
    fn set(&mut self, service: ServiceId, serial: usize, new: Option<Entry>) -> Result<(), bool> {
        let before = self.entries.get(&service).cloned().unwrap_or_default();
        let mut after = before.clone();
        after.retain(|entry| entry.serial != serial);
        if let Some(new) = new {
            if let Some(other) = after.iter().find(|other| new.conflicts_with(other)) {
                return Err(is_any(new.address) || is_any(other.address));
            }
            after.push(new);
        }
        let claims = |entries: &[Entry]| {
            [false, true]
                .map(|v6| entries.iter().map(|it| it.claim(v6)).max())
                .map(Option::unwrap_or_default)
        };
        port_locks::change(service, claims(&before), claims(&after))
            .map_err(|_| new.is_some_and(|new| is_any(new.address)))?;
        match after.is_empty() {
            true => self.entries.remove(&service),
            false => self.entries.insert(service, after),
        };
        Ok(())
    }
}

/// Every ephemeral port number, in the order to try. The one after `last` comes first, since
/// [`port_locks`] holds a run of them cheaply. The rest are far apart, so as not to step through
/// another process's run.
fn candidates(last: Option<u16>) -> impl Iterator<Item = u16> {
    let (start, count) = (usize::from(*EPHEMERAL.start()), EPHEMERAL.len());
    let random = RandomState::new().hash_one(std::process::id()) as usize;
    let first = last.map_or(random % count, |last| usize::from(last) + 1 - start);
    // The count is 8 times the prime 3,529, so any smaller odd stride reaches them all.
    let stride = (random / count % 2048 + 1024) | 1;
    (0..count).map(move |step| (start + (first + step * stride) % count) as u16)
}

/// A bound port number, which is released on drop.
pub struct Binding {
    entry: Entry,
    number: u16,
    service: ServiceId,
    port: Option<u8>,
}

impl Binding {
    /// Binds the port number of `address`, or for 0 a free one, exclusively.
    pub fn new(device: &Device, space: Space, address: SocketAddr) -> Result<Self> {
        Self::shared(device, space, address, Sharing::default())
    }

    pub fn shared(
        device: &Device,
        space: Space,
        address: SocketAddr,
        sharing: Sharing,
    ) -> Result<Self> {
        let port = local_port(device, address.ip())?;
        let is_on_host = is_on_host(address.ip());
        let mut table = lock(TABLE.get());
        table.last_serial += 1;
        let entry = Entry {
            serial: table.last_serial,
            address: address.ip(),
            sharing,
            is_on_host,
            listens_at: None,
        };
        let number = if address.port() == 0 {
            let free = candidates(table.chosen).find(|&number| {
                !table.entries.contains_key(&space(number))
                    && (table.set(space(number), entry.serial, Some(entry))).is_ok()
            });
            table.chosen = free;
            free.ok_or(true)
        } else {
            (table.set(space(address.port()), entry.serial, Some(entry))).map(|()| address.port())
        };
        let number = number.map_err(|by_any| Error::InUse { address, by_any })?;
        Ok(Self {
            entry,
            number,
            service: space(number),
            port,
        })
    }

    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.entry.address, self.number)
    }

    /// The card's port. The wildcard and loopback have none.
    pub fn port(&self) -> Option<u8> {
        self.port
    }

    pub fn share(&mut self, sharing: Sharing) -> Result<()> {
        let mut entry = self.entry;
        entry.sharing = sharing;
        self.replace_entry(entry).map(|()| self.entry = entry)
    }

    fn replace_entry(&self, entry: Entry) -> Result<()> {
        let changed = lock(TABLE.get()).set(self.service, entry.serial, Some(entry));
        let address = self.address();
        changed.map_err(|by_any| Error::InUse { address, by_any })
    }

    /// Listens on the binding's card port, or on every port if it has none.
    pub fn listen(&self, device: &Device, backlog: u32) -> Result<Listeners> {
        self.listen_for(device, backlog, true)
    }

    /// As [`Binding::listen`], for requests that may have no IP header to name their destination.
    pub fn listen_for(&self, device: &Device, backlog: u32, by_ip: bool) -> Result<Listeners> {
        let mut entry = self.entry;
        entry.sharing.reuseaddr = false;
        self.replace_entry(entry)?;

        let destination = match is_any(entry.address) {
            true => (entry.sharing.afonly).then(|| wildcard(entry.address.is_ipv6())),
            false => Some(entry.address),
        };
        let destination = destination.filter(|_| by_ip);
        let listen = |port| {
            let listener = device.listen_at(port, self.service, destination, backlog)?;
            Ok((port, listener))
        };
        let numbers = ports(device).map(|port| port.number);
        let each = numbers.filter(|&port| self.port.is_none_or(|own| own == port));
        let each = each.map(listen).collect::<Result<_>>()?;

        // The LID is published last, since clients in other processes wait for it.
        let port = port_or_default(device, self.port)?;
        entry.listens_at = Some(device.port(port)?.lid);
        self.replace_entry(entry)?;
        Ok(Listeners {
            each,
            next: AtomicUsize::new(0),
        })
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        // Releasing a number cannot fail.
        let _ = lock(TABLE.get()).set(self.service, self.entry.serial, None);
    }
}

/// One service's CM listeners, each with its card port.
pub struct Listeners {
    each: Vec<(u8, Listener)>,
    next: AtomicUsize,
}

impl Listeners {
    /// Has `waker` woken once for each request.
    pub fn set_waker(&self, waker: &Waker) {
        for (_, listener) in &self.each {
            listener.set_waker(waker.clone());
        }
    }

    /// The next connection request and its card port, round-robin over the ports.
    pub fn take(&self) -> Option<(u8, Incoming)> {
        let next = self.next.fetch_add(1, Ordering::Relaxed);
        let (later, first) = self.each.split_at(next.checked_rem(self.each.len())?);
        (first.iter().chain(later)).find_map(|(port, listener)| Some((*port, listener.take()?)))
    }
}
