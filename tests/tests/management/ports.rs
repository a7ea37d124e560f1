//! Ports on their way to active, what an SM changes later, and paths between them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use uhca::model::Fabric;
use uhca::{
    Error, Event, Gid, Guid, JoinOptions, Lid, Mad, MadAddress, Options, PathQuery, Patience, Pkey,
    PortState, Qp, QpOptions,
};
use uhca_ib_wire::mad::{Attribute, Notice, PortCounters, PortInfo, capability, method};
use uhca_tests::mad::Recorder;
use uhca_tests::{MAX_WAIT, Node, SECOND, assert_says, card_spec, cards, mgid, post};

use crate::subnet::{Subnet, ask_locally, on_every_card, set_pkeys};

fn join(node: &Node, options: JoinOptions) -> uhca::Result<uhca::Membership> {
    node.device.join(&options.port(node.port))
}

fn port_info(node: &Node) -> PortInfo {
    let response = ask_locally(node, Mad::get::<PortInfo>(0));
    response.value::<PortInfo>().unchanged()
}

#[test]
fn a_bounded_wait_tells_no_cable_from_no_sm_and_a_later_sm_raises_events() {
    for card in cards() {
        let mut subnet = Subnet::unmanaged(Fabric::stepped_with, card);
        let (a, port) = (&subnet.a, subnet.a.port);
        let failures = || {
            let then = subnet.fabric.now();
            let waited = a.device.wait_until_active(port, 2 * SECOND).unwrap_err();
            assert_eq!((subnet.fabric.now() - then).as_secs(), 2);
            let joined = join(a, JoinOptions::of(mgid(1))).unwrap_err();
            let found = a.device.find_path(port, &PathQuery::to_lid(Lid(1)));
            [waited, joined, found.unwrap_err()]
        };
        for error in failures() {
            assert!(matches!(
                error,
                Error::NoManager {
                    state: PortState::Init,
                    ..
                }
            ));
            assert_says(&error, &["INIT", "no subnet manager", "uhca sm"]);
        }
        assert!(a.slot.unplug(port));
        for error in failures() {
            assert!(matches!(error, Error::NoLink { .. }));
            assert_says(&error, &["no link", "cable"]);
        }
        assert!(a.slot.plug(port));

        subnet.start_sm(Default::default());
        let events = subnet.a.events();
        for event in [Event::LidChanged, Event::ManagerChanged, Event::PortActive] {
            assert!(events.contains(&event(port)), "{events:?}");
        }
    }
}

#[test]
fn an_ethernet_port_is_not_waited_for() {
    let (fabric, mut spec) = (Fabric::stepped(), card_spec("connectx3"));
    (spec.ports[0].ethernet, spec.ports[0].infiniband) = (true, false);
    let device = uhca::model::open(&fabric.add_card(spec), &Options::default()).unwrap();
    let then = fabric.now();
    let error = device.wait_until_active(1, MAX_WAIT).unwrap_err();
    assert!(matches!(error, Error::EthernetPort { port: 1, .. }));
    assert_eq!(fabric.now(), then);
    device.wait_until_active(2, MAX_WAIT).unwrap();
}

#[test]
fn each_change_by_an_sm_is_one_event() {
    on_every_card(|Subnet { a, role, .. }| {
        *role = None;
        type Change = fn(&mut PortInfo);
        let changes: [(Change, &[Event]); 5] = [
            (|_| (), &[]),
            (|info| info.lid.set(700), &[Event::LidChanged(a.port)]),
            (
                |info| info.sm_lid.set(701),
                &[Event::ManagerChanged(a.port)],
            ),
            (
                |info| info.gid_prefix.set(0xfec0 << 48),
                &[Event::GidChanged(a.port)],
            ),
            (
                |info| info.set_reregister(true),
                &[Event::Reregister(a.port)],
            ),
        ];
        for (change, events) in changes {
            let mut info = port_info(a);
            change(&mut info);
            ask_locally(a, Mad::set(0, &info));
            assert_eq!(a.events(), events);
        }
        let qp: Qp = a.qp(QpOptions::default());
        assert_eq!(qp.endpoint().unwrap().lid, Lid(700));

        for events in [&[Event::PkeysChanged(a.port)][..], &[]] {
            set_pkeys(a, &[0xffff, 0x0003, 0x8003]);
            assert_eq!(a.events(), events);
        }
        assert_eq!(
            a.device.pkeys(a.port).unwrap()[..4],
            [0xffff, 3, 0x8003, 0].map(Pkey)
        );
        assert_eq!(a.device.pkey_index(a.port, Pkey(3)).unwrap(), 2);
    });
}

#[test]
fn a_path_query_names_a_class_of_service_only_if_it_has_one() {
    on_every_card(|subnet| {
        for (class, sent) in [(None, [0, 0]), (Some(0xa5), [0x0a, 0x50])] {
            let query = PathQuery::to_lid(Lid(1)).qos_class(class);
            subnet.a.device.find_path(subnet.a.port, &query).unwrap();
            let request = subnet.script().requests.pop().unwrap();
            // QoSClass is component 14 of a PathRecord, and its 12 bits start at byte 52.
            assert_eq!(request.sa().mask.get() & 1 << 14 != 0, class.is_some());
            assert_eq!(request.data()[52..54], sent);
        }
    });
}

