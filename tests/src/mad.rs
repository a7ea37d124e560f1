//! MADs from a node. A request is tried once, so that a lost one shows.

use std::sync::mpsc::Sender;
use std::time::Duration;

use uhca::{Lid, Mad, MadAddress, Manager, Patience};
use uhca_ib_wire::mad::{Attribute, DirectedRoute};

use crate::Node;

/// Sends a request to a LID, and returns the response.
pub fn ask(from: &Node, to: Lid, mad: Mad) -> uhca::Result<Mad> {
    let once = Patience::default().retries(0);
    (from.device).request_mad(from.port, &mad, &MadAddress::to(to), once)
}

/// Sends an SMP along a directed route, and returns the response.
pub fn ask_along(from: &Node, ports: &[u8], mad: Mad) -> uhca::Result<Mad> {
    let route = DirectedRoute::new(ports).unwrap();
    ask(from, Lid::PERMISSIVE, mad.along(&route))
}

/// Gets an attribute from the end of a directed route.
#[track_caller]
pub fn get<A: Attribute>(from: &Node, ports: &[u8], modifier: u32) -> A {
    let response = ask_along(from, ports, Mad::get::<A>(modifier)).unwrap();
    assert_eq!(response.outcome(), 0);
    response.value()
}

/// Gets an attribute, edits it and sets it. Returns the status.
pub fn change<A: Attribute>(
    from: &Node,
    ports: &[u8],
    modifier: u32,
    edit: impl FnOnce(&mut A),
) -> u16 {
    let mut value: A = get(from, ports, modifier);
    edit(&mut value);
    (ask_along(from, ports, Mad::set(modifier, &value)).unwrap()).outcome()
}

/// An SM that sends nothing, and passes on each MAD that it gets, with its sender's LID.
pub struct Recorder(pub Sender<(Mad, Lid)>);

impl Manager for Recorder {
    fn receive(&mut self, _: Duration, mad: &Mad, from: &MadAddress) {
        self.0.send((*mad, from.path.dlid)).unwrap();
    }

    fn step(&mut self, _: Duration, _: &mut dyn FnMut(&Mad, &MadAddress)) -> Option<Duration> {
        None
    }
}
