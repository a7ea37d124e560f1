//! The tables of a port that an SM fills in: P_Keys, GUIDs, SL-to-VL and VL arbitration.

use rustc_hash::FxHashMap;
use uhca_fw_cmds::port::PortLimits;
use uhca_ib_wire::mad::{
    GuidInfo, Mad, PkeyTable, SlToVlTable, VlArbitrationTable, method, status,
};
use uhca_ib_wire::packet::VL15;
use uhca_ib_wire::{Guid, Pkey};
use zerocopy::FromZeros;

use super::agent::Reply;

/// The entries of each of the two arbitration tables.
pub const ARBITRATION_ENTRIES: u8 = 8;

pub struct Tables {
    pkeys: Box<[Pkey]>,
    guids: Box<[Guid]>,
    /// By the port that a packet entered by: 0 on a card. Without a table, every SL takes VL0.
    sl_to_vl: FxHashMap<u8, SlToVlTable>,
    /// By block. Links have no VLs to arbitrate between, so these are only kept.
    arbitration: FxHashMap<u16, VlArbitrationTable>,
}

impl Tables {
    pub fn new(guid: Guid, limits: &PortLimits) -> Self {
        fn starting_with<T: Copy + Default>(first: T, log_entries: u8) -> Box<[T]> {
            let mut table = vec![T::default(); 1 << log_entries.min(15)];
            table[0] = first;
            table.into()
        }
        Self {
            pkeys: starting_with(Pkey::DEFAULT, limits.log_pkeys),
            guids: starting_with(guid, limits.log_gids),
            sl_to_vl: FxHashMap::default(),
            arbitration: FxHashMap::default(),
        }
    }

    #[inline]
    pub fn pkey(&self, index: u8) -> Pkey {
        (self.pkeys.get(usize::from(index)).copied()).unwrap_or_default()
    }

    /// The first entry that admits a packet with `pkey`.
    pub fn pkey_index(&self, pkey: Pkey) -> Option<u8> {
        let index = self.pkeys.iter().position(|own| own.admits(pkey))?;
        Some(index as u8)
    }

    /// The GUID at `index`, which wraps: an mthca address vector counts on through port 2's table.
    pub fn guid(&self, index: u8) -> Guid {
        self.guids[usize::from(index) % self.guids.len()]
    }

    pub fn has_guid(&self, guid: Guid) -> bool {
        guid != Guid(0) && self.guids.contains(&guid)
    }

    /// Whether an SL has a data VL. An SM closes an SL by mapping it to VL15.
    #[inline]
    pub fn has_data_vl(&self, entry: u8, sl: u8) -> bool {
        self.sl_to_vl.is_empty() || (self.sl_to_vl.get(&entry)).is_none_or(|map| map.vl(sl) != VL15)
    }

    pub fn answer_pkeys(&mut self, request: Mad, block: u16) -> Reply {
        let mut shown = PkeyTable::new_zeroed();
        let kept = block_of(&mut self.pkeys, shown.pkeys.len(), block.into())?;
        let given = request.value::<PkeyTable>().pkeys;
        for ((kept, shown), given) in kept.iter_mut().zip(&mut shown.pkeys).zip(given) {
            if request.method == method::SET {
                *kept = Pkey(given.get());
            }
            shown.set(kept.0);
        }
        Ok(request.answered(&shown))
    }

    pub fn answer_guids(&mut self, request: Mad) -> Reply {
        let (mut shown, own) = (GuidInfo::new_zeroed(), self.guids[0]);
        let block = request.modifier.get();
        let kept = block_of(&mut self.guids, shown.guids.len(), block)?;
        let mut given = request.value::<GuidInfo>().guids;
        if block == 0 {
            given[0].set(own.0);
        }
        for ((kept, shown), given) in kept.iter_mut().zip(&mut shown.guids).zip(given) {
            if request.method == method::SET {
                *kept = Guid(given.get());
            }
            shown.set(kept.0);
        }
        Ok(request.answered(&shown))
    }

    pub fn answer_sl_to_vl(&mut self, request: Mad, entry: u8) -> Reply {
        if request.method == method::SET {
            self.sl_to_vl.insert(entry, request.value());
        }
        let map = self.sl_to_vl.get(&entry).copied();
        Ok(request.answered(&map.unwrap_or_else(SlToVlTable::new_zeroed)))
    }

    pub fn answer_arbitration(&mut self, request: Mad, block: u16) -> Reply {
        if ![VlArbitrationTable::LOW, VlArbitrationTable::HIGH].contains(&block) {
            return Err(status::INVALID_FIELD);
        }
        let table = (self.arbitration.entry(block)).or_insert_with(VlArbitrationTable::new_zeroed);
        if request.method == method::SET {
            *table = request.value();
            table.entries[ARBITRATION_ENTRIES.into()..].zero();
        }
        Ok(request.answered(table))
    }
}

/// The block with this number, which is short if the table ends inside it.
fn block_of<T>(table: &mut [T], entries: usize, block: u32) -> Result<&mut [T], u16> {
    let mut blocks = table.chunks_mut(entries);
    blocks.nth(block as usize).ok_or(status::INVALID_FIELD)
}
