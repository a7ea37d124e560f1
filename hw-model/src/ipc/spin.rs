//! Spinning on the links for one-sided requests, which a program does not poll for.
//!
//! A target that spins on memory leaves its links' thread no core, but the requester has one that
//! it only waits on. So the thread can move there, and the two then yield that core to each other.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::link::Requests;
use super::spin_policy::{Core, End, SpinPolicy};
use super::thread::{Pollable, current_cpu};
use crate::fabric::Fabric;

/// The looks at the links between yields, unless the requester needs the core. One that asks again
/// at once is then never kept waiting by a yield.
const LOOKS_PER_YIELD: u32 = 128;
/// What a yield counts for among the looks.
const YIELD_LOOKS: u32 = 32;
/// The looks in vain that end a spin. As a count, this suits an emulated processor too.
const QUIET_LOOKS: u32 = 1 << 12;
/// So many requests at one look may come from a requester that does not wait for each ACK. More are
/// then left to gather, since an ACK costs it half as much as a request.
const FEW_IN_A_STREAM: Range<u32> = 2..12;
/// The looks that they may gather for. So many with nothing new show that the requester does wait.
const GATHERING_LOOKS: u32 = 640;
const GAP_LOOKS: u32 = 192;
/// The looks with requests after which the thread looks at its sockets.
const SERVED_PER_SPIN: u32 = 64;
/// A yield that takes this long has given another thread a time slice, which Linux makes at least
/// 1.4 ms on two processors. Under emulation a requester's own turn takes half a millisecond.
const SLICE: Duration = Duration::from_micros(1200);

pub struct Spinner {
    policy: SpinPolicy,
    /// While the thread is on a requester's CPU: that one, and those that it may use otherwise.
    moved: Option<(usize, CpuSet)>,
}

fn only(cpu: usize) -> CpuSet {
    let mut set = CpuSet::new();
    set.set(cpu);
    set
}

fn announce(endpoint: &mut impl Pollable, cpu: Option<usize>) {
    endpoint.links().for_each(|link| link.announce_spinner(cpu));
}

impl Spinner {
    pub fn new() -> Self {
        Self {
            policy: SpinPolicy::new(),
            moved: None,
        }
    }

    /// Whether to spin, now that a one-sided request has come.
    pub fn is_due(&mut self) -> bool {
        self.policy.is_due()
    }

    /// Serves the requests that follow these. Returns the last ones if more are likely to come.
    pub fn spin<P: Pollable>(&mut self, fabric: &Fabric, requests: Requests) -> Option<Requests> {
        let has_core = match (self.policy.core(), requests.cpu) {
            (Core::Own, _) => self.go_back(),
            (Core::Requesters, Some(cpu @ ..CpuSet::MAX_CPU)) => self.move_to::<P>(fabric, cpu),
            (Core::Requesters, _) => false,
        };
        let (served, end, last) = match has_core {
            true => serve::<P>(fabric, requests),
            false => (0, End::Late, requests),
        };
        self.policy.note(served, end);
        (end != End::Quiet).then_some(last)
    }

    pub fn stop(&mut self, endpoint: &mut impl Pollable) {
        self.go_back();
        announce(endpoint, None);
    }

    fn move_to<P: Pollable>(&mut self, fabric: &Fabric, cpu: usize) -> bool {
        if self.moved.is_some_and(|(current, _)| current == cpu) {
            return true;
        }
        let (true, Ok(own)) = (self.go_back(), sched_getaffinity(None)) else {
            return false;
        };
        // Once there, the thread may not run until the requester has heard of it.
        fabric.look_at_ipc(|endpoint: &mut P| announce(endpoint, Some(cpu)));
        let moved = sched_setaffinity(None, &only(cpu));
        moved.map(|()| self.moved = Some((cpu, own))).is_ok()
    }

    /// Gives the thread its own CPUs again, unless the user has since given it others. Returns
    /// whether it has those.
    fn go_back(&mut self) -> bool {
        self.moved.take().is_none_or(|(cpu, own)| {
            sched_getaffinity(None) != Ok(only(cpu)) || sched_setaffinity(None, &own).is_ok()
        })
    }
}

/// Polls the links, and yields in between.
fn serve<P: Pollable>(fabric: &Fabric, mut last: Requests) -> (u32, End, Requests) {
    let (mut served, mut quiet, mut was_late, mut is_stream) = (0, 0, false, true);
    loop {
        let cpu = current_cpu();
        let has_work = |endpoint: &mut P| {
            announce(endpoint, cpu);
            endpoint.links().any(|link| link.has_work())
        };
        let look = |_| fabric.run_ipc_if(has_work, P::take_requests).flatten();
        let is_shared = last.cpu == cpu;
        let looks = match was_late || is_shared {
            true => 1,
            false => LOOKS_PER_YIELD,
        };
        match ((0..looks).find_map(look), was_late) {
            (Some(requests), true) => return (served, End::Late, requests),
            (Some(requests), false) => (served, quiet, last) = (served + 1, 0, requests),
            (None, false) if quiet < QUIET_LOOKS => quiet += looks + YIELD_LOOKS,
            (None, _) => return (served, End::Quiet, last),
        }
        if served == SERVED_PER_SPIN || served > 0 && last.is_ping_pong {
            return (served, End::Pause, last);
        }
        if quiet > 0 || is_shared {
            let before = Instant::now();
            thread::yield_now();
            was_late = before.elapsed() >= SLICE;
        } else if is_stream && FEW_IN_A_STREAM.contains(&last.count) {
            is_stream = let_gather::<P>(fabric);
        }
    }
}

/// Leaves the links alone while more keeps coming. Returns whether it did throughout.
fn let_gather<P: Pollable>(fabric: &Fabric) -> bool {
    let waiting = |endpoint: &mut P| -> u64 {
        (endpoint
            .links()
            .map(|link| u64::from(link.rings().waiting())))
        .sum()
    };
    let (mut before, mut grew_at) = (None, 0);
    for look in 0..GATHERING_LOOKS {
        let now = fabric.look_at_ipc(waiting);
        if now != before {
            (before, grew_at) = (now, look);
        } else if look - grew_at == GAP_LOOKS {
            return false;
        }
    }
    true
}
