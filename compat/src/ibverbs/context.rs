//! An open device, which owns all that is made on it.

use std::any::Any;
use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Mutex};

use uhca::{Device, Event, Inbox};

use super::abi::*;
use super::domain::Mw;
use super::notices::{Name, Notices};
use crate::boundary::{Errno, Object, Result};
use crate::process::{self, lock};

pub type Context = Object<verbs_context, Session>;

impl Context {
    /// How far into it the struct lies that programs know.
    pub const HANDLE_OFFSET: usize = std::mem::offset_of!(verbs_context, context);

    /// What the program calls it.
    pub fn handle(&self) -> *mut ibv_context {
        self.c().wrapping_byte_add(Self::HANDLE_OFFSET).cast()
    }
}

pub struct Session {
    /// By address. Each holds its parents, so one that is held more than once is in use. Closing
    /// the context destroys those that are left, as Linux does.
    objects: Mutex<HashMap<usize, Arc<dyn Any + Send + Sync>>>,
    pub notices: Arc<Notices>,
    /// Its `cmd_fd`, which takes no commands. A program may still copy it or ask about it.
    pub file: File,
    _events: Inbox<Event>,
    pub device: Device,
}

impl Session {
    pub fn open() -> Result<Self> {
        let device = process::device()?;
        let (events, notices) = (device.events()?, Notices::new()?);
        let reported = notices.clone();
        events.divert(move |event| report(&reported, event));
        Ok(Self {
            objects: Mutex::default(),
            notices,
            file: File::open("/dev/null")?,
            _events: events,
            device,
        })
    }

    /// Keeps a new object until it is [released](Self::release).
    pub fn adopt<C: 'static, T: Send + Sync + 'static>(&self, c: C, state: T) -> Arc<Object<C, T>> {
        let object = Arc::new(Object::new(c, state));
        lock(&self.objects).insert(object.c().addr(), object.clone());
        object
    }

    /// A hold on an object, which is in use meanwhile. `EINVAL` unless it is this context's.
    pub fn hold<C: 'static, T: Send + Sync + 'static>(
        &self,
        c: *mut C,
    ) -> Result<Arc<Object<C, T>>> {
        let found = lock(&self.objects).get(&c.addr()).cloned();
        (found.and_then(|object| object.downcast().ok())).ok_or(Errno::INVAL)
    }

    /// As [`Session::hold`], where null stands for none.
    pub fn hold_any<C: 'static, T: Send + Sync + 'static>(
        &self,
        c: *mut C,
    ) -> Result<Option<Arc<Object<C, T>>>> {
        (!c.is_null()).then(|| self.hold(c)).transpose()
    }

    /// The only hold on an object, or `EBUSY` if it is in use.
    pub fn release<C: 'static, T: Send + Sync + 'static>(
        &self,
        c: *mut C,
    ) -> Result<Arc<Object<C, T>>> {
        let object = self.hold(c)?;
        let mut objects = lock(&self.objects);
        Errno::BUSY.unless(Arc::strong_count(&object) == 2)?;
        objects.remove(&c.addr());
        Ok(object)
    }
}

impl Drop for Session {
    /// The card does not give up a region while a window is bound to it.
    fn drop(&mut self) {
        lock(&self.objects).retain(|_, object| !object.is::<Mw>());
    }
}

fn report(notices: &Notices, event: Event) {
    let (kind, name) = match event {
        Event::PortActive(port) => (IBV_EVENT_PORT_ACTIVE, Name::Port(port)),
        Event::PortDown(port) => (IBV_EVENT_PORT_ERR, Name::Port(port)),
        Event::LidChanged(port) => (IBV_EVENT_LID_CHANGE, Name::Port(port)),
        Event::GidChanged(port) => (IBV_EVENT_GID_CHANGE, Name::Port(port)),
        Event::PkeysChanged(port) => (IBV_EVENT_PKEY_CHANGE, Name::Port(port)),
        Event::ManagerChanged(port) => (IBV_EVENT_SM_CHANGE, Name::Port(port)),
        Event::Reregister(port) => (IBV_EVENT_CLIENT_REREGISTER, Name::Port(port)),
        Event::DeviceFatal => (IBV_EVENT_DEVICE_FATAL, Name::Port(0)),
        Event::Established(qpn) => (IBV_EVENT_COMM_EST, Name::Qp(qpn)),
        Event::Drained(qpn) => (IBV_EVENT_SQ_DRAINED, Name::Qp(qpn)),
        Event::QpFatal(qpn) => (IBV_EVENT_QP_FATAL, Name::Qp(qpn)),
        Event::InvalidRequest(qpn) => (IBV_EVENT_QP_REQ_ERR, Name::Qp(qpn)),
        Event::AccessViolation(qpn) => (IBV_EVENT_QP_ACCESS_ERR, Name::Qp(qpn)),
        Event::LastWqeReached(qpn) => (IBV_EVENT_QP_LAST_WQE_REACHED, Name::Qp(qpn)),
        Event::SrqLimit(srq) => (IBV_EVENT_SRQ_LIMIT_REACHED, Name::Srq(srq)),
        Event::SrqFatal(srq) => (IBV_EVENT_SRQ_ERR, Name::Srq(srq)),
        Event::CqError(cq) => (IBV_EVENT_CQ_ERR, Name::Cq(cq)),
        _ => return,
    };
    notices.report(name, kind);
}
