//! Queue pairs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_uint};
use std::sync::{Arc, Mutex};

use uhca::{
    Attachment, Device, Gid, Lid, QpOptions, QpState, Qpn, Rc, ReceiveBatch, Transport, Uc, Ud,
};

use super::abi::*;
use super::attributes;
use super::context::Context;
use super::cq::Cq;
use super::domain::Pd;
use super::events::Source;
use super::srq::Srq;
use super::wr_list::WrList;
use crate::boundary::{Errno, Object, Result, Spinlock, Unacked, optional};
use crate::process::Card;
use crate::sync::{QueueLock, lock};

pub type Qp = Object<ibv_qp, QpInner>;

pub struct QpInner {
    pub queues: QueueLock<Queues>,
    /// Flags that are added to every send: `IBV_SEND_SIGNALED`, for `sq_sig_all`.
    pub send_flags: c_uint,
    pub qp_type: c_uint,
    pub is_mthca: bool,
    pub card: &'static Card,
    pub unacked: Unacked,
    qpn: Qpn,
    pub cap: ibv_qp_cap,
    pub wr_list: Spinlock<WrList>,
    groups: Mutex<HashMap<(Gid, Lid), Attachment>>,
    /// The send and receive CQs in locking order, once if they are the same.
    cqs: Vec<Arc<Cq>>,
    _srq: Option<Arc<Srq>>,
    _pd: Arc<Pd>,
}

#[repr(u8)] // A plain tag is quicker to test than a niche.
pub enum Queues {
    Rc(uhca::Qp<Rc>),
    Uc(uhca::Qp<Uc>),
    Ud(uhca::Qp<Ud>),
    /// The program has yet to acknowledge events of the destroyed QP.
    Destroyed,
}

/// Evaluates `$body` with the QP in `$queues`, whatever its transport. If it is destroyed, this
/// returns with `EINVAL`.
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

impl Queues {
    #[inline(always)]
    pub fn receive_batch(&mut self) -> Result<ReceiveBatch<'_>> {
        Ok(on_any!(self, qp => qp.receive_batch()))
    }
}

/// The objects that a QP is created on.
struct Resources {
    device: Device,
    pd: Arc<Pd>,
    send_cq: Arc<Cq>,
    receive_cq: Arc<Cq>,
    srq: Option<Arc<Srq>>,
}

impl Resources {
    fn is_mthca(&self) -> bool {
        match self.device.family() {
            uhca::Family::Mthca => true,
            uhca::Family::Mlx4 => false,
        }
    }

    fn cqs(&self) -> Vec<Arc<Cq>> {
        let mut cqs = vec![self.send_cq.clone(), self.receive_cq.clone()];
        cqs.sort_by_key(Arc::as_ptr);
        cqs.dedup_by_key(|cq| Arc::as_ptr(cq));
        cqs
    }

    /// Makes the queues with at least `cap`, which then says what they hold.
    fn create<T: Transport>(
        &self,
        options: QpOptions,
        cap: &mut ibv_qp_cap,
    ) -> Result<uhca::Qp<T>> {
        // libmthca cannot make a QP that has neither queue.
        Errno::INVAL.unless(!self.is_mthca() || cap.max_send_wr | cap.max_recv_wr != 0)?;
        let of_own_receives = |count: u32| if self.srq.is_some() { 0 } else { count };
        let options = options
            .send_depth(cap.max_send_wr.max(1))
            .receive_depth(of_own_receives(cap.max_recv_wr).max(1))
            .max_send_sge(cap.max_send_sge.max(1))
            .max_recv_sge(of_own_receives(cap.max_recv_sge).max(1))
            .inline_bytes(cap.max_inline_data);
        let options = self.device.round_up::<T>(&options);

        let cqs = self.cqs();
        let locked: Vec<_> = cqs.iter().map(|cq| cq.queue.lock()).collect();
        let [send, receive] = [&self.send_cq, &self.receive_cq]
            .map(|cq| locked[usize::from(!Arc::ptr_eq(cq, &cqs[0]))].inner());
        let srq = self.srq.as_ref().map(|srq| srq.queue.lock());
        let qp = (self.pd).create_qp_in_reset(send, receive, srq.as_deref(), &options)?;
        *cap = ibv_qp_cap {
            max_send_wr: options.send_depth,
            max_recv_wr: of_own_receives(options.receive_depth),
            max_send_sge: options.max_send_sge,
            max_recv_sge: of_own_receives(options.max_recv_sge),
            max_inline_data: options.inline_bytes,
        };
        Ok(qp)
    }
}

