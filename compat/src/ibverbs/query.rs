//! The attributes of the device and its ports, in libibverbs's structs.

use std::ffi::c_int;

use uhca::{Device, DeviceInfo, Error, Gid};

use super::abi::*;
use crate::boundary::{Errno, Result, c_text};

/// Mellanox's OUI, which begins each of its GUIDs.
const VENDOR_OUI: u32 = 0x02c9;
const PAGE_SIZES: u64 = !0xfff;
const MAX_REGION_BYTES: u64 = 1 << 40;
const PHYSICALLY_DISABLED: u8 = 3;

fn count(limit: u32) -> c_int {
    limit.try_into().unwrap_or(c_int::MAX)
}

pub fn device_attr(device: &Device) -> ibv_device_attr {
    let info @ DeviceInfo { limits, .. } = device.info();
    let pkeys = (1..=info.ports).find_map(|port| device.pkeys(port).ok());
    let windows = (IBV_DEVICE_MEM_WINDOW * u32::from(limits.type_1_windows))
        | ((IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS)
            * u32::from(limits.windows));
    ibv_device_attr {
        fw_ver: c_text(&info.firmware),
        node_guid: info.node_guid.0.to_be(),
        sys_image_guid: info.system_image_guid.0.to_be(),
        max_mr_size: MAX_REGION_BYTES,
        page_size_cap: PAGE_SIZES,
        vendor_id: VENDOR_OUI,
        vendor_part_id: info.device_id.into(),
        hw_ver: info.revision.into(),
        max_qp: count(limits.qps),
        max_qp_wr: count(limits.send_depth.min(limits.receive_depth)),
        device_cap_flags: IBV_DEVICE_BAD_PKEY_CNTR
            | IBV_DEVICE_BAD_QKEY_CNTR
            | IBV_DEVICE_PORT_ACTIVE_EVENT
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | windows,
        max_sge: count(limits.max_send_sge.min(limits.max_recv_sge)),
        max_sge_rd: count(limits.max_sge_rd),
        max_cq: count(limits.cqs),
        max_cqe: count(limits.cq_depth),
        max_mr: count(limits.registrations),
        // MRs and MWs share the MPT.
        max_mw: count(if windows == 0 { 0 } else { limits.regions }),
        max_pd: count(limits.pds),
        max_qp_rd_atom: count(limits.max_dest_rd_atomic),
        max_res_rd_atom: count(limits.max_dest_rd_atomic.saturating_mul(limits.qps)),
        max_qp_init_rd_atom: count(limits.max_rd_atomic),
        atomic_cap: match limits.atomics {
            true => IBV_ATOMIC_HCA,
            false => IBV_ATOMIC_NONE,
        },
        max_mcast_grp: count(limits.groups),
        max_mcast_qp_attach: count(limits.group_qps),
        max_total_mcast_qp_attach: count(limits.groups.saturating_mul(limits.group_qps)),
        // An AH takes no resource of the card's.
        max_ah: c_int::MAX,
        max_srq: count(limits.srqs),
        max_srq_wr: count(limits.srq_depth),
        max_srq_sge: count(limits.max_srq_sge),
        max_pkeys: pkeys.map_or(0, |pkeys| pkeys.len() as u16),
        local_ca_ack_delay: limits.ack_delay,
        phys_port_cnt: info.ports,
        ..Default::default()
    }
}

pub fn device_attr_ex(device: &Device) -> ibv_device_attr_ex {
    let basic = device_attr(device);
    let most_moderation = u16::MAX * u16::from(device.info().limits.cq_moderation);
    ibv_device_attr_ex {
        orig_attr: basic,
        device_cap_flags_ex: basic.device_cap_flags.into(),
        max_cq_count: most_moderation,
        max_cq_period: most_moderation,
        phys_port_cnt_ex: basic.phys_port_cnt.into(),
        ..Default::default()
    }
}

pub fn port_attr(device: &Device, number: u8) -> Result<ibv_port_attr> {
    let port = match device.port(number) {
        // Programs that list the ports give up at the first that fails.
        Err(Error::EthernetPort { .. }) => {
            return Ok(ibv_port_attr {
                state: IBV_PORT_DOWN,
                phys_state: PHYSICALLY_DISABLED,
                link_layer: IBV_LINK_LAYER_ETHERNET,
                ..Default::default()
            });
        }
        port => port?,
    };
    Ok(ibv_port_attr {
        state: port.state as _,
        max_mtu: port.max_mtu.code().into(),
        active_mtu: port.mtu.code().into(),
        gid_tbl_len: device.gid_table_len(number)?.into(),
        port_cap_flags: port.capabilities,
        max_msg_sz: device.info().limits.message_bytes,
        bad_pkey_cntr: port.pkey_violations.into(),
        qkey_viol_cntr: port.qkey_violations.into(),
        pkey_tbl_len: device.pkeys(number)?.len() as u16,
        lid: port.lid.0,
        sm_lid: port.sm_lid.0,
        lmc: port.lmc,
        // These two are PortInfo's codes.
        max_vl_num: port.virtual_lanes.next_power_of_two().ilog2() as u8 + 1,
        active_width: 1 << (port.lanes / 4),
        active_speed: port.speed as u8,
        sm_sl: port.sm_sl,
        subnet_timeout: port.subnet_timeout,
        phys_state: port.physical_state,
        link_layer: IBV_LINK_LAYER_INFINIBAND,
        ..Default::default()
    })
}

pub fn gid(device: &Device, port: impl TryInto<u8>, index: u32) -> Result<Gid> {
    Ok(device.gid(port.try_into().or(Err(Errno::INVAL))?, index.try_into()?)?)
}

pub fn gid_entry(device: &Device, port: u32, index: u32) -> Result<ibv_gid_entry> {
    Ok(ibv_gid_entry {
        gid: gid(device, port, index)?.into(),
        gid_index: index,
        port_num: port,
        gid_type: IBV_GID_TYPE_IB,
        ndev_ifindex: 0,
    })
}

/// The GIDs of every InfiniBand port. As on Linux, those with no GUID are among them.
pub fn gid_table(device: &Device) -> Result<Vec<ibv_gid_entry>> {
    let entries = (1..=device.info().ports).flat_map(|port| {
        let indexes = 0..device.gid_table_len(port).unwrap_or(0);
        indexes.map(move |index| gid_entry(device, port.into(), index.into()))
    });
    entries.collect()
}
