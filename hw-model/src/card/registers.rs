//! The BARs: from an access of bytes to the register or doorbell that it means.

use std::time::Duration;

use uhca_fw_cmds::pci::{self, config};
use uhca_fw_cmds::trace::Kind;
use uhca_fw_cmds::uar::{self, ArmDoorbell};
use uhca_fw_cmds::{Family, Layout, PAGE_BYTES, Word, hcr, mthca};
use zerocopy::{FromBytes, IntoBytes};

use super::Card;
use super::config_space::{ConfigSpace, DOORBELL_BAR_BYTES};
use super::hcr::CommandRegister;
use crate::fault::Fault;
use crate::rules::Rule;

const WORD: usize = size_of::<Word>();

/// What a ConnectX once left in its error buffer.
const LAST_WORDS: [u32; 10] = [
    0x0018_05a5,
    0,
    0x2007_15b6,
    0,
    0x0018_050c,
    1,
    0x2fd8,
    0x84,
    0xdb9f,
    0x4000,
];

/// The index of the command register's word at `offset`.
fn hcr_word(offset: usize) -> Option<usize> {
    Some(offset.checked_sub(hcr::OFFSET)? / WORD).filter(|&index| index < CommandRegister::WORDS)
}

impl Card {
    /// Brings the end of a reset up to `time` nearer, and returns by how much.
    pub fn skip_reset(&mut self, time: Duration) -> Duration {
        let skipped = time
            .min(self.skippable)
            .min(self.ready_at.saturating_sub(self.chip.now));
        self.skippable -= skipped;
        self.ready_at -= skipped;
        skipped
    }

    pub fn bar_bytes(bar: u8) -> usize {
        match bar {
            pci::REGISTER_BAR => pci::REGISTER_BAR_BYTES,
            pci::DOORBELL_BAR => DOORBELL_BAR_BYTES,
            _ => 0,
        }
    }

    /// The offset of an access that the card answers. Any other is a broken rule.
    #[inline]
    fn admit(&mut self, bar: u8, offset: u64, len: usize) -> Option<usize> {
        if self.chip.faults.has(Fault::LeavesTheBus) {
            return None;
        }
        let end = offset.saturating_add(len as u64);
        let (rule, why) =
            if self.chip.now < self.ready_at || !self.config.allows(config::MEMORY_SPACE) {
                (Rule::QuietAfterReset, "while the BARs do not answer")
            } else if end > Self::bar_bytes(bar) as u64
                || !(offset | len as u64).is_multiple_of(WORD as u64)
            {
                (Rule::RegisterAccess, "that are not whole words of it")
            } else {
                return Some(offset as usize);
            };
        self.chip.rules.broke(
            rule,
            format_args!("BAR {bar}"),
            format_args!("{len} bytes at {offset:#x} {why}"),
        );
        None
    }

    pub fn read_bar(&mut self, bar: u8, offset: u64, into: &mut [u8]) {
        self.chip.counters.register_reads += 1;
        let Some(offset) = self.admit(bar, offset, into.len()) else {
            return into.fill(0xff);
        };
        for (offset, bytes) in (offset..).step_by(WORD).zip(into.chunks_exact_mut(WORD)) {
            let word = if bar == pci::REGISTER_BAR {
                self.read_register(offset)
            } else {
                Word::ZERO
            };
            bytes.copy_from_slice(word.as_bytes());
        }
    }

    /// Whatever has no meaning here reads as zero, the error buffer of a healthy card included.
    fn read_register(&mut self, offset: usize) -> Word {
        if self.chip.faults.has(Fault::FirmwareDies)
            && let Some(&word) = LAST_WORDS
                .get(offset.wrapping_sub(self.chip.spec.firmware.error_buffer as usize) / WORD)
        {
            return Word::new(word);
        }
        match (hcr_word(offset), self.chip.family) {
            (Some(index), _) => self.volatile.hcr.read(index),
            (None, Family::Mlx4) => self.read_mlx4_register(offset),
            (None, Family::Mthca) => Word::ZERO,
        }
    }

