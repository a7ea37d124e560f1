//! Work requests: sound ones, of which some are then damaged.

use uhca_fw_cmds::context::{AddressPath, Service};
use uhca_fw_cmds::mlx4::{BLOCK_BYTES, BindSegment, InvalidateSegment};
use uhca_fw_cmds::wqe::{
    self, DataSegment, DatagramSegment, InlineHeader, MlxFlags, RemoteSegment, SendFlags,
    SendOpcode,
};
use uhca_fw_cmds::{Family, Layout, PAGE_BYTES, pci};
use uhca_ib_wire::header::Grh;
use uhca_ib_wire::packet::{Action, Envelope, Extension, Transport, VCRC_BYTES};
use uhca_ib_wire::{Gid, Lid, Pkey, Qpn};
use zerocopy::IntoBytes;

use super::Harness;
use super::commands::{GROUP, mad};
use super::keys::{PAGED_BYTES, PAGED_KEY, WINDOW_KEY};
use crate::host::DATA;
use crate::queues::{KEY, LID, PD, QP, Ring, STRIDE, UAR, data, extent, ownership};

/// UD has the first two, and UC the first six.
const OPCODES: [SendOpcode; 10] = [
    SendOpcode::SEND,
    SendOpcode::SEND_IMMEDIATE,
    SendOpcode::WRITE,
    SendOpcode::WRITE_IMMEDIATE,
    SendOpcode::BIND,
    SendOpcode::INVALIDATE,
    SendOpcode::READ,
    SendOpcode::COMPARE_SWAP,
    SendOpcode::FETCH_ADD,
    SendOpcode::SEND_INVALIDATE,
];

impl Harness {
    pub(super) fn post_receive(&mut self) {
        let bytes = self.fuzz.pick(&[1 << 20, 1 << 20, 4096, 64]);
        self.host.post_receive(self.receives, self.local(bytes));
        self.receives += 1;
    }

    pub(super) fn post_request(&mut self) {
        let fuzz = &self.fuzz;
        let offered = match self.service {
            Service::RC => OPCODES.len(),
            Service::UC => 6,
            _ => 2,
        };
        // Sends, writes and reads come up most, as the others often end the QP.
        let mut opcode = OPCODES[fuzz.pick(&[0, 0, 1, 2, 2, 3, 6, 6, 7, 8, 4, 5, 9]) % offered];
        let (mut flags, mut segments) = match self.service {
            Service::MLX => self.packet(),
            _ => (self.flags(), self.segments(opcode)),
        };
        match fuzz.below(32) {
            ..26 => {}
            26 => fuzz.damage(&mut flags),
            27..30 => fuzz.damage(&mut segments),
            30 => opcode = SendOpcode(fuzz.below(32) as u8),
            _ => segments.resize(fuzz.below(STRIDE - wqe::CONTROL_BYTES), fuzz.byte()),
        }
        match self.host.family {
            Family::Mlx4 if fuzz.one_in(8) => self.write_blueflame(opcode, &flags, &segments),
            Family::Mthca | Family::Mlx4 => {}
        }
        // The doorbell waits until our flags have replaced the host's.
        let host = &self.host;
        host.slot.hold();
        host.post(self.sends, opcode, &segments);
        host.write(
            host.send_wqe(self.sends) + (wqe::CONTROL_BYTES - flags.len()) as u64,
            &flags,
        );
        host.slot.release();
        self.sends += 1;
    }

    /// Writes a copy of the next request to the BlueFlame register.
    fn write_blueflame(&self, opcode: SendOpcode, flags: &[u8], segments: &[u8]) {
        let mut first = ownership(false, opcode);
        let mut second = extent(1 + segments.len().div_ceil(wqe::UNIT_BYTES) as u8);
        (first.count, second.qpn) = (self.sends as u16, QP);
        let mut copy = [
            self.encode(first),
            self.encode(second),
            flags.into(),
            segments.into(),
        ]
        .concat();
        copy.resize(copy.len().next_multiple_of(BLOCK_BYTES), 0);
        let slot = &self.host.slot;
        let page = UAR + slot.spec().limits.uar_pages();
        slot.write_bar(
            pci::DOORBELL_BAR,
            u64::from(page) * PAGE_BYTES as u64,
            &copy,
        );
    }

    fn flags(&self) -> Vec<u8> {
        self.encode(SendFlags {
            completion: self
                .fuzz
                .pick(&[SendFlags::SIGNALLED, SendFlags::SIGNALLED, 0]),
            solicited: self.fuzz.one_in(4),
            ordinary: true,
            // Also the key that a send closes.
            immediate: WINDOW_KEY,
            ..Default::default()
        })
    }

