//! Multicast memberships.

mod join;
mod register;
mod roll;

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use join::{Group, JoinOptions, JoinState};
pub(super) use register::Register;
use roll::Member;

use super::MadPort;
use crate::verbs::Attachable;
use crate::{Device, Error, Gid, Result, lock};

type Callback = Arc<dyn Fn(Result<Group>) + Send + Sync>;

/// How a member's last join ended. No other lock is taken under this one.
type Standing = Arc<Mutex<Option<Result<Group, (Gid, Arc<Error>)>>>>;

/// A port's part in a multicast group, from the moment that it is asked for.
///
/// Dropping it leaves, as [`Membership::leave`] does, but without waiting.
///
/// ```
#[doc = include_str!("../../../examples/multicast.rs")]
/// ```
#[must_use = "the group is left when this is dropped"]
pub struct Membership {
    id: u64,
    standing: Standing,
    port: Arc<MadPort>,
    _device: Device,
}

fn outcome(standing: &Standing) -> Option<Result<Group>> {
    let outcome = lock(standing).clone()?;
    Some(outcome.map_err(|(mgid, cause)| Error::Join { mgid, cause }))
}

impl Device {
    /// Asks the subnet administrator to route a group to and from a port, and returns at once.
    ///
    /// No QP is attached: see [`Qp::join`](crate::Qp::join). This fails at once if the port is not
    /// active, or lacks the partition. All else comes through the [`Membership`].
    pub fn join(&self, options: &JoinOptions) -> Result<Membership> {
        self.join_with(options, None)
    }

    pub(crate) fn join_with(
        &self,
        options: &JoinOptions,
        qp: Option<Attachable>,
    ) -> Result<Membership> {
        let port = self.0.mad_port(options.port)?.clone();
        port.require_active()?;
        options.request(&port.settings())?;
        let standing = Standing::default();
        let id = port
            .multicast
            .add(Member::new(*options, qp, standing.clone()));
        port.rouse();
        Ok(Membership {
            id,
            standing,
            port,
            _device: self.clone(),
        })
    }
}

impl Membership {
    /// The administrator's record, or an [`Error::Join`]; `None` while the first join is in flight.
    ///
    /// After the manager restarts the group is joined again, and this may change.
    pub fn outcome(&self) -> Option<Result<Group>> {
        self.port.service.idle();
        outcome(&self.standing)
    }

    /// Waits for [`Membership::outcome`], which comes within the join's patience.
    pub fn wait(&self) -> Result<Group> {
        let (service, waited) = (&self.port.service, Duration::MAX);
        service.wait(service.deadline(waited), || lock(&self.standing).is_some())?;
        outcome(&self.standing).unwrap_or(Err(Error::TimedOut {
            waited,
            stall: None,
        }))
    }

    /// Has `callback` called with the outcome, even if that has come already, and with that of each
    /// later join. It replaces any earlier one.
    ///
    /// The device's service calls it, with no lock held, so it may use or drop any handle. While it
    /// runs, other than in a wait, the device answers no manager. Dropping the membership does not
    /// wait for it, so a call that the service had begun may come just after that.
    pub fn on_outcome(&self, callback: impl Fn(Result<Group>) + Send + Sync + 'static) {
        self.port
            .multicast
            .set_callback(self.id, Arc::new(callback));
        self.port.rouse();
    }

    /// Cancels a join in flight, detaches the QP, and waits until the administrator has been told.
    /// It is not told while another membership of the port needs the same state.
    pub fn leave(self) -> Result<()> {
        self.port.block_on(|then| {
            self.port.multicast.remove(&self.port, self.id, Some(then));
            Ok(())
        })
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.port.multicast.remove(&self.port, self.id, None);
    }
}

impl fmt::Debug for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Membership")
            .field(&outcome(&self.standing))
            .finish()
    }
}
