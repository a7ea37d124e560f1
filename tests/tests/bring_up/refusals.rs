//! Which cards are ours, and what the owner of any other is told.

use std::time::Duration;

use uhca::model::{CardSpec, Counters, Fabric, Fault};
use uhca::{Error, Lid, Path, QpOptions, Rc};
use uhca_fw_cmds::query::Version;
use uhca_fw_cmds::{Family, mlx4};
use uhca_tests::{assert_says, card_spec};

use crate::card::{Card, cards, cards_of, move_data};

fn with_id(name: &str, device_id: u16) -> CardSpec {
    let mut spec = card_spec(name);
    spec.device_id = device_id;
    spec
}

/// Linux's `mthca_pci_table` and `mlx4_pci_table`, less Tavor mode and virtual functions.
#[test]
fn every_id_that_linux_treats_as_the_same_card_is_driven() {
    let hermon = [
        0x6340, 0x634a, 0x6354, 0x6732, 0x673c, 0x6368, 0x6750, 0x6372, 0x675a, 0x6764, 0x6746,
        0x676e,
    ];
    let ids: [(&str, Vec<u16>); 5] = [
        ("sinai", vec![0x6274, 0x5e8c]),
        ("arbel", vec![0x6282]),
        ("connectx2", hermon.into()),
        (
            "connectx3",
            (0x1008..=0x1010).chain([0x1003, 0x1005, 0x1006]).collect(),
        ),
        ("connectx3pro", vec![0x1007]),
    ];
    for (name, ids) in ids {
        for id in ids {
            let card = Card::new(&with_id(name, id));
            let device = card.open().unwrap();
            assert_eq!((device.info().card, device.info().device_id), (name, id));
            move_data(&device, 1);
            card.close(device);
        }
    }
}

#[test]
fn only_infinihosts_were_sold_under_topspins_id() {
    for mut spec in cards() {
        for vendor_id in [0x1867, 0x8086] {
            spec.vendor_id = vendor_id;
            let card = Card::new(&spec);
            if (vendor_id, spec.family) == (0x1867, Family::Mthca) {
                card.assert_works();
            } else {
                let ids = format!("{vendor_id:04x}:{:04x}", spec.device_id);
                assert_says(&card.refusal(), &[&ids, "not a supported card", "lspci"]);
                assert_eq!(card.slot.counters(), Counters::default());
            }
        }
    }
}

#[test]
fn any_other_id_is_explained_before_the_card_is_touched() {
    let others: [(&[u16], &[&str]); 6] = [
        (&[0x5a44], &["Tavor", "ib_mthca"]),
        (&[0x6278], &["Tavor mode", "mem-free firmware", "mstflint"]),
        (
            &[0x5a45, 0x5e8d, 0x6279, 0x0191, 0x01f6, 0x01f8],
            &["flash-recovery", "mstflint"],
        ),
        (
            &[0x1002, 0x1004],
            &["virtual function", "physical function"],
        ),
        (
            &[0x1011, 0x1013, 0x1017, 0x1021],
            &["ConnectX-4 or later", "mlx5"],
        ),
        (&[0x5a46, 0xcb84, 0x0000], &["InfiniHost III", "lspci"]),
    ];
    for (ids, phrases) in others {
        for &id in ids {
            let card = Card::new(&with_id("connectx3", id));
            // Whoever has it may have let it do DMA, and that must stay so.
            card.slot.write_config(0x04, &[0x06, 0x00]);
            let error = card.open().unwrap_err();
            assert!(matches!(error, Error::UnsupportedCard { device_id, .. } if device_id == id));
            assert_says(&error, &[&format!("15b3:{id:04x}")]);
            assert_says(&error, phrases);

            let mut command = [0; 2];
            card.slot.read_config(0x04, &mut command);
            assert_eq!(command, [0x06, 0x00]);
            assert_eq!(card.slot.counters(), Counters::default());
            assert_eq!(card.slot.mappings(), 0);
            assert!(take(&card, mlx4::OWNERSHIP_OFFSET));
        }
    }
}

#[test]
fn old_firmware_is_named_and_not_started() {
    let versions = [
        ("sinai", Version::new(1, 0, 799), Version::new(1, 0, 800)),
        ("arbel", Version::new(5, 0, 1), Version::new(5, 1, 400)),
        ("connectx2", Version::new(1, 9, 9), Version::new(2, 0, 0)),
        ("connectx3", Version::new(1, 9, 9), Version::new(2, 0, 0)),
    ];
    for (name, old, oldest) in versions {
        let mut spec = card_spec(name);
        spec.firmware.version = old;
        let card = Card::new(&spec);
        let error = card.refusal();
        assert!(matches!(error, Error::OldFirmware { .. }), "{error:?}");
        assert_says(&error, &[&old.to_string(), &oldest.to_string(), "mstflint"]);
        assert_eq!(card.slot.counters().commands, 1);

        spec.firmware.version = oldest;
        Card::new(&spec).assert_works();
    }
}

#[test]
fn another_command_interface_is_named_and_not_used() {
    for mut spec in cards_of(Family::Mlx4) {
        for revision in [1, 2, 4, u16::MAX] {
            spec.firmware.interface_revision = revision;
            let card = Card::new(&spec);
            let error = card.refusal();
            match error {
                Error::OldFirmware { .. } => assert!(revision < 3),
                Error::UnknownInterface { .. } => assert!(revision > 3),
                _ => panic!("{error:?}"),
            }
            assert_says(&error, &[&format!("revision {revision} "), "mstflint"]);
            assert_eq!(card.slot.counters().commands, 1);
            assert!(take(&card, mlx4::OWNERSHIP_OFFSET));
        }
    }
}

