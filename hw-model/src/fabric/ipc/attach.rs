//! Attaching an [`IpcEndpoint`] to a live fabric, and running it.

use std::any::Any;
use std::io;
use std::sync::atomic::Ordering;
use std::thread;

use rustix::thread::{Timespec, nanosleep};

use super::{IpcEndpoint, Polled};
use crate::catalog::CardSpec;
use crate::fabric::network::Network;
use crate::fabric::topology::Topology;
use crate::fabric::{Fabric, Manager};
use crate::port::Identity;

/// What an empty poll leaves to a starved thread.
const SHORT_SLEEP: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 25_000,
};

fn downcast<O: IpcEndpoint>(endpoint: &mut dyn IpcEndpoint) -> Option<&mut O> {
    (endpoint as &mut dyn Any).downcast_mut()
}

impl Fabric {
    /// Fails, with the cause, once a card that has [joined](crate::Slot::join) the fabric of another
    /// process has lost it.
    pub fn check(&self) -> io::Result<()> {
        let disconnect_reason = self.shared.lock().network.ipc.disconnect_reason.clone();
        disconnect_reason.map_or(Ok(()), |why| {
            Err(io::Error::new(io::ErrorKind::ConnectionAborted, why))
        })
    }

    /// Whether the fabric that its card has [joined](crate::Slot::join) has yet to read a MAD that the
    /// card has sent it. An answer that is late then says nothing about the subnet.
    #[doc(hidden)]
    pub fn is_behind(&self) -> bool {
        let ipc = &self.shared.lock().network.ipc;
        (ipc.endpoint.as_ref()).is_some_and(|endpoint| endpoint.is_behind())
    }

    /// A fabric of one card, and the place of the proxy ports that its `cabled` ports lead to.
    pub(crate) fn joined(
        number: usize,
        identity: Identity,
        cabled: [bool; 2],
        managed: [bool; 2],
        seed: Option<u64>,
        spec: CardSpec,
    ) -> (Self, usize) {
        let mut topology = Topology::back_to_back();
        topology.places[0].identity = identity;
        (topology.cables).retain(|[end, _]| cabled[usize::from(end.port) - 1]);
        let fabric = Self::live_with(&topology, Manager::None);
        let place = fabric.change(|network| {
            // Each card is the first of its own process, so one seed would give all the same delays.
            network.set_seed(seed.map(|seed| seed.wrapping_add(number as u64)));
            let card = network.add(spec);
            network.nodes[card].card.res.number = number;
            let ports = (1..).zip(managed).filter(|&(_, managed)| managed);
            network.ipc.managed = ports.map(|(port, _)| network.end(card, port)).collect();
            network
                .add_proxies(2, &[])
                .expect("the topology has two places")
        });
        (fabric, place)
    }

    /// Attaches `endpoint`, and returns whether it could: only to a live fabric that has none.
    pub(crate) fn connect(&self, endpoint: Box<dyn IpcEndpoint>) -> bool {
        let ipc = &mut self.shared.lock().network.ipc;
        let free = ipc.endpoint.is_none() && !self.is_stepped();
        if free {
            (ipc.endpoint, ipc.is_served) = (Some(endpoint), true);
            self.shared.has_ipc.store(true, Ordering::Relaxed);
        }
        free
    }

    /// Takes in what is left on the links, and closes them.
    pub(crate) fn disconnect(&self) {
        self.run_due();
        self.change(|network| {
            if let Some(mut endpoint) = network.ipc.endpoint.take() {
                self.shared.has_ipc.store(false, Ordering::Relaxed);
                endpoint.close(network);
            }
        });
    }

    /// Drops `guard` when the last handle goes.
    pub(crate) fn keep(&self, guard: impl Any + Send + Sync) {
        if let Some(worker) = &self.worker {
            let _ = worker.guard.set(Box::new(guard));
        }
    }

    /// A handle that does not keep the fabric's threads alive, for one of those threads.
    pub(crate) fn without_threads(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            worker: None,
        }
    }

    pub(crate) fn run_due(&self) {
        self.change(|_| ());
    }

    /// Runs `visit` on the endpoint, if it is an `O`. Work that this causes waits for the next run.
    pub(crate) fn visit_ipc<O: IpcEndpoint>(&self, visit: impl FnOnce(&mut O, &mut Network)) {
        let network = &mut self.shared.lock().network;
        network.now = self.now();
        network.with_ipc(|endpoint, network| {
            downcast(endpoint).map(|endpoint| visit(endpoint, network))
        });
    }

    /// Runs `look` on the endpoint, if it is an `O`.
    pub(crate) fn look_at_ipc<O: IpcEndpoint, T>(
        &self,
        look: impl FnOnce(&mut O) -> T,
    ) -> Option<T> {
        downcast(self.shared.lock().network.ipc.endpoint.as_deref_mut()?).map(look)
    }

    /// If the endpoint is an `O` and `has_work`, does that work, and then runs `after` on it.
    pub(crate) fn run_ipc_if<O: IpcEndpoint, T>(
        &self,
        has_work: impl FnOnce(&mut O) -> bool,
        after: impl FnOnce(&mut O) -> T,
    ) -> Option<T> {
        let mut state = self.shared.lock();
        if !has_work(downcast(state.network.ipc.endpoint.as_deref_mut()?)?) {
            return None;
        }
        self.shared.run(&mut state, |_| ());
        downcast(state.network.ipc.endpoint.as_deref_mut()?).map(after)
    }

    /// Takes in what has come, at an empty poll, so that no thread has to be woken for it.
    pub(in crate::fabric) fn poll_links(&self) {
        let Some(mut state) = self.shared.lock_for_poll() else {
            return;
        };
        let polled = (state.network.ipc.endpoint.as_mut()).map(|endpoint| endpoint.poll());
        if polled == Some(Polled::Work) || self.shared.busy.load(Ordering::Relaxed) {
            return self.shared.run(&mut state, |_| ());
        }
        drop(state);
        match polled {
            Some(Polled::PeerNeedsCpu) => thread::yield_now(),
            // The C library's sleep would be a cancellation point.
            Some(Polled::PeerIsStarved) => _ = nanosleep(&SHORT_SLEEP),
            _ => {}
        }
    }
}
