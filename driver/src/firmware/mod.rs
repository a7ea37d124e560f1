//! What both families share below verbs: commands, ICM, regions and events.

mod boot;
mod commands;
mod eq;
mod error_buffer;
mod icm;
mod multicast;
mod profile;
mod regions;
mod undo;

use std::sync::{Arc, Mutex};

pub(crate) use boot::Boot;
pub(crate) use commands::Commands;
pub(crate) use eq::{Eq, EqSet};
pub(crate) use error_buffer::ErrorBuffer;
use icm::Icm;
use multicast::MulticastTable;
pub(crate) use profile::{LinuxSizes, Profile, Quirks};
pub(crate) use regions::{Exposure, MptEntry, RingAddress};
use uhca_fw_cmds::Family;
use uhca_fw_cmds::icm::{InitHca, Object};
use uhca_fw_cmds::port::PortLimits;
use uhca_fw_cmds::query::{self, DeviceLimits};
pub(crate) use undo::Undo;

use crate::Result;
use crate::numbers::{Number, Numbers};
use crate::pci::Pci;
use crate::ranges::Ranges;

/// A running card's tables, and who has what in them. Dropping it stops the card.
pub(crate) struct Firmware {
    pub family: Family,
    pub pci: Arc<Pci>,
    pub commands: Arc<Commands>,
    pub about: query::Firmware,
    pub limits: DeviceLimits,
    pub ports: Vec<PortLimits>,
    pub tables: InitHca,
    pub quirks: Quirks,
    pub icm: Arc<Icm>,
    pub pds: Numbers,
    pub multicast: MulticastTable,
    /// In the order of [`Object::ALL`].
    objects: [Numbers; Object::ALL.len()],
    translations: Arc<Mutex<Ranges>>,
    pub translation_entries: u32,
    _undo: Undo,
}

impl Firmware {
    pub fn numbers(&self, object: Object) -> &Numbers {
        &self.objects[object as usize]
    }

    /// Takes an index for a new object, with ICM behind its entry in every table that has one.
    pub fn allocate(&self, object: Object) -> Result<Number> {
        let number = self.numbers(object).take()?;
        for table in self.tables.tables(self.family, &self.limits, object) {
            self.icm
                .back(table.entry(number.index), table.entry_bytes)?;
        }
        Ok(number)
    }

    pub fn undo(&self) -> Undo {
        Undo::new(self.commands.clone())
    }
}
