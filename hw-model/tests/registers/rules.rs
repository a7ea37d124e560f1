//! Each rule, broken on purpose on every card that has it.

use std::collections::BTreeSet;

use uhca_fw_cmds::Family::{Mlx4, Mthca};
use uhca_fw_cmds::command::*;
use uhca_fw_cmds::context::Service;
use uhca_fw_cmds::hcr::{self, Control, Hcr, Opcode, Status};
use uhca_fw_cmds::icm::InitHca;
use uhca_fw_cmds::mlx4::{EqDoorbell, FLASH_SEMAPHORE_OFFSET, OWNERSHIP_OFFSET};
use uhca_fw_cmds::mthca::RecordKind;
use uhca_fw_cmds::pci::{self, config};
use uhca_fw_cmds::uar::{self, ArmDoorbell, Trigger};
use uhca_fw_cmds::wqe::SendOpcode;
use uhca_fw_cmds::{Layout, Word};
use uhca_hw_model::{CardSpec, Fault, Rule};

use crate::host::{DATA, Host, MIB, block, hosts, hosts_of, seeded_hosts};
use crate::queues::{CQ, ENTRIES, EQ, QP, REGION, Ring, SRQ, UAR, whole_memory};

/// On each card, `attempt` ends with `status`, and breaks `rule` alone.
#[track_caller]
pub fn refused<T>(
    rule: Rule,
    status: Status,
    detail: &str,
    attempt: impl Fn(&mut Host) -> Result<T, Status>,
) {
    for mut host in hosts() {
        assert_eq!(attempt(&mut host).err(), Some(status));
        host.assert_broke(rule, detail);
    }
}

fn bare(opcode: Opcode, event: bool) -> Hcr {
    Hcr {
        input: DATA,
        control: Control {
            opcode,
            event,
            ..Default::default()
        },
        ..Default::default()
    }
}

fn reset(host: &Host) {
    if host.family == Mlx4 {
        host.register(OWNERSHIP_OFFSET);
        host.register(FLASH_SEMAPHORE_OFFSET);
    }
    host.set_register(pci::RESET_OFFSET, Word::new(pci::RESET_VALUE));
}

fn reset_and_wait(host: &Host) {
    reset(host);
    host.slot.sleep(pci::RESET_TIME);
    host.allow(config::MEMORY_SPACE | config::BUS_MASTER);
}

#[test]
fn quiet_after_reset() {
    for host in hosts() {
        reset(&host);
        host.slot.sleep(pci::RESET_TIME / 2);
        host.allow(config::MEMORY_SPACE);
        assert_eq!(host.register(hcr::CONTROL_OFFSET), u32::MAX);
        host.assert_broke(Rule::QuietAfterReset, "0x80698");
    }
    for host in hosts() {
        reset(&host);
        host.slot.sleep(pci::RESET_TIME);
        assert_eq!(host.register(hcr::OFFSET), u32::MAX);
        host.assert_broke(Rule::QuietAfterReset, "do not answer");
        host.allow(config::MEMORY_SPACE);
        assert_eq!(host.register(hcr::OFFSET), 0);
    }
}

#[test]
fn reset_semaphores() {
    for (taken, free) in [
        (OWNERSHIP_OFFSET, "flash semaphore"),
        (FLASH_SEMAPHORE_OFFSET, "ownership word"),
    ] {
        for host in hosts_of(Mlx4) {
            host.register(taken);
            host.set_register(pci::RESET_OFFSET, Word::new(pci::RESET_VALUE));
            host.assert_broke(Rule::ResetSemaphores, free);
        }
    }
}

/// Linux takes ownership once, and resets the card again after a catastrophic error.
#[test]
fn an_owner_may_reset_again_until_it_gives_the_card_up() {
    for host in hosts_of(Mlx4) {
        let reset_again = || {
            host.slot.sleep(pci::RESET_TIME);
            host.allow(config::MEMORY_SPACE);
            host.register(FLASH_SEMAPHORE_OFFSET);
            host.set_register(pci::RESET_OFFSET, Word::new(pci::RESET_VALUE));
        };
        reset(&host);
        reset_again();
        assert_eq!(host.slot.fabric().broken_rules(), []);
        host.slot.sleep(pci::RESET_TIME);
        host.allow(config::MEMORY_SPACE);
        host.set_register(OWNERSHIP_OFFSET, Word::ZERO);
        reset_again();
        host.assert_broke(Rule::ResetSemaphores, "ownership word");
    }
}

