//! The source address of a received MAD.

use uhca_fw_cmds::Family;
use uhca_fw_cmds::cqe::Cqe;
use uhca_ib_wire::header::Grh;
use uhca_ib_wire::mad::Mad;
use uhca_ib_wire::{GlobalRoute, Lid, MadAddress, Path, Qpn};

/// The sender of what `cqe` completes, in a buffer that starts with `grh`.
pub(super) fn source_address(family: Family, cqe: &Cqe, grh: &Grh) -> MadAddress {
    let global = cqe.global.then(|| {
        GlobalRoute::default()
            .dgid(grh.source())
            .hop_limit(u8::MAX)
            .traffic_class(grh.traffic_class())
            .flow_label(grh.flow_label())
    });
    let path = Path::to(Lid(cqe.slid))
        .sl(cqe.level)
        .path_bits(cqe.path_bits)
        .global(global);
    MadAddress::default()
        .path(path)
        .qpn(Qpn::new(cqe.source_qpn))
        .pkey_index(cqe.pkey_index(family))
}

/// A received MAD.
pub(super) struct ReceivedMad {
    pub mad: Mad,
    pub from: MadAddress,
    pub grh: Option<Grh>,
}