impl Qp {
    /// Creates a QP with the `ibv_wr_*` operations in `calls`, and writes its capacities to `wanted`.
    pub fn create(
        context: &Context,
        wanted: &mut ibv_qp_init_attr_ex,
        calls: ibv_qp,
    ) -> Result<*mut ibv_qp> {
        let flags = match wanted.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS {
            0 => 0,
            _ => wanted.create_flags,
        };
        Errno::OPNOTSUPP.unless(flags & !IBV_QP_CREATE_BLOCK_SELF_MCAST_LB == 0)?;
        let resources = Resources {
            device: context.device.clone(),
            pd: context.objects.find(wanted.pd)?,
            send_cq: context.objects.find(wanted.send_cq)?,
            receive_cq: context.objects.find(wanted.recv_cq)?,
            srq: optional(wanted.srq, |c| context.objects.find(c))?,
        };
        // The real port comes with the first change of state. Any InfiniBand port will do here.
        let mut ports = 1..=context.device.info().ports;
        let port = ports.find(|&port| context.device.pkeys(port).is_ok());
        let options = QpOptions::default()
            .port(port.unwrap_or(1))
            .block_loopback(flags != 0)
            .notify_on_reset(false);
        let queues = match wanted.qp_type {
            IBV_QPT_RC => Queues::Rc(resources.create(options, &mut wanted.cap)?),
            IBV_QPT_UC => Queues::Uc(resources.create(options, &mut wanted.cap)?),
            IBV_QPT_UD => Queues::Ud(resources.create(options, &mut wanted.cap)?),
            _ => return Err(Errno::OPNOTSUPP),
        };
        let qpn = on_any!(&queues, qp => qp.qpn());

        let c = ibv_qp {
            context: context.handle(),
            qp_context: wanted.qp_context,
            pd: wanted.pd,
            send_cq: wanted.send_cq,
            recv_cq: wanted.recv_cq,
            srq: wanted.srq,
            qp_num: qpn.get(),
            state: IBV_QPS_RESET,
            qp_type: wanted.qp_type,
            ..calls
        };
        let wr_list = calls.wr_start.map(|_| WrList::new(&wanted.cap));
        let object = QpInner {
            queues: QueueLock::new(queues),
            send_flags: match wanted.sq_sig_all {
                0 => 0,
                _ => IBV_SEND_SIGNALED,
            },
            qp_type: wanted.qp_type,
            is_mthca: resources.is_mthca(),
            card: context.card,
            unacked: Unacked::default(),
            qpn,
            cap: wanted.cap,
            wr_list: Spinlock::new(wr_list.unwrap_or_default()),
            groups: Mutex::default(),
            cqs: resources.cqs(),
            _srq: resources.srq,
            _pd: resources.pd,
        };
        let qp = context.objects.insert(c, object);
        (context.events).register(Source::Qp(qpn), qp.c(), &qp.unacked);
        Ok(qp.c())
    }

    pub fn destroy(context: &Context, c: *mut ibv_qp) -> Result {
        let is_attached = |qp: Arc<Self>| !lock(&qp.groups).is_empty();
        Errno::BUSY.unless(!is_attached(context.objects.find(c)?))?;
        let qp: Arc<Self> = context.objects.remove_unused(c)?;
        context.events.unregister(Source::Qp(qp.qpn));
        let mut queues = qp.queues.lock();
        qp.purging_cqs(|| *queues = Queues::Destroyed);
        drop(queues);
        qp.unacked.wait();
        Ok(())
    }
}

impl QpInner {
    /// Runs `stop`, which resets or destroys the QP. No poll sees what the driver then hands back.
    fn purging_cqs<R>(&self, stop: impl FnOnce() -> R) -> R {
        let cqs: Vec<_> = self.cqs.iter().map(|cq| cq.queue.lock()).collect();
        let stopped = stop();
        cqs.into_iter().for_each(|mut cq| cq.purge(self.qpn));
        stopped
    }

    pub fn modify(&self, given: &ibv_qp_attr, mask: c_int) -> Result {
        let mut queues = self.queues.lock();
        let is_datagram = matches!(*queues, Queues::Ud(_));
        let now = || Ok(on_any!(&*queues, qp => qp.query()?));
        let (to, new) = attributes::change(given, mask, is_datagram, now)?;
        let mut modify = || on_any!(&mut *queues, qp => qp.modify(to, &new).map_err(Errno::from));
        // A reset that has attributes is refused, and must leave the completions alone.
        if to == QpState::Reset && new == Default::default() {
            self.purging_cqs(modify)
        } else {
            modify()
        }
    }

    pub fn query(&self) -> Result<ibv_qp_attr> {
        let (state, set) = on_any!(&*self.queues.lock(), qp => qp.query()?);
        let set = attributes::as_queried(state, set);
        Ok(attributes::qp_attr_of(state, &set, self.cap))
    }

    /// As in Linux, to attach twice is to attach once.
    pub fn attach(&self, mgid: Gid, mlid: Lid) -> Result {
        let Queues::Ud(qp) = &*self.queues.lock() else {
            return Err(Errno::INVAL);
        };
        Errno::INVAL.unless(mlid.is_multicast())?;
        if let Entry::Vacant(slot) = lock(&self.groups).entry((mgid, mlid)) {
            let _ = slot.insert(qp.attach(mgid)?);
        }
        Ok(())
    }

    pub fn detach(&self, mgid: Gid, mlid: Lid) -> Result {
        let attachment = lock(&self.groups).remove(&(mgid, mlid));
        attachment.map(drop).ok_or(Errno::INVAL)
    }
}
