//! A send WQE's segments, in terms that both families share.

use smallvec::SmallVec;
use uhca_fw_cmds::context::{QpContext, Service};
use uhca_fw_cmds::cqe::Syndrome;
use uhca_fw_cmds::wqe::{
    self, AtomicSegment, DataSegment, DatagramSegment, InlineHeader, MlxFlags, RemoteSegment,
    SendFlags, SendOpcode, UNIT_BYTES,
};
use uhca_fw_cmds::{Family, Layout, mlx4, mthca};
use uhca_ib_wire::transport::ATOMIC_BYTES;
use zerocopy::FromBytes;

use crate::Rule;
use crate::card::Chip;
use crate::card::memory::Access;
use crate::rules::Named;

use super::Head;

/// The longest that a request can be if any of it is inline: a packet with its headers.
const MAX_MIXED_BYTES: usize = 8192;

/// The local side of a request.
pub enum Data {
    Segments(SmallVec<[DataSegment; 2]>),
    Inline(SmallVec<[u8; 64]>),
}

/// A request that sends nothing.
pub enum Local {
    Bind(mlx4::BindSegment),
    Invalidate(u32),
}

pub struct Request {
    pub id: u32,
    pub opcode: SendOpcode,
    pub fence: bool,
    pub signalled: bool,
    pub solicited: bool,
    pub immediate: Option<u32>,
    /// The peer's window that a send closes.
    pub invalidate: Option<u32>,
    pub local: Option<Box<Local>>,
    pub remote: RemoteSegment,
    pub atomic: AtomicSegment,
    pub destination: Option<Box<DatagramSegment>>,
    /// On the MLX transport, what the control segment says of the packet.
    pub mlx: MlxFlags,
    pub data: Data,
    pub bytes: u32,
    /// Why it cannot be carried out. It fails once the requests before it have ended.
    pub flaw: Option<Syndrome>,
}

/// Checks the two oddities of an mthca address vector.
fn check_address(chip: &mut Chip, qpn: u32, address: &DatagramSegment) {
    let route = &address.route;
    let sound = if route.global {
        u32::from(route.gid_index) >> chip.spec.limits.log_gids
            == u32::from(address.port).wrapping_sub(1)
    } else {
        route.dgid.last_chunk::<4>() == mthca::LOCAL_DGID.last_chunk()
    };
    if !sound {
        chip.rules.broke(
            Rule::AddressVector,
            Named("QP", qpn),
            format_args!("a request has {address:?}"),
        );
    }
}

/// Takes a segment off the front of a WQE.
fn take<L: Layout>(family: Family, wqe: &mut &[u8]) -> Result<L, Syndrome> {
    let (raw, rest) = L::Raw::read_from_prefix(wqe).map_err(|_| Syndrome::LOCAL_QP_OPERATION)?;
    *wqe = rest;
    Ok(L::decode_for(family, &raw))
}

impl Request {
    pub(super) fn new(head: &Head) -> Self {
        Self {
            id: head.id,
            opcode: head.opcode,
            fence: head.fence,
            signalled: false,
            solicited: false,
            immediate: None,
            invalidate: None,
            local: None,
            remote: RemoteSegment::default(),
            atomic: AtomicSegment::default(),
            destination: None,
            mlx: MlxFlags::default(),
            data: Data::Segments(SmallVec::new()),
            bytes: 0,
            flaw: None,
        }
    }

    pub fn is_atomic(&self) -> bool {
        matches!(
            self.opcode,
            SendOpcode::COMPARE_SWAP | SendOpcode::FETCH_ADD
        )
    }

    pub fn is_write(&self) -> bool {
        matches!(self.opcode, SendOpcode::WRITE | SendOpcode::WRITE_IMMEDIATE)
    }

    /// Whether only a response with data, and no acknowledgement, can end it.
    pub fn awaits_response(&self) -> bool {
        self.opcode == SendOpcode::READ || self.is_atomic()
    }

    fn is_allowed(&self, chip: &Chip, context: &QpContext) -> bool {
        let (may, unchecked) = (context.may_request, chip.family == Family::Mlx4);
        let windows = chip.spec.limits.windows;
        match (self.opcode, context.service) {
            (SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE, _) => true,
            (_, Service::RC | Service::UC) if self.is_write() => unchecked || may.write,
            (_, Service::RC) if self.is_atomic() => unchecked || may.atomic,
            (SendOpcode::BIND, Service::RC | Service::UC) => windows.type_2,
            (SendOpcode::INVALIDATE, Service::RC | Service::UC) => windows.local_invalidation,
            (SendOpcode::SEND_INVALIDATE, Service::RC) => windows.remote_invalidation,
            (SendOpcode::READ, Service::RC) => unchecked || may.read,
            _ => false,
        }
    }