#[test]
fn flash_semaphore() {
    for mut host in hosts_of(Mlx4) {
        reset_and_wait(&host);
        host.register(FLASH_SEMAPHORE_OFFSET);
        assert!(host.call(bare(Opcode::RUN_FW, false)).control.go);
        host.assert_broke(Rule::FlashSemaphore, "RUN_FW");
    }
    // Linux reads it between two resets, after a catastrophic error. Ownership may be read at will.
    for mut host in hosts_of(Mlx4) {
        reset_and_wait(&host);
        reset_and_wait(&host);
        host.register(OWNERSHIP_OFFSET);
        host.start_firmware();
    }
}

#[test]
fn only_a_seeded_cards_ownership_word_may_outlive_a_reset() {
    let outcomes = |host: Host| {
        BTreeSet::from_iter((0..16).map(|_| {
            reset_and_wait(&host);
            host.register(OWNERSHIP_OFFSET) != Word::ZERO
        }))
    };
    for host in hosts_of(Mlx4) {
        assert_eq!(outcomes(host), BTreeSet::from([false]));
    }
    for host in seeded_hosts().filter(|host| host.family == Mlx4) {
        assert_eq!(outcomes(host), BTreeSet::from([false, true]));
    }
}

#[test]
fn register_access() {
    for (bar, offset, bytes, detail) in [
        (0, 0x8_0680, 2, "2 bytes at 0x80680"),
        (0, 0x8_0681, 4, "4 bytes at 0x80681"),
        (0, MIB, 4, "4 bytes at 0x100000"),
        (4, 0, 4, "BAR 4"),
        (0, 0x1234, 4, "written at 0x1234"),
        // The second half of a doorbell, without the first.
        (2, 0x8_0024, 4, "written at 0x80024"),
    ] {
        for host in hosts() {
            host.slot.write_bar(bar, offset, &vec![0; bytes]);
            host.assert_broke(Rule::RegisterAccess, detail);
        }
    }
}

#[test]
fn command_register_busy() {
    for mut host in hosts() {
        host.slot.inject(Fault::CommandHangs { after: 0 });
        assert!(host.call(bare(Opcode::NOP, false)).control.go);
        host.set_register(hcr::OFFSET, Word::ZERO);
        host.assert_broke(Rule::CommandRegisterBusy, "word 0");
    }
    // A seeded card takes its time, so a word that follows the go bit comes too late.
    for host in seeded_hosts() {
        let [go] = Control {
            go: true,
            toggle: true,
            opcode: Opcode::NOP,
            ..Default::default()
        }
        .encode();
        let is_busy = || {
            host.set_register(hcr::CONTROL_OFFSET, go);
            host.register(hcr::CONTROL_OFFSET) == go
        };
        assert!(is_busy());
        host.set_register(hcr::OFFSET, Word::ZERO);
        host.assert_broke(Rule::CommandRegisterBusy, "during Control { go: true");
    }
}

#[test]
fn command_toggle() {
    for host in hosts_of(Mlx4) {
        let [stale] = Control {
            go: true,
            opcode: Opcode::NOP,
            ..Default::default()
        }
        .encode();
        host.set_register(hcr::CONTROL_OFFSET, stale);
        host.assert_broke(Rule::CommandToggle, "NOP");
        assert_eq!(host.slot.counters().commands, 0);
    }
}

#[test]
fn unknown_command() {
    for mut host in hosts() {
        host.start();
        let of_the_other_family = match host.family {
            Mthca => Opcode::QUERY_PORT,
            Mlx4 => Opcode::ENABLE_LAM,
        };
        for opcode in [Opcode(0x7ab), of_the_other_family] {
            assert_eq!(
                host.call(bare(opcode, false)).control.status,
                Status::BAD_OPCODE
            );
        }
        host.assert_broke(Rule::UnknownCommand, "0x7ab");
    }
}

#[test]
fn bring_up_order() {
    let (rule, status) = (Rule::BringUpOrder, Status::BAD_SYSTEM_STATE);
    refused(rule, status, "RUN_FW 0x0: 1024 of the firmware's", |host| {
        host.run::<MapFa>(1, &block(0, 68 * MIB, 4 * MIB));
        host.try_run::<RunFw>(0, &())
    });
    refused(rule, status, "MAP_ICM", |host| {
        host.start_firmware();
        host.run::<SetIcmSize>(0, &(4096 * MIB));
        host.run::<MapIcmAux>(1, &block(0, DATA, MIB));
        host.try_run::<MapIcm>(1, &block(0, DATA, MIB))
    });
    refused(rule, status, "SW2HW_MPT", |host| {
        host.map_tables();
        host.try_run::<Sw2HwMpt>(REGION, &whole_memory())
    });
    refused(rule, status, "still mapped", |host| {
        host.map_tables();
        host.try_run::<UnmapIcmAux>(0, &())
    });
    refused(rule, status, "UNMAP_FA", |host| {
        host.start();
        host.try_run::<UnmapFa>(0, &())
    });
}

