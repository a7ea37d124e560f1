//! The multicast group table (MGM, or MCG): which QPs receive each group.
//!
//! MGID_HASH names a group's entry in the hashed part of the table. Groups that share it follow in
//! a chain, through entries of the rest.

use zerocopy::{FromBytes, IntoBytes};

use crate::command::{Contents, Mailbox, Parameter};
use crate::{Family, Layout, PAGE_BYTES, Word};

layouts! {
    /// What comes before an entry's members.
    pub struct GroupHead(0x20) as "mthca_mgm" "mlx4_mgm" {
        /// The next entry of the chain, or 0.
        next: u32 = at 0x00[31:6] as "next_gid_index";
        /// What kind of group it is: 0 for InfiniBand.
        protocol: u8 = mlx4 0x04[31:30];
        /// How many members follow. An entry with none is empty.
        members: u32 = mlx4 0x04[23:0] as "members_count";
        /// The group. On mthca an entry with zeros here is empty.
        mgid: [u8; 16] = at 0x10 as "gid";
    }

    /// A QP that receives a group.
    pub struct Member(0x04) {
        /// The list ends at the first that lacks this.
        valid: bool = mthca 0x00[31];
        /// It does not receive what it sends itself.
        blocks_loopback: bool = mlx4 0x00[30] as "MGM_BLCK_LB_BIT";
        qpn: u32 = at 0x00[23:0];
    }
}

impl GroupHead {
    /// Whether its entry holds no group.
    pub fn is_empty(&self, family: Family) -> bool {
        match family {
            Family::Mthca => self.mgid == [0; 16],
            Family::Mlx4 => self.members == 0,
        }
    }
}

impl Member {
    /// The QP `qpn`, which receives its own sends too.
    pub const fn new(qpn: u32) -> Self {
        Self {
            valid: true,
            blocks_loopback: false,
            qpn,
            _more: (),
        }
    }
}

/// A mailbox with one entry of the table. INIT_HCA says how much of it counts.
#[derive(Clone, Copy, Debug)]
pub struct GroupEntry(Mailbox);

impl GroupEntry {
    /// How many members fit in an entry of `2^log_entry_bytes`.
    pub fn capacity(log_entry_bytes: u8) -> usize {
        let bytes: usize = 1 << log_entry_bytes.min(crate::LOG_PAGE_BYTES);
        bytes.saturating_sub(GroupHead::BYTES) / Member::BYTES
    }

    /// The entry with these members, which it counts in `head`.
    pub fn new(family: Family, mut head: GroupHead, members: &[Member]) -> Self {
        head.members = members.len() as u32;
        let mut mailbox: Mailbox = [0; PAGE_BYTES];
        head.pack(family, &mut mailbox);
        let slots = mailbox[GroupHead::BYTES..].chunks_exact_mut(Member::BYTES);
        for (slot, member) in slots.zip(members) {
            slot.copy_from_slice(member.encode_for(family).as_bytes());
        }
        Self(mailbox)
    }

    /// Its group, and its link.
    pub fn head(&self, family: Family) -> GroupHead {
        GroupHead::unpack(family, 0, &self.0)
    }

    /// Every place for a member, in use or not.
    pub fn slots(&self, family: Family, log_entry_bytes: u8) -> impl Iterator<Item = Member> {
        self.0[GroupHead::BYTES..]
            .chunks_exact(Member::BYTES)
            .take(Self::capacity(log_entry_bytes))
            .flat_map(<[Word; 1]>::read_from_bytes)
            .map(move |raw| Member::decode_for(family, &raw))
    }

    /// Its members, as far as the card reads.
    pub fn members(&self, family: Family, log_entry_bytes: u8) -> impl Iterator<Item = Member> {
        let counted = self.head(family).members;
        (0..)
            .zip(self.slots(family, log_entry_bytes))
            .take_while(move |(index, member)| member.valid || *index < counted)
            .map(|(_, member)| member)
    }
}

impl Parameter for GroupEntry {
    const CONTENTS: Contents = Contents::Group;

    fn pack(&self, _: Family, mailbox: &mut Mailbox) -> u64 {
        *mailbox = self.0;
        0
    }

    fn unpack(_: Family, _: u64, mailbox: &Mailbox) -> Self {
        Self(*mailbox)
    }
}
