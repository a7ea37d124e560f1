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
pub(super) enum Piece {
    Layout(&'static Shape),
    /// So many bytes that have no layout here.
    Bytes(usize),
    /// So many bytes of a user's data, which are never shown.
    Payload(usize),
}

/// Goes through an item from its start. It visits only what lies wholly inside.
struct Walk<'a> {
    item: &'a Item<'a>,
    offset: usize,
    visit: &'a mut dyn FnMut(usize, Piece),
}

impl Walk<'_> {
    fn left(&self) -> usize {
        self.item.bytes.len().saturating_sub(self.offset)
    }

    fn step(&mut self, piece: Piece) {
        let len = match piece {
            Piece::Layout(shape) => shape.bytes,
            Piece::Bytes(len) | Piece::Payload(len) => len,
        };
        if (1..=self.left()).contains(&len) {
            (self.visit)(self.offset, piece);
        }
        self.offset += len;
    }

    fn take<L: Layout>(&mut self) -> Option<L> {
        let layout = self.item.decode(self.offset);
        self.step(Piece::Layout(L::SHAPE));
        layout
    }

    fn pass<L: Layout>(&mut self) {
        self.step(Piece::Layout(L::SHAPE));
    }

    fn call(&mut self) {
        let Some(call) = self.take::<Hcr>() else {
            return;
        };
        let Signature { input, output } = Signature::of(self.item.family, call.control);
        let is_answer = self.item.kind == Kind::Answer;
        match if is_answer { output } else { input } {
            Contents::Nothing | Contents::Immediate => {}
            Contents::Layout(shape) => self.step(Piece::Layout(shape)),
            Contents::Bytes(len) => self.step(Piece::Bytes(len)),
            Contents::Group => {
                self.pass::<GroupHead>();
                while self.take().is_some_and(|member: Member| member.qpn != 0) {}
            }
            Contents::MapList => (0..call.modifier)
                .take(self.left() / MapEntry::BYTES)
                .for_each(|_| self.pass::<MapEntry>()),
        }
    }

    fn send_head(&mut self) {
        if self.item.family == Family::Mthca {
            return self.pass::<mthca::Link>();
        }
        self.pass::<mlx4::Ownership>();
        self.pass::<mlx4::Extent>();
    }

    fn send(&mut self, service: Service, opcode: SendOpcode) {
        self.send_head();
        match service {
            Service::MLX => self.pass::<MlxFlags>(),
            _ => self.pass::<SendFlags>(),
        }
        if service == Service::UD {
            self.pass::<DatagramSegment>();
        }
        match opcode {
            SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE | SendOpcode::SEND_INVALIDATE => {}
            SendOpcode::WRITE | SendOpcode::WRITE_IMMEDIATE | SendOpcode::READ => {
                self.pass::<RemoteSegment>();
            }
            SendOpcode::COMPARE_SWAP | SendOpcode::FETCH_ADD => {
                self.pass::<RemoteSegment>();
                self.pass::<AtomicSegment>();
            }
            SendOpcode::BIND => self.pass::<mlx4::BindSegment>(),
            SendOpcode::INVALIDATE => self.pass::<mlx4::InvalidateSegment>(),
            _ => self.step(Piece::Payload(self.left())),
        }
        while let Some(header) = self.item.decode::<InlineHeader>(self.offset) {
            if !header.inline {
                self.pass::<DataSegment>();
                continue;
            }
            self.pass::<InlineHeader>();
            let len = self.left().min(header.bytes as usize);
            // On the MLX transport these are the packet's headers. Padding may be old payload.
            if service == Service::MLX {
                self.step(Piece::Bytes(len));
            } else {
                self.step(Piece::Payload(len));
            }
            let padding = self.offset.next_multiple_of(UNIT_BYTES) - self.offset;
            self.step(Piece::Payload(padding.min(self.left())));
        }
    }

    fn scatter_list(&mut self, offset: usize) {
        self.offset = offset;
        let goes_on = |segment: DataSegment| segment.lkey != DataSegment::END.lkey;
        while self.take().is_some_and(goes_on) {}
    }

    fn record(&mut self, kind: RecordKind) {
        match (kind, self.item.family) {
            (RecordKind::CQ_ARM, Family::Mlx4) => self.pass::<mlx4::ArmRecord>(),
            (RecordKind::CQ_ARM | RecordKind::CQ_CONSUMER, _) => self.pass::<ConsumerRecord>(),
            _ => self.pass::<PostedRecord>(),
        }
        self.pass::<mthca::RecordTag>();
    }

    fn cqe(&mut self) {
        let outcome = self.take::<Cqe>().map(|cqe| cqe.outcome(self.item.family));
        if let Some(Outcome::Failed { .. }) = outcome {
            self.offset = 0;
            self.pass::<Failure>();
        }
    }

    fn eqe(&mut self) {
        let event = self.item.decode::<Eqe>(0).unwrap_or_default();
        match (event.kind, event.detail) {
            (EventKind::COMMAND, _) => self.pass::<CommandEqe>(),
            (EventKind::FATAL_WARNING, _) => self.pass::<WarningEqe>(),
            (EventKind::PORT_MANAGEMENT, Eqe::PORT_INFO) => self.pass::<PortInfoEqe>(),
            (EventKind::PORT_MANAGEMENT, Eqe::LANE_MAP) => self.pass::<LaneMapEqe>(),
            (EventKind::PORT_MANAGEMENT, _) => self.pass::<PortTableEqe>(),
            _ => self.pass::<Eqe>(),
        }
    }
}

impl Item<'_> {
    /// Visits each piece, with its offset.
    pub(super) fn pieces(&self, visit: &mut dyn FnMut(usize, Piece)) {
        let mut walk = Walk {
            item: self,
            offset: 0,
            visit,
        };
        match (self.kind, self.family) {
            (Kind::Command | Kind::Answer, _) => walk.call(),
            (Kind::Send(service, opcode), _) => walk.send(service, opcode),
            (Kind::Receive, family) => {
                if family == Family::Mthca {
                    walk.pass::<mthca::Link>();
                }
                walk.scatter_list(wqe::receive_header_bytes(family));
            }
            (Kind::SharedReceive, _) => {
                walk.pass::<SrqLink>();
                walk.scatter_list(wqe::CONTROL_BYTES);
            }
            (Kind::SendDoorbell, Family::Mthca) => walk.pass::<mthca::SendDoorbell>(),
            (Kind::SendDoorbell, Family::Mlx4) => walk.pass::<mlx4::SendDoorbell>(),
            (Kind::BlueFlame, _) => walk.send_head(),
            (Kind::ArmDoorbell, _) => walk.pass::<ArmDoorbell>(),
            (Kind::EqDoorbell, Family::Mlx4) => walk.pass::<mlx4::EqDoorbell>(),
            (Kind::EqDoorbell, Family::Mthca) => walk.pass::<ConsumerRecord>(),
            (Kind::EqArm, _) => walk.step(Piece::Bytes(size_of::<Word>())),
            (Kind::Record(kind), _) => walk.record(kind),
            (Kind::Cqe, _) => walk.cqe(),
            (Kind::Eqe, _) => walk.eqe(),
        }
    }
}
