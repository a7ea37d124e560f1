//! Which layouts an item is made of, and where they lie.

use super::{Item, Kind};
use crate::command::{Contents, Signature};
use crate::context::Service;
use crate::cqe::{ConsumerRecord, Cqe, Failure, Outcome};
use crate::eqe::{CommandEqe, Eqe, EventKind, LaneMapEqe, PortInfoEqe, PortTableEqe, WarningEqe};
use crate::hcr::Hcr;
use crate::icm::MapEntry;
use crate::mthca::RecordKind;
use crate::multicast::{GroupHead, Member};
use crate::shape::Shape;
use crate::uar::ArmDoorbell;
use crate::wqe::{
    self, AtomicSegment, DataSegment, DatagramSegment, InlineHeader, MlxFlags, PostedRecord,
    RemoteSegment, SendFlags, SendOpcode, SrqLink, UNIT_BYTES,
};
use crate::{Family, Layout, Word, mlx4, mthca};

#[derive(Clone, Copy)]
pub(super) enum Part {
    Layout(&'static Shape),
    /// So many bytes that have no layout here.
    Bytes(usize),
    /// So many bytes of a user's data, which are never shown.
    Payload(usize),
}

/// Goes through an item from its start. It visits only what lies wholly inside.
struct Parser<'a> {
    item: &'a Item<'a>,
    offset: usize,
    visit: &'a mut dyn FnMut(usize, Part),
}

impl Parser<'_> {
    fn left(&self) -> usize {
        self.item.bytes.len().saturating_sub(self.offset)
    }

    fn emit(&mut self, part: Part) {
        let len = match part {
            Part::Layout(shape) => shape.bytes,
            Part::Bytes(len) | Part::Payload(len) => len,
        };
        if (1..=self.left()).contains(&len) {
            (self.visit)(self.offset, part);
        }
        self.offset += len;
    }

    fn decode<L: Layout>(&mut self) -> Option<L> {
        let layout = self.item.decode(self.offset);
        self.emit(Part::Layout(L::SHAPE));
        layout
    }

    fn layout<L: Layout>(&mut self) {
        self.emit(Part::Layout(L::SHAPE));
    }

    fn hcr(&mut self) {
        let Some(hcr) = self.decode::<Hcr>() else {
            return;
        };
        let Signature { input, output } = Signature::of(self.item.family, hcr.control);
        let is_answer = self.item.kind == Kind::Answer;
        match if is_answer { output } else { input } {
            Contents::Nothing | Contents::Immediate => {}
            Contents::Layout(shape) => self.emit(Part::Layout(shape)),
            Contents::Bytes(len) => self.emit(Part::Bytes(len)),
            Contents::Group => {
                self.layout::<GroupHead>();
                while self.decode().is_some_and(|member: Member| member.qpn != 0) {}
            }
            Contents::MapList => (0..hcr.modifier)
                .take(self.left() / MapEntry::BYTES)
                .for_each(|_| self.layout::<MapEntry>()),
        }
    }

    fn send_head(&mut self) {
        match self.item.family {
            Family::Mthca => self.layout::<mthca::Link>(),
            Family::Mlx4 => {
                self.layout::<mlx4::Ownership>();
                self.layout::<mlx4::Extent>();
            }
        }
    }

    fn send(&mut self, service: Service, opcode: SendOpcode) {
        self.send_head();
        match service {
            Service::MLX => self.layout::<MlxFlags>(),
            _ => self.layout::<SendFlags>(),
        }
        if service == Service::UD {
            self.layout::<DatagramSegment>();
        }
        match opcode {
            SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE | SendOpcode::SEND_INVALIDATE => {}
            SendOpcode::WRITE | SendOpcode::WRITE_IMMEDIATE | SendOpcode::READ => {
                self.layout::<RemoteSegment>();
            }
            SendOpcode::COMPARE_SWAP | SendOpcode::FETCH_ADD => {
                self.layout::<RemoteSegment>();
                self.layout::<AtomicSegment>();
            }
            SendOpcode::BIND => self.layout::<mlx4::BindSegment>(),
            SendOpcode::INVALIDATE => self.layout::<mlx4::InvalidateSegment>(),
            _ => self.emit(Part::Payload(self.left())),
        }
        while let Some(header) = self.item.decode::<InlineHeader>(self.offset) {
            if !header.inline {
                self.layout::<DataSegment>();
                continue;
            }
            self.layout::<InlineHeader>();
            let len = self.left().min(header.bytes as usize);
            // On the MLX transport these are the packet's headers. Padding may be old payload.
            if service == Service::MLX {
                self.emit(Part::Bytes(len));
            } else {
                self.emit(Part::Payload(len));
            }
            let padding = self.offset.next_multiple_of(UNIT_BYTES) - self.offset;
            self.emit(Part::Payload(padding.min(self.left())));
        }
    }

    fn scatter_list(&mut self, offset: usize) {
        self.offset = offset;
        let goes_on = |segment: DataSegment| segment.lkey != DataSegment::END.lkey;
        while self.decode().is_some_and(goes_on) {}
    }

    fn record(&mut self, kind: RecordKind) {
        match (kind, self.item.family) {
            (RecordKind::CQ_ARM, Family::Mlx4) => self.layout::<mlx4::ArmRecord>(),
            (RecordKind::CQ_ARM, Family::Mthca) | (RecordKind::CQ_CONSUMER, _) => {
                self.layout::<ConsumerRecord>()
            }
            _ => self.layout::<PostedRecord>(),
        }
        self.layout::<mthca::RecordTag>();
    }

    fn cqe(&mut self) {
        let outcome = self
            .decode::<Cqe>()
            .map(|cqe| cqe.outcome(self.item.family));
        if let Some(Outcome::Failed { .. }) = outcome {
            self.offset = 0;
            self.layout::<Failure>();
        }
    }

    fn eqe(&mut self) {
        let event = self.item.decode::<Eqe>(0).unwrap_or_default();
        match (event.kind, event.detail) {
            (EventKind::COMMAND, _) => self.layout::<CommandEqe>(),
            (EventKind::FATAL_WARNING, _) => self.layout::<WarningEqe>(),
            (EventKind::PORT_MANAGEMENT, Eqe::PORT_INFO) => self.layout::<PortInfoEqe>(),
            (EventKind::PORT_MANAGEMENT, Eqe::LANE_MAP) => self.layout::<LaneMapEqe>(),
            (EventKind::PORT_MANAGEMENT, _) => self.layout::<PortTableEqe>(),
            _ => self.layout::<Eqe>(),
        }
    }
}

