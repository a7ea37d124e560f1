//! A guard on the ICM entries of the objects that the card has.
//!
//! Contexts live in the model's own structs. But silicon keeps them in ICM, so the card writes
//! there too, and notices when the host does.

use std::collections::BTreeMap;
use std::ops::Range;

use uhca_fw_cmds::context::Mpt;
use uhca_fw_cmds::icm::Object;
use uhca_fw_cmds::{Layout, PAGE_BYTES};
use zerocopy::{FromZeros, IntoBytes};

use super::Resources;
use super::budget::Charge;
use crate::card::memory::Denied;
use crate::card::refusal::Answer;
use crate::rules::{Named, Rule};

/// What the card writes for a context whose form in ICM is unknown.
const PATTERN: [u8; PAGE_BYTES] = [0xc5; PAGE_BYTES];

/// The most that the model allocates for one object, but for its work.
fn cost(object: Object) -> usize {
    match object {
        Object::Qp => 8 << 10,
        Object::Srq => 3 << 10,
        _ => 512,
    }
}

struct Guarded {
    owner: Named,
    bytes: usize,
    /// An MPT entry's bytes. Any other entry holds [`PATTERN`].
    contents: Option<Box<[u8]>>,
}

impl Guarded {
    fn contents(&self) -> &[u8] {
        self.contents.as_deref().unwrap_or(&PATTERN[..self.bytes])
    }
}

/// The guarded entries and the returned ones, each by ICM address.
#[derive(Default)]
pub struct IcmGuard {
    guarded: BTreeMap<u64, Guarded>,
    /// The indexes of the MPT entries that the host has taken back, and may edit in place.
    returned: BTreeMap<u64, u32>,
    for_objects: Charge,
    for_returned: Charge,
}

impl IcmGuard {
    /// An entry that lies in the range, wholly or partly.
    fn within(&self, range: Range<u64>) -> Option<(u64, &Guarded)> {
        let (&start, guarded) = self.guarded.range(..range.end).next_back()?;
        (start.saturating_add(guarded.bytes as u64) > range.start).then_some((start, guarded))
    }
}

impl Resources {
    fn entries(&self, object: Object, index: u32) -> impl Iterator<Item = (u64, u64)> + use<> {
        let tables = self.tables.tables(self.family, &self.spec.limits, object);
        tables.map(move |table| (table.entry(index), table.entry_bytes))
    }

    fn count_object(&mut self, gone: usize, new: usize) {
        (self.icm_guard.for_objects).change(&self.budget.objects, gone, new);
    }

    fn count_returned(&mut self) {
        let bytes = self.icm_guard.returned.len() * 2 * size_of::<(u64, u32)>();
        (self.icm_guard.for_returned).set(&self.budget.objects, bytes);
    }

    /// Guards a queue's entry in each ICM table.
    pub fn guard_queue(&mut self, object: Object, owner: Named) {
        self.count_object(0, cost(object));
        for (start, bytes) in self.entries(object, self.index(object, owner.1)) {
            self.guard(owner, start, bytes);
        }
    }

    pub fn unguard_queue(&mut self, object: Object, number: u32) {
        self.count_object(cost(object), 0);
        for (start, _) in self.entries(object, self.index(object, number)) {
            self.verify_and_remove(start);
        }
    }

    /// Guards a range, as far as its page goes.
    pub fn guard(&mut self, owner: Named, start: u64, bytes: u64) {
        let bytes = (bytes as usize).min(PAGE_BYTES - start as usize % PAGE_BYTES);
        self.add_guarded(owner, start, bytes, None);
    }

    fn add_guarded(&mut self, owner: Named, start: u64, bytes: usize, contents: Option<Box<[u8]>>) {
        let guarded = Guarded {
            owner,
            bytes,
            contents,
        };
        let range = start..start.saturating_add(guarded.bytes as u64);
        if let Some((_, other)) = self.icm_guard.within(range) {
            let detail = format_args!("its ICM at {start:#x} is that of {} too", other.owner);
            return self.rules.broke(Rule::IcmWritten, guarded.owner, detail);
        }
        self.write_icm(guarded.owner, start, guarded.contents());
        self.icm_guard.guarded.insert(start, guarded);
    }

