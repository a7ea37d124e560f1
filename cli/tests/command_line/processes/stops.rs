//! A peer that is not running is not taken for dead, and a real loss still is one.

use std::net::Ipv6Addr;
use std::sync::mpsc;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use uhca::cm::Terms;
use uhca::subnet::{SmEvent, SmOptions};
use uhca::{Attributes, Gid, PathQuery, PathRecord, Patience, Qp, Rc, Status};
use uhca_tests::child::{HUNG, Signal, eventually};
use uhca_tests::{BOTH_WAYS, pattern};

use super::peer::{End, LONG_TIMEOUT, Peer, REGION, SERVICE, SHORT_TIMEOUT};
use super::{LIFETIME, Subnet, read_back, two_processes};

/// Ten times what the retries of a QP with the short time-out last.
const STOP: Duration = Duration::from_millis(340);

#[test]
fn requests_wait_for_a_stopped_peer_by_every_way() {
    let ways = [("", true), ("", false), ("--fault link:delay=100us", false)];
    for (flags, is_linked) in ways {
        let subnet = Subnet::start(flags);
        for [near, far] in BOTH_WAYS {
            let (mut peer, mut end) = (Peer::start(&subnet, far), subnet.open(near));
            if is_linked {
                subnet.link(&mut end, &mut peer);
            }
            let (mut qp, theirs) = peer.connect_rc(&end, SHORT_TIMEOUT);
            peer.signal(Signal::SIGSTOP);
            end.post_write(&mut qp, theirs, 8);
            assert!(end.node.cq.wait(STOP).is_err(), "with `{flags}`");
            peer.signal(Signal::SIGCONT);
            assert_eq!(end.next().status, Status::Success);
        }
    }
}

#[test]
fn requests_wait_for_a_stopped_fabric() {
    let (subnet, mut peer, mut end) = two_processes("--pcap /dev/null");
    let (mut qp, theirs) = peer.connect_rc(&end, SHORT_TIMEOUT);
    subnet.fabric.signal(Signal::SIGSTOP);
    end.post_write(&mut qp, theirs, 8);
    assert!(end.node.cq.wait(STOP).is_err());
    subnet.fabric.signal(Signal::SIGCONT);
    assert_eq!(end.next().status, Status::Success);
}

#[test]
fn a_path_query_waits_for_a_stopped_fabric() {
    let subnet = Subnet::start("");
    let device = subnet.open("sinai").node.kit.device;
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
        let (subnet, mut peer, mut end) = two_processes("");
        if is_linked {
            subnet.link(&mut end, &mut peer);
        }
        let ((mut qp, theirs), data) = (peer.connect_rc(&end, SHORT_TIMEOUT), pattern(1, REGION));
        end.region.write(0, &data).unwrap();
        peer.signal(Signal::SIGSTOP);
        end.post_write(&mut qp, theirs, REGION);
        assert!(end.node.cq.wait(LIFETIME + STOP).is_err());
        peer.signal(Signal::SIGCONT);
        assert_eq!(end.next().status, Status::Success);
        assert!(read_back(&mut end, &mut qp, theirs) == data);
    }
}

#[test]
fn what_a_stuck_link_has_dropped_takes_no_retry() {
    let (subnet, mut peer, mut end) = two_processes("");
    subnet.link(&mut end, &mut peer);
    let never_again = Attributes::default().timeout(SHORT_TIMEOUT).retries(0);
    let (mut reliable, theirs) = peer.connect::<Rc>(&end, "rc", never_again);
    let (mut unreliable, _) = peer.connect_uc(&end);
    peer.signal(Signal::SIGSTOP);
    // The QPs take turns, so the shorter message has been dropped once the longer one has.
    end.post_write(&mut reliable, theirs, REGION / 2);
    assert_eq!(end.write(&mut unreliable, theirs, REGION), Status::Success);
    peer.signal(Signal::SIGCONT);
    assert_eq!(end.next().status, Status::Success);
}

