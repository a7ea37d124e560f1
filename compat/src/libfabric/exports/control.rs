//! The calls that every class of object has: close, bind and control.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::UNSUPPORTED;
use super::arguments::status;
use super::handle::{Active, Class, Mc};
use crate::boundary::{Errno, Result, given, given_mut, put};
use crate::libfabric::abi::*;
use crate::libfabric::av::Av;
use crate::libfabric::connreq::ConnReq;
use crate::libfabric::cq::Cq;
use crate::libfabric::domain::{Domain, Fabric, Region};
use crate::libfabric::endpoint::Open;
use crate::libfabric::eq::{Eq, EqBinding};
use crate::libfabric::errors::{self, BAD_FLAGS};
use crate::libfabric::passive::{self, Passive};

/// The table of every object of ours. Its address tells them from another provider's.
pub static OPS: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close: Some(close),
    bind: Some(bind),
    control: Some(control),
    ops_open: UNSUPPORTED,
    tostr: UNSUPPORTED,
    ops_set: UNSUPPORTED,
};

unsafe extern "C" fn close(object: Handle) -> c_int {
    // SAFETY: a program uses nothing that it has closed.
    status(|| unsafe {
        match object.class()? {
            FI_CLASS_FABRIC => close_unused::<Fabric>(object),
            FI_CLASS_DOMAIN => close_unused::<Domain>(object),
            FI_CLASS_AV => close_unused::<Av>(object),
            FI_CLASS_EQ => close_unused::<Eq>(object),
            FI_CLASS_CQ => close_unused::<Cq>(object),
            FI_CLASS_MR => object.reclaim::<Region>().map(drop),
            FI_CLASS_EP => close_active(object),
            FI_CLASS_PEP => object.reclaim::<Arc<Passive>>().map(|it| it.close()),
            FI_CLASS_CONNREQ => reject(object, &[]),
            _ => object.reclaim::<Mc>().and_then(|it| it.0.leave(it.1)),
        }
    })
}

/// # Safety
///
/// As for [`Handle::reclaim`].
unsafe fn close_unused<T>(object: Handle) -> Result
where
    Arc<T>: Class,
{
    Errno::BUSY.unless(Arc::strong_count(object.get::<Arc<T>>()?) == 1)?;
    // SAFETY: the caller vouches for it.
    unsafe { object.reclaim::<Arc<T>>() }.map(drop)
}

/// # Safety
///
/// As for [`Handle::reclaim`].
unsafe fn close_active(object: Handle) -> Result {
    let closed = object.get::<Active>()?.endpoint.close()?;
    // SAFETY: the caller vouches for it.
    let active = unsafe { object.reclaim::<Active>() }?;
    if closed.has_accepted {
        // SAFETY: only one endpoint accepts a request, and `reject` then leaves it alone.
        unsafe { active.request.reclaim::<Arc<ConnReq>>() }?;
    }
    if let Some(cq) = closed.receive_cq {
        cq.keep_until_read(active);
    }
    Ok(())
}

/// # Safety
///
/// Nothing may use the handle after a success.
pub unsafe fn reject(request: Handle, data: &[u8]) -> Result {
    request.get::<Arc<ConnReq>>()?.reject(data)?;
    // SAFETY: the caller vouches for it, and no endpoint has accepted it.
    unsafe { request.reclaim::<Arc<ConnReq>>() }.map(drop)
}

pub fn with_endpoint<T>(object: Handle, work: impl FnOnce(&mut Open) -> Result<T>) -> Result<T> {
    object.get::<Active>()?.endpoint.with(work)
}

pub fn with_passive<T>(
    object: Handle,
    work: impl FnOnce(&mut passive::Open) -> Result<T>,
) -> Result<T> {
    object.get::<Arc<Passive>>()?.with(work)
}

extern "C" fn bind(object: Handle, to: Handle, flags: u64) -> c_int {
    status(|| {
        let class = object.class()?;
        errors::UNSUPPORTED.unless(class == FI_CLASS_EP || class == FI_CLASS_PEP)?;
        match (class, to.class()?) {
            (FI_CLASS_EP, FI_CLASS_CQ) => with_endpoint(object, |it| it.bind_cq(to.get()?, flags)),
            (FI_CLASS_EP, FI_CLASS_AV) => with_endpoint(object, |it| it.bind_av(to.get()?)),
            _ => {
                let (eq, owner) = (to.get::<Arc<Eq>>()?, object.event_fid()?);
                // A datagram endpoint may be given its EQ at any time before it joins a group.
                let bind = |events: &mut Option<EqBinding>| {
                    Errno::INVAL.unless(events.is_none())?;
                    *events = Some(EqBinding::new(eq, owner));
                    Ok(())
                };
                match object.get::<Arc<Passive>>() {
                    Ok(passive) => passive.with(|open| bind(&mut open.events)),
                    Err(_) => with_endpoint(object, |open| bind(&mut open.setup.events)),
                }
            }
        }
    })
}

unsafe extern "C" fn control(object: Handle, command: c_int, argument: *mut c_void) -> c_int {
    status(|| match (object.class()?, command) {
        (FI_CLASS_EP, FI_ENABLE) => with_endpoint(object, Open::enable),
        (FI_CLASS_EP, FI_GETOPSFLAG | FI_SETOPSFLAG) => with_endpoint(object, |open| {
            // SAFETY: these commands take flags.
            let flags = unsafe { given_mut(argument.cast::<u64>()) }?;
            let (defaults, allowed) = open.defaults(*flags)?;
            if command == FI_GETOPSFLAG {
                *flags = *defaults;
            } else {
                BAD_FLAGS.unless(*flags & !(allowed | FI_SEND | FI_RECV) == 0)?;
                *defaults = *flags & allowed;
            }
            Ok(())
        }),
        (FI_CLASS_PEP, FI_BACKLOG) => {
            // SAFETY: this command takes an `int`.
            let backlog = u32::try_from(*unsafe { given(argument.cast::<c_int>()) }?)?;
            with_passive(object, |open| open.set_backlog(backlog))
        }
        (class @ (FI_CLASS_CQ | FI_CLASS_EQ), FI_GETWAIT | FI_GETWAITOBJ) => {
            let descriptor = match class {
                FI_CLASS_CQ => object.get::<Arc<Cq>>()?.descriptor(),
                _ => object.get::<Arc<Eq>>()?.descriptor(),
            };
            let answer = match command {
                FI_GETWAIT => descriptor.ok_or(errors::NO_DATA)?,
                _ => descriptor.map_or(FI_WAIT_NONE, |_| FI_WAIT_FD) as c_int,
            };
            // SAFETY: these commands write an `int`.
            unsafe { put(argument.cast(), answer) }
        }
        _ => Err(errors::UNSUPPORTED),
    })
}