#[test]
fn map_entry() {
    let (rule, status) = (Rule::MapEntry, Status::BAD_PARAMETER);
    refused(rule, status, "257 entries", |host| {
        host.try_run::<MapFa>(257, &block(0, DATA, MIB))
    });
    refused(rule, status, "MAP_FA", |host| {
        host.try_run::<MapFa>(1, &block(0, DATA + 4096, MIB))
    });
    refused(rule, status, "MAP_ICM", |host| {
        host.map_tables();
        host.try_run::<MapIcm>(1, &block(0, DATA, 4096))
    });
}

#[test]
fn table_layout() {
    type Mistake = fn(&mut InitHca);
    let mistakes: [(Mistake, &str); 4] = [
        (|tables| tables.cq_base = tables.qp_base, "Cq entries"),
        (
            |tables| tables.qp_base += 4096 / InitHca::BASE_UNIT,
            "Qp entries",
        ),
        (|tables| tables.mpt_base *= 2, "Mpt entries"),
        (|tables| tables.log_eqs = 10, "1024 Eq entries"),
    ];
    for (mistake, detail) in mistakes {
        refused(Rule::TableLayout, Status::BAD_PARAMETER, detail, |host| {
            host.map_tables();
            let mut tables = host.tables;
            mistake(&mut tables);
            host.try_run::<StartHca>(0, &tables)
        });
    }
    refused(
        Rule::TableLayout,
        Status::EXCEEDS_LIMIT,
        "bytes of ICM",
        |host| {
            host.start_firmware();
            host.try_run::<SetIcmSize>(0, &(1 << 53))
        },
    );
}

#[test]
fn icm_not_mapped() {
    fn unmap(host: &mut Host, base: u64) {
        host.run::<UnmapIcm>(256, &(base * InitHca::BASE_UNIT));
    }
    let (rule, status) = (Rule::IcmNotMapped, Status::ICM_ERROR);
    refused(rule, status, "INIT_HCA", |host| {
        host.map_tables();
        unmap(host, host.tables.mtt_base);
        host.try_run::<StartHca>(0, &{ host.tables })
    });
    refused(rule, status, "SW2HW_EQ 0x1c", |host| {
        host.start();
        host.make_regions();
        unmap(host, host.tables.eq_base);
        host.try_run::<Sw2HwEq>(EQ, &host.eq_context())
    });
    refused(rule, status, "RST2INIT_QP 0x400", |host| {
        host.prepare();
        unmap(host, host.tables.qp_extension_base);
        host.try_run::<Rst2Init>(QP, &host.transition(Service::RC))
    });
    for mut host in hosts() {
        host.connect();
        let translations = host.tables.mtt_base;
        unmap(&mut host, translations);
        host.send_to_self();
        host.assert_broke(rule, "needs ICM");
    }
    for mut host in hosts() {
        host.connect();
        let contexts = host.tables.qp_base;
        unmap(&mut host, contexts);
        host.assert_broke(rule, "QP 0x400: it needs ICM");
    }
}

#[test]
fn reserved_object() {
    let (rule, status) = (Rule::ReservedObject, Status::BAD_RESOURCE);
    refused(rule, status, "the first 128 are reserved", |host| {
        host.prepare();
        host.try_run::<Sw2HwCq>(127, &host.cq_context())
    });
    refused(rule, status, "UAR 0", |host| {
        host.prepare();
        let mut context = host.cq_context();
        context.uar = 0;
        host.try_run::<Sw2HwCq>(CQ + 1, &context)
    });
    refused(rule, status, "PD 3", |host| {
        host.start();
        let mut mpt = whole_memory();
        mpt.pd = 3;
        host.try_run::<Sw2HwMpt>(REGION, &mpt)
    });
    // ConnectX-3 reserves four, and seven UARs that hold the doorbells of 28.
    let mut host = Host::new(CardSpec::named("connectx3").unwrap());
    host.start();
    assert_eq!(host.try_run::<Sw2HwEq>(27, &host.eq_context()), Err(status));
    host.assert_broke(rule, "the first 28 are reserved");
}

#[test]
fn object_state() {
    let (rule, status) = (Rule::ObjectState, Status::BAD_RESOURCE_STATE);
    refused(rule, status, "has it already", |host| {
        host.prepare();
        host.try_run::<Sw2HwMpt>(REGION, &whole_memory())
    });
    refused(rule, status, "does not have it", |host| {
        host.start();
        host.try_run::<Hw2SwCq>(CQ, &())
    });
    refused(rule, Status::BAD_QP_STATE, "the QP is in INIT", |host| {
        host.prepare();
        let transition = host.transition(Service::RC);
        host.run::<Rst2Init>(QP, &transition);
        host.try_run::<Rtr2Rts>(QP, &transition)
    });
}

