//! The one writer of a send WQE's segments.

use uhca_fw_cmds::mlx4::BLOCK_BYTES;
use uhca_fw_cmds::wqe::{CONTROL_BYTES, InlineHeader, UNIT_BYTES};
use uhca_fw_cmds::{Layout, Word};
use zerocopy::IntoBytes;

use super::request::Reason;
use super::sge::{Data, Sge, Span, write_spans};
use super::slots::{LaterBlocks, MaybeLaterBlocks};
use crate::error::Result;
use crate::pci::{RingEntry, WordPair};

/// A WQE being written.
#[derive(Clone, Copy)]
pub(super) struct Wqe<'a> {
    words: RingEntry<'a>,
    later_blocks: &'a MaybeLaterBlocks,
    /// The bytes written so far.
    pub end: usize,
}

impl<'a> Wqe<'a> {
    /// Starts with the second half of the control segment. The first hands the WQE over.
    #[inline(always)]
    pub fn new(words: RingEntry<'a>, later_blocks: &'a MaybeLaterBlocks, flags: WordPair) -> Self {
        let end = CONTROL_BYTES - size_of::<WordPair>();
        let mut wqe = Self {
            words,
            later_blocks,
            end,
        };
        wqe.push(&[flags]);
        wqe
    }

    /// The record that is to keep the next word aside, if that starts a later block.
    #[inline(always)]
    fn later_blocks(&self) -> Option<&'a LaterBlocks> {
        match self.end.is_multiple_of(BLOCK_BYTES) {
            true => self.later_blocks.get(),
            false => None,
        }
    }

    /// Appends words of which none starts a block.
    #[inline(always)]
    pub fn push<const N: usize>(&mut self, pairs: &[WordPair; N]) {
        self.words.store_pairs(self.end, pairs);
        self.end += size_of_val(pairs);
    }

    /// As [`Self::push`], for words that are in memory.
    #[inline(always)]
    pub fn push_kept(&mut self, pairs: &[WordPair]) {
        self.words.write(self.end, pairs.as_bytes());
        self.end += size_of_val(pairs);
    }

    #[inline(always)]
    pub fn push_sge(&mut self, sge: Sge<'_>) {
        if let Some(later) = self.later_blocks() {
            let [first, second] = sge.pairs();
            let [head, key]: [Word; 2] = zerocopy::transmute!(first);
            later.head(self.end / BLOCK_BYTES).set(head);
            (self.words).store_pairs(self.end + size_of::<WordPair>(), &[second]);
            self.words.store(self.end + size_of::<Word>(), [key]);
        } else {
            sge.write(self.words, self.end);
        }
        self.end += UNIT_BYTES;
    }

    /// Appends up to `most` SGEs, and returns their bytes.
    #[inline(always)]
    pub fn push_sges<D: Data>(&mut self, data: &D, device: u32, most: u32) -> Result<u32, Reason> {
        let mut wqe = *self;
        let usual = data.write_usual(
            device,
            #[inline(always)]
            |index, sge: Sge<'_>| {
                if index >= most {
                    return None;
                }
                wqe.push_sge(sge);
                Some(())
            },
        );
        let bytes;
        (self.end, bytes) = match usual {
            Some(bytes) => (wqe.end, bytes),
            None if D::IS_QUICK => return Err(Reason::NotQuick),
            None => self.with_spans(data.spans(device), device, most)?,
        };
        Ok(bytes)
    }

    /// As [`Self::push_sges`], for any spans. It also returns the new end.
    #[cold]
    #[inline(never)]
    pub fn with_spans(
        mut self,
        spans: impl Iterator<Item = Span>,
        device: u32,
        most: u32,
    ) -> Result<(usize, u32), Reason> {
        let (_, bytes) = write_spans(spans, device, most, |_, sge| self.push_sge(sge))?;
        Ok((self.end, bytes))
    }

    /// Appends an inline segment, or one for each block. Those that fill theirs have a length that
    /// the compiler knows.
    #[inline(always)]
    pub fn push_inline(&mut self, mut bytes: &[u8]) {
        const WHOLE_BLOCK: usize = BLOCK_BYTES - InlineHeader::BYTES;
        let room = WHOLE_BLOCK - self.end % BLOCK_BYTES;
        if bytes.len() > room
            && let later @ Some(_) = self.later_blocks.get()
        {
            self.push_segment(self.later_blocks(), &bytes[..room]);
            bytes = &bytes[room..];
            // Few have more than three blocks.
            if bytes.len() > WHOLE_BLOCK {
                self.push_segment(later, &bytes[..WHOLE_BLOCK]);
                bytes = &bytes[WHOLE_BLOCK..];
                while bytes.len() > WHOLE_BLOCK {
                    self.push_segment(later, &bytes[..WHOLE_BLOCK]);
                    bytes = &bytes[WHOLE_BLOCK..];
                }
            }
            self.push_segment(later, bytes);
        } else if !bytes.is_empty() {
            self.push_segment(self.later_blocks(), bytes);
        }
    }

    /// Its header is kept aside in `later`, if there is that.
    #[inline(always)]
    fn push_segment(&mut self, later: Option<&LaterBlocks>, bytes: &[u8]) {
        let [header] = InlineHeader {
            inline: true,
            bytes: bytes.len() as u32,
            ..Default::default()
        }
        .encode();
        match later {
            Some(later) => later.head(self.end / BLOCK_BYTES).set(header),
            None => self.words.store(self.end, [header]),
        }
        self.words.write_any(self.end + InlineHeader::BYTES, bytes);
        self.end += InlineHeader::BYTES + bytes.len();
    }
}
