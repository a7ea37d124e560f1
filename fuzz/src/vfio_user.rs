//! The vfio-user server, through its socket.

use std::io::Write;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use uhca_fw_cmds::hcr::{self, Opcode};
use uhca_fw_cmds::pci::{self, config};
use uhca_hw_model::{CardSpec, Fabric};

use crate::client::*;
use crate::dice::Dice;

const PAGES: u64 = 4;

/// Sends the messages that `input` chooses, each of which must be answered, and then raw bytes.
/// The next guest must find the card, and nothing of this one.
///
/// Returns how many firmware commands the card started.
pub fn vfio_user(input: &[u8]) -> u64 {
    let dice = Dice::new(input);
    let cards: Vec<CardSpec> = CardSpec::all().collect();
    let fabric = Fabric::stepped();
    let host = Host::on(&fabric, cards[dice.below(cards.len())].clone());
    let mut guest = if dice.one_in(16) {
        host.connect()
    } else {
        let guest = host.attach();
        converse(&guest, &dice);
        guest
    };

    let mut raw = header(
        dice.below(16) as u16,
        dice.number(&[16, 20, 32, 48]) as u32,
        0,
    );
    raw.extend(dice.bytes(dice.below(64)));
    if dice.one_in(2) {
        dice.damage(&mut raw);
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
    crate::excuse(&fabric);
    commands
}

fn converse(guest: &Guest, dice: &Dice) {
    let (ram, eventfd) = (memory("fuzzed", PAGES * PAGE), new_eventfd());
    let plain = tempfile::tempfile().unwrap();
    let descriptors = [ram.as_fd(), eventfd.as_fd(), plain.as_fd()];
    let pages = || dice.number(&[0, PAGE, 2 * PAGE, PAGES * PAGE]);
    let small = || dice.number(&[0, 1, 2, 3, 4, 7, 8, 32]) as u32;
    while !dice.is_spent() && !dice.one_in(64) {
        let (command, mut body, mut sent) = match dice.below(10) {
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
                let (flags, count) = (dice.pick(&[ASSIGN, TRIGGER]), dice.below(3));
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
                let (region, offset, count) = (small(), dice.number(&places), small());
                let data = dice.bytes(if kind == 5 { count.min(32) as usize } else { 0 });
                (
                    [READ, WRITE][kind - 4],
                    access(region, offset, count, &data),
                    vec![],
                )
            }
            6 => {
                let opcode = Opcode((0xff6 + dice.below(24) as u16) & 0xfff);
                guest.command(opcode, dice.one_in(2), small(), pages());
                continue;
            }
            7 => {
                ram.write_all_at(&dice.bytes(16), dice.below(5) as u64 * PAGE)
                    .unwrap();
                continue;
            }
            _ => {
                let body: Vec<u32> = (0..dice.below(10)).map(|_| small()).collect();
                (dice.below(17) as u16, words(&body), vec![])
            }
        };
        match dice.below(16) {
            ..12 => {}
            12 => dice.damage(&mut body),
            13 => body.truncate(dice.below(32)),
            _ => {
                sent = (0..dice.below(4))
                    .map(|_| dice.pick(&descriptors))
                    .collect()
            }
        }
        if dice.one_in(8) {
            guest.send(command, NO_REPLY, &body, &sent);
        } else {
            let _ = guest.call(command, &body, &sent);
        }
    }
}
