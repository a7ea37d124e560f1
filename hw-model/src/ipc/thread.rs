//! The thread that serves a process's links when its program does not poll.

use std::io;
use std::mem;
use std::net::Shutdown;
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::epoll::{EpollSet, Watched};
use super::link::{IpcLink, Requests};
use super::poll_policy::{Activity, CHECK_INTERVAL, PollPolicy};
use super::spin::Spinner;
use crate::fabric::{Fabric, IpcEndpoint, Network, Polled};

/// The sockets that are served in one wakeup. Any more wake the thread again.
const BATCH: usize = 32;

/// An endpoint that the thread can serve: the server's or a client's.
pub trait Pollable: IpcEndpoint {
    fn links(&mut self) -> impl Iterator<Item = &mut IpcLink>;
    /// Reads a socket other than a link's, if that is the one which is `ready`.
    fn on_readable(&mut self, ready: RawFd, network: &mut Network);
    /// Does what is too slow for each packet, as the thread is about to sleep.
    fn before_sleep(&mut self, _network: &Network) {}

    /// The one-sided requests of one of the peers that have sent any since the last call.
    fn take_requests(&mut self) -> Option<Requests> {
        self.links().filter_map(IpcLink::take_requests).last()
    }

    /// [`IpcEndpoint::poll`], over all its links.
    #[inline]
    fn poll_links(&mut self) -> Polled {
        let cpu = current_cpu();
        let polled = self.links().map(|link| link.poll(cpu));
        polled.fold(Polled::Nothing, Polled::max)
    }
}

/// The calling thread's. Not rustix's call, whose search for the vDSO crashes under valgrind.
#[inline]
pub fn current_cpu() -> Option<usize> {
    nix::sched::sched_getcpu().ok()
}

/// Ends the thread when dropped.
pub struct IpcThread {
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl IpcThread {
    /// Gives `fabric` its links, which it keeps for as long as this lives.
    pub fn start<P: Pollable>(fabric: &Fabric, endpoint: P, epoll: EpollSet) -> io::Result<Self> {
        let (stop, stopped) = UnixStream::pair()?;
        let stopped = epoll.watch(stopped)?;
        if !fabric.connect(Box::new(endpoint)) {
            let why = "the fabric is stepped, or has links already; serve a new, live one";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        let own = fabric.without_threads();
        let thread = thread::Builder::new().name("uhca-links".into());
        let thread = thread.spawn(move || run::<P>(&own, &epoll, &stopped));
        Ok(Self {
            stop,
            thread: Some(thread.inspect_err(|_| fabric.disconnect())?),
        })
    }
}

impl Drop for IpcThread {
    fn drop(&mut self) {
        let _ = self.stop.shutdown(Shutdown::Both);
        if let Some(thread) = self.thread.take() {
            // Its panic has been printed already, and a second one here would abort.
            let _ = thread.join();
        }
    }
}

fn run<P: Pollable>(fabric: &Fabric, epoll: &EpollSet, stopped: &Watched<UnixStream>) {
    let (mut policy, mut events) = (PollPolicy::new(), Vec::with_capacity(BATCH));
    let (mut polled_for, mut behind) = (false, true);
    let (mut spinner, mut requests) = (Spinner::new(), None);
    loop {
        let timeout = behind
            .then_some(Duration::ZERO)
            .or(polled_for.then_some(CHECK_INTERVAL));
        let ready = epoll.wait(&mut events, timeout);
        if ready.clone().any(|socket| stopped.is(socket)) {
            return fabric.disconnect();
        }
        let woken = ready.len() > 0;
        fabric.visit_ipc(|endpoint: &mut P, network| {
            if !behind {
                let activity = endpoint.links().map(IpcLink::activity);
                let activity = activity.fold(Activity::default(), Activity::or);
                let was_polled_for =
                    mem::replace(&mut polled_for, policy.leaves_to_program(activity));
                if was_polled_for && !polled_for {
                    endpoint.links().for_each(|link| link.ping_pong.end());
                }
            }
            for socket in ready {
                endpoint.links().for_each(|link| link.on_readable(socket));
                endpoint.on_readable(socket, network);
            }
        });
        if woken || !polled_for {
            fabric.run_due();
        }
        requests = requests.and_then(|requests| spinner.spin::<P>(fabric, requests));
        fabric.visit_ipc(|endpoint: &mut P, network| {
            if !polled_for && endpoint.links().any(|link| link.ping_pong.is_under_way()) {
                policy.start_trial();
                polled_for = true;
            }
            requests = (endpoint.take_requests().or(requests))
                .filter(|_| policy.has_failed_trial() && spinner.is_due());
            let spins = requests.is_some();
            if !spins {
                spinner.stop(endpoint);
            }
            endpoint.before_sleep(network);
            (endpoint.links()).for_each(|link| link.prepare_to_sleep(polled_for || spins));
            behind = spins || !polled_for && endpoint.links().any(|link| link.has_work());
        });
    }
}