    fn write_icm(&mut self, owner: Named, start: u64, bytes: &[u8]) {
        if let Err(denied) = self.memory.write_icm(start, bytes) {
            denied.report(&mut self.rules, owner);
        }
    }

    /// Stops guarding the range at `start`, if `owner` has it.
    pub fn unguard(&mut self, owner: Named, start: u64) {
        let guarded = self.icm_guard.guarded.get(&start);
        if guarded.is_some_and(|guarded| guarded.owner == owner) {
            self.verify_and_remove(start);
        }
    }

    /// Stops guarding a range, which must be as the card left it.
    fn verify_and_remove(&mut self, start: u64) {
        let Some(guarded) = self.icm_guard.guarded.remove(&start) else {
            return;
        };
        let found = &mut [0; PAGE_BYTES][..guarded.bytes];
        if let Err(denied) = self.memory.read_icm(start, found) {
            return denied.report(&mut self.rules, guarded.owner);
        }
        if found != guarded.contents() {
            let same = found
                .iter()
                .zip(guarded.contents())
                .take_while(|(a, b)| a == b)
                .count();
            let (at, now) = (start + same as u64, &found[same..found.len().min(same + 8)]);
            let detail = format_args!("the host wrote {now:02x?} over its ICM at {at:#x}");
            self.rules.broke(Rule::IcmWritten, guarded.owner, detail);
        }
    }

    fn mpt_address(&self, index: u32) -> u64 {
        self.entries(Object::Mpt, index)
            .next()
            .unwrap_or_default()
            .0
    }

    pub(super) fn guard_mpt(&mut self, index: u32, mut mpt: Mpt) {
        let start = self.mpt_address(index);
        mpt.owner = Mpt::HARDWARE_OWNS;
        let entry = mpt.encode_for(self.family);
        self.icm_guard.returned.remove(&start);
        self.count_returned();
        self.count_object(0, cost(Object::Mpt));
        let (owner, contents) = (Named("region", index), Some(entry.as_bytes().into()));
        self.add_guarded(owner, start, Mpt::BYTES, contents);
    }

    pub(super) fn unguard_mpt(&mut self, index: u32, mut mpt: Mpt) {
        let start = self.mpt_address(index);
        self.verify_and_remove(start);
        mpt.owner = Mpt::SOFTWARE_OWNS;
        let entry = mpt.encode_for(self.family);
        self.write_icm(Named("region", index), start, entry.as_bytes());
        if self.quirks.edits_mpt_in_place {
            self.icm_guard.returned.insert(start, index);
        }
        self.count_returned();
        self.count_object(cost(Object::Mpt), 0);
    }

    /// SYNC_TPT: empties the MTT cache, and takes the MPT entries that were handed over in place.
    pub fn sync_tpt(&mut self) -> Answer<()> {
        self.memory.mtt_cache.clear();
        for (start, index) in self.icm_guard.returned.clone() {
            let mut raw = <Mpt as Layout>::Raw::new_zeroed();
            self.memory.read_icm(start, raw.as_mut_bytes())?;
            let mpt = Mpt::decode_for(self.family, &raw);
            if mpt.owner == Mpt::HARDWARE_OWNS {
                self.sw2hw_mpt(index, mpt)?;
            }
        }
        Ok(())
    }

    /// Notes that a range of ICM loses its memory, which no object may be using.
    pub fn release_icm(&mut self, range: Range<u64>) {
        if let Some((start, guarded)) = self.icm_guard.within(range.clone()) {
            Denied::Icm(start).report(&mut self.rules, guarded.owner);
        }
        self.icm_guard
            .returned
            .extract_if(range, |_, _| true)
            .for_each(drop);
        self.count_returned();
    }

    /// Checks that new ICM is zero.
    pub fn check_clean(&mut self, range: Range<u64>) {
        let mut page = [0; PAGE_BYTES];
        for start in range.step_by(PAGE_BYTES) {
            if self.memory.read_icm(start, &mut page).is_ok() && page != [0; PAGE_BYTES] {
                let clean = page.iter().take_while(|&&byte| byte == 0).count();
                let detail = format_args!("it has {:#04x} at offset {clean:#x}", page[clean]);
                let object = format_args!("the ICM page at {start:#x}");
                return self.rules.broke(Rule::DirtyIcm, object, detail);
            }
        }
    }
}
