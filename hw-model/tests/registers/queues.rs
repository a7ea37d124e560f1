//! One queue of each kind on a running card, with the QP connected to itself.

use uhca_fw_cmds::command::*;
use uhca_fw_cmds::context::*;
use uhca_fw_cmds::cqe::{Arrival, Cqe, ENTRY_BYTES, Outcome, Owner};
use uhca_fw_cmds::eqe::EventKind;
use uhca_fw_cmds::icm::InitHca;
use uhca_fw_cmds::mthca::{self, Link, RecordKind, RecordTag};
use uhca_fw_cmds::port::PortStart;
use uhca_fw_cmds::wqe::{self, DataSegment, PostedRecord, SendFlags, SendOpcode, SrqLink};
use uhca_fw_cmds::{Family, Layout, PAGE_BYTES, mlx4, pci};
use uhca_ib_wire::mad::{Mad, PortInfo, PortState};
use uhca_ib_wire::{Gid, Mtu};
use zerocopy::{FromZeros, IntoBytes, transmute};

use crate::host::{DATA, Host, RINGS, behind, hosts, present, seeded_hosts};

// Numbers that no card reserves.
pub const PD: u32 = 8;
pub const UAR: u32 = 128;
pub const EQ: u32 = 28;
pub const CQ: u32 = 128;
pub const SRQ: u32 = 64;
pub const QP: u32 = 1024;
/// The region over all memory. Those of the rings follow it.
pub const REGION: u32 = 512;
pub const KEY: u32 = Mpt::request_key(REGION);
/// What the host gives its first port.
pub const LID: u16 = 2;

const LOG_ENTRIES: u8 = 4;
pub const ENTRIES: u32 = 1 << LOG_ENTRIES;
const LOG_STRIDE: u8 = 3;
pub const STRIDE: usize = wqe::UNIT_BYTES << LOG_STRIDE;
const QUEUE_BYTES: u64 = ENTRIES as u64 * STRIDE as u64;

/// Each has a page, and a region over it.
#[derive(Clone, Copy)]
pub enum Ring {
    Events,
    Completions,
    Work,
    Shared,
}

impl Ring {
    pub const ALL: [Self; 4] = [Self::Events, Self::Completions, Self::Work, Self::Shared];

    pub fn address(self) -> u64 {
        RINGS + self as u64 * PAGE_BYTES as u64
    }

    pub fn region(self) -> u32 {
        REGION + 1 + self as u32
    }

    fn lkey(self) -> u32 {
        Mpt::request_key(self.region())
    }

    pub fn pages(self) -> PageTable {
        PageTable {
            translation: PAGE_BYTES as u64 + self as u64 * mthca::MTT_SEGMENT_BYTES,
            ..Default::default()
        }
    }
}

pub fn whole_memory() -> Mpt {
    let mut mpt = Mpt {
        region: true,
        physical: true,
        key: REGION,
        pd: PD,
        length: u64::MAX,
        ..Default::default()
    };
    let rights = &mut mpt.rights;
    (rights.local_read, rights.local_write) = (true, true);
    (rights.remote_read, rights.remote_write, rights.atomic) = (true, true, true);
    mpt
}

pub fn data(address: u64, bytes: u32) -> DataSegment {
    DataSegment {
        bytes,
        lkey: KEY,
        address,
        ..Default::default()
    }
}

/// mthca's link to the WQE at `offset` in its region.
pub fn link(offset: u64, units: u8) -> Link {
    Link {
        next: offset as u32 / Link::OFFSET_UNIT,
        units,
        ..Default::default()
    }
}

/// The first word of an mlx4 send WQE.
pub fn ownership(odd_lap: bool, opcode: SendOpcode) -> mlx4::Ownership {
    mlx4::Ownership {
        odd_lap,
        opcode,
        ..Default::default()
    }
}

/// The second word of an mlx4 send WQE.
pub fn extent(units: u8) -> mlx4::Extent {
    mlx4::Extent {
        units,
        ..Default::default()
    }
}

fn record_index(kind: RecordKind) -> u32 {
    u32::from(kind.0) + if kind.grows_upwards() { 0 } else { 500 }
}

