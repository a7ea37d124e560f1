//! UD QPs that receive a multicast group.

use std::sync::Arc;

use uhca_fw_cmds::multicast::Member;
use uhca_ib_wire::Gid;

use super::shared_qp::SharedQp;
use crate::error::{Error, Result};
use crate::hca::Undo;

/// A QP's entry in the MCG for a group. Dropping it detaches the QP, which it keeps alive.
#[must_use = "the QP is detached when this is dropped"]
#[doc(alias = "ibv_detach_mcast")]
pub struct Attachment {
    mgid: Gid,
    _undo: Undo,
}

/// A UD QP that can be attached later.
#[derive(Clone)]
pub(crate) struct Attachable(pub(super) Arc<SharedQp>);

impl Attachable {
    pub fn attach(&self, mgid: Gid) -> Result<Attachment> {
        let (hca, qpn) = (self.0.hca(), self.0.qpc.number);
        hca.require(hca.firmware.limits.features.multicast, "multicast")?;
        if !mgid.is_multicast() {
            return Err(Error::NotMulticast { gid: mgid });
        }
        let (firmware, mut undo) = (hca.firmware.clone(), hca.firmware.undo());
        let member = Member {
            blocks_loopback: self.0.blocks_loopback,
            ..Member::new(qpn)
        };
        firmware.mcg.attach(mgid, member)?;
        undo.keep(self.clone());
        undo.push(move |_| firmware.mcg.detach(mgid, qpn));
        Ok(Attachment { mgid, _undo: undo })
    }
}

impl_debug!(Attachment, |it| format_args!("{}", it.mgid));
