//! Firmware commands. The host's noise damages some of them on their way.

use std::ops::Range;

use uhca_fw_cmds::command::*;
use uhca_fw_cmds::context::{OptParamMask, Service};
use uhca_fw_cmds::hcr::{Control, Hcr, Opcode};
use uhca_fw_cmds::multicast::{GroupEntry, GroupHead, Member};
use uhca_fw_cmds::{Family, Layout, PAGE_BYTES};

use super::Harness;
use crate::host::{Host, INPUT, OUTPUT};
use crate::input::FuzzInput;
use crate::queues::{CQ, EQ, QP, REGION, SRQ, whole_memory};

/// The MGID of the group that the QP may join.
pub const GROUP: [u8; 16] = [0xff; 16];

// A MAD is built here from bytes, so that it can be what `ib-wire` would never make.
const MAD_BYTES: usize = 256;
const METHOD: usize = 3;
const SMP_DATA: Range<usize> = 64..128;
const GET: u8 = 1;
const SET: u8 = 2;
/// Subnet management by LID and by directed route, performance, and administration.
const CLASSES: [u8; 4] = [0x01, 0x81, 0x04, 0x03];
const ATTRIBUTES: [u64; 14] = [
    0x15, 0x01, 0x10, 0x11, 0x12, 0x14, 0x15, 0x16, 0x17, 0x18, 0x19, 0x1b, 0x1d, 0xff90,
];

/// A Get or Set of an attribute that an agent may know, mostly.
pub fn mad(fuzz: &FuzzInput) -> [u8; MAD_BYTES] {
    let mut bytes = [0; MAD_BYTES];
    let header: [&[u8]; 7] = [
        &[1, fuzz.pick(&CLASSES), 1, fuzz.pick(&[GET, SET])],
        // The status, the hop pointer and count, and the transaction.
        &[0, 0, 0, fuzz.pick(&[0, 0, 1, 2])],
        &[0; 8],
        &(fuzz.number(&ATTRIBUTES) as u16).to_be_bytes(),
        &[0; 2],
        &(fuzz.number(&[0, 0, 1, 2, 3]) as u32).to_be_bytes(),
        // The M_Key, and permissive LIDs at both ends of a directed route.
        &[0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff],
    ];
    let header = header.concat();
    bytes[..header.len()].copy_from_slice(&header);
    bytes[SMP_DATA.end..].fill(1);
    if fuzz.one_in(2) {
        fuzz.damage(&mut bytes);
    }
    bytes
}

impl Harness {
    /// Makes the QP afresh, on any transport, and takes it to ready-to-send.
    pub(super) fn make_qp(&mut self) {
        let (host, fuzz) = (&mut self.host, &self.fuzz);
        host.run::<ResetMthcaQp>(QP, &());
        let services = [
            Service::RC,
            Service::RC,
            Service::UC,
            Service::UD,
            Service::MLX,
        ];
        let service = fuzz.pick(&services);
        if [service, self.service].contains(&Service::MLX) {
            let first = if service == Service::MLX { QP } else { 0 };
            host.run::<ConfSpecialQp>(first, &());
            match host.family {
                Family::Mthca => host.run::<ConfGeneralQp>(first, &()),
                Family::Mlx4 => {}
            }
        }
        (self.service, self.sends, self.receives) = (service, 0, 0);

        let mut transition = host.transition(service);
        let context = &mut transition.context;
        (context.uses_srq, context.no_prefetch) = (fuzz.one_in(4), !fuzz.one_in(8));
        context.route.global = fuzz.one_in(8);
        (context.log_requester_depth, context.log_responder_depth) =
            fuzz.pick(&[(0, 0), (2, 0), (2, 2)]);
        context.send_psn = fuzz.pick(&[0, 0xff_fffd]);
        context.receive_psn = context.send_psn;
        host.connect_with(&transition);
    }

    pub(super) fn modify_qp(&mut self) {
        let (host, fuzz) = (&mut self.host, &self.fuzz);
        let mut transition = host.try_run::<QueryQp>(QP, &()).unwrap_or_default();
        transition.changes =
            OptParamMask::decode_for(host.family, &[(fuzz.number(&[0, 0xffff]) as u32).into()]);
        match fuzz.below(6) {
            0 => host.run::<Rts2Rts>(QP, &transition),
            1 => host.run::<Rts2Sqd>(QP | Rts2Sqd::NOTIFY, &transition),
            2 => host.run::<Sqd2Sqd>(QP, &transition),
            3 => host.run::<Sqd2Rts>(QP, &transition),
            4 => host.run::<Sqe2Rts>(QP, &transition),
            _ => host.run::<ToError>(QP, &transition),
        }
    }

