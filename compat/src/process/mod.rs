//! The process's one card, from first use to exit.

mod background;
mod descriptors;
mod last_thread;
mod ports;
mod traffic;

use std::io::{Write, stderr};
use std::sync::{Mutex, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::thread::{CapabilitySet, capabilities};
use uhca::{Device, DeviceName, Options};

use crate::boundary::{Errno, Result};
use crate::sync::{PerProcess, lock, lock_at_exit, set_child_hook};
pub use background::in_background;
use descriptors::Descriptors;
pub use last_thread::watch_main_thread;
pub use ports::ports;

/// The device's name, as programs see it.
pub const NAME: &str = "uhca0";

const LINGER_IDLE: Duration = Duration::from_millis(2);
const LINGER_TIMEOUT: Duration = Duration::from_secs(1);
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

static CARD: PerProcess<Card> = PerProcess::new();

#[derive(Default)]
struct Card {
    state: Mutex<State>,
    /// Outside the lock, which another thread may hold as the program forks.
    descriptors: OnceLock<Descriptors>,
}

enum State {
    /// Not open. The last error from opening it is printed once however often programs retry.
    Closed(Option<String>),
    Open(Device),
    Exiting,
}

impl Default for State {
    fn default() -> Self {
        Self::Closed(None)
    }
}

/// Whether the calling thread may do what Linux keeps for those with `capability`.
pub fn is_capable(capability: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(capability))
}

/// The device that `UHCA_DEVICE` names, if any. This opens nothing.
pub fn name() -> Option<DeviceName> {
    std::env::var("UHCA_DEVICE").ok()?.parse().ok()
}

/// The process's device, which the first call opens. If that fails, it says why on stderr.
pub fn device() -> Result<Device> {
    let card = CARD.get();
    let mut state = lock(&card.state);
    let last_error = match &mut *state {
        State::Open(device) => return Ok(device.clone()),
        State::Exiting => return Err(Errno::NODEV),
        State::Closed(last_error) => last_error,
    };
    let name = name().ok_or(Errno::NODEV)?;
    let (opened, descriptors) = Descriptors::made_by(&name, || without_signals(|| open(&name)));
    let device = opened.map_err(|error| {
        let message = format!("uhca: cannot open {name}: {error}\n");
        if last_error.replace(message.clone()).as_ref() != Some(&message) {
            let _ = stderr().write_all(message.as_bytes());
        }
        Errno::from(&error)
    })?;
    set_child_hook(close_in_child);
    card.descriptors.get_or_init(|| descriptors);
    traffic::record_open();
    last_thread::record_open_card();
    ports::await_active(&device);
    *state = State::Open(device.clone());
    Ok(device)
}

/// The process's device, if it is open.
pub fn opened() -> Option<Device> {
    match &*lock(&CARD.made()?.state) {
        State::Open(device) => Some(device.clone()),
        _ => None,
    }
}

/// Programs expect an active port, but must also be able to look at one that stays down.
const SM_WAIT: Duration = Duration::from_secs(1);

fn open(name: &DeviceName) -> uhca::Result<Device> {
    uhca::log_from_env()?;
    // libibverbs has no event for a card that overheats.
    let options = Options::default().print_warnings(true).strict(false);
    Device::open_with(name.clone(), &options.sm_wait(Some(SM_WAIT)))
}

/// Runs `start`, so that the threads which it starts take none of the program's signals.
pub fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    // These calls fail only for an invalid argument.
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let started = start();
    let _ = before.and_then(|mask| mask.thread_set_mask());
    started
}

/// Runs `hooks` and [`close_card`] on another thread, with a time-out: a signal handler may be
/// exiting from a call that holds any of the driver's locks.
pub fn exit(hooks: &'static [fn()]) -> Result {
    let Some(card) = CARD.made() else {
        return Ok(());
    };
    let (running, finished) = mpsc::channel::<()>();
    let work = move || {
        hooks.iter().for_each(|hook| hook());
        close_card(card);
        drop(running);
    };
    without_signals(|| thread::Builder::new().name("uhca-exit".into()).spawn(work))?;
    let _ = finished.recv_timeout(EXIT_TIMEOUT);
    Ok(())
}

/// Drops the card, which shuts down cleanly unless the program has left objects on it.
fn close_card(card: &Card) {
    let state =
        lock_at_exit(&card.state).map(|mut state| std::mem::replace(&mut *state, State::Exiting));
    if let Some(State::Open(device)) = state {
        // Silicon would long since have sent what a program posts just before it ends.
        let _ = device.linger(LINGER_IDLE, LINGER_TIMEOUT);
        traffic::record_totals(&device);
    }
}

/// In a new child, closes what would keep the parent's card open, and its cable in, after the
/// parent has gone. The card's memory and registers are not inherited.
fn close_in_child() {
    if let Some(descriptors) = CARD.made().and_then(|card| card.descriptors.get()) {
        descriptors.close();
    }
}