impl Host {
    /// The bus address of the record of this kind.
    pub fn record(&self, kind: RecordKind) -> u64 {
        match (self.family, kind) {
            (Family::Mlx4, RecordKind::CQ_ARM) => self.record(RecordKind::CQ_CONSUMER) + 4,
            _ => behind(self.tables.records(UAR).entry(record_index(kind))),
        }
    }

    /// Clears a record and gives it to `queue`. Returns what a context calls it.
    fn give_record(&self, kind: RecordKind, queue: u32) -> u64 {
        let tag = RecordTag {
            queue,
            kind,
            ..Default::default()
        };
        self.write(self.record(kind), &[0; 4]);
        self.store(self.record(kind) + 4, tag);
        match self.family {
            Family::Mthca => record_index(kind).into(),
            Family::Mlx4 => self.record(kind),
        }
    }

    pub fn set_count(&self, kind: RecordKind, count: u32) {
        let count = count as u16;
        self.store(
            self.record(kind),
            PostedRecord {
                count,
                ..Default::default()
            },
        );
    }

    /// The bus address of a ring's MTT entry.
    pub fn mtt_entry(&self, ring: Ring) -> u64 {
        behind(self.tables.mtt_base * InitHca::BASE_UNIT + ring.pages().translation)
    }

    pub fn make_regions(&mut self) {
        self.run::<Sw2HwMpt>(REGION, &whole_memory());
        for ring in Ring::ALL {
            self.store(self.mtt_entry(ring), present(ring.address()));
            self.run::<Sw2HwMpt>(ring.region(), &self.region_over(ring));
        }
    }

    pub fn region_over(&self, ring: Ring) -> Mpt {
        let table = match self.family {
            Family::Mthca => self.tables.mtt_base * InitHca::BASE_UNIT,
            Family::Mlx4 => 0,
        };
        Mpt {
            physical: false,
            key: ring.region(),
            length: PAGE_BYTES as u64,
            translation: table + ring.pages().translation,
            log_page: uhca_fw_cmds::LOG_PAGE_BYTES - Mpt::page_bias(self.family),
            ..whole_memory()
        }
    }

    fn empty(&self, ring: Ring) {
        let [owner] = Owner::EMPTY.encode();
        self.write(ring.address(), [owner; PAGE_BYTES / 4].as_bytes());
    }

    pub fn eq_context(&self) -> EqContext {
        self.empty(Ring::Events);
        EqContext {
            translated: true,
            state: EqContext::ARMED,
            log_entries: LOG_ENTRIES,
            interrupt: EqContext::vector_bias(self.family),
            pd: PD,
            lkey: Ring::Events.lkey(),
            pages: Ring::Events.pages(),
            ..Default::default()
        }
    }

    pub fn cq_context(&self) -> CqContext {
        self.empty(Ring::Completions);
        CqContext {
            translated: true,
            log_entries: 7,
            uar: UAR,
            eq: EQ as u16,
            pd: PD,
            lkey: Ring::Completions.lkey(),
            pages: Ring::Completions.pages(),
            number: CQ,
            consumer_record: self.give_record(RecordKind::CQ_CONSUMER, CQ),
            arm_record: self.give_record(RecordKind::CQ_ARM, CQ),
            ..Default::default()
        }
    }

    /// With every receive but one posted.
    pub fn srq_context(&self) -> SrqContext {
        for slot in 0..ENTRIES {
            let wqe = Ring::Shared.address() + u64::from(slot) * STRIDE as u64;
            self.store(
                wqe,
                SrqLink::to(self.family, (slot + 1) % ENTRIES, STRIDE as u32),
            );
            self.store(wqe + 16, data(DATA, 4096));
            self.store(wqe + 32, DataSegment::END);
        }
        let record = self.give_record(RecordKind::SRQ, SRQ);
        self.set_count(RecordKind::SRQ, ENTRIES - 1);
        SrqContext {
            log_entries: LOG_ENTRIES,
            log_stride: LOG_STRIDE,
            number: SRQ,
            lkey: Ring::Shared.lkey(),
            pages: Ring::Shared.pages(),
            record,
            uar: UAR,
            pd: PD,
            ..Default::default()
        }
    }

