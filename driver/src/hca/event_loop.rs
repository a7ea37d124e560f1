//! The event loop: takes a card's events, checks its health, and steps its ports' management.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustc_hash::FxHashMap;
use uhca_fw_cmds::Layout;
use uhca_fw_cmds::cqe::RawEntry;
use uhca_fw_cmds::eqe::{Eqe, EventKind};
use uhca_ib_wire::Qpn;

use super::cq_events::CqEvents;
use super::eq::{Eq, EqSet};
use super::error_buffer::ErrorBuffer;
use super::event::{Event, PortEvent};
use super::firmware::Firmware;
use super::undo::Undo;
use crate::error::{Error, Result};
use crate::options::Options;
use crate::pci::{EVENT_VECTOR, HEALTH_INTERVAL, LONGEST_WAIT, Pci, Task};
use crate::sync::lock;
use crate::trace::RawStderr;

/// How long a failed QP may take to flush the SRQ receive that it holds.
const FLUSH_TIME: Duration = Duration::from_secs(1);

/// A program's queue of events or CQ notifications.
pub(crate) trait Subscriber<T>: Send + Sync {
    fn push(&self, item: T);
}

/// A port's MAD processing, which runs in each step of the event loop.
pub(crate) trait PortTask: Send + Sync {
    fn step(&self, port_events: &[PortEvent]);

    /// When a step is next needed, if no event comes.
    fn due(&self) -> Option<Duration>;
}

pub(crate) struct EventLoop {
    /// The EQ of all asynchronous events.
    pub eq: u32,
    pci: Arc<Pci>,
    error_buffer: ErrorBuffer,
    /// Whether the next warning is to be printed.
    prints_warning: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    events: EqSet,
    /// The QPs whose Last WQE Reached event the driver itself awaits.
    flushing: Vec<Qpn>,
    cqs: FxHashMap<u32, Arc<CqEvents>>,
    ports: Vec<Weak<dyn PortTask>>,
    /// The events not yet passed to the ports.
    port_events: Vec<PortEvent>,
    subscribers: Vec<Weak<dyn Subscriber<Event>>>,
    next_health_check: Duration,
    failure_announced: bool,
}

impl EventLoop {
    /// Starts the event loop on the runtime, until `undo` is run.
    pub fn start(
        firmware: &Firmware,
        events: Eq,
        options: &Options,
        undo: &mut Undo,
    ) -> Result<Arc<Self>> {
        let pci = &firmware.pci;
        let event_loop = Arc::new(Self {
            eq: events.number,
            error_buffer: ErrorBuffer::of(&firmware.fw_info, firmware.commands.quirks),
            prints_warning: options.print_warnings.into(),
            state: Mutex::new(State {
                events: EqSet::of(events),
                ..State::default()
            }),
            pci: pci.clone(),
        });
        let stop = pci.runtime.clone().start(event_loop.clone(), options)?;
        undo.push(move |_| stop());
        Ok(event_loop)
    }

    fn handle(&self, raw: &RawEntry, cqs: &FxHashMap<u32, Arc<CqEvents>>) -> Option<Event> {
        let entry = Eqe::decode(raw);
        match entry.kind {
            EventKind::COMPLETION => cqs.get(&entry.object)?.take_event(entry.object),
            EventKind::CQ_ERROR => {
                let cq_events = cqs.get(&entry.object)?;
                cq_events.failed.store(true, Ordering::Release);
                cq_events.notify(entry.object);
            }
            EventKind::CARD_FATAL => self.pci.fail(&"the firmware reported a catastrophic error"),
            _ => {}
        }
        let event = Event::of(raw);
        match event {
            Some(Event::Overheated { celsius }) => self.warn(&format!(
                "the card has overheated, at {celsius} °C; see to its cooling"
            )),
            Some(Event::PortDown(_)) => {
                if let Err(lost) = self.pci.function.check_cables() {
                    self.warn(&lost.to_string());
                }
            }
            _ => {}
        }
        event
    }

    fn warn(&self, warning: &str) {
        tracing::warn!(target: "uhca::driver", "{warning}");
        if self.prints_warning.swap(false, Ordering::Relaxed) {
            let _ = writeln!(RawStderr, "uhca: {warning}");
        }
    }

    /// Has every waiter check its condition again, for a reason other than an event.
    pub fn notify_waiters(&self) {
        self.pci.runtime.notify_waiters();
    }

    /// Has the event loop take a step soon.
    pub fn wake(&self) {
        self.pci.function.wake(EVENT_VECTOR);
    }

    /// Called by a poll that found nothing. A model makes progress here.
    #[inline]
    pub fn idle(&self) {
        self.pci.runtime.idle(self);
    }

    pub fn now(&self) -> Duration {
        self.pci.runtime.now()
    }

    /// The deadline for a wait of `timeout`.
    pub fn deadline(&self, timeout: Duration) -> Duration {
        self.now() + timeout.min(LONGEST_WAIT)
    }

    /// The error for a wait that timed out.
    pub fn timed_out(&self, waited: Duration) -> Error {
        // In less time, a QP that retries for ever may not have retried.
        let stall = (waited >= 2 * HEALTH_INTERVAL)
            .then(|| self.pci.runtime.stall_report())
            .flatten();
        Error::TimedOut { waited, stall }
    }

