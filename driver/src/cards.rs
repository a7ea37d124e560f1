//! The supported cards by PCI id, and why similar cards are refused.

use uhca_fw_cmds::Family;
use uhca_fw_cmds::pci::{MELLANOX, TOPSPIN};
use uhca_fw_cmds::query::Version;

pub(crate) struct Card {
    pub name: &'static str,
    pub family: Family,
    /// The device ids that Linux treats as this card.
    ids: &'static [u16],
    /// The oldest firmware that Linux is known to drive. On mlx4 the interface revision decides.
    pub oldest_firmware: Version,
    /// Whether the card is faster with memory keys that follow Sinai's rule.
    pub sinai_keys: bool,
}

const CARDS: [Card; 5] = [
    Card {
        name: "sinai",
        family: Family::Mthca,
        ids: &[0x6274, 0x5e8c],
        oldest_firmware: Version::new(1, 0, 800),
        sinai_keys: true,
    },
    Card {
        name: "arbel",
        family: Family::Mthca,
        ids: &[0x6282],
        oldest_firmware: Version::new(5, 1, 400),
        sinai_keys: false,
    },
    Card {
        name: "connectx2",
        family: Family::Mlx4,
        ids: &[
            0x6340, 0x634a, 0x6354, 0x6368, 0x6372, 0x6732, 0x673c, 0x6746, 0x6750, 0x675a, 0x6764,
            0x676e,
        ],
        oldest_firmware: Version::new(2, 0, 0),
        sinai_keys: false,
    },
    Card {
        name: "connectx3",
        family: Family::Mlx4,
        ids: &[
            0x1003, 0x1005, 0x1006, 0x1008, 0x1009, 0x100a, 0x100b, 0x100c, 0x100d, 0x100e, 0x100f,
            0x1010,
        ],
        oldest_firmware: Version::new(2, 0, 0),
        sinai_keys: false,
    },
    Card {
        name: "connectx3pro",
        family: Family::Mlx4,
        ids: &[0x1007],
        oldest_firmware: Version::new(2, 0, 0),
        sinai_keys: false,
    },
];

/// The card with these ids, or why there is none and what to do.
pub(crate) fn identify(vendor: u16, device: u16) -> Result<&'static Card, &'static str> {
    const FOREIGN: &str = "uhca drives Mellanox InfiniHost III and ConnectX to ConnectX-3; `lspci -D -d 15b3:` lists Mellanox cards";
    let sold_by = |card: &Card| match card.family {
        Family::Mthca => [MELLANOX, TOPSPIN].contains(&vendor),
        Family::Mlx4 => vendor == MELLANOX,
    };
    CARDS.iter().find(|card| sold_by(card) && card.ids.contains(&device)).ok_or(match (vendor, device) {
        (MELLANOX | TOPSPIN, 0x5a44) => "it is an InfiniHost (Tavor), which keeps its contexts in its own memory; use Linux's ib_mthca",
        (MELLANOX | TOPSPIN, 0x6278) => "it is an InfiniHost III Ex in Tavor mode, as many were sold; load the mem-free firmware (5.x) for its board with mstflint and power-cycle the host, after which it shows as 15b3:6282, or use Linux's ib_mthca",
        (MELLANOX, 0x5a45 | 0x5e8d | 0x6279 | 0x0191 | 0x01f6 | 0x01f8) => "it is in flash-recovery mode; load its firmware with mstflint, and power-cycle the host",
        (MELLANOX, 0x1002 | 0x1004) => "it is a virtual function; turn SR-IOV off, and give the address of the physical function",
        (MELLANOX, 0x1011..=0x10ff) => "it is a Connect-IB, or a ConnectX-4 or later; use Linux's mlx5 driver",
        _ => FOREIGN,
    })
}