    /// The bus address of send request number `count`.
    pub fn send_wqe(&self, count: u32) -> u64 {
        let start = match self.family {
            Family::Mthca => QUEUE_BYTES,
            Family::Mlx4 => 0,
        };
        Ring::Work.address() + start + u64::from(count % ENTRIES) * STRIDE as u64
    }

    pub fn receive_wqe(&self, count: u32) -> u64 {
        self.send_wqe(count) ^ QUEUE_BYTES
    }

    /// Empties the QP's rings, and returns what each of its transitions takes.
    pub fn transition(&self, service: Service) -> QpTransition {
        for count in 0..ENTRIES {
            let next = u64::from((count + 1) % ENTRIES) * STRIDE as u64;
            self.store(self.receive_wqe(count), link(next, 3));
            self.store(self.send_wqe(count), ownership(true, SendOpcode::default()));
        }
        let all = Operations {
            read: true,
            write: true,
            atomic: true,
            ..Default::default()
        };
        let context = QpContext {
            service,
            pd: PD,
            mtu: Mtu::B1024.code(),
            log_message_bytes: 30,
            log_receive_entries: LOG_ENTRIES,
            log_receive_stride: LOG_STRIDE,
            log_send_entries: LOG_ENTRIES,
            log_send_stride: LOG_STRIDE,
            no_prefetch: true,
            uar: UAR,
            number: QP,
            peer: QP,
            port: 1,
            route: AddressPath {
                dlid: LID,
                ..Default::default()
            },
            timeout: 4,
            retries: 2,
            rnr_retries: 2,
            rnr_delay: 1,
            lkey: Ring::Work.lkey(),
            pages: Ring::Work.pages(),
            may_request: all,
            serves: all,
            send_cq: CQ,
            receive_cq: CQ,
            srq: SRQ,
            send_offset: QUEUE_BYTES as u32,
            send_record: self.give_record(RecordKind::SEND, QP),
            receive_record: self.give_record(RecordKind::RECEIVE, QP),
            responder_entries: (self.tables.responder_base * InitHca::BASE_UNIT) as u32,
            ..Default::default()
        };
        QpTransition {
            context,
            ..Default::default()
        }
    }

    /// From reset to where only the QP is missing.
    pub fn prepare(&mut self) {
        self.start();
        self.make_regions();
        self.run::<Sw2HwEq>(EQ, &self.eq_context());
        self.run::<Sw2HwCq>(CQ, &self.cq_context());
        self.run::<Sw2HwSrq>(SRQ, &self.srq_context());
        // mlx4 takes no mailbox, and ignores this one.
        let max_mtu = Mtu::B2048.code();
        self.run::<InitIb>(
            1,
            &PortStart {
                max_mtu,
                ..Default::default()
            },
        );
        self.activate();
        self.run::<MapEq>(EQ, &EventKind::COMMAND.mask());
    }

    /// Is its own SM, which is enough for a port that talks to itself.
    pub fn activate(&mut self) {
        for state in [PortState::Armed, PortState::Active] {
            let mut info = PortInfo::new_zeroed();
            info.lid.set(LID);
            info.gid_prefix.set(Gid::LINK_LOCAL_PREFIX);
            info.set_mtu(Mtu::B2048.code());
            info.set_state(state as u8);
            self.run::<MadIfc>(1, &Bytes(transmute!(Mad::set(0, &info))));
        }
    }

    pub fn connect_with(&mut self, transition: &QpTransition) {
        self.run::<Rst2Init>(QP, transition);
        self.run::<Init2Rtr>(QP, transition);
        self.run::<Rtr2Rts>(QP, transition);
    }

    /// From reset to a QP that is ready to send.
    pub fn connect(&mut self) {
        self.prepare();
        self.connect_with(&self.transition(Service::RC));
    }

