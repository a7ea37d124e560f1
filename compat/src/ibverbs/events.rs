//! Completion events and asynchronous events, from the driver's report until the program takes them.

use std::collections::HashMap;
use std::ffi::c_uint;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};

use uhca::{CqId, Qpn, SrqId};

use crate::boundary::{EventQueue, Result, Unacked};
use crate::sync::lock;

/// The object of an event, by the driver's name for it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    /// 0 for the whole device.
    Port(u8),
    Cq(CqId),
    Qp(Qpn),
    Srq(SrqId),
}

/// The object of an event, as in `ibv_async_event`'s `element`.
#[derive(Clone)]
pub enum Element {
    Port(u8),
    /// A CQ, a QP or an SRQ, by its address.
    Object(usize, Unacked),
}

/// The events of a context, or of a completion channel.
pub struct Events {
    objects: Mutex<HashMap<Source, Element>>,
    queue: EventQueue<Source, (Element, c_uint)>,
}

impl Events {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            objects: Mutex::default(),
            queue: EventQueue::new()?,
        }))
    }

    pub fn descriptor(&self) -> RawFd {
        self.queue.descriptor()
    }

    /// From now on, events of `source` are about `object`.
    pub fn register<C>(&self, source: Source, object: *mut C, count: &Unacked) {
        let element = Element::Object(object.expose_provenance(), count.clone());
        lock(&self.objects).insert(source, element);
    }

    /// The program gets no more events of `source`, not even those that are waiting.
    pub fn unregister(&self, source: Source) {
        lock(&self.objects).remove(&source);
        self.queue.remove_if(source, |_| true);
    }

    /// Adds an event, unless it is of an object that is not registered here.
    pub fn report(&self, source: Source, kind: c_uint) {
        let objects = lock(&self.objects);
        let element = match source {
            Source::Port(port) => Some(Element::Port(port)),
            _ => objects.get(&source).cloned(),
        };
        if let Some(element) = element {
            self.queue.push(source, (element, kind));
        }
    }

    /// Whether an event of `source` is waiting to be taken.
    pub fn has(&self, source: Source) -> bool {
        self.queue.count(source) > 0
    }

    /// The oldest event, whose object now stays until it is acknowledged.
    pub fn take(&self) -> Option<(Element, c_uint)> {
        self.queue.pop(|(element, kind)| {
            if let Element::Object(_, count) = &element {
                count.add();
            }
            (element, kind)
        })
    }
}
