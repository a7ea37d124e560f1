//! The model's traffic as packets, saved for Wireshark.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter};
use std::process::Command;

use pcap_file::pcap::PcapReader;
use tempfile::NamedTempFile;
use uhca::{
    Access, Attributes, Connected, GlobalRoute, Inline, Mtu, Path, Qp, QpOptions, Rc, Request,
    Status, Uc,
};
use uhca_ib_wire::packet::{icrc, vcrc};
use uhca_tests::{Pair, cards, on_every_pair, post};

const ERF_HEADER_BYTES: usize = 16;
/// One packet with padding, and three.
const SIZES: [usize; 2] = [5, 600];

fn capture(pair: &mut Pair, traffic: impl FnOnce(&mut Pair)) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    pair.fabric
        .start_capture(BufWriter::new(file.reopen().unwrap()))
        .unwrap();
    traffic(pair);
    pair.fabric.finish_capture().unwrap();
    file
}

fn packets(file: &NamedTempFile) -> Vec<Vec<u8>> {
    let mut reader = PcapReader::new(File::open(file).unwrap()).unwrap();
    let next = || Some(reader.next_packet()?.unwrap().data()[ERF_HEADER_BYTES..].to_vec());
    std::iter::from_fn(next).collect()
}

fn connect<T: Connected>(pair: &Pair) -> (Qp<T>, Qp<T>) {
    pair.connect_with(QpOptions::default(), Attributes::default().mtu(Mtu::B256))
}

fn sends_and_writes<T: Connected>(pair: &mut Pair) {
    let ((mut a, mut b), region) = (connect::<T>(pair), pair.b.region_of(&[0; 600]));
    for bytes in SIZES {
        for request in [Request::new(0), Request::new(0).immediate(7)] {
            (0..2).for_each(|_| b.post_receive(pair.b.buffer(600), 0).unwrap());
            post!(a.send(pair.a.buffer(bytes), request));
            post!(a.write(pair.a.buffer(bytes), region.remote(), request));
            (0..2).for_each(|_| drop(pair.a.succeed(0)));
        }
    }
}

/// Sends every opcode that the cards have, and returns them.
fn every_opcode(pair: &mut Pair) -> BTreeSet<u8> {
    sends_and_writes::<Rc>(pair);
    sends_and_writes::<Uc>(pair);
    let ((mut a, mut b), region) = (connect::<Rc>(pair), pair.b.region_of(&[0; 600]));
    let sink = pair.a.region_of(&[0; 600]);
    for bytes in SIZES {
        post!(a.read(sink.span(..bytes).unwrap(), region.remote(), 0));
    }
    post!(a.compare_swap(sink.span(..8).unwrap(), region.remote(), 0, 1, 0));
    post!(a.fetch_add(sink.span(..8).unwrap(), region.remote(), 1, 0));
    (0..4).for_each(|_| drop(pair.a.succeed(0)));

    let mut datagrams = pair.a.ud_qp(QpOptions::default());
    let to = pair.b.query_port();
    let local = Path::to(to.lid);
    let global = local.global(Some(GlobalRoute::default().dgid(to.gid)));
    for (path, request) in [
        (local, Request::new(0)),
        (global, Request::new(0).immediate(7)),
    ] {
        let address = pair.a.ah(path);
        post!(datagrams.send_to(Inline(b"hello"), &address, b.qpn(), 1, request));
        pair.a.succeed(0);
    }
    let mut opcodes: BTreeSet<u8> = (0x00..=0x14)
        .chain(0x20..=0x2b)
        .chain([0x64, 0x65])
        .collect();

    if pair.a.device.info().limits.windows
        && let Ok(mut window) = region.create_window()
    {
        for bytes in SIZES {
            let open = post!(b.bind(&mut window, 0..8, Access::all(), 0));
            b.post_receive(pair.b.buffer(600), 0).unwrap();
            post!(a.send_invalidating(sink.span(..bytes).unwrap(), open.rkey, 0));
            pair.a.succeed(0);
        }
        opcodes.extend([0x16, 0x17]);
    }
    opcodes
}

