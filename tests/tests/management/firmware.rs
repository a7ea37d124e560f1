//! Firmware that reports an SM's Sets in events, or answers them all by itself.

use uhca::model::{self, CardSpec, Fabric, Fault, Opcode, Topology};
use uhca::{
    Device, Error, Event, JoinOptions, Lid, Mad, MadAddress, Options, PathQuery, Patience, Pkey,
};
use uhca_fw_cmds::Family;
use uhca_ib_wire::mad::{Attribute, NodeInfo, PkeyTable, PortInfo, SlToVlTable};
use uhca_tests::mad::Recorder;
use uhca_tests::{CheckedFabric, MAX_WAIT, Node, SECOND, assert_says, card_spec, mgid};

fn secure_host() -> CardSpec {
    let mut spec = card_spec("connectx3pro");
    spec.secure_host = true;
    spec
}

fn open(fabric: &Fabric, spec: CardSpec) -> Device {
    model::open(&fabric.add_card(spec), &Options::default()).unwrap()
}

/// Changes an attribute of the port with this LID, as an SM on `from` would.
fn change<A: Attribute>(fabric: &Fabric, from: &Node, lid: Lid, edit: impl FnOnce(&mut A)) {
    let ask = |mad: Mad| {
        let (to, patience) = (MadAddress::to(lid), Patience::default());
        let response = from.device.request_mad(1, &mad, &to, patience).unwrap();
        assert_eq!(response.outcome(), 0);
        response.value()
    };
    let mut value = ask(Mad::get::<A>(0));
    edit(&mut value);
    ask(Mad::set(0, &value));
    fabric.run_for(SECOND / 100);
}

#[test]
fn a_secure_host_finds_paths_and_joins_groups() {
    let fabrics = (0..4).map(|seed| Fabric::stepped().with_seed(seed));
    for fabric in fabrics.chain([Fabric::stepped(), Fabric::live()]) {
        let fabric = CheckedFabric(fabric);
        let mut without_events = secure_host();
        without_events.limits.features.port_management_events = false;
        for spec in [secure_host(), without_events] {
            let device = open(&fabric, spec);
            let port = device.wait_until_active(2, MAX_WAIT).unwrap();
            let path = device.find_path(2, &PathQuery::to(port.gid)).unwrap();
            assert_eq!((path.slid, path.path.dlid), (port.lid, port.lid));
            let membership = device.join(&JoinOptions::of(mgid(1)).port(2)).unwrap();
            membership.wait().unwrap();
        }
    }
}

#[test]
fn each_set_by_another_node_is_one_event_whoever_answers_it() {
    for spec in CardSpec::all().chain([secure_host()]) {
        println!("on {}, secure: {}", spec.name, spec.secure_host);
        let host_picks_vls = spec.family == Family::Mlx4;
        let fabric = CheckedFabric(Fabric::stepped());
        let (device, other) = (open(&fabric, spec), Node::new(&fabric, "sinai"));
        let lid = device.wait_until_active(1, MAX_WAIT).unwrap().lid;
        other.device.wait_until_active(1, MAX_WAIT).unwrap();
        fabric.run_for(SECOND);
        let inbox = device.events().unwrap();
        let events = || Vec::from_iter(std::iter::from_fn(|| inbox.take()));

        change(&fabric, &other, lid, |table: &mut PkeyTable| {
            table.pkeys[5].set(0x8005)
        });
        assert_eq!(events(), [Event::PkeysChanged(1)]);
        assert_eq!(device.pkeys(1).unwrap()[5], Pkey(0x8005));

        change(&fabric, &other, lid, |info: &mut PortInfo| {
            *info = info.unchanged()
        });
        assert_eq!(events(), []);

        // An SL that is mapped to VL15 is closed.
        change(&fabric, &other, lid, |map: &mut SlToVlTable| {
            map.lanes[0] = 0xf0
        });
        let closed = device.find_path(1, &PathQuery::to_lid(lid)).unwrap_err();
        if host_picks_vls {
            assert_says(&closed, &["VL"]);
        }

        change(&fabric, &other, lid, |info: &mut PortInfo| {
            *info = info.unchanged();
            info.sm_lid.set(701);
            info.set_reregister(true);
        });
        assert_eq!(events(), [Event::ManagerChanged(1), Event::Reregister(1)]);
    }
}

#[test]
fn a_secure_host_neither_sees_nor_sends_an_smp() {
    let fabric = CheckedFabric(Fabric::stepped());
    let slot = fabric.add_card(secure_host());
    let device = model::open(&slot, &Options::default()).unwrap();
    let port = device.wait_until_active(1, MAX_WAIT).unwrap();
    let passed_on = |command: &model::CommandRecord| {
        command.opcode == Opcode::MAD_IFC && command.modifier >> 16 != 0
    };
    assert!(!slot.last_commands().iter().any(passed_on));

    let (get, switch) = (Mad::get::<NodeInfo>(0), MadAddress::to(port.sm_lid));
    let unanswered = device.request_mad(1, &get, &switch, Patience::default());
    assert!(unanswered.is_err());
    // The port has counted the SM's SMPs, which would pass for a program's packets.
    assert_says(&device.traffic().unwrap_err(), &["secure-host"]);

    let unmanaged = Fabric::stepped_with(&Topology::default(), model::Manager::None);
    let device = open(&unmanaged, secure_host());
    let manager = Recorder(std::sync::mpsc::channel().0);
    let refusal = device.host_manager(1, manager).unwrap_err();
    assert!(matches!(refusal, Error::SecureHost { .. }));
    assert_says(&refusal, &["secure-host", "another node"]);
}

#[test]
fn a_connectx_that_overheats_says_so_and_goes_on() {
    for card in ["connectx2", "connectx3", "connectx3pro"] {
        let fabric = CheckedFabric(Fabric::stepped());
        let node = Node::new(&fabric, card);
        node.device.wait_until_active(1, MAX_WAIT).unwrap();
        fabric.run_for(SECOND);
        node.events();
        node.slot.inject(Fault::Overheats { celsius: 300 });
        fabric.run_for(SECOND);
        let events = node.events();
        assert!(
            matches!(events[..], [Event::Overheated { celsius: 300, .. }]),
            "{events:?}"
        );
        node.device.port(1).unwrap();
    }
}
