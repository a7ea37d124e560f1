//! The one writer of send WQEs. Only handing them over differs between the families.

use uhca_fw_cmds::mlx4::{BLOCK_BYTES, headroom};
use uhca_fw_cmds::wqe::{
    CONTROL_BYTES, DataSegment, InlineHeader, MIN_STRIDE_BYTES, MlxFlags, SendFlags, SendOpcode,
    UNIT_BYTES,
};
use uhca_fw_cmds::{Family, Layout, Word};
use uhca_ib_wire::header::ICRC_BYTES;
use uhca_ib_wire::transport::ATOMIC_BYTES;

use super::{Geometry, Producer, Slot, WqeRing};
use crate::mlx4::send::Owned;
use crate::mthca::send::Linked;
use crate::pci::Words;
use crate::verbs::Data;
use crate::{Buffer, Operation, Reason, Refused, Request, Span};

const WORD: usize = size_of::<Word>();

#[derive(Clone)]
pub(crate) enum SendFormat {
    Linked(Linked),
    Owned(Owned),
}

/// What a written WQE's first two words will say.
#[derive(Clone, Copy)]
#[repr(align(4))]
pub(crate) struct Staged {
    pub opcode: SendOpcode,
    pub fence: bool,
    pub units: u8,
}

/// What a send queue must hold.
#[derive(Clone, Copy)]
pub(crate) struct SendShape {
    pub family: Family,
    pub depth: u32,
    /// The bytes before the data in its longest kind of request.
    pub header_bytes: usize,
    pub segments: u32,
    pub inline_bytes: u32,
}

impl SendShape {
    /// The inline data that fits in a WQE of `wqe_bytes`. On mlx4 each block has its own header.
    pub fn inline_room(family: Family, header_bytes: usize, wqe_bytes: usize) -> usize {
        let headers = match family {
            Family::Mthca => 1,
            Family::Mlx4 => wqe_bytes.div_ceil(BLOCK_BYTES) - header_bytes / BLOCK_BYTES,
        };
        wqe_bytes.saturating_sub(header_bytes + headers * InlineHeader::BYTES)
    }

    pub fn geometry(&self) -> Geometry {
        let mut stride = (self.header_bytes + self.segments as usize * DataSegment::BYTES)
            .next_power_of_two()
            .max(MIN_STRIDE_BYTES);
        while Self::inline_room(self.family, self.header_bytes, stride) < self.inline_bytes as usize
        {
            stride *= 2;
        }
        let spare = if self.family == Family::Mlx4 {
            headroom(stride)
        } else {
            0
        };
        Geometry {
            entries: (self.depth + spare).next_power_of_two(),
            stride,
        }
    }
}

pub(crate) struct SendRing {
    ring: WqeRing,
    slots: Producer,
    /// Has room for a full queue, so never grows.
    staged: Vec<Staged>,
    /// The first word of each block, kept aside until submission. Empty unless the family needs it.
    heads: Box<[Word]>,
    /// The flags word, by whether a request is signalled and by whether it is solicited.
    flags: [[Word; 2]; 2],
    shape: SendShape,
    device: u32,
    format: SendFormat,
}

impl SendRing {
    /// Puts `ring` in the state of a new queue. The card must not be using it.
    pub fn new(
        ring: WqeRing,
        shape: SendShape,
        format: SendFormat,
        slots: Producer,
        device: u32,
    ) -> Self {
        let mut heads = 0;
        match &format {
            SendFormat::Linked(linked) => linked.start(&ring),
            SendFormat::Owned(_) => {
                Owned::start(&ring);
                heads = ring.count() as usize * ring.stride() / BLOCK_BYTES;
            }
        }
        let flags = [0, SendFlags::SIGNALLED].map(|completion| {
            [false, true].map(|solicited| {
                SendFlags {
                    completion,
                    solicited,
                    ordinary: true,
                    ..Default::default()
                }
                .encode_for(shape.family)[0]
            })
        });
        let staged = Vec::with_capacity(shape.depth as usize);
        Self {
            ring,
            slots,
            staged,
            heads: vec![Word::ZERO; heads].into(),
            flags,
            shape,
            device,
            format,
        }
    }

    pub fn open(&mut self) {
        self.slots.open();
    }

    pub fn depth(&self) -> u32 {
        self.shape.depth
    }

    pub fn staged(&self) -> usize {
        self.staged.len()
    }

    /// Writes a request into the ring, where the card will not yet take it.
    #[inline(always)]
    pub fn stage<D: Data, const N: usize>(
        &mut self,
        opcode: SendOpcode,
        operation: Operation,
        request: Request,
        address: [Word; N],
        data: D,
    ) -> Result<(), Refused> {
        let vacancy = match self.slots.vacancy() {
            Ok(vacancy) => vacancy,
            Err(reason) => return Err(Refused::new(reason, data)),
        };
        // Without a completion, a full queue would never empty.
        let signalled = request.signalled || vacancy.is_last;
        let mut flags = self.flags[usize::from(signalled)][usize::from(request.solicited)];
        if request.in_order {
            flags |= SendFlags {
                in_order: true,
                ..Default::default()
            }
            .encode_for(self.shape.family)[0];
        }
        let (words, start) = (
            self.ring.at(vacancy.count()),
            self.ring.offset(vacancy.count()),
        );
        words.store(
            CONTROL_BYTES - SendFlags::BYTES,
            [flags, Word::new(request.immediate.unwrap_or(0))],
        );
        words.store(CONTROL_BYTES, address);

        let mut wqe = Wqe {
            words,
            heads: &mut self.heads,
            start,
            end: CONTROL_BYTES + N * WORD,
        };
        let written = match (data.lone_segment(self.device), data.inline()) {
            (Some(segment), _) => Ok(wqe.push_segment(segment)),
            (_, Some(bytes)) => wqe.push_inline(bytes, self.shape.inline_bytes),
            // An atomic's operands take the room of all but one segment.
            _ => wqe.push_segments(
                &data,
                self.device,
                if operation.is_atomic() {
                    1
                } else {
                    self.shape.segments
                },
            ),
        };
        let units = match written {
            Ok(bytes) => bytes.div_ceil(UNIT_BYTES) as u8,
            Err(reason) => return Err(Refused::new(reason, data)),
        };
        self.staged.push(Staged {
            opcode,
            fence: request.fence,
            units,
        });
        let bytes = match operation {
            Operation::Read => data.bytes(),
            _ if operation.is_atomic() => ATOMIC_BYTES,
            _ => 0,
        };
        vacancy.stage(Slot {
            bytes,
            id: request.id,
            buffer: data.into_buffer(),
            operation,
            signalled: request.signalled,
        });
        Ok(())
    }

