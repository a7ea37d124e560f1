//! What a device says of itself, against `ibv_devinfo -v` on real cards.

use std::collections::HashSet;

use uhca::model::Fabric;
use uhca::{Gid, Mtu, Options, QpOptions};
use uhca_fw_cmds::Family;
use uhca_tests::card_spec;

use crate::card::{Card, cards, move_data_with};

/// A bit that the host sets while it runs a CM.
const IS_CM: u32 = 1 << 16;
/// That, and what the model lacks: path migration, an LED and vendor classes.
const LEFT_OUT: u32 = IS_CM | 1 << 5 | 1 << 9 | 1 << 20;

#[test]
fn each_card_is_the_one_that_its_owners_report() {
    let reports = [
        ("sinai", 25204, "1.2.0", 1, Mtu::B2048, 0x0251_0a68),
        ("arbel", 25218, "5.3.0", 2, Mtu::B2048, 0x0251_0a68),
        ("connectx2", 26428, "2.6.818", 2, Mtu::B4096, 0x0251_0868),
        ("connectx3", 4099, "2.11.500", 2, Mtu::B4096, 0x0251_0868),
        (
            "connectx3pro",
            4103,
            "2.42.5000",
            2,
            Mtu::B4096,
            0x0251_4868,
        ),
    ];
    for (name, part, firmware, ports, max_mtu, capabilities) in reports {
        let device = Fabric::stepped().open(name).unwrap();
        let info = device.info();
        assert_eq!((info.card, info.address), (name, None));
        assert_eq!((info.vendor_id, info.device_id), (0x15b3, part));
        assert_eq!((info.firmware.as_str(), info.ports), (firmware, ports));
        assert_eq!(info.board_id, "UHCA_MODEL");
        assert_eq!(info.node_guid.0 >> 40, 0x00_02c9);
        for number in 1..=ports {
            let port = device.port(number).unwrap();
            assert_eq!((port.number, port.lanes), (number, 4));
            assert_eq!(port.max_mtu, max_mtu);
            assert_eq!(port.capabilities & !LEFT_OUT, capabilities & !LEFT_OUT);
            assert_eq!(port.capabilities & LEFT_OUT & !IS_CM, 0);
            assert_eq!(port.gid, Gid::new(0xfe80 << 48, port.guid));
        }
    }
    for (name, revision) in [("sinai", 0x20), ("connectx2", 0xb0), ("connectx3", 0)] {
        let device = Fabric::stepped().open(name).unwrap();
        assert_eq!(device.info().revision, revision);
    }
}

#[test]
fn limits_are_those_that_linux_shows() {
    for spec in cards() {
        let limits = Card::new(&spec).open().unwrap().info().limits;
        let depths = (
            limits.send_depth,
            limits.cq_depth,
            limits.max_dest_rd_atomic,
        );
        match spec.family {
            Family::Mthca => {
                assert_eq!(depths, (16_384, 131_071, 4));
                assert_eq!((limits.max_send_sge, limits.message_bytes), (27, 1 << 31));
            }
            Family::Mlx4 => {
                assert_eq!(depths, (16_351, 4_194_303, 16));
                assert_eq!((limits.max_recv_sge, limits.max_srq_sge), (32, 31));
                assert_eq!(limits.message_bytes, 1 << 30);
            }
        }
        assert_eq!((limits.max_rd_atomic, limits.srq_depth), (128, 16_383));
        assert!(limits.atomics);
        // The driver keeps two domains for itself: its event queues', and that of QP0 and QP1.
        assert_eq!(limits.pds, 32_764 - 2);
    }
}

#[test]
fn counts_follow_the_options_as_far_as_the_firmware_allows() {
    let options = Options::default()
        .qps(11)
        .cqs(12)
        .srqs(13)
        .regions(14)
        .translations(160);
    for spec in cards() {
        let limits = Card::new(&spec).open_with(options).unwrap().info().limits;
        assert_eq!((limits.qps, limits.cqs, limits.srqs), (11, 12, 13));
        assert_eq!((limits.regions, limits.translations), (14, 160));
    }
    let device = Card::new(&card_spec("sinai")).open_with(Options::default().srqs(u32::MAX));
    assert_eq!(device.unwrap().info().limits.srqs, 960);
}

#[test]
fn a_qp_can_have_each_limit_that_is_shown() {
    for card in Card::each() {
        let device = card.open().unwrap();
        let (limits, plain) = (device.info().limits, QpOptions::default());
        let deep = plain
            .send_depth(limits.send_depth)
            .receive_depth(limits.receive_depth);
        let wide = |options: QpOptions| {
            options
                .max_send_sge(limits.max_send_sge)
                .max_recv_sge(limits.max_recv_sge)
                .inline_bytes(limits.inline_bytes)
        };
        for options in [deep, wide(plain), wide(deep)] {
            move_data_with(&device, &options);
        }
        card.close(device);
    }
}

#[test]
fn no_two_ports_of_a_fabric_share_an_address() {
    let fabric = Fabric::stepped();
    let (mut lids, mut guids) = (HashSet::new(), HashSet::new());
    for spec in cards() {
        let device = fabric.open(spec.name).unwrap();
        assert!(guids.insert(device.info().node_guid));
        for number in 1..=device.info().ports {
            let port = device.port(number).unwrap();
            assert!(lids.insert(port.lid) && guids.insert(port.guid));
            assert_ne!(port.lid, port.sm_lid);
        }
    }
}
