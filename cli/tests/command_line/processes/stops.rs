//! A member that is not running is not taken for dead, and a real loss still is one.

use std::net::Ipv6Addr;
use std::sync::mpsc;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use uhca::cm::Terms;
use uhca::subnet::{Event, Options};
use uhca::{Attributes, Gid, PathQuery, Patience, Qp, Rc, Status};

use super::member::{HASTY, Member, PATIENT, REGION, SERVICE};
use super::{FAMILIES, LIFETIME, Subnet, eventually, pattern, read_back};
use crate::HUNG;

/// Ten times what the retries of a hasty QP last.
const STOP: Duration = Duration::from_millis(340);

#[test]
fn requests_wait_for_a_stopped_member_by_every_way() {
    let ways = [("", true), ("", false), ("--fault link:delay=100us", false)];
    for (flags, is_linked) in ways {
        let subnet = Subnet::start(flags);
        for [own, peer] in [FAMILIES, [FAMILIES[1], FAMILIES[0]]] {
            let (mut member, mut end) = (Member::start(&subnet, peer), subnet.open(own));
            if is_linked {
                subnet.link(&mut end, &mut member);
            }
            let (mut qp, theirs) = member.reliable(&end, HASTY);
            member.signal(Signal::SIGSTOP);
            end.post_write(&mut qp, theirs, 8);
            assert!(end.cq.wait(STOP).is_err(), "with `{flags}`");
            member.signal(Signal::SIGCONT);
            assert_eq!(end.next().status, Status::Success);
        }
    }
}

#[test]
fn requests_wait_for_a_stopped_fabric() {
    let subnet = Subnet::start("--pcap /dev/null");
    let (mut member, mut end) = (Member::start(&subnet, "sinai"), subnet.open("connectx3"));
    let (mut qp, theirs) = member.reliable(&end, HASTY);
    subnet.fabric.signal(Signal::SIGSTOP);
    end.post_write(&mut qp, theirs, 8);
    assert!(end.cq.wait(STOP).is_err());
    subnet.fabric.signal(Signal::SIGCONT);
    assert_eq!(end.next().status, Status::Success);
}

#[test]
fn a_path_query_waits_for_a_stopped_fabric() {
    let subnet = Subnet::start("");
    let device = subnet.open("sinai").device;
    // Unanswered, it would end after 0.4 s.
    let patience = Patience::default().timeout(Duration::from_millis(50));
    let query = PathQuery::to(device.port(1).unwrap().gid).patience(patience);
    subnet.fabric.signal(Signal::SIGSTOP);
    let asking = spawn(move || device.find_path(1, &query));
    sleep(Duration::from_secs(1));
    assert!(!asking.is_finished());
    subnet.fabric.signal(Signal::SIGCONT);
    asking.join().unwrap().unwrap();
}

#[test]
fn a_message_that_outlasts_a_full_link_arrives_whole() {
    for is_linked in [true, false] {
        let subnet = Subnet::start("");
        let (mut member, mut end) = (Member::start(&subnet, "sinai"), subnet.open("connectx3"));
        if is_linked {
            subnet.link(&mut end, &mut member);
        }
        let ((mut qp, theirs), data) = (member.reliable(&end, HASTY), pattern(1, REGION));
        end.region.write(0, &data).unwrap();
        member.signal(Signal::SIGSTOP);
        end.post_write(&mut qp, theirs, REGION);
        assert!(end.cq.wait(LIFETIME + STOP).is_err());
        member.signal(Signal::SIGCONT);
        assert_eq!(end.next().status, Status::Success);
        assert!(read_back(&mut end, &mut qp, theirs) == data);
    }
}

#[test]
fn what_a_stuck_link_has_dropped_takes_no_retry() {
    let subnet = Subnet::start("");
    let (mut member, mut end) = (Member::start(&subnet, "sinai"), subnet.open("connectx3"));
    subnet.link(&mut end, &mut member);
    let never_again = Attributes::default().timeout(HASTY).retries(0);
    let (mut reliable, theirs) = member.connect::<Rc>(&end, "rc", never_again);
    let (mut unreliable, _) = member.unreliable(&end);
    member.signal(Signal::SIGSTOP);
    // The QPs take turns, so the shorter message has been dropped once the longer one has.
    end.post_write(&mut reliable, theirs, REGION / 2);
    assert_eq!(end.write(&mut unreliable, theirs, REGION), Status::Success);
    member.signal(Signal::SIGCONT);
    assert_eq!(end.next().status, Status::Success);
}

