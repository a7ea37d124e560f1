//! What iPXE does on silicon and Linux does not, each beside the nearest thing that breaks a rule.

use uhca_fw_cmds::Family::{Mlx4, Mthca};
use uhca_fw_cmds::command::*;
use uhca_fw_cmds::context::{AddressPath, Mpt, PageTable, Service};
use uhca_fw_cmds::cqe::{Arrival, Outcome};
use uhca_fw_cmds::eqe::EventKind;
use uhca_fw_cmds::hcr::Opcode;
use uhca_fw_cmds::mthca::RecordKind;
use uhca_fw_cmds::port::{PortSettings, PortStart};
use uhca_fw_cmds::wqe::{DataSegment, DatagramSegment, SendOpcode, receive_header_bytes};
use uhca_fw_cmds::{Layout, PAGE_BYTES, Word, mlx4, pci};
use uhca_hw_model::{CardSpec, Rule};
use uhca_ib_wire::Mtu;
use uhca_ib_wire::mad::{Mad, NodeInfo};
use zerocopy::{IntoBytes, transmute};

use crate::host::{
    DATA, Host, OUTPUT, TABLES, bare, hosts, hosts_of, seeded_hosts, seeded_hosts_of,
};
use crate::queues::{
    CQ, ENTRIES, EQ, KEY, LID, PD, QP, REGION, Ring, STRIDE, UAR, data, extent, link, ownership,
    whole_memory,
};

#[track_caller]
fn assert_moves_data(host: &Host) {
    host.write(DATA, b"hello");
    host.send_to_self();
    assert_eq!(&host.read(DATA), b"hellohello");
    host.assert_broke_no_rule();
}

#[test]
fn mlx4_resets_on_a_1_in_either_byte_order_and_with_no_semaphore() {
    for host in hosts() {
        host.set_register(pci::RESET_OFFSET, Word::new(0x0100_0001));
        let resets = host.slot.counters().resets;
        match host.family {
            Mlx4 => {
                assert_eq!(resets, 1);
                host.assert_broke_no_rule();
            }
            Mthca => {
                assert_eq!(resets, 0);
                host.assert_broke(Rule::RegisterAccess, "0x1000001");
            }
        }
    }
    for host in hosts() {
        host.set_register(pci::RESET_OFFSET, Word::new(0x0100_0000));
        host.assert_broke(Rule::RegisterAccess, "0x1000000");
    }
}

#[test]
fn icm_from_before_init_hca_need_not_be_zero() {
    for mut host in hosts() {
        host.write(TABLES + 0x5123, &[7]);
        host.connect();
        assert_moves_data(&host);
    }
}

#[test]
fn mlx4_needs_no_table_for_the_reads_that_it_serves() {
    for mut host in hosts_of(Mlx4) {
        host.tables.responder_base = 0;
        host.connect();
        assert_moves_data(&host);
    }
    for mut host in hosts_of(Mlx4) {
        (host.tables.responder_base, host.tables.log_responder_depth) = (0, 1);
        host.map_tables();
        assert!(host.try_run::<StartHca>(0, &{ host.tables }).is_err());
        host.assert_broke(Rule::TableLayout, "Qp entries at 0x0");
    }
}

/// Starts the card, and returns the rule that it breaks to hand over this EQ.
fn sw2hw_eq(mut host: Host, number: u32) -> Option<Rule> {
    host.start();
    host.make_regions();
    let made = host.try_run::<Sw2HwEq>(number, &host.eq_context());
    let broken = host.slot.fabric().broken_rules();
    assert_eq!(made.is_ok(), broken.is_empty());
    broken.first().map(|broken| broken.rule)
}

#[test]
fn infinihost_reserves_no_eq() {
    for host in hosts_of(Mthca) {
        assert_eq!(sw2hw_eq(host, 0), None);
    }
    let mut spec = CardSpec::named("sinai").unwrap();
    spec.limits.reserved_eqs = 1;
    assert_eq!(sw2hw_eq(Host::new(spec), 0), Some(Rule::ReservedObject));
}

