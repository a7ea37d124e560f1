//! The verbs objects: PDs, MRs, MWs, CQs, QPs, SRQs and AHs, the same for both families.

mod ah;
mod attachment;
mod channel;
mod completion;
mod context;
mod cq;
mod explanation;
mod mr;
mod mw;
mod pd;
mod qp;
mod receive_queue;
mod registration;
mod send_queue;
mod shared_qp;
mod srq;
mod transport;
mod wire_form;

pub use ah::{Ah, Endpoint};
pub use attachment::Attachment;
pub use channel::{Channel, EventChannel};
pub use completion::{Completion, Failed, Sender, Status};
pub(crate) use context::{Context, Owned};
pub(crate) use cq::SharedCq;
pub use cq::{Cq, Trigger};
pub use mr::{Mr, Remote};
pub use mw::{Mw, MwType, RawBind, RawMw};
pub use pd::Pd;
pub(crate) use pd::Region;
pub use qp::Qp;
pub(crate) use qp::TO_READY;
pub use receive_queue::{ReceiveBatch, ReceiveQueue};
pub use send_queue::{Batch, SendQueue};
pub(crate) use shared_qp::SharedQp;
pub use srq::{Srq, SrqBatch};
pub use transport::{Connected, Rc, Transport, Uc, Ud};
