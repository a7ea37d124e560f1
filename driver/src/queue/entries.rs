//! A ring that the card writes entries into: what CQs and EQs have in common.

use uhca_fw_cmds::cqe::{ENTRY_BYTES, Owner, RawEntry};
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

/// An entry that the card has written, and that is not given back yet.
#[derive(Clone, Copy)]
pub(crate) struct Written<'a> {
    entry: RingEntry<'a>,
    last: Word,
}

impl Written<'_> {
    /// Only the words that are then used cost a load, so each use had best read afresh.
    #[inline(always)]
    pub fn read(self) -> RawEntry {
        let mut copy: RawEntry = self.entry.read();
        copy[WORDS - 1] = self.last;
        copy
    }

    /// Returns it to the card. On mlx4 the next lap's owner bit does that.
    #[inline(always)]
    pub fn give_back(self, family: Family) {
        match family {
            Family::Mthca => self.entry.release(OWNER_OFFSET, Owner::EMPTY.encode()),
            Family::Mlx4 => {}
        }
    }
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

    /// Whether the card has written entry number `index`. Unlike a peek, any thread may ask.
    pub fn is_written(&self, family: Family, index: u32) -> bool {
        self.written(family, index).is_some()
    }

    /// A copy of entry number `index`, if the card has written it.
    #[inline(always)]
    pub fn peek(&self, family: Family, index: u32) -> Option<RawEntry> {
        self.written(family, index).map(Written::read)
    }

    #[inline(always)]
    pub fn written(&self, family: Family, index: u32) -> Option<Written<'_>> {
        let entry = self.cells.at(index);
        let [last] = entry.acquire(OWNER_OFFSET);
        let owner = Owner::when_written(family, index, self.entries());
        (Owner::decode(&[last]) == owner).then_some(Written { entry, last })
    }

    /// Up to `most` CQEs from number `index` on, each `None` unless it has the QP and opcode of the
    /// `first`. Sharing the first's last word, they have its owner bit and so are written.
    #[inline(always)]
    pub fn run(
        &self,
        index: u32,
        first: Written<'_>,
        most: usize,
    ) -> impl ExactSizeIterator<Item = Option<Written<'_>>> {
        let [qp, .., last] = first.read();
        self.cells.run(index, most).map(
            #[inline(always)]
            move |entry| {
                let is_alike = entry.acquire(OWNER_OFFSET) == [last] && entry.read() == [qp];
                is_alike.then_some(Written { entry, last })
            },
        )
    }

    /// A copy of entry number `index`, which a run has had.
    #[inline(always)]
    pub fn reread(&self, index: u32) -> RawEntry {
        self.cells.at(index).read()
    }

    /// As [`Written::give_back`], for `len` entries of one lap.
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
