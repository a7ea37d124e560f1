//! A ring that the card writes entries into: what CQs and EQs have in common.

use uhca_fw_cmds::cqe::{Cqe, ENTRY_BYTES, Owner, RawEntry};
use uhca_fw_cmds::{Family, Layout, PAGE_BYTES, Word};

use crate::error::Result;
use crate::pci::{Dma, DmaRing, Pci, RingEntry};

const WORD: usize = size_of::<Word>();
const WORDS: usize = ENTRY_BYTES / WORD;
const OWNER_OFFSET: usize = ENTRY_BYTES - WORD;

#[derive(Clone)]
pub(crate) struct EntryRing {
    cells: DmaRing<ENTRY_BYTES>,
    memory: Dma,
}

impl EntryRing {
    /// An empty ring of at least `entries`. In a `wide` one, each is the second half of 64 bytes.
    pub fn new(pci: &Pci, entries: u32, wide: bool) -> Result<Self> {
        let (entries, stride) = (entries.next_power_of_two(), ENTRY_BYTES << u32::from(wide));
        let memory = pci.memory.allocate(entries as usize * stride, PAGE_BYTES)?;
        let cells = DmaRing::new(&memory, entries, stride, stride - ENTRY_BYTES);
        (0..entries).for_each(|index| cells.at(index).store(OWNER_OFFSET, Owner::EMPTY.encode()));
        Ok(Self { cells, memory })
    }

    pub fn memory(&self) -> &Dma {
        &self.memory
    }

    #[inline(always)]
    pub fn entries(&self) -> u32 {
        self.cells.count()
    }

    pub fn log_entries(&self) -> u8 {
        self.entries().ilog2() as u8
    }

    /// A copy of entry number `index`, if the card has written it.
    #[inline(always)]
    pub fn peek(&self, family: Family, index: u32) -> Option<RawEntry> {
        self.copy(family, index, [true; WORDS])
    }

    /// As [`Self::peek`], with only a CQE's usual words. The compiler keeps every load of the
    /// card's memory, used or not.
    #[inline(always)]
    pub fn peek_usual(&self, family: Family, index: u32) -> Option<RawEntry> {
        self.copy(family, index, Cqe::USUAL_WORDS)
    }

    #[inline(always)]
    fn copy(&self, family: Family, index: u32, wanted: [bool; WORDS]) -> Option<RawEntry> {
        let entry = self.cells.at(index);
        let last = entry.acquire(OWNER_OFFSET);
        if Owner::decode(&last) != Owner::when_written(family, index, self.entries()) {
            return None;
        }
        Some(Self::words(entry, last[0], wanted))
    }

    #[inline(always)]
    fn words(entry: RingEntry<'_>, last: Word, wanted: [bool; WORDS]) -> RawEntry {
        let mut copy = [last; WORDS];
        for place in 0..WORDS - 1 {
            [copy[place]] = if wanted[place] {
                entry.load(place * WORD)
            } else {
                [Word::new(0)]
            };
        }
        copy
    }

    /// How many CQEs from number `index` on, up to `most`, have the QP and opcode of the `first`.
    /// Sharing its last word, they have its owner bit and so are written.
    #[inline(always)]
    pub fn run_length(&self, index: u32, first: &RawEntry, most: usize) -> usize {
        let mut len = 0;
        for entry in self.cells.run(index, most) {
            if entry.acquire(OWNER_OFFSET) != [first[WORDS - 1]] || entry.load(0) != [first[0]] {
                break;
            }
            len += 1;
        }
        // A faulty card may have changed the first.
        len.max(1)
    }

    /// The `bytes` and `wqe` of CQEs that [`Self::run_length`] has counted.
    #[inline(always)]
    pub fn decode_run(&self, family: Family, index: u32, len: usize) -> impl Iterator<Item = Cqe> {
        self.cells.run(index, len).map(move |entry| {
            Cqe::decode_for(family, &Self::words(entry, Word::ZERO, Cqe::DETAIL_WORDS))
        })
    }

    /// Returns `len` entries of one lap to the card. On mlx4 the next lap's owner bit does that.
    #[inline(always)]
    pub fn give_back(&self, family: Family, index: u32, len: usize) {
        match family {
            Family::Mthca => {
                for entry in self.cells.run(index, len) {
                    entry.release(OWNER_OFFSET, Owner::EMPTY.encode());
                }
            }
            Family::Mlx4 => {}
        }
    }

    /// Writes entry number `index` as the card would have.
    pub fn put(&self, family: Family, index: u32, mut entry: RawEntry) {
        let ([bit], [owner]) = (
            Owner::EMPTY.encode(),
            Owner::when_written(family, index, self.entries()).encode(),
        );
        let [.., last] = &mut entry;
        *last = *last & !bit | owner;
        self.cells.at(index).store(0, entry);
    }
}
