//! The rules on WQEs, each broken on purpose.

use uhca_fw_cmds::Family::{Mlx4, Mthca};
use uhca_fw_cmds::command::*;
use uhca_fw_cmds::context::{AddressPath, Service};
use uhca_fw_cmds::cqe::Outcome;
use uhca_fw_cmds::mthca::{self, Link, RecordKind};
use uhca_fw_cmds::wqe::{DataSegment, DatagramSegment, InlineHeader, SendOpcode, SrqLink};
use uhca_fw_cmds::{Layout, PAGE_BYTES, mlx4};
use uhca_hw_model::Rule;
use zerocopy::IntoBytes;

use crate::host::{DATA, Host, hosts, hosts_of, seeded_hosts, seeded_hosts_of};
use crate::queues::{ENTRIES, PD, QP, Ring, STRIDE, UAR, data, extent, link, ownership};

#[test]
fn wqe_changed() {
    for mut host in seeded_hosts() {
        host.connect();
        host.write(DATA, b"hello");
        host.send_to_self();
        host.store(host.send_wqe(0) + 16, data(DATA + 1, 4));
        host.settle();
        host.assert_broke(Rule::WqeChanged, "request 0 had [00, 00, 00, 05");
        assert_eq!(&host.read(DATA), b"hellohello", "it used what it had read");
    }
    for mut host in seeded_hosts() {
        host.connect();
        host.set_count(RecordKind::RECEIVE, 1);
        host.send_to_self();
        host.settle();
        let broken = host.slot.fabric().broken_rules();
        assert_eq!(broken[0].rule, Rule::WqeChanged);
        assert!(broken[0].detail.starts_with("receive 0 had"), "{broken:?}");
    }
    // The word that hands a request over comes before its size on mlx4, and its place on mthca.
    for mut host in seeded_hosts() {
        host.connect();
        match host.family {
            Mlx4 => host.store(host.send_wqe(0), ownership(false, SendOpcode::SEND)),
            Mthca => host.store(
                host.send_wqe(ENTRIES - 1),
                Link {
                    rung: true,
                    ..link(0, 2)
                },
            ),
        }
        host.send_to_self();
        host.settle();
        host.assert_broke(Rule::WqeChanged, "request 0 was Head");
    }
}

#[test]
fn send_link() {
    let ring = |host: &Host, count: u8, units: u8| {
        let doorbell = mthca::SendDoorbell {
            count,
            opcode: SendOpcode::WRITE,
            qpn: QP,
            units,
            ..Default::default()
        };
        host.set_count(RecordKind::SEND, count.into());
        host.doorbell(UAR, mthca::SEND_DOORBELL_OFFSET, doorbell);
    };

    for mut host in hosts_of(Mthca) {
        host.connect();
        host.link_send(0, SendOpcode::WRITE, 2, true);
        ring(&host, 1, 3);
        host.assert_broke(Rule::SendLink, "follows a WQE with Link");
    }
    for mut host in hosts_of(Mthca) {
        host.connect();
        host.link_send(0, SendOpcode::WRITE, 2, true);
        host.link_send(1, SendOpcode::WRITE, 2, false);
        ring(&host, 2, 2);
        host.assert_broke(Rule::SendLink, "and more follow");
    }
}

#[test]
fn send_ownership() {
    for mut host in hosts_of(Mlx4) {
        host.prepare();
        let transition = host.transition(Service::RC);
        host.write(host.send_wqe(9), &[0; 4]);
        host.run::<Rst2Init>(QP, &transition);
        host.assert_broke(Rule::SendOwnership, "Head { id: 9");
    }
}

#[test]
fn headroom() {
    for mut host in hosts_of(Mlx4) {
        host.prepare();
        let mut transition = host.transition(Service::RC);
        transition.context.no_prefetch = false;
        host.connect_with(&transition);
        host.send_to_self();
        host.assert_broke(Rule::Headroom, "1 of its 16 WQEs of 128 bytes");
    }
}

/// Sends a request of two blocks from a ring with headroom, after `prepare` has had the second.
fn send_two_blocks(host: &mut Host, prepare: impl Fn(&Host, u64)) {
    host.prepare();
    let mut transition = host.transition(Service::UC);
    let context = &mut transition.context;
    // The send queue takes the whole page.
    (context.no_prefetch, context.uses_srq) = (false, true);
    context.log_send_entries = 5;
    for wqe in (Ring::Work.address()..)
        .step_by(STRIDE)
        .take(PAGE_BYTES / STRIDE)
    {
        host.store(wqe, ownership(true, SendOpcode::default()));
        host.write(wqe + 64, &mlx4::STAMP.to_be_bytes());
    }
    host.connect_with(&transition);
    let wqe = host.send_wqe(0);
    prepare(host, wqe + 64);
    host.write(wqe + 16, [data(DATA, 1).encode(); 4].as_bytes());
    host.store(wqe + 4, extent(5));
    host.store(wqe, ownership(false, SendOpcode::SEND));
    host.ring(UAR, 0, SendOpcode::SEND, 5);
    host.settle();
}

