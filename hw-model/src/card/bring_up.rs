//! Bring-up and its reverse: QUERY_FW, MAP_FA, RUN_FW, the ICM commands, INIT_HCA and CLOSE_HCA.

use std::collections::BTreeMap;
use std::ops::Range;

use uhca_fw_cmds::command::{Bytes, MapList};
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::icm::{InitHca, MapEntry, MttEntry, Object, Table};
use uhca_fw_cmds::query::{Adapter, Firmware};
use uhca_fw_cmds::{Family, Layout, Word};
use zerocopy::IntoBytes;

use super::Card;
use super::memory::PAGE;
use super::refusal::{Answer, Refusal, check_field, out_of_order, refuse};
use crate::rules::Rule;

/// 4 GiB of ICM, which bounds the memory that a guest can make the model use.
const MAX_ICM_PAGES: u64 = 1 << 20;

/// The pages of a new block of ICM that must be zero: all of the largest block that Linux maps.
const CHECKED_PAGES: u64 = 64;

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

/// What the firmware does with host memory that a MAP command has given it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Area,
    Auxiliary,
    Icm,
}

/// The end and the purpose of each range that the firmware has, by bus address.
#[derive(Default)]
struct MappedRanges(BTreeMap<u64, (u64, Purpose)>);

impl MappedRanges {
    fn add(&mut self, start: u64, pages: u64, purpose: Purpose) {
        if (self.0.len() as u64) < 2 * MAX_ICM_PAGES {
            self.0.insert(start, (start + pages * PAGE, purpose));
        }
    }

    /// Adds `blocks`, and returns how many pages they have.
    fn add_all(&mut self, blocks: &[(MapEntry, u64)], purpose: Purpose) -> u64 {
        for (entry, pages) in blocks {
            self.add(entry.address(), *pages, purpose);
        }
        blocks.iter().map(|(_, pages)| pages).sum()
    }
}

#[derive(Default)]
pub struct BringUp {
    pub phase: Phase,
    area_pages: u64,
    icm_bytes: u64,
    auxiliary_pages_missing: u64,
    ranges: MappedRanges,
}

impl Card {
    pub(super) fn require(&self, phases: impl std::ops::RangeBounds<Phase>) -> Answer<()> {
        let phase = self.volatile.firmware.phase;
        if phases.contains(&phase) {
            return Ok(());
        }
        out_of_order(format!("the card is in phase {phase:?}"))
    }

    pub(super) fn query_fw(&self) -> Firmware {
        match self.res.family {
            Family::Mthca => self.query_mthca_fw(),
            Family::Mlx4 => self.res.spec.firmware,
        }
    }

    pub(super) fn query_dev_lim(&self) -> Answer<Bytes<0x100>> {
        self.require(Phase::FirmwareRunning..)?;
        let spec = &self.res.spec;
        let mut words = spec.limits.encode_for(spec.family);
        for &(offset, bits) in &spec.empty_claims {
            if let Some(word) = words.get_mut(offset / size_of::<Word>()) {
                *word |= Word::new(bits);
            }
        }
        let mut answer = Bytes([0; 0x100]);
        answer.0.copy_from_slice(words.as_bytes());
        Ok(answer)
    }

    pub(super) fn query_adapter(&self) -> Adapter {
        Adapter {
            // That of a ConnectX-3 Pro, and a guess for the others.
            interrupt_bit: 63,
            board_id: Adapter::reverse_words(*b"UHCA_MODEL\0\0\0\0\0\0"),
            ..Default::default()
        }
    }

    /// The checked blocks of a MAP command, each with its number of pages.
    fn blocks(&self, count: u32, list: &MapList) -> Answer<Vec<(MapEntry, u64)>> {
        if count as usize > MapList::CAPACITY {
            let detail = format!("{count} entries");
            return refuse(Status::BAD_PARAMETER, Rule::MapEntry, detail);
        }
        let check = |entry: MapEntry| {
            let bytes = entry
                .bytes()
                .filter(|&bytes| entry.address().is_multiple_of(bytes));
            let bytes = bytes.ok_or_else(|| {
                Refusal::broken(Status::BAD_PARAMETER, Rule::MapEntry, format!("{entry:x?}"))
            })?;
            (self.res.memory.host).check(entry.address(), bytes as usize)?;
            Ok((entry, bytes / PAGE))
        };
        list.entries().take(count as usize).map(check).collect()
    }

    /// Checks that the firmware has none of the memory that is about to lose its mapping.
    pub fn check_unmapping(&mut self, gone: Range<u64>) {
        let MappedRanges(ranges) = &self.volatile.firmware.ranges;
        if let Some((&start, &(end, purpose))) = ranges.range(..gone.end).next_back()
            && end > gone.start
            && self.is_bus_master()
        {
            let what = match purpose {
                Purpose::Area => "the firmware area",
                Purpose::Auxiliary => "the auxiliary memory",
                Purpose::Icm => "ICM",
            };
            let detail = format_args!("bus addresses {start:#x}..{end:#x} lost their mapping");
            self.res.rules.broke(Rule::FreedWhileMapped, what, detail);
        }
    }

