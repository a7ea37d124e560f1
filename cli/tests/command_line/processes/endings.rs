//! Peers and fabrics that stop or die.

use uhca::{Error, Event, Inline, JoinOptions, PortState, Status};
use uhca_tests::child::{HUNG, Signal, eventually};
use uhca_tests::{FAMILIES, assert_contains, post};

use super::peer::{LONG_TIMEOUT, Peer, REGION, SHORT_TIMEOUT};
use super::{Subnet, links};
use crate::running::Running;

#[test]
fn a_killed_peer_is_a_pulled_cable_and_the_others_go_on() {
    let subnet = Subnet::start("");
    for card in FAMILIES {
        let mut end = subnet.open(card);
        let [mut failing, mut other] = FAMILIES.map(|card| Peer::start(&subnet, card));
        let (mut broken, gone) = failing.connect_rc(&end, SHORT_TIMEOUT);
        let (mut whole, theirs) = other.connect_rc(&end, LONG_TIMEOUT);
        drop(failing);

        let lost = end.write(&mut broken, gone, REGION);
        assert_eq!(lost, Status::RetriesExceeded);
        assert_eq!(end.write(&mut whole, theirs, REGION), Status::Success);
        let mut replacement = Peer::start(&subnet, card);
        let (mut new, theirs) = replacement.connect_rc(&end, LONG_TIMEOUT);
        assert_eq!(end.write(&mut new, theirs, 8), Status::Success);
    }
    assert_eq!(subnet.fabric.stop(Signal::SIGTERM), "");
}

#[test]
fn a_stopped_peer_holds_up_only_what_goes_to_it() {
    let subnet = Subnet::start("");
    let mut end = subnet.open("connectx3");
    let [mut stopped, mut other] = FAMILIES.map(|card| Peer::start(&subnet, card));
    let (mut unreliable, nowhere) = stopped.connect_uc(&end);
    let (mut later, _) = stopped.connect_rc(&end, LONG_TIMEOUT);
    let (mut whole, theirs) = other.connect_rc(&end, LONG_TIMEOUT);
    subnet.link(&mut end, &mut stopped);
    stopped.signal(Signal::SIGSTOP);

    end.post_write(&mut unreliable, nowhere, REGION);
    end.post_write(&mut whole, theirs, 8);
    // The second passes the first, which ends once the link's lifetime has it dropped.
    let order = [end.next(), end.next()].map(|done| done.ok().unwrap().qpn);
    assert_eq!(order, [whole.qpn(), unreliable.qpn()]);

    stopped.signal(Signal::SIGCONT);
    assert_eq!(end.write(&mut later, nowhere, REGION), Status::Success);
}

#[test]
fn an_acknowledgement_outlives_its_process() {
    for flags in ["", "--pcap /dev/null"] {
        let subnet = Subnet::start(flags);
        let mut end = subnet.open("sinai");
        for (index, card) in FAMILIES.into_iter().cycle().take(4).enumerate() {
            let mut peer = Peer::start(&subnet, card);
            if flags.is_empty() && index < 2 {
                subnet.link(&mut end, &mut peer);
            }
            let (mut qp, _) = peer.connect_rc(&end, LONG_TIMEOUT);
            assert_eq!(peer.ask("die-at-receive"), "ready");
            post!(qp.send(Inline(b"last words"), 0));
            assert_eq!(end.next().status, Status::Success);
        }
    }
}

#[test]
fn a_dead_fabric_takes_the_ports_down_and_is_named() {
    for (card, signal) in FAMILIES.into_iter().zip([Signal::SIGKILL, Signal::SIGTERM]) {
        let subnet = Subnet::start("");
        let (mut peer, mut end) = (Peer::start(&subnet, card), subnet.open(card));
        let (mut qp, theirs) = peer.connect_rc(&end, SHORT_TIMEOUT);
        let events = end.node.device.events().unwrap();
        subnet.fabric.signal(signal);
        subnet.fabric.wait();

        while events.wait(HUNG).unwrap() != Event::PortDown(1) {}
        assert_eq!(end.node.device.port(1).unwrap().state, PortState::Down);
        assert_eq!(end.write(&mut qp, theirs, 8), Status::RetriesExceeded);
        let device = end.node.device.clone();
        let refusal = device.join(&JoinOptions::default()).unwrap_err();
        assert!(matches!(refusal, Error::FabricLost { .. }), "{refusal}");
        drop((qp, end, events));
        let message = device.close().unwrap_err().to_string();
        assert_contains(&message, "Rack 1:A has ended");
    }
}

#[test]
fn a_benchmark_whose_fabric_dies_says_so() {
    let subnet = Subnet::start("");
    let mut bench = subnet.command("bench write-bw -n 1000000000", "sinai");
    bench.args(["--peer", &subnet.device("arbel")]);
    let bench = Running::start(bench);
    // Each card has a link to the fabric and one to the other.
    eventually(|| links(bench.child.id()) == 4);
    subnet.fabric.kill();

    bench.fails("Rack 1:A has ended");
}
