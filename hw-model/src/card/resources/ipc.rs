//! Deferring a receive's CQE until its ACK is on a link to another process ([`crate::ipc`]).

use uhca_fw_cmds::cqe::{Cqe, Outcome};

use super::Resources;

/// The completion of a receive.
pub struct ReceiveCqe {
    pub cq: u32,
    pub cqe: Cqe,
    pub outcome: Outcome,
    pub solicited: bool,
}

#[derive(Default)]
pub enum DeferredCqe {
    #[default]
    Off,
    Armed,
    Deferred(ReceiveCqe),
}

impl Resources {
    /// Writes the CQE of a receive that succeeded, unless that is to be deferred.
    #[inline]
    pub fn complete_receive(&mut self, receive: ReceiveCqe) {
        if let DeferredCqe::Armed = self.deferred_cqe {
            self.deferred_cqe = DeferredCqe::Deferred(receive);
        } else {
            self.complete(receive.cq, receive.cqe, receive.outcome, receive.solicited);
        }
    }
}
