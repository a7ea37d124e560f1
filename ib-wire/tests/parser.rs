//! The parser, on packets written out by the specification's header tables.

use uhca_ib_wire::header::Grh;
use uhca_ib_wire::packet::{Extension, Packet, PacketError, icrc, vcrc};
use uhca_ib_wire::transport::AethSyndrome;
use uhca_ib_wire::{Gid, Guid, Lid, Pkey, Psn, Qpn};
use zerocopy::IntoBytes;

const SOURCE: Gid = Gid::new(Gid::LINK_LOCAL_PREFIX, Guid(0x0002_c903_0000_0001));
const GROUP: Gid = Gid::new(0xff12_401b_ffff_0000, Guid(0xffff_ffff));
const ICRC: &[u8] = &[0xcc; 4];

type Header = (&'static [u8], Extension);

const DETH: Header = (
    b"\x80\x01\0\0\0\x12\x34\x56",
    Extension::Deth {
        qkey: 0x8001_0000,
        source: Qpn::new(0x12_3456),
    },
);
const RETH: Header = (
    b"\x01\x02\x03\x04\x05\x06\x07\x08\0\0\x0a\x0b\0\x01\0\0",
    Extension::Reth {
        address: 0x0102_0304_0506_0708,
        rkey: 0xa0b,
        bytes: 0x1_0000,
    },
);
const ATOMIC_ETH: Header = (
    b"\0\0\0\x01\0\0\0\x08\0\0\x0a\x0b\x02\0\0\0\0\0\0\x03\x04\0\0\0\0\0\0\x05",
    Extension::AtomicEth {
        address: 1 << 32 | 8,
        rkey: 0xa0b,
        operand: 2 << 56 | 3,
        expected: 4 << 56 | 5,
    },
);
const AETH: Header = (
    b"\x0c\x01\x02\x03",
    Extension::Aeth {
        syndrome: AethSyndrome::Ack,
        credits: Some(12),
        messages: 0x1_0203,
    },
);
const ATOMIC_ACK_ETH: Header = (
    b"\x09\0\0\0\0\0\0\x07",
    Extension::AtomicAckEth(9 << 56 | 7),
);
const WORD: Header = (b"\xde\xad\xbe\xef", Extension::ImmDtOrIeth(0xdead_beef));

/// The specification's table of opcodes: their headers, and whether they take a payload.
const OPCODES: &[(&[u8], &[Header], bool)] = &[
    (&[0x00, 0x01, 0x02, 0x04, 0x07, 0x08, 0x0e], &[], true),
    (&[0x20, 0x21, 0x22, 0x24, 0x27, 0x28], &[], true),
    (
        &[0x03, 0x05, 0x09, 0x16, 0x17, 0x23, 0x25, 0x29],
        &[WORD],
        true,
    ),
    (&[0x06, 0x0a, 0x26, 0x2a], &[RETH], true),
    (&[0x0b, 0x2b], &[RETH, WORD], true),
    (&[0x0c], &[RETH], false),
    (&[0x0d, 0x0f, 0x10], &[AETH], true),
    (&[0x11], &[AETH], false),
    (&[0x12], &[AETH, ATOMIC_ACK_ETH], false),
    (&[0x13, 0x14], &[ATOMIC_ETH], false),
    (&[0x64], &[DETH], true),
    (&[0x65], &[DETH, WORD], true),
];

/// On lane 15, with `rest` between the BTH and the room for the ICRC.
fn local(opcode: u8, rest: &[u8]) -> Vec<u8> {
    let [high, low] = (6 + rest.len() as u16 / 4).to_be_bytes();
    let lrh: &[u8] = &[0xf0, 0x52, 0x00, 0x07, high, low, 0x00, 0x03];
    let bth: &[u8] = &[opcode, 0x40, 0xff, 0xff, 0, 0, 0, 1, 0, 0xab, 0xcd, 0xef];
    [lrh, bth, rest, ICRC].concat()
}

/// Traffic class 0xab, flow label 0xcdef1 and hop limit 64, before 36 bytes.
fn grh() -> Vec<u8> {
    let first: &[u8] = &[0x6a, 0xbc, 0xde, 0xf1, 0x00, 0x24, 0x1b, 0x40];
    [first, &SOURCE.0, &GROUP.0].concat()
}

/// Solicited, with an immediate, and five bytes that three pad.
fn global() -> Vec<u8> {
    let lrh: &[u8] = &[0x00, 0x03, 0xc0, 0x00, 0x00, 0x15, 0x00, 0x03];
    let bth: &[u8] = &[0x65, 0xb0, 0x80, 0x01, 0, 0xff, 0xff, 0xff, 0x80, 0, 0, 9];
    [lrh, &grh(), bth, DETH.0, WORD.0, b"hello\0\0\0", ICRC].concat()
}

fn with_crcs(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.len() - ICRC.len());
    bytes.extend(icrc(&bytes).unwrap());
    bytes.extend(vcrc(&bytes));
    bytes
}

#[test]
fn a_local_packet_comes_apart() {
    let packet = Packet::parse_unsealed(&local(0x04, b"")).unwrap().envelope;
    assert_eq!((packet.vl, packet.sl, packet.grh), (15, 5, None));
    assert_eq!((packet.dlid, packet.slid), (Lid(7), Lid(3)));
    assert_eq!(
        (packet.solicited, packet.migrated, packet.ack_request),
        (false, true, false)
    );
    assert_eq!(packet.pkey, Pkey::DEFAULT);
    assert_eq!(packet.destination, Qpn::QP1);
    assert_eq!(packet.psn, Psn::new(0xab_cdef));
}

