//! The rules on ICM, the MTT and DMA, each broken on purpose.

use uhca_fw_cmds::Family::{Mlx4, Mthca};
use uhca_fw_cmds::command::*;
use uhca_fw_cmds::context::{Mpt, Service};
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::icm::{InitHca, MttEntry, Object, TranslationList};
use uhca_fw_cmds::pci::config;
use uhca_fw_cmds::wqe::SendOpcode;
use uhca_fw_cmds::{Layout, PAGE_BYTES};
use uhca_hw_model::Rule;
use zerocopy::{IntoBytes, transmute};

use crate::host::{
    DATA, Host, MIB, behind, block, hosts, hosts_of, present, refused, seeded_hosts,
};
use crate::queues::{CQ, EQ, QP, REGION, Ring, SRQ, data};

/// The bus address of an object's own entry.
fn entry(host: &Host, object: Object, index: u32) -> u64 {
    let limits = host.slot.spec().limits;
    let mut tables = host.tables.tables(host.family, &limits, object);
    behind(tables.next().unwrap().entry(index))
}

#[test]
fn dirty_icm() {
    for mut host in hosts() {
        host.start();
        host.write(DATA + 0x5123, &[7]);
        host.run::<MapIcm>(1, &block(8192 * MIB, DATA, MIB));
        match host.family {
            Mthca => host.assert_broke(
                Rule::DirtyIcm,
                "page at 0x200005000: it has 0x07 at offset 0x123",
            ),
            Mlx4 => host.assert_broke_no_rule(),
        }
    }
}

#[test]
fn icm_written() {
    type TakeBack = fn(&mut Host);
    let objects: [(Object, u32, TakeBack, &str); 3] = [
        (
            Object::Cq,
            CQ,
            |host| host.run::<Hw2SwCq>(CQ, &()),
            "CQ 0x80",
        ),
        (
            Object::Srq,
            SRQ,
            |host| host.run::<Hw2SwSrq>(SRQ, &()),
            "SRQ 0x40",
        ),
        (
            Object::Mpt,
            REGION,
            |host| host.run::<Hw2SwMpt>(REGION, &()),
            "region 0x200",
        ),
    ];
    for (object, index, take_back, name) in objects {
        for mut host in hosts() {
            host.prepare();
            // As if the page had been freed, and then cleared for its next user.
            host.write(entry(&host, object, index), &[0; 16]);
            take_back(&mut host);
            host.assert_broke(Rule::IcmWritten, &format!("{name}: the host wrote [00"));
        }
    }
    for mut host in hosts_of(Mthca) {
        host.prepare();
        let mut transition = host.transition(Service::RC);
        transition.context.responder_entries =
            (host.tables.cq_base * InitHca::BASE_UNIT) as u32 + CQ * 64;
        host.connect_with(&transition);
        host.assert_broke(Rule::IcmWritten, "is that of CQ 0x80 too");
    }
}

#[test]
fn freed_while_mapped() {
    type Steps = fn(&mut Host);
    let cases: [(Steps, &str); 2] = [
        (Host::start_firmware, "on the firmware area"),
        (Host::start, "on ICM"),
    ];
    for (steps, what) in cases {
        for mut host in hosts() {
            steps(&mut host);
            host.slot.unmap_all_dma();
            host.assert_broke(Rule::FreedWhileMapped, what);
        }
    }
    for mut host in hosts() {
        host.start_firmware();
        host.run::<UnmapFa>(0, &());
        host.slot.unmap_all_dma();
        host.assert_broke_no_rule();
    }
}

#[test]
fn missing_translation() {
    refused(
        Rule::MissingTranslation,
        Status::BAD_PARAMETER,
        "SW2HW_MPT",
        |host| {
            host.start();
            host.store(host.mtt_entry(Ring::Work), present(DATA));
            let mut mpt = host.region_over(Ring::Work);
            mpt.length += 1;
            host.try_run::<Sw2HwMpt>(Ring::Work.region(), &mpt)
        },
    );
    for mut host in hosts() {
        host.connect();
        host.store(host.mtt_entry(Ring::Completions), MttEntry::default());
        host.send_to_self();
        host.assert_broke(Rule::MissingTranslation, "CQ 0x80");
    }
}

