//! The cards that the lab tests.

use uhca_fw_cmds::Family;

pub struct Card {
    /// As `uhca fabric --vfio-user` takes it.
    pub name: &'static str,
    /// As `lspci -n` prints it.
    pub pci_id: &'static str,
    pub family: Family,
    pub ports: usize,
    /// Of its links to a switch, as sysfs prints it.
    pub rate: &'static str,
    /// Whether it has type 2 memory windows.
    pub windows: bool,
    /// Whether it runs the slow checks to which the cards of a family are all alike.
    pub stands_for_family: bool,
}

impl Card {
    /// Linux's drivers, in the order that they load.
    pub fn modules(&self) -> &'static [&'static str] {
        match self.family {
            Family::Mthca => &["ib_mthca"],
            Family::Mlx4 => &["mlx4_core", "mlx4_ib"],
        }
    }
}

pub const SINAI: &Card = &Card {
    name: "sinai",
    pci_id: "15b3:6274",
    family: Family::Mthca,
    ports: 1,
    rate: "10 Gb/sec (4X SDR)",
    windows: false,
    stands_for_family: true,
};

pub const ARBEL: &Card = &Card {
    name: "arbel",
    pci_id: "15b3:6282",
    family: Family::Mthca,
    ports: 2,
    rate: "10 Gb/sec (4X SDR)",
    windows: false,
    stands_for_family: false,
};

pub const CONNECTX2: &Card = &Card {
    name: "connectx2",
    pci_id: "15b3:673c",
    family: Family::Mlx4,
    ports: 2,
    rate: "40 Gb/sec (4X QDR)",
    windows: false,
    stands_for_family: false,
};

pub const CONNECTX3: &Card = &Card {
    name: "connectx3",
    pci_id: "15b3:1003",
    family: Family::Mlx4,
    ports: 2,
    rate: "40 Gb/sec (4X QDR)",
    windows: true,
    stands_for_family: true,
};

pub const CONNECTX3PRO: &Card = &Card {
    name: "connectx3pro",
    pci_id: "15b3:1007",
    rate: "56 Gb/sec (4X FDR)",
    stands_for_family: false,
    ..*CONNECTX3
};

pub const CARDS: &[&Card] = &[SINAI, ARBEL, CONNECTX2, CONNECTX3, CONNECTX3PRO];
