//! A fabric: its one lock, its time, and the thread that drives a live one.

mod built_in_sm;
mod cables;
mod capture;
mod claim;
mod cpu;
mod diagnostics;
mod flow_control;
mod forward;
mod ipc;
mod lossy_links;
mod network;
mod path_faults;
mod pause;
mod places;
mod scheduled_faults;
mod slot;
mod switch;
mod switch_mads;
mod timers;
mod topology;
mod training;

use std::any::Any;
use std::fmt;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_utils::sync::{Parker, Unparker};
use uhca_ib_wire::Guid;

use crate::catalog::CardSpec;
use crate::fault::LinkFaults;
pub(crate) use cables::{NodeId, PortId};
use capture::Capture;
pub use claim::Claim;
use diagnostics::LONGEST_RETRY;
pub(crate) use ipc::{IpcEndpoint, Polled, PortStatus, ProxyPort};
pub(crate) use lossy_links::Pacing;
pub(crate) use network::Network;
pub use pause::Paused;
pub(crate) use places::{NoPlace, Occupant};
pub use slot::{HostSpec, Slot};
pub use topology::{Topology, TopologyError};

/// How much virtual time an empty poll takes.
const IDLE_STEP: Duration = Duration::from_micros(1);

/// One in so many polls that find the lock taken waits for it.
const MISSES_PER_WAIT: u32 = 1 << 14;

/// Far enough from the largest `Duration` that adding any timer to it is safe.
const END_OF_TIME: Duration = Duration::from_secs(1 << 40);

/// Who brings a fabric's ports up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Manager {
    /// A subnet manager (SM) and administrator (SA) in the first switch. A fabric without a switch
    /// has none.
    #[default]
    BuiltIn,
    /// Nobody: ports stay in INIT until a manager runs on one of the cards.
    None,
}

/// Model cards, and the switches and cables between them.
///
/// Clones, and the slots of its cards, are handles to the same fabric.
#[derive(Clone)]
pub struct Fabric {
    shared: Arc<Shared>,
    worker: Option<Arc<Worker>>,
}

struct Shared {
    state: Mutex<State>,
    /// On a live fabric: when time began, and how to wake its thread.
    live: Option<(Instant, Unparker)>,
    /// Whether the last run left work over. An idle poll reads this without the lock.
    busy: AtomicBool,
    /// The empty polls that have found the lock taken.
    lock_misses: AtomicU32,
    attachment: OnceLock<Arc<dyn Any + Send + Sync>>,
    /// Whether it has links to other processes.
    has_ipc: AtomicBool,
}

struct State {
    network: Network,
    /// When the live thread will wake by itself.
    worker_due: Option<Duration>,
    /// When a stepped fabric last had anything to do.
    last_event: Duration,
    /// When a CPU may next stall.
    next_stall: Duration,
    closing: bool,
    /// How many broken rules have been asked for.
    rules_read: usize,
}

