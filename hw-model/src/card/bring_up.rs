//! The commands that take a card from reset to running, and back.

use std::collections::BTreeMap;
use std::ops::Range;

use uhca_fw_cmds::command::{Bytes, MapList};
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::icm::{InitHca, MapEntry, MttEntry, Object, Table};
use uhca_fw_cmds::query::{Adapter, Firmware};
use uhca_fw_cmds::{Family, Layout, Word, mlx4};
use zerocopy::IntoBytes;

use super::Card;
use super::memory::{Denied, PAGE};
use super::refusal::{Answer, Refusal};
use crate::rules::Rule;

/// 4 GiB of ICM, which bounds the memory that a guest can make the model use.
const MAX_ICM_PAGES: u64 = 1 << 20;

/// How much of a new block of ICM is checked for dirt: all of the largest that Linux maps.
const CHECKED_PAGES: u64 = 64;

/// A table of EQs may have this many entries on any mlx4 card. iPXE leaves room for eight after the
/// firmware's, and rounds up, whatever the card's limit.
const MLX4_EQ_ENTRIES: u32 = 64;

/// How far bring-up has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    #[default]
    Reset,
    FirmwareRunning,
    IcmSized,
    /// The auxiliary memory is all there, so ICM can be mapped.
    IcmOpen,
    Running,
}

/// What the firmware does with memory that it has been lent.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Area,
    Auxiliary,
    Icm,
}

/// The end and the use of each range that is lent, by bus address.
#[derive(Default)]
struct Lent(BTreeMap<u64, (u64, Use)>);

impl Lent {
    fn add(&mut self, start: u64, pages: u64, purpose: Use) {
        if (self.0.len() as u64) < 2 * MAX_ICM_PAGES {
            self.0.insert(start, (start + pages * PAGE, purpose));
        }
    }

    /// Returns their pages.
    fn add_all(&mut self, blocks: &[(MapEntry, u64)], purpose: Use) -> u64 {
        for (entry, pages) in blocks {
            self.add(entry.address(), *pages, purpose);
        }
        blocks.iter().map(|(_, pages)| pages).sum()
    }
}

#[derive(Default)]
pub struct Progress {
    pub phase: Phase,
    /// Whether CLOSE_HCA has run since the reset.
    pub was_closed: bool,
    area_pages: u64,
    icm_bytes: u64,
    auxiliary_pages_missing: u64,
    lent: Lent,
}

impl Card {
    pub(super) fn require(&self, phases: impl std::ops::RangeBounds<Phase>) -> Answer<()> {
        let phase = self.volatile.firmware.phase;
        if phases.contains(&phase) {
            return Ok(());
        }
        Err(Refusal::out_of_order(format!(
            "the card is in phase {phase:?}"
        )))
    }

    pub(super) fn query_firmware(&self) -> Firmware {
        let mut firmware = self.chip.spec.firmware;
        if self.chip.family == Family::Mthca {
            let Firmware {
                clear_interrupt,
                error_buffer,
                eq_arm,
                eq_consumers,
                ..
            } = &mut firmware;
            for offset in [clear_interrupt, error_buffer, eq_arm, eq_consumers] {
                *offset |= self.config.register_bar_address();
            }
        }
        firmware
    }

    pub(super) fn query_limits(&self) -> Bytes<0x100> {
        let spec = &self.chip.spec;
        let mut words = spec.limits.encode_for(spec.family);
        for &(offset, bits) in &spec.empty_claims {
            if let Some(word) = words.get_mut(offset / size_of::<Word>()) {
                *word |= Word::new(bits);
            }
        }
        let mut answer = Bytes([0; 0x100]);
        answer.0.copy_from_slice(words.as_bytes());
        answer
    }

    pub(super) fn query_adapter(&self) -> Adapter {
        Adapter {
            // That of a ConnectX-3 Pro, and a guess for the others.
            interrupt_bit: 63,
            board_id: Adapter::reverse_words(*b"UHCA_MODEL\0\0\0\0\0\0"),
            ..Default::default()
        }
    }

