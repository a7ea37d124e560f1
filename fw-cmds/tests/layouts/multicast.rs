//! Entries of the multicast table.

use uhca_fw_cmds::Family::{Mlx4, Mthca};
use uhca_fw_cmds::PAGE_BYTES;
use uhca_fw_cmds::command::Parameter;
use uhca_fw_cmds::multicast::{GroupEntry, GroupHead, Member};

use crate::bytes;

const BROADCAST: &str = "ff12401b ffff0000 00000000 ffffffff";

/// `struct mthca_mgm` and `struct mlx4_mgm`.
#[test]
fn group_entry() {
    let head = GroupHead {
        next: 0x1001,
        mgid: bytes(16, &[(0, BROADCAST)]).try_into().unwrap(),
        ..Default::default()
    };
    let deaf = Member {
        blocks_loopback: true,
        ..Member::new(0x4a)
    };
    for (family, start, members) in [
        (Mthca, "00040040 00000000", "80410048 8000004a"),
        (Mlx4, "00040040 00000002", "00410048 4000004a"),
    ] {
        let expected = bytes(
            PAGE_BYTES,
            &[(0, start), (0x10, BROADCAST), (0x20, members)],
        );
        let mut mailbox = [0xaa; PAGE_BYTES];
        GroupEntry::new(family, head, &[Member::new(0x41_0048), deaf]).pack(family, &mut mailbox);
        assert_eq!(mailbox[..], expected);

        let entry = GroupEntry::unpack(family, 0, &mailbox);
        let qpns: Vec<u32> = entry.members(family, 8).map(|each| each.qpn).collect();
        assert_eq!(qpns, [0x41_0048, 0x4a]);
        assert_eq!(entry.head(family).next, 0x1001);
    }
}

/// `max_mcast_qp_attach`, as real cards show it.
#[test]
fn capacity() {
    assert_eq!([8, 10].map(GroupEntry::capacity), [56, 248]);
}
