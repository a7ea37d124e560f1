//! `ibv_qp_attr`, to and from the driver's state and [`Attributes`].

use std::cell::LazyCell;
use std::ffi::{c_int, c_uint};

use rustix::thread::CapabilitySet;
use uhca::{Access, Attributes, Mtu, Psn, QpState, Qpn};

use super::abi::*;
use super::address::{ah_attr_of, path_of};
use super::domain::remote_rights;
use crate::boundary::{Errno, Result};
use crate::process::is_capable;

/// Linux checks no timer or retry count, and the card takes these bits of each.
pub const TIMER_BITS: u8 = 0x1f;
const COUNT_BITS: u8 = 0x7;
/// A Q_Key with this bit is for privileged users.
const CONTROLLED_QKEY: u32 = 1 << 31;

/// The states by number. A number that appears twice is read as its first entry.
const STATES: [(c_uint, QpState); 8] = [
    (IBV_QPS_RESET, QpState::Reset),
    (IBV_QPS_INIT, QpState::Init),
    (IBV_QPS_RTR, QpState::ReadyToReceive),
    (IBV_QPS_RTS, QpState::ReadyToSend),
    (IBV_QPS_SQD, QpState::Drained),
    (IBV_QPS_SQD, QpState::Draining),
    (IBV_QPS_SQE, QpState::SendError),
    (IBV_QPS_ERR, QpState::Error),
];

/// The state to go to, and the attributes in `mask`. `now` asks the card about the QP, if need be.
///
/// This refuses what Linux refuses and the driver never sees. The driver checks the rest.
pub fn change(
    given: &ibv_qp_attr,
    mask: c_int,
    is_datagram: bool,
    now: impl FnOnce() -> Result<(QpState, Attributes)>,
) -> Result<(QpState, Attributes)> {
    use QpState::{Drained, Draining, ReadyToReceive, ReadyToSend};
    let (to, mut new) = read(given, mask)?;
    let asked = LazyCell::new(now);
    let now = || asked.as_ref().map_err(|&error| error);
    let to = to.map_or_else(|| now().map(|&(state, _)| state), Ok)?;
    let to = if to == Draining { Drained } else { to };
    Errno::INVAL.unless(mask & IBV_QP_CUR_STATE == 0 || to == ReadyToSend)?;
    if mask & IBV_QP_PATH_MIG_STATE != 0 {
        let may_migrate = matches!(
            (now()?.0, to),
            (ReadyToReceive | ReadyToSend, ReadyToSend)
                | (Draining | Drained, ReadyToSend | Drained)
        );
        Errno::INVAL.unless(may_migrate && !is_datagram)?;
    }
    // A path names its port. The first must name the QP's, and a later one takes the QP along.
    if new.path.is_some() {
        let port = match to {
            ReadyToReceive => now()?.1.port,
            _ => Some(*new.port.get_or_insert(given.ah_attr.port_num)),
        };
        Errno::INVAL.unless(port == Some(given.ah_attr.port_num))?;
    }
    Ok((to, new))
}

