//! Type 2 memory windows.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use uhca_fw_cmds::Layout;
use uhca_fw_cmds::context::Mpt;
use uhca_fw_cmds::mlx4::{BindSegment, InvalidateSegment};
use uhca_fw_cmds::wqe::SendOpcode;

use super::pd::Region;
use crate::firmware::Undo;
use crate::{
    Access, Batch, Connected, Mr, Operation, Rc, Reason, Refused, Remote, Request, Result, Source,
};

/// A memory window: a key to part of one region, that the peer of one QP may use for a while.
///
/// [`Batch::bind`] opens it without a firmware command. It closes by [`Batch::invalidate`], by the
/// peer's [`Batch::send_invalidating`], or when dropped. It keeps its region registered.
pub struct Mw {
    _undo: Undo,
    key: u32,
    region: Arc<Region>,
}

impl Mw {
    /// Its key, with the tag of `key`.
    fn tagged(&self, key: u32) -> u32 {
        self.key & !Mpt::MAX_TAG | key & Mpt::MAX_TAG
    }
}

impl Mr {
    /// Makes a closed window onto this region. It can grant rights that the region itself does not.
    ///
    /// Only some ConnectX firmware has windows: see [`Limits::windows`](crate::Limits::windows).
    pub fn create_window(&self) -> Result<Mw> {
        let (region, pd) = (self.0.clone(), &self.0.pd);
        pd.hca()
            .require(pd.hca().info.limits.windows, "type 2 memory windows")?;
        let mut undo = pd.undo();
        let key = pd.hca().firmware.create_window(pd.number(), &mut undo)?;
        Ok(Mw {
            _undo: undo,
            key,
            region,
        })
    }
}

impl<T: Connected> Batch<'_, T> {
    /// Adds a request that opens a closed `window` onto `range` of its region, for this QP's peer.
    ///
    /// Returns what to tell the peer, which has a new key each time. The requests after it wait for
    /// it, so the same batch can do the telling.
    pub fn bind(
        &mut self,
        window: &mut Mw,
        range: Range<usize>,
        access: Access,
        request: impl Into<Request>,
    ) -> Result<Remote, Refused> {
        let rkey = window.tagged(window.key.wrapping_add(1));
        let address = window.region.address.wrapping_add(range.start as u64);
        let segment = BindSegment {
            remote_read: access.contains(Access::REMOTE_READ),
            remote_write: access.contains(Access::REMOTE_WRITE),
            atomic: access.contains(Access::REMOTE_ATOMIC),
            type_2: true,
            rkey,
            lkey: window.region.key,
            address,
            bytes: range.len() as u64,
            ..Default::default()
        };
        self.local(
            window,
            SendOpcode::BIND,
            Operation::Bind,
            request.into(),
            segment.encode(),
        )?;
        window.key = rkey;
        Ok(Remote { address, rkey })
    }

    /// Adds a request that closes `window`, once the requests before it have ended.
    ///
    /// `rkey` is the key that it was opened with. The window cannot know which of its bindings ran.
    pub fn invalidate(
        &mut self,
        window: &Mw,
        rkey: u32,
        request: impl Into<Request>,
    ) -> Result<(), Refused> {
        let segment = InvalidateSegment {
            key: window.tagged(rkey),
            ..Default::default()
        };
        self.local(
            window,
            SendOpcode::INVALIDATE,
            Operation::Invalidate,
            request.into(),
            segment.encode(),
        )
    }

    fn local(
        &mut self,
        window: &Mw,
        opcode: SendOpcode,
        operation: Operation,
        request: Request,
        segment: <BindSegment as Layout>::Raw,
    ) -> Result<(), Refused> {
        if window.region.pd.hca().id != self.qp.hca().id {
            return Err(Refused::new(Reason::OtherDevice, ()));
        }
        self.without_immediate(
            opcode,
            operation,
            Request {
                in_order: true,
                ..request
            },
            segment,
            (),
        )
    }
}

impl Batch<'_, Rc> {
    /// Adds a send that also closes the peer's window with the key `rkey`.
    pub fn send_invalidating(
        &mut self,
        source: impl Source,
        rkey: u32,
        request: impl Into<Request>,
    ) -> Result<(), Refused> {
        let request = request.into();
        match (self.qp.hca().info.limits.windows, request.immediate) {
            (false, _) => Err(Refused::new(Reason::NoWindows, source)),
            (_, Some(_)) => Err(Refused::new(Reason::UnexpectedImmediate, source)),
            (true, None) => self.staging.stage(
                SendOpcode::SEND_INVALIDATE,
                Operation::Send,
                request.immediate(rkey),
                [],
                source,
            ),
        }
    }
}

impl fmt::Debug for Mw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mw").field("rkey", &self.key).finish()
    }
}