    /// The blocks of a MAP command, each with its pages, once all are known to be sound.
    fn blocks(&self, count: u32, list: &MapList) -> Answer<Vec<(MapEntry, u64)>> {
        if count as usize > MapList::CAPACITY {
            return Err(Refusal::broken(
                Status::BAD_PARAMETER,
                Rule::MapEntry,
                format!("{count} entries"),
            ));
        }
        let check = |entry: MapEntry| {
            let bytes = entry
                .bytes()
                .filter(|&bytes| entry.address().is_multiple_of(bytes));
            let bytes = bytes.ok_or_else(|| {
                Refusal::broken(Status::BAD_PARAMETER, Rule::MapEntry, format!("{entry:x?}"))
            })?;
            self.chip
                .memory
                .host
                .check(entry.address(), bytes as usize)
                .map_err(Denied::from)?;
            Ok((entry, bytes / PAGE))
        };
        list.entries().take(count as usize).map(check).collect()
    }

    /// Checks that the firmware has none of the memory that is about to lose its mapping.
    pub fn check_unmapping(&mut self, gone: Range<u64>) {
        let Lent(lent) = &self.volatile.firmware.lent;
        if let Some((&start, &(end, purpose))) = lent.range(..gone.end).next_back()
            && end > gone.start
            && self.is_bus_master()
        {
            let what = match purpose {
                Use::Area => "the firmware area",
                Use::Auxiliary => "the auxiliary memory",
                Use::Icm => "ICM",
            };
            let detail = format_args!("bus addresses {start:#x}..{end:#x} lost their mapping");
            self.chip.rules.broke(Rule::FreedWhileMapped, what, detail);
        }
    }

    /// The model never touches the firmware area, so it only counts the pages.
    pub(super) fn map_firmware_area(&mut self, count: u32, list: MapList) -> Answer<()> {
        self.require(..=Phase::Reset)?;
        let blocks = self.blocks(count, &list)?;
        let progress = &mut self.volatile.firmware;
        progress.area_pages = progress
            .area_pages
            .saturating_add(progress.lent.add_all(&blocks, Use::Area));
        Ok(())
    }

    pub(super) fn run_firmware(&mut self) -> Answer<()> {
        self.require(..=Phase::Reset)?;
        let (mapped, needed) = (
            self.volatile.firmware.area_pages,
            self.chip.spec.firmware.area_pages,
        );
        if mapped < needed.into() {
            return Err(Refusal::out_of_order(format!(
                "{mapped} of the firmware's {needed} pages are mapped"
            )));
        }
        self.volatile.firmware.phase = Phase::FirmwareRunning;
        Ok(())
    }

    pub(super) fn unmap_firmware_area(&mut self) -> Answer<()> {
        self.require(..=Phase::IcmSized)?;
        self.volatile.firmware = Progress::default();
        Ok(())
    }

    /// The true formula is unknown. This one gives what the logs of real cards show.
    pub(super) fn set_icm_size(&mut self, bytes: u64) -> Answer<u64> {
        self.require(Phase::FirmwareRunning..=Phase::IcmSized)?;
        let spec = &self.chip.spec;
        if bytes > spec.limits.max_icm_bytes {
            return Err(Refusal::broken(
                Status::EXCEEDS_LIMIT,
                Rule::TableLayout,
                format!("{bytes} bytes of ICM"),
            ));
        }
        let pages = (bytes.div_ceil(PAGE) * 8).div_ceil(PAGE) + spec.spare_auxiliary_pages;
        let progress = &mut self.volatile.firmware;
        (
            progress.phase,
            progress.icm_bytes,
            progress.auxiliary_pages_missing,
        ) = (Phase::IcmSized, bytes, pages);
        Ok(pages)
    }

    pub(super) fn map_auxiliary(&mut self, count: u32, list: MapList) -> Answer<()> {
        self.require(Phase::IcmSized..=Phase::IcmOpen)?;
        let blocks = self.blocks(count, &list)?;
        let progress = &mut self.volatile.firmware;
        let pages = progress.lent.add_all(&blocks, Use::Auxiliary);
        progress.auxiliary_pages_missing = progress.auxiliary_pages_missing.saturating_sub(pages);
        if progress.auxiliary_pages_missing == 0 {
            progress.phase = Phase::IcmOpen;
        }
        Ok(())
    }

