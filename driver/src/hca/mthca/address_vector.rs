//! InfiniHost's address vectors.

use uhca_fw_cmds::context::AddressPath;
use uhca_fw_cmds::mthca::LOCAL_DGID;
use uhca_fw_cmds::port::PortLimits;
use uhca_fw_cmds::wqe::DatagramSegment;
use uhca_fw_cmds::{Family, Layout};
use uhca_ib_wire::mad::Rate;

use crate::hca::address_vector::{AddressVector, is_offered};

pub fn encode(mut segment: DatagramSegment, limits: &PortLimits) -> AddressVector {
    match segment.route.global {
        // The ports share one table of GIDs here.
        true => segment.route.gid_index += (segment.port - 1) << limits.log_gids.min(7),
        false => segment.route.dgid = LOCAL_DGID,
    }
    segment.encode_for(Family::Mthca)
}

/// The Mb/s and code of each static rate. They are fractions of the port's rate.
pub fn static_rates(offered: u16, port: Rate) -> Vec<(u32, u8)> {
    (AddressPath::MTHCA_RATES.iter())
        .filter(|&&(code, _)| is_offered(code, offered))
        .map(|&(code, divisor)| (port.mbps() / divisor, code))
        .collect()
}
