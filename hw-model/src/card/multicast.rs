//! The multicast table (MGM): MGID_HASH, READ_MGM, WRITE_MGM, and the search of a hash chain.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use uhca_fw_cmds::Family;
use uhca_fw_cmds::command::Bytes;
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::icm::InitHca;
use uhca_fw_cmds::multicast::{GroupEntry, GroupHead, Member};
use uhca_ib_wire::Gid;

use super::Card;
use super::refusal::{Answer, Refusal, refuse};
use super::resources::Charge;
use crate::rules::{Named, Rule};

/// A hash has 16 bits, and Linux gives the table as many entries again.
const LOG_MAX_ENTRIES: u8 = 17;

/// The entries that have been written, by index. The others read as empty, whatever their ICM holds.
#[derive(Default)]
pub struct McgTable(FxHashMap<u32, (GroupHead, Arc<[Member]>)>, Charge);

/// What an entry with these members costs the model.
fn cost(members: &[Member]) -> usize {
    128 + size_of_val(members)
}

fn group_entries(tables: &InitHca) -> u32 {
    1 << tables.log_multicast_entries.min(LOG_MAX_ENTRIES)
}

impl Card {
    /// How many entries, from the first, a hash can name.
    pub(super) fn hashed_entries(&self, tables: &InitHca) -> u32 {
        let declared: u32 = match self.res.family {
            Family::Mthca => tables.multicast_hashed.into(),
            Family::Mlx4 => 1 << tables.log_multicast_hashed.min(16),
        };
        declared.clamp(1, group_entries(tables))
    }

    /// The hash of an MGID. Silicon's is not public; this one is the sum of the 16-bit words.
    fn hash(&self, mgid: [u8; 16]) -> u32 {
        let words = mgid.as_chunks().0.iter().copied().map(u16::from_be_bytes);
        let sum = words.fold(0, u16::wrapping_add) & self.res.spec.multicast_hash_mask;
        u32::from(sum) % self.hashed_entries(&self.res.tables)
    }

    pub(super) fn mgid_hash(&self, Bytes(mgid): Bytes<16>) -> u64 {
        self.hash(mgid).into()
    }

    fn check_group_index(&self, index: u32) -> Answer<()> {
        let entries = group_entries(&self.res.tables);
        if index >= entries {
            let detail = format!("the table has {entries} entries");
            return refuse(Status::BAD_INDEX, Rule::MulticastChain, detail);
        }
        let table = self.res.tables.multicast();
        self.res.check_icm(table.entry(index), table.entry_bytes)
    }

    pub(super) fn read_mgm(&self, index: u32) -> Answer<GroupEntry> {
        self.check_group_index(index)?;
        let written = self.volatile.groups.0.get(&index);
        let (head, members) = written.cloned().unwrap_or_default();
        Ok(GroupEntry::new(self.res.family, head, &members))
    }

    /// WRITE_MGM. Silicon cannot know that an entry is wrong, so it is taken all the same.
    pub(super) fn write_mgm(&mut self, index: u32, entry: GroupEntry) -> Answer<()> {
        self.check_group_index(index)?;
        let (family, log_bytes) = (self.res.family, self.res.tables.log_multicast_entry_bytes);
        let head = entry.head(family);
        let members: Arc<[Member]> = entry.members(family, log_bytes).collect();
        let (McgTable(groups, charge), account) =
            (&mut self.volatile.groups, &self.res.budget.objects);
        let old = groups.get(&index).map_or(0, |(_, old)| cost(old));
        if cost(&members) > old && account.is_spent() {
            return Err(Refusal::plain(Status::EXCEEDS_LIMIT));
        }
        charge.change(account, old, cost(&members));
        let object = Named("multicast entry", index);
        if let Some(error) = self.chain_error(index, &head) {
            let detail = format_args!("{error}: {head:x?}");
            self.res.rules.broke(Rule::MulticastChain, object, detail);
        }
        let mut rest = entry.slots(family, log_bytes).skip(members.len());
        let error = if let Some(lost) = rest.find(|member| member.valid) {
            Some(format!("{lost:x?} follows a gap"))
        } else if head.members as usize > members.len() {
            Some(format!(
                "it counts {} members, and holds {}",
                head.members,
                members.len()
            ))
        } else {
            None
        };
        if let Some(error) = error {
            self.res.rules.broke(Rule::MulticastMembers, object, error);
        }
        self.volatile.groups.0.insert(index, (head, members));
        Ok(())
    }

    fn chain_error(&self, index: u32, head: &GroupHead) -> Option<&'static str> {
        let (family, hashed) = (self.res.family, self.hashed_entries(&self.res.tables));
        let (first, empty) = (index < hashed, head.is_empty(family));
        let next = self.volatile.groups.0.get(&head.next).map(|(next, _)| next);
        Some(if first && !empty && self.hash(head.mgid) != index {
            "its group hashes to another entry"
        } else if head.next == 0 {
            return None;
        } else if first && empty {
            "it is empty, and hides the rest of its chain"
        } else if head.next == index
            || !(hashed..group_entries(&self.res.tables)).contains(&head.next)
        {
            "it links to itself, or outside the entries that no hash names"
        } else if next.is_none_or(|next| next.is_empty(family)) {
            "it links to an entry that is not written yet"
        } else {
            return None;
        })
    }

    /// The QPs attached to a group, if its chain leads to it.
    pub(super) fn members_of(&self, mgid: Gid) -> Option<Arc<[Member]>> {
        let (groups, family) = (&self.volatile.groups.0, self.res.family);
        let chain = std::iter::successors(groups.get(&self.hash(mgid.0)), |(head, _)| {
            groups.get(&head.next).filter(|_| head.next != 0)
        });
        // A chain that is longer than the table is a loop.
        (chain.take(groups.len()))
            .take_while(|(head, _)| !head.is_empty(family))
            .find(|(head, _)| head.mgid == mgid.0 && head.protocol == 0)
            .map(|(_, members)| members.clone())
    }
}
