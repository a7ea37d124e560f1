//! Direct paths follow the switch that they stand for.

use uhca::{Mad, MadAddress, Patience, PortState, Status};
use uhca_ib_wire::Lid;
use uhca_ib_wire::mad::{Attribute, DirectedRoute, LftBlock, PortCountersExtended, PortInfo};
use uhca_tests::child::{Signal, eventually};

use super::Subnet;
use super::peer::{End, LONG_TIMEOUT, Peer, SHORT_TIMEOUT};

/// The switch port of the second card's first port.
const SECOND_CARD: u32 = 3;

fn ask_switch(end: &End, request: Mad) -> Mad {
    let request = request.along(&DirectedRoute::new(&[1]).unwrap());
    let to = MadAddress::to(Lid::PERMISSIVE);
    let response = (end.node.device).request_mad(1, &request, &to, Patience::default());
    let response = response.unwrap();
    assert_eq!(response.outcome(), 0);
    response
}

fn get<A: Attribute>(end: &End, modifier: u32) -> A {
    ask_switch(end, Mad::get::<A>(modifier)).value()
}

fn set<A: Attribute>(end: &End, modifier: u32, value: &A) {
    ask_switch(end, Mad::set(modifier, value));
}

fn pair() -> (Subnet, End, Peer) {
    let subnet = Subnet::start("");
    let mut end = subnet.open("sinai");
    let mut peer = Peer::start(&subnet, "sinai");
    subnet.link(&mut end, &mut peer);
    (subnet, end, peer)
}

#[test]
fn a_lid_that_the_switch_drops_has_no_direct_path() {
    let (subnet, mut end, mut peer) = pair();
    let (mut failing, theirs) = peer.connect_rc(&end, SHORT_TIMEOUT);
    let (mut later, _) = peer.connect_rc(&end, LONG_TIMEOUT);
    let whole: LftBlock = get(&end, 0);
    let mut holed = whole;
    holed.ports[peer.ask("lid").parse::<usize>().unwrap()] = LftBlock::NO_PORT;

    set(&end, 0, &holed);
    assert_eq!(end.write(&mut failing, theirs, 8), Status::RetriesExceeded);
    set(&end, 0, &whole);
    peer.ask("lid");
    subnet.fabric.signal(Signal::SIGSTOP);
    assert_eq!(end.write(&mut later, theirs, 8), Status::Success);
}

#[test]
fn a_switch_port_that_is_disabled_takes_the_far_port_down_until_it_is_enabled() {
    let (_subnet, mut end, mut peer) = pair();
    let (mut failing, theirs) = peer.connect_rc(&end, SHORT_TIMEOUT);
    let mut port: PortInfo = get(&end, SECOND_CARD);
    port.set_state(0);

    port.set_physical_state(PortInfo::DISABLED);
    set(&end, SECOND_CARD, &port);
    assert_eq!(end.write(&mut failing, theirs, 8), Status::RetriesExceeded);
    eventually(|| peer.ask("state") == "Down");

    port.set_physical_state(PortInfo::POLLING);
    set(&end, SECOND_CARD, &port);
    eventually(|| peer.ask("state") == "Active");
    let (mut new, theirs) = peer.connect_rc(&end, LONG_TIMEOUT);
    assert_eq!(end.write(&mut new, theirs, 8), Status::Success);
}

#[test]
fn the_switch_sees_a_killed_peers_link_go_down() {
    let (_subnet, end, peer) = pair();
    let state = || get::<PortInfo>(&end, SECOND_CARD).state();
    assert_eq!(state(), PortState::Active as u8);
    drop(peer);
    eventually(|| state() == PortState::Down as u8);
}

/// The packets and words that a port of the switch has received, and those that it has sent.
fn counts(end: &End, port: u8) -> [u64; 4] {
    let mut asked: PortCountersExtended = Mad::get::<PortCountersExtended>(0).value();
    asked.port = port;
    let mut request = Mad::set(0, &asked);
    request.method = uhca_ib_wire::mad::method::GET;
    let to = MadAddress::to(Lid(get::<PortInfo>(end, 0).lid.get()));
    let response = (end.node.device).request_mad(1, &request, &to, Patience::default());
    let shown: PortCountersExtended = response.unwrap().value();
    let received = [shown.received_packets, shown.received_words];
    let sent = [shown.sent_packets, shown.sent_words];
    std::array::from_fn(|index| [received, sent][index / 2][index % 2].get())
}

#[test]
fn the_switch_counts_what_goes_directly() {
    // An LRH, a BTH, an RETH, 8 bytes and an ICRC; and for an ACK, an AETH in the middle.
    const WRITE_WORDS: u64 = 2 + 3 + 4 + 2 + 1;
    const ACK_WORDS: u64 = 2 + 3 + 1 + 1;
    let (subnet, mut end, mut peer) = pair();
    let (mut qp, theirs) = peer.connect_rc(&end, LONG_TIMEOUT);
    let [near, far] = [1, SECOND_CARD as u8].map(|port| counts(&end, port));

    subnet.fabric.signal(Signal::SIGSTOP);
    for _ in 0..1000 {
        assert_eq!(end.write(&mut qp, theirs, 8), Status::Success);
    }
    subnet.fabric.signal(Signal::SIGCONT);
    let since = |end: &End, before: [u64; 4], port| {
        let now = counts(end, port);
        std::array::from_fn::<_, 4, _>(|index| now[index] - before[index])
    };
    let expected = [1000, 1000 * ACK_WORDS, 1000, 1000 * WRITE_WORDS];
    assert_eq!(since(&end, far, SECOND_CARD as u8), expected);
    // This port also has the MADs that ask.
    let [received, _, sent, _] = since(&end, near, 1);
    assert!((1000..1020).contains(&received) && (1000..1020).contains(&sent));

    // What a process has sent stays counted when it is gone.
    assert_eq!(end.write(&mut qp, theirs, 8), Status::Success);
    drop(peer);
    eventually(|| get::<PortInfo>(&end, SECOND_CARD).state() == PortState::Down as u8);
    assert_eq!(since(&end, far, SECOND_CARD as u8)[0], 1001);
}