    pub(super) fn unmap_auxiliary(&mut self) -> Answer<()> {
        self.require(Phase::IcmSized..=Phase::IcmOpen)?;
        if let Some(page) = self.chip.memory.icm.keys().min() {
            return Err(Refusal::out_of_order(format!(
                "ICM at {:#x} is still mapped",
                page * PAGE
            )));
        }
        self.volatile.firmware.phase = Phase::FirmwareRunning;
        let Lent(lent) = &mut self.volatile.firmware.lent;
        lent.retain(|_, (_, purpose)| *purpose != Use::Auxiliary);
        Ok(())
    }

    /// Linux maps past the declared size and the end of a table, so neither is checked. It also maps
    /// a process's page of doorbell records again, when a new queue follows that page's last one.
    pub(super) fn map_icm(&mut self, count: u32, list: MapList) -> Answer<()> {
        self.require(Phase::IcmOpen..)?;
        let tables = &self.chip.tables;
        let is_running_mthca =
            self.chip.family == Family::Mthca && self.volatile.firmware.phase == Phase::Running;
        let records = if is_running_mthca {
            tables.records(0).base..tables.records(1 << tables.log_uars.min(31)).base
        } else {
            0..0
        };
        for (entry, pages) in self.blocks(count, &list)? {
            let icm = &mut self.chip.memory.icm;
            if icm.len() as u64 + pages > MAX_ICM_PAGES {
                return Err(Refusal::plain(Status::EXCEEDS_LIMIT));
            }
            let first = entry.icm_address / PAGE;
            let again = (first..first + pages).any(|page| icm.contains_key(&page));
            if !entry.icm_address.is_multiple_of(PAGE)
                || again && !records.contains(&entry.icm_address)
            {
                return Err(Refusal::broken(
                    Status::BAD_PARAMETER,
                    Rule::MapEntry,
                    format!("{entry:x?}"),
                ));
            }
            let lent = &mut self.volatile.firmware.lent;
            for (page, iova) in (0..pages).map(|page| (first + page, entry.address() + page * PAGE))
            {
                if let Some(old) = icm.insert(page, iova) {
                    lent.0.remove(&old);
                }
                lent.add(iova, 1, Use::Icm);
            }
            // iPXE clears nothing, and maps all of its ICM before INIT_HCA.
            if is_running_mthca && !records.contains(&entry.icm_address) {
                self.chip.check_clean(
                    first * PAGE..(first + pages.min(CHECKED_PAGES)).saturating_mul(PAGE),
                );
            }
        }
        Ok(())
    }

    /// Linux names more pages than it mapped, so holes are no error.
    pub(super) fn unmap_icm(&mut self, pages: u32, start: u64) -> Answer<()> {
        self.require(Phase::IcmOpen..)?;
        let range = start / PAGE..start / PAGE + u64::from(pages);
        self.chip
            .vacate_icm(range.start * PAGE..range.end.saturating_mul(PAGE));
        let (icm, Lent(lent)) = (&mut self.chip.memory.icm, &mut self.volatile.firmware.lent);
        let give_back = |iova| _ = lent.remove(&iova);
        // By whichever is shorter, as a host may unmap chunk by chunk, or name terabytes.
        if pages as usize <= icm.capacity() {
            range
                .filter_map(|page| icm.remove(&page))
                .for_each(give_back);
        } else {
            let gone = icm.extract_if(|page, _| range.contains(page));
            gone.map(|(_, iova)| iova).for_each(give_back);
        }
        Ok(())
    }

