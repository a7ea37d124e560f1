//! InfiniHost's contexts. As under Linux, each is built from a struct of the user ABI.

use uhca_fw_cmds::context::{CqContext, QpContext, SrqContext};
use uhca_fw_cmds::icm::{InitHca, Object};
use uhca_fw_cmds::mthca::RESPONDER_ENTRY_BYTES;
use uhca_fw_cmds::mthca::abi::{CreateCq, CreateQp, CreateSrq};

use crate::error::Result;
use crate::hca::firmware::Firmware;

/// What Linux sets, for want of any other knowledge of these fields.
const LOG_ACK_INTERVAL: u8 = 10;
const LOG_FLIGHT: u8 = 9;
const SRQ_EQ: u8 = 1;

pub fn cq(uar: u32, abi: CreateCq, number: u32) -> CqContext {
    CqContext {
        uar,
        translated: true,
        number,
        lkey: abi.lkey,
        pd: abi.pdn,
        consumer_record: abi.set_db_index.into(),
        arm_record: abi.arm_db_index.into(),
        ..Default::default()
    }
}

pub fn srq(uar: u32, abi: CreateSrq) -> SrqContext {
    SrqContext {
        uar,
        lkey: abi.lkey,
        record: abi.db_index.into(),
        eq: SRQ_EQ,
        ..Default::default()
    }
}

/// A QP's context. Also maps the ICM of the QP's responder resources (RDB).
pub fn qp(
    firmware: &Firmware,
    uar: u32,
    abi: CreateQp,
    number: u32,
    send_offset: usize,
) -> Result<QpContext> {
    let index = number % firmware.tables.capacity(Object::Qp);
    let bytes = u64::from(RESPONDER_ENTRY_BYTES) << firmware.sizes.log_responder_depth;
    let responder_entries =
        firmware.tables.responder_base * InitHca::BASE_UNIT + u64::from(index) * bytes;
    firmware.icm.map_range(responder_entries, bytes)?;
    Ok(QpContext {
        uar,
        lkey: abi.lkey,
        send_offset: send_offset as u32,
        responder_entries: responder_entries as u32,
        send_record: abi.sq_db_index.into(),
        receive_record: abi.rq_db_index.into(),
        descriptor_events: true,
        signal_all_receives: true,
        log_ack_interval: LOG_ACK_INTERVAL,
        log_flight: LOG_FLIGHT,
        ..Default::default()
    })
}
