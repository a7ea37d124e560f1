//! Hosts that differ from the usual: in their pages, and in the PCIe sizes that they set.

use std::collections::BTreeSet;
use std::ptr::NonNull;
use std::time::Duration;

use uhca::model::{CardSpec, Fabric, HostSpec};
use uhca::{Access, Device, Options, Qp, QpOptions};
use uhca_fw_cmds::Family;
use uhca_tests::post;

use crate::card::{Card, cards, cards_of, move_data};

// In configuration space, where `lspci` shows them on these cards.
const DEVICE_CONTROL: u16 = 0x68;
const LINK_CONTROL: u16 = 0x70;
/// The two sides of the link share a clock.
const COMMON_CLOCK: u16 = 0x40;

fn in_host(fabric: Fabric, spec: &CardSpec, change: impl FnOnce(&mut HostSpec)) -> Card {
    let (card, mut host) = (Card::on(fabric, spec), HostSpec::default());
    change(&mut host);
    card.slot.set_host(host);
    card
}

fn with_large_pages() -> impl Iterator<Item = Card> {
    cards().flat_map(|spec| {
        [16 << 10, 64 << 10]
            .map(|bytes| in_host(Fabric::stepped(), &spec, |host| host.page_bytes = bytes))
    })
}

#[test]
fn a_host_with_large_pages_opens_a_card_and_maps_blocks_of_any_size() {
    for card in with_large_pages() {
        let device = card.open_with(Options::default().blueflame(true)).unwrap();
        move_data(&device, 1);
        let pd = device.create_pd().unwrap();
        for bytes in [1, (128 << 10) + 1, (1 << 20) + 4096] {
            pd.buffer(bytes).unwrap().fill(1);
            pd.region(bytes, Access::REMOTE_WRITE).unwrap();
        }
        device.create_cq(5000).unwrap();
        drop(pd);
        card.close(device);
    }
}

/// Registers `memory` under the address that `name` gives it, if any, and has the card read it all.
fn read_back(device: &Device, memory: &mut [u8], name: fn(u64) -> Option<u64>) -> Vec<u8> {
    let (pd, mut cq) = (device.create_pd().unwrap(), device.create_cq(1).unwrap());
    let mut qp: Qp = pd.create_qp(&cq, &cq, &QpOptions::default()).unwrap();
    qp.connect(&qp.endpoint().unwrap()).unwrap();
    let (place, access) = (NonNull::from(memory), Access::REMOTE_READ);
    // SAFETY: the memory is borrowed until the region is dropped, at the end of this function.
    #[allow(unsafe_code)]
    let region = unsafe {
        match name(place.addr().get() as u64) {
            Some(address) => pd.register_at(place, address, access, true),
            None => pd.register(place, access),
        }
    };
    let (region, buffer) = (region.unwrap(), pd.buffer(place.len()).unwrap());
    post!(qp.read(buffer, region.remote(), 0));
    let done = cq.wait(Duration::from_secs(1)).unwrap().ok().unwrap();
    done.buffer.unwrap().to_vec()
}

/// `bytes` of noise that start `offset` into a page of 64 KiB.
fn at_offset(store: &mut Vec<u8>, offset: usize, bytes: usize) -> &mut [u8] {
    store.resize(bytes + (192 << 10), 0);
    let memory = store.as_ptr().align_offset(64 << 10) + offset;
    let memory = &mut store[memory..memory + bytes];
    fastrand::Rng::with_seed(offset as u64).fill(memory);
    memory
}

#[test]
fn memory_is_registered_wherever_it_lies_in_a_large_page() {
    let names: [fn(u64) -> Option<u64>; 4] = [
        |_| None,
        Some,
        |address| Some(address % 4096),
        |address| Some(address + 8192),
    ];
    for card in with_large_pages() {
        let (device, mut store) = (card.open().unwrap(), Vec::new());
        for (offset, bytes) in [(0, 1), (4096, 4096), (0x5123, 70_000), (0xffff, 2)] {
            for name in names {
                let memory = at_offset(&mut store, offset, bytes);
                assert!(read_back(&device, memory, name) == memory, "{offset:#x}");
            }
        }
        card.close(device);
    }
}