    /// MAP_FA. The model never touches the firmware area, so it only counts the pages.
    pub(super) fn map_fa(&mut self, count: u32, list: MapList) -> Answer<()> {
        self.require(..=Phase::Reset)?;
        let blocks = self.blocks(count, &list)?;
        let state = &mut self.volatile.firmware;
        let pages = state.ranges.add_all(&blocks, Purpose::Area);
        state.area_pages = state.area_pages.saturating_add(pages);
        Ok(())
    }

    pub(super) fn run_fw(&mut self) -> Answer<()> {
        self.require(..=Phase::Reset)?;
        let mapped = self.volatile.firmware.area_pages;
        let needed = self.res.spec.firmware.area_pages;
        if mapped < needed.into() {
            return out_of_order(format!(
                "{mapped} of the firmware's {needed} pages are mapped"
            ));
        }
        self.volatile.firmware.phase = Phase::FirmwareRunning;
        Ok(())
    }

    pub(super) fn unmap_fa(&mut self) -> Answer<()> {
        self.require(..=Phase::IcmSized)?;
        self.volatile.firmware = BringUp::default();
        Ok(())
    }

    /// SET_ICM_SIZE, which returns the auxiliary pages needed. The true formula is unknown; this
    /// one gives what the logs of real cards show.
    pub(super) fn set_icm_size(&mut self, bytes: u64) -> Answer<u64> {
        self.require(Phase::FirmwareRunning..=Phase::IcmSized)?;
        let spec = &self.res.spec;
        if bytes > spec.limits.max_icm_bytes {
            let detail = format!("{bytes} bytes of ICM");
            return refuse(Status::EXCEEDS_LIMIT, Rule::TableLayout, detail);
        }
        let pages = (bytes.div_ceil(PAGE) * 8).div_ceil(PAGE) + spec.spare_auxiliary_pages;
        let state = &mut self.volatile.firmware;
        (state.phase, state.icm_bytes) = (Phase::IcmSized, bytes);
        state.auxiliary_pages_missing = pages;
        Ok(pages)
    }

    pub(super) fn map_icm_aux(&mut self, count: u32, list: MapList) -> Answer<()> {
        self.require(Phase::IcmSized..=Phase::IcmOpen)?;
        let blocks = self.blocks(count, &list)?;
        let state = &mut self.volatile.firmware;
        let pages = state.ranges.add_all(&blocks, Purpose::Auxiliary);
        state.auxiliary_pages_missing = state.auxiliary_pages_missing.saturating_sub(pages);
        if state.auxiliary_pages_missing == 0 {
            state.phase = Phase::IcmOpen;
        }
        Ok(())
    }

    pub(super) fn unmap_icm_aux(&mut self) -> Answer<()> {
        self.require(Phase::IcmSized..=Phase::IcmOpen)?;
        if let Some(page) = self.res.memory.icm.keys().min() {
            return out_of_order(format!("ICM at {:#x} is still mapped", page * PAGE));
        }
        self.volatile.firmware.phase = Phase::FirmwareRunning;
        let MappedRanges(ranges) = &mut self.volatile.firmware.ranges;
        ranges.retain(|_, (_, purpose)| *purpose != Purpose::Auxiliary);
        Ok(())
    }

    /// MAP_ICM. Linux maps past the declared size and the end of a table, so neither is checked. It
    /// also maps a page of doorbell records again, when a new queue follows that page's last one.
    pub(super) fn map_icm(&mut self, count: u32, list: MapList) -> Answer<()> {
        self.require(Phase::IcmOpen..)?;
        let tables = &self.res.tables;
        let quirks = self.res.quirks;
        let is_running = self.volatile.firmware.phase == Phase::Running;
        let records = if is_running && quirks.records_in_icm {
            tables.records(0).base..tables.records(1 << tables.log_uars.min(31)).base
        } else {
            0..0
        };
        for (entry, pages) in self.blocks(count, &list)? {
            let icm = &mut self.res.memory.icm;
            if icm.len() as u64 + pages > MAX_ICM_PAGES {
                return Err(Refusal::plain(Status::EXCEEDS_LIMIT));
            }
            let first = entry.icm_address / PAGE;
            let again = (first..first + pages).any(|page| icm.contains_key(&page));
            if !entry.icm_address.is_multiple_of(PAGE)
                || again && !records.contains(&entry.icm_address)
            {
                return refuse(Status::BAD_PARAMETER, Rule::MapEntry, format!("{entry:x?}"));
            }
            let ranges = &mut self.volatile.firmware.ranges;
            for (page, iova) in (0..pages).map(|page| (first + page, entry.address() + page * PAGE))
            {
                if let Some(old) = icm.insert(page, iova) {
                    ranges.0.remove(&old);
                }
                ranges.add(iova, 1, Purpose::Icm);
            }
            // iPXE clears nothing, and maps all of its ICM before INIT_HCA.
            if is_running && quirks.needs_clean_icm && !records.contains(&entry.icm_address) {
                let end = first + pages.min(CHECKED_PAGES);
                self.res.check_clean(first * PAGE..end.saturating_mul(PAGE));
            }
        }
        Ok(())
    }