#[test]
fn stamp() {
    for mut host in seeded_hosts_of(Mlx4) {
        send_two_blocks(&mut host, |_, _| {});
        host.assert_broke_no_rule();
    }
    // Front to back, so the stamp goes first.
    for mut host in seeded_hosts_of(Mlx4) {
        send_two_blocks(&mut host, |host, block| host.store(block, data(DATA, 1)));
        host.assert_broke(Rule::Stamp, "at bytes 64..80 when prefetched");
    }
}

#[test]
fn inline_segment() {
    for mut host in hosts() {
        host.connect();
        host.post_receive(0, data(DATA, 64));
        let header = InlineHeader {
            inline: true,
            bytes: 60,
            ..Default::default()
        };
        host.post(
            0,
            SendOpcode::SEND,
            &[header.encode().as_bytes(), &[1; 60]].concat(),
        );
        match host.family {
            Mthca => assert_eq!(host.outcome(1), Outcome::Sent(SendOpcode::SEND)),
            Mlx4 => host.assert_broke(Rule::InlineSegment, "bytes: 60 } at byte 16"),
        }
    }
}

#[test]
fn address_vector() {
    let second_ports = AddressPath {
        global: true,
        gid_index: 32,
        ..Default::default()
    };
    for (route, detail) in [
        (AddressPath::default(), "DatagramSegment { port: 1"),
        (second_ports, "gid_index: 32"),
    ] {
        for mut host in hosts_of(Mthca) {
            host.prepare();
            host.connect_with(&host.transition(Service::UD));
            let address = DatagramSegment {
                port: 1,
                pd: PD,
                route,
                ..Default::default()
            };
            host.post(0, SendOpcode::SEND, address.encode_for(Mthca).as_bytes());
            host.assert_broke(Rule::AddressVector, detail);
        }
    }
}

#[test]
fn scatter_list() {
    for mut host in hosts() {
        host.connect();
        host.post_receive(0, data(DATA, 5));
        let end = uhca_fw_cmds::wqe::receive_header_bytes(host.family) + DataSegment::BYTES;
        host.store(host.receive_wqe(0) + end as u64, DataSegment::default());
        host.post(0, SendOpcode::SEND, &[]);
        host.assert_broke(Rule::ScatterList, "receive 0 runs on");
    }
}

#[test]
fn srq_list() {
    type Mistake = fn(&Host);
    let mistakes: [(Mistake, &str); 2] = [
        (
            |host| host.set_count(RecordKind::SRQ, ENTRIES),
            "of 16 claims 16",
        ),
        (
            |host| {
                host.store(
                    Ring::Shared.address(),
                    SrqLink::to(host.family, ENTRIES, STRIDE as u32),
                )
            },
            "of 16 links to 16",
        ),
    ];
    for (mistake, detail) in mistakes {
        for mut host in hosts() {
            host.prepare();
            let mut transition = host.transition(Service::RC);
            transition.context.uses_srq = true;
            host.connect_with(&transition);
            mistake(&host);
            host.post(0, SendOpcode::SEND, &[]);
            host.assert_broke(Rule::SrqList, detail);
        }
    }
}

/// Linux links the receives of a QP with no scatter entries by the size of their header.
#[test]
fn a_receive_may_be_only_its_header() {
    for mut host in hosts_of(Mthca) {
        host.connect();
        let next = host.receive_wqe(1) - Ring::Work.address();
        host.store(host.receive_wqe(0), link(next, 1));
        host.post_receive(0, DataSegment::END);
        host.post(0, SendOpcode::SEND, &[]);
        assert!(matches!(host.outcome(0), Outcome::Received(_)));
        host.assert_broke_no_rule();
    }
}

#[test]
fn receive_link() {
    for mut host in hosts_of(Mthca) {
        host.connect();
        host.write(host.receive_wqe(0), &[0; 4]);
        host.send_to_self();
        host.assert_broke(Rule::ReceiveLink, "has Link { units: 3 }");
    }
    for mut host in hosts_of(Mthca) {
        host.connect();
        host.write(host.receive_wqe(0) + 4, &[0; 4]);
        host.send_to_self();
        host.assert_broke(Rule::ReceiveLink, "has Link { next: 2 }");
    }
}
