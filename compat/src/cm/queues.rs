//! The verbs objects that an id owns, which we make through libibverbs's own calls.
//!
//! As in the real library, each pointer in an id is null or live: the program must not destroy such
//! an object behind the id's back, nor pass us one that it has destroyed.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::ptr::null_mut;
use std::sync::Mutex;

use uhca::Group;

use super::id::Id;
use crate::boundary::{Errno, Object, Result, given};
use crate::process::{PerProcess, lock};
use crate::verbs::{self, abi::*};

static SHARED: PerProcess<Mutex<Option<Object<Shared, ()>>>> = PerProcess::new();

/// The context of every id, and the PD of those that are given none. Both last until exit.
#[derive(Clone, Copy)]
pub struct Shared {
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
}

impl Shared {
    pub fn get() -> Result<Self> {
        let mut shared = lock(SHARED.get());
        if let Some(shared) = &*shared {
            return Ok(shared.view());
        }
        let context = verbs::open_context()?;
        // SAFETY: the context is new.
        let pd = made(unsafe { verbs::ibv_alloc_pd(context) })?;
        Ok(shared.insert(Object::new(Self { context, pd }, ())).view())
    }
}

fn made<T>(object: *mut T) -> Result<*mut T> {
    match object.is_null() {
        true => Err(io::Error::last_os_error().into()),
        false => Ok(object),
    }
}

fn done(code: c_int) -> Result {
    Errno(code).unless(code == 0)
}

/// `chosen`, unless that is null.
fn or<T>(chosen: *mut T, usual: *mut T) -> *mut T {
    if chosen.is_null() { usual } else { chosen }
}

impl Id {
    pub fn qp(&self) -> Option<ibv_qp> {
        // SAFETY: the module's rule.
        unsafe { given(self.view().qp) }.ok().copied()
    }

    pub fn modify_qp(&self, (mut attributes, mask): (ibv_qp_attr, c_int)) -> Result {
        // SAFETY: the module's rule.
        done(unsafe { verbs::ibv_modify_qp(self.view().qp, &raw mut attributes, mask) })
    }

    pub fn attach_qp(&self, group: &Group) -> Result {
        let gid = verbs::address_of(&group.path, 0).grh.dgid;
        // SAFETY: the module's rule.
        done(unsafe { verbs::ibv_attach_mcast(self.view().qp, &gid, group.path.dlid.0) })
    }

    pub fn detach_qp(&self, group: &Group) {
        let gid = verbs::address_of(&group.path, 0).grh.dgid;
        // SAFETY: the module's rule.
        unsafe { verbs::ibv_detach_mcast(self.view().qp, &gid, group.path.dlid.0) };
    }

    /// `pd`, or for null the id's. It must be of the id's context.
    fn domain(&self, pd: *mut ibv_pd) -> Result<*mut ibv_pd> {
        let c = self.view();
        let pd = or(pd, c.pd);
        // SAFETY: the module's rule.
        Errno::INVAL.unless(unsafe { given(pd) }?.context == c.verbs)?;
        Ok(pd)
    }

    /// Makes the QP and any CQ that `wanted` lacks, and readies it for receives.
    pub fn create_qp(&self, pd: *mut ibv_pd, wanted: &mut ibv_qp_init_attr) -> Result {
        let (c, pd) = (self.view(), self.domain(pd)?);
        Errno::INVAL.unless(c.qp.is_null())?;
        let outcome = self.build_qp(pd, *wanted);
        *wanted = outcome.inspect_err(|_| self.destroy_qp())?;
        self.edit(|c| c.pd = pd);
        Ok(())
    }

    fn build_qp(&self, pd: *mut ibv_pd, mut wanted: ibv_qp_init_attr) -> Result<ibv_qp_init_attr> {
        if wanted.send_cq.is_null() {
            let (channel, cq) = self.create_cq(wanted.cap.max_send_wr)?;
            self.edit(|c| (c.send_cq_channel, c.send_cq) = (channel, cq));
            wanted.send_cq = cq;
        }
        if wanted.recv_cq.is_null() {
            let (channel, cq) = self.create_cq(wanted.cap.max_recv_wr)?;
            self.edit(|c| (c.recv_cq_channel, c.recv_cq) = (channel, cq));
            wanted.recv_cq = cq;
        }
        wanted.srq = or(wanted.srq, self.view().srq);
        // SAFETY: the module's rule.
        let qp = made(unsafe { verbs::ibv_create_qp(pd, &raw mut wanted) })?;
        self.edit(|c| c.qp = qp);
        match self.is_datagram() {
            true => self.make_qp_ready(&self.state())?,
            false => self.move_qp(&self.state(), &[IBV_QPS_INIT])?,
        }
        Ok(wanted)
    }

    /// Its context is the id, which `rdma_get_send_comp` checks.
    fn create_cq(&self, depth: u32) -> Result<(*mut ibv_comp_channel, *mut ibv_cq)> {
        let (context, depth) = (self.view().verbs, depth.max(1).try_into()?);
        // SAFETY: the module's rule, and the channel is new.
        unsafe {
            let channel = made(verbs::ibv_create_comp_channel(context))?;
            let cq = verbs::ibv_create_cq(context, depth, self.c().cast(), channel, 0);
            let cq = made(cq).inspect_err(|_| _ = verbs::ibv_destroy_comp_channel(channel))?;
            Ok((channel, cq))
        }
    }

    /// With the CQs that were made for it.
    pub fn destroy_qp(&self) {
        self.detach_all();
        // An event that another thread takes from now on finds no QP to move.
        let state = self.state();
        let c = self.view();
        self.edit(|c| {
            (c.qp, c.send_cq, c.recv_cq) = (null_mut(), null_mut(), null_mut());
            (c.send_cq_channel, c.recv_cq_channel) = (null_mut(), null_mut());
        });
        drop(state);
        // SAFETY: the module's rule, and the id has forgotten them. Null is refused.
        unsafe {
            verbs::ibv_destroy_qp(c.qp);
            verbs::ibv_destroy_cq(c.send_cq);
            verbs::ibv_destroy_cq(c.recv_cq);
            verbs::ibv_destroy_comp_channel(c.send_cq_channel);
            verbs::ibv_destroy_comp_channel(c.recv_cq_channel);
        }
    }

    pub fn create_srq(&self, pd: *mut ibv_pd, wanted: &mut ibv_srq_init_attr) -> Result {
        Errno::INVAL.unless(self.view().srq.is_null())?;
        // SAFETY: the module's rule.
        let srq = made(unsafe { verbs::ibv_create_srq(self.domain(pd)?, wanted) })?;
        self.edit(|c| c.srq = srq);
        Ok(())
    }

    /// One that a QP still uses is kept.
    pub fn destroy_srq(&self) -> Result {
        // SAFETY: the module's rule.
        done(unsafe { verbs::ibv_destroy_srq(self.view().srq) })?;
        self.edit(|c| c.srq = null_mut());
        Ok(())
    }
}

impl<C: Copy, T> Object<C, T> {
    /// The struct as it is now.
    pub(super) fn view(&self) -> C {
        // SAFETY: it is ours, and the program does not write it during a call.
        unsafe { self.c().read() }
    }

    /// `change` must do nothing but set fields.
    pub(super) fn edit<R>(&self, change: impl FnOnce(&mut C) -> R) -> R {
        // SAFETY: as above.
        change(unsafe { &mut *self.c() })
    }
}
