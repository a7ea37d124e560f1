//! Queue pairs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_uint};
use std::sync::{Arc, Mutex};

use uhca::{Attachment, Gid, Lid, QpOptions, QpState, Qpn, Rc, Transport, Uc, Ud};

use super::abi::*;
use super::attributes;
use super::context::Context;
use super::cq::Cq;
use super::domain::Pd;
use super::notices::{Name, Unacknowledged};
use super::srq::Srq;
use crate::boundary::{Errno, Object, Result};
use crate::process::lock;

/// The smallest request has room for this much inline data, and programs count on it unasked.
const LEAST_INLINE_BYTES: u32 = 28;

pub type Qp = Object<ibv_qp, QpRecord>;

pub struct QpRecord {
    pub queues: Mutex<Queues>,
    /// What is added to the flags of every send.
    pub send_flags: c_uint,
    pub events: Unacknowledged,
    qpn: Qpn,
    pub cap: ibv_qp_cap,
    groups: Mutex<HashMap<(Gid, Lid), Attachment>>,
    /// In the order in which they are locked, and only once if they are the same.
    cqs: Vec<Arc<Cq>>,
    _srq: Option<Arc<Srq>>,
    _pd: Arc<Pd>,
}

#[repr(u8)] // A plain tag is quicker to test than a niche.
pub enum Queues {
    Rc(uhca::Qp<Rc>),
    Uc(uhca::Qp<Uc>),
    Ud(uhca::Qp<Ud>),
    /// While the program still has events of it to acknowledge.
    Destroyed,
}

/// Evaluates `$body` with the QP in `$queues`, whatever its transport.
macro_rules! on_any {
    ($queues:expr, $qp:ident => $body:expr) => {
        match $queues {
            Queues::Rc($qp) => $body,
            Queues::Uc($qp) => $body,
            Queues::Ud($qp) => $body,
            Queues::Destroyed => return Err(Errno::INVAL),
        }
    };
}
pub(super) use on_any;

/// What a QP is made of.
struct Parts {
    pd: Arc<Pd>,
    send_cq: Arc<Cq>,
    receive_cq: Arc<Cq>,
    srq: Option<Arc<Srq>>,
}

impl Parts {
    fn cqs(&self) -> Vec<Arc<Cq>> {
        let mut cqs = vec![self.send_cq.clone(), self.receive_cq.clone()];
        cqs.sort_by_key(Arc::as_ptr);
        cqs.dedup_by_key(|cq| Arc::as_ptr(cq));
        cqs
    }

    fn assemble<T: Transport>(&self, options: &QpOptions) -> Result<uhca::Qp<T>> {
        let cqs = self.cqs();
        let locked: Vec<_> = cqs.iter().map(|cq| lock(&cq.queue)).collect();
        let [send, receive] = [&self.send_cq, &self.receive_cq]
            .map(|cq| locked[usize::from(!Arc::ptr_eq(cq, &cqs[0]))].inner());
        let srq = self.srq.as_ref().map(|srq| lock(&srq.queue));
        Ok((self.pd).create_qp_in_reset(send, receive, srq.as_deref(), options)?)
    }
}

/// What a QP gets for `wanted`, which may ask for nothing of some kind.
fn granted(wanted: &ibv_qp_cap, has_srq: bool) -> ibv_qp_cap {
    let of_own_receives = |count: u32| if has_srq { 0 } else { count.max(1) };
    ibv_qp_cap {
        max_send_wr: wanted.max_send_wr.max(1),
        max_recv_wr: of_own_receives(wanted.max_recv_wr),
        max_send_sge: wanted.max_send_sge.max(1),
        max_recv_sge: of_own_receives(wanted.max_recv_sge),
        max_inline_data: wanted.max_inline_data.max(LEAST_INLINE_BYTES),
    }
}

