//! One user of a card, as `ibv_context` is.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use uhca_ib_wire::Psn;

use crate::error::{Error, Result};
use crate::hca::{Hca, Undo};

/// The context that every verbs object holds. The program has one, and the driver's own QP0 and QP1
/// another, so that only the program's objects keep the ports up.
pub(crate) struct Context {
    /// Tells this context's memory from another's.
    pub id: u32,
    /// How many first PSNs have been given out.
    psns: AtomicU32,
    /// The ports' MAD layer, which is above this one and lives as long as the context.
    pub management: Box<dyn Any + Send + Sync>,
    pub hca: Arc<Hca>,
}

impl Context {
    pub fn new(hca: &Arc<Hca>, management: impl Any + Send + Sync) -> Arc<Self> {
        static CONTEXTS: AtomicU32 = AtomicU32::new(1);
        Arc::new(Self {
            id: CONTEXTS.fetch_add(1, Ordering::Relaxed),
            psns: AtomicU32::new(0),
            management: Box::new(management),
            hca: hca.clone(),
        })
    }

    /// A teardown list for a new object, which keeps the context until the list has run.
    pub fn undo(self: &Arc<Self>) -> Undo {
        let mut undo = self.hca.firmware.undo();
        undo.keep(self.clone());
        undo
    }

    /// A first PSN: far from the last few, but the same in every run.
    pub fn next_psn(&self) -> Psn {
        let count = self.psns.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
        Psn::new(count.wrapping_mul(0x9e37_79b1) >> 8)
    }

    pub fn require_own(&self, other: &Self, what: &'static str) -> Result<()> {
        if self.id == other.id {
            Ok(())
        } else {
            Err(Error::OtherDevice { what })
        }
    }
}