#[test]
fn a_path_record_connects_two_qps_wherever_the_partition_is_in_their_tables() {
    on_every_card(|Subnet { a, b, .. }| {
        set_pkeys(a, &[0x8009, 0, 0xffff]);
        let (near, far) = (a.query_port(), b.query_port());
        let query = PathQuery::to(far.gid).pkey(Some(Pkey::DEFAULT));
        let out = a.device.find_path(a.port, &query).unwrap();
        let back = b
            .device
            .find_path(b.port, &PathQuery::to_lid(near.lid))
            .unwrap();
        assert_eq!(
            (out.slid, out.path.dlid, out.pkey_index),
            (near.lid, far.lid, 2)
        );
        assert_eq!(
            (back.route.dgid, back.path.global, back.pkey_index),
            (near.gid, None, 0)
        );
        assert_eq!(out.mtu, near.mtu.min(far.mtu));

        let (mut qp, mut peer): (Qp, Qp) = (a.qp(QpOptions::default()), b.qp(QpOptions::default()));
        qp.connect_with(&peer.endpoint().unwrap(), &out.attributes())
            .unwrap();
        peer.connect_with(&qp.endpoint().unwrap(), &back.attributes())
            .unwrap();
        peer.post_receive(b.buffer(8), 1).unwrap();
        post!(qp.send(a.buffer_of(b"by a map"), 2));
        assert_eq!(&b.succeed(1).buffer.unwrap()[..], b"by a map");

        let nobody = PathQuery::to(Gid::new(Gid::LINK_LOCAL_PREFIX, Guid(77)));
        assert_says(
            &b.device.find_path(b.port, &nobody).unwrap_err(),
            &["knows no path"],
        );
    });
}

#[test]
fn a_peer_reads_the_port_counters_with_or_without_a_global_route() {
    on_every_card(|Subnet { a, b, .. }| {
        let record = a.path_to(b);
        let mut counters: PortCounters = zerocopy::FromZeros::new_zeroed();
        counters.port = b.port;
        let get = Mad::get::<PortCounters>(0).carrying(&counters);
        let [first, second] = [None, Some(record.route)].map(|route| {
            let to = MadAddress::default().path(record.path.global(route));
            let response = a
                .device
                .request_mad(a.port, &get, &to, Patience::default().retries(0));
            response
                .unwrap()
                .value::<PortCounters>()
                .received_packets
                .get()
        });
        assert_eq!(second, first + 1);
    });
}

#[test]
fn a_port_shows_its_sm_and_the_firmwares_trap_about_that_is_forwarded() {
    on_every_card(|subnet| {
        let (a, host) = (&subnet.a, &subnet.host);
        let (tell, told) = std::sync::mpsc::channel();
        let error = host.host_manager(1, Recorder(tell.clone())).unwrap_err();
        assert_says(&error, &["hosts a subnet manager already"]);
        subnet.role = None;
        let _recorder = host.host_manager(1, Recorder(tell.clone())).unwrap();

        let second = a.device.host_manager(a.port, Recorder(tell)).unwrap();
        assert!(port_info(a).offers(capability::IS_SM));
        subnet.fabric.run_for(SECOND / 100);
        let lid = a.lid();
        let (trap, _) = told.try_iter().find(|(_, from)| *from == lid).unwrap();
        assert_eq!(
            (trap.method, trap.attribute.get()),
            (method::TRAP, Notice::ID)
        );
        drop(second);
        assert!(!port_info(a).offers(capability::IS_SM));
    });
}

#[test]
fn a_stepped_run_repeats_exactly() {
    let run = |card| {
        let mut subnet = Subnet::unmanaged(Fabric::stepped_with, card);
        subnet.start_sm(Default::default());
        let joins = [&subnet.a, &subnet.b].map(|node| join(node, JoinOptions::default()).unwrap());
        // Empty polls of one card serve them all.
        let polls = (0..100_000)
            .position(|_| joins.iter().all(|join| join.outcome().is_some()))
            .unwrap();
        let groups = joins.each_ref().map(|join| join.wait().unwrap());
        let requests = subnet.script().requests.clone();
        (
            polls,
            groups,
            requests,
            subnet.fabric.now(),
            subnet.a.events(),
            subnet.a.slot.counters().commands,
        )
    };
    cards().for_each(|card| assert_eq!(run(card), run(card)));
}

/// Counts the event loop's steps.
struct Steps(Arc<AtomicU32>);

impl uhca::Manager for Steps {
    fn receive(&mut self, _: Duration, _: &Mad, _: &MadAddress) {}

    fn step(&mut self, _: Duration, _: &mut dyn FnMut(&Mad, &MadAddress)) -> Option<Duration> {
        self.0.fetch_add(1, Ordering::Relaxed);
        None
    }
}

#[test]
fn an_idle_device_takes_no_steps() {
    on_every_card(|subnet| {
        let (a, fabric) = (&mut subnet.a, &subnet.fabric);
        let membership = join(a, JoinOptions::of(mgid(1))).unwrap();
        membership.wait().unwrap();
        subnet.role = None;
        let steps = Arc::<AtomicU32>::default();
        let _counting = a.device.host_manager(a.port, Steps(steps.clone())).unwrap();
        fabric.run_for(MAX_WAIT);
        assert_ne!(steps.swap(0, Ordering::Relaxed), 0);
        fabric.run_for(MAX_WAIT);
        (0..1000).for_each(|_| assert!(a.cq.poll().unwrap().is_none()));
        assert_eq!(steps.load(Ordering::Relaxed), 0);
    });
}