/// The state to go to, if one is given, and the attributes in `mask`.
fn read(given: &ibv_qp_attr, mask: c_int) -> Result<(Option<QpState>, Attributes)> {
    // The card is asked for the current state.
    let mut unread = mask & !IBV_QP_CUR_STATE;
    let mut has = |bit: c_int| {
        unread &= !bit;
        mask & bit != 0
    };
    let state = || STATES.iter().find(|state| state.0 == given.qp_state);
    let state = has(IBV_QP_STATE).then(|| state().map(|state| state.1).ok_or(Errno::INVAL));
    let mtu = || Mtu::from_code(given.path_mtu.try_into()?).ok_or(Errno::INVAL);

    let mut new = Attributes::default();
    new.port = has(IBV_QP_PORT).then_some(given.port_num);
    new.pkey_index = (has(IBV_QP_PKEY_INDEX).then(|| given.pkey_index.try_into())).transpose()?;
    new.qkey = has(IBV_QP_QKEY).then_some(given.qkey);
    let is_controlled = new.qkey.is_some_and(|qkey| qkey & CONTROLLED_QKEY != 0);
    Errno(libc::EPERM).unless(!is_controlled || is_capable(CapabilitySet::NET_RAW))?;
    new.access = has(IBV_QP_ACCESS_FLAGS).then(|| remote_rights(given.qp_access_flags));
    new.path = has(IBV_QP_AV).then(|| path_of(&given.ah_attr));
    new.mtu = has(IBV_QP_PATH_MTU).then(mtu).transpose()?;
    new.dest_qpn = has(IBV_QP_DEST_QPN).then(|| Qpn::new(given.dest_qp_num));
    new.rq_psn = has(IBV_QP_RQ_PSN).then(|| Psn::new(given.rq_psn));
    new.sq_psn = has(IBV_QP_SQ_PSN).then(|| Psn::new(given.sq_psn));
    new.max_dest_rd_atomic =
        has(IBV_QP_MAX_DEST_RD_ATOMIC).then(|| given.max_dest_rd_atomic.into());
    new.max_rd_atomic = has(IBV_QP_MAX_QP_RD_ATOMIC).then(|| given.max_rd_atomic.into());
    new.min_rnr_timer = has(IBV_QP_MIN_RNR_TIMER).then_some(given.min_rnr_timer & TIMER_BITS);
    new.timeout = has(IBV_QP_TIMEOUT).then_some(given.timeout & TIMER_BITS);
    new.retries = has(IBV_QP_RETRY_CNT).then_some(given.retry_cnt & COUNT_BITS);
    new.rnr_retries = has(IBV_QP_RNR_RETRY).then_some(given.rnr_retry & COUNT_BITS);
    new.notify_drained = has(IBV_QP_EN_SQD_ASYNC_NOTIFY).then_some(given.en_sqd_async_notify != 0);

    Errno::INVAL.unless(!has(IBV_QP_CAP))?;
    // With no alternate path, a QP is always migrated.
    let migrates = has(IBV_QP_PATH_MIG_STATE) && given.path_mig_state != IBV_MIG_MIGRATED;
    Errno::OPNOTSUPP.unless(!migrates && unread == 0)?;
    Ok((state.transpose()?, new))
}

/// The attributes `set`, as Linux's QUERY_QP returns them. The card holds each `rd_atomic` as a power
/// of two, and has no read or atomic right if `max_dest_rd_atomic` is 0.
pub fn as_queried(state: QpState, mut set: Attributes) -> Attributes {
    if state != QpState::Reset {
        if set.max_dest_rd_atomic.unwrap_or(0) == 0 {
            set.access = set.access.map(|access| access & Access::REMOTE_WRITE);
            set.max_dest_rd_atomic = Some(1);
        }
        set.max_rd_atomic.get_or_insert(1);
    }
    set
}

/// The `ibv_qp_attr` of a QP. Attributes that have not been set are 0.
pub fn qp_attr_of(state: QpState, set: &Attributes, cap: ibv_qp_cap) -> ibv_qp_attr {
    let number = STATES.iter().find(|known| known.1 == state);
    let number = number.map_or(IBV_QPS_ERR, |known| known.0);
    let port = set.port.unwrap_or(0);
    ibv_qp_attr {
        qp_state: number,
        cur_qp_state: number,
        path_mtu: set.mtu.map_or(0, |mtu| mtu.code().into()),
        path_mig_state: IBV_MIG_MIGRATED,
        qkey: set.qkey.unwrap_or(0),
        rq_psn: set.rq_psn.map_or(0, Psn::get),
        sq_psn: set.sq_psn.map_or(0, Psn::get),
        dest_qp_num: set.dest_qpn.map_or(0, Qpn::get),
        qp_access_flags: set.access.unwrap_or_default().bits(),
        cap,
        ah_attr: (set.path.map(|path| ah_attr_of(&path, port))).unwrap_or_default(),
        pkey_index: set.pkey_index.unwrap_or(0).into(),
        sq_draining: (state == QpState::Draining).into(),
        max_rd_atomic: set.max_rd_atomic.unwrap_or(0) as u8,
        max_dest_rd_atomic: set.max_dest_rd_atomic.unwrap_or(0) as u8,
        min_rnr_timer: set.min_rnr_timer.unwrap_or(0),
        port_num: port,
        timeout: set.timeout.unwrap_or(0),
        retry_cnt: set.retries.unwrap_or(0),
        rnr_retry: set.rnr_retries.unwrap_or(0),
        ..Default::default()
    }
}