#[test]
fn a_table_of_64_eqs_fits_a_connectx3_which_still_has_32() {
    let make = |number: u32| {
        let mut host = Host::named("connectx3");
        host.tables.log_eqs = 6;
        sw2hw_eq(host, number)
    };
    assert_eq!([31, 32].map(make), [None, Some(Rule::BadContext)]);
}

#[test]
fn a_functions_share_of_eqs_counts_only_with_system_eqs() {
    let make = |system: bool, number: u32| {
        let mut host = Host::named("connectx3pro");
        if system {
            (host.tables.log_eqs, host.tables.system_eqs) = (mlx4::LOG_EQS_FROM_SYSTEM, 1024);
        }
        sw2hw_eq(host, number)
    };
    let from_the_second = [Some(Rule::ReservedObject), None];
    assert_eq!([7, 8].map(|number| make(false, number)), from_the_second);
    assert_eq!([27, 28].map(|number| make(true, number)), from_the_second);
}

#[test]
fn an_eq_may_ignore_its_overrun() {
    for mut host in hosts_of(Mlx4) {
        host.start();
        host.make_regions();
        let mut context = host.eq_context();
        context.ignores_overrun = true;
        host.run::<Sw2HwEq>(EQ, &context);
        host.run::<MapEq>(EQ, &EventKind::COMMAND.mask());
        let mut nop = bare(Opcode::NOP, true);
        host.call(nop);
        let first: [u8; 32] = host.read(Ring::Events.address());
        for token in 1..=ENTRIES as u16 {
            nop.token = token;
            host.call(nop);
        }
        assert_ne!(host.read(Ring::Events.address()), first);
        host.assert_broke_no_rule();
    }
}

#[test]
fn a_cq_may_start_anywhere() {
    const SKIPPED: u64 = 3;
    for translated in [false, true] {
        for mut host in hosts() {
            host.prepare();
            host.run::<Hw2SwCq>(CQ, &());
            let (mut context, offset) = (host.cq_context(), SKIPPED * PageTable::ENTRY_UNIT);
            (context.log_entries, context.page_offset) = (3, SKIPPED as u8);
            context.translated = translated;
            context.start = offset
                + if translated {
                    0
                } else {
                    Ring::Completions.address()
                };
            host.run::<Sw2HwCq>(CQ, &context);
            host.connect_with(&host.transition(Service::RC));
            assert_moves_data(&host);
            assert_eq!(host.outcome(SKIPPED), Outcome::Received(Arrival::Send));
        }
    }
}

/// The card is told of the second half of a ring, so the host's request 8 is the card's first.
#[test]
fn an_mlx4_qp_may_start_within_a_page() {
    for mut host in hosts_of(Mlx4) {
        host.prepare();
        let mut transition = host.transition(Service::RC);
        transition.context.log_send_entries = 3;
        transition.context.page_offset = (8 * STRIDE as u64 / PageTable::WQE_UNIT) as u8;
        host.connect_with(&transition);
        host.write(DATA, b"hello");
        host.post_receive(0, data(DATA + 5, 5));
        host.post(8, SendOpcode::SEND, data(DATA, 5).encode().as_bytes());
        assert_eq!(&host.read(DATA), b"hellohello");
        host.assert_broke_no_rule();
    }
}

