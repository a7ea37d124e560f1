//! Send rings. Only handing them over differs between the families.

use std::sync::Arc;

use uhca_fw_cmds::mlx4::{BLOCK_BYTES, headroom};
use uhca_fw_cmds::wqe::{
    DataSegment, InlineHeader, MIN_STRIDE_BYTES, MlxFlags, SendFlags, SendOpcode, Summary,
    UNIT_BYTES,
};
use uhca_fw_cmds::{Family, Layout};
use uhca_ib_wire::header::ICRC_BYTES;
use uhca_ib_wire::transport::ATOMIC_BYTES;

use super::buffer::Buffer;
use super::mlx4::Mlx4Sq;
use super::mthca::MthcaSq;
use super::request::{Operation, Reason, Refused, Request};
use super::sge::{Data, Span};
use super::slots::{Consumer, Producer, Signaling, Staging, WrSlot, slots};
use super::wqe::Wqe;
use super::{Geometry, WqeRing};
use crate::error::Result;
use crate::pci::WordPair;

#[derive(Clone)]
#[repr(u8)] // A plain tag is quicker to test than a niche.
pub(crate) enum SendFormat {
    Mthca(MthcaSq),
    Mlx4(Mlx4Sq),
}

/// What a send queue must hold.
#[derive(Clone, Copy)]
pub(crate) struct SendShape {
    pub family: Family,
    pub depth: u32,
    /// The bytes before the data in its longest kind of request.
    pub header_bytes: usize,
    pub max_sge: u32,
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
        let mut stride = (self.header_bytes + self.max_sge as usize * DataSegment::BYTES)
            .next_power_of_two()
            .max(MIN_STRIDE_BYTES);
        while Self::inline_room(self.family, self.header_bytes, stride) < self.inline_bytes as usize
        {
            stride *= 2;
        }
        Geometry {
            entries: (self.depth + Self::spare(self.family, stride)).next_power_of_two(),
            stride,
        }
    }

    /// The entries that no request may take.
    pub fn spare(family: Family, stride: usize) -> u32 {
        match family {
            Family::Mthca => 0,
            Family::Mlx4 => headroom(stride),
        }
    }
}

pub(crate) struct SendRing {
    wqes: Wqes,
    slots: Producer<MIN_STRIDE_BYTES>,
}

/// The card's side of a send queue.
struct Wqes {
    /// Where inline data that comes in pieces is joined.
    joined: Vec<u8>,
    /// The flags, by whether a request is signalled, plus two if it is solicited.
    flags: [WordPair; 4],
    shape: SendShape,
    device: u32,
    format: SendFormat,
}

impl SendRing {
    /// Puts `ring` in the state of a new queue, and gives its polling end too. The card must not be
    /// using it.
    pub fn new(
        ring: WqeRing,
        shape: SendShape,
        format: SendFormat,
        device: u32,
    ) -> (Self, Consumer) {
        let (slots, consumer) = match &format {
            SendFormat::Mthca(sq) => {
                sq.start(&ring);
                let link = |index| sq.link(&ring, index);
                slots(ring.clone(), shape.depth, link, None)
            }
            SendFormat::Mlx4(_) => {
                let headroom = Mlx4Sq::start(&ring);
                slots(ring, shape.depth, |_| WordPair::default(), headroom)
            }
        };
        let flags = std::array::from_fn(|index| {
            let flags = SendFlags {
                completion: [0, SendFlags::SIGNALLED][index % 2],
                solicited: index >= 2,
                ordinary: true,
                ..Default::default()
            };
            WordPair::new(flags.encode_for(shape.family))
        });
        let wqes = Wqes {
            joined: Vec::with_capacity(shape.inline_bytes as usize),
            flags,
            shape,
            device,
            format,
        };
        (Self { wqes, slots }, consumer)
    }

    /// A handle that keeps the posted buffers alive.
    pub fn keep_alive(&self) -> Arc<dyn Send + Sync> {
        self.slots.keep_alive()
    }

    pub fn open(&mut self) {
        self.slots.open();
    }

    pub fn depth(&self) -> u32 {
        self.slots.depth()
    }

    pub fn is_full(&mut self) -> bool {
        matches!(
            self.slots.staging().free_slot(|| ()),
            Err(Reason::QueueFull)
        )
    }

    pub fn blueflame_requests(&self) -> u64 {
        match &self.wqes.format {
            SendFormat::Mthca(_) => 0,
            SendFormat::Mlx4(sq) => sq.blueflame.requests,
        }
    }

    #[inline(always)]
    pub fn staging(&mut self) -> SendStaging<'_> {
        SendStaging {
            wqes: &mut self.wqes,
            slots: self.slots.staging(),
            prefers_doorbell: true,
        }
    }
}

#[inline(always)]
fn summary(opcode: SendOpcode, fence: bool, wqe_bytes: usize) -> WordPair {
    let pair = |summary: Summary| WordPair::new(summary.encode());
    let none = Summary::default();
    let units = (wqe_bytes + UNIT_BYTES - 1) >> UNIT_BYTES.ilog2();
    // Apart, so that each that is a constant costs nothing.
    let fenced = if fence {
        pair(Summary {
            fence: true,
            ..none
        })
    } else {
        pair(none)
    };
    pair(Summary { opcode, ..none })
        | pair(Summary {
            units: units as u8,
            ..none
        })
        | fenced
}

