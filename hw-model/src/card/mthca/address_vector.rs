//! InfiniHost's address vector, which a UD send WQE carries.

use uhca_fw_cmds::mthca;
use uhca_fw_cmds::wqe::DatagramSegment;

use crate::card::resources::Resources;
use crate::rules::{Named, Rule};

/// Checks the GID index of an address vector with a GRH, and the DGID of one without.
pub fn check_address_vector(res: &mut Resources, qpn: u32, address: &DatagramSegment) {
    let route = &address.route;
    let is_valid = if route.global {
        // iPXE names port 1's first GID on either port, and its packets go out with that.
        route.gid_index == 0
            || u32::from(route.gid_index) >> res.spec.limits.log_gids
                == u32::from(address.port).wrapping_sub(1)
    } else {
        // iPXE writes the last word in the other byte order.
        let last_word = |gid: [u8; 16]| u128::from_be_bytes(gid) as u32;
        let wanted = last_word(mthca::LOCAL_DGID);
        [wanted, wanted.swap_bytes()].contains(&last_word(route.dgid))
    };
    if !is_valid {
        let detail = format_args!("a request has {address:?}");
        res.rules
            .broke(Rule::AddressVector, Named("QP", qpn), detail);
    }
}