    /// Waits until a step has made `ready` true, and says whether that was by `deadline`.
    pub fn wait(&self, deadline: Duration, mut ready: impl FnMut() -> bool) -> Result<bool> {
        self.wait_for(deadline, |_| ready())
    }

    /// Waits until `find` gives a value, or fails with [`Error::TimedOut`] after `timeout`.
    pub fn wait_for_value<T>(
        &self,
        timeout: Duration,
        mut find: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        let mut found = None;
        self.wait(self.deadline(timeout), || {
            found = find();
            found.is_some()
        })?;
        found.ok_or(Error::TimedOut {
            waited: timeout,
            stall: None,
        })
    }

    /// Runs `fail`, which moves a QP on an SRQ to ERROR, and waits for Last WQE Reached.
    pub fn flush(&self, qpn: Qpn, fail: impl FnOnce() -> Result<()>) -> Result<()> {
        lock(&self.state).flushing.push(qpn);
        let flushed = |state: &State| !state.flushing.contains(&qpn);
        let outcome = fail().and_then(|()| self.wait_for(self.deadline(FLUSH_TIME), flushed));
        lock(&self.state).flushing.retain(|&other| other != qpn);
        outcome.map(drop)
    }

    fn wait_for(&self, deadline: Duration, mut ready: impl FnMut(&State) -> bool) -> Result<bool> {
        let mut outcome = Ok(false);
        self.pci.runtime.wait_until(self, deadline, &mut || {
            // Under the lock, so that a waiter sees all of a step's events or none.
            let state = lock(&self.state);
            outcome = match ready(&state) {
                false if state.failure_announced => self.pci.check().map(|()| false),
                is_ready => Ok(is_ready),
            };
            !matches!(outcome, Ok(false))
        });
        outcome
    }

    pub fn subscribe(&self, subscriber: Weak<dyn Subscriber<Event>>) {
        // Earlier events are not the new subscriber's.
        self.take_events();
        let subscribers = &mut lock(&self.state).subscribers;
        // A `Weak` keeps its allocation, and the next event may never come.
        subscribers.retain(|queue| queue.strong_count() > 0);
        subscribers.push(subscriber);
    }

    /// Gives the subscribers an event that came from no EQ.
    pub fn publish(&self, event: Event) {
        publish(&mut lock(&self.state).subscribers, event);
    }

    pub fn watch_port(&self, port: Weak<dyn PortTask>) {
        lock(&self.state).ports.push(port);
        self.wake();
    }

    /// Takes the events of a further EQ too, until `undo` is run.
    pub(crate) fn watch_eq(self: &Arc<Self>, eq: Eq, undo: &mut Undo) {
        let (event_loop, number) = (self.clone(), eq.number);
        lock(&self.state).events.queues.push(eq);
        undo.defer(move || {
            (lock(&event_loop.state).events.queues).retain(|eq| eq.number != number);
        });
    }

    pub(crate) fn watch_cq(&self, number: u32, cq_events: Arc<CqEvents>) {
        lock(&self.state).cqs.insert(number, cq_events);
    }

    /// Forgets a destroyed CQ, whose last events must not reach the next CQ with its number.
    pub fn forget_cq(&self, number: u32) {
        self.take_events();
        lock(&self.state).cqs.remove(&number);
    }
}

impl Task for EventLoop {
    fn take_events(&self) {
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        if self.pci.check().is_ok() {
            state.events.drain(&self.pci, |entry| {
                state.port_events.extend(PortEvent::of(&entry));
                match self.handle(&entry, &state.cqs) {
                    Some(Event::LastWqeReached(qpn)) if state.flushing.contains(&qpn) => {
                        state.flushing.retain(|&other| other != qpn)
                    }
                    Some(event) => publish(&mut state.subscribers, event),
                    None => {}
                }
            });
            let now = self.now();
            if now >= state.next_health_check {
                state.next_health_check = now + HEALTH_INTERVAL;
                self.error_buffer.check(&self.pci);
            }
        }
        if self.pci.check().is_err() && !std::mem::replace(&mut state.failure_announced, true) {
            publish(&mut state.subscribers, Event::DeviceFatal);
            self.wake();
            for (&number, cq_events) in &state.cqs {
                cq_events.notify(number);
            }
        }
        drop(guard);
        self.notify_waiters();
    }

    fn fail(&self) {
        self.pci
            .fail(&"its event thread panicked, perhaps in a callback");
    }

    fn step(&self, interrupted: bool) -> Option<Duration> {
        lock(&self.state).events.interrupted |= interrupted;
        self.take_events();
        let mut state = lock(&self.state);
        let port_events = std::mem::take(&mut state.port_events);
        let ports: Vec<Arc<dyn PortTask>> = state.ports.iter().filter_map(Weak::upgrade).collect();
        drop(state);
        ports.iter().for_each(|port| port.step(&port_events));
        self.notify_waiters();
        // Last, as any port's callbacks may have set any port's timers.
        ports.iter().filter_map(|port| port.due()).min()
    }
}

fn publish(subscribers: &mut Vec<Weak<dyn Subscriber<Event>>>, event: Event) {
    subscribers.retain(|queue| queue.upgrade().map(|queue| queue.push(event)).is_some());
}