#[test]
fn retries_run_out_for_a_qp_that_is_gone_and_for_a_member_killed_while_stopped() {
    for is_linked in [true, false] {
        let subnet = Subnet::start(if is_linked { "" } else { "--pcap /dev/null" });
        let (mut member, mut end) = (Member::start(&subnet, "sinai"), subnet.open("connectx3"));
        if is_linked {
            subnet.link(&mut end, &mut member);
        }
        let (mut waiting, theirs) = member.reliable(&end, HASTY);
        let (mut orphan, _) = member.reliable(&end, HASTY);
        member.ask("destroy");
        assert_eq!(end.write(&mut orphan, theirs, 8), Status::RetriesExceeded);

        member.signal(Signal::SIGSTOP);
        end.post_write(&mut waiting, theirs, 8);
        assert!(end.cq.wait(STOP).is_err());
        drop(member);
        assert_eq!(end.next().status, Status::RetriesExceeded);
    }
}

#[test]
fn retries_run_out_on_a_link_that_is_too_long_for_them() {
    let subnet = Subnet::start("--fault link:delay=40ms");
    let (mut member, mut end) = (Member::start(&subnet, "sinai"), subnet.open("connectx3"));
    let (mut patient, theirs) = member.reliable(&end, PATIENT);
    assert_eq!(end.write(&mut patient, theirs, 8), Status::Success);
    // A busy host could hold up either the retries or the response.
    eventually(|| {
        let (mut hasty, _) = member.reliable(&end, HASTY);
        end.write(&mut hasty, theirs, 8) == Status::RetriesExceeded
    });
}

#[test]
fn a_connection_request_waits_for_a_stopped_listener() {
    let subnet = Subnet::start("");
    let (mut member, end) = (Member::start(&subnet, "sinai"), subnet.open("connectx3"));
    let gid: Ipv6Addr = member.ask("listen").parse().unwrap();
    let query = PathQuery::to(Gid(gid.octets()));
    let path = end.device.find_path(1, &query).unwrap();
    member.signal(Signal::SIGSTOP);

    // Unanswered, it would end after 1.3 s.
    let terms = Terms::default().response_time(16).message_retries(4);
    let mut qp: Qp = end.qp();
    let connection = (end.device.connect(&path, SERVICE, &qp, &[], &terms)).unwrap();
    sleep(Duration::from_secs(2));
    member.signal(Signal::SIGCONT);
    member.ask("accept");
    connection.establish(&mut qp, HUNG).unwrap();
}

#[test]
fn a_request_that_a_full_backlog_drops_after_a_short_stop_is_soon_repeated() {
    /// What an MRA would have it wait.
    const SERVICE_TIME: Duration = Duration::from_nanos(4096 << 24);
    let subnet = Subnet::start("");
    let (mut member, end) = (Member::start(&subnet, "sinai"), subnet.open("connectx3"));
    let gid: Ipv6Addr = member.ask("listen").parse().unwrap();
    let path = (end.device.find_path(1, &PathQuery::to(Gid(gid.octets())))).unwrap();
    let (terms, start) = (Terms::default().response_time(19), Instant::now());
    member.signal(Signal::SIGSTOP);
    let requests = [(); 2].map(|()| {
        sleep(STOP);
        let qp: Qp = end.qp();
        (
            (end.device.connect(&path, SERVICE, &qp, &[], &terms)).unwrap(),
            qp,
        )
    });
    sleep(STOP);
    member.signal(Signal::SIGCONT);
    sleep(STOP);
    for (connection, mut qp) in requests {
        member.ask("accept");
        connection.establish(&mut qp, HUNG).unwrap();
    }
    assert!(start.elapsed() < SERVICE_TIME);
}

#[test]
fn a_sweep_keeps_a_stopped_member_and_loses_a_killed_one() {
    let subnet = Subnet::start("--sm none");
    let (mut member, end) = (Member::start(&subnet, "sinai"), subnet.open("connectx3"));
    // Unanswered, it would give up on a port after 1.5 s.
    let mut options = Options::default();
    (options.sweep_every, options.retries) = (Some(Duration::from_millis(100)), 3);
    let (sender, events) = mpsc::channel();
    let tell = move |event| _ = sender.send(event);
    let _role = end.device.manage_subnet(1, options, tell).unwrap();
    eventually(|| member.ask("state") == "Active");
    // The port is active before its answer to that Set has left.
    let lid = member.ask("lid");
    let is_up = |event| matches!(event, Event::PortActive(_, own) if own.to_string() == lid);
    eventually(|| events.try_iter().any(is_up));

    member.signal(Signal::SIGSTOP);
    sleep(Duration::from_millis(2500));
    let is_loss = |event: Event| matches!(event, Event::Lost(..));
    assert!(!events.try_iter().any(is_loss));
    drop(member);
    eventually(|| events.try_iter().any(is_loss));
}
