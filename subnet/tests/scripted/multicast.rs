//! Joins and leaves, with the masks that Linux sends and the statuses that opensm gives.

use std::time::Duration;

use uhca_ib_wire::mad::join_state::{FULL, NON_MEMBER, SEND_ONLY_FULL, SEND_ONLY_NON_MEMBER};
use uhca_ib_wire::mad::*;
use uhca_ib_wire::{Gid, Lid};
use uhca_subnet::SmOptions;
use zerocopy::FromZeros;

use crate::fabric::{End, Fabric, MS, SECOND};

const IPOIB_JOIN: u64 = 0x10083;
const CREATE: u64 = 0x130c7;
const BROADCAST: &str = "ff12:401b:ffff::ffff:ffff";
const GROUP: &str = "ff12:4001:ffff::1";
const A: End = (1, 1);
const B: End = (2, 1);
const C: End = (3, 1);

fn gid(text: &str) -> [u8; 16] {
    text.parse::<std::net::Ipv6Addr>().unwrap().octets()
}

impl Fabric {
    fn member(&self, port: End, mgid: &str, state: u8) -> McMemberRecord {
        let mut record = McMemberRecord::new_zeroed();
        (record.mgid, record.port_gid) = (gid(mgid), self.gid(port).0);
        (record.pkey, record.qkey) = (0xffff.into(), 0x0b1b.into());
        record.set_join_state(state);
        record
    }

    fn join_with(&mut self, port: End, mask: u64, record: McMemberRecord) -> Result<Lid, u16> {
        let joined = self.query(port, method::SET, mask, &record)?;
        Ok(Lid(joined.mlid.get()))
    }

    pub fn join(&mut self, port: End, mgid: &str, state: u8) -> Result<Lid, u16> {
        self.join_with(port, CREATE, self.member(port, mgid, state))
    }

    /// The states that are left.
    fn leave(&mut self, port: End, mgid: &str, state: u8) -> Result<u8, u16> {
        let record = self.member(port, mgid, state);
        Ok(self
            .query(port, method::DELETE, 0x10003, &record)?
            .join_state())
    }

    fn has_group(&mut self, mgid: &str) -> bool {
        self.query(A, method::GET, 1, &self.member(A, mgid, 0))
            .is_ok()
    }
}

#[test]
fn the_broadcast_group_is_always_there() {
    let mut fabric = Fabric::star(1);
    for _ in 0..2 {
        let asked = fabric.member(A, BROADCAST, FULL);
        let [answer] = fabric.ask(A, Mad::query(method::SET, IPOIB_JOIN, &asked))[..] else {
            panic!()
        };
        assert_eq!((answer.method, answer.outcome()), (0x81, 0));
        assert_eq!(answer.data()[..32], [asked.mgid, asked.port_gid].concat());
        let rest = [
            0, 0, 0x0b, 0x1b, 0xc0, 0, 0x84, 0, 0xff, 0xff, 0x83, 0x92, 0, 0, 0, 0, 0x21,
        ];
        assert_eq!(answer.data()[32..49], rest);
        assert_eq!(fabric.leave(A, BROADCAST, FULL), Ok(0));
    }
}

#[test]
fn an_absent_group_takes_the_whole_mask_to_create() {
    let mut fabric = Fabric::star(1);
    let record = fabric.member(A, GROUP, FULL);
    assert_eq!(fabric.join_with(A, IPOIB_JOIN, record), Err(0x0600));
    assert_eq!(fabric.join_with(A, 0x3, record), Err(0x0600));
    assert_eq!(fabric.join_with(A, CREATE, record), Ok(Lid(0xc001)));
    assert_eq!(fabric.join_with(A, IPOIB_JOIN, record), Ok(Lid(0xc001)));
}