    pub fn post_receive(&self, count: u32, segment: DataSegment) {
        let list = self.receive_wqe(count) + wqe::receive_header_bytes(self.family) as u64;
        self.store(list, segment);
        self.store(list + DataSegment::BYTES as u64, DataSegment::END);
        self.set_count(RecordKind::RECEIVE, count + 1);
    }

    pub fn doorbell(&self, uar: u32, offset: usize, layout: impl Layout) {
        let offset = uar as usize * PAGE_BYTES + offset;
        let words = layout.encode_for(self.family);
        self.slot
            .write_bar(pci::DOORBELL_BAR, offset as u64, words.as_bytes());
    }

    /// Tells the card of the QP's send request number `count`.
    pub fn ring(&self, uar: u32, count: u32, opcode: SendOpcode, units: u8) {
        let (qpn, first) = (QP, count as u16);
        match self.family {
            Family::Mthca => {
                let doorbell = mthca::SendDoorbell {
                    count: 1,
                    first,
                    opcode,
                    qpn,
                    units,
                    ..Default::default()
                };
                self.doorbell(uar, mthca::SEND_DOORBELL_OFFSET, doorbell);
            }
            Family::Mlx4 => {
                let doorbell = mlx4::SendDoorbell {
                    qpn,
                    ..Default::default()
                };
                self.doorbell(uar, mlx4::SEND_DOORBELL_OFFSET, doorbell);
            }
        }
    }

    /// Describes mthca's send request number `count` in the WQE before it.
    pub fn link_send(&self, count: u32, opcode: SendOpcode, units: u8, rung: bool) {
        let mut link = link(self.send_wqe(count) - Ring::Work.address(), units);
        (link.opcode, link.rung) = (opcode, rung);
        self.store(self.send_wqe(count + ENTRIES - 1), link);
    }

    /// Posts signalled request number `count`, with `segments` after its control segment.
    pub fn post(&self, count: u32, opcode: SendOpcode, segments: &[u8]) {
        let flags = SendFlags {
            completion: SendFlags::SIGNALLED,
            ..Default::default()
        };
        self.post_with(count, opcode, flags, segments);
    }

    /// The same, with `flags` as the second half of the control segment.
    pub fn post_with(&self, count: u32, opcode: SendOpcode, flags: impl Layout, segments: &[u8]) {
        let (wqe, units) = (
            self.send_wqe(count),
            1 + segments.len().div_ceil(wqe::UNIT_BYTES) as u8,
        );
        self.write(wqe + wqe::CONTROL_BYTES as u64, segments);
        self.store(wqe + 8, flags);
        match self.family {
            Family::Mthca => {
                self.link_send(count, opcode, units, true);
                self.set_count(RecordKind::SEND, count + 1);
            }
            Family::Mlx4 => {
                let odd_lap = count & ENTRIES != 0;
                self.store(wqe + 4, extent(units));
                self.store(wqe, ownership(odd_lap, opcode));
            }
        }
        self.ring(UAR, count, opcode, units);
    }

    /// Sends the first five bytes of the data area to the next five.
    pub fn send_to_self(&self) {
        self.post_receive(0, data(DATA + 5, 5));
        self.post(0, SendOpcode::SEND, data(DATA, 5).encode().as_bytes());
    }

    pub fn outcome(&self, index: u64) -> Outcome {
        let bytes: [u8; ENTRY_BYTES] =
            self.read(Ring::Completions.address() + index * ENTRY_BYTES as u64);
        Cqe::decode_for(self.family, &transmute!(bytes)).outcome(self.family)
    }
}

/// The other tests depart from this run, so any rule that they break is broken by the departure.
#[test]
fn a_host_that_keeps_the_rules_moves_data() {
    for mut host in hosts().chain(seeded_hosts()) {
        host.connect();
        host.write(DATA, b"hello");
        host.send_to_self();
        host.settle();
        assert_eq!(&host.read(DATA), b"hellohello\0");
        assert_eq!(host.outcome(0), Outcome::Received(Arrival::Send));
        assert_eq!(host.outcome(1), Outcome::Sent(SendOpcode::SEND));
        host.assert_broke_no_rule();
    }
}