    pub(super) fn start(&mut self, tables: InitHca) -> Answer<()> {
        self.require(Phase::IcmOpen..=Phase::IcmOpen)?;
        let (family, limits) = (self.chip.family, self.chip.spec.limits);
        let version_known = family == Family::Mthca || tables.version == mlx4::INIT_HCA_VERSION;
        Refusal::unless_context(version_known, "version", &tables)?;
        let features = limits.features;
        let b0 = features.unicast_steering && features.multicast_steering;
        let is_named = tables.driver_name[0] != 0;
        for (asked, offered, field) in [
            (tables.wide_cqes, features.wide_cqes, "wide entries"),
            (tables.wide_eqes, features.wide_eqes, "wide entries"),
            (tables.counters, features.counters, "counters"),
            (tables.b0_steering, b0, "b0_steering"),
            (tables.cable_events, limits.cable_events, "cable_events"),
            (is_named, limits.takes_driver_name, "driver_name"),
        ] {
            Refusal::unless_context(offered || !asked, field, &tables)?;
        }
        self.check_layout(&tables)?;
        self.check_firmware_entries(&tables)?;
        self.chip.tables = tables;
        self.chip.index_masks =
            Object::ALL.map(|kind| tables.capacity(kind).next_power_of_two() - 1);
        self.chip.memory.region_mask = tables.capacity(Object::Mpt) - 1;
        if limits.has_reserved_lkey {
            self.chip.memory.reserve_lkey(limits.reserved_lkey);
        }
        self.volatile.firmware.phase = Phase::Running;
        Ok(())
    }

    /// The kinds of object that this card has.
    fn objects(&self) -> impl Iterator<Item = Object> + use<> {
        let has_srqs = self.chip.spec.limits.features.srq;
        Object::ALL
            .into_iter()
            .filter(move |&object| object != Object::Srq || has_srqs)
    }

    fn check_layout(&self, tables: &InitHca) -> Answer<()> {
        let limits = &self.chip.spec.limits;
        let mut taken: Vec<Range<u64>> = Vec::new();
        // With system EQs, Linux declares more of them than it leaves room for.
        for object in self
            .objects()
            .filter(|&object| object != Object::Eq || !self.chip.has_system_eqs(tables))
        {
            let capacity = tables.capacity(object);
            let most = match (object, self.chip.family) {
                (Object::Eq, Family::Mlx4) => limits.most(object).max(MLX4_EQ_ENTRIES),
                _ => limits.most(object),
            };
            for table in tables.tables(self.chip.family, limits, object) {
                let bytes = table.entry_bytes * u64::from(capacity);
                let range = table.base..table.base.saturating_add(bytes);
                if capacity > most
                    || !table.base.is_multiple_of(bytes)
                    || range.end > self.volatile.firmware.icm_bytes
                    || taken
                        .iter()
                        .any(|other| other.start < range.end && range.start < other.end)
                {
                    let detail = format!("a table of {capacity} {object:?} entries at {range:#x?}");
                    return Err(Refusal::broken(
                        Status::BAD_PARAMETER,
                        Rule::TableLayout,
                        detail,
                    ));
                }
                taken.push(range);
            }
        }
        Ok(())
    }

    /// The firmware uses its reserved entries from the start, and any packet can lead it to any
    /// hashed entry of the multicast table. Linux maps the rest of that only for simplicity.
    fn check_firmware_entries(&self, tables: &InitHca) -> Answer<()> {
        let chip = &self.chip;
        let limits = &chip.spec.limits;
        let translations = Table {
            base: tables.mtt_base * InitHca::BASE_UNIT,
            entry_bytes: MttEntry::BYTES as u64,
        };
        let mut needed = vec![
            (translations, 1 << limits.log_reserved_mtts),
            (tables.multicast(), self.hashed_entries(tables)),
        ];
        for object in self.objects() {
            needed.extend(
                tables
                    .tables(chip.family, limits, object)
                    .map(|table| (table, chip.reserved_with(tables, object))),
            );
        }
        needed.into_iter().try_for_each(|(table, entries)| {
            chip.check_icm(table.base, table.entry_bytes * u64::from(entries))
        })
    }

    /// Stops the card. Whatever it still has is forgotten.
    pub(super) fn stop(&mut self) -> Answer<()> {
        let icm = std::mem::take(&mut self.chip.memory.icm);
        self.chip.reset();
        self.chip.memory.icm = icm;
        self.volatile.qps.clear();
        self.volatile.special_qps = [None; 2];
        self.volatile.groups = Default::default();
        self.volatile.smp_firewall = Default::default();
        self.volatile.firmware.phase = Phase::IcmOpen;
        self.volatile.firmware.was_closed = true;
        Ok(())
    }
}
