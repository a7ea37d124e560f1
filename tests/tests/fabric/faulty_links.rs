//! Who sends what, and how much of it, on a link that loses packets or takes them one by one.

use std::time::Duration;

use uhca::model::{Manager, Topology};
use uhca::{Attributes, Mtu};
use uhca_tests::{Pair, between_processes, contents, pattern, post};

use crate::pair_on;

/// Each loss has the requester ask again for every read that it awaits.
#[test]
fn reads_that_overlap_lose_no_more_to_a_fault_than_those_that_take_turns() {
    const READS: u64 = 4;
    let data = pattern(1, 256 << 10);
    let attributes = Attributes::default().mtu(Mtu::B256).timeout(17);
    for fault in ["link:drop=1%", "link:reorder=5%,delay=1us"] {
        let [in_turn, together] = [1, READS].map(|depth| {
            let mut pair = pair_on(&Topology::default(), Manager::BuiltIn);
            let (mut a, _b) = pair.rc_with(attributes);
            let near = pair.a.region_of(&vec![0; data.len()]);
            let far = pair.b.region_of(&data);
            pair.fabric.inject(&format!("{fault},rate=10Gb/s"));
            for _ in 0..READS / depth {
                (0..depth).for_each(|id| post!(a.read(near.span(..).unwrap(), far.remote(), id)));
                (0..depth).for_each(|id| _ = pair.a.succeed(id));
            }
            assert!(contents(&near) == data);
            pair.b.packets_sent()
        });
        assert!(together < 2 * in_turn, "{fault}: {together}, {in_turn}");
    }
}

#[test]
fn a_process_with_faults_of_its_own_is_sent_single_packets() {
    const BURST: usize = 256 << 10;
    between_processes(|pair, _| {
        let attributes = Attributes::default().mtu(Mtu::B256);
        let (mut qp, _peer) = pair.rc_with(attributes);
        let Pair { a, b, .. } = pair;
        let [near, far] = [&a, &b].map(|node| node.region_of(&vec![0; BURST]));
        b.slot.fabric().inject("link:drop=5%".parse().unwrap());
        // One burst is sent again at most 7 times. The sender takes a while to hear of the faults.
        let loses_more = |_| {
            a.slot.sleep(Duration::from_millis(10));
            let before = a.slot.counters().retransmissions;
            post!(qp.write(near.span(..).unwrap(), far.remote(), 1));
            a.succeed(1);
            a.slot.counters().retransmissions - before > 7
        };
        assert!((0..500).any(loses_more));
    });
}