/// In pages of 4 KiB, the region would take more entries than there are.
#[test]
fn a_region_takes_no_more_mtt_entries_than_it_has_pages() {
    for card in with_large_pages() {
        let device = card.open_with(Options::default().translations(512));
        let (device, mut store) = (device.unwrap(), Vec::new());
        for name in [|_| None, Some] as [fn(u64) -> Option<u64>; 2] {
            let memory = at_offset(&mut store, 4096, 3 << 20);
            assert!(read_back(&device, memory, name) == memory);
        }
        card.close(device);
    }
}

/// A device control word with these sizes, and with these kinds of error reported.
fn control(payload_bytes: u16, read_bytes: u16, reports: u16) -> u16 {
    let code = |bytes: u16| bytes.ilog2() as u16 - 7;
    code(read_bytes) << 12 | code(payload_bytes) << 5 | reports
}

/// The device and link control that the card runs with, where the host had set `device_control`.
fn controls_while_open(card: &Card, device_control: u16) -> [u16; 2] {
    let controls = || {
        [DEVICE_CONTROL, LINK_CONTROL].map(|offset| {
            let mut bytes = [0; 2];
            card.slot.read_config(offset, &mut bytes);
            u16::from_le_bytes(bytes)
        })
    };
    (card.slot).write_config(DEVICE_CONTROL, &device_control.to_le_bytes());
    (card.slot).write_config(LINK_CONTROL, &COMMON_CLOCK.to_le_bytes());
    let device = card.open().unwrap();
    let real = controls();
    let link = device.info().pcie.unwrap();
    for (shown, word) in [(link.sizes, real[0]), (link.host_sizes, device_control)] {
        let shown = shown.unwrap();
        assert_eq!(
            control(shown.payload_bytes, shown.read_bytes, word & 0xf),
            word
        );
    }
    card.close(device);
    real
}

#[test]
fn reads_are_cut_only_if_the_reset_lost_a_larger_payload_size() {
    for spec in cards_of(Family::Mlx4) {
        // Whichever errors the host has reported, their bits must not pass for the driver's mark.
        for reports in [0, 1, 2, 0xf] {
            let (host, cut) = (control(256, 1024, reports), control(128, 128, reports));
            assert_eq!(controls_while_open(&Card::new(&spec), host)[0], cut);
            let card = Card::on(Fabric::stepped().with_seed(reports.into()), &spec);
            let seen = BTreeSet::from_iter((0..12).map(|_| controls_while_open(&card, host)[0]));
            assert_eq!(seen, BTreeSet::from([cut, host]));
        }
    }
}

#[test]
fn with_the_least_payload_size_the_hosts_read_size_is_put_back() {
    for spec in cards() {
        for read_bytes in [128, 256, 512, 4096] {
            let host = control(128, read_bytes, 0xf);
            assert_eq!(controls_while_open(&Card::new(&spec), host)[0], host);
        }
    }
}

#[test]
fn root_puts_back_all_that_linux_does() {
    for spec in cards_of(Family::Mlx4) {
        let card = in_host(Fabric::stepped(), &spec, |host| host.root = true);
        let host = control(256, 4096, 0xf);
        assert_eq!(controls_while_open(&card, host), [host, COMMON_CLOCK]);
    }
}

#[test]
fn root_in_a_virtual_machine_does_not_trust_a_write_that_is_dropped() {
    for spec in cards_of(Family::Mlx4) {
        let card = in_host(Fabric::stepped(), &spec, |host| {
            (host.root, host.virtual_machine) = (true, true);
        });
        for (payload_bytes, read_bytes) in [(256, 128), (128, 4096)] {
            let [real, _] = controls_while_open(&card, control(payload_bytes, 4096, 0xf));
            assert_eq!(real, control(128, read_bytes, 0xf));
        }
    }
}