    /// Writes a request of the MLX transport: a whole packet, and room for its ICRC.
    pub fn stage_packet(
        &mut self,
        flags: MlxFlags,
        inline: &[u8],
        spans: &[Span],
        id: u64,
    ) -> Result<(), Reason> {
        let vacancy = self.slots.vacancy()?;
        let (words, start) = (
            self.ring.at(vacancy.count()),
            self.ring.offset(vacancy.count()),
        );
        words.store(
            CONTROL_BYTES - MlxFlags::BYTES,
            flags.encode_for(self.shape.family),
        );
        let mut end = CONTROL_BYTES;
        for (inline, spans) in [(inline, spans), (&[0; ICRC_BYTES], &[])] {
            let heads = &mut self.heads;
            end = Wqe {
                words,
                heads,
                start,
                end,
            }
            .push_inline(inline, u32::MAX)?;
            end = end.next_multiple_of(UNIT_BYTES);
            end = Wqe {
                words,
                heads,
                start,
                end,
            }
            .push_segments(&spans, self.device, u32::MAX)?;
        }
        self.staged.push(Staged {
            opcode: SendOpcode::SEND,
            fence: false,
            units: (end / UNIT_BYTES) as u8,
        });
        vacancy.stage(Slot {
            bytes: 0,
            id,
            buffer: None,
            operation: Operation::Send,
            signalled: true,
        });
        Ok(())
    }

    /// Hands the staged requests to the card.
    #[inline(always)]
    pub fn submit(&mut self) {
        if self.staged.is_empty() {
            return;
        }
        let first = self.slots.published();
        self.slots.publish();
        match &mut self.format {
            SendFormat::Linked(linked) => linked.submit(&self.ring, first, &self.staged),
            SendFormat::Owned(owned) => owned.submit(&self.ring, &self.heads, first, &self.staged),
        }
        self.staged.clear();
    }

    #[inline(always)]
    pub fn discard(&mut self) {
        if !self.staged.is_empty() {
            self.staged.clear();
            self.slots.unstage(&mut drop);
        }
    }

    pub fn cancel(&mut self) -> Vec<Buffer> {
        self.staged.clear();
        self.slots.cancel()
    }
}

/// A WQE being written. Each way to add its data returns the bytes that it then has.
struct Wqe<'a> {
    words: Words<'a>,
    heads: &'a mut [Word],
    /// Its offset in the ring.
    start: usize,
    /// The bytes written so far.
    end: usize,
}

impl Wqe<'_> {
    /// Appends a segment's first word, which may also be a block's.
    #[inline(always)]
    fn push_first(&mut self, word: Word) {
        if self.end.is_multiple_of(BLOCK_BYTES) && !self.heads.is_empty() {
            self.heads[(self.start + self.end) / BLOCK_BYTES] = word;
        } else {
            self.words.store(self.end, [word]);
        }
        self.end += WORD;
    }

    #[inline(always)]
    fn push_segment(&mut self, [first, rest @ ..]: <DataSegment as Layout>::Raw) -> usize {
        self.words.store(self.end + WORD, rest);
        self.push_first(first);
        self.end += size_of_val(&rest);
        self.end
    }

    #[inline(never)]
    fn push_segments(mut self, data: &impl Data, device: u32, most: u32) -> Result<usize, Reason> {
        data.each_segment(device, most, |segment| {
            self.push_segment(segment);
        })?;
        Ok(self.end)
    }

    #[inline]
    fn push_inline(mut self, mut bytes: &[u8], most: u32) -> Result<usize, Reason> {
        if bytes.len() > most as usize {
            return Err(Reason::InlineTooLong { most });
        }
        while !bytes.is_empty() {
            let room = if self.heads.is_empty() {
                bytes.len()
            } else {
                BLOCK_BYTES - self.end % BLOCK_BYTES - InlineHeader::BYTES
            };
            let now;
            (now, bytes) = bytes.split_at(room.min(bytes.len()));
            self.push_first(
                InlineHeader {
                    inline: true,
                    bytes: now.len() as u32,
                    ..Default::default()
                }
                .encode()[0],
            );
            let (whole, loose) = now.as_chunks();
            let padded = (!loose.is_empty())
                .then(|| std::array::from_fn(|index| loose.get(index).copied().unwrap_or(0)));
            for word in whole.iter().copied().chain(padded) {
                self.words.store(self.end, [Word::from_bytes(word)]);
                self.end += WORD;
            }
        }
        Ok(self.end)
    }
}
