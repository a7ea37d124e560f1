//! Multicast groups as Linux's `rdma_cm` joins them, so that its programs and ours share them.

use uhca_ib_wire::mad::{McMemberRecord, PortSpace, broadcast_mgid};

use crate::{Device, Error, JoinOptions, JoinState, Result};

/// The Q_Key of `rdma_cm`'s datagram services and groups.
#[doc(alias = "RDMA_UDP_QKEY")]
pub const UDP_QKEY: u32 = McMemberRecord::UDP_QKEY;

impl Device {
    /// `wanted`, with the Q_Key, service level, traffic class and flow label that `rdma_cm` gives
    /// a group in `space`, and for IPoIB's the MTU and rate. See [`mgid_of`](crate::cm::mgid_of).
    ///
    /// It waits for the SA, as those come from the partition's IPoIB broadcast group.
    pub fn rdma_cm_group(&self, wanted: &JoinOptions, space: PortSpace) -> Result<JoinOptions> {
        let settings = self.0.mad_port(wanted.port)?.settings();
        // A join is the one question about a group that every SA answers in full.
        let query = JoinOptions::of(broadcast_mgid(settings.partition(wanted.pkey)?))
            .port(wanted.port)
            .pkey(wanted.pkey)
            .patience(wanted.patience)
            .state(JoinState::SendOnlyNonMember)
            .create(false);
        let (wanted, is_ipoib) = (wanted.qkey(UDP_QKEY), space == PortSpace::Ipoib);
        let broadcast = match self.join(&query)?.wait() {
            Err(Error::Join { cause, .. })
                if !is_ipoib && matches!(*cause, Error::AdministratorRefused { .. }) =>
            {
                return Ok(wanted);
            }
            outcome => outcome?,
        };
        let route = broadcast.path.global.unwrap_or_default();
        let wanted = wanted
            .sl(broadcast.path.sl)
            .traffic_class(route.traffic_class)
            .flow_label(route.flow_label);
        if !is_ipoib {
            return Ok(wanted);
        }
        Ok(wanted
            .qkey(broadcast.qkey)
            .mtu(Some(broadcast.mtu))
            .rate(broadcast.rate))
    }
}