/// Makes a region over one page, moves the page, and says from where a send then reads.
fn send_after_moving_a_page(host: &mut Host, sync: bool) -> [u8; 3] {
    let (index, moved) = (REGION + 9, DATA + PAGE_BYTES as u64);
    let (mut mpt, place) = (
        host.region_over(Ring::Work),
        host.mtt_entry(Ring::Work) + 1024,
    );
    (mpt.key, mpt.translation) = (index, mpt.translation + 1024);
    host.connect();
    host.write(DATA, b"old");
    host.write(moved, b"new");
    host.store(place, present(DATA));
    host.run::<Sw2HwMpt>(index, &mpt);
    host.store(place, present(moved));
    if sync {
        host.run::<SyncTpt>(0, &());
    }
    let mut segment = data(0, 3);
    segment.lkey = Mpt::request_key(index);
    host.post_receive(0, data(DATA + 8, 3));
    host.post(0, SendOpcode::SEND, segment.encode().as_bytes());
    host.settle();
    host.read(DATA + 8)
}

#[test]
fn stale_translation() {
    for mut host in seeded_hosts() {
        assert_eq!(&send_after_moving_a_page(&mut host, false), b"old");
        host.assert_broke(Rule::StaleTranslation, "which has become MttEntry");
    }
    for mut host in seeded_hosts() {
        assert_eq!(&send_after_moving_a_page(&mut host, true), b"new");
        host.assert_broke_no_rule();
    }
}

#[test]
fn an_mlx4_region_is_edited_in_place_and_counts_from_sync_tpt() {
    for mut host in hosts_of(Mlx4) {
        host.connect();
        host.run::<Hw2SwMpt>(REGION, &());
        let place = entry(&host, Object::Mpt, REGION);
        let mut mpt = Mpt::decode_for(Mlx4, &transmute!(host.read::<64>(place)));
        assert_eq!((mpt.owner, mpt.key), (Mpt::SOFTWARE_OWNS, REGION));
        mpt.owner = Mpt::HARDWARE_OWNS;
        host.store(place, mpt);
        host.run::<SyncTpt>(0, &());
        host.write(DATA, b"hello");
        host.send_to_self();
        assert_eq!(&host.read(DATA), b"hellohello");
        host.assert_broke_no_rule();
    }
}

#[test]
fn translation_list() {
    let write = |host: &mut Host, count: u32, reserved: u64| {
        host.start();
        let first = host.region_over(Ring::Work).translation;
        let list = TranslationList {
            first,
            reserved,
            ..Default::default()
        };
        let mut mailbox = Bytes([0; PAGE_BYTES]);
        mailbox.0[..16].copy_from_slice(list.encode().as_bytes());
        mailbox.0[16..24].copy_from_slice(present(DATA).encode().as_bytes());
        host.try_run::<WriteMtt>(count, &mailbox)
    };
    let odd = hosts_of(Mthca).map(|host| (host, 1, 0));
    let others = hosts()
        .map(|host| (host, 512, 0))
        .chain(hosts().map(|host| (host, 2, 1)));
    for (mut host, count, reserved) in odd.chain(others) {
        assert_eq!(
            write(&mut host, count, reserved),
            Err(Status::BAD_PARAMETER)
        );
        host.assert_broke(Rule::TranslationList, &format!("{count} entries after"));
    }
    let most = hosts().map(|host| (host, 510));
    for (mut host, count) in most.chain(hosts_of(Mlx4).map(|host| (host, 1))) {
        assert_eq!(write(&mut host, count, 0), Ok(()));
        assert_eq!(
            host.read(host.mtt_entry(Ring::Work)),
            (DATA | 1).to_be_bytes()
        );
    }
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
        let mtt_base = host.tables.mtt_base;
        unmap(&mut host, mtt_base);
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
