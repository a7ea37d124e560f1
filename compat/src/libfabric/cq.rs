//! Completion queues.
//!
//! The card's CQ grows with the endpoints that are bound to it, so it cannot overrun, and takes no
//! more locked memory than they need. Entries wait behind it until the program reads them.

use std::collections::VecDeque;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use uhca::{Channel, Reason, Refused, Trigger};

use super::abi::*;
use super::domain::Domain;
use super::errors::{AVAILABLE, BAD_FLAGS, BAD_STATE, UNSUPPORTED};
use super::requests::{Entry, Failure, RequestInfo, RequestTable};
use super::wait::{self, Deadline, Waiters};
use crate::boundary::{Errno, Result};
use crate::sync::lock;

const DEFAULT_SIZE: usize = 1024;

pub type Posted = std::result::Result<(), Refused>;

pub struct Cq {
    state: Mutex<State>,
    /// How much of each entry the program's format has.
    pub entry_bytes: usize,
    /// With this many entries unread, a full work queue stays full.
    size: usize,
    waiting: Option<Waiting>,
    pub domain: Arc<Domain>,
}

struct State {
    ring: uhca::Cq,
    tables: Vec<Option<RequestTable>>,
    entries: VecDeque<Entry>,
    /// See [`Cq::keep_until_read`].
    kept: Vec<Arc<dyn Send + Sync>>,
    /// Whether a notification is to come, or has come and not been taken.
    is_armed: bool,
}

struct Waiting {
    channel: Channel,
    waiters: Waiters,
}

impl State {
    /// Polls until there are `wanted` entries, or the card has no more.
    fn gather(&mut self, wanted: usize) -> Result {
        while self.entries.len() < wanted {
            let done = match self.ring.poll() {
                Ok(Some(done)) => done,
                Err(error) if self.entries.is_empty() => return Err(error.into()),
                _ => break,
            };
            if let Some(Some(table)) = self.tables.get_mut(RequestTable::number_in(done.id)) {
                self.entries.extend(table.entry(&done));
            }
        }
        Ok(())
    }
}

impl Cq {
    pub fn open(domain: &Arc<Domain>, attributes: &mut fi_cq_attr) -> Result<Arc<Self>> {
        BAD_FLAGS.unless(attributes.flags & !FI_AFFINITY == 0)?;
        if attributes.format == FI_CQ_FORMAT_UNSPEC {
            attributes.format = FI_CQ_FORMAT_CONTEXT;
        }
        let entry_bytes = match attributes.format {
            FI_CQ_FORMAT_CONTEXT => offset_of!(fi_cq_tagged_entry, flags),
            FI_CQ_FORMAT_MSG => offset_of!(fi_cq_tagged_entry, buf),
            FI_CQ_FORMAT_DATA => offset_of!(fi_cq_tagged_entry, tag),
            FI_CQ_FORMAT_TAGGED => size_of::<fi_cq_tagged_entry>(),
            _ => return Err(UNSUPPORTED),
        };
        let (ring, waiting) = if wait::is_wanted(attributes.wait_obj)? {
            let waiting = Waiting {
                channel: domain.device().create_channel()?,
                waiters: Waiters::new()?,
            };
            (waiting.channel.create_cq(1)?, Some(waiting))
        } else {
            (domain.device().create_cq(1)?, None)
        };
        Ok(Arc::new(Self {
            state: Mutex::new(State {
                ring,
                tables: Vec::new(),
                entries: VecDeque::new(),
                kept: Vec::new(),
                is_armed: false,
            }),
            entry_bytes,
            size: attributes.size.max(DEFAULT_SIZE),
            waiting,
            domain: domain.clone(),
        }))
    }

    /// Gives `each` up to `max` successes, with their indexes, and counts them.
    pub fn read(
        &self,
        max: usize,
        mut each: impl FnMut(usize, &fi_cq_tagged_entry),
    ) -> Result<usize> {
        let mut state = lock(&self.state);
        state.gather(max.max(1))?;
        let Some(first) = state.entries.front() else {
            state.kept.clear();
            return Err(Errno::AGAIN);
        };
        AVAILABLE.unless(first.failure.is_none())?;
        let mut count = 0;
        while count < max
            && let Some(entry) = state.entries.pop_front_if(|next| next.failure.is_none())
        {
            each(count, &entry.fields);
            count += 1;
        }
        Ok(count)
    }

    /// Takes the next entry, if it is a failure.
    pub fn read_failure(&self) -> Result<(fi_cq_tagged_entry, Failure)> {
        let mut state = lock(&self.state);
        state.gather(1)?;
        let entry = state.entries.pop_front_if(|next| next.failure.is_some());
        (entry.and_then(|entry| Some((entry.fields, entry.failure?)))).ok_or(Errno::AGAIN)
    }

    fn waiting(&self) -> Result<&Waiting> {
        self.waiting.as_ref().ok_or(UNSUPPORTED)
    }

    pub fn descriptor(&self) -> Option<RawFd> {
        (self.waiting.as_ref()).map(|waiting| waiting.channel.as_raw_fd())
    }

