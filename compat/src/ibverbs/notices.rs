//! Completion events and asynchronous events, from the driver's report to the program's
//! acknowledgement.

use std::collections::HashMap;
use std::ffi::c_uint;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};

use uhca::{CqId, Qpn, SrqId};

use crate::boundary::{Mailbox, Result, Unacked};
use crate::sync::lock;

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
    Object(usize, Unacked),
}

/// The events of a context, or of a completion channel.
pub struct Notices {
    objects: Mutex<HashMap<Name, Subject>>,
    mailbox: Mailbox<Name, (Subject, c_uint)>,
}

impl Notices {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            objects: Mutex::default(),
            mailbox: Mailbox::new()?,
        }))
    }

    pub fn descriptor(&self) -> RawFd {
        self.mailbox.descriptor()
    }

    /// From now on, events of `name` are about `object`.
    pub fn watch<C>(&self, name: Name, object: *mut C, count: &Unacked) {
        let subject = Subject::Object(object.expose_provenance(), count.clone());
        lock(&self.objects).insert(name, subject);
    }

    /// The program gets no more events of `name`, not even those that are waiting.
    pub fn forget(&self, name: Name) {
        lock(&self.objects).remove(&name);
        self.mailbox.withdraw(name, |_| true);
    }

    /// Adds an event, unless it is of an object that is not watched here.
    pub fn report(&self, name: Name, kind: c_uint) {
        let objects = lock(&self.objects);
        let subject = match name {
            Name::Port(port) => Some(Subject::Port(port)),
            _ => objects.get(&name).cloned(),
        };
        if let Some(subject) = subject {
            self.mailbox.push(name, (subject, kind));
        }
    }

    /// Whether an event of `name` is waiting to be taken.
    pub fn has(&self, name: Name) -> bool {
        self.mailbox.count(name) > 0
    }

    /// The oldest event, whose object now stays until it is acknowledged.
    pub fn take(&self) -> Option<(Subject, c_uint)> {
        self.mailbox.pop(|(subject, kind)| {
            if let Subject::Object(_, count) = &subject {
                count.add();
            }
            (subject, kind)
        })
    }
}
