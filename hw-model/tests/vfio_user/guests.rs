//! Guests that run the firmware, and what becomes of the cards when one reboots or dies.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use uhca_fw_cmds::Layout;
use uhca_fw_cmds::hcr::{Opcode, Status};
use uhca_fw_cmds::icm::MapEntry;
use uhca_hw_model::{CardSpec, Fabric, HostMemory, MapError, Rule};
use zerocopy::IntoBytes;

use crate::client::*;

/// Enough for the firmware's area, which is all of it. Its first page is also the mailbox.
const LOG_PAGES: u8 = 11;
const BYTES: u64 = PAGE << LOG_PAGES;

fn with_memory(host: &Host, flags: u32) -> (Guest, File) {
    let (guest, file) = (host.attach(), memory("guest", BYTES));
    guest.map_as(flags, &file, 0, 0, BYTES).unwrap();
    (guest, file)
}

/// Only a card that is fresh from reset takes these commands.
fn start_firmware(guest: &Guest, file: &File) {
    let area = MapEntry {
        log_pages: LOG_PAGES,
        ..Default::default()
    };
    file.write_all_at(area.encode().as_bytes(), 0).unwrap();
    guest
        .write(CONFIG, PCI_COMMAND, &MEMORY_AND_MASTER)
        .unwrap();
    assert_eq!(guest.command(Opcode::MAP_FA, false, 1, 0), Status::OK);
    assert_eq!(guest.command(Opcode::RUN_FW, false, 0, 0), Status::OK);
}

/// Only a card whose firmware runs answers this, and only into memory that it may write.
fn query_limits(guest: &Guest) -> Status {
    guest.command(Opcode::QUERY_DEV_LIM, false, 0, 0)
}

#[test]
fn a_guest_that_reboots_or_dies_leaves_the_other_card_running_and_attaches_again() {
    let fabric = Fabric::live();
    let hosts = ["sinai", "arbel"].map(|name| Host::on(&fabric, CardSpec::named(name).unwrap()));
    let [(bystander, its_file), (mut guest, file)] =
        hosts.each_ref().map(|host| with_memory(host, READ_WRITE));
    start_firmware(&bystander, &its_file);
    start_firmware(&guest, &file);

    guest.call(RESET, &[], &[]).unwrap();
    start_firmware(&guest, &file);
    assert_eq!(query_limits(&bystander), Status::OK);

    // It stalls in the middle of a message, and then dies.
    guest.0.write_all(&header(WRITE, 40, 0)).unwrap();
    assert_eq!(query_limits(&bystander), Status::OK);
    drop(guest);

    let (guest, file) = with_memory(&hosts[1], READ_WRITE);
    start_firmware(&guest, &file);
    assert_eq!([&guest, &bystander].map(query_limits), [Status::OK; 2]);
    assert_eq!(fabric.broken_rules(), []);
}

#[test]
fn a_read_only_mapping_is_read_and_never_written() {
    let host = Host::new();
    let (guest, file) = with_memory(&host, READ_ONLY);
    start_firmware(&guest, &file);

    let mut page = [0xa5; PAGE as usize];
    file.write_all_at(&page, 0).unwrap();
    assert_eq!(query_limits(&guest), Status::INTERNAL_ERROR);
    file.read_exact_at(&mut page, 0).unwrap();
    assert_eq!(page, [0xa5; PAGE as usize]);
    let broken = host.slot.fabric().broken_rules();
    assert!(broken.iter().map(|it| it.rule).eq([Rule::DmaFault]));
}

/// Were each call to move the mappings above it, two of these orders would take many minutes.
#[test]
fn a_guest_maps_and_unmaps_its_pages_in_any_order() {
    const PAGES: u64 = 1 << 19;
    let (host, file) = (Host::new(), memory("guest", PAGE));
    let pages = HostMemory::of_file(&file).unwrap();
    let orders: [fn(u64) -> u64; 3] = [
        |count| PAGES - 1 - count,
        |count| count,
        |count| count * 0x9e37_79b9 % PAGES,
    ];
    for order in orders {
        let addresses = || (0..PAGES).map(|count| order(count) * PAGE);
        addresses().for_each(|iova| host.slot.map_dma(iova, pages.clone()).unwrap());
        assert_eq!(host.slot.mappings(), PAGES as usize);
        let again = host.slot.map_dma(PAGES / 2 * PAGE, pages.clone());
        assert_eq!(again, Err(MapError::Overlap));
        addresses().for_each(|iova| host.slot.unmap_dma(iova, PAGE));
        assert_eq!(host.slot.mappings(), 0);
    }
}