    pub fn write_bar(&mut self, bar: u8, offset: u64, bytes: &[u8]) {
        self.chip.counters.register_writes += 1;
        let Some(offset) = self.admit(bar, offset, bytes.len()) else {
            return;
        };
        if bar == pci::DOORBELL_BAR
            && (self.chip.faults).loses_doorbells(self.chip.counters.doorbells)
        {
            return;
        }
        let words = <[Word]>::ref_from_bytes(bytes).unwrap_or_default();
        for (offset, &word) in (offset..).step_by(WORD).zip(words) {
            let known = if bar == pci::REGISTER_BAR {
                self.write_register(offset, word)
            } else {
                self.write_doorbell(offset, word)
            };
            if !known {
                let detail = format_args!("{:#x} was written at {offset:#x}", word.get());
                self.chip
                    .rules
                    .broke(Rule::RegisterAccess, format_args!("BAR {bar}"), detail);
            }
        }
    }

    /// Returns whether there is such a register.
    fn write_register(&mut self, offset: usize, word: Word) -> bool {
        let clear_interrupt = self.chip.spec.firmware.clear_interrupt as usize;
        if let Some(index) = hcr_word(offset) {
            self.write_hcr(index, word);
        } else if offset == pci::RESET_OFFSET && self.is_reset_by(word.get()) {
            if self.chip.family == Family::Mlx4 {
                self.check_mlx4_semaphores();
            }
            let mlx4 = self.volatile.mlx4.after_reset(self.chip.by_chance());
            let control = self.config.word(ConfigSpace::DEVICE_CONTROL);
            self.reset();
            // Linux puts it back, but nobody has reported that it is lost.
            if self.chip.by_chance() {
                (self.config).write(ConfigSpace::DEVICE_CONTROL, &control.to_le_bytes());
            }
            self.volatile.mlx4 = mlx4;
            self.chip.counters.resets += 1;
            if self.timed {
                self.skippable = pci::RESET_TIME;
                self.ready_at = (self.chip.now + pci::RESET_TIME)
                    .saturating_add(self.chip.faults.extra_reset_time());
            }
        } else if offset.wrapping_sub(clear_interrupt) >= size_of::<u64>() {
            return match self.chip.family {
                Family::Mthca => self.write_mthca_register(offset, word),
                Family::Mlx4 => self.write_mlx4_register(offset),
            };
        }
        true
    }

    fn is_reset_by(&self, value: u32) -> bool {
        value == pci::RESET_VALUE
            || (self.chip.family, value) == (Family::Mlx4, pci::EITHER_ENDIAN_RESET_VALUE)
    }

    /// Returns whether there is such a doorbell.
    fn write_doorbell(&mut self, offset: usize, word: Word) -> bool {
        let (page, within) = ((offset / PAGE_BYTES) as u32, offset % PAGE_BYTES);
        let family = self.chip.family;
        if family == Family::Mlx4 && self.write_mlx4_doorbell(offset, word) {
            return true;
        }
        let has_two_words = |at: usize| {
            at == uar::ARM_OFFSET || family == Family::Mthca && at == mthca::SEND_DOORBELL_OFFSET
        };
        if has_two_words(within) {
            return self
                .volatile
                .half_doorbell
                .replace((offset, word))
                .is_none();
        }
        let Some((_, first)) = self
            .volatile
            .half_doorbell
            .take()
            .filter(|(at, _)| at + WORD == offset)
        else {
            return false;
        };
        let words = [first, word];
        if within - WORD == uar::ARM_OFFSET {
            self.chip.trace(Kind::ArmDoorbell, page, words.as_bytes());
            self.chip
                .arm_cq(page, ArmDoorbell::decode_for(family, &words));
        } else {
            self.chip.trace(Kind::SendDoorbell, page, words.as_bytes());
            self.ring_mthca(page, mthca::SendDoorbell::decode(&words));
        }
        true
    }
}