#[test]
fn an_mthca_qps_queues_may_lie_anywhere_but_in_each_other() {
    let place = |host: &mut Host, receives: u64| {
        host.prepare();
        let mut transition = host.transition(Service::RC);
        let context = &mut transition.context;
        (context.lkey, context.send_offset) = (KEY, host.send_wqe(0) as u32);
        context.receive_offset = receives as u32;
        transition
    };

    for mut host in hosts_of(Mthca) {
        let receives = DATA + PAGE_BYTES as u64;
        let transition = place(&mut host, receives);
        host.connect_with(&transition);
        host.write(DATA, b"hello");
        host.store(receives, link(receives + STRIDE as u64, 2));
        host.store(receives + 16, data(DATA + 5, 5));
        host.store(receives + 32, DataSegment::END);
        host.set_count(RecordKind::RECEIVE, 1);
        let mut send = link(host.send_wqe(0), 2);
        (send.opcode, send.rung) = (SendOpcode::SEND, true);
        host.store(host.send_wqe(0) + 16, data(DATA, 5));
        host.store(host.send_wqe(ENTRIES - 1), send);
        host.set_count(RecordKind::SEND, 1);
        host.ring(UAR, 0, SendOpcode::SEND, 2);
        assert_eq!(&host.read(DATA), b"hellohello");
        host.assert_broke_no_rule();
    }
    for (ahead, field) in [
        (STRIDE, "wrong send_offset"),
        (PAGE_BYTES + 64, "wrong receive_offset"),
    ] {
        for mut host in hosts_of(Mthca) {
            let receives = host.send_wqe(0) + ahead as u64;
            let transition = place(&mut host, receives);
            assert!(host.try_run::<Rst2Init>(QP, &transition).is_err());
            host.assert_broke(Rule::BadContext, field);
        }
    }
}

#[test]
fn a_transition_needs_neither_the_qps_number_nor_a_bit_for_what_it_requires() {
    for mut host in hosts() {
        host.prepare();
        let mut rts = host.transition(Service::RC);
        rts.context.number = 0;
        let mut rtr = rts;
        (
            rtr.context.timeout,
            rtr.context.retries,
            rtr.context.rnr_retries,
        ) = (0, 0, 0);
        let mut init = rtr;
        init.context.route = AddressPath::default();
        host.run::<Rst2Init>(QP, &init);
        host.run::<Init2Rtr>(QP, &rtr);
        host.run::<Rtr2Rts>(QP, &rts);
        assert_moves_data(&host);
        let qp = host.try_run::<QueryQp>(QP, &()).unwrap().context;
        assert_eq!(
            (qp.number, qp.timeout, qp.retries, qp.rnr_retries),
            (QP, 4, 2, 2)
        );
    }
}

#[test]
fn an_mlx4_region_may_be_the_whole_bus() {
    for mut host in hosts_of(Mlx4) {
        host.connect();
        host.run::<Hw2SwMpt>(REGION, &());
        let mut mpt = Mpt {
            whole: true,
            length: 0,
            ..whole_memory()
        };
        host.run::<Sw2HwMpt>(REGION, &mpt);
        assert_moves_data(&host);

        (mpt.key, mpt.physical) = (REGION + 9, false);
        assert!(host.try_run::<Sw2HwMpt>(mpt.key, &mpt).is_err());
        host.assert_broke(Rule::BadContext, "wrong whole");
    }
}

#[test]
fn only_the_last_entry_of_an_mthca_receive_may_be_unwritten() {
    for mut host in hosts() {
        host.connect();
        let wqe = host.receive_wqe(0);
        let first = wqe + receive_header_bytes(host.family) as u64;
        for entry in (first..wqe + STRIDE as u64 - 16).step_by(16) {
            host.store(entry, data(DATA, 1));
        }
        host.set_count(RecordKind::RECEIVE, 1);
        host.post(0, SendOpcode::SEND, &[]);
        match host.family {
            Mthca => host.assert_broke_no_rule(),
            Mlx4 => host.assert_broke(Rule::ScatterList, "runs on"),
        }
    }
}

/// No store is noticed here, as none of a guest's is.
#[test]
fn an_unstamped_block_is_not_kept_from_one_doorbell_to_the_next() {
    for mut host in seeded_hosts_of(Mlx4) {
        host.prepare();
        let mut transition = host.transition(Service::UC);
        let context = &mut transition.context;
        (context.no_prefetch, context.uses_srq) = (false, true);
        context.log_send_entries = 5;
        let mut unowned = [0xa5u8; STRIDE];
        unowned[..4].fill(0xff);
        host.write(
            Ring::Work.address(),
            [unowned; PAGE_BYTES / STRIDE].as_bytes(),
        );
        host.connect_with(&transition);
        for count in 0..2 {
            let (wqe, opcode, units) = (host.send_wqe(count), SendOpcode::SEND, 5);
            let ([first], [second]) = (ownership(false, opcode).encode(), extent(units).encode());
            host.write(wqe + 16, [data(DATA, 1).encode(); 4].as_bytes());
            host.write(wqe, [first, second, Word::ZERO, Word::ZERO].as_bytes());
            host.ring(UAR, count, opcode, units);
            host.settle();
        }
        assert_eq!(host.slot.counters().packets_sent, 2);
        host.assert_broke_no_rule();
    }
}

