//! An open device, which owns all that is made on it.

use std::fs::File;
use std::sync::Arc;

use uhca::{Device, Event, Inbox};

use super::abi::*;
use super::domain::Mw;
use super::notices::{Name, Notices};
use crate::boundary::{HandleTable, Object, Result};
use crate::process;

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
    pub objects: HandleTable,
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
            objects: HandleTable::default(),
            notices,
            file: File::open("/dev/null")?,
            _events: events,
            device,
        })
    }
}

impl Drop for Session {
    /// The card does not give up a region while a window is bound to it.
    fn drop(&mut self) {
        self.objects.remove_all::<Mw>();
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
