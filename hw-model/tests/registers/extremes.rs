//! Input that could overflow an address, or cost the model far more memory than it costs the host.

use std::time::Duration;

use uhca_fw_cmds::command::{Hw2SwCq, QueryQp, Rst2Init, Sw2HwCq, Sw2HwEq, Sw2HwMpt, SyncTpt};
use uhca_fw_cmds::context::{Mpt, QpState, Service};
use uhca_fw_cmds::cqe::{ENTRY_BYTES, Outcome};
use uhca_fw_cmds::eqe::{CommandEqe, EventKind};
use uhca_fw_cmds::hcr::Opcode;
use uhca_fw_cmds::mlx4::EqDoorbell;
use uhca_fw_cmds::pci::config;
use uhca_fw_cmds::wqe::{InlineHeader, RemoteSegment, SendOpcode};
use uhca_fw_cmds::{Family, Layout};
use uhca_hw_model::{CardSpec, Fault, Rule};
use zerocopy::{IntoBytes, transmute};

use crate::host::{DATA, Host, bare, hosts, hosts_of, present, seeded_hosts_of, unmanaged};
use crate::queues::{CQ, ENTRIES, EQ, KEY, QP, REGION, Ring, UAR, data, whole_memory};

#[test]
fn a_ring_at_the_end_of_the_bus_is_a_dma_fault() {
    for ring in [Ring::Completions, Ring::Work] {
        for mut host in hosts() {
            host.connect();
            host.store(host.mtt_entry(ring), present(u64::MAX));
            host.run::<SyncTpt>(0, &());
            host.send_to_self();
            host.assert_broke(Rule::DmaFault, "0xfffffffffffffff8");
        }
    }
}

/// An entry at the end of such a region would wrap round.
#[test]
fn a_region_that_runs_past_the_end_of_the_bus_is_refused() {
    let ranges = hosts().map(|host| (host, false, u64::MAX));
    for (mut host, whole, length) in
        ranges.chain(hosts_of(Family::Mlx4).map(|host| (host, true, 0)))
    {
        host.start();
        let mpt = Mpt {
            start: 0x20,
            whole,
            length,
            ..whole_memory()
        };
        assert!(host.try_run::<Sw2HwMpt>(REGION, &mpt).is_err());
        host.assert_broke(Rule::BadContext, "wrong length");
    }
}

#[test]
fn a_ring_whose_entries_could_span_pages_is_refused() {
    for mut host in hosts_of(Family::Mthca) {
        host.prepare();
        let (mut eq, mut cq) = (host.eq_context(), host.cq_context());
        (eq.start, cq.start, cq.log_entries) = (16, 16, 3);
        host.run::<Hw2SwCq>(CQ, &());
        assert!(host.try_run::<Sw2HwEq>(EQ + 1, &eq).is_err());
        assert!(host.try_run::<Sw2HwCq>(CQ, &cq).is_err());
        host.assert_broke(Rule::BadContext, "wrong start");
    }
    for mut host in hosts_of(Family::Mlx4) {
        host.prepare();
        let mut transition = host.transition(Service::RC);
        transition.context.page_offset = 1;
        assert!(host.try_run::<Rst2Init>(QP, &transition).is_err());
        host.assert_broke(Rule::BadContext, "wrong page_offset");
    }
}

/// The segments of a write whose data the card must copy: twelve bytes inline, and then `bytes`.
fn partly_inline_write(bytes: u32) -> Vec<u8> {
    let remote = RemoteSegment {
        address: DATA,
        rkey: KEY,
        ..Default::default()
    };
    let inline = InlineHeader {
        inline: true,
        bytes: 12,
        ..Default::default()
    };
    [
        remote.encode().as_bytes(),
        inline.encode().as_bytes(),
        b"twelve bytes",
        data(DATA, bytes).encode().as_bytes(),
    ]
    .concat()
}

#[test]
fn a_request_that_the_budget_cannot_pay_for_fails() {
    for mut spec in CardSpec::all() {
        // A third of it is for work.
        spec.memory_budget = 12 << 10;
        let mut host = Host::new(spec);
        host.connect();
        host.post(0, SendOpcode::WRITE, &partly_inline_write(100));
        host.post(1, SendOpcode::WRITE, &partly_inline_write(5000));
        assert_eq!(host.outcome(0), Outcome::Sent(SendOpcode::WRITE));
        assert_eq!(host.outcome(1), Outcome::Failed { send: true });
        host.assert_broke_no_rule();
    }
}

