//! What firmware 2.42.5000 has beyond its elders, used as Linux uses it.

use uhca_fw_cmds::command::*;
use uhca_fw_cmds::context::Service;
use uhca_fw_cmds::cqe::Outcome;
use uhca_fw_cmds::eqe::EventKind;
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::wqe::{DataSegment, SendOpcode};
use uhca_fw_cmds::{Layout, PAGE_BYTES};
use uhca_hw_model::Rule;
use uhca_ib_wire::mad::{Mad, PkeyTable, PortInfo, SlToVlTable};
use zerocopy::{FromZeros, IntoBytes, transmute};

use crate::host::{DATA, Host, OUTPUT};
use crate::queues::{CQ, EQ, LID, QP, Ring, data};

/// The words are those of an MCX354A-FCCT, from the notes of Hi-Jiajun/ConnectX3-macOS.
#[test]
fn its_limits_are_the_real_cards_and_it_claims_no_more() {
    let mut host = Host::named("connectx3pro");
    host.start_firmware();
    host.run::<QueryDevLim>(0, &());
    let word = |offset: u64| u32::from_be_bytes(host.read(OUTPUT + offset));
    #[rustfmt::skip]
    let limits = [
        (0x10, 0x0e0e_0618), (0x14, 0x6018_0508), (0x18, 0x0816_0718), (0x1c, 0x1618_0309),
        (0x20, 0x6040_0823), (0x24, 0x0000_0400), (0x28, 0x0007_0007), (0x48, 0x2002_0009),
        (0x50, 0x003e_03f0), (0x54, 0x0020_0200), (0x68, 0x0000_0100), (0x80, 0x0020_0100),
        (0x84, 0x0001_0040), (0x88, 0x0080_0080), (0x8c, 0x0080_0040), (0x90, 0x0008_0040),
        (0x98, 0x0000_8000), (0xa0, 0x0010_0000), (0xb0, 0x0000_0001),
    ];
    let (found, real) = (limits.map(|(at, _)| (at, word(at))), limits);
    assert!(found == real, "{found:x?}");
    #[rustfmt::skip]
    let capabilities = [
        (0x3c, 0x0000_8000), (0x40, 0xeeff_1f9d), (0x44, 0xf677_fbef), (0x70, 0xb5fd_0000),
        (0x78, 0x3000_ff01), (0x94, 0x3d5b_8ec2), (0x9c, 0x5e5f_fff7),
    ];
    for (offset, real) in capabilities {
        assert_eq!(word(offset) & !real, 0, "at {offset:#x}");
    }
}

#[test]
fn only_a_privileged_qp_reaches_memory_by_the_reserved_lkey() {
    for (card, privileged, works) in [
        ("connectx3pro", true, true),
        ("connectx3pro", false, false),
        ("connectx3", true, false),
    ] {
        let mut host = Host::named(card);
        host.prepare();
        let mut transition = host.transition(Service::RC);
        transition.context.reserved_lkey = privileged;
        host.connect_with(&transition);
        let segment = |address| DataSegment {
            lkey: 0x8000,
            ..data(address, 5)
        };
        host.write(DATA, b"hello");
        host.post_receive(0, segment(DATA + 5));
        host.post(0, SendOpcode::SEND, segment(DATA).encode().as_bytes());
        assert_eq!(&host.read(DATA + 5) == b"hello", works, "{card}");
        assert_eq!(host.outcome(0) != Outcome::Failed { send: true }, works);
    }
}