#[test]
fn a_send_only_full_member_keeps_a_group_alive_and_receives_nothing() {
    let mut fabric = Fabric::star(3);
    assert_eq!(fabric.join(A, GROUP, SEND_ONLY_NON_MEMBER), Err(0x0200));
    assert_eq!(fabric.join(A, GROUP, NON_MEMBER), Err(0x0200));
    let mlid = fabric.join(A, GROUP, SEND_ONLY_FULL).unwrap();
    assert_eq!(fabric.flood(A, mlid), []);
    assert_eq!(fabric.join(B, GROUP, NON_MEMBER), Ok(mlid));
    assert_eq!(fabric.join(C, GROUP, SEND_ONLY_NON_MEMBER), Ok(mlid));
    assert_eq!(
        (fabric.flood(A, mlid), fabric.flood(C, mlid)),
        (vec![B], vec![B])
    );
    assert_eq!(fabric.leave(A, GROUP, SEND_ONLY_FULL), Ok(0));
    assert!(!fabric.has_group(GROUP));
    assert_eq!(fabric.flood(A, mlid), []);
}

#[test]
fn send_only_full_members_are_announced_only_if_offered() {
    for offered in [true, false] {
        let mut options = SmOptions::default();
        options.send_only_full_members = offered;
        let mut fabric = Fabric::star_with(1, options);
        let answer = fabric.ask(A, Mad::get::<ClassPortInfo>(0))[0];
        // Bit 12 of the 27 bits above the response time.
        assert_eq!(answer.data()[5] & 0x02 != 0, offered);
        assert_eq!(
            fabric.join(A, GROUP, SEND_ONLY_FULL).err(),
            (!offered).then_some(0x0200)
        );
    }
}

#[test]
fn states_add_up_and_are_left_one_by_one() {
    let mut fabric = Fabric::star(2);
    let mlid = fabric.join(A, GROUP, FULL).unwrap();
    fabric.join(A, GROUP, SEND_ONLY_FULL).unwrap();
    assert_eq!(fabric.leave(A, GROUP, FULL | NON_MEMBER), Err(0x0200));
    assert_eq!(fabric.leave(B, GROUP, FULL), Err(0x0200));
    let record = fabric.member(A, GROUP, FULL);
    assert_eq!(
        fabric.query(B, method::DELETE, 0x10003, &record),
        Err(0x0200)
    );
    assert_eq!(fabric.flood(B, mlid), [A]);
    assert_eq!(fabric.leave(A, GROUP, FULL), Ok(SEND_ONLY_FULL));
    assert_eq!(fabric.flood(B, mlid), []);
    assert!(fabric.has_group(GROUP));
    fabric.unplug(A);
    fabric.plug(A, (0, 1));
    fabric.run(Duration::ZERO);
    assert!(!fabric.has_group(GROUP));
}

#[test]
fn joins_that_cannot_be_met_are_refused_and_leave_nothing_behind() {
    let mut fabric = Fabric::star(1);
    type Spoil = fn(&mut McMemberRecord);
    let cases: [(u64, Spoil, u16); 10] = [
        (0, |r| r.port_gid[0] = 0x20, 0x0500),
        (0, |r| r.port_gid[15] ^= 0x40, 0x0200),
        (0, |r| r.set_join_state(0), 0x0200),
        (0, |r| r.pkey.set(0x8000), 0x0200),
        (0, |r| r.pkey.set(0x8001), 0x0200),
        (0, |r| r.mgid[0] = 0xfe, 0x0200),
        (0, |r| r.mgid = gid("ff12:a01b::1"), 0x0200),
        (0, |r| r.mgid = gid("ff12:401b:8001::1"), 0x0200),
        (
            0,
            |r| (r.mgid, r.qkey) = (gid("ff12:601b:ffff::1"), 7.into()),
            0x0200,
        ),
        (0x300, |r| r.set_rate(7), 0x0200),
    ];
    for (index, (mask, spoil, status)) in cases.into_iter().enumerate() {
        let mut record = fabric.member(A, GROUP, FULL);
        spoil(&mut record);
        assert_eq!(
            fabric.join_with(A, CREATE | mask, record),
            Err(status),
            "{index}"
        );
    }
    assert_eq!(fabric.join(A, GROUP, FULL), Ok(Lid(0xc001)));
    let mut record = fabric.member(A, GROUP, FULL);
    record.qkey.set(7);
    assert_eq!(fabric.join_with(A, CREATE, record), Err(0x0200));
}