fn send_datagram(host: &mut Host, port: u8, route: AddressPath) {
    host.prepare();
    let mut transition = host.transition(Service::UD);
    transition.context.port = port;
    host.connect_with(&transition);
    let address = DatagramSegment {
        port,
        pd: PD,
        route,
        ..Default::default()
    };
    host.post(0, SendOpcode::SEND, address.encode_for(Mthca).as_bytes());
}

#[test]
fn an_mthca_address_vector_may_have_its_2_in_either_byte_order_and_gid_0_on_either_port() {
    let local = |last_word: u32| AddressPath {
        dlid: LID,
        dgid: u128::from(last_word).to_be_bytes(),
        ..Default::default()
    };
    let global = |gid_index: u8| AddressPath {
        global: true,
        gid_index,
        ..local(0)
    };
    for (route, allowed) in [
        (local(0x0200_0000), true),
        (local(0x0002_0000), false),
        (global(0), true),
        (global(1), false),
    ] {
        let mut host = Host::named("arbel");
        send_datagram(&mut host, 2, route);
        match allowed {
            true => host.assert_broke_no_rule(),
            false => host.assert_broke(Rule::AddressVector, "port: 2"),
        }
    }
}

/// A port starts with an MTU of 512 bytes, which a packet of 1,024 does not pass.
#[test]
fn a_port_with_one_vl_changes_its_mtu_without_a_link_reset() {
    for lanes in [1, 2] {
        for mut host in seeded_hosts() {
            host.start();
            host.make_regions();
            host.run::<Sw2HwEq>(EQ, &host.eq_context());
            host.run::<Sw2HwCq>(CQ, &host.cq_context());
            let max_mtu = Mtu::B2048.code();
            let settings = PortSettings {
                change_lanes: true,
                lanes,
                ..Default::default()
            };
            let start = PortStart {
                max_mtu,
                lanes,
                ..Default::default()
            };
            host.run::<SetPort>(1, &settings);
            host.run::<InitIb>(1, &start);
            host.activate();
            host.connect_with(&host.transition(Service::UC));
            host.write(DATA, &[7; 1024]);
            host.post_receive(0, data(DATA + 1024, 1024));
            host.post(0, SendOpcode::SEND, data(DATA, 1024).encode().as_bytes());
            host.settle();
            assert_eq!(host.read(DATA + 1024) == [7; 1024], lanes == 1);
        }
    }
}

#[test]
fn an_infinihost_with_one_port_may_be_asked_about_the_second() {
    let request = Bytes(transmute!(Mad::get::<NodeInfo>(0)));
    let mut host = Host::named("sinai");
    host.start();
    assert!(host.try_run::<MadIfc>(2, &request).is_err());
    host.assert_broke_no_rule();
    assert!(host.try_run::<MadIfc>(3, &request).is_err());
    host.assert_broke(Rule::BadContext, "there is no port 3");
}

#[test]
fn read_mgm_writes_no_more_than_an_entry() {
    for mut host in hosts() {
        host.tables.log_multicast_entry_bytes = 6;
        host.start();
        host.write(OUTPUT, &[7; PAGE_BYTES]);
        host.run::<ReadMgm>(0, &());
        assert_eq!(host.read(OUTPUT), [0; 64]);
        assert_eq!(host.read(OUTPUT + 64), [7; PAGE_BYTES - 64]);
    }
}

#[test]
fn a_port_senses_infiniband_once_it_has_a_link() {
    for mut host in hosts_of(Mlx4) {
        host.prepare();
        let sensed = [1, 2].map(|port| host.try_run::<SensePort>(port, &()));
        assert_eq!(sensed, [Ok(1), Ok(0)]);
    }
}
