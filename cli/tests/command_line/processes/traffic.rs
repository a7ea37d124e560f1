//! What goes between processes, and by which way.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::Value;
use uhca::{Qp, Remote, Status};
use uhca_hw_model::{Fabric, FabricServer, LinkFaults};
use uhca_tests::child::{Signal, eventually};
use uhca_tests::{BOTH_WAYS, FAMILIES, assert_contains, pattern, post};

use super::peer::{End, LONG_TIMEOUT, Peer, REGION, SHORT_TIMEOUT};
use super::{LIFETIME, Subnet, links, read_back, two_processes};
use crate::running::Running;
use crate::{run, stdout};

/// Writes `bytes` to the other process, adds 1 to their first word there, and reads them back.
fn round_trip(end: &mut End, qp: &mut Qp, theirs: Remote, bytes: usize) {
    let mut expected = pattern(bytes as u64, bytes);
    expected[..8].copy_from_slice(&41u64.to_ne_bytes());
    end.region.write(0, &expected).unwrap();
    assert_eq!(end.write(qp, theirs, bytes), Status::Success);
    end.region.write(0, &vec![0; bytes]).unwrap();

    let (word, all) = (end.region.span(..8), end.region.span(..bytes));
    post!(
        qp,
        fetch_add(word.unwrap(), theirs, 1, 0),
        read(all.unwrap(), theirs, 1)
    );
    assert_eq!([end.next().status, end.next().status], [Status::Success; 2]);
    expected[..8].copy_from_slice(&42u64.to_ne_bytes());
    assert!(end.contents(bytes) == expected);
}

#[test]
fn the_benchmarks_run_between_the_families() {
    let subnet = Subnet::start("");
    let runs = [
        "write-bw",
        "read-bw",
        "send-bw -c UC",
        "send-bw -c UD",
        "atomic-bw",
        "write-lat",
        "send-lat",
    ];
    for (words, [near, far]) in runs.into_iter().zip(BOTH_WAYS.into_iter().cycle()) {
        let mut command = subnet.command(&format!("bench {words} -n 100"), near);
        command.args(["--peer", &subnet.device(far)]);
        assert!(stdout(command).contains("software model"));
    }
    stdout(subnet.command("bench write-bw -n 10", "arbel"));
    assert_eq!(subnet.fabric.stop(Signal::SIGTERM), "");
}

#[test]
fn unicast_needs_neither_the_fabric_nor_the_peers_program() {
    let subnet = Subnet::start("");
    for [near, far] in BOTH_WAYS {
        let (mut peer, mut end) = (Peer::start(&subnet, far), subnet.open(near));
        let (mut qp, theirs) = peer.connect_rc(&end, LONG_TIMEOUT);
        subnet.link(&mut end, &mut peer);
        subnet.fabric.signal(Signal::SIGSTOP);
        for bytes in [8, 4097, REGION] {
            round_trip(&mut end, &mut qp, theirs, bytes);
        }
        subnet.fabric.signal(Signal::SIGCONT);
    }
}

#[test]
fn a_program_that_stops_polling_still_gets_its_writes() {
    let (subnet, mut peer, mut end) = two_processes("");
    let (mut qp, theirs) = peer.connect_rc(&end, LONG_TIMEOUT);
    subnet.link(&mut end, &mut peer);
    peer.ask("watch");
    for byte in [0; 200].into_iter().chain([1, 1, 2]) {
        end.region.write(0, &[byte]).unwrap();
        assert_eq!(end.write(&mut qp, theirs, 1), Status::Success);
    }
    assert_ne!(peer.ask("lid"), "");
}

#[test]
fn a_full_link_stalls_its_sender_and_loses_nothing() {
    for flags in ["", "--pcap /dev/null"] {
        let (subnet, mut peer, mut end) = two_processes(flags);
        let (mut unreliable, theirs) = peer.connect_uc(&end);
        let (mut reliable, _) = peer.connect_rc(&end, LONG_TIMEOUT);
        if flags.is_empty() {
            subnet.link(&mut end, &mut peer);
        }
        let mut tries = 0..;
        // A host so busy that the stop outlasts the link's lifetime may rightly lose packets.
        eventually(|| {
            let message = pattern(tries.next().unwrap(), REGION);
            end.region.write(0, &message).unwrap();

            peer.signal(Signal::SIGSTOP);
            let start = Instant::now();
            end.post_write(&mut unreliable, theirs, REGION);
            let stalled = end.node.cq.wait(Duration::from_millis(50)).is_err();
            peer.signal(Signal::SIGCONT);
            if stalled {
                assert_eq!(end.next().status, Status::Success);
            }
            let excused = start.elapsed() >= LIFETIME;

            let whole = read_back(&mut end, &mut reliable, theirs) == message;
            assert!(
                stalled && whole || excused,
                "with `{flags}`: stalled: {stalled}, whole: {whole}"
            );
            stalled && whole
        });
    }
}

#[test]
fn a_capture_has_what_peers_send_each_other() {
    let outside = tempfile::tempdir().unwrap();
    let path = outside.path().join("all.pcap");
    let subnet = Subnet::start(&format!("--pcap {}", path.display()));
    let (mut peer, mut end) = (Peer::start(&subnet, "connectx3"), subnet.open("sinai"));
    let (mut qp, theirs) = peer.connect_rc(&end, LONG_TIMEOUT);
    round_trip(&mut end, &mut qp, theirs, 1000);
    subnet.fabric.stop(Signal::SIGTERM);

    let (saved, sent) = (fs::read(path).unwrap(), &pattern(1000, 1000)[8..]);
    let copies = saved.windows(sent.len()).filter(|window| *window == sent);
    assert_eq!(copies.count(), 2, "the write, and the read's response");
}

