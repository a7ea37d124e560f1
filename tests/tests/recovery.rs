//! A subnet always recovers from a time of loss and link flaps, with no periodic sweep.

use std::time::Duration;

use fastrand::Rng;
use uhca::model::{Fabric, LinkFaults, Manager, Topology};
use uhca::{Group, Inline, JoinOptions, Membership, PathQuery, Qp, QpOptions, Rc, Ud};
use uhca_tests::{
    CheckedFabric, Node, SECOND, cards, connect, contents, for_each_seed, mgid, post,
};

const MINUTE: Duration = Duration::from_secs(60);

/// Nodes that are all in one group. Without a built-in SM, the first hosts one.
struct Subnet {
    members: Vec<(Qp<Ud>, Membership)>,
    _role: Option<uhca::SmRole>,
    nodes: Vec<Node>,
    fabric: CheckedFabric,
}

impl Subnet {
    fn new(topology: &Topology, manager: Manager, size: usize, random: &mut Rng) -> Self {
        let mut fabric = Fabric::stepped_with(topology, manager);
        if random.bool() {
            fabric = fabric.with_seed(random.u64(..));
        }
        let names = Vec::from_iter(cards());
        let open = |_| Node::new(&fabric, random.choice(&names).unwrap());
        let nodes = Vec::from_iter((0..size).map(open));
        let host = || nodes[0].device.manage_subnet(1, Default::default(), drop);
        let role = (manager == Manager::None).then(|| host().unwrap());
        fabric.run_for(SECOND);
        let members = nodes.iter().map(|node| {
            let qp = node.ud_qp(QpOptions::default());
            let membership = qp.join(&JoinOptions::of(mgid(1))).unwrap();
            membership.wait().unwrap();
            (qp, membership)
        });
        Self {
            members: members.collect(),
            _role: role,
            nodes,
            fabric: CheckedFabric(fabric),
        }
    }

    /// Loses this share of the packets for `time`, in which some cables flap.
    fn disrupt(&self, drop: f64, time: Duration, random: &mut Rng) {
        let mut faults = LinkFaults::default();
        (faults.drop, faults.seed) = (drop, random.u64(..));
        self.fabric.set_link_faults(faults);
        let flaps = random.u32(1..=3);
        for _ in 0..flaps {
            let down_for = random.u32(..3) * Duration::from_millis(10);
            assert!(random.choice(&self.nodes).unwrap().slot.flap(1, down_for));
            self.fabric.run_for(time / flaps);
        }
        self.fabric.set_link_faults(LinkFaults::default());
    }

    /// Each node finds its path to the next and writes to it, and all hear it in the group.
    fn exchange(&mut self) {
        let Self { nodes, members, .. } = self;
        for from in 0..nodes.len() {
            let to = &nodes[(from + 1) % nodes.len()];
            let port = to.device.wait_until_active(1, Duration::ZERO).unwrap();
            let found = nodes[from].device.find_path(1, &PathQuery::to(port.gid));
            assert_eq!(found.unwrap().path.dlid, port.lid);
            let [mut a, mut b] = [&nodes[from], to].map(|node| node.qp::<Rc>(Default::default()));
            connect(&mut a, &mut b, Default::default());
            let region = to.region_of(&[0; 5000]);
            post!(a.write(nodes[from].buffer_of(&[7; 5000]), region.remote(), 1));
            nodes[from].succeed(1);
            assert_eq!(contents(&region), [7; 5000]);

            for other in (0..nodes.len()).filter(|&other| other != from) {
                let buffer = nodes[other].buffer(64);
                members[other].0.post_receive(buffer, 2).unwrap();
            }
            let (qp, membership) = &mut members[from];
            let group = membership.wait().unwrap();
            let address = nodes[from].ah(group.path);
            post!(qp.send_to(Inline(b"to all"), &address, Group::QPN, group.qkey, 2));
            nodes.iter_mut().for_each(|node| _ = node.succeed(2));
        }
    }
}

fn recovers(topology: &Topology, manager: Manager, size: usize) {
    for_each_seed(0..10, |seed| {
        let random = &mut Rng::with_seed(seed);
        let mut subnet = Subnet::new(topology, manager, size, random);
        subnet.disrupt(0.5, MINUTE, random);
        subnet.fabric.run_for(MINUTE / 2);
        subnet.exchange();
        if seed % 10 == 0 {
            // Longer than any node takes to boot, and no trap gets through.
            subnet.disrupt(1.0, 3 * MINUTE, random);
            subnet.fabric.run_for(MINUTE / 2);
            subnet.exchange();
        }
    });
}

fn fat_tree() -> Topology {
    Topology::fat_tree(3, 2, 2).unwrap()
}

#[test]
fn one_switch_under_the_built_in_sm() {
    recovers(&Topology::default(), Manager::BuiltIn, 2);
}

#[test]
fn a_fat_tree_under_the_built_in_sm() {
    recovers(&fat_tree(), Manager::BuiltIn, 6);
}

#[test]
fn one_cable_under_a_hosted_sm() {
    recovers(&Topology::back_to_back(), Manager::None, 2);
}

#[test]
fn one_switch_under_a_hosted_sm() {
    recovers(&Topology::default(), Manager::None, 3);
}

#[test]
fn a_fat_tree_under_a_hosted_sm() {
    recovers(&fat_tree(), Manager::None, 6);
}

#[test]
fn a_node_that_never_answers_does_not_keep_a_stepped_fabric_busy() {
    let subnet = Subnet::new(
        &Topology::default(),
        Manager::BuiltIn,
        2,
        &mut Rng::with_seed(0),
    );
    // Stepped through second by second, a year would outlast any test run.
    subnet.fabric.inject("link:drop=100%");
    let node = &subnet.nodes[0];
    node.slot.flap(1, Duration::ZERO);
    assert!(node.device.wait_until_active(1, Duration::MAX).is_err());
    subnet.fabric.set_link_faults(LinkFaults::default());
    node.device.wait_until_active(1, Duration::MAX).unwrap();
}
