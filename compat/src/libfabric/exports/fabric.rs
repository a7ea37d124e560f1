//! `fi_fabric`, and the calls on a fabric.

use std::ffi::c_int;
use std::sync::Arc;

use super::arguments::status;
use super::handle::{Class, make};
use super::{PROVIDER, UNSUPPORTED, cm, domain, eq, info};
use crate::boundary::{Errno, list};
use crate::libfabric::abi::*;
use crate::libfabric::cq::Cq;
use crate::libfabric::domain::Fabric;
use crate::libfabric::eq::Eq;
use crate::libfabric::errors::NO_DATA;

static OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: Some(domain::open),
    passive_ep: Some(cm::open_passive),
    eq_open: Some(eq::open),
    wait_open: UNSUPPORTED,
    trywait: Some(try_wait),
    domain2: UNSUPPORTED,
};

pub unsafe extern "C" fn open(
    attributes: Option<&fi_fabric_attr>,
    out: Out<Handle>,
    context: usize,
) -> c_int {
    make(out, || {
        let attributes = attributes.ok_or(Errno::INVAL)?;
        // SAFETY: the name is a string.
        unsafe { info::require_name(attributes.name, PROVIDER.to_bytes()) }.or(Err(NO_DATA))?;
        let head = fid_fabric {
            fid: Arc::<Fabric>::fid(context),
            ops: Some(&OPS),
            api_version: attributes.api_version,
        };
        Ok(Handle::new(head, Fabric::open(attributes.api_version)?))
    })
}

unsafe extern "C" fn try_wait(_fabric: Handle, queues: *const Handle, count: c_int) -> c_int {
    status(|| {
        // SAFETY: there are that many.
        let queues = unsafe { list(queues, count) }?;
        queues.iter().try_for_each(|queue| match queue.class()? {
            FI_CLASS_CQ => queue.get::<Arc<Cq>>()?.try_wait(),
            _ => queue.get::<Arc<Eq>>()?.try_wait(),
        })
    })
}
