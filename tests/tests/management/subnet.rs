//! Two nodes, and a third whose SM the test can watch, silence, falsify and restart.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use uhca::model::{self, Fabric, Topology};
use uhca::{Device, Group, Mad, MadAddress, Manager, Patience, Qp, QpOptions, SmRole, Ud};
use uhca_ib_wire::mad::{Attribute, DirectedRoute, McMemberRecord, PkeyTable, class};

use uhca_tests::{CheckedFabric, MAX_WAIT, Node, SECOND, cards, post};

#[derive(Default)]
pub struct Script {
    /// The requests that have reached the SA.
    pub requests: Vec<Mad>,
    /// Sees each of its answers, and says whether to send it.
    pub filter: Option<fn(&mut Mad) -> bool>,
}

struct Scripted(uhca_subnet::Manager, Arc<Mutex<Script>>);

impl Manager for Scripted {
    fn receive(&mut self, now: Duration, mad: &Mad, from: &MadAddress) {
        if mad.class == class::SA {
            self.1.lock().unwrap().requests.push(*mad);
        }
        self.0.receive(now, mad, *from);
    }

    fn step(&mut self, now: Duration, send: &mut dyn FnMut(&Mad, &MadAddress)) -> Option<Duration> {
        while let Some((mut mad, to)) = self.0.poll(now) {
            let filter = self.1.lock().unwrap().filter;
            if mad.is_smp() || filter.is_none_or(|filter| filter(&mut mad)) {
                send(&mad, &to);
            }
        }
        self.0.next_deadline()
    }
}

pub struct Subnet {
    pub a: Node,
    pub b: Node,
    pub role: Option<SmRole>,
    pub host: Device,
    script: Arc<Mutex<Script>>,
    pub fabric: CheckedFabric,
}

impl Subnet {
    /// Two of `card`, on their last ports, with no SM yet.
    pub fn unmanaged(fabric: fn(&Topology, model::Manager) -> Fabric, card: &str) -> Self {
        println!("on {card}");
        let fabric = fabric(&Topology::default(), model::Manager::None);
        let [a, b] = [(); 2].map(|()| {
            let mut node = Node::new(&fabric, card);
            node.port = node.device.info().ports;
            node
        });
        Self {
            a,
            b,
            role: None,
            host: fabric.open("sinai").unwrap(),
            script: Arc::default(),
            fabric: CheckedFabric(fabric),
        }
    }

    /// Starts an SM that knows nothing, in place of any other.
    pub fn start_sm(&mut self, options: uhca_subnet::SmOptions) {
        self.role = None;
        let manager = Scripted(uhca_subnet::Manager::new(options), self.script.clone());
        self.role = Some(self.host.host_manager(1, manager).unwrap());
        for node in [&self.a, &self.b] {
            node.device.wait_until_active(node.port, MAX_WAIT).unwrap();
        }
        self.host.wait_until_active(1, MAX_WAIT).unwrap();
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap()
    }

    /// The method, mask and join state of each request about a membership since the last call.
    pub fn requests(&self) -> Vec<(u8, u64, u8)> {
        self.fabric.run_for(10 * SECOND);
        let requests = std::mem::take(&mut self.script().requests).into_iter();
        let requests = requests.filter(|mad| mad.attribute.get() == McMemberRecord::ID);
        let summary = |mad: Mad| {
            (
                mad.method,
                mad.sa().mask.get(),
                mad.value::<McMemberRecord>().join_state(),
            )
        };
        requests.map(summary).collect()
    }
}

/// Runs `test` on each card, once an SM has brought the subnet up.
pub fn on_every_card(test: impl Fn(&mut Subnet)) {
    for card in cards() {
        let mut subnet = Subnet::unmanaged(Fabric::stepped_with, card);
        subnet.start_sm(Default::default());
        subnet.fabric.run_for(SECOND);
        let _ = (subnet.a.events(), subnet.b.events());
        test(&mut subnet);
    }
}

/// Sends an SMP to a node's own port, as an SM there would.
pub fn ask_locally(node: &Node, smp: Mad) -> Mad {
    let (smp, to) = (smp.along(&DirectedRoute::LOCAL), MadAddress::default());
    let response = (node.device).request_mad(node.port, &smp, &to, Patience::default());
    let response = response.unwrap();
    assert_eq!(response.outcome(), 0);
    response
}

pub fn set_pkeys(node: &Node, pkeys: &[u16]) {
    let pkeys = std::array::from_fn(|index| pkeys.get(index).copied().unwrap_or(0).into());
    ask_locally(node, Mad::set(0, &PkeyTable { pkeys }));
}

/// A UD QP with receives posted, whose completions carry `id`.
pub fn listener(node: &Node, id: u64) -> Qp<Ud> {
    let mut qp = node.ud_qp(QpOptions::default().send_depth(4).receive_depth(32));
    for buffer in node.pd.buffers(32, 64).unwrap() {
        qp.post_receive(buffer, id).unwrap();
    }
    qp
}

/// Sends one datagram to a group, from a QP that is not attached to it.
pub fn multicast(node: &mut Node, group: &Group) {
    let mut qp = node.ud_qp(QpOptions::default().send_depth(1).receive_depth(1));
    send(node, &mut qp, group);
}

pub fn send(node: &mut Node, qp: &mut Qp<Ud>, group: &Group) {
    let ah = node.ah(group.path);
    post!(qp.send_to(uhca::Inline(b"to all"), &ah, Group::QPN, group.qkey, 99));
    node.succeed(99);
}

/// The ids of the datagrams that come in the next second, in order of id.
pub fn received_ids(node: &mut Node) -> Vec<u64> {
    let completions = std::iter::from_fn(|| node.cq.wait(SECOND).ok());
    let mut ids: Vec<u64> = completions
        .filter_map(|completion| completion.ok().ok())
        .map(|completion| {
            assert!(completion.sender.has_grh);
            assert_eq!(
                &completion.buffer.unwrap()[40..completion.bytes as usize],
                b"to all"
            );
            completion.id
        })
        .collect();
    ids.sort();
    ids
}