    /// What follows the control segment.
    fn segments(&self, opcode: SendOpcode) -> Vec<u8> {
        let fuzz = &self.fuzz;
        let remote = || {
            // A write into its own ring lets the card change the requests that it has yet to read.
            let address = fuzz.pick(&[DATA, DATA, DATA + 8, Ring::Work.address()]);
            let rkey = fuzz.pick(&[KEY, KEY, KEY, KEY, KEY, PAGED_KEY, PAGED_KEY, WINDOW_KEY]);
            self.encode(RemoteSegment {
                address,
                rkey,
                ..Default::default()
            })
        };
        match (self.service, opcode) {
            (Service::UD, _) => {
                let dlid = fuzz.number(&[LID, LID, LID, 0xc000].map(u64::from)) as u16;
                let to_group = Lid(dlid) > Lid::LAST_UNICAST;
                let route = AddressPath {
                    dlid,
                    global: to_group || fuzz.one_in(4),
                    dgid: GROUP,
                    ..Default::default()
                };
                let address = DatagramSegment {
                    port: 1,
                    pd: PD,
                    route,
                    destination: if to_group { 0xff_ffff } else { QP },
                    ..Default::default()
                };
                [self.encode(address), self.payload(500)].concat()
            }
            (_, SendOpcode::BIND) => self.encode(BindSegment {
                type_2: true,
                remote_read: true,
                remote_write: true,
                rkey: WINDOW_KEY,
                lkey: PAGED_KEY,
                address: DATA,
                bytes: PAGED_BYTES,
                ..Default::default()
            }),
            (_, SendOpcode::INVALIDATE) => self.encode(InvalidateSegment {
                key: WINDOW_KEY,
                ..Default::default()
            }),
            (_, SendOpcode::COMPARE_SWAP | SendOpcode::FETCH_ADD) => {
                [remote(), vec![fuzz.byte(); 16], self.encode(data(DATA, 8))].concat()
            }
            (_, SendOpcode::READ) => {
                [remote(), self.encode(self.local(self.length(5000)))].concat()
            }
            (_, SendOpcode::WRITE | SendOpcode::WRITE_IMMEDIATE) => {
                [remote(), self.payload(5000)].concat()
            }
            _ => self.payload(5000),
        }
    }

    fn local(&self, bytes: u32) -> DataSegment {
        let lkey = self.fuzz.pick(&[KEY, PAGED_KEY]);
        DataSegment {
            lkey,
            ..data(DATA, bytes)
        }
    }

    fn length(&self, usual: usize) -> u32 {
        let several_bursts = self.fuzz.one_in(32);
        (self.fuzz.below(usual) << if several_bursts { 6 } else { 0 }) as u32
    }

    /// Up to two segments, each inline or not.
    fn payload(&self, usual: usize) -> Vec<u8> {
        let segment = |_| {
            if self.fuzz.one_in(4) {
                let bytes = self.fuzz.below(13) as u32;
                let header = InlineHeader {
                    inline: true,
                    bytes,
                    ..Default::default()
                };
                [self.encode(header), vec![0xa5; 12]].concat()
            } else {
                self.encode(self.local(self.length(usual)))
            }
        };
        (0..self.fuzz.pick(&[1, 2, 0])).flat_map(segment).collect()
    }

    /// The flags and the segment of a MAD with its headers, for the MLX transport.
    fn packet(&self) -> (Vec<u8>, Vec<u8>) {
        let fuzz = &self.fuzz;
        let mut envelope = Envelope::default();
        let lid = || Lid(fuzz.number(&[LID, Lid::PERMISSIVE.0, 1].map(u64::from)) as u16);
        (envelope.dlid, envelope.slid, envelope.pkey) = (lid(), lid(), Pkey::DEFAULT);
        (envelope.vl, envelope.destination) = fuzz.pick(&[(15, Qpn::QP0), (0, Qpn::QP1)]);
        envelope.grh = fuzz
            .one_in(8)
            .then(|| Grh::new(Gid::default(), Gid::default(), 0, 0, 0));
        envelope.opcode = Transport::Ud.opcode(Action::SendOnly);
        let sender = Extension::Deth {
            qkey: 0,
            source: envelope.destination,
        };
        let mut bytes = envelope.seal([sender], &mad(fuzz));
        bytes.truncate(bytes.len() - VCRC_BYTES);
        if fuzz.one_in(4) {
            fuzz.damage(&mut bytes[..64]);
        }
        self.host.write(DATA, &bytes);
        let flags = MlxFlags {
            management_lane: envelope.vl != 0,
            permissive: envelope.slid == Lid::PERMISSIVE,
            dlid: envelope.dlid.0,
            ..Default::default()
        };
        (
            self.encode(flags),
            self.encode(data(DATA, bytes.len() as u32)),
        )
    }

    fn encode(&self, segment: impl Layout) -> Vec<u8> {
        segment.encode_for(self.host.family).as_bytes().into()
    }
}