#[derive(Debug, PartialEq, Eq)]
enum WriteResult {
    Stored,
    /// Its responder dropped it each time.
    Unanswered,
    FailedAtADoorbell,
    Refused,
}

/// What becomes of ever larger writes, which each leave less of the budget for the `doorbells` that
/// follow. Those name no request, as only a doorbell that its WQE's link does not repeat needs room.
fn write_results(doorbells: u32) -> Vec<WriteResult> {
    let result = |bytes: u32| {
        let mut spec = CardSpec::named("sinai").unwrap();
        spec.memory_budget = 12 << 10;
        let mut host = Host::new(spec);
        host.connect();
        (host.slot.fabric()).inject("link:delay=10us".parse().unwrap());
        let has_failed = |host: &mut Host| {
            host.try_run::<QueryQp>(QP, &()).unwrap().context.state == QpState::ERROR
        };
        host.post(0, SendOpcode::WRITE, &partly_inline_write(bytes));
        if has_failed(&mut host) {
            return WriteResult::Refused;
        }
        (1..=doorbells).for_each(|count| host.ring(UAR, count, SendOpcode::SEND, 1));
        assert!(!host.slot.fabric().broken_rules().is_empty());
        if has_failed(&mut host) {
            return WriteResult::FailedAtADoorbell;
        }
        host.slot.sleep(Duration::from_millis(1));
        host.slot.fabric().broken_rules();
        if host.read(DATA) == *b"twelve bytes" {
            return WriteResult::Stored;
        }
        assert_eq!(host.outcome(0), Outcome::Failed { send: true });
        assert_eq!(host.slot.counters().retransmissions, 2);
        WriteResult::Unanswered
    };
    let mut write_results = Vec::from_iter((2048..4096).step_by(32).map(result));
    write_results.dedup();
    write_results
}

#[test]
fn a_request_whose_reply_the_budget_cannot_pay_for_is_dropped() {
    assert_eq!(
        write_results(5),
        [
            WriteResult::Stored,
            WriteResult::Unanswered,
            WriteResult::Refused
        ]
    );
}

#[test]
fn a_doorbell_that_the_budget_cannot_pay_for_fails_its_qp() {
    assert!(
        write_results(ENTRIES - 1)
            .ends_with(&[WriteResult::FailedAtADoorbell, WriteResult::Refused])
    );
}

#[test]
fn requests_whose_data_is_copied_go_one_at_a_time() {
    // With a peer that answers, all five go, as two packets and an ACK each.
    for (peer, packets) in [(QP, 15), (QP + 1, 2)] {
        for mut host in hosts() {
            host.prepare();
            let mut transition = host.transition(Service::RC);
            transition.context.peer = peer;
            host.connect_with(&transition);
            let segments = partly_inline_write(2000);
            (0..5).for_each(|count| host.post(count, SendOpcode::WRITE, &segments));
            assert_eq!(host.slot.counters().packets_sent, packets);
        }
    }
}

#[test]
fn a_seeded_card_without_bus_mastering_delays_only_so_much() {
    const ARMINGS: u64 = 10_000;
    for mut host in seeded_hosts_of(Family::Mlx4) {
        host.prepare();
        host.call(bare(Opcode::NOP, true));
        // With that event unread, each arming is owed an interrupt.
        host.allow(config::MEMORY_SPACE);
        let arming = EqDoorbell {
            arm: true,
            ..Default::default()
        };
        (0..ARMINGS).for_each(|_| host.doorbell(0, EqDoorbell::offset(EQ), arming));
        host.allow(config::MEMORY_SPACE | config::BUS_MASTER);
        host.settle();
        let kept = host.slot.counters().interrupts;
        assert!((2..ARMINGS / 2).contains(&kept), "{kept}");
    }
}

/// A driver that believed one would free what the next command has yet to take from the card.
#[test]
fn a_nonsense_eqe_ends_no_later_command() {
    let mut endings = 0;
    for (seed, spec) in (0..24).zip(CardSpec::all().collect::<Vec<_>>().iter().cycle()) {
        let mut host = Host::on(&unmanaged().with_seed(seed), spec.clone());
        host.prepare();
        host.slot.inject(Fault::NonsenseEqe { after: 0 });
        let mut nop = bare(Opcode::NOP, true);
        nop.token = 7;
        host.call(nop);
        let second: [u8; ENTRY_BYTES] = host.read(Ring::Events.address() + ENTRY_BYTES as u64);
        let event = CommandEqe::decode(&transmute!(second));
        if event.kind == EventKind::COMMAND {
            assert_eq!(event.token, nop.token);
            endings += 1;
        }
    }
    assert!(endings > 0);
}
