//! A live fabric that has links to other processes.

use std::any::Any;
use std::io;
use std::sync::atomic::Ordering;

use super::Outside;
use crate::catalog::CardSpec;
use crate::fabric::network::Network;
use crate::fabric::topology::Topology;
use crate::fabric::{Fabric, Manager};
use crate::port::Identity;

impl Fabric {
    /// Fails, with the cause, once a card that has [joined](crate::Slot::join) the fabric of another
    /// process has lost it.
    pub fn check(&self) -> io::Result<()> {
        let loss = self.shared.lock().network.far.loss.clone();
        loss.map_or(Ok(()), |why| {
            Err(io::Error::new(io::ErrorKind::ConnectionAborted, why))
        })
    }

    /// Whether the fabric that its card has [joined](crate::Slot::join) has yet to read a MAD that the
    /// card has sent it. An answer that is late then says nothing about the subnet.
    pub fn is_behind(&self) -> bool {
        let far = &self.shared.lock().network.far;
        (far.outside.as_ref()).is_some_and(|outside| outside.is_behind())
    }

    /// One card, and the place of the stand-ins that its `cabled` ports lead to.
    pub(crate) fn joined(
        identity: Identity,
        cabled: [bool; 2],
        managed: [bool; 2],
        seed: Option<u64>,
        spec: CardSpec,
    ) -> (Self, usize) {
        let mut topology = Topology::back_to_back();
        topology.places[0] = identity;
        (topology.cables).retain(|[end, _]| cabled[usize::from(end.port) - 1]);
        let fabric = Self::live_with(&topology, Manager::None);
        let place = fabric.change(|network| {
            network.seed = seed;
            let card = network.add(spec);
            let ports = (1..).zip(managed).filter(|&(_, managed)| managed);
            network.far.managed = ports.map(|(port, _)| network.end(card, port)).collect();
            network.seat_far().expect("the topology has two places")
        });
        (fabric, place)
    }

    /// Returns whether it took the links: only a live fabric that has none does.
    pub(crate) fn connect(&self, outside: Box<dyn Outside>) -> bool {
        let far = &mut self.shared.lock().network.far;
        let free = far.outside.is_none() && !self.is_stepped();
        if free {
            far.outside = Some(outside);
            self.shared.linked.store(true, Ordering::Relaxed);
        }
        free
    }

    /// Lets the links have their last word, and drops them.
    pub(crate) fn disconnect(&self) {
        self.catch_up();
        self.change(|network| {
            if let Some(mut outside) = network.far.outside.take() {
                self.shared.linked.store(false, Ordering::Relaxed);
                outside.close(network);
            }
        });
    }

    /// Drops `guard` when the last handle goes.
    pub(crate) fn keep(&self, guard: impl Any + Send + Sync) {
        if let Some(worker) = &self.worker {
            let _ = worker.companion.set(Box::new(guard));
        }
    }

    /// A handle for a thread that must end with the others.
    pub(crate) fn without_threads(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            worker: None,
        }
    }

    pub(crate) fn catch_up(&self) {
        self.change(|_| ());
    }

    /// Looks at the links, if they are an `O`. Any work that this causes waits for the next run.
    pub(crate) fn visit_outside<O: Outside>(&self, visit: impl FnOnce(&mut O, &mut Network)) {
        let network = &mut self.shared.lock().network;
        network.now = self.now();
        network.with_outside(|outside, network| {
            (outside as &mut dyn Any)
                .downcast_mut()
                .map(|outside| visit(outside, network))
        });
    }

    /// An empty poll takes in what has come, so that no thread has to be woken for it.
    pub(in crate::fabric) fn poll_links(&self) {
        if let Ok(mut state) = self.shared.state.try_lock()
            && ((state.network.far.outside.as_mut()).is_some_and(|outside| outside.poll())
                || self.shared.busy.load(Ordering::Relaxed))
        {
            self.shared.run(&mut state, |_| ());
        }
    }
}
