//! The catastrophic error buffer, where firmware says why it died.

use uhca_fw_cmds::pci::{ALL_ONES, REGISTER_BAR_BYTES};
use uhca_fw_cmds::{Word, query};

use super::family::Quirks;
use crate::error::Error;
use crate::pci::Pci;

const WORD: usize = size_of::<Word>();
/// As many as any firmware is known to write.
const MAX_WORDS: usize = 16;

/// The buffer's place. The default has no words, as before QUERY_FW.
#[derive(Clone, Copy, Default)]
pub(crate) struct ErrorBuffer {
    /// The offset in the register BAR.
    offset: usize,
    words: usize,
    /// How many leading words are zero while the firmware is healthy.
    significant: usize,
}

impl ErrorBuffer {
    pub fn of(fw_info: &query::Firmware, quirks: &Quirks) -> Self {
        let offset = fw_info.error_buffer as usize % REGISTER_BAR_BYTES / WORD * WORD;
        let room = match fw_info.error_buffer_bar_pair {
            0 => (REGISTER_BAR_BYTES - offset) / WORD,
            _ => 0,
        };
        let words = (fw_info.error_buffer_words as usize)
            .min(room)
            .min(MAX_WORDS);
        Self {
            offset,
            words,
            significant: quirks.error_words,
        }
    }

    /// Fails the card if its firmware has died, which leaves a nonzero word in the buffer.
    pub fn check(self, pci: &Pci) {
        let read = |index| pci.registers.read(self.offset + index * WORD).get();
        let buffer = || (0..self.words).map(read);
        match buffer().take(self.significant).find(|&word| word != 0) {
            None => {}
            Some(ALL_ONES) if buffer().all(|word| word == ALL_ONES) => pci.fail(&Error::CardGone),
            Some(_) => {
                let words: Vec<u32> = buffer().collect();
                pci.fail(&format_args!(
                    "the firmware died, leaving {words:08x?} in its error buffer"
                ));
            }
        }
    }
}
