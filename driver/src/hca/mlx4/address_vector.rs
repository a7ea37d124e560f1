//! ConnectX's address vectors.

use uhca_fw_cmds::context::AddressPath;
use uhca_ib_wire::mad::Rate;

use crate::hca::address_vector::{AvOwner, is_offered};

/// The Mb/s and code of each static rate. They are the specification's, with a bias.
pub(in crate::hca) fn static_rates(offered: u16, owner: AvOwner) -> Vec<(u32, u8)> {
    let rates = Rate::all().map(|rate| (rate.mbps(), rate.code() + AddressPath::MLX4_RATE_BIAS));
    let is_taken = |&(_, code): &(u32, u8)| match owner {
        AvOwner::Qp => AddressPath::mlx4_qp_takes(code, offered),
        AvOwner::Ah => is_offered(code, offered),
    };
    rates.filter(is_taken).collect()
}