#[test]
fn every_packet_has_its_opcode_length_migreq_and_crcs() {
    on_every_pair(|pair| {
        let (mut sent, mut seen) = (BTreeSet::new(), BTreeSet::new());
        for packet in packets(&capture(pair, |pair| sent = every_opcode(pair))) {
            let words = usize::from(u16::from_be_bytes([packet[4], packet[5]]));
            assert_eq!(packet.len(), 4 * words + 2);
            let bth = &packet[if packet[1] & 3 == 3 { 48 } else { 8 }..];
            seen.insert(bth[0]);
            assert_eq!(bth[1] & 0x40, 0x40, "MigReq");
            let (invariant, end) = (packet.len() - 6, packet.len() - 2);
            assert_eq!(icrc(&packet[..invariant]).unwrap(), packet[invariant..end]);
            assert_eq!(vcrc(&packet[..end]), packet[end..]);
        }
        assert_eq!(seen, sent);
    });
}

#[test]
fn a_read_longer_than_a_burst_has_one_first_response_and_one_last() {
    on_every_pair(|pair| {
        let ((mut a, _b), region) = (connect::<Rc>(pair), pair.b.region_of(&[0; 1 << 20]));
        let file = capture(pair, |pair| {
            post!(a.read(pair.a.buffer(1 << 20), region.remote(), 0));
            pair.a.succeed(0);
        });
        let opcodes: Vec<u8> = packets(&file).iter().map(|packet| packet[8]).collect();
        assert_eq!(
            opcodes,
            [&[0x0c, 0x0d][..], &[0x0e; 4094], &[0x0f]].concat()
        );
    });
}

#[test]
fn a_full_disk_is_reported_at_the_end_and_stops_no_traffic() {
    let mut pair = Pair::stepped("sinai");
    pair.fabric
        .start_capture(BufWriter::new(File::create("/dev/full").unwrap()))
        .unwrap();
    every_opcode(&mut pair);
    assert_eq!(
        pair.fabric.finish_capture().unwrap_err().kind(),
        io::ErrorKind::StorageFull
    );
    pair.fabric.finish_capture().unwrap();
}

/// The values of these InfiniBand `fields`, a line for each packet that passes `filter`.
fn tshark(file: &NamedTempFile, filter: &str, fields: &str) -> Vec<String> {
    let mut command = Command::new("tshark");
    command
        .arg("-r")
        .arg(file.path())
        .args(["-Y", filter, "-Tfields", "-Eseparator=/s"]);
    // These guess at the payload, and call short messages malformed.
    command.args([
        "--disable-protocol=rpcordma",
        "--disable-protocol=infiniband.eoib",
    ]);
    for field in fields.split(' ') {
        command.arg(format!("-einfiniband.{field}"));
    }
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let line = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    String::from_utf8(output.stdout)
        .unwrap()
        .lines()
        .map(line)
        .collect()
}

#[test]
#[ignore = "needs tshark; scripts/test runs it"]
fn wireshark_decodes_what_was_posted() {
    for card in cards() {
        let mut pair = Pair::stepped(card);
        let mut sent = BTreeSet::new();
        let file = capture(&mut pair, |pair| sent = every_opcode(pair));
        assert_eq!(tshark(&file, "_ws.malformed", "bth.opcode"), [""; 0]);
        let seen = tshark(&file, "infiniband.bth.m == 1", "bth.opcode");
        assert_eq!(
            seen.iter()
                .map(|opcode| opcode.parse().unwrap())
                .collect::<BTreeSet<u8>>(),
            sent
        );

        let ((mut a, _b), region) = (connect::<Rc>(&pair), pair.b.region_of(&7u64.to_ne_bytes()));
        let target = region.remote();
        let file = capture(&mut pair, |pair| {
            post!(a.compare_swap(pair.a.buffer(8), target, 7, 9, 0));
            pair.a.succeed(0);
            post!(a.write(Inline(b"hello"), target, 1));
            pair.a.succeed(1);
            post!(a.write(Inline(b"hello"), target.offset(4), 2));
            pair.a.expect(2, Status::RemoteAccess);
        });
        let fields = "bth.opcode bth.a bth.padcnt reth.va reth.r_key reth.dmalen atomiceth.swapdt \
                      atomiceth.cmpdt aeth.syndrome aeth.msn atomicacketh.origremdt";
        let at = |offset| format!("{:#018x} {:#010x}", target.address + offset, target.rkey);
        assert_eq!(
            tshark(&file, "infiniband", fields),
            [
                format!("19 1 0 {} 9 7", at(0)),
                "18 0 0 31 1 7".into(),
                format!("10 1 3 {} 5", at(0)),
                "17 0 0 31 2".into(),
                format!("10 1 3 {} 5", at(4)),
                "17 0 0 98 2".into(),
            ]
        );
    }
}