#[test]
fn link_faults_reach_peers_that_had_a_direct_path() {
    let (parent, fabric) = (tempfile::tempdir().unwrap(), Fabric::live());
    let dir = parent.path().join("fabric");
    let _server = FabricServer::listen(&fabric, &dir).unwrap();
    let (mut peer, mut end) = (Peer::join(&dir, "connectx3"), End::join(&dir, "sinai"));
    let (mut failing, theirs) = peer.connect_rc(&end, SHORT_TIMEOUT);
    // Every loss at a message's end costs a time-out, here of a quarter of a second.
    let (mut qp, _) = peer.connect_rc(&end, 16);
    round_trip(&mut end, &mut qp, theirs, 8);

    let mut faults = LinkFaults::default();
    faults.drop = 1.0;
    fabric.set_link_faults(faults);
    assert_eq!(end.write(&mut failing, theirs, 8), Status::RetriesExceeded);
    (faults.drop, faults.corrupt) = (0.01, 0.01);
    (faults.duplicate, faults.reorder) = (0.02, 0.02);
    fabric.set_link_faults(faults);
    round_trip(&mut end, &mut qp, theirs, 100_000);
    assert_eq!(fabric.broken_rules(), []);
}

#[test]
fn a_link_is_made_on_first_use_and_the_change_loses_nothing() {
    let subnet = Subnet::start("");
    let (mut end, mut idle) = (subnet.open("connectx3"), Peer::start(&subnet, "sinai"));
    let _unused = idle.connect_rc(&end, LONG_TIMEOUT);
    for seed in 0..8 {
        let mut peer = Peer::start(&subnet, FAMILIES[seed % 2]);
        let (mut unreliable, theirs) = peer.connect_uc(&end);
        let (mut reliable, _) = peer.connect_rc(&end, LONG_TIMEOUT);
        // UC drops a message whose packets come out of order.
        let data = pattern(seed as u64, REGION);
        end.region.write(0, &data).unwrap();
        assert_eq!(end.write(&mut unreliable, theirs, REGION), Status::Success);
        assert!(read_back(&mut end, &mut reliable, theirs) == data);
        eventually(|| links(peer.id()) == 2);
    }
    assert_eq!(links(idle.id()), 1);
}

#[test]
fn a_slow_link_holds_back_a_sender_in_another_process() {
    let (_subnet, mut peer, mut end) = two_processes("--fault link:rate=100Mb/s");
    let (mut unreliable, theirs) = peer.connect_uc(&end);
    let (mut reliable, _) = peer.connect_rc(&end, LONG_TIMEOUT);
    let (data, start) = (pattern(1, REGION), Instant::now());
    end.region.write(0, &data).unwrap();
    assert_eq!(end.write(&mut unreliable, theirs, REGION), Status::Success);
    // A busy host can only make this longer.
    let least = Duration::from_secs_f64(8.0 * REGION as f64 / 100e6);
    assert!(start.elapsed() > least.mul_f64(0.99));
    assert!(read_back(&mut end, &mut reliable, theirs) == data);
}

#[test]
fn a_long_link_waits_for_a_receiver_that_is_slow() {
    let (_subnet, mut peer, mut end) = two_processes("--fault link:delay=20ms");
    let (mut unreliable, theirs) = peer.connect_uc(&end);
    let (mut reliable, _) = peer.connect_rc(&end, LONG_TIMEOUT);
    let data = pattern(1, REGION);
    end.region.write(0, &data).unwrap();
    peer.signal(Signal::SIGSTOP);
    end.post_write(&mut unreliable, theirs, REGION);
    std::thread::sleep(LIFETIME / 5);
    peer.signal(Signal::SIGCONT);
    assert_eq!(end.next().status, Status::Success);
    assert!(read_back(&mut end, &mut reliable, theirs) == data);
}

#[test]
fn multicast_reaches_a_peer_in_another_process() {
    let subnet = Subnet::start("");
    let receiver = Running::start(subnet.command("mcast -m 239.1.2.3 --json", "sinai"));
    assert_contains(&receiver.stderr.line(), "joined");
    run(subnet.command("mcast -m 239.1.2.3 -s -o --delay 0", "connectx3")).success();

    let report: Value = serde_json::from_str(&receiver.ends(0)[0]).unwrap();
    assert_eq!([&report["received"], &report["lost"]], [10, 0]);
}

/// How often the threads of a process have left a processor.
fn switches(process: u32) -> u64 {
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let status = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("status"));
    let lines: String = threads.flatten().flat_map(status).collect();
    assert!(lines.contains("ctxt_switches"));
    let counts = lines.lines().filter(|line| line.contains("ctxt_switches"));
    let count = |line: &str| line.split_whitespace().nth(1).unwrap().parse::<u64>();
    counts.map(count).map(Result::unwrap).sum()
}

#[test]
fn an_idle_fabric_and_its_peers_sleep() {
    let (subnet, mut peer, mut end) = two_processes("");
    let (mut qp, theirs) = peer.connect_rc(&end, LONG_TIMEOUT);
    round_trip(&mut end, &mut qp, theirs, REGION);
    let both = || [switches(subnet.fabric.child.id()), switches(peer.id())];
    eventually(|| {
        let before = both();
        std::thread::sleep(Duration::from_millis(500));
        let after = both();
        // The peer's driver looks at its card's error buffer now and then.
        after[0] == before[0] && after[1] - before[1] < 10
    });
}
