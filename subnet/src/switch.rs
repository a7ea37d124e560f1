//! A switch's SwitchInfo, LFT and MFT as they should be, and which blocks are yet to be written.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec;
use alloc::vec::Vec;
use core::mem;

use uhca_ib_wire::Lid;
use uhca_ib_wire::mad::{Attribute, LftBlock, Mad, MftBlock, SwitchInfo};
use zerocopy::FromZeros;

use crate::PACKET_LIFE;

const EMPTY: LftBlock = LftBlock {
    ports: [LftBlock::NO_PORT; LftBlock::LIDS],
};

/// The blocks of a table, by their modifiers.
struct Blocks<A> {
    blocks: BTreeMap<u32, A>,
    unwritten: BTreeSet<u32>,
}

impl<A: Attribute + Copy + PartialEq> Blocks<A> {
    fn new() -> Self {
        Self {
            blocks: BTreeMap::new(),
            unwritten: BTreeSet::new(),
        }
    }

    /// A new block is written whole, over whatever an earlier SM left there.
    fn edit(&mut self, modifier: u32, empty: A, change: impl FnOnce(&mut A)) {
        let before = self.blocks.get(&modifier).copied();
        let block = self.blocks.entry(modifier).or_insert(empty);
        change(block);
        if before != Some(*block) {
            self.unwritten.insert(modifier);
        }
    }

    fn rewrite(&mut self) {
        self.unwritten.extend(self.blocks.keys());
    }

    fn writes(&mut self) -> impl Iterator<Item = Mad> {
        let unwritten = mem::take(&mut self.unwritten).into_iter();
        unwritten.map(|modifier| Mad::set(modifier, &self.blocks[&modifier]))
    }
}

pub struct Switch {
    pub info: Option<SwitchInfo>,
    /// Whether to read its SwitchInfo, to see if a link has come or gone.
    pub unread: bool,
    /// Whether a link has come or gone.
    pub ports_changed: bool,
    /// Whether an SMP for its SwitchInfo is pending. Traps may come faster than responses.
    pub info_pending: bool,
    /// Whether its traps may have gone astray, so that it must be asked once its tables are right.
    pub may_miss_traps: bool,
    /// The LinearFDBTop that was last written.
    top: Option<u16>,
    lft: Blocks<LftBlock>,
    mft: Blocks<MftBlock>,
    /// How many cards' LIDs leave by each port.
    pub load: Vec<u32>,
}

impl Switch {
    pub fn new(ports: u8) -> Self {
        Self {
            info: None,
            unread: true,
            ports_changed: false,
            info_pending: false,
            may_miss_traps: true,
            top: None,
            lft: Blocks::new(),
            mft: Blocks::new(),
            load: vec![0; usize::from(ports) + 1],
        }
    }

    /// Has everything read and written again.
    pub fn invalidate(&mut self) {
        (self.unread, self.ports_changed, self.may_miss_traps) = (true, true, true);
        self.top = None;
        self.lft.rewrite();
        self.mft.rewrite();
    }

    pub fn lft_capacity(&self) -> u16 {
        self.info.map_or(0, |info| info.linear_capacity.get())
    }

    pub fn mft_capacity(&self) -> u16 {
        self.info.map_or(0, |info| info.multicast_capacity.get())
    }

    /// The port by which `lid` leaves.
    pub fn lft_port(&self, lid: Lid) -> Option<u8> {
        let (block, entry) = block_and_entry(lid.0, LftBlock::LIDS);
        let port = self.lft.blocks.get(&block.into())?.ports[entry];
        (port != LftBlock::NO_PORT).then_some(port)
    }

    pub fn set_lft_port(&mut self, lid: Lid, port: Option<u8>) {
        if lid.0 >= self.lft_capacity() {
            return;
        }
        let (block, entry) = block_and_entry(lid.0, LftBlock::LIDS);
        for below in self.lft.blocks.len() as u32..block.into() {
            self.lft.edit(below, EMPTY, |_| ());
        }
        self.lft.edit(block.into(), EMPTY, |table| {
            table.ports[entry] = port.unwrap_or(LftBlock::NO_PORT);
        });
    }

    /// Has the group `mlid` leave by `ports`, and no others.
    pub fn set_mft_ports(&mut self, mlid: Lid, ports: &[u8]) {
        let index = mlid.0 - Lid::FIRST_MULTICAST.0;
        if index >= self.mft_capacity() {
            return;
        }
        let (block, entry) = block_and_entry(index, MftBlock::LIDS);
        let mut masks: Vec<u16> = vec![0; self.load.len().div_ceil(MftBlock::PORTS)];
        for &port in ports {
            let (position, bit) = block_and_entry(port.into(), MftBlock::PORTS);
            masks[usize::from(position)] |= 1 << bit;
        }
        for (position, mask) in masks.into_iter().enumerate() {
            let modifier = MftBlock::modifier(block, position as u8);
            let empty = MftBlock::new_zeroed();
            (self.mft).edit(modifier, empty, |table| table.masks[entry].set(mask));
        }
    }

    /// The Sets that bring the switch up to date. They count as done.
    pub fn writes(&mut self) -> Vec<Mad> {
        let lids = (self.lft.blocks.len() * LftBlock::LIDS) as u16;
        let top = lids.min(self.lft_capacity()).saturating_sub(1);
        let outdated = self.top.replace(top) != Some(top);
        let mut writes = Vec::from_iter(outdated.then(|| self.settings()).flatten());
        writes.extend(self.lft.writes().chain(self.mft.writes()));
        writes
    }

    /// The SMP that looks for changes of its links, if one is due. A change that is known of is
    /// cleared, but only on a switch that the SM has taken on.
    pub fn next_switch_info(&mut self) -> Option<Mad> {
        if self.info_pending {
            return None;
        }
        let clear = self.ports_changed.then(|| self.settings()).flatten();
        let get = mem::take(&mut self.unread).then(|| Mad::get::<SwitchInfo>(0));
        clear.or(get).inspect(|_| self.info_pending = true)
    }

    fn settings(&mut self) -> Option<Mad> {
        let mut info = self.info?;
        info.linear_top.set(self.top?);
        info.multicast_top.set(0);
        info.set_packet_life(PACKET_LIFE);
        info.set_ports_changed(mem::take(&mut self.ports_changed));
        Some(Mad::set(0, &info))
    }
}

/// The block that holds entry `index` of a table, and the entry's place in it.
fn block_and_entry(index: u16, per_block: usize) -> (u16, usize) {
    (index / per_block as u16, usize::from(index) % per_block)
}