/// Takes a semaphore as another program would. Returns whether it was free.
fn take(card: &Card, semaphore: usize) -> bool {
    let mut word = [0xff; 4];
    card.slot.read_bar(0, semaphore as u64, &mut word);
    word == [0; 4]
}

#[test]
fn ownership_is_held_while_the_card_is_open() {
    for spec in cards_of(Family::Mlx4) {
        let card = Card::new(&spec);
        let device = card.open().unwrap();
        card.close(device);
        assert!(take(&card, mlx4::OWNERSHIP_OFFSET));

        let card = Card::new(&spec);
        let _device = card.open().unwrap();
        assert!(!take(&card, mlx4::OWNERSHIP_OFFSET));
    }
}

#[test]
fn ownership_left_by_a_killed_process_costs_one_reset() {
    for spec in cards_of(Family::Mlx4) {
        let seeded = (0..8).map(|seed| Fabric::stepped().with_seed(seed));
        for fabric in seeded.chain([Fabric::stepped()]) {
            let card = Card::on(fabric, &spec);
            assert!(take(&card, mlx4::OWNERSHIP_OFFSET));
            card.assert_works();
            assert_eq!(card.slot.counters().resets, 1);
            assert!(take(&card, mlx4::OWNERSHIP_OFFSET));
        }
    }
}

#[test]
fn ownership_that_outlives_every_reset_is_taken_over_and_then_freed_for_linux() {
    for spec in cards_of(Family::Mlx4) {
        let card = Card::new(&spec);
        card.slot.inject(Fault::OwnershipStuck);
        assert!(!take(&card, mlx4::OWNERSHIP_OFFSET));
        card.assert_works();
        assert!(take(&card, mlx4::OWNERSHIP_OFFSET));
    }
}

#[test]
fn a_card_whose_flash_is_being_written_is_not_reset() {
    for spec in cards_of(Family::Mlx4) {
        let card = Card::new(&spec);
        assert!(take(&card, mlx4::FLASH_SEMAPHORE_OFFSET));
        assert_says(&card.refusal(), &["flash semaphore", "mstflint"]);
        assert_eq!(card.slot.counters().resets, 0);
        assert!(card.fabric.now() < Duration::from_secs(15));

        card.slot
            .write_bar(0, mlx4::FLASH_SEMAPHORE_OFFSET as u64, &[0; 4]);
        card.assert_works();
    }
}

/// The errors from every call that takes a port.
fn uses_of_port(device: &uhca::Device, port: u8) -> [Error; 3] {
    let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(1).unwrap());
    let options = QpOptions::default().port(port);
    [
        device.port(port).unwrap_err(),
        pd.create_qp::<Rc>(&cq, &cq, &options).unwrap_err(),
        pd.create_ah(port, &Path::to(Lid(2))).unwrap_err(),
    ]
}

#[test]
fn a_port_set_to_ethernet_is_refused_and_its_neighbour_works() {
    for spec in cards_of(Family::Mlx4) {
        for (ethernet, neighbour) in [(1, 2), (2, 1)] {
            let mut spec = spec.clone();
            let port = &mut spec.ports[usize::from(ethernet) - 1];
            (port.ethernet, port.infiniband) = (true, false);

            let card = Card::new(&spec);
            let device = card.open().unwrap();
            for error in uses_of_port(&device, ethernet) {
                assert!(matches!(error, Error::EthernetPort { port, .. } if port == ethernet));
                assert_says(&error, &["Ethernet", &format!("LINK_TYPE_P{ethernet}=IB")]);
            }
            move_data(&device, neighbour);
            card.close(device);
        }
    }
}

#[test]
fn a_port_that_can_do_both_runs_infiniband_whatever_its_hint() {
    for mut spec in cards_of(Family::Mlx4) {
        for port in &mut spec.ports {
            (port.ethernet, port.prefers_ethernet) = (true, true);
        }
        let card = Card::new(&spec);
        let device = card.open().unwrap();
        move_data(&device, 1);
        move_data(&device, 2);
        card.close(device);
    }
}

#[test]
fn only_a_port_that_can_do_both_suspects_an_ethernet_peer() {
    for mut spec in cards_of(Family::Mlx4) {
        (spec.ports[0].ethernet, spec.ports[1].ethernet) = (true, false);
        let device = Card::unplugged(&spec).open().unwrap();
        for (port, suspects) in [(1, true), (2, false)] {
            let error = device.wait_until_active(port, Duration::ZERO).unwrap_err();
            assert!(matches!(error, Error::NoLink { .. }), "{error:?}");
            assert_eq!(error.to_string().contains("Ethernet"), suspects, "{error}");
        }
    }
}

#[test]
fn a_card_with_only_ethernet_ports_is_refused() {
    for mut spec in cards_of(Family::Mlx4) {
        for port in &mut spec.ports {
            (port.infiniband, port.ethernet) = (false, true);
        }
        // mstconfig serves only a ConnectX-3 with that firmware, so the others need a way too.
        let remedies = ["Ethernet", "mstconfig", "2.31.5000", "mstflint"];
        assert_says(&Card::new(&spec).refusal(), &remedies);
    }
}

#[test]
fn a_port_that_the_card_lacks_is_refused() {
    for card in Card::each() {
        let device = card.open().unwrap();
        let ports = device.info().ports;
        for port in [0, ports + 1, u8::MAX] {
            for error in uses_of_port(&device, port) {
                assert!(matches!(error, Error::NoSuchPort { .. }), "{error:?}");
                let (asked, has) = (format!("no port {port}"), format!("has {ports}"));
                assert_says(&error, &[&asked, &has]);
            }
        }
        card.close(device);
    }
}