#[test]
fn retries_run_out_for_a_qp_that_is_gone_and_for_a_peer_killed_while_stopped() {
    for is_linked in [true, false] {
        let (subnet, mut peer, mut end) =
            two_processes(if is_linked { "" } else { "--pcap /dev/null" });
        if is_linked {
            subnet.link(&mut end, &mut peer);
        }
        let (mut waiting, theirs) = peer.connect_rc(&end, SHORT_TIMEOUT);
        let (mut orphan, _) = peer.connect_rc(&end, SHORT_TIMEOUT);
        peer.ask("destroy");
        assert_eq!(end.write(&mut orphan, theirs, 8), Status::RetriesExceeded);

        peer.signal(Signal::SIGSTOP);
        end.post_write(&mut waiting, theirs, 8);
        assert!(end.node.cq.wait(STOP).is_err());
        drop(peer);
        assert_eq!(end.next().status, Status::RetriesExceeded);
    }
}

#[test]
fn retries_run_out_on_a_link_that_is_too_long_for_them() {
    let (_subnet, mut peer, mut end) = two_processes("--fault link:delay=40ms");
    let (mut slow, theirs) = peer.connect_rc(&end, LONG_TIMEOUT);
    assert_eq!(end.write(&mut slow, theirs, 8), Status::Success);
    // A busy host could hold up either the retries or the response.
    eventually(|| {
        let (mut quick, _) = peer.connect_rc(&end, SHORT_TIMEOUT);
        end.write(&mut quick, theirs, 8) == Status::RetriesExceeded
    });
}

/// Has `peer` listen, and finds the path to it.
fn path_to_listener(end: &End, peer: &mut Peer) -> PathRecord {
    let gid: Ipv6Addr = peer.ask("listen").parse().unwrap();
    let query = PathQuery::to(Gid(gid.octets()));
    end.node.device.find_path(1, &query).unwrap()
}

#[test]
fn a_connection_request_waits_for_a_stopped_listener() {
    let (_subnet, mut peer, end) = two_processes("");
    let path = path_to_listener(&end, &mut peer);
    peer.signal(Signal::SIGSTOP);

    // Unanswered, it would end after 1.3 s.
    let terms = Terms::default().response_time(16).message_retries(4);
    let mut qp: Qp = end.qp();
    let connection = (end.node.device.connect(&path, SERVICE, &qp, &[], &terms)).unwrap();
    sleep(Duration::from_secs(2));
    peer.signal(Signal::SIGCONT);
    peer.ask("accept");
    connection.establish(&mut qp, HUNG).unwrap();
}

#[test]
fn a_request_that_a_full_backlog_drops_after_a_short_stop_is_soon_repeated() {
    /// What an MRA would have it wait.
    const SERVICE_TIME: Duration = Duration::from_nanos(4096 << 24);
    let (_subnet, mut peer, end) = two_processes("");
    let path = path_to_listener(&end, &mut peer);
    let (terms, start) = (Terms::default().response_time(19), Instant::now());
    peer.signal(Signal::SIGSTOP);
    let requests = [(); 2].map(|()| {
        sleep(STOP);
        let qp: Qp = end.qp();
        let connection = end.node.device.connect(&path, SERVICE, &qp, &[], &terms);
        (connection.unwrap(), qp)
    });
    sleep(STOP);
    peer.signal(Signal::SIGCONT);
    sleep(STOP);
    for (connection, mut qp) in requests {
        peer.ask("accept");
        connection.establish(&mut qp, HUNG).unwrap();
    }
    assert!(start.elapsed() < SERVICE_TIME);
}

#[test]
fn a_sweep_keeps_a_stopped_peer_and_loses_a_killed_one() {
    let (_subnet, mut peer, end) = two_processes("--sm none");
    // Unanswered, it would give up on a port after 1.5 s.
    let mut options = SmOptions::default();
    (options.sweep_every, options.retries) = (Some(Duration::from_millis(100)), 3);
    let (sender, events) = mpsc::channel();
    let tell = move |event| _ = sender.send(event);
    let _role = end.node.device.manage_subnet(1, options, tell).unwrap();
    eventually(|| peer.ask("state") == "Active");
    // The port is active before its answer to that Set has left.
    let lid = peer.ask("lid");
    let is_up = |event| matches!(event, SmEvent::PortActive(_, own) if own.to_string() == lid);
    eventually(|| events.try_iter().any(is_up));

    peer.signal(Signal::SIGSTOP);
    sleep(Duration::from_millis(2500));
    let is_loss = |event: SmEvent| matches!(event, SmEvent::Lost(..));
    assert!(!events.try_iter().any(is_loss));
    drop(peer);
    eventually(|| events.try_iter().any(is_loss));
}
