//! Multicast memberships.

mod group;
mod join;
mod table;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use group::GroupMember;
pub use join::{Group, JoinOptions, JoinState};
pub(crate) use table::GroupTable;
use uhca_ib_wire::Gid;

use crate::error::{Error, Result};
use crate::mad::MadPort;
use crate::sync::lock;
use crate::verbs::{Attachable, Context, Qp, Ud};

type OutcomeCallback = Arc<dyn Fn(Result<Group>) + Send + Sync>;

/// How a member's last join ended. No other lock is taken under this one.
type JoinResult = Arc<Mutex<Option<Result<Group, (Gid, Arc<Error>)>>>>;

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
    result: JoinResult,
    port: Arc<MadPort>,
    /// Keeps the device open.
    _context: Arc<Context>,
}

fn outcome(result: &JoinResult) -> Option<Result<Group>> {
    let outcome = lock(result).clone()?;
    Some(outcome.map_err(|(mgid, cause)| Error::Join { mgid, cause }))
}

impl Qp<Ud> {
    /// Joins a group as [`Device::join`](crate::Device::join) does, with this QP's port, partition
    /// and Q_Key in place of those in `options`. In a state that receives, the QP is attached as
    /// the join completes.
    ///
    /// The membership keeps the QP alive.
    pub fn join(&self, options: &JoinOptions) -> Result<Membership> {
        let (port, pkey_index, qkey) = self.ud_address();
        let settings = MadPort::of(self.context(), port)?.settings();
        let pkey = settings.pkey(pkey_index)?;
        let options = options.port(port).pkey(Some(pkey)).qkey(qkey);
        Membership::new(self.context(), &options, Some(self.attachable()))
    }
}

impl Membership {
    pub(crate) fn new(
        context: &Arc<Context>,
        options: &JoinOptions,
        qp: Option<Attachable>,
    ) -> Result<Self> {
        let port = MadPort::of(context, options.port)?.clone();
        port.require_active()?;
        options.request(&port.settings())?;
        let result = JoinResult::default();
        let member = GroupMember::new(*options, qp, result.clone());
        let id = port.agent::<GroupTable>().add(member);
        port.wake();
        Ok(Self {
            id,
            result,
            port,
            _context: context.clone(),
        })
    }

    fn table(&self) -> &GroupTable {
        self.port.agent()
    }

    /// The SA's record, or an [`Error::Join`]; `None` while the first join is in flight.
    ///
    /// After the SM restarts the group is joined again, and this may change.
    pub fn outcome(&self) -> Option<Result<Group>> {
        self.port.event_loop.idle();
        outcome(&self.result)
    }

    /// Waits for [`Membership::outcome`], which comes within the join's patience.
    pub fn wait(&self) -> Result<Group> {
        (self.port.event_loop).wait_for_value(Duration::MAX, || outcome(&self.result))?
    }

    /// Has `callback` called with the outcome, even if that has come already, and with that of each
    /// later join. It replaces any earlier one.
    ///
    /// The event loop calls `callback` with no lock held, so it may use or drop any handle. While
    /// it runs, other than in a wait, the device answers no SM. Dropping the membership does not
    /// wait for it, so a call that had begun may come just after the drop.
    pub fn on_outcome(&self, callback: impl Fn(Result<Group>) + Send + Sync + 'static) {
        self.table().set_callback(self.id, Arc::new(callback));
        self.port.wake();
    }

    /// Cancels a join in flight, detaches the QP, and waits until the SA has been told.
    /// It is not told while another membership of the port needs the same state.
    #[doc(alias = "rdma_leave_multicast")]
    pub fn leave(self) -> Result<()> {
        self.port.block_on(|on_done| {
            self.table().remove(&self.port, self.id, Some(on_done));
            Ok(())
        })
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.table().remove(&self.port, self.id, None);
    }
}

impl_debug!(Membership, |membership| outcome(&membership.result));
