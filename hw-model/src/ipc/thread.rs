//! The thread that sees to a process's links when its program does not.

use std::io;
use std::net::Shutdown;
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::epoll::{Sockets, Watched};
use super::link::Link;
use super::poll_policy::{Activity, NAP, Vigil};
use crate::fabric::{Fabric, Network, Outside};

/// The sockets that are seen to in one waking. Any more wake it again.
const BATCH: usize = 32;

/// A hub or a member.
pub trait Process: Outside {
    fn links(&mut self) -> impl Iterator<Item = &mut Link>;
    /// Sees to a socket other than a link's, if that is the one which is `ready`.
    fn hear(&mut self, ready: RawFd, network: &mut Network);
}

/// Ends the thread when dropped.
pub struct Attendant {
    dismissal: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Attendant {
    /// Gives `fabric` its links, which it keeps for as long as this lives.
    pub fn start<P: Process>(fabric: &Fabric, process: P, sockets: Sockets) -> io::Result<Self> {
        let (dismissal, dismissed) = UnixStream::pair()?;
        let dismissed = sockets.watch(dismissed)?;
        if !fabric.connect(Box::new(process)) {
            let why = "the fabric is stepped, or has links already; serve a new, live one";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        let own = fabric.without_threads();
        let thread = thread::Builder::new().name("uhca-links".into());
        let thread = thread.spawn(move || attend::<P>(&own, &sockets, &dismissed));
        Ok(Self {
            dismissal,
            thread: Some(thread.inspect_err(|_| fabric.disconnect())?),
        })
    }
}

impl Drop for Attendant {
    fn drop(&mut self) {
        let _ = self.dismissal.shutdown(Shutdown::Both);
        if let Some(thread) = self.thread.take() {
            // Its panic has been printed already, and a second one here would abort.
            let _ = thread.join();
        }
    }
}

fn attend<P: Process>(fabric: &Fabric, sockets: &Sockets, dismissed: &Watched<UnixStream>) {
    let (mut vigil, mut events) = (Vigil::new(), Vec::with_capacity(BATCH));
    let (mut polled_for, mut behind) = (false, true);
    loop {
        let timeout = behind
            .then_some(Duration::ZERO)
            .or(polled_for.then_some(NAP));
        let ready = sockets.wait(&mut events, timeout);
        if ready.clone().any(|socket| dismissed.is(socket)) {
            return fabric.disconnect();
        }
        let woken = ready.len() > 0;
        fabric.visit_outside(|process: &mut P, network| {
            if !behind {
                let activity = process.links().map(Link::activity);
                polled_for = vigil.trusts_program(activity.fold(Activity::default(), Activity::or));
            }
            for socket in ready {
                process.links().for_each(|link| link.hear(socket));
                process.hear(socket, network);
            }
        });
        if woken || !polled_for {
            fabric.catch_up();
        }
        fabric.visit_outside(|process: &mut P, _| {
            process.links().for_each(|link| link.rest(polled_for));
            behind = !polled_for && process.links().any(|link| link.has_news());
        });
    }
}
