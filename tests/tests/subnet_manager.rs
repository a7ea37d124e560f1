//! Our subnet manager on a driver's port, in model fabrics that have none of their own.

use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use uhca::model::{Fabric, Manager, Topology};
use uhca::subnet::{self, SmState};
use uhca::{Error, Event, Lid, Mtu, Options, PortState, QpOptions, Rc, SmRole};
use uhca_tests::{CheckedFabric, Node, SECOND, cards, connect, post};

struct RunningSm {
    _role: SmRole,
    events: Receiver<subnet::SmEvent>,
}

impl RunningSm {
    fn on(node: &Node) -> Self {
        let (sender, events) = channel();
        let tell = move |event| _ = sender.send(event);
        let role = node
            .device
            .manage_subnet(node.port, Default::default(), tell);
        Self {
            _role: role.unwrap(),
            events,
        }
    }

    /// The roles that it has taken since it was last asked.
    fn roles(&self) -> Vec<SmState> {
        let roles = self.events.try_iter().filter_map(|event| match event {
            subnet::SmEvent::Became(role) => Some(role),
            _ => None,
        });
        roles.collect()
    }
}

fn unmanaged<const N: usize>(topology: &Topology, cards: [&str; N]) -> (CheckedFabric, [Node; N]) {
    let fabric = Fabric::stepped_with(topology, Manager::None);
    let nodes = cards.map(|card| Node::new(&fabric, card));
    (CheckedFabric(fabric), nodes)
}

fn lid(node: &Node) -> Lid {
    node.device
        .wait_until_active(node.port, SECOND)
        .unwrap()
        .lid
}

fn standing_back_for(node: &Node) -> SmState {
    SmState::StandingBack(node.query_port().guid)
}

/// Asks the SA for the path, and sends several packets' worth along it.
#[track_caller]
fn exchange(from: &mut Node, to: &mut Node) -> Mtu {
    let (_, dlid) = (lid(from), lid(to));
    let path = from.path_to(to);
    assert_eq!(path.path.dlid, dlid);
    let [mut a, mut b] = [&from, &to].map(|node| node.qp::<Rc>(QpOptions::default()));
    connect(&mut a, &mut b, Default::default());
    b.post_receive(to.buffer_of(&[0; 10_000]), 1).unwrap();
    post!(a.send(from.buffer_of(&[7; 10_000]), 2));
    assert_eq!(to.succeed(1).bytes, 10_000);
    from.succeed(2);
    path.mtu
}

#[test]
fn one_cable_and_one_sm_make_a_subnet() {
    for card in cards() {
        let (fabric, [mut a, mut b]) = unmanaged(&Topology::back_to_back(), [card, "arbel"]);
        let error = a.device.wait_until_active(1, SECOND).unwrap_err();
        assert!(matches!(error, Error::NoManager { .. }), "{error}");

        let sm = RunningSm::on(&a);
        assert_eq!((lid(&a), lid(&b)), (Lid(1), Lid(2)));
        assert_eq!(exchange(&mut a, &mut b), Mtu::B2048);
        exchange(&mut b, &mut a);
        assert!(b.events().contains(&Event::PortActive(1)));
        assert_ne!(b.device.port(2).unwrap().state, PortState::Active);

        for down_for in [Duration::ZERO, 3 * SECOND] {
            b.slot.flap(1, down_for);
            fabric.run_for(down_for);
            exchange(&mut b, &mut a);
        }
        assert_eq!(sm.roles(), [SmState::Master]);
    }
}

#[test]
fn an_sm_on_a_second_port_brings_up_both_ports_of_every_card() {
    let (_fabric, [mut a, mut b]) = unmanaged(&Topology::default(), ["connectx3", "connectx2"]);
    a.port = 2;
    let _sm = RunningSm::on(&a);
    for ports in [[2, 1], [1, 2]] {
        [a.port, b.port] = ports;
        assert_eq!(exchange(&mut a, &mut b), Mtu::B4096);
    }
}

