//! A seeded card's cache of MTT entries, which finds a driver that changes one in use.

use std::cell::{Cell, RefCell};

use rustc_hash::FxHashMap;
use uhca_fw_cmds::Layout;
use uhca_fw_cmds::icm::MttEntry;

use crate::rules::{Rule, RuleLog};

/// Past this many, all are forgotten.
const CAPACITY: usize = 1 << 16;

type Raw = <MttEntry as Layout>::Raw;

/// The cached entries. Translating only borrows the card's memory, hence the cells.
#[derive(Default)]
pub struct MttCache {
    /// By the ICM address of a list's first entry, then by that of the entry.
    lists: RefCell<FxHashMap<u64, FxHashMap<u64, Raw>>>,
    entries: Cell<usize>,
    /// The address of an entry that has changed, with its old and new value.
    stale: Cell<Option<(u64, MttEntry, MttEntry)>>,
}

impl MttCache {
    /// The entry at `address` in `list` as the card first saw it. It is now `current`.
    #[inline(never)]
    pub fn lookup(&self, list: u64, address: u64, current: Raw) -> Raw {
        if self.entries.get() >= CAPACITY {
            self.clear();
        }
        let mut lists = self.lists.borrow_mut();
        let cached = *lists
            .entry(list)
            .or_default()
            .entry(address)
            .or_insert_with(|| {
                self.entries.update(|count| count + 1);
                current
            });
        let (was, is) = (MttEntry::decode(&cached), MttEntry::decode(&current));
        if was != is {
            self.stale.set(Some((address, was, is)));
        }
        cached
    }

    /// Forgets a list that is being handed over afresh.
    pub fn forget(&self, list: u64) {
        let gone = self.lists.borrow_mut().remove(&list).unwrap_or_default();
        self.entries.update(|count| count - gone.len());
    }

    pub fn clear(&self) {
        self.lists.borrow_mut().clear();
        self.entries.set(0);
    }

    /// Records the last use of a stale entry, if there was one.
    pub fn report(&self, rules: &mut RuleLog) {
        if let Some((address, cached, current)) = self.stale.take() {
            let detail = format_args!("the card used {cached:x?}, which has become {current:x?}");
            rules.broke(
                Rule::StaleTranslation,
                format_args!("the MTT entry at {address:#x}"),
                detail,
            );
        }
    }
}
