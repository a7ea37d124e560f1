//! Members and fabrics that stop or die.

use std::process::Stdio;

use assert_cmd::assert::OutputAssertExt;
use nix::sys::signal::Signal;
use uhca::{Error, Event, Inline, JoinOptions, PortState, Status};

use super::member::{HASTY, Member, PATIENT, REGION};
use super::{FAMILIES, Subnet, eventually, links};
use crate::HUNG;

#[test]
fn a_killed_member_is_a_pulled_cable_and_the_others_go_on() {
    let subnet = Subnet::start("");
    for card in FAMILIES {
        let mut end = subnet.open(card);
        let [mut doomed, mut other] = FAMILIES.map(|card| Member::start(&subnet, card));
        let (mut broken, gone) = doomed.reliable(&end, HASTY);
        let (mut whole, theirs) = other.reliable(&end, PATIENT);
        drop(doomed);

        let lost = end.write(&mut broken, gone, REGION);
        assert_eq!(lost, Status::RetriesExceeded);
        assert_eq!(end.write(&mut whole, theirs, REGION), Status::Success);
        let mut heir = Member::start(&subnet, card);
        let (mut new, theirs) = heir.reliable(&end, PATIENT);
        assert_eq!(end.write(&mut new, theirs, 8), Status::Success);
    }
    assert_eq!(subnet.fabric.end(Signal::SIGTERM), "");
}

#[test]
fn a_stopped_member_holds_up_only_what_goes_to_it() {
    let subnet = Subnet::start("");
    let mut end = subnet.open("connectx3");
    let [mut stopped, mut other] = FAMILIES.map(|card| Member::start(&subnet, card));
    let (mut unreliable, nowhere) = stopped.unreliable(&end);
    let (mut later, _) = stopped.reliable(&end, PATIENT);
    let (mut whole, theirs) = other.reliable(&end, PATIENT);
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
            let mut member = Member::start(&subnet, card);
            if flags.is_empty() && index < 2 {
                subnet.link(&mut end, &mut member);
            }
            let (mut qp, _) = member.reliable(&end, PATIENT);
            assert_eq!(member.ask("die-at-receive"), "ready");
            let mut batch = qp.batch();
            batch.send(Inline(b"last words"), 0).unwrap();
            batch.submit();
            assert_eq!(end.next().status, Status::Success);
        }
    }
}

#[test]
fn a_dead_fabric_takes_the_ports_down_and_is_named() {
    for (card, signal) in FAMILIES.into_iter().zip([Signal::SIGKILL, Signal::SIGTERM]) {
        let subnet = Subnet::start("");
        let (mut member, mut end) = (Member::start(&subnet, card), subnet.open(card));
        let (mut qp, theirs) = member.reliable(&end, HASTY);
        let events = end.device.events().unwrap();
        subnet.fabric.stop(signal);

        while events.wait(HUNG).unwrap() != Event::PortDown(1) {}
        assert_eq!(end.device.port(1).unwrap().state, PortState::Down);
        assert_eq!(end.write(&mut qp, theirs, 8), Status::RetriesExceeded);
        let device = end.device.clone();
        let refusal = device.join(&JoinOptions::default()).unwrap_err();
        assert!(matches!(refusal, Error::FabricLost { .. }), "{refusal}");
        drop((qp, end, events));
        let message = device.close().unwrap_err().to_string();
        assert!(message.contains("Rack 1:A has ended"), "{message}");
    }
}

#[test]
fn a_benchmark_whose_fabric_dies_says_so() {
    let subnet = Subnet::start("");
    let mut bench = subnet.command("bench write-bw -n 1000000000", "sinai");
    bench.args(["--peer", &subnet.device("arbel")]);
    let bench = (bench.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()).unwrap();
    // Each card has a link to the fabric and one to the other.
    eventually(|| links(bench.id()) == 4);
    subnet.fabric.stop(Signal::SIGKILL);

    let ended = bench.wait_with_output().unwrap().assert();
    let ended = ended.code(1).stdout("");
    let message = String::from_utf8_lossy(&ended.get_output().stderr);
    assert!(message.contains("Rack 1:A has ended"), "{message}");
}