#[test]
fn a_global_packet_comes_apart() {
    let bytes = with_crcs(global());
    let whole = Packet::parse(&bytes).unwrap();
    let (packet, grh) = (whole.envelope, whole.envelope.grh.unwrap());
    assert_eq!((grh.source(), grh.destination()), (SOURCE, GROUP));
    assert_eq!(
        (packet.solicited, packet.migrated, packet.ack_request),
        (true, false, true)
    );
    assert_eq!(packet.pkey, Pkey(0x8001));
    assert_eq!((packet.destination.get(), packet.psn.get()), (0xff_ffff, 9));
    assert_eq!(whole.extensions, [Some(DETH.1), Some(WORD.1)]);
    assert_eq!(whole.payload, b"hello");
    assert_eq!(whole.seal(), bytes);
}

#[test]
fn a_grh_counts_everything_after_it() {
    let made = Grh::new(SOURCE, GROUP, 0xab, 0xc_def1, 64).before_datagram(5, true);
    assert_eq!(made.as_bytes(), grh());
}

#[test]
fn each_opcode_has_its_headers_and_no_other_is_taken() {
    for opcode in 0..=u8::MAX {
        let Some(&(_, headers, has_payload)) = OPCODES.iter().find(|row| row.0.contains(&opcode))
        else {
            let bytes = local(opcode, &[0; 32]);
            assert_eq!(
                Packet::parse_unsealed(&bytes),
                Err(PacketError::Opcode(opcode))
            );
            continue;
        };
        let (raw, expected): (Vec<&[u8]>, Vec<Extension>) = headers.iter().copied().unzip();
        let (raw, payload) = (raw.concat(), vec![0xa5; if has_payload { 4096 } else { 0 }]);
        let bytes = with_crcs(local(opcode, &[&raw[..], &payload].concat()));
        let packet = Packet::parse(&bytes).unwrap();
        assert!(
            packet.extensions.into_iter().flatten().eq(expected),
            "{opcode:#x}"
        );
        assert_eq!(packet.payload, payload);
        assert_eq!(packet.seal(), bytes);

        let long = local(opcode, &[&raw[..], &payload, b"more"].concat());
        assert_eq!(
            Packet::parse_unsealed(&long),
            Err(PacketError::Payload(payload.len() + 4))
        );
        for short in (0..raw.len())
            .step_by(4)
            .map(|len| local(opcode, &raw[..len]))
        {
            assert_eq!(Packet::parse_unsealed(&short), Err(PacketError::Truncated));
        }
    }
}

#[test]
fn each_syndrome_has_its_verdict() {
    let syndrome =
        |syndrome| match Packet::parse_unsealed(&local(0x11, &[syndrome, 0, 0, 0]))?.extensions {
            [
                Some(Extension::Aeth {
                    syndrome, credits, ..
                }),
                None,
            ] => Ok((syndrome, credits)),
            other => panic!("{other:?}"),
        };
    assert_eq!(syndrome(0x00), Ok((AethSyndrome::Ack, Some(0))));
    assert_eq!(syndrome(0x1f), Ok((AethSyndrome::Ack, None)));
    assert_eq!(syndrome(0x2e), Ok((AethSyndrome::RnrNak(14), None)));
    assert_eq!(syndrome(0x60), Ok((AethSyndrome::PsnSequenceError, None)));
    assert_eq!(syndrome(0x61), Ok((AethSyndrome::InvalidRequest, None)));
    assert_eq!(syndrome(0x62), Ok((AethSyndrome::AccessError, None)));
    assert_eq!(syndrome(0x63), Ok((AethSyndrome::OperationError, None)));
    assert_eq!(syndrome(0x40), Err(PacketError::Syndrome(0x40)));
    assert_eq!(syndrome(0x64), Err(PacketError::Syndrome(0x64)));
}

#[test]
fn a_wrong_header_is_named() {
    let length = |stated, actual| PacketError::Length { stated, actual };
    for (at, value, error) in [
        (0, 0x01, PacketError::Version),
        (1, 0x01, PacketError::NotTransport),
        (5, 0x16, length(88, 84)),
        (8, 0x4a, PacketError::Version),
        (13, 0x20, length(32, 36)),
        (14, 0x11, PacketError::NotTransport),
        (49, 0xb1, PacketError::Version),
    ] {
        let mut bytes = global();
        bytes[at] = value;
        assert_eq!(Packet::parse_unsealed(&bytes), Err(error), "byte {at}");
    }
    let mut only_padding = local(0x04, b"");
    only_padding[9] = 0x10;
    assert_eq!(
        Packet::parse_unsealed(&only_padding),
        Err(PacketError::Truncated)
    );
}

#[test]
fn each_crc_guards_its_part() {
    let sound = with_crcs(local(0x04, b"ping"));
    for bit in 0..sound.len() * 8 {
        let mut bytes = sound.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(Packet::parse(&bytes), Err(PacketError::Vcrc));
    }
    let after_a_switch_changes = |at: usize| {
        let mut bytes = sound[..sound.len() - 2].to_vec();
        bytes[at] ^= 0x10;
        bytes.extend(vcrc(&bytes));
        Packet::parse(&bytes).map(|packet| packet.envelope.vl)
    };
    assert_eq!(after_a_switch_changes(0), Ok(14));
    assert_eq!(after_a_switch_changes(20), Err(PacketError::Icrc));
}
