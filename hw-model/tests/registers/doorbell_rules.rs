//! The rules on doorbells, doorbell records, CQs and EQs, each broken on purpose.

use uhca_fw_cmds::Family::{Mlx4, Mthca};
use uhca_fw_cmds::Word;
use uhca_fw_cmds::command::*;
use uhca_fw_cmds::context::Service;
use uhca_fw_cmds::cqe::ConsumerRecord;
use uhca_fw_cmds::hcr::{Opcode, Status};
use uhca_fw_cmds::mlx4::{ArmRecord, EqDoorbell};
use uhca_fw_cmds::mthca::{RecordKind, RecordTag};
use uhca_fw_cmds::uar::{self, ArmDoorbell, Trigger};
use uhca_fw_cmds::wqe::SendOpcode;
use uhca_hw_model::Rule;

use crate::host::{Host, bare, hosts, hosts_of, seeded_hosts, seeded_hosts_of};
use crate::queues::{CQ, ENTRIES, EQ, QP, Ring, UAR};

#[test]
fn wrong_uar() {
    for mut host in hosts() {
        host.connect();
        host.ring(UAR + 1, 0, SendOpcode::SEND, 1);
        host.assert_broke(
            Rule::WrongUar,
            "QP 0x400: it has UAR 128 and was rung on 129",
        );
    }
    for mut host in hosts() {
        host.prepare();
        ring_arming(&host, UAR + 1, CQ, 0);
        host.assert_broke(Rule::WrongUar, "CQ 0x80");
    }
}

#[test]
fn doorbell() {
    for mut host in hosts() {
        host.prepare();
        host.ring(UAR, 0, SendOpcode::SEND, 1);
        host.assert_broke(
            Rule::Doorbell,
            "QP 0x400: it was rung on UAR 128 while in reset",
        );
    }
    for mut host in hosts() {
        host.prepare();
        ring_arming(&host, UAR, CQ + 1, 0);
        host.assert_broke(Rule::Doorbell, "CQ 0x81: there is none");
    }
    for mut host in hosts_of(Mthca) {
        host.connect();
        host.send_to_self();
        host.ring(UAR, 0, SendOpcode::SEND, 2);
        host.assert_broke(Rule::Doorbell, "came after 1 requests");
    }
}

#[test]
fn doorbell_record() {
    for mut host in hosts() {
        host.connect();
        host.set_count(RecordKind::RECEIVE, ENTRIES + 1);
        host.post(0, SendOpcode::SEND, &[]);
        host.assert_broke(Rule::DoorbellRecord, "claims 17 receives");
    }
    for mut host in hosts_of(Mthca) {
        host.connect();
        host.slot.hold();
        host.send_to_self();
        host.set_count(RecordKind::SEND, 0);
        host.slot.release();
        host.assert_broke(Rule::DoorbellRecord, "ahead of its record");
    }
    for mut host in hosts() {
        host.prepare();
        let transition = host.transition(Service::RC);
        host.set_count(RecordKind::RECEIVE, ENTRIES + 1);
        host.run::<Rst2Init>(QP, &transition);
        host.assert_broke(
            Rule::DoorbellRecord,
            "starts with PostedRecord { count: 17 }",
        );
    }
    for mut host in hosts_of(Mthca) {
        host.connect();
        host.write(host.record(RecordKind::SEND), &[0; 8]);
        host.send_to_self();
        host.assert_broke(Rule::DoorbellRecord, "queue 0x400: its SEND record");
    }
}

#[test]
fn record_place() {
    for (arm, consumer) in [(7, 3), (2, 512)] {
        for mut host in hosts_of(Mthca) {
            host.prepare();
            let mut context = host.cq_context();
            (context.arm_record, context.consumer_record) = (arm, consumer);
            assert_eq!(
                host.try_run::<Sw2HwCq>(CQ + 1, &context),
                Err(Status::BAD_PARAMETER)
            );
            host.assert_broke(
                Rule::RecordPlace,
                &format!("records {arm} and {consumer} of 512"),
            );
        }
    }
}