    pub(super) fn parse(
        &mut self,
        chip: &mut Chip,
        context: &QpContext,
        wqe: &[u8],
    ) -> Result<(), Syndrome> {
        let family = chip.family;
        if !self.is_allowed(chip, context) {
            return Err(Syndrome::LOCAL_QP_OPERATION);
        }
        let mut rest = &wqe[wqe::CONTROL_BYTES - SendFlags::BYTES..];
        if context.service == Service::MLX {
            self.mlx = take(family, &mut { rest })?;
        }
        let flags: SendFlags = take(family, &mut rest)?;
        self.signalled = flags.completion != 0 || context.signal_all_sends;
        self.solicited = flags.solicited;
        match self.opcode {
            SendOpcode::SEND_IMMEDIATE | SendOpcode::WRITE_IMMEDIATE => {
                self.immediate = Some(flags.immediate)
            }
            SendOpcode::SEND_INVALIDATE => self.invalidate = Some(flags.immediate),
            SendOpcode::BIND => self.local = Some(Box::new(Local::Bind(take(family, &mut rest)?))),
            SendOpcode::INVALIDATE => {
                let segment: mlx4::InvalidateSegment = take(family, &mut rest)?;
                self.local = Some(Box::new(Local::Invalidate(segment.key)));
            }
            _ => {}
        }
        if context.service == Service::UD {
            let address = take(family, &mut rest)?;
            if family == Family::Mthca {
                check_address(chip, context.number, &address);
            }
            self.destination = Some(Box::new(address));
        }
        if self.is_write() || self.awaits_response() {
            self.remote = take(family, &mut rest)?;
        }
        if self.is_atomic() {
            self.atomic = take(family, &mut rest)?;
        }
        let bytes = self.parse_data(chip, context, rest, wqe.len())?;
        // The MLX transport's limit is on the payload, which follows headers of the host's making.
        let limit = if context.service == Service::MLX {
            MAX_MIXED_BYTES as u64
        } else {
            1 << context.log_message_bytes
        };
        if bytes > limit || self.is_atomic() && bytes != ATOMIC_BYTES.into() {
            return Err(Syndrome::LOCAL_LENGTH);
        }
        self.bytes = bytes as u32;
        Ok(())
    }

    /// Reads the data segments at the end of a WQE of `wqe_bytes`, and returns their length.
    fn parse_data(
        &mut self,
        chip: &mut Chip,
        context: &QpContext,
        mut rest: &[u8],
        wqe_bytes: usize,
    ) -> Result<u64, Syndrome> {
        let (pd, name) = (context.pd, Named("QP", context.number));
        let mut segments: SmallVec<[DataSegment; 2]> = SmallVec::new();
        let mut inline: SmallVec<[u8; 64]> = SmallVec::new();
        while let Some((header, after)) = InlineHeader::split_from(rest) {
            if !header.inline {
                let segment: DataSegment = take(chip.family, &mut rest)?;
                if segment.bytes == 0 {
                    // Linux passes such a one on, so it is no broken rule.
                    tracing::warn!(target: "uhca::model", "{name} has {segment:x?}, whose length silicon may take for 2 GiB");
                } else {
                    segments.push(segment);
                }
                continue;
            }
            let (start, len) = (wqe_bytes - rest.len(), header.bytes as usize);
            let end = start + InlineHeader::BYTES + len;
            let spans_blocks = chip.family == Family::Mlx4
                && start / mlx4::BLOCK_BYTES != (end - 1) / mlx4::BLOCK_BYTES;
            if spans_blocks {
                chip.rules.broke(
                    Rule::InlineSegment,
                    name,
                    format_args!("a WQE has {header:?} at byte {start}"),
                );
            }
            if end > wqe_bytes || spans_blocks || len > 0 && self.awaits_response() {
                return Err(Syndrome::LOCAL_QP_OPERATION);
            }
            if len > 0 {
                copy_in(chip, pd, &mut segments, &mut inline)?;
                inline.extend_from_slice(&after[..len]);
            }
            rest = &rest[end.next_multiple_of(UNIT_BYTES) - start..];
        }
        if inline.is_empty() {
            let bytes = segments
                .iter()
                .map(|segment| u64::from(segment.bytes))
                .sum();
            self.data = Data::Segments(segments);
            return Ok(bytes);
        }
        copy_in(chip, pd, &mut segments, &mut inline)?;
        let bytes = inline.len() as u64;
        self.data = Data::Inline(inline);
        Ok(bytes)
    }
}

/// Moves the data of `segments` onto the end of `inline`, for a WQE that has both kinds.
fn copy_in(
    chip: &Chip,
    pd: u32,
    segments: &mut SmallVec<[DataSegment; 2]>,
    inline: &mut SmallVec<[u8; 64]>,
) -> Result<(), Syndrome> {
    for DataSegment {
        bytes,
        lkey,
        address,
        ..
    } in segments.drain(..)
    {
        if inline.len() + bytes as usize > MAX_MIXED_BYTES {
            return Err(Syndrome::LOCAL_LENGTH);
        }
        let access = Access {
            key: lkey,
            pd,
            address,
            bytes,
            qpn: None,
            right: |rights| rights.local_read,
        };
        let copied = chip.memory.runs(access, |iova, len| {
            let start = inline.len();
            inline.resize(start + len, 0);
            chip.memory.host.read(iova, &mut inline[start..])
        });
        copied.map_err(|_| Syndrome::LOCAL_PROTECTION)?;
    }
    Ok(())
}
