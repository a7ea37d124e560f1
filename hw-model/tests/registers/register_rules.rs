//! The rules on resets, registers and the HCR, each broken on purpose.

use std::collections::BTreeSet;

use uhca_fw_cmds::Family::{Mlx4, Mthca};
use uhca_fw_cmds::hcr::{self, Control, Opcode};
use uhca_fw_cmds::mlx4::{FLASH_SEMAPHORE_OFFSET, OWNERSHIP_OFFSET};
use uhca_fw_cmds::pci::{self, config};
use uhca_fw_cmds::{Layout, Word};
use uhca_hw_model::{Fault, Rule};

use crate::host::{Host, MIB, bare, hosts, hosts_of, seeded_hosts, seeded_hosts_of};

fn reset(host: &Host) {
    match host.family {
        Mthca => {}
        Mlx4 => _ = [OWNERSHIP_OFFSET, FLASH_SEMAPHORE_OFFSET].map(|at| host.register(at)),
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
        host.assert_broke_no_rule();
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
    for host in seeded_hosts_of(Mlx4) {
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
