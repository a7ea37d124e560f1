//! Deferring a receive's CQE until its ACK is on a link to another process ([`crate::ipc`]).

use uhca_fw_cmds::cqe::{Cqe, Outcome};
use zerocopy::{FromBytes, IntoBytes};

use super::Chip;

/// The completion of a receive.
pub struct Receipt {
    pub cq: u32,
    pub cqe: Cqe,
    pub outcome: Outcome,
    pub solicited: bool,
}

#[derive(Default)]
pub enum Withholding {
    #[default]
    Off,
    Ready,
    Holding(Receipt),
}

impl Chip {
    /// Reports a receive that succeeded, now or at [`Card::release_receipt`].
    #[inline]
    pub fn issue(&mut self, receipt: Receipt) {
        if let Withholding::Ready = self.withholding {
            self.withholding = Withholding::Holding(receipt);
        } else {
            self.complete(receipt.cq, receipt.cqe, receipt.outcome, receipt.solicited);
        }
    }
}
