//! The rules on firmware commands and their contexts, each broken on purpose.

use uhca_fw_cmds::Family::{Mlx4, Mthca};
use uhca_fw_cmds::command::*;
use uhca_fw_cmds::context::Service;
use uhca_fw_cmds::hcr::{Opcode, Status};
use uhca_fw_cmds::icm::InitHca;
use uhca_hw_model::Rule;

use crate::host::{DATA, Host, MIB, bare, block, hosts, hosts_of, refused};
use crate::queues::{CQ, EQ, QP, REGION, Ring, SRQ, whole_memory};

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
    let mut host = Host::named("connectx3");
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
