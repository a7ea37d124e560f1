//! The model's ports, cables and switches, as the driver and a manager meet them.

mod agents;
mod cables;
mod counters;
mod faulty_links;
mod large;
mod listings;
mod slow_links;
mod speeds;
mod switches;

use std::time::Duration;

use uhca::model::{Fabric, Manager, Topology};
use uhca::{Inline, Lid, Mad, MadAddress, Options, Path, Patience, Qp, Qpn, Ud};
use uhca_ib_wire::mad::{Attribute, Route};
use uhca_tests::{Node, Pair, post};

/// One card of each family.
const MIXED: [&str; 2] = ["arbel", "connectx3"];
const QKEY: u32 = 0x1111_1111;
const SECOND: Duration = Duration::from_secs(1);

fn pair_on(topology: &Topology, manager: Manager) -> Pair {
    let fabric = Fabric::stepped_with(topology, manager);
    Pair::new(fabric, MIXED, &Options::default())
}

fn lid(node: &Node) -> Lid {
    node.device.port(node.port).unwrap().lid
}

fn ask(from: &Node, to: Lid, mad: Mad) -> uhca::Result<Mad> {
    let once = Patience::default().retries(0);
    (from.device).request_mad(from.port, &mad, &MadAddress::to(to), once)
}

/// Asks the node at the end of a directed route.
fn ask_along(from: &Node, ports: &[u8], mad: Mad) -> uhca::Result<Mad> {
    ask(
        from,
        Lid::PERMISSIVE,
        mad.along(&Route::new(ports).unwrap()),
    )
}

#[track_caller]
fn get<A: Attribute>(from: &Node, ports: &[u8], modifier: u32) -> A {
    let response = ask_along(from, ports, Mad::get::<A>(modifier)).unwrap();
    assert_eq!(response.outcome(), 0);
    response.value()
}

/// Reads an attribute, changes it and writes it back. Returns the status.
fn change<A: Attribute>(
    from: &Node,
    ports: &[u8],
    modifier: u32,
    edit: impl FnOnce(&mut A),
) -> u16 {
    let mut value: A = get(from, ports, modifier);
    edit(&mut value);
    (ask_along(from, ports, Mad::set(modifier, &value)).unwrap()).outcome()
}

/// Sends four bytes, which complete whether they arrive or not.
fn send(from: &mut Node, qp: &mut Qp<Ud>, path: Path, to: Qpn) {
    let address = from.pd.create_ah(from.port, &path).unwrap();
    post!(qp.send_to(Inline(b"ping"), &address, to, QKEY, 1));
    from.succeed(1);
}