/// Requests that are in the ring, where the card will not yet take them.
pub(crate) struct SendStaging<'a> {
    wqes: &'a mut Wqes,
    slots: Staging<'a, MIN_STRIDE_BYTES>,
    /// Whether the last request goes by doorbell, unless BlueFlame is to take all that fit.
    prefers_doorbell: bool,
}

impl SendStaging<'_> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    #[inline(always)]
    pub fn max_sge(&self) -> u32 {
        self.wqes.shape.max_sge
    }

    #[inline(always)]
    pub fn device(&self) -> u32 {
        self.wqes.device
    }

    /// Writes a request, which has the words of `address` before its data: first those that are
    /// kept in memory, and then those worked out for it.
    #[inline(always)]
    pub fn stage<D: Data, const N: usize>(
        &mut self,
        opcode: SendOpcode,
        operation: Operation,
        request: Request,
        (kept, address): (&[WordPair], [WordPair; N]),
        data: D,
    ) -> Result<(), Refused> {
        let wqes = &mut *self.wqes;
        let mut kind = usize::from(request.signalled) | usize::from(request.solicited) << 1;
        // Without a completion, a full queue would never empty.
        let free_slot = match self.slots.free_slot(|| kind |= 1) {
            Ok(free_slot) => free_slot,
            Err(reason) => return Err(Refused::new(reason, data)),
        };
        let rest = SendFlags {
            in_order: request.in_order,
            immediate: request.immediate.unwrap_or(0),
            ..Default::default()
        };
        // Only mlx4 has requests that go in order, and an immediate lies alike in both families.
        let flags = wqes.flags[kind] | WordPair::new(rest.encode_for(Family::Mlx4));

        let mut wqe = Wqe::new(free_slot.wqe(), free_slot.later_blocks(), flags);
        wqe.push_kept(kept);
        wqe.push(&address);
        let written = wqe.end;
        let (summary, bytes) = if D::IS_INLINE {
            let most = wqes.shape.inline_bytes;
            let Some(bytes) = data.inline(most, &mut wqes.joined) else {
                return Err(Refused::new(Reason::InlineTooLong { most }, data));
            };
            wqe.push_inline(bytes);
            (summary(opcode, request.fence, wqe.end), 0)
        } else if let Some((sge, bytes)) = data.single_sge(wqes.device) {
            wqe.push_sge(sge);
            (summary(opcode, request.fence, wqe.end), bytes)
        } else {
            if !D::IS_RAW {
                std::hint::cold_path();
            }
            // An atomic's operands take the room of all but one SGE.
            let most = if operation.is_atomic() {
                1
            } else {
                wqes.shape.max_sge
            };
            match wqe.push_sges(&data, wqes.device, most) {
                Ok(bytes) => (summary(opcode, request.fence, wqe.end), bytes),
                Err(reason) => return Err(Refused::new(reason, data)),
            }
        };
        let sends_sges = !D::IS_INLINE && operation != Operation::Read && !operation.is_atomic();
        // libmlx4 pushes no bind or invalidate, so nothing shows that a card takes one.
        let is_local = matches!(operation, Operation::Bind | Operation::Invalidate);
        self.prefers_doorbell = is_local || sends_sges && wqe.end > written;
        let buffer = data.into_buffer();
        let slot = WrSlot {
            wr_id: request.id,
            signaling: match (request.signalled, &buffer) {
                (true, _) => Signaling::Signalled,
                (false, Some(_)) => Signaling::Buffer,
                (false, None) => Signaling::Silent,
            },
            buffer,
            bytes: match operation {
                Operation::Read => bytes,
                _ if operation.is_atomic() => ATOMIC_BYTES,
                _ => 0,
            },
            operation,
        };
        free_slot.stage_send(slot, summary);
        Ok(())
    }

    /// Writes a request of the MLX transport: a whole packet, and room for its ICRC.
    pub fn stage_packet(
        &mut self,
        flags: MlxFlags,
        inline: &[u8],
        spans: &[Span],
        wr_id: u64,
    ) -> Result<(), Reason> {
        let free_slot = self.slots.free_slot(|| ())?;
        let (family, device) = (self.wqes.shape.family, self.wqes.device);
        let flags = WordPair::new(flags.encode_for(family));
        let mut wqe = Wqe::new(free_slot.wqe(), free_slot.later_blocks(), flags);
        for (inline, spans) in [(inline, spans), (&[0; ICRC_BYTES], &[])] {
            wqe.push_inline(inline);
            wqe.end = wqe.end.next_multiple_of(UNIT_BYTES);
            (wqe.end, _) = wqe.with_spans(spans.iter().copied(), device, u32::MAX)?;
        }
        let slot = WrSlot {
            wr_id,
            buffer: None,
            bytes: 0,
            operation: Operation::Send,
            signaling: Signaling::Signalled,
        };
        let summary = summary(SendOpcode::SEND, false, wqe.end);
        free_slot.stage_send(slot, summary);
        Ok(())
    }

    /// Hands the requests to the card.
    #[inline(always)]
    pub fn submit(self) {
        if self.slots.len() == 0 {
            return;
        }
        let (wqes, batch) = (self.wqes, self.slots.publish());
        match &mut wqes.format {
            SendFormat::Mthca(sq) => sq.submit(batch),
            SendFormat::Mlx4(sq) => sq.submit(batch, self.prefers_doorbell),
        }
    }

    #[inline(always)]
    pub fn cancel(self) -> Vec<Buffer> {
        self.slots.cancel()
    }
}
