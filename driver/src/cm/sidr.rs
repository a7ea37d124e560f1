//! Service ID resolution (SIDR): asking a port which UD QP offers a service.

use std::fmt;
use std::task::Waker;
use std::time::Duration;

use uhca_cm::{CmId, SidrReply};

use super::agent::IdHandle;
use crate::error::Result;

/// A SIDR REQ under way. Dropping it stops the retries.
pub struct Lookup(pub(crate) IdHandle);

impl Lookup {
    /// The answer, or why there will be none, if that is known yet.
    pub fn outcome(&self) -> Option<Result<SidrReply>> {
        self.0.take(outcome)
    }

    /// Waits for the answer, or fails with [`Error::TimedOut`](crate::Error::TimedOut).
    pub fn wait(&self, timeout: Duration) -> Result<SidrReply> {
        self.0.wait(timeout, outcome)?
    }

    /// Has `waker` woken when the outcome comes, or now if it has. It must not wait for the device.
    pub fn set_waker(&self, waker: Waker) {
        (self.0).set_waker(waker, |cm_id| outcome(cm_id).is_some().into());
    }
}

fn outcome(cm_id: &mut CmId) -> Option<Result<SidrReply>> {
    let failure = cm_id.failure.clone().map(|failure| Err(failure.into()));
    cm_id.found.clone().map(Ok).or(failure)
}

impl fmt::Debug for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lookup").finish_non_exhaustive()
    }
}