#[test]
fn a_counter_has_the_traffic_of_the_qps_that_name_it() {
    let mut host = Host::named("connectx3pro");
    host.tables.counters = true;
    host.prepare();
    let mut transition = host.transition(Service::RC);
    host.run::<Rst2Init>(QP, &transition);
    (transition.changes.counter, transition.context.counter) = (true, 3);
    host.run::<Init2Rtr>(QP, &transition);
    host.run::<Rtr2Rts>(QP, &transition);
    host.send_to_self();
    let mut read = |modifier| {
        let counts = host.try_run::<QueryTraffic>(modifier, &()).unwrap();
        assert_eq!(counts.sent_packets, counts.received_packets);
        assert_eq!(counts.sent_bytes, counts.received_bytes);
        (counts.sent_packets, counts.sent_bytes)
    };
    // The send and its ACK: each has an LRH, a BTH and an ICRC, one 8 bytes and the other an AETH.
    let both = (2, 2 * (8 + 12 + 4) + 8 + 4);
    let reads = [2, 3, 3 | QueryTraffic::CLEAR, 3].map(&mut read);
    assert_eq!(reads, [(0, 0), both, both, (0, 0)]);
    assert!(host.try_run::<QueryTraffic>(256, &()).is_err());
    host.assert_broke(Rule::BadContext, "counter");
}

#[test]
fn a_cq_that_the_host_has_cleared_is_not_written() {
    let mut host = Host::named("connectx3pro");
    host.start();
    host.make_regions();
    host.run::<Sw2HwEq>(EQ, &host.eq_context());
    let (context, ring) = (host.cq_context(), Ring::Completions.address());
    host.write(ring, &[0xcc; PAGE_BYTES]);
    host.run::<Sw2HwClearedCq>(CQ, &context);
    assert_eq!(host.read(ring), [0xcc; PAGE_BYTES]);
}

#[test]
fn each_set_that_changes_a_port_is_an_event() {
    let mut host = Host::named("connectx3pro");
    host.prepare();
    host.run::<MapEq>(EQ, &EventKind::PORT_MANAGEMENT.mask());
    let mut info = PortInfo::new_zeroed();
    (info.lid, info.sm_lid) = (LID.into(), 0x123.into());
    info.gid_prefix.set(0xfe80 << 48);
    info.set_mtu(4);
    let mut pkeys = PkeyTable::new_zeroed();
    pkeys.pkeys[9].set(0x8001);
    let lanes = SlToVlTable { lanes: [0x10; 8] };
    for set in [Mad::set(0, &info), Mad::set(2, &pkeys), Mad::set(0, &lanes)] {
        for _ in 0..2 {
            host.run::<MadIfc>(1, &Bytes(transmute!(set)));
        }
    }
    let event = |index: u64| u128::from_be_bytes(host.read(Ring::Events.address() + 32 * index));
    assert_eq!(event(0), 0x001d_0015_0000_0001_0123_0002_0000_0001);
    assert_eq!(event(1), 0x001d_0016_0000_0001_0000_0002_0000_0200);
    assert_eq!(event(2), 0x001d_0017_0000_0001_1010_1010_1010_1010);
    assert_ne!(event(3) >> 112, 0x1d);
}

#[test]
fn older_firmware_refuses_what_it_does_not_offer() {
    let mut old = Host::named("connectx3");
    old.start();
    let refusal = old.try_run::<QueryMadDemux>(1, &()).err();
    assert_eq!(refusal, Some(Status::BAD_OPCODE));
    old.assert_broke(Rule::UnknownCommand, "MAD_DEMUX");

    let mut old = Host::named("connectx3");
    old.tables.counters = true;
    old.map_tables();
    assert!(old.try_run::<StartHca>(0, &{ old.tables }).is_err());
    old.assert_broke(Rule::BadContext, "counters");
}

/// With a bitmap of 0, `_mlx4_set_path` writes no other codes than these two.
#[test]
fn a_qp_takes_only_the_static_rates_that_linux_would_give_it() {
    for (rate, is_taken) in [(0, true), (7, true), (8, false), (255, false)] {
        let mut host = Host::named("connectx3pro");
        host.prepare();
        let mut transition = host.transition(Service::RC);
        host.run::<Rst2Init>(QP, &transition);
        (transition.changes.route, transition.context.route.rate) = (true, rate);
        let outcome = host.try_run::<Init2Rtr>(QP, &transition);
        assert_eq!(outcome.is_ok(), is_taken, "code {rate}");
        if !is_taken {
            host.assert_broke(Rule::BadContext, "wrong rate");
        }
    }
}
