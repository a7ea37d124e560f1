//! 256 nodes on a two-level fat tree. `scripts/bench` has the time and memory that they take.

use std::collections::HashSet;

use uhca::model::{Fabric, Manager, Topology};
use uhca::{Group, JoinOptions, QpOptions};
use uhca_tests::{CheckedFabric, Node, SECOND, cards, mgid, post};

#[test]
fn one_multicast_send_reaches_each_of_the_other_255_nodes_exactly_once() {
    let tree = Topology::fat_tree(16, 16, 16).unwrap();
    let fabric = CheckedFabric(Fabric::stepped_with(&tree, Manager::BuiltIn));
    let names = Vec::from_iter(cards());
    let open = |index: usize| Node::new(&fabric, names[index % names.len()]);
    let mut nodes = Vec::from_iter((0..256).map(open));
    assert_eq!(
        HashSet::<_>::from_iter(nodes.iter().map(Node::lid)).len(),
        256
    );

    let group = JoinOptions::of(mgid(1));
    let small = QpOptions::default().send_depth(1).receive_depth(2);
    let mut members = Vec::from_iter(nodes.iter().map(|node| {
        let mut qp = node.ud_qp(small);
        for buffer in node.pd.buffers(2, 64).unwrap() {
            qp.post_receive(buffer, 2).unwrap();
        }
        let membership = qp.join(&group).unwrap();
        (qp, membership)
    }));
    let groups = Vec::from_iter(members.iter().map(|(_, member)| member.wait().unwrap()));
    let group = groups[100];

    let (sender, qp) = (nodes.remove(100), &mut members[100].0);
    let address = sender.ah(group.path);
    post!(qp.send_to(uhca::Inline(b"to all"), &address, Group::QPN, group.qkey, 1));
    fabric.run_for(SECOND);
    for node in &mut nodes {
        let heard = node.succeed(2);
        assert_eq!(heard.sender.lid, sender.lid());
        assert_eq!(heard.buffer.unwrap()[40..heard.bytes as usize], *b"to all");
        assert!(node.cq.poll().unwrap().is_none());
        assert_eq!(node.slot.port_counters(1).unwrap().received_multicast, 1);
    }
    assert_eq!(sender.slot.port_counters(1).unwrap().received_multicast, 0);
}
