//! An endpoint's membership of a multicast group.

use std::sync::{Arc, Mutex};

use uhca::{Membership, Pd};

use super::av::UdDest;
use super::eq::EqBinding;
use super::errors::{BAD_STATE, LOG_TARGET};
use crate::boundary::{Errno, Result};
use crate::sync::lock;

pub struct Group {
    membership: Membership,
    /// `None` once the group has been left. The driver's event thread may still be about to report.
    status: Arc<Mutex<Option<JoinStatus>>>,
}

struct JoinStatus {
    target: Option<UdDest>,
    has_joined: bool,
    events: EqBinding,
}

impl Group {
    pub fn new(membership: Membership, events: EqBinding, pd: &Pd, port: u8) -> Self {
        let status = Arc::new(Mutex::new(Some(JoinStatus {
            target: None,
            has_joined: false,
            events,
        })));
        let (shared, pd) = (status.clone(), pd.clone());
        membership.on_outcome(move |outcome| {
            let target = outcome.and_then(|group| {
                Ok(UdDest {
                    ah: pd.create_ah(port, &group.path)?,
                    qpn: uhca::Group::QPN,
                    qkey: group.qkey,
                    mtu: group.mtu,
                })
            });
            if let Some(status) = &mut *lock(&shared) {
                status.update(target);
            }
        });
        Self { membership, status }
    }

    pub fn target(&self) -> Result<UdDest> {
        let status = lock(&self.status);
        (status.as_ref().and_then(|it| it.target.clone())).ok_or(BAD_STATE)
    }

    /// Leaves, and waits until the SA has been told, as the program may be about to exit.
    pub fn leave(self) {
        drop(lock(&self.status).take());
        if let Err(error) = self.membership.leave() {
            tracing::warn!(target: LOG_TARGET, "the subnet may still route a group here: {error}");
        }
    }
}

impl JoinStatus {
    /// After the SM's restart the driver joins again, and the MLID may change. Of that the program
    /// hears only if it fails.
    fn update(&mut self, outcome: uhca::Result<UdDest>) {
        match &outcome {
            Ok(_) if self.has_joined => {}
            Ok(_) => self.events.joined(),
            Err(error) => self.events.failed(Errno::from(error), error, &[]),
        }
        self.has_joined |= outcome.is_ok();
        self.target = outcome.ok();
    }
}
