//! The one writer of a send WQE's segments.

use uhca_fw_cmds::mlx4::BLOCK_BYTES;
use uhca_fw_cmds::wqe::InlineHeader;
use uhca_fw_cmds::{Layout, Word};

use super::request::Reason;
use super::sge::Data;
use crate::error::Result;
use crate::pci::{RingEntry, WordPair};

const WORD: usize = size_of::<Word>();

/// A WQE being written.
pub(super) struct Wqe<'a> {
    pub words: RingEntry<'a>,
    /// Where the first word of each block of the ring is kept aside, unless this is empty.
    pub heads: &'a mut [Word],
    /// The WQE's offset in the ring.
    pub start: usize,
    /// The bytes written so far.
    pub end: usize,
}

impl Wqe<'_> {
    #[inline(always)]
    fn starts_block(&self) -> bool {
        self.end.is_multiple_of(BLOCK_BYTES) && !self.heads.is_empty()
    }

    /// Appends two words that do not start a block.
    #[inline(always)]
    pub fn push(&mut self, pair: WordPair) {
        self.words.store_pairs(self.end, &[pair]);
        self.end += size_of::<WordPair>();
    }

    #[inline(always)]
    fn push_word(&mut self, word: Word) {
        self.words.store(self.end, [word]);
        self.end += WORD;
    }

    /// Appends a segment's first word, which may also be a block's.
    #[inline(always)]
    fn push_first(&mut self, word: Word) {
        if self.starts_block() {
            self.heads[(self.start + self.end) / BLOCK_BYTES] = word;
            self.end += WORD;
        } else {
            self.push_word(word);
        }
    }

    #[inline(always)]
    pub fn push_sge(&mut self, [first, second]: [WordPair; 2]) {
        if self.starts_block() {
            let [head, next] = first.words();
            self.push_first(head);
            self.push_word(next);
        } else {
            self.push(first);
        }
        self.push(second);
    }

    #[inline(always)]
    pub fn push_sges(&mut self, data: &impl Data, device: u32, most: u32) -> Result<(), Reason> {
        data.each_sge(device, most, |sge| self.push_sge(sge))
    }

    /// Appends `pieces`, which have `bytes` in all.
    #[inline(always)]
    pub fn push_inline<'a>(
        &mut self,
        bytes: u32,
        pieces: impl Iterator<Item = &'a [u8]>,
        most: u32,
    ) -> Result<(), Reason> {
        if bytes > most {
            return Err(Reason::InlineTooLong { most });
        }
        let (mut left, mut source) = (bytes as usize, Gather { piece: &[], pieces });
        while left > 0 {
            let now = if self.heads.is_empty() {
                left
            } else {
                left.min(BLOCK_BYTES - self.end % BLOCK_BYTES - InlineHeader::BYTES)
            };
            let header = InlineHeader {
                inline: true,
                bytes: now as u32,
                ..Default::default()
            };
            self.push_first(header.encode()[0]);
            let end = self.end + now.next_multiple_of(WORD);
            while self.end < end {
                let whole = source.whole_words((end - self.end) / WORD);
                self.words.store_all(self.end, whole);
                self.end += size_of_val(whole);
                if self.end < end {
                    self.push_word(source.word());
                }
            }
            left -= now;
        }
        Ok(())
    }
}

/// Pieces of any length, read as one run of words that is padded with zeros.
struct Gather<'a, I> {
    piece: &'a [u8],
    pieces: I,
}

impl<'a, I: Iterator<Item = &'a [u8]>> Gather<'a, I> {
    /// Up to `most` words that lie in one piece.
    #[inline(always)]
    fn whole_words(&mut self, most: usize) -> &'a [[u8; WORD]] {
        if self.piece.is_empty() {
            self.piece = self.pieces.next().unwrap_or_default();
        }
        let (words, _) = self.piece.as_chunks();
        let words = &words[..most.min(words.len())];
        self.piece = &self.piece[size_of_val(words)..];
        words
    }

    /// A word that may lie in several.
    #[inline(always)]
    fn word(&mut self) -> Word {
        let mut word = [0; WORD];
        for place in &mut word {
            let Some(byte) = self.byte() else { break };
            *place = byte;
        }
        Word::from_bytes(word)
    }

    #[inline(always)]
    fn byte(&mut self) -> Option<u8> {
        while self.piece.is_empty() {
            self.piece = self.pieces.next()?;
        }
        self.piece.split_off_first().copied()
    }
}