#[test]
fn a_group_suits_every_card_unless_its_creator_asks_for_more() {
    let mut fabric = Fabric::star(1);
    let slow = fabric.card_on((0, 2));
    fabric.info((slow, 1)).set_max_mtu(4);
    fabric.info((slow, 1)).set_speed(1);
    fabric.run(Duration::ZERO);
    let made = fabric
        .query(A, method::SET, CREATE, &fabric.member(A, "::", FULL))
        .unwrap();
    assert_eq!((made.mtu(), made.rate()), (4, 3));
    assert!(Gid(made.mgid).to_string().starts_with("ff12:a01b:fe80:"));

    let mut record = fabric.member(A, GROUP, FULL);
    record.set_mtu_selector(selector::EXACTLY);
    record.set_mtu(5);
    assert!(fabric.join_with(A, CREATE | 0x30, record).is_ok());
    assert_eq!(fabric.join(B, GROUP, FULL), Err(0x0200));
}

#[test]
fn a_group_whose_members_were_all_lost_admits_the_slowest_though_it_returns_last() {
    let mut fabric = Fabric::star(1);
    fabric.card_on((0, 2));
    fabric.info(B).set_speed(1);
    fabric.run(Duration::ZERO);
    for port in [A, B] {
        fabric.join(port, GROUP, FULL).unwrap();
    }
    fabric.unplug(A);
    fabric.unplug(B);
    fabric.run(Duration::ZERO);
    for (port, cable) in [(A, 1), (B, 2)] {
        fabric.plug(port, (0, cable));
        fabric.run(Duration::ZERO);
        fabric.join(port, GROUP, FULL).unwrap();
    }
}

#[test]
fn mlids_run_out_with_the_switch_s_table_and_are_used_again() {
    let mut fabric = Fabric::star(2);
    for group in 1..64 {
        let mlid = fabric.join(A, &format!("ff12::{group}"), FULL).unwrap();
        assert_eq!(fabric.flood(B, mlid), [A]);
    }
    assert_eq!(fabric.join(A, GROUP, FULL), Err(0x0100));
    fabric.leave(A, "ff12::5", FULL).unwrap();
    assert_eq!(fabric.join(A, GROUP, FULL), Ok(Lid(0xc005)));
}

#[test]
fn a_join_is_confirmed_only_when_the_switch_forwards_it() {
    let mut fabric = Fabric::star(1);
    fabric.nodes[0].delay = 5 * MS;
    let join = Mad::query(method::SET, CREATE, &fabric.member(A, GROUP, FULL));
    assert_eq!(fabric.ask(A, join), []);
    fabric.run(5 * MS);
    assert_eq!(fabric.sent.len(), 1);
}

#[test]
fn every_receiver_gets_each_packet_once_on_any_fabric() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut fabric = Fabric::default();
        let switches = random.usize(1..8);
        let mut free: Vec<Vec<u8>> = vec![(1..=36).collect(); switches];
        free.iter_mut().for_each(|ports| random.shuffle(ports));
        let mut port_of = |switch: usize| (switch, free[switch].pop().unwrap());
        for switch in 0..switches {
            fabric.switch(36);
            if switch > 0 {
                fabric.plug(port_of(switch), port_of(random.usize(..switch)));
            }
        }
        let spare: Vec<End> = (0..4).map(|_| port_of(random.usize(..switches))).collect();
        for &end in &spare {
            fabric.plug(end, port_of(random.usize(..switches)));
        }
        (0..12).for_each(|_| _ = fabric.card_on(port_of(random.usize(..switches))));
        fabric.start(random.usize(..switches + 12));
        fabric.run(Duration::ZERO);

        let mut members = fabric.card_ports();
        members.retain(|_| random.u8(..4) > 0);
        let receivers: Vec<End> = members.iter().copied().filter(|_| random.bool()).collect();
        let mut mlid = Lid(0);
        for &port in &members {
            let state = if receivers.contains(&port) {
                FULL
            } else {
                SEND_ONLY_FULL
            };
            mlid = fabric.join(port, GROUP, state).unwrap();
        }
        for &cut in &spare {
            fabric.assert_up();
            for &sender in &members {
                let others: Vec<End> = receivers.iter().copied().filter(|&r| r != sender).collect();
                assert_eq!(fabric.flood(sender, mlid), others, "seed {seed}");
            }
            fabric.unplug(cut);
            fabric.run(SECOND);
        }
    }
}
