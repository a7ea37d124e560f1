//! The ICM entries of the objects that the card has.
//!
//! Contexts live in the model's own structs. But silicon keeps them in ICM, so the card writes
//! there too, and notices when the host does.

use std::collections::BTreeMap;
use std::ops::Range;

use uhca_fw_cmds::context::Mpt;
use uhca_fw_cmds::icm::Object;
use uhca_fw_cmds::{Family, Layout, PAGE_BYTES};
use zerocopy::{FromZeros, IntoBytes};

use super::Chip;
use super::budget::Charge;
use crate::card::memory::Denied;
use crate::card::refusal::Answer;
use crate::rules::{Named, Rule};

/// What stands for a context whose form in ICM is unknown.
const SCRIBBLE: [u8; PAGE_BYTES] = [0xc5; PAGE_BYTES];

/// The most that the model allocates for one object, but for its work.
fn price(object: Object) -> usize {
    match object {
        Object::Qp => 8 << 10,
        Object::Srq => 3 << 10,
        _ => 512,
    }
}

struct Held {
    owner: Named,
    bytes: usize,
    /// What a region's entry holds. Any other holds a scribble.
    contents: Option<Box<[u8]>>,
}

impl Held {
    fn contents(&self) -> &[u8] {
        self.contents.as_deref().unwrap_or(&SCRIBBLE[..self.bytes])
    }
}

/// Both maps are by ICM address.
#[derive(Default)]
pub struct Custody {
    held: BTreeMap<u64, Held>,
    /// The indexes of mlx4 regions that were taken back, which the host may edit in place.
    returned: BTreeMap<u64, u32>,
    for_objects: Charge,
    for_returned: Charge,
}

impl Custody {
    /// An entry that lies in the range, wholly or partly.
    fn within(&self, range: Range<u64>) -> Option<(u64, &Held)> {
        let (&start, held) = self.held.range(..range.end).next_back()?;
        (start.saturating_add(held.bytes as u64) > range.start).then_some((start, held))
    }
}

impl Chip {
    fn entries(&self, object: Object, index: u32) -> impl Iterator<Item = (u64, u64)> + use<> {
        let tables = self.tables.tables(self.family, &self.spec.limits, object);
        tables.map(move |table| (table.entry(index), table.entry_bytes))
    }

    fn count_object(&mut self, gone: usize, new: usize) {
        (self.custody.for_objects).change(&self.budget.objects, gone, new);
    }

    fn count_returned(&mut self) {
        let bytes = self.custody.returned.len() * 2 * size_of::<(u64, u32)>();
        (self.custody.for_returned).set(&self.budget.objects, bytes);
    }

    /// Starts to use a queue's entry in each table.
    pub fn hold_queue(&mut self, object: Object, owner: Named) {
        self.count_object(0, price(object));
        for (start, bytes) in self.entries(object, self.index(object, owner.1)) {
            self.hold(owner, start, bytes);
        }
    }

    pub fn let_go_of_queue(&mut self, object: Object, number: u32) {
        self.count_object(price(object), 0);
        for (start, _) in self.entries(object, self.index(object, number)) {
            self.give_up(start);
        }
    }

    /// Starts to use a range, as far as its page goes.
    pub fn hold(&mut self, owner: Named, start: u64, bytes: u64) {
        let bytes = (bytes as usize).min(PAGE_BYTES - start as usize % PAGE_BYTES);
        self.keep(
            start,
            Held {
                owner,
                bytes,
                contents: None,
            },
        );
    }

    fn keep(&mut self, start: u64, held: Held) {
        let range = start..start.saturating_add(held.bytes as u64);
        if let Some((_, other)) = self.custody.within(range) {
            let detail = format_args!("its ICM at {start:#x} is that of {} too", other.owner);
            return self.rules.broke(Rule::IcmWritten, held.owner, detail);
        }
        self.write_icm(held.owner, start, held.contents());
        self.custody.held.insert(start, held);
    }

    fn write_icm(&mut self, owner: Named, start: u64, bytes: &[u8]) {
        if let Err(denied) = self.memory.write_icm(start, bytes) {
            denied.blame(&mut self.rules, owner);
        }
    }

    /// Ceases to use the range at `start`, if `owner` has it.
    pub fn let_go(&mut self, owner: Named, start: u64) {
        if self
            .custody
            .held
            .get(&start)
            .is_some_and(|held| held.owner == owner)
        {
            self.give_up(start);
        }
    }

    /// The range must be as the card left it.
    fn give_up(&mut self, start: u64) {
        let Some(held) = self.custody.held.remove(&start) else {
            return;
        };
        let found = &mut [0; PAGE_BYTES][..held.bytes];
        if let Err(denied) = self.memory.read_icm(start, found) {
            return denied.blame(&mut self.rules, held.owner);
        }
        if found != held.contents() {
            let same = found
                .iter()
                .zip(held.contents())
                .take_while(|(a, b)| a == b)
                .count();
            let (at, now) = (start + same as u64, &found[same..found.len().min(same + 8)]);
            let detail = format_args!("the host wrote {now:02x?} over its ICM at {at:#x}");
            self.rules.broke(Rule::IcmWritten, held.owner, detail);
        }
    }

    fn region_entry(&self, index: u32) -> u64 {
        self.entries(Object::Mpt, index)
            .next()
            .unwrap_or_default()
            .0
    }

    pub(super) fn hold_region(&mut self, index: u32, mpt: Mpt) {
        let start = self.region_entry(index);
        let entry = Mpt {
            owner: Mpt::HARDWARE_OWNS,
            ..mpt
        }
        .encode_for(self.family);
        self.custody.returned.remove(&start);
        self.count_returned();
        self.count_object(0, price(Object::Mpt));
        let (owner, contents) = (Named("region", index), Some(entry.as_bytes().into()));
        self.keep(
            start,
            Held {
                owner,
                bytes: Mpt::BYTES,
                contents,
            },
        );
    }

    pub(super) fn let_go_of_region(&mut self, index: u32, mpt: Mpt) {
        let start = self.region_entry(index);
        self.give_up(start);
        let entry = Mpt {
            owner: Mpt::SOFTWARE_OWNS,
            ..mpt
        }
        .encode_for(self.family);
        self.write_icm(Named("region", index), start, entry.as_bytes());
        if self.family == Family::Mlx4 {
            self.custody.returned.insert(start, index);
        }
        self.count_returned();
        self.count_object(price(Object::Mpt), 0);
    }

    /// SYNC_TPT: forgets cached translations, and takes the regions that were handed over in place.
    pub fn sync_translations(&mut self) -> Answer<()> {
        self.memory.cache.clear();
        for (start, index) in self.custody.returned.clone() {
            let mut raw = <Mpt as Layout>::Raw::new_zeroed();
            self.memory.read_icm(start, raw.as_mut_bytes())?;
            let mpt = Mpt::decode_for(self.family, &raw);
            if mpt.owner == Mpt::HARDWARE_OWNS {
                self.create_region(index, mpt)?;
            }
        }
        Ok(())
    }

    /// Notes that a range of ICM loses its memory, which no object may be using.
    pub fn vacate_icm(&mut self, range: Range<u64>) {
        if let Some((start, held)) = self.custody.within(range.clone()) {
            Denied::Icm(start).blame(&mut self.rules, held.owner);
        }
        self.custody
            .returned
            .extract_if(range, |_, _| true)
            .for_each(drop);
        self.count_returned();
    }

    /// mthca's firmware takes new ICM to be zero.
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