impl Shared {
    fn new(network: Network, live: Option<Unparker>) -> Arc<Self> {
        let state = State {
            network,
            worker_due: None,
            last_event: Duration::ZERO,
            next_stall: Duration::ZERO,
            closing: false,
            rules_read: 0,
        };
        Arc::new(Self {
            state: Mutex::new(state),
            live: live.map(|unparker| (Instant::now(), unparker)),
            busy: AtomicBool::new(false),
            lock_misses: AtomicU32::new(0),
            attachment: OnceLock::new(),
            has_ipc: AtomicBool::new(false),
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The lock if it is free, and now and then if it is not: its holder may have a lower priority
    /// than the poller, and no other CPU.
    #[inline]
    fn lock_for_poll(&self) -> Option<MutexGuard<'_, State>> {
        self.state.try_lock().ok().or_else(|| {
            let misses = self.lock_misses.fetch_add(1, Ordering::Relaxed);
            (misses % MISSES_PER_WAIT == MISSES_PER_WAIT - 1).then(|| self.lock())
        })
    }

    /// Brings the time up to date, makes a change, and does the work that is then due.
    fn run<T>(&self, state: &mut State, change: impl FnOnce(&mut Network) -> T) -> T {
        let network = &mut state.network;
        if let Some((epoch, _)) = &self.live {
            network.now = epoch.elapsed();
        }
        let result = change(network);
        if !network.faults.is_empty() {
            network.run_scheduled_faults();
        }
        let busy = network.run();
        self.busy.store(busy, Ordering::Relaxed);
        if let Some((_, worker)) = &self.live {
            let due = if busy {
                Some(network.now)
            } else {
                network.next_deadline()
            };
            if due.is_some_and(|due| state.worker_due.is_none_or(|set| due < set)) {
                state.worker_due = due;
                worker.unpark();
            }
        }
        result
    }

    /// The live thread: does what nobody else is there to do, and sleeps until the next deadline.
    fn work(&self, parker: &Parker) {
        loop {
            let mut state = self.lock();
            if state.closing {
                return;
            }
            state.worker_due = Some(Duration::ZERO);
            self.run(&mut state, |_| ());
            let now = state.network.now;
            let due = if self.busy.load(Ordering::Relaxed) {
                Some(now)
            } else {
                state.network.next_deadline()
            };
            state.worker_due = due;
            drop(state);
            match due {
                // Even with work left, pause: the lock is not fair to those who wait for it.
                Some(due) => parker.park_timeout(due.saturating_sub(now).max(IDLE_STEP)),
                None => parker.park(),
            }
        }
    }
}

/// Ends the live thread when the last handle goes.
struct Worker {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    /// What is to be dropped with the thread.
    guard: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.lock().closing = true;
        if let (Some((_, worker)), Some(thread)) = (&self.shared.live, self.thread.take()) {
            worker.unpark();
            // Its panic has been printed already, and a second one here would abort.
            let _ = thread.join();
        }
    }
}

impl Fabric {
    /// A fabric in virtual time, with no thread: it moves only when a driver touches, polls or
    /// waits for a card. A run on one thread repeats exactly.
    pub fn stepped() -> Self {
        Self::stepped_with(&Topology::default(), Manager::BuiltIn)
    }

    /// As [`Fabric::stepped`], with other switches and cables, or without a manager.
    pub fn stepped_with(topology: &Topology, manager: Manager) -> Self {
        Self {
            shared: Shared::new(Network::new(topology, manager), None),
            worker: None,
        }
    }

    /// A fabric on the wall clock. A thread, asleep unless needed, fires its timers and finishes
    /// what a doorbell left over.
    ///
    /// # Panics
    ///
    /// If the thread cannot be started.
    pub fn live() -> Self {
        Self::live_with(&Topology::default(), Manager::BuiltIn)
    }

    /// As [`Fabric::live`], with other switches and cables, or without a manager.
    pub fn live_with(topology: &Topology, manager: Manager) -> Self {
        let mut network = Network::new(topology, manager);
        network.links.follow_wall_clock();
        let parker = Parker::new();
        let shared = Shared::new(network, Some(parker.unparker().clone()));
        let thread = thread::Builder::new().name("uhca-model".into()).spawn({
            let shared = shared.clone();
            move || shared.work(&parker)
        });
        let thread = thread.expect("the host has no room for the model's thread");
        Self {
            worker: Some(Arc::new(Worker {
                shared: shared.clone(),
                thread: Some(thread),
                guard: OnceLock::new(),
            })),
            shared,
        }
    }

    /// Has the cards that are added from now on fetch as early, complete as late, and reorder as
    /// much as silicon may. On a stepped fabric, the same seed gives the same run.
    #[must_use]
    pub fn with_seed(self, seed: u64) -> Self {
        self.shared.lock().network.set_seed(Some(seed));
        self
    }

    /// Its seed, if it has one.
    pub fn seed(&self) -> Option<u64> {
        self.shared.lock().network.seed
    }

    /// Whether it runs in virtual time.
    pub fn is_stepped(&self) -> bool {
        self.shared.live.is_none()
    }

    /// One value that the drivers of all its cards share, made at the first call. `None` if that
    /// call asked for another type.
    #[doc(hidden)]
    pub fn attachment<T: Any + Default + Send + Sync>(&self) -> Option<Arc<T>> {
        let attachment = self.shared.attachment.get_or_init(|| Arc::<T>::default());
        attachment.clone().downcast().ok()
    }

