//! The vfio-user server, through its socket.

use std::io::Write;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use uhca_fw_cmds::hcr::{self, Opcode};
use uhca_fw_cmds::pci::{self, config};
use uhca_hw_model::{CardSpec, Fabric};

use crate::client::*;
use crate::input::FuzzInput;

const PAGES: u64 = 4;

/// Sends the messages that `input` chooses, each of which must be answered, and then raw bytes.
/// The next guest must find the card, and nothing of this one.
///
/// Returns how many firmware commands the card started.
pub fn vfio_user(input: &[u8]) -> u64 {
    let fuzz = FuzzInput::new(input);
    let cards: Vec<CardSpec> = CardSpec::all().collect();
    let fabric = Fabric::stepped();
    let host = Host::on(&fabric, cards[fuzz.below(cards.len())].clone());
    let mut guest = if fuzz.one_in(16) {
        host.connect()
    } else {
        let guest = host.attach();
        send_messages(&guest, &fuzz);
        guest
    };

    let mut raw = header(
        fuzz.below(16) as u16,
        fuzz.number(&[16, 20, 32, 48]) as u32,
        0,
    );
    raw.extend(fuzz.bytes(fuzz.below(64)));
    if fuzz.one_in(2) {
        fuzz.damage(&mut raw);
    }
    // The server may hang up as soon as it has a header.
    let _ = guest.0.write_all(&raw);
    let _ = guest.0.shutdown(Shutdown::Write);
    guest.expect_close();

    let next = host.attach();
    let vendor = next.read(CONFIG, config::VENDOR.into(), 2);
    assert_eq!(vendor, Ok(pci::MELLANOX.to_le_bytes().into()));
    assert_eq!(host.slot.mappings(), 0);
    let commands = host.slot.counters().commands;
    drop((next, host));
    crate::check_broken_rules(&fabric);
    commands
}

fn send_messages(guest: &Guest, fuzz: &FuzzInput) {
    let (ram, eventfd) = (memory("fuzzed", PAGES * PAGE), new_eventfd());
    let plain = tempfile::tempfile().unwrap();
    let descriptors = [ram.as_fd(), eventfd.as_fd(), plain.as_fd()];
    let pages = || fuzz.number(&[0, PAGE, 2 * PAGE, PAGES * PAGE]);
    let small = || fuzz.number(&[0, 1, 2, 3, 4, 7, 8, 32]) as u32;
    while !fuzz.is_empty() && !fuzz.one_in(64) {
        let (command, mut body, mut sent) = match fuzz.below(10) {
            0 => {
                let places = longs(&[pages(), pages(), pages()]);
                (
                    DMA_MAP,
                    [words(&[32, small()]), places].concat(),
                    vec![ram.as_fd()],
                )
            }
            1 => {
                let range = longs(&[pages(), pages()]);
                (DMA_UNMAP, [words(&[24, small()]), range].concat(), vec![])
            }
            2 => {
                let (flags, count) = (fuzz.pick(&[ASSIGN, TRIGGER]), fuzz.below(3));
                let body = words(&[20, flags, small(), small(), count as u32]);
                (SET_IRQS, body, vec![eventfd.as_fd(); count])
            }
            3 => (
                WRITE,
                access(CONFIG, PCI_COMMAND, 2, &MEMORY_AND_MASTER),
                vec![],
            ),
            kind @ (4 | 5) => {
                let places = [0, 4, 0x10, 0x44, hcr::OFFSET, pci::RESET_OFFSET].map(|at| at as u64);
                let (region, offset, count) = (small(), fuzz.number(&places), small());
                let data = fuzz.bytes(if kind == 5 { count.min(32) as usize } else { 0 });
                (
                    [READ, WRITE][kind - 4],
                    access(region, offset, count, &data),
                    vec![],
                )
            }
            6 => {
                let opcode = Opcode((0xff6 + fuzz.below(24) as u16) & 0xfff);
                guest.command(opcode, fuzz.one_in(2), small(), pages());
                continue;
            }
            7 => {
                ram.write_all_at(&fuzz.bytes(16), fuzz.below(5) as u64 * PAGE)
                    .unwrap();
                continue;
            }
            _ => {
                let body: Vec<u32> = (0..fuzz.below(10)).map(|_| small()).collect();
                (fuzz.below(17) as u16, words(&body), vec![])
            }
        };
        match fuzz.below(16) {
            ..12 => {}
            12 => fuzz.damage(&mut body),
            13 => body.truncate(fuzz.below(32)),
            _ => {
                sent = (0..fuzz.below(4))
                    .map(|_| fuzz.pick(&descriptors))
                    .collect()
            }
        }
        if fuzz.one_in(8) {
            guest.send(command, NO_REPLY, &body, &sent);
        } else {
            let _ = guest.call(command, &body, &sent);
        }
    }
}