    /// Changes something that the QP depends on.
    pub(super) fn change_queues(&mut self) {
        let (host, fuzz) = (&mut self.host, &self.fuzz);
        let resized = |host: &Host| {
            let mut context = host.cq_context();
            context.log_entries -= fuzz.pick(&[0, 1]);
            context
        };
        match fuzz.below(9) {
            0 => host.run::<ResizeMthcaCq>(CQ, &resized(host)),
            1 => host.run::<ResizeMlx4Cq>(CQ, &resized(host)),
            2 => {
                let mut context = host.cq_context();
                (context.moderation_count, context.moderation_micros) = (4, 50);
                host.run::<ModerateCq>(CQ, &context);
            }
            3 => host.run::<ArmSrq>(SRQ, &fuzz.number(&[1, 15])),
            4 => host.run::<MapEq>(EQ, &fuzz.number(&[u64::MAX])),
            5 => {
                host.run::<ResetMthcaQp>(QP, &());
                host.run::<Hw2SwCq>(CQ, &());
                host.run::<Hw2SwEq>(EQ, &());
                host.run::<Sw2HwEq>(EQ, &host.eq_context());
                host.run::<Sw2HwCq>(CQ, &host.cq_context());
                self.make_qp();
            }
            6 => host.run::<Hw2SwMpt>(REGION + fuzz.below(10) as u32, &()),
            7 => {
                let index = host.try_run::<MgidHash>(0, &Bytes(GROUP)).unwrap_or(0);
                let head = GroupHead {
                    mgid: GROUP,
                    next: fuzz.number(&[0]) as u32,
                    ..Default::default()
                };
                let entry = GroupEntry::new(host.family, head, &[Member::new(QP)]);
                host.run::<WriteMgm>(index as u32, &entry);
            }
            _ => self.make_keys(),
        }
    }

    /// A Get's answer is the likeliest input for a Set to accept.
    pub(super) fn mad_ifc(&mut self) {
        let (host, fuzz) = (&mut self.host, &self.fuzz);
        let port = fuzz.number(&[1, 1, 2]) as u32;
        if let Ok(Bytes(mut answer)) = host.try_run::<MadIfc>(port, &Bytes(mad(fuzz)))
            && fuzz.one_in(2)
        {
            answer[METHOD] = SET;
            fuzz.damage(&mut answer[SMP_DATA]);
            host.run::<MadIfc>(port, &Bytes(answer));
        }
    }

    /// Any opcode and variant, mostly on an object that exists, with a damaged context as input.
    pub(super) fn any_command(&mut self) {
        let (host, fuzz) = (&mut self.host, &self.fuzz);
        let mut mailbox = [0; PAGE_BYTES];
        match fuzz.below(5) {
            0 => host
                .try_run::<QueryQp>(QP, &())
                .unwrap_or_default()
                .pack(host.family, &mut mailbox),
            1 => host
                .try_run::<QuerySrq>(SRQ, &())
                .unwrap_or_default()
                .pack(host.family, &mut mailbox),
            2 => whole_memory().pack(host.family, &mut mailbox),
            3 => host.tables.pack(host.family, &mut mailbox),
            _ => 0,
        };
        fuzz.damage(&mut mailbox[..fuzz.pick(&[0x10, 0x40, 0x140])]);
        host.write(INPUT, &mailbox);
        let objects = [0, 1, 2, EQ, SRQ, CQ, CQ + 1, REGION, QP, QP].map(u64::from);
        host.call(Hcr {
            input: fuzz.number(&[INPUT]),
            modifier: fuzz.number(&objects) as u32,
            output: fuzz.number(&[OUTPUT]),
            control: Control {
                // The numbers in use lie on both sides of 0.
                opcode: Opcode((0xff6 + fuzz.below(0x80) as u16) & 0xfff),
                variant: fuzz.below(4) as u8,
                event: fuzz.one_in(2),
                ..Default::default()
            },
            ..Default::default()
        });
    }

    /// Shuts the card down and brings it up again, with no reset between.
    pub(super) fn restart(&mut self) {
        let host = &mut self.host;
        host.run::<CloseHca>(0, &());
        host.run::<UnmapIcm>(u32::MAX, &0);
        host.run::<UnmapIcmAux>(0, &());
        host.run::<UnmapFa>(0, &());
        host.prepare();
        self.make_keys();
        self.make_qp();
    }
}
