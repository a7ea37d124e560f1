//! Port counters match the traffic at both ends, and show every drop.

use uhca::model::{LinkFaults, Manager, PortCounters, Topology};
use uhca::{Attributes, Inline, Mad, Mtu, Path, QpOptions, Request, Uc};
use uhca_ib_wire::mad::{self, ClassPortInfo, PortCountersExtended, class, method};
use uhca_tests::mad::ask;
use uhca_tests::{Node, Pair, on_every_pair, post};

use crate::{QKEY, pair_on, send};

/// An LRH, a BTH and an ICRC.
const HEADER_WORDS: u64 = 2 + 3 + 1;
/// What `perfquery` shows of one MAD on a real port.
const MAD_WORDS: u64 = 72;

fn counters(node: &Node) -> PortCounters {
    node.slot.port_counters(node.port).unwrap()
}

/// The packets and words that go from `a` to `b`, and back, while `work` runs. Both ends must agree.
fn traffic(pair: &mut Pair, work: impl FnOnce(&mut Pair)) -> [(u64, u64); 2] {
    let [a0, b0] = [&pair.a, &pair.b].map(counters);
    work(pair);
    let [a1, b1] = [&pair.a, &pair.b].map(counters);
    [(a0, a1, b0, b1), (b0, b1, a0, a1)].map(|(from0, from1, to0, to1)| {
        let packets = from1.sent_packets - from0.sent_packets;
        let words = from1.sent_words - from0.sent_words;
        assert_eq!(to1.received_packets - to0.received_packets, packets);
        assert_eq!(to1.received_words - to0.received_words, words);
        (packets, words)
    })
}

#[test]
fn a_thousand_writes_of_64_kib_are_counted_in_words_at_both_ends() {
    let mut pair = pair_on(&Topology::default(), Manager::BuiltIn);
    let (mut a, _b) = pair.rc();
    let region = pair.b.region_of(&[0; 65536]);
    let [there, back] = traffic(&mut pair, |pair| {
        let mut buffer = pair.a.buffer(65536);
        for id in 0..1000 {
            post!(a.write(buffer, region.remote(), id));
            buffer = pair.a.succeed(id).buffer.unwrap();
        }
    });
    // Each is 32 packets of 2048 bytes, with one RETH, and has an ACK with its AETH.
    assert_eq!(there, (32_000, 1000 * (16_384 + 32 * HEADER_WORDS + 4)));
    assert_eq!(back, (1000, 1000 * (HEADER_WORDS + 1)));
}

#[test]
fn headers_and_padding_are_counted() {
    on_every_pair(|pair| {
        let small = Attributes::default().mtu(Mtu::B256);
        let (mut a, mut b) = pair.rc_with(small);
        let region = pair.b.region_of(&[0; 1001]);
        let read = traffic(pair, |pair| {
            post!(a.read(pair.a.buffer(1001), region.remote(), 1));
            pair.a.succeed(1);
        });
        // The first and the last of four responses have an AETH.
        assert_eq!(
            read,
            [(1, HEADER_WORDS + 4), (4, 4 * HEADER_WORDS + 2 + 251)]
        );

        b.post_receive(pair.b.buffer(5), 2).unwrap();
        let [sent, _] = traffic(pair, |pair| {
            post!(a.send(Inline(b"hello"), Request::new(2).immediate(7)));
            pair.a.succeed(2);
        });
        assert_eq!(sent, (1, HEADER_WORDS + 1 + 2));
    });
}

#[test]
fn what_links_lose_and_damage_adds_up() {
    on_every_pair(|pair| {
        let (mut a, _b) = pair.connect::<Uc>(QpOptions::default());
        let region = pair.b.region_of(&[0; 4]);
        let [a0, b0] = [&pair.a, &pair.b].map(counters);
        let mut faults = LinkFaults::default();
        (faults.seed, faults.drop, faults.corrupt) = (1, 0.2, 0.2);
        pair.fabric.set_link_faults(faults);
        for id in 0..200 {
            post!(a.write(Inline(b"data"), region.remote(), id));
            pair.a.succeed(id);
        }
        pair.fabric.set_link_faults(LinkFaults::default());
        let [a1, b1] = [&pair.a, &pair.b].map(counters);
        let (lost, damaged) = (a1.send_discards, b1.receive_errors);
        assert!(
            (20..60).contains(&lost) && (15..50).contains(&damaged),
            "{lost} {damaged}"
        );
        assert_eq!(a1.sent_packets - a0.sent_packets, 200 - lost);
        assert_eq!(
            b1.received_packets - b0.received_packets,
            200 - lost - damaged
        );

        let [near, far] = [&pair.a, &pair.b].map(|node| {
            let response = ask(&pair.a, node.lid(), Mad::get::<mad::PortCounters>(0));
            response.unwrap().value::<mad::PortCounters>()
        });
        assert_eq!(u64::from(near.send_discards.get()), lost);
        assert_eq!(u64::from(far.receive_errors.get()), damaged);
    });
}

#[test]
fn a_datagram_without_a_receive_is_counted() {
    on_every_pair(|Pair { a, b, .. }| {
        let [mut from, to] = [&a, &b].map(|node| node.ud_qp(QpOptions::default().qkey(QKEY)));
        send(a, &mut from, Path::to(b.lid()), to.qpn());
        assert_eq!(counters(b).datagrams_dropped, 1);
    });
}

#[test]
fn the_agent_shows_the_counters_and_clears_those_selected() {
    const SENT_WORDS_AND_RECEIVED_PACKETS: u16 = 1 << 12 | 1 << 15;
    on_every_pair(|Pair { a, b, .. }| {
        let (get, to) = (Mad::get::<mad::PortCounters>(0), b.lid());
        let before = counters(b);
        let mut shown: mad::PortCounters = ask(a, to, get).unwrap().value();
        // The question has arrived, and the answer has not left.
        assert_eq!(
            u64::from(shown.received_words.get()),
            before.received_words + MAD_WORDS
        );
        assert_eq!(u64::from(shown.sent_words.get()), before.sent_words);

        shown.select.set(SENT_WORDS_AND_RECEIVED_PACKETS);
        ask(a, to, Mad::set(0, &shown)).unwrap();
        let after: mad::PortCounters = ask(a, to, get).unwrap().value();
        assert_eq!(
            (after.sent_words.get(), after.received_packets.get()),
            (72, 1)
        );
        assert_eq!(after.sent_packets, shown.sent_packets + 2);
        assert_eq!(counters(b).sent_words, before.sent_words + 3 * MAD_WORDS);

        shown.port = 3;
        assert_eq!(ask(a, to, get.carrying(&shown)).unwrap().outcome(), 0x1c);
    });
}

#[test]
fn only_connectx_has_extended_counters() {
    let Pair { a, b, .. } = &pair_on(&Topology::default(), Manager::BuiltIn);
    let offers = Mad::new(class::PERF_MGMT, method::GET, 0x01, 0);
    let extended = Mad::get::<PortCountersExtended>(0);
    let offered = |node: &Node| ask(a, node.lid(), offers).unwrap().value::<ClassPortInfo>();
    assert_eq!(
        [a, b].map(|node| offered(node).capabilities.get()),
        [0, 0x0200]
    );
    assert_eq!(ask(b, a.lid(), extended).unwrap().outcome(), 0x0c);
    let sent = counters(b);
    let shown: PortCountersExtended = ask(a, b.lid(), extended).unwrap().value();
    assert_eq!(shown.sent_words.get(), sent.sent_words);
    assert_eq!(shown.sent_unicast.get(), sent.sent_packets);
}
