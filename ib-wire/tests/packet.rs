//! Whole packets. The ICRCs here are zlib's, and the VCRCs a bit-by-bit division's.

use pcap_file::pcap::PcapReader;
use uhca_ib_wire::header::Grh;
use uhca_ib_wire::packet::{Action, Envelope, Extension, Packet, Transport, icrc};
use uhca_ib_wire::{Gid, Lid, Pkey, Psn, Qpn};

const TRANSPORT: &[u8] = b"\x64\x40\xff\xff\0\0\0\x05\0\xab\xcd\xef\x80\x01\0\0\0\x12\x34\x56ping";

fn ping(grh: Option<Grh>, migrated: bool) -> Vec<u8> {
    let mut packet = Envelope::default();
    (packet.sl, packet.dlid, packet.slid, packet.grh) = (5, Lid(7), Lid(3), grh);
    (packet.opcode, packet.migrated) = (Transport::Ud.opcode(Action::SendOnly), migrated);
    (packet.pkey, packet.destination, packet.psn) =
        (Pkey(0xffff), Qpn::new(5), Psn::new(0xab_cdef));
    let (qkey, source) = (0x8001_0000, Qpn::new(0x12_3456));
    packet.seal([Extension::Deth { qkey, source }], b"ping")
}

#[test]
fn a_local_packet_is_sealed() {
    let (lrh, crcs) = (b"\0\x52\0\x07\0\x09\0\x03", b"\xad\x78\xd3\x19\xed\x60");
    assert_eq!(ping(None, true), [lrh, TRANSPORT, crcs].concat());
}

#[test]
fn a_global_packet_is_sealed() {
    let grh = Grh::new(Gid([1; 16]), Gid([2; 16]), 0xab, 0xc_def1, 64);
    let headers = b"\0\x53\0\x07\0\x13\0\x03\x6a\xbc\xde\xf1\0\x1c\x1b\x40";
    let crcs = b"\x48\xad\x7a\x24\x0c\x99";
    assert_eq!(
        ping(Some(grh), true),
        [&headers[..], &[1; 16], &[2; 16], TRANSPORT, crcs].concat()
    );
}

#[test]
fn what_is_sealed_is_parsed() {
    let grh = Grh::new(Gid([1; 16]), Gid([2; 16]), 0xab, 0xc_def1, 64);
    for (grh, migrated) in [(None, true), (None, false), (Some(grh), true)] {
        let bytes = ping(grh, migrated);
        let packet = Packet::parse(&bytes).unwrap();
        assert_eq!(
            (packet.envelope.migrated, packet.payload),
            (migrated, &b"ping"[..])
        );
        assert_eq!(packet.seal(), bytes);
    }
}

#[test]
fn there_is_no_icrc_without_whole_headers() {
    let packet = ping(Some(Grh::new(Gid([1; 16]), Gid([2; 16]), 0, 0, 0)), true);
    assert!((0..packet.len()).all(|len| icrc(&packet[..len]).is_some() == (len >= 8 + 40 + 12)));
}

#[test]
#[ignore = "needs UHCA_CAPTURE, the path of a real link's capture in ERF records"]
fn every_frame_of_a_real_capture_is_parsed_and_made_again() {
    let file = std::fs::File::open(std::env::var_os("UHCA_CAPTURE").unwrap()).unwrap();
    let mut reader = PcapReader::new(file).unwrap();
    let mut frames = std::collections::BTreeMap::new();
    while let Some(record) = reader.next_raw_packet() {
        let record = record.unwrap().data;
        let bytes = &record[16..][..u16::from_be_bytes([record[14], record[15]]).into()];
        let packet = Packet::parse(bytes).unwrap();
        // Sealing works both CRCs out afresh.
        assert_eq!(packet.seal(), bytes);
        let Envelope {
            opcode, vl, grh, ..
        } = packet.envelope;
        let kind = format!(
            "{:?}, lane {vl}, GRH {}",
            Transport::split(opcode).unwrap(),
            grh.is_some()
        );
        *frames.entry(kind).or_insert(0) += 1;
    }
    println!("{frames:#?}");
    assert!(!frames.is_empty());
}
