//! The step that takes a card's events, watches its health and serves its ports' management, and
//! the thread that calls it.

use std::io::Write;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, Weak};
use std::thread::{self, ThreadId};
use std::time::Duration;

use rustc_hash::FxHashMap;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use uhca_fw_cmds::Layout;
use uhca_fw_cmds::cqe::RawEntry;
use uhca_fw_cmds::eqe::{Eqe, EventKind};

use super::inbox::Queue;
use super::signal::Signal;
use crate::firmware::{Eq, EqSet, ErrorBuffer, Firmware, Undo};
use crate::mad::{MadPort, News};
use crate::pci::{EVENT_VECTOR, Host, Pci};
use crate::trace::RawStderr;
use crate::{Error, Event, Inbox, Options, Qpn, Result, lock};

/// How often the firmware's error buffer is read.
const HEALTH_INTERVAL: Duration = Duration::from_millis(500);
/// Longer waits are cut to this, which keeps sums of times from overflowing.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);
/// How long a failed QP may take to give up its receive.
const FLUSH_TIME: Duration = Duration::from_secs(1);

pub(crate) struct Service {
    /// The EQ of all asynchronous events.
    pub eq: u32,
    pci: Arc<Pci>,
    stepped: bool,
    thread: OnceLock<ThreadId>,
    error_buffer: ErrorBuffer,
    /// Whether the next warning of the card's is to be printed.
    prints_warning: AtomicBool,
    state: Mutex<State>,
    /// Signalled after each step.
    progress: Condvar,
}

struct State {
    events: EqSet,
    /// The QPs whose last receive we wait for ourselves.
    flushing: Vec<Qpn>,
    cqs: FxHashMap<u32, Arc<Signal>>,
    ports: Vec<Weak<MadPort>>,
    /// The events that the ports have yet to hear of.
    news: Vec<News>,
    subscribers: Vec<Weak<Queue<Event>>>,
    next_health_check: Duration,
    failure_announced: bool,
}

impl Service {
    /// Starts the thread, unless time is stepped: then polls and waits take the steps.
    pub fn start(
        firmware: &Firmware,
        events: Eq,
        options: &Options,
        undo: &mut Undo,
    ) -> Result<Arc<Self>> {
        let (pci, reserved_cpu) = (firmware.pci.clone(), options.reserved_cpu);
        let service = Arc::new(Self {
            eq: events.number,
            stepped: pci.function.is_stepped(),
            thread: OnceLock::new(),
            error_buffer: ErrorBuffer::of(&firmware.about),
            prints_warning: options.print_warnings.into(),
            state: Mutex::new(State {
                events: EqSet::of(events),
                flushing: Vec::new(),
                cqs: FxHashMap::default(),
                ports: Vec::new(),
                news: Vec::new(),
                subscribers: Vec::new(),
                next_health_check: Duration::ZERO,
                failure_announced: false,
            }),
            progress: Condvar::new(),
            pci,
        });
        if service.stepped {
            service
                .pci
                .function
                .attend(Arc::<Self>::downgrade(&service));
            return Ok(service);
        }

        let stop = Arc::new(AtomicBool::new(false));
        let thread = thread::Builder::new().name("uhca-service".into()).spawn({
            let (service, stop) = (service.clone(), stop.clone());
            move || {
                reserved_cpu.inspect(|&cpu| keep_off(cpu));
                service.serve(&stop)
            }
        });
        let thread =
            thread.map_err(|cause| Error::system("start the device's service thread", cause))?;
        undo.push(move |commands| {
            stop.store(true, Ordering::Release);
            commands.pci.function.wake(EVENT_VECTOR);
            // A callback may drop the last handle. The thread then ends once that has returned.
            if thread.thread().id() == thread::current().id() {
                return Ok(());
            }
            thread
                .join()
                .map_err(|_| Error::bad_answer("something that made the service thread panic"))
        });
        Ok(service)
    }

