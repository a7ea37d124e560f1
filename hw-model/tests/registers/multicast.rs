//! The multicast table: delivery by the hash chain alone, and the rules of its entries.

use uhca_fw_cmds::command::{Bytes, MgidHash, ReadMgm, StartHca, UnmapIcm, WriteMgm};
use uhca_fw_cmds::context::{AddressPath, Service};
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::multicast::{GroupEntry, GroupHead, Member};
use uhca_fw_cmds::wqe::{DatagramSegment, SendOpcode};
use uhca_fw_cmds::{Family, Layout};
use uhca_hw_model::Rule;
use zerocopy::IntoBytes;

use crate::host::{DATA, Host, hosts, hosts_of};
use crate::queues::{PD, QP, data};

/// The first entry that no hash names.
const SPARE: u32 = 32;

/// The groups that differ only in `high` collide.
fn mgid(high: u8, low: u8) -> [u8; 16] {
    (0xff12 << 112 | u128::from(high) << 8 | u128::from(low)).to_be_bytes()
}

impl Host {
    fn with_a_table(mut self) -> Self {
        let tables = &mut self.tables;
        (tables.log_multicast_entries, tables.log_multicast_hashed) = (6, 5);
        tables.multicast_hashed = SPARE as u16;
        self.prepare();
        self.connect_with(&self.transition(Service::UD));
        self
    }

    fn hash(&mut self, mgid: [u8; 16]) -> u32 {
        self.try_run::<MgidHash>(0, &Bytes(mgid)).unwrap() as u32
    }

    fn entry(&self, mgid: [u8; 16], next: u32, members: &[Member]) -> GroupEntry {
        let head = GroupHead {
            mgid,
            next,
            ..Default::default()
        };
        GroupEntry::new(self.family, head, members)
    }

    fn put(&mut self, index: u32, mgid: [u8; 16], next: u32, members: &[Member]) {
        self.run::<WriteMgm>(index, &self.entry(mgid, next, members));
    }

    /// Whether the QP hears its own request number `count` to a group.
    fn receives(&self, count: u32, dgid: [u8; 16]) -> bool {
        let address = DatagramSegment {
            port: 1,
            pd: PD,
            route: AddressPath {
                global: true,
                dlid: 0xc001,
                dgid,
                ..Default::default()
            },
            destination: 0xff_ffff,
            ..Default::default()
        };
        let dropped = || self.slot.port_counters(1).unwrap().datagrams_dropped;
        let (before, address) = (dropped(), address.encode_for(self.family));
        self.post(count, SendOpcode::SEND, address.as_bytes());
        dropped() > before
    }
}

fn tables() -> impl Iterator<Item = Host> {
    hosts().map(Host::with_a_table)
}

#[test]
fn a_group_is_found_only_through_its_chain() {
    for mut host in tables() {
        let (first, second, us) = (mgid(1, 7), mgid(2, 7), [Member::new(QP)]);
        let head = host.hash(first);
        assert!(host.hash(second) == head && host.hash(mgid(1, 8)) != head);
        let unwritten = host.try_run::<ReadMgm>(head, &()).unwrap();
        assert!(unwritten.head(host.family).is_empty(host.family));

        host.put(head, first, 0, &[Member::new(QP + 1)]);
        host.put(SPARE, second, 0, &us);
        assert!(!host.receives(0, first) && !host.receives(1, second));
        host.put(head, first, SPARE, &[Member::new(QP + 1)]);
        assert!(!host.receives(2, first) && host.receives(3, second));

        host.post_receive(0, data(DATA, 40));
        host.receives(4, second);
        assert_eq!(host.read(DATA + 24), second, "the GRH's destination");
        let read = host.try_run::<ReadMgm>(head, &()).unwrap();
        assert_eq!(read.head(host.family).next, SPARE);
        host.assert_broke_no_rule();
    }
}

#[test]
fn a_connectx_member_can_decline_its_own_sends() {
    for mut host in hosts_of(Family::Mlx4).map(Host::with_a_table) {
        let (group, index) = (mgid(0, 1), host.hash(mgid(0, 1)));
        for (count, blocks_loopback) in [(0, true), (1, false)] {
            host.put(
                index,
                group,
                0,
                &[Member {
                    blocks_loopback,
                    ..Member::new(QP)
                }],
            );
            assert_eq!(host.receives(count, group), !blocks_loopback);
        }
    }
}

#[test]
fn a_chain_that_loops_ends_the_search() {
    for mut host in tables() {
        let (head, us) = (host.hash(mgid(0, 7)), [Member::new(QP)]);
        host.put(SPARE, mgid(1, 7), 0, &us);
        host.put(SPARE + 1, mgid(2, 7), SPARE, &us);
        host.put(SPARE, mgid(1, 7), SPARE + 1, &us);
        host.put(head, mgid(0, 7), SPARE, &us);
        assert!(host.receives(0, mgid(2, 7)) && !host.receives(1, mgid(3, 7)));
    }
}

#[test]
fn multicast_chain() {
    let (group, us) = (mgid(0, 7), [Member::new(QP)]);
    for (offset, mgid, next, members, detail) in [
        (1, group, 0, &us[..], "hashes to another entry"),
        (0, group, SPARE + 1, &us, "not written yet"),
        (0, group, 3, &us, "outside the entries"),
        (0, [0; 16], SPARE, &[], "hides the rest"),
    ] {
        for mut host in tables() {
            let head = host.hash(group);
            host.put(SPARE, group, 0, &us);
            host.put(head + offset, mgid, next, members);
            host.assert_broke(Rule::MulticastChain, detail);
            assert!(offset == 0 || !host.receives(0, group));
        }
    }
    for mut host in tables() {
        assert_eq!(
            host.try_run::<ReadMgm>(64, &()).err(),
            Some(Status::BAD_INDEX)
        );
        host.assert_broke(Rule::MulticastChain, "the table has 64 entries");
    }
}

#[test]
fn multicast_members() {
    for mut host in tables() {
        let (group, index) = (mgid(0, 1), host.hash(mgid(0, 1)));
        let (members, detail) = match host.family {
            Family::Mthca => (vec![Member::default(), Member::new(QP)], "follows a gap"),
            Family::Mlx4 => (
                [vec![Member::new(9); 56], vec![Member::new(QP)]].concat(),
                "counts 57",
            ),
        };
        host.put(index, group, 0, &members);
        host.assert_broke(Rule::MulticastMembers, detail);
        assert!(!host.receives(0, group));
    }
}

#[test]
fn hashed_entries_need_icm_from_the_start_and_the_others_when_used() {
    for (first_missing, command) in [(SPARE / 2, "INIT_HCA"), (SPARE, "WRITE_MGM")] {
        for mut host in hosts() {
            let tables = &mut host.tables;
            (tables.log_multicast_entries, tables.log_multicast_hashed) = (6, 5);
            (tables.multicast_hashed, tables.log_multicast_entry_bytes) = (SPARE as u16, 8);
            host.map_tables();
            host.run::<UnmapIcm>(1, &host.tables.multicast().entry(first_missing));
            let outcome = host
                .try_run::<StartHca>(0, &{ host.tables })
                .and_then(|()| host.try_run::<WriteMgm>(SPARE, &host.entry(mgid(1, 1), 0, &[])));
            assert_eq!(outcome, Err(Status::ICM_ERROR));
            host.assert_broke(Rule::IcmNotMapped, command);
        }
    }
}
