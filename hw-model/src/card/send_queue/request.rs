//! A send WQE's segments, in terms that both families share.

use uhca_fw_cmds::context::{QpContext, Service};
use uhca_fw_cmds::cqe::Syndrome;
use uhca_fw_cmds::wqe::{
    self, AtomicSegment, DataSegment, DatagramSegment, InlineHeader, MlxFlags, RemoteSegment,
    SendFlags, SendOpcode, UNIT_BYTES,
};
use uhca_fw_cmds::{Family, Layout, mlx4, mthca};
use uhca_ib_wire::transport::ATOMIC_BYTES;
use zerocopy::FromBytes;

use super::Head;
use crate::card::memory::Access;
use crate::card::resources::{Account, Charge, Chip};
use crate::rules::{Named, Rule};

/// The longest that a request can be if any of it is inline: a packet with its headers.
const MAX_MIXED_BYTES: usize = 8192;

/// A request that sends nothing.
pub enum Local {
    Bind(mlx4::BindSegment),
    Invalidate(u32),
}

#[derive(Default)]
pub struct Request {
    pub id: u32,
    pub opcode: SendOpcode,
    pub fence: bool,
    pub signalled: bool,
    pub solicited: bool,
    pub immediate: Option<u32>,
    /// The peer's window that a send closes.
    pub invalidate: Option<u32>,
    pub local: Option<Local>,
    /// This and the next count only if its opcode has them.
    pub remote: RemoteSegment,
    pub atomic: AtomicSegment,
    pub destination: Option<DatagramSegment>,
    /// On the MLX transport, what the control segment says of the packet.
    pub mlx: MlxFlags,
    /// Its local side, unless any of that is inline.
    pub segments: Vec<DataSegment>,
    /// All of its data, if any is.
    pub inline: Vec<u8>,
    pub bytes: u32,
    /// Why it cannot be carried out. It fails once the requests before it have ended.
    pub flaw: Option<Syndrome>,
    charge: Charge,
}

