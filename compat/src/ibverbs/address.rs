//! `ibv_ah_attr`, to and from the driver's [`Path`].

use uhca::{Device, Gid, GlobalRoute, Lid, Path, Rate};

use super::abi::*;
use crate::boundary::{Errno, Result};

const FLOW_LABEL_BITS: u32 = 20;

/// The address vector of `path`, from our `port`.
pub fn ah_attr_of(path: &Path, port: u8) -> ibv_ah_attr {
    let grh = path.global.map(|route| ibv_global_route {
        dgid: route.dgid.into(),
        flow_label: route.flow_label,
        sgid_index: route.gid_index,
        hop_limit: route.hop_limit,
        traffic_class: route.traffic_class,
    });
    ibv_ah_attr {
        grh: grh.unwrap_or_default(),
        dlid: path.dlid.0,
        sl: path.sl,
        src_path_bits: path.path_bits,
        static_rate: path.rate.map_or(0, Rate::code),
        is_global: grh.is_some().into(),
        port_num: port,
    }
}

/// The path in `address`. Linux checks the width of no field, so each is cut to what the card holds.
pub fn path_of(address: &ibv_ah_attr) -> Path {
    let route = || {
        GlobalRoute::default()
            .dgid(Gid(address.grh.dgid.raw))
            .gid_index(address.grh.sgid_index)
            .hop_limit(address.grh.hop_limit)
            .traffic_class(address.grh.traffic_class)
            .flow_label(address.grh.flow_label % (1 << FLOW_LABEL_BITS))
    };
    Path::to(Lid(address.dlid))
        .sl(address.sl & 0xf)
        .path_bits(address.src_path_bits & 0x7f)
        .rate(Rate::from_code(address.static_rate))
        .global((address.is_global != 0).then(route))
}

/// The address vector of the sender of a datagram that came to `port`, with its GRH if it had one.
pub fn ah_attr_from_wc(
    device: &Device,
    port: u8,
    completion: &ibv_wc,
    grh: Option<ibv_grh>,
) -> Result<ibv_ah_attr> {
    let mut path = Path::to(Lid(completion.slid))
        .sl(completion.sl)
        .path_bits(completion.dlid_path_bits);
    if let Some(grh) = grh {
        let (addressed, flow) = (Gid(grh.dgid.raw), u32::from_be(grh.version_tclass_flow));
        let is_it = |&index: &u8| device.gid(port, index).is_ok_and(|own| own == addressed);
        let index = match addressed.is_multicast() {
            true => 0,
            false => ((0..device.gid_table_len(port)?).find(is_it)).ok_or(Errno::INVAL)?,
        };
        let route = GlobalRoute::default()
            .gid_index(index)
            .dgid(Gid(grh.sgid.raw))
            .hop_limit(grh.hop_limit)
            .traffic_class((flow >> FLOW_LABEL_BITS) as u8)
            .flow_label(flow % (1 << FLOW_LABEL_BITS));
        path.global = Some(route);
    }
    Ok(ah_attr_of(&path, port))
}
