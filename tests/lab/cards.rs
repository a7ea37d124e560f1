//! The cards that the lab tests.

pub struct Card {
    /// As `uhca fabric --vfio-user` takes it.
    pub name: &'static str,
    /// As `lspci -n` prints it.
    pub pci_id: &'static str,
    pub family: Family,
    pub ports: usize,
    /// Whether it has type 2 memory windows.
    pub windows: bool,
    /// Whether it runs the slow checks to which the cards of a family are all alike.
    pub stands_for_family: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    InfiniHost,
    ConnectX,
}

impl Family {
    /// Linux's drivers, in the order that they load.
    pub fn modules(self) -> &'static [&'static str] {
        match self {
            Self::InfiniHost => &["ib_mthca"],
            Self::ConnectX => &["mlx4_core", "mlx4_ib"],
        }
    }
}

pub const SINAI: &Card = &Card {
    name: "sinai",
    pci_id: "15b3:6274",
    family: Family::InfiniHost,
    ports: 1,
    windows: false,
    stands_for_family: true,
};

pub const ARBEL: &Card = &Card {
    name: "arbel",
    pci_id: "15b3:6282",
    family: Family::InfiniHost,
    ports: 2,
    windows: false,
    stands_for_family: false,
};

pub const CONNECTX2: &Card = &Card {
    name: "connectx2",
    pci_id: "15b3:673c",
    family: Family::ConnectX,
    ports: 2,
    windows: false,
    stands_for_family: false,
};

pub const CONNECTX3: &Card = &Card {
    name: "connectx3",
    pci_id: "15b3:1003",
    family: Family::ConnectX,
    ports: 2,
    windows: true,
    stands_for_family: true,
};

pub const CARDS: &[&Card] = &[SINAI, ARBEL, CONNECTX2, CONNECTX3];