    /// Puts a card in the topology's next free place. If none is left, it has no cables.
    pub fn add_card(&self, spec: CardSpec) -> Slot {
        Slot::new(self.clone(), self.change(|network| network.add(spec)))
    }

    /// Pulls the cable from a port of the switch with this GUID. Returns whether there is one.
    pub fn unplug(&self, switch: Guid, port: u8) -> bool {
        self.change(|network| {
            (network.switch_port(switch, port)).is_some_and(|end| network.unplug(end, None))
        })
    }

    /// Puts that cable back.
    pub fn plug(&self, switch: Guid, port: u8) -> bool {
        self.change(|network| {
            (network.switch_port(switch, port)).is_some_and(|end| network.plug(end))
        })
    }

    /// Makes a change, and does the work that it causes.
    fn change<T>(&self, change: impl FnOnce(&mut Network) -> T) -> T {
        self.shared.run(&mut self.shared.lock(), change)
    }

    /// Makes every link misbehave from now on. The default value mends them.
    pub fn set_link_faults(&self, faults: LinkFaults) {
        self.change(|network| network.set_link_faults(faults));
    }

    /// Saves each packet to `out` as it leaves its port, before any link fault, in the pcap format
    /// that Wireshark reads. Give it a buffered writer. An earlier capture is finished first.
    pub fn start_capture(&self, out: impl Write + Send + 'static) -> io::Result<()> {
        self.finish_capture()?;
        let capture = Capture::new(Box::new(out));
        self.change(|network| network.capture = Some(capture));
        Ok(())
    }

    /// Ends the capture, if there is one, and returns the first error in writing it.
    pub fn finish_capture(&self) -> io::Result<()> {
        let capture = self.change(|network| network.capture.take());
        capture.map_or(Ok(()), Capture::finish)
    }

    /// The time since the fabric was made.
    pub fn now(&self) -> Duration {
        match &self.shared.live {
            Some((epoch, _)) => epoch.elapsed(),
            None => self.shared.lock().network.now,
        }
    }

    /// What a poll that found nothing calls: does some of the work that is left. On a stepped
    /// fabric with none, a microsecond passes.
    pub fn idle(&self) {
        if self.is_stepped() {
            self.step(Duration::MAX, |_| IDLE_STEP);
        } else if self.shared.has_ipc.load(Ordering::Relaxed) {
            self.poll_links();
        } else if self.shared.busy.load(Ordering::Relaxed)
            && let Some(mut state) = self.shared.lock_for_poll()
        {
            self.shared.run(&mut state, |_| ());
        }
    }

    /// Returns once `done` says so, or at `deadline`. A stepped fabric jumps from event to event; a
    /// live one, which needs no help, is only watched.
    pub fn run_until(&self, deadline: Duration, mut done: impl FnMut() -> bool) {
        let deadline = deadline.min(END_OF_TIME);
        let mut looked = self.now();
        while !done() && self.now() < deadline {
            if self.is_stepped() {
                self.step(deadline, |_| Duration::MAX);
                if self.now() - looked >= LONGEST_RETRY && !done() {
                    looked = self.now();
                    self.skip_if_stalled(deadline);
                }
            } else {
                thread::sleep(
                    deadline
                        .saturating_sub(self.now())
                        .min(Duration::from_millis(1)),
                );
            }
        }
    }

    /// If no work is left, goes to the next event, but not past `limit`, nor by more than `most` of
    /// the time since the last.
    fn step(&self, limit: Duration, most: impl FnOnce(Duration) -> Duration) {
        let state = &mut *self.shared.lock();
        let now = state.network.now;
        let next = match self.shared.busy.load(Ordering::Relaxed) {
            true => now,
            false => state.network.next_deadline().unwrap_or(limit),
        };
        let furthest = limit.min(now.saturating_add(most(now - state.last_event)));
        if next <= furthest {
            state.last_event = next.max(now);
        }
        (self.shared).run(state, |network| network.now = next.min(furthest).max(now));
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric")
            .field("stepped", &self.is_stepped())
            .finish_non_exhaustive()
    }
}