#[test]
fn a_switched_path_between_fdr_cards_is_rated_at_56_gbps() {
    let topology = Topology::fat_tree(3, 1, 1).unwrap();
    for manager in [Manager::BuiltIn, Manager::None] {
        let fabric = CheckedFabric(Fabric::stepped_with(&topology, manager));
        let [a, b, c] =
            ["connectx3pro", "connectx3pro", "connectx3"].map(|card| Node::new(&fabric, card));
        let _sm = (manager == Manager::None).then(|| RunningSm::on(&c));
        fabric.run_for(SECOND);
        let rates = [&b, &c].map(|to| a.path_to(to).rate.unwrap().mbps());
        assert_eq!(rates, [56_000, 40_000]);
    }
}

#[test]
fn cards_come_and_go_on_a_fat_tree_that_loses_a_cable() {
    let topology = Topology::fat_tree(2, 2, 1).unwrap();
    let (fabric, [mut a]) = unmanaged(&topology, ["sinai"]);
    let _sm = RunningSm::on(&a);
    lid(&a);
    let mut b = Node::new(&fabric, "connectx3");
    exchange(&mut a, &mut b);
    for spine in topology.switches().take(2) {
        assert!(fabric.unplug(spine, 2));
        fabric.run_for(SECOND);
        exchange(&mut b, &mut a);
        fabric.plug(spine, 2);
        fabric.run_for(SECOND);
    }
    let (slot, before) = (b.slot.clone(), lid(&b));
    drop(b);
    let again = uhca::model::open(&slot, &Options::default()).unwrap();
    assert_eq!(again.wait_until_active(1, SECOND).unwrap().lid, before);
}

#[test]
fn a_second_sm_stands_back_until_the_first_ends() {
    let cards = ["sinai", "connectx3", "arbel"];
    let (fabric, [mut a, b, mut c]) = unmanaged(&Topology::default(), cards);
    let first = RunningSm::on(&b);
    let lids = [&a, &b, &c].map(lid);
    let second = RunningSm::on(&a);
    c.events();
    fabric.run_for(10 * SECOND);
    assert_eq!(first.roles(), [SmState::Master]);
    assert_eq!(second.roles(), [standing_back_for(&b)]);
    assert_eq!(c.events(), []);

    drop(first);
    fabric.run_for(5 * SECOND);
    assert_eq!(second.roles(), [SmState::Discovering, SmState::Master]);
    assert_eq!([&a, &b, &c].map(lid), lids);
    assert_eq!(c.device.port(1).unwrap().sm_lid, lids[0]);
    assert!(c.events().contains(&Event::Reregister(1)));
    exchange(&mut c, &mut a);
}

#[test]
fn of_two_sms_on_one_cable_the_lower_guid_is_master() {
    let (fabric, [mut a, mut b]) = unmanaged(&Topology::back_to_back(), ["connectx2", "sinai"]);
    a.slot.unplug(1);
    let sm = [&a, &b].map(RunningSm::on);
    a.slot.plug(1);
    fabric.run_for(5 * SECOND);
    assert_eq!(
        sm.each_ref().map(RunningSm::roles),
        [[SmState::Master], [standing_back_for(&a)]]
    );
    exchange(&mut a, &mut b);
}

#[test]
fn an_sm_that_starts_again_disturbs_no_connection() {
    let (fabric, [mut a, mut b]) = unmanaged(&Topology::default(), ["connectx3", "sinai"]);
    let sm = RunningSm::on(&a);
    let lids = [&a, &b].map(lid);
    let [mut sender, mut receiver] = [&a, &b].map(|node| node.qp::<Rc>(QpOptions::default()));
    connect(&mut sender, &mut receiver, Default::default());
    drop(sm);
    b.events();
    let _sm = RunningSm::on(&a);
    fabric.run_for(SECOND);
    assert_eq!(b.events(), [Event::Reregister(1)]);
    assert_eq!([&a, &b].map(lid), lids);
    receiver.post_receive(b.buffer_of(&[0]), 1).unwrap();
    post!(sender.send(a.buffer_of(&[7]), 2));
    b.succeed(1);
    a.succeed(2);
}