impl Qp {
    /// Makes one, and leaves in `wanted` what it can hold.
    pub fn open(
        context: &Context,
        pd: *mut ibv_pd,
        wanted: &mut ibv_qp_init_attr,
    ) -> Result<*mut ibv_qp> {
        let assemble: fn(&Parts, &QpOptions) -> Result<Queues> = match wanted.qp_type {
            IBV_QPT_RC => |parts, options| parts.assemble(options).map(Queues::Rc),
            IBV_QPT_UC => |parts, options| parts.assemble(options).map(Queues::Uc),
            IBV_QPT_UD => |parts, options| parts.assemble(options).map(Queues::Ud),
            _ => return Err(Errno::OPNOTSUPP),
        };
        let parts = Parts {
            pd: context.hold(pd)?,
            send_cq: context.hold(wanted.send_cq)?,
            receive_cq: context.hold(wanted.recv_cq)?,
            srq: context.hold_any(wanted.srq)?,
        };
        let cap = granted(&wanted.cap, parts.srq.is_some());
        // Its real port comes with its first change of state. Any that runs InfiniBand will do here.
        let mut ports = 1..=context.device.info().ports;
        let port = ports.find(|&port| context.device.pkeys(port).is_ok());
        let options = QpOptions::default()
            .port(port.unwrap_or(1))
            .send_depth(cap.max_send_wr)
            .receive_depth(cap.max_recv_wr)
            .send_segments(cap.max_send_sge)
            .receive_segments(cap.max_recv_sge)
            .inline_bytes(cap.max_inline_data)
            .notify_on_reset(false);
        let queues = assemble(&parts, &options)?;
        let qpn = on_any!(&queues, qp => qp.qpn());
        wanted.cap = cap;

        let c = ibv_qp {
            context: context.handle(),
            qp_context: wanted.qp_context,
            pd,
            send_cq: wanted.send_cq,
            recv_cq: wanted.recv_cq,
            srq: wanted.srq,
            qp_num: qpn.get(),
            state: IBV_QPS_RESET,
            qp_type: wanted.qp_type,
            ..Default::default()
        };
        let record = QpRecord {
            queues: Mutex::new(queues),
            send_flags: match wanted.sq_sig_all {
                0 => 0,
                _ => IBV_SEND_SIGNALED,
            },
            events: Unacknowledged::default(),
            qpn,
            cap,
            groups: Mutex::default(),
            cqs: parts.cqs(),
            _srq: parts.srq,
            _pd: parts.pd,
        };
        let qp = context.adopt(c, record);
        context.notices.watch(Name::Qp(qpn), qp.c(), &qp.events);
        Ok(qp.c())
    }

    pub fn close(context: &Context, c: *mut ibv_qp) -> Result {
        let is_attached = |qp: Arc<Self>| !lock(&qp.groups).is_empty();
        Errno::BUSY.unless(!is_attached(context.hold(c)?))?;
        let qp: Arc<Self> = context.release(c)?;
        context.notices.forget(Name::Qp(qp.qpn));
        let mut queues = lock(&qp.queues);
        qp.without_trace(|| *queues = Queues::Destroyed);
        drop(queues);
        qp.events.await_none();
        Ok(())
    }
}

impl QpRecord {
    /// Runs `stop`, which resets or destroys the QP. No poll sees what the driver then hands back.
    fn without_trace<R>(&self, stop: impl FnOnce() -> R) -> R {
        let cqs: Vec<_> = self.cqs.iter().map(|cq| lock(&cq.queue)).collect();
        let stopped = stop();
        cqs.into_iter().for_each(|mut cq| cq.purge(self.qpn));
        stopped
    }

    pub fn modify(&self, given: &ibv_qp_attr, mask: c_int) -> Result {
        let mut queues = lock(&self.queues);
        let is_datagram = matches!(*queues, Queues::Ud(_));
        let now = || Ok(on_any!(&*queues, qp => qp.query()?));
        let (to, new) = attributes::change(given, mask, is_datagram, now)?;
        let mut modify = || on_any!(&mut *queues, qp => qp.modify(to, &new).map_err(Errno::from));
        // A reset that has attributes is refused, and must leave the completions alone.
        if to == QpState::Reset && new == Default::default() {
            self.without_trace(modify)
        } else {
            modify()
        }
    }

    pub fn query(&self) -> Result<ibv_qp_attr> {
        let (state, set) = on_any!(&*lock(&self.queues), qp => qp.query()?);
        Ok(attributes::describe(state, &set, self.cap))
    }

    /// As in Linux, to attach twice is to attach once.
    pub fn attach(&self, mgid: Gid, mlid: Lid) -> Result {
        let Queues::Ud(qp) = &*lock(&self.queues) else {
            return Err(Errno::INVAL);
        };
        Errno::INVAL.unless(mlid.is_multicast())?;
        if let Entry::Vacant(place) = lock(&self.groups).entry((mgid, mlid)) {
            let _ = place.insert(qp.attach(mgid)?);
        }
        Ok(())
    }

    pub fn detach(&self, mgid: Gid, mlid: Lid) -> Result {
        let attachment = lock(&self.groups).remove(&(mgid, mlid));
        attachment.map(drop).ok_or(Errno::INVAL)
    }
}
