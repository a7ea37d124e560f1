//! A region that goes through MTT entries, and a window onto it.

use uhca_fw_cmds::command::Sw2HwMpt;
use uhca_fw_cmds::context::Mpt;
use uhca_fw_cmds::icm::{InitHca, MttEntry};
use uhca_fw_cmds::{Family, LOG_PAGE_BYTES, Layout, PAGE_BYTES};

use super::Harness;
use crate::host::{DATA, behind, present};
use crate::queues::{REGION, whole_memory};

const PAGED: u32 = REGION + 8;
const WINDOW: u32 = REGION + 9;
pub const PAGED_KEY: u32 = Mpt::request_key(PAGED);
pub const WINDOW_KEY: u32 = Mpt::request_key(WINDOW);

/// The pages of the data area that the region has: some follow each other, and some do not.
pub const PAGES: [u64; 4] = [0, 2, 3, 1];
pub const PAGED_BYTES: u64 = (PAGES.len() * PAGE_BYTES) as u64;
/// Where its entries are in their table.
const MTT_OFFSET: u64 = 2 * PAGE_BYTES as u64;

impl Harness {
    fn mtt_base(&self) -> u64 {
        self.host.tables.mtt_base * InitHca::BASE_UNIT
    }

    /// The bus address of the entry for one of the region's pages.
    pub(super) fn mtt_entry(&self, page: usize) -> u64 {
        behind(self.mtt_base() + MTT_OFFSET) + (page * MttEntry::BYTES) as u64
    }

    pub(super) fn make_keys(&mut self) {
        for (index, page) in PAGES.into_iter().enumerate() {
            let entry = present(DATA + page * PAGE_BYTES as u64);
            self.host.store(self.mtt_entry(index), entry);
        }
        let family = self.host.family;
        let mut region = Mpt {
            physical: false,
            key: PAGED,
            start: DATA,
            length: PAGED_BYTES,
            translation: match family {
                Family::Mthca => self.mtt_base() + MTT_OFFSET,
                Family::Mlx4 => MTT_OFFSET,
            },
            log_page: LOG_PAGE_BYTES - Mpt::page_bias(family),
            ..whole_memory()
        };
        region.rights.bind = true;
        self.host.run::<Sw2HwMpt>(PAGED, &region);
        let window = Mpt {
            key: WINDOW,
            region: false,
            tied_to_qp: true,
            owner: Mpt::FREE,
            ..whole_memory()
        };
        self.host.run::<Sw2HwMpt>(WINDOW, &window);
    }
}