fn record_arming(host: &Host, sequence: u8) {
    let (place, trigger) = (host.record(RecordKind::CQ_ARM), Trigger::ANY);
    match host.family {
        Mthca => host.store(
            place + 4,
            RecordTag {
                queue: CQ,
                kind: RecordKind::CQ_ARM,
                sequence,
                trigger,
                ..Default::default()
            },
        ),
        Mlx4 => host.store(
            place,
            ArmRecord {
                sequence,
                trigger,
                ..Default::default()
            },
        ),
    }
}

fn ring_arming(host: &Host, uar: u32, cq: u32, sequence: u8) {
    let doorbell = ArmDoorbell {
        cq,
        trigger: Trigger::ANY,
        sequence,
        ..Default::default()
    };
    host.doorbell(uar, uar::ARM_OFFSET, doorbell);
}

#[test]
fn arm_sequence() {
    for mut host in hosts() {
        let arm = |host: &Host, sequence: u8| {
            record_arming(host, sequence);
            ring_arming(host, UAR, CQ, sequence);
        };
        host.connect();
        // The same number again is allowed, both before its event and after.
        arm(&host, 1);
        arm(&host, 1);
        host.send_to_self();
        arm(&host, 1);
        host.assert_broke_no_rule();
        arm(&host, 3);
        host.assert_broke(Rule::ArmSequence, "should have 2");
    }
}

#[test]
fn arm_record() {
    for mut host in hosts() {
        host.prepare();
        ring_arming(&host, UAR, CQ, 1);
        host.assert_broke(Rule::ArmRecord, "it has sequence 0");
    }
    for mut host in hosts() {
        host.prepare();
        record_arming(&host, 2);
        ring_arming(&host, UAR, CQ, 1);
        host.assert_broke_no_rule();
    }
}

fn report_read(host: &Host, index: u32) {
    host.store(
        host.record(RecordKind::CQ_CONSUMER),
        ConsumerRecord {
            index,
            ..Default::default()
        },
    );
}

#[test]
fn consumer_index() {
    for mut host in seeded_hosts() {
        host.connect();
        report_read(&host, 1);
        host.assert_broke(Rule::ConsumerIndex, "it is 1, and the card has written 0");
    }
    for mut host in seeded_hosts_of(Mthca) {
        host.connect();
        host.send_to_self();
        host.settle();
        report_read(&host, 1);
        host.assert_broke(Rule::ConsumerIndex, "entry 0 is still the host's");
    }
}

/// A running card whose EQ is full of commands' events.
fn with_a_full_eq(mut host: Host) -> Host {
    host.prepare();
    for _ in 0..ENTRIES {
        host.call(bare(Opcode::NOP, true));
    }
    host.assert_broke_no_rule();
    host
}

fn report_all_read(host: &Host) {
    match host.family {
        Mthca => {
            let consumers = host.slot.spec().firmware.eq_consumers as usize;
            host.set_register(consumers + 8 * EQ as usize, Word::new(ENTRIES));
        }
        Mlx4 => {
            let doorbell = EqDoorbell {
                consumer: ENTRIES,
                ..Default::default()
            };
            host.doorbell(0, EqDoorbell::offset(EQ), doorbell);
        }
    }
}

#[test]
fn eq_overflow() {
    for mut host in hosts().map(with_a_full_eq) {
        host.call(bare(Opcode::NOP, true));
        host.assert_broke(Rule::EqOverflow, "EQ 0x1c");
    }
}

#[test]
fn entry_ownership() {
    for mut host in hosts().map(with_a_full_eq) {
        report_all_read(&host);
        host.call(bare(Opcode::NOP, true));
        match host.family {
            Mthca => host.assert_broke(Rule::EntryOwnership, "EQ 0x1c: entry 16"),
            Mlx4 => host.assert_broke_no_rule(),
        }
    }
    for mut host in hosts() {
        host.connect();
        host.write(Ring::Completions.address(), &[0; 32]);
        host.send_to_self();
        host.assert_broke(Rule::EntryOwnership, "CQ 0x80: entry 0");
    }
}