    /// UNMAP_ICM. Linux names more pages than it mapped, so holes are no error.
    pub(super) fn unmap_icm(&mut self, pages: u32, start: u64) -> Answer<()> {
        self.require(Phase::IcmOpen..)?;
        let range = start / PAGE..start / PAGE + u64::from(pages);
        self.res
            .release_icm(range.start * PAGE..range.end.saturating_mul(PAGE));
        let (icm, MappedRanges(ranges)) =
            (&mut self.res.memory.icm, &mut self.volatile.firmware.ranges);
        let remove_range = |iova| _ = ranges.remove(&iova);
        // Walks the shorter of the two, as a host may unmap chunk by chunk, or name terabytes.
        if pages as usize <= icm.capacity() {
            range
                .filter_map(|page| icm.remove(&page))
                .for_each(remove_range);
        } else {
            let gone = icm.extract_if(|page, _| range.contains(page));
            gone.map(|(_, iova)| iova).for_each(remove_range);
        }
        Ok(())
    }

    pub(super) fn init_hca(&mut self, tables: InitHca) -> Answer<()> {
        self.require(Phase::IcmOpen..=Phase::IcmOpen)?;
        let (version, limits) = (self.res.quirks.init_hca_version, self.res.spec.limits);
        let version_known = version.is_none_or(|version| version == tables.version);
        check_field(version_known, "version", &tables)?;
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
            check_field(offered || !asked, field, &tables)?;
        }
        self.check_layout(&tables)?;
        self.check_firmware_entries(&tables)?;
        self.res.tables = tables;
        self.res.index_masks =
            Object::ALL.map(|kind| tables.capacity(kind).next_power_of_two() - 1);
        self.res.memory.region_mask = tables.capacity(Object::Mpt) - 1;
        if limits.has_reserved_lkey {
            self.res.memory.reserve_lkey(limits.reserved_lkey);
        }
        self.volatile.firmware.phase = Phase::Running;
        Ok(())
    }

    /// The kinds of object that this card has.
    fn objects(&self) -> impl Iterator<Item = Object> + use<> {
        let has_srqs = self.res.spec.limits.features.srq;
        Object::ALL
            .into_iter()
            .filter(move |&object| object != Object::Srq || has_srqs)
    }

    fn check_layout(&self, tables: &InitHca) -> Answer<()> {
        let limits = &self.res.spec.limits;
        let mut taken: Vec<Range<u64>> = Vec::new();
        // With system EQs, Linux declares more of them than it leaves room for.
        let is_checked =
            |&object: &Object| object != Object::Eq || !self.res.has_system_eqs(tables);
        for object in self.objects().filter(is_checked) {
            let capacity = tables.capacity(object);
            let most = match object {
                Object::Eq => limits.most(object).max(self.res.quirks.eq_table_entries),
                _ => limits.most(object),
            };
            for table in tables.tables(self.res.family, limits, object) {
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
                    return refuse(Status::BAD_PARAMETER, Rule::TableLayout, detail);
                }
                taken.push(range);
            }
        }
        Ok(())
    }

    /// Checks that the entries which the firmware uses from the start have ICM: the reserved ones,
    /// and the multicast table's hashed ones. Linux maps the rest of that only for simplicity.
    fn check_firmware_entries(&self, tables: &InitHca) -> Answer<()> {
        let res = &self.res;
        let limits = &res.spec.limits;
        let mtt = Table {
            base: tables.mtt_base * InitHca::BASE_UNIT,
            entry_bytes: MttEntry::BYTES as u64,
        };
        let mut needed = vec![
            (mtt, 1 << limits.log_reserved_mtts),
            (tables.multicast(), self.hashed_entries(tables)),
        ];
        for object in self.objects() {
            let reserved = |table| (table, res.reserved_with(tables, object));
            needed.extend(tables.tables(res.family, limits, object).map(reserved));
        }
        needed.into_iter().try_for_each(|(table, entries)| {
            res.check_icm(table.base, table.entry_bytes * u64::from(entries))
        })
    }

    /// CLOSE_HCA. Whatever objects the card still has are forgotten.
    pub(super) fn close_hca(&mut self) -> Answer<()> {
        let icm = std::mem::take(&mut self.res.memory.icm);
        self.res.reset();
        self.res.memory.icm = icm;
        self.volatile.qps = Default::default();
        self.volatile.special_qps = [None; 2];
        self.volatile.groups = Default::default();
        self.volatile.smp_firewall = Default::default();
        self.volatile.firmware.phase = Phase::IcmOpen;
        Ok(())
    }
}
