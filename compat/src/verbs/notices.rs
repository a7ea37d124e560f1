//! Completion events and asynchronous events, from the driver's report to the program's
//! acknowledgement.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_uint;
use std::os::fd::RawFd;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use uhca::{CqId, Qpn, SrqId};

use crate::boundary::{Mailbox, Result};
use crate::process::lock;

/// What the driver calls the subject of an event.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Name {
    /// 0 for the whole device.
    Port(u8),
    Cq(CqId),
    Qp(Qpn),
    Srq(SrqId),
}

/// What the program calls it.
#[derive(Clone)]
pub enum Subject {
    Port(u8),
    /// With its address.
    Object(usize, Unacknowledged),
}

/// The events of a context, or of a completion channel.
pub struct Notices {
    watched: Mutex<Watched>,
    /// It may hold events of forgotten objects, but never at its front.
    mailbox: Mailbox<Notice>,
}

type Notice = (Name, Subject, c_uint);

#[derive(Default)]
struct Watched {
    objects: HashMap<Name, Subject>,
    /// How many have gone since the mailbox was last swept of their events.
    forgotten: usize,
}

impl Watched {
    /// Whether the object is still there. Another may have its name by now.
    fn has(&self, (name, subject, _): &Notice) -> bool {
        match (subject, self.objects.get(name)) {
            (Subject::Object(_, then), Some(Subject::Object(_, now))) => {
                Arc::ptr_eq(&then.0, &now.0)
            }
            (subject, _) => matches!(subject, Subject::Port(_)),
        }
    }

    /// Drops stale events from the front, and the rest only so often that each object's share of
    /// the work is constant.
    fn sweep(&mut self, notices: &mut VecDeque<Notice>) {
        if self.forgotten > notices.len() / 2 {
            notices.retain(|notice| self.has(notice));
            self.forgotten = 0;
        }
        while notices.front().is_some_and(|notice| !self.has(notice)) {
            notices.pop_front();
        }
    }
}

impl Notices {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            watched: Mutex::default(),
            mailbox: Mailbox::new()?,
        }))
    }

    pub fn descriptor(&self) -> RawFd {
        self.mailbox.descriptor()
    }

    /// From now on, events of `name` are about `object`.
    pub fn watch<C>(&self, name: Name, object: *mut C, count: &Unacknowledged) {
        let subject = Subject::Object(object.expose_provenance(), count.clone());
        lock(&self.watched).objects.insert(name, subject);
    }

    /// The program gets no more events of `name`, not even those that are waiting.
    pub fn forget(&self, name: Name) {
        let mut watched = lock(&self.watched);
        watched.objects.remove(&name);
        watched.forgotten += 1;
        self.mailbox.change(|notices| watched.sweep(notices));
    }

    /// Adds an event, unless it is of an object that is not watched here.
    pub fn report(&self, name: Name, kind: c_uint) {
        let watched = lock(&self.watched);
        let subject = match name {
            Name::Port(port) => Some(Subject::Port(port)),
            _ => watched.objects.get(&name).cloned(),
        };
        if let Some(subject) = subject {
            (self.mailbox).change(|notices| notices.push_back((name, subject, kind)));
        }
    }

    /// The oldest event, whose object now stays until it is acknowledged.
    pub fn take(&self) -> Option<(Subject, c_uint)> {
        let mut watched = lock(&self.watched);
        self.mailbox.change(|notices| {
            let (_, subject, kind) = notices.pop_front()?;
            watched.sweep(notices);
            if let Subject::Object(_, Unacknowledged(count)) = &subject {
                *lock(&count.0) += 1;
            }
            Some((subject, kind))
        })
    }
}

/// How many events of an object the program has taken and not acknowledged.
#[derive(Clone, Default)]
pub struct Unacknowledged(Arc<(Mutex<u64>, Condvar)>);

impl Unacknowledged {
    /// It takes a clone, since the object may be gone as soon as the count is 0.
    pub fn acknowledge(self, events: u64) {
        let (count, lowered) = &*self.0;
        let mut count = lock(count);
        *count = count.saturating_sub(events);
        lowered.notify_all();
    }

    pub fn await_none(&self) {
        let (count, lowered) = &*self.0;
        let none = lowered.wait_while(lock(count), |count| *count > 0);
        drop(none.unwrap_or_else(PoisonError::into_inner));
    }
}