    fn serve(&self, stop: &AtomicBool) {
        // Signals are the program's to handle. This fails only for an invalid argument.
        let _ = nix::sys::signal::SigSet::all().thread_block();
        self.thread.get_or_init(|| thread::current().id());
        let mut due = Some(Duration::ZERO);
        while !stop.load(Ordering::Acquire) {
            // Every wait relies on this thread, so it must outlive a callback's panic.
            let step = || self.sleep_and_step(due.unwrap_or(Duration::MAX));
            due = panic::catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| {
                self.pci
                    .fail(&"its service thread met a panic, as in a callback");
                None
            });
        }
    }

    fn sleep_and_step(&self, deadline: Duration) -> Option<Duration> {
        let function = &self.pci.function;
        self.step(function.wait(EVENT_VECTOR, deadline.min(function.now() + HEALTH_INTERVAL)))
    }

    /// The part of a step that runs no command and no callback, so that any caller can take it.
    fn take_events(&self) {
        let mut state = lock(&self.state);
        let State {
            events,
            flushing,
            cqs,
            news,
            subscribers,
            next_health_check,
            failure_announced,
            ..
        } = &mut *state;
        if self.pci.check().is_ok() {
            events.drain(&self.pci, |entry| {
                news.extend(News::of(&entry));
                match self.handle(&entry, cqs) {
                    Some(Event::LastWqeReached(qpn)) if flushing.contains(&qpn) => {
                        flushing.retain(|&other| other != qpn)
                    }
                    Some(event) => publish(subscribers, event),
                    None => {}
                }
            });
            let now = self.pci.function.now();
            if now >= *next_health_check {
                *next_health_check = now + HEALTH_INTERVAL;
                self.error_buffer.check(&self.pci);
            }
        }
        if self.pci.check().is_err() && !std::mem::replace(failure_announced, true) {
            publish(subscribers, Event::DeviceFatal);
            self.wake();
            cqs.iter()
                .for_each(|(&number, signal)| signal.notify(number));
        }
        if !self.stepped {
            self.progress.notify_all();
        }
    }

    fn handle(&self, raw: &RawEntry, cqs: &FxHashMap<u32, Arc<Signal>>) -> Option<Event> {
        let entry = Eqe::decode(raw);
        match entry.kind {
            EventKind::COMPLETION => cqs.get(&entry.object)?.take_event(entry.object),
            EventKind::CQ_ERROR => {
                let signal = cqs.get(&entry.object)?;
                signal.failed.store(true, Ordering::Release);
                signal.notify(entry.object);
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

    /// Has every waiter look again, for a reason other than an event.
    pub fn rouse(&self) {
        let _state = lock(&self.state);
        self.progress.notify_all();
    }

    /// Has a step taken soon.
    pub fn wake(&self) {
        self.pci.function.wake(EVENT_VECTOR);
    }

    /// What a look that found nothing calls.
    #[inline]
    pub fn idle(&self) {
        self.pci.doorbells.idle();
        if self.stepped {
            self.take_events();
        }
    }

    /// The deadline for a wait of `timeout`.
    pub fn deadline(&self, timeout: Duration) -> Duration {
        self.pci.function.now() + timeout.min(LONGEST_WAIT)
    }

    /// The error for a wait that has come to nothing.
    pub fn timed_out(&self, waited: Duration) -> Error {
        // In less time, a QP that tries again for ever may not have tried.
        let stall = (waited >= 2 * HEALTH_INTERVAL)
            .then(|| self.pci.function.survey())
            .flatten();
        Error::TimedOut { waited, stall }
    }

    /// Waits until a step has made `ready` true, and says whether that was by `deadline`.
    pub fn wait(&self, deadline: Duration, mut ready: impl FnMut() -> bool) -> Result<bool> {
        self.wait_for(deadline, |_| ready())
    }

    /// Runs `fail`, which fails a QP on an SRQ, and gives the card a while to flush its receive.
    pub fn flush(&self, qpn: Qpn, fail: impl FnOnce() -> Result<()>) -> Result<()> {
        lock(&self.state).flushing.push(qpn);
        let flushed = |state: &State| !state.flushing.contains(&qpn);
        let outcome = fail().and_then(|()| self.wait_for(self.deadline(FLUSH_TIME), flushed));
        lock(&self.state).flushing.retain(|&other| other != qpn);
        outcome.map(drop)
    }

    fn wait_for(&self, deadline: Duration, mut ready: impl FnMut(&State) -> bool) -> Result<bool> {
        let function = &self.pci.function;
        let (mut due, mut next_look) = (Some(Duration::ZERO), Duration::MAX);
        loop {
            if self.stepped {
                self.take_events();
            }
            let state = lock(&self.state);
            if ready(&state) {
                return Ok(true);
            }
            if state.failure_announced {
                self.pci.check()?;
            }
            let Some(left) = deadline
                .checked_sub(function.now())
                .filter(|left| !left.is_zero())
            else {
                return Ok(false);
            };
            if self.stepped {
                drop(state);
                // As the thread would, look now and then: neither a death nor a lost interrupt wakes us.
                let now = function.now();
                let is_over = now >= next_look && function.is_stalled();
                next_look = now + HEALTH_INTERVAL;
                function.wait(
                    EVENT_VECTOR,
                    if is_over {
                        deadline
                    } else {
                        deadline.min(next_look)
                    },
                );
            } else if self.thread.get() == Some(&thread::current().id()) {
                // A callback is waiting, and nobody else takes steps.
                drop(state);
                due = self.sleep_and_step(due.map_or(deadline, |due| due.min(deadline)));
            } else {
                drop(
                    self.progress
                        .wait_timeout(state, left)
                        .unwrap_or_else(PoisonError::into_inner),
                );
            }
        }
    }

    pub fn subscribe(&self, inbox: &Inbox<Event>) {
        // What happened before is not the new subscriber's.
        self.take_events();
        let subscribers = &mut lock(&self.state).subscribers;
        // A `Weak` keeps its allocation, and the next event may never come.
        subscribers.retain(|queue| queue.strong_count() > 0);
        subscribers.push(Arc::downgrade(&inbox.queue));
    }

    /// Tells the subscribers of something that is not in the card's event queue.
    pub fn publish(&self, event: Event) {
        publish(&mut lock(&self.state).subscribers, event);
    }

    pub fn watch_port(&self, port: &Arc<MadPort>) {
        lock(&self.state).ports.push(Arc::downgrade(port));
        self.wake();
    }

    /// Takes the events of a further EQ too, until `undo` is run.
    pub(super) fn watch_eq(self: &Arc<Self>, eq: Eq, undo: &mut Undo) {
        let (service, number) = (self.clone(), eq.number);
        lock(&self.state).events.queues.push(eq);
        undo.push(move |_| {
            (lock(&service.state).events.queues).retain(|eq| eq.number != number);
            Ok(())
        });
    }

    pub(super) fn watch_cq(&self, number: u32, signal: Arc<Signal>) {
        lock(&self.state).cqs.insert(number, signal);
    }

    /// Forgets a CQ that the card has given back. Its last events must not reach the next one.
    pub fn forget_cq(&self, number: u32) {
        self.take_events();
        lock(&self.state).cqs.remove(&number);
    }
}

impl Host for Service {
    fn step(&self, interrupted: bool) -> Option<Duration> {
        lock(&self.state).events.interrupted |= interrupted;
        self.take_events();
        let mut state = lock(&self.state);
        let news = std::mem::take(&mut state.news);
        let ports: Vec<Arc<MadPort>> = state.ports.iter().filter_map(Weak::upgrade).collect();
        drop(state);
        ports.iter().for_each(|port| port.step(&news));
        self.rouse();
        // Last, as any port's callbacks may have set any port's timers.
        ports.iter().filter_map(|port| port.due()).min()
    }
}

/// Linux refuses to leave a thread with no CPU, and the thread then stays where it is.
fn keep_off(cpu: usize) {
    if let (Ok(mut allowed), true) = (sched_getaffinity(None), cpu < CpuSet::MAX_CPU) {
        allowed.unset(cpu);
        let _ = sched_setaffinity(None, &allowed);
    }
}

fn publish(subscribers: &mut Vec<Weak<Queue<Event>>>, event: Event) {
    subscribers.retain(|queue| queue.upgrade().map(|queue| queue.push(event)).is_some());
}