/// Checks the two oddities of an mthca address vector.
fn check_address(chip: &mut Chip, qpn: u32, address: &DatagramSegment) {
    let route = &address.route;
    let sound = if route.global {
        // iPXE names port 1's first GID on either port, and its packets go out with that.
        route.gid_index == 0
            || u32::from(route.gid_index) >> chip.spec.limits.log_gids
                == u32::from(address.port).wrapping_sub(1)
    } else {
        // iPXE writes the last word in the other byte order.
        let last_word = |gid: [u8; 16]| u128::from_be_bytes(gid) as u32;
        let wanted = last_word(mthca::LOCAL_DGID);
        [wanted, wanted.swap_bytes()].contains(&last_word(route.dgid))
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
#[inline(always)]
fn take<L: Layout>(family: Family, wqe: &mut &[u8]) -> Result<L, Syndrome> {
    let (raw, rest) = L::Raw::read_from_prefix(wqe).map_err(|_| Syndrome::LOCAL_QP_OPERATION)?;
    *wqe = rest;
    Ok(L::decode_for(family, &raw))
}

/// Requests that have ended, to be used again: a message then allocates and moves nothing.
#[derive(Default)]
#[allow(clippy::vec_box, reason = "they are passed around in their boxes")]
pub struct Spares(Vec<Box<Request>>);

impl Spares {
    const KEPT: usize = 1 << 10;

    /// A request that has nothing but its head.
    #[inline(always)]
    pub(super) fn take(&mut self, head: &Head) -> Box<Request> {
        let mut request = self.0.pop().unwrap_or_default();
        (request.id, request.opcode, request.fence) = (head.id, head.opcode, head.fence);
        (request.immediate, request.invalidate) = (None, None);
        (request.local, request.destination, request.bytes) = (None, None, 0);
        request.segments.clear();
        request.inline.clear();
        request
    }

    #[inline(always)]
    pub fn give(&mut self, request: Box<Request>) {
        if self.0.len() < Self::KEPT {
            self.0.push(request);
        }
    }
}

impl Request {
    /// Charges what it has allocated, for as long as it lives.
    #[inline(always)]
    pub(super) fn pay(&mut self, account: &Account) {
        let list = self.segments.capacity() * size_of::<DataSegment>();
        (self.charge).set(account, size_of::<Self>() + list + self.inline.capacity());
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

    #[inline(always)]
    fn is_allowed(&self, chip: &Chip, context: &QpContext) -> bool {
        let (may, unchecked) = (context.may_request, chip.family == Family::Mlx4);
        let windows = chip.spec.limits.windows;
        match (self.opcode, context.service) {
            (SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE, _) => true,
            (_, Service::RC | Service::UC) if self.is_write() => unchecked || may.write,
            (_, Service::RC) if self.is_atomic() => unchecked || may.atomic,
            (SendOpcode::BIND, Service::RC | Service::UC) => {
                windows.type_2 || chip.spec.limits.features.type_1_windows
            }
            (SendOpcode::INVALIDATE, Service::RC | Service::UC) => windows.local_invalidation,
            (SendOpcode::SEND_INVALIDATE, Service::RC) => windows.remote_invalidation,
            (SendOpcode::READ, Service::RC) => unchecked || may.read,
            _ => false,
        }
    }

    #[inline(always)]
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
            SendOpcode::BIND => self.local = Some(Local::Bind(take(family, &mut rest)?)),
            SendOpcode::INVALIDATE => {
                let segment: mlx4::InvalidateSegment = take(family, &mut rest)?;
                self.local = Some(Local::Invalidate(segment.key));
            }
            _ => {}
        }
        if context.service == Service::UD {
            let address = take(family, &mut rest)?;
            if family == Family::Mthca {
                check_address(chip, context.number, &address);
            }
            self.destination = Some(address);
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
        // Linux records the limit, and not the syndrome.
        let is_too_scattered = self.opcode == SendOpcode::READ
            && family == Family::Mlx4
            && self.segments.len() > mlx4::MAX_READ_SEGMENTS as usize;
        if bytes > limit || is_too_scattered || self.is_atomic() && bytes != ATOMIC_BYTES.into() {
            return Err(Syndrome::LOCAL_LENGTH);
        }
        self.bytes = bytes as u32;
        Ok(())
    }

    /// Reads the data segments at the end of a WQE of `wqe_bytes`, and returns their length.
    #[inline(always)]
    fn parse_data(
        &mut self,
        chip: &mut Chip,
        context: &QpContext,
        mut rest: &[u8],
        wqe_bytes: usize,
    ) -> Result<u64, Syndrome> {
        let (pd, name) = (context.pd, Named("QP", context.number));
        let mut bytes = 0;
        while let Some((header, after)) = InlineHeader::split_from(rest) {
            if !header.inline {
                let segment: DataSegment = take(chip.family, &mut rest)?;
                if segment.bytes == 0 {
                    warn_of_empty(name, segment.address);
                } else {
                    bytes += u64::from(segment.bytes);
                    self.segments.push(segment);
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
                self.copy_in(chip, pd)?;
                self.inline.extend_from_slice(&after[..len]);
                bytes += len as u64;
            }
            rest = &rest[end.next_multiple_of(UNIT_BYTES) - start..];
        }
        if !self.inline.is_empty() {
            self.copy_in(chip, pd)?;
        }
        Ok(bytes)
    }

    /// Moves the data of its segments onto the end of what is inline, for a WQE that has both.
    fn copy_in(&mut self, chip: &Chip, pd: u32) -> Result<(), Syndrome> {
        let inline = &mut self.inline;
        for segment in &self.segments {
            if inline.len() + segment.bytes as usize > MAX_MIXED_BYTES {
                return Err(Syndrome::LOCAL_LENGTH);
            }
            let access = Access {
                key: segment.lkey,
                pd,
                address: segment.address,
                bytes: segment.bytes,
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
        self.segments.clear();
        Ok(())
    }
}

/// Linux passes such a segment on, so it is no broken rule.
#[cold]
fn warn_of_empty(queue: Named, address: u64) {
    tracing::warn!(target: "uhca::model", "{queue} has an empty segment at {address:#x}, whose length silicon may take for 2 GiB");
}
