//! The hosts on a stepped fabric. They have no threads, so whoever lets time pass takes their steps.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, Weak};
use std::time::Duration;

use uhca_hw_model::Fabric;

use super::Host;
use crate::lock;

/// When an interrupt is due.
const AT_ONCE: Duration = Duration::ZERO;

pub(super) struct Hosts {
    agenda: Mutex<Agenda>,
    /// When the first step is due, in nanoseconds. An empty poll reads only this.
    next: AtomicU64,
}

/// Ordered throughout, so that a run repeats.
#[derive(Default)]
struct Agenda {
    hosts: BTreeMap<u64, Entry>,
    due: BTreeSet<(Duration, u64)>,
    keys_given: u64,
}

#[derive(Default)]
struct Entry {
    host: Option<Weak<dyn Host>>,
    due: Option<Duration>,
}

impl Default for Hosts {
    fn default() -> Self {
        Self {
            agenda: Mutex::default(),
            next: AtomicU64::new(u64::MAX),
        }
    }
}

impl Hosts {
    fn edit<T>(&self, edit: impl FnOnce(&mut Agenda) -> T) -> T {
        let mut agenda = lock(&self.agenda);
        let result = edit(&mut agenda);
        let first = agenda.due.first().map(|(due, _)| due.as_nanos());
        let next = first.and_then(|nanos| nanos.try_into().ok());
        self.next.store(next.unwrap_or(u64::MAX), Ordering::Release);
        result
    }

    pub fn next(&self) -> Option<Duration> {
        let nanos = self.next.load(Ordering::Acquire);
        (nanos != u64::MAX).then(|| Duration::from_nanos(nanos))
    }

    /// Makes a place for a host, and returns its key.
    pub fn add(&self) -> u64 {
        self.edit(|agenda| {
            agenda.keys_given += 1;
            agenda.hosts.insert(agenda.keys_given, Entry::default());
            agenda.keys_given
        })
    }

    pub fn attend(&self, key: u64, host: Weak<dyn Host>) {
        if let Some(entry) = lock(&self.agenda).hosts.get_mut(&key) {
            entry.host = Some(host);
        }
    }

    pub fn remove(&self, key: u64) {
        self.edit(|agenda| {
            let due = agenda.hosts.remove(&key)?.due?;
            Some(agenda.due.remove(&(due, key)))
        });
    }

    pub fn interrupt(&self, key: u64) {
        self.schedule(key, AT_ONCE);
    }

    /// Has a host stepped at `time`, unless it is due sooner.
    fn schedule(&self, key: u64, time: Duration) {
        self.edit(|Agenda { hosts, due, .. }| {
            if let Some(entry) = hosts.get_mut(&key)
                && entry.due.is_none_or(|set| time < set)
            {
                if let Some(later) = entry.due.replace(time) {
                    due.remove(&(later, key));
                }
                due.insert((time, key));
            }
        });
    }

    pub fn any_due(&self, fabric: &Fabric) -> bool {
        self.next().is_some_and(|next| next <= fabric.now())
    }

    /// Takes one step for each host that is due. Those that this makes due wait for the next call,
    /// so hosts that keep each other busy cannot hold the caller.
    pub fn serve(&self, fabric: &Fabric) {
        if !self.any_due(fabric) {
            return;
        }
        let latest = (fabric.now(), u64::MAX);
        let round: Vec<(Duration, u64)> = lock(&self.agenda).due.range(..latest).copied().collect();
        for (time, key) in round {
            // A callback that waited may have served this one already.
            let host = self.edit(|Agenda { hosts, due, .. }| {
                let entry = hosts.get_mut(&key)?;
                due.remove(&(entry.due.take()?, key));
                entry.host.as_ref()?.upgrade()
            });
            if let Some(next) = host.and_then(|host| host.step(time == AT_ONCE)) {
                self.schedule(key, next);
            }
        }
    }

    /// Lets time pass until a host is due, `done` says so, or `deadline`, and then serves.
    pub fn advance(&self, fabric: &Fabric, deadline: Duration, mut done: impl FnMut() -> bool) {
        let until = self.next().map_or(deadline, |next| next.min(deadline));
        fabric.run_until(until, || self.next() == Some(AT_ONCE) || done());
        self.serve(fabric);
    }
}