impl Item<'_> {
    /// Visits each part, with its offset.
    pub(super) fn parts(&self, visit: &mut dyn FnMut(usize, Part)) {
        let mut parser = Parser {
            item: self,
            offset: 0,
            visit,
        };
        match (self.kind, self.family) {
            (Kind::Command | Kind::Answer, _) => parser.hcr(),
            (Kind::Send(service, opcode), _) => parser.send(service, opcode),
            (Kind::Receive, Family::Mthca) => {
                parser.layout::<mthca::Link>();
                parser.scatter_list(wqe::CONTROL_BYTES);
            }
            (Kind::Receive, Family::Mlx4) => parser.scatter_list(0),
            (Kind::SharedReceive, _) => {
                parser.layout::<SrqLink>();
                parser.scatter_list(wqe::CONTROL_BYTES);
            }
            (Kind::SendDoorbell, Family::Mthca) => parser.layout::<mthca::SendDoorbell>(),
            (Kind::SendDoorbell, Family::Mlx4) => parser.layout::<mlx4::SendDoorbell>(),
            (Kind::BlueFlame, _) => parser.send_head(),
            (Kind::ArmDoorbell, _) => parser.layout::<ArmDoorbell>(),
            (Kind::EqDoorbell, Family::Mlx4) => parser.layout::<mlx4::EqDoorbell>(),
            (Kind::EqDoorbell, Family::Mthca) => parser.layout::<ConsumerRecord>(),
            (Kind::EqArm, _) => parser.emit(Part::Bytes(size_of::<Word>())),
            (Kind::Record(kind), _) => parser.record(kind),
            (Kind::Cqe, _) => parser.cqe(),
            (Kind::Eqe, _) => parser.eqe(),
        }
    }
}