    /// `EAGAIN` if there is an entry. Otherwise the next one makes the descriptor readable, and it
    /// stays so until all have been read, so no thread can take another's wake-up.
    pub fn try_wait(&self) -> Result {
        let (waiting, mut state) = (self.waiting()?, lock(&self.state));
        // A notification that comes after this check must stay: its entry may come after the poll,
        // and the card reports none twice.
        let was_notified = !waiting.channel.is_empty();
        state.gather(1)?;
        Errno::AGAIN.unless(state.entries.is_empty())?;
        if was_notified {
            waiting.channel.take();
        }
        // With one notification at a time, each is an edge for `epoll`.
        if !std::mem::replace(&mut state.is_armed, true) || was_notified {
            state.ring.arm(Trigger::Any);
        }
        Ok(())
    }

    /// Calls `read` until it finds something, and sleeps in between.
    pub fn wait<T>(&self, deadline: Deadline, mut read: impl FnMut() -> Result<T>) -> Result<T> {
        let Waiting { channel, waiters } = self.waiting()?;
        let waiter = waiters.enter();
        loop {
            match read() {
                Err(Errno::AGAIN) if !waiter.is_signalled() => {}
                outcome => return outcome,
            }
            match self.try_wait() {
                Ok(()) => deadline.sleep([channel.as_fd(), waiters.signalled.as_fd()])?,
                Err(Errno::AGAIN) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// `fi_cq_signal`: ends every wait, or if there is none, the next.
    pub fn signal(&self) -> Result {
        self.waiting().map(|waiting| waiting.waiters.signal())
    }

    /// Keeps a closed endpoint's memory until the entries that it left have been read. ofi_rxm
    /// reads them after the close, and posts each buffer to that endpoint again.
    pub fn keep_until_read(&self, active: Arc<dyn Send + Sync>) {
        let mut state = lock(&self.state);
        if !state.entries.is_empty() {
            state.kept.push(active);
        }
    }

    /// Runs `work` on the card's side of two CQs, which may be the same.
    pub fn with_rings<T>(pair: [&Self; 2], work: impl FnOnce(&uhca::Cq, &uhca::Cq) -> T) -> T {
        let [first, second] = pair;
        match std::ptr::from_ref(first).cmp(&std::ptr::from_ref(second)) {
            std::cmp::Ordering::Equal => {
                let only = lock(&first.state);
                work(&only.ring, &only.ring)
            }
            std::cmp::Ordering::Less => work(&lock(&first.state).ring, &lock(&second.state).ring),
            std::cmp::Ordering::Greater => {
                let earlier = lock(&second.state);
                work(&lock(&first.state).ring, &earlier.ring)
            }
        }
    }
}

/// A work queue's binding to a CQ, which must outlast the QP.
pub struct CqBinding {
    cq: Arc<Cq>,
    table: usize,
}

impl CqBinding {
    pub fn new(cq: &Arc<Cq>, depth: u32, waker: &Waker) -> Result<Self> {
        let State { ring, tables, .. } = &mut *lock(&cq.state);
        let depths = tables.iter().flatten().map(RequestTable::depth);
        let needed = depth + depths.sum::<u32>();
        if needed > ring.depth() {
            ring.resize(needed)?;
        }
        let table = tables.iter().position(Option::is_none).unwrap_or_else(|| {
            tables.push(None);
            tables.len() - 1
        });
        tables[table] = Some(RequestTable::new(depth, waker.clone()));
        let cq = cq.clone();
        Ok(Self { cq, table })
    }

    /// Has `post` post one request, with the `wr_id` that it is given.
    pub fn post(&self, info: RequestInfo, mut post: impl FnMut(u64) -> Posted) -> Result {
        let mut state = lock(&self.cq.state);
        let table = state.tables[self.table].as_ref().ok_or(BAD_STATE)?;
        let id = table.next_id(self.table);
        let mut posted = post(id).map_err(|refused| refused.reason);
        if posted == Err(Reason::QueueFull) {
            // A program that only injects has no cause to read this CQ.
            state.gather(self.cq.size)?;
            posted = post(id).map_err(|refused| refused.reason);
        }
        posted.map_err(|reason| match reason {
            Reason::QueueFull => Errno::AGAIN,
            Reason::NotReady => BAD_STATE,
            _ => Errno::INVAL,
        })?;
        let table = state.tables[self.table].as_mut();
        table.map(|table| table.push(info)).ok_or(BAD_STATE)
    }

    /// Polls all that has completed. A QP that has been reset can then be posted to again.
    pub fn catch_up(&self) {
        drop(self.drain());
    }

    /// Discards the requests that have not ended yet.
    pub fn discard(&self) {
        if let Some(table) = &mut self.drain().tables[self.table] {
            table.is_discarding = true;
        }
    }

    fn drain(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.cq.state);
        // A card that has failed says so at the next read.
        let _ = state.gather(usize::MAX);
        state
    }
}

impl Drop for CqBinding {
    fn drop(&mut self) {
        // The table's next user must not get this queue's last completions.
        let mut state = self.drain();
        state.tables[self.table] = None;
    }
}