#[test]
fn object_in_use() {
    let (rule, status) = (Rule::ObjectInUse, Status::RESOURCE_BUSY);
    refused(rule, status, "HW2SW_EQ", |host| {
        host.prepare();
        host.try_run::<Hw2SwEq>(EQ, &())
    });
    refused(rule, status, "HW2SW_CQ", |host| {
        host.connect();
        host.try_run::<Hw2SwCq>(CQ, &())
    });
    refused(rule, status, "HW2SW_SRQ", |host| {
        host.prepare();
        let mut transition = host.transition(Service::RC);
        transition.context.uses_srq = true;
        host.connect_with(&transition);
        host.try_run::<Hw2SwSrq>(SRQ, &())
    });
    for ring in Ring::ALL {
        for mut host in hosts_of(Mthca) {
            host.connect();
            assert_eq!(host.try_run::<Hw2SwMpt>(ring.region(), &()), Err(status));
            host.assert_broke(rule, "HW2SW_MPT");
        }
    }
}

#[test]
fn bad_context() {
    type Mistake = fn(&mut uhca_fw_cmds::context::QpContext);
    let mistakes: [(Mistake, &str); 6] = [
        (|qp| qp.send_cq += 1, "wrong send_cq"),
        (|qp| qp.number += 1, "wrong number"),
        (|qp| qp.service = Service::MLX, "wrong service"),
        (|qp| qp.log_send_entries = 15, "wrong log_send_entries"),
        (|qp| qp.log_send_stride = 1, "wrong log_send_stride"),
        (|qp| qp.mtu = 6, "wrong mtu"),
    ];
    for (mistake, detail) in mistakes {
        refused(Rule::BadContext, Status::BAD_PARAMETER, detail, |host| {
            host.prepare();
            let mut transition = host.transition(Service::RC);
            mistake(&mut transition.context);
            host.try_run::<Rst2Init>(QP, &transition)?;
            host.try_run::<Init2Rtr>(QP, &transition)
        });
    }
    refused(
        Rule::BadContext,
        Status::BAD_PARAMETER,
        "wrong interrupt",
        |host| {
            host.prepare();
            let mut context = host.eq_context();
            context.interrupt += host.slot.msix_vectors();
            host.try_run::<Sw2HwEq>(EQ + 1, &context)
        },
    );
    for mut host in hosts_of(Mthca) {
        host.prepare();
        let mut transition = host.transition(Service::RC);
        transition.context.send_offset /= 2;
        assert!(host.try_run::<Rst2Init>(QP, &transition).is_err());
        host.assert_broke(Rule::BadContext, "wrong send_offset");
    }
}

#[test]
fn dma_fault() {
    let (rule, status) = (Rule::DmaFault, Status::INTERNAL_ERROR);
    refused(rule, status, "bus mastering is off", |host| {
        host.allow(config::MEMORY_SPACE);
        host.try_run::<QueryFw>(0, &())
    });
    refused(rule, status, "no memory at bus address", |host| {
        host.slot.unmap_all_dma();
        host.try_run::<QueryFw>(0, &())
    });
    for mut host in hosts() {
        host.connect();
        host.slot.hold();
        host.send_to_self();
        host.allow(config::MEMORY_SPACE);
        host.slot.unmap_all_dma();
        host.allow(config::MEMORY_SPACE | config::BUS_MASTER);
        host.slot.release();
        host.assert_broke(rule, "needs bus address");
    }
}

/// A running card whose EQ is full of commands' events.
fn with_a_full_eq(mut host: Host) -> Host {
    host.prepare();
    for _ in 0..ENTRIES {
        host.call(bare(Opcode::NOP, true));
    }
    assert_eq!(host.slot.fabric().broken_rules(), []);
    host
}

fn report_all_read(host: &Host) {
    match host.family {
        Mthca => {
            let consumers = host.slot.spec().firmware.eq_consumers as usize;
            host.set_register(consumers + 8 * EQ as usize, Word::new(ENTRIES));
        }
        Mlx4 => {
            let bell = EqDoorbell {
                consumer: ENTRIES,
                ..Default::default()
            };
            host.doorbell(0, EqDoorbell::offset(EQ), bell);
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
            Mlx4 => assert_eq!(host.slot.fabric().broken_rules(), []),
        }
    }
    for mut host in hosts() {
        host.connect();
        host.write(Ring::Completions.address(), &[0; 32]);
        host.send_to_self();
        host.assert_broke(Rule::EntryOwnership, "CQ 0x80: entry 0");
    }
}

fn arm(host: &Host, uar: u32, cq: u32) {
    let bell = ArmDoorbell {
        cq,
        trigger: Trigger::ANY,
        ..Default::default()
    };
    host.doorbell(uar, uar::ARM_OFFSET, bell);
}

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
        arm(&host, UAR + 1, CQ);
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
        arm(&host, UAR, CQ + 1);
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
