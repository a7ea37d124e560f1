//! Type 2 memory windows: a key to part of a region, which one QP's peer may use.

use uhca_fw_cmds::context::{Mpt, QpContext, Rights};
use uhca_fw_cmds::cqe::Syndrome;
use uhca_fw_cmds::mlx4::BindSegment;

use super::memory::{Binding, Memory, Region};

impl Memory {
    /// Binds a free window to a region of the same domain, for the QP that asks.
    pub fn bind(&mut self, qp: &QpContext, bind: &BindSegment) -> Result<(), Syndrome> {
        let (parent_field, field) = (Mpt::key_field(bind.lkey), Mpt::key_field(bind.rkey));
        let (parent_index, index) = (parent_field & self.region_mask, field & self.region_mask);
        let (Some(parent), Some(window)) =
            (self.regions.get(&parent_index), self.regions.get(&index))
        else {
            return Err(Syndrome::WINDOW_BIND);
        };
        let offset = parent
            .offset_of(bind.address, bind.bytes)
            .ok_or(Syndrome::WINDOW_BIND)?;
        let rights = parent.mpt.rights;
        let may_bind = parent.mpt.key == parent_field
            && rights.bind
            && (rights.local_write || !(bind.remote_write || bind.atomic));
        // Only the tag of a window's key is the host's to choose.
        let is_free = !window.mpt.region
            && window.binding.is_none()
            && Mpt::request_key(window.mpt.key ^ field) <= Mpt::MAX_TAG;
        if !(bind.type_2 && may_bind && is_free && parent.mpt.pd == qp.pd && window.mpt.pd == qp.pd)
        {
            return Err(Syndrome::WINDOW_BIND);
        }
        let BindSegment {
            remote_read,
            remote_write,
            atomic,
            ..
        } = *bind;
        let mpt = Mpt {
            key: field,
            start: if bind.zero_based { 0 } else { bind.address },
            length: bind.bytes,
            rights: Rights {
                remote_read,
                remote_write,
                atomic,
                ..Default::default()
            },
            ..window.mpt
        };
        let binding = Some(Binding {
            qpn: qp.number,
            parent: parent_index,
        });
        let bound = Region {
            mpt,
            pages: parent.pages,
            first_byte: offset,
            binding,
            windows: 0,
            queues: 0,
        };
        self.recent_data.forget();
        self.regions.insert(index, bound);
        self.regions
            .entry(parent_index)
            .and_modify(|parent| parent.windows += 1);
        Ok(())
    }

    /// Frees the window with `key`. A peer may free only those bound for the QP that it talks to.
    pub fn invalidate(&mut self, qp: &QpContext, key: u32, by_peer: bool) -> Result<(), Syndrome> {
        let field = Mpt::key_field(key);
        let index = field & self.region_mask;
        let allowed = self
            .regions
            .get(&index)
            .is_some_and(|Region { mpt, binding, .. }| {
                !mpt.region
                    && mpt.key == field
                    && mpt.pd == qp.pd
                    && (!by_peer || binding.is_some_and(|binding| binding.qpn == qp.number))
            });
        allowed
            .then(|| self.unbind(index))
            .ok_or(Syndrome::WINDOW_BIND)
    }

    pub(super) fn unbind(&mut self, index: u32) {
        self.recent_data.forget();
        let Some(window) = self.regions.get_mut(&index) else {
            return;
        };
        if let Some(Binding { parent, .. }) = window.binding.take() {
            window.mpt.rights = Rights::default();
            self.regions
                .entry(parent)
                .and_modify(|parent| parent.windows -= 1);
        }
    }
}
