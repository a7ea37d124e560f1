//! Where a MAD goes, or came from.

use uhca_fw_cmds::Family;
use uhca_fw_cmds::cqe::Cqe;
use uhca_ib_wire::header::Grh;

use crate::{GlobalRoute, Lid, Path, Qpn};

settings! {
    /// Where a MAD goes. That of a MAD which has come is where its answer goes.
    pub struct MadAddress {
        /// The way to the port. A global route must have our first GID as its source.
        path: Path = Path::default(),
        /// The QP there. An SMP goes to QP0, whatever this says.
        qpn: Qpn = Qpn::GENERAL_SERVICES,
        /// The place of the partition's key in our port's table.
        pkey_index: u8 = 0,
    }
}

impl MadAddress {
    /// The agents of the port with this LID.
    pub fn to(lid: Lid) -> Self {
        Self::default().path(Path::to(lid))
    }

    /// The sender of what `cqe` completes, in a buffer that starts with `grh`.
    pub(super) fn of_sender(family: Family, cqe: &Cqe, grh: &Grh) -> Self {
        let global = cqe.global.then(|| GlobalRoute {
            dgid: grh.source(),
            gid_index: 0,
            hop_limit: u8::MAX,
            traffic_class: grh.traffic_class(),
            flow_label: grh.flow_label(),
        });
        Self {
            path: Path {
                rate: None,
                dlid: Lid(cqe.slid),
                sl: cqe.level,
                path_bits: cqe.path_bits,
                global,
            },
            qpn: Qpn::new(cqe.source_qpn),
            pkey_index: cqe.pkey_index(family),
        }
    }
}

/// A MAD that has come.
pub(super) struct Received {
    pub mad: crate::Mad,
    pub from: MadAddress,
    pub grh: Option<Grh>,
}
