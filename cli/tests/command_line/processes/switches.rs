//! Direct paths follow the switch that they stand for.

use nix::sys::signal::Signal;
use uhca::{Mad, MadAddress, Patience, PortState, Status};
use uhca_ib_wire::Lid;
use uhca_ib_wire::mad::{Attribute, LinearTable, PortInfo, Route};

use super::member::{End, HASTY, Member, PATIENT};
use super::{Subnet, eventually};

/// The switch port of the second card's first port.
const SECOND_CARD: u32 = 3;

fn ask_switch(end: &End, request: Mad) -> Mad {
    let request = request.along(&Route::new(&[1]).unwrap());
    let to = MadAddress::to(Lid::PERMISSIVE);
    let response = (end.device).request_mad(1, &request, &to, Patience::default());
    let response = response.unwrap();
    assert_eq!(response.outcome(), 0);
    response
}

fn get<A: Attribute>(end: &End, modifier: u32) -> A {
    ask_switch(end, Mad::get::<A>(modifier)).value()
}

fn set<A: Attribute>(end: &End, modifier: u32, value: &A) {
    ask_switch(end, Mad::set(modifier, value));
}

fn pair() -> (Subnet, End, Member) {
    let subnet = Subnet::start("");
    let end = subnet.open("sinai");
    let mut member = Member::start(&subnet, "sinai");
    member.ask("lid");
    (subnet, end, member)
}

#[test]
fn a_lid_that_the_switch_drops_has_no_direct_path() {
    let (subnet, mut end, mut member) = pair();
    let (mut doomed, theirs) = member.reliable(&end, HASTY);
    let (mut later, _) = member.reliable(&end, PATIENT);
    let whole: LinearTable = get(&end, 0);
    let mut holed = whole;
    holed.ports[member.ask("lid").parse::<usize>().unwrap()] = LinearTable::NO_PORT;

    set(&end, 0, &holed);
    assert_eq!(end.write(&mut doomed, theirs, 8), Status::RetriesExceeded);
    set(&end, 0, &whole);
    member.ask("lid");
    subnet.fabric.signal(Signal::SIGSTOP);
    assert_eq!(end.write(&mut later, theirs, 8), Status::Success);
}

#[test]
fn a_switch_port_that_is_disabled_takes_the_far_port_down_until_it_is_enabled() {
    let (_subnet, mut end, mut member) = pair();
    let (mut doomed, theirs) = member.reliable(&end, HASTY);
    let mut port: PortInfo = get(&end, SECOND_CARD);
    port.set_state(0);

    port.set_physical_state(PortInfo::DISABLED);
    set(&end, SECOND_CARD, &port);
    assert_eq!(end.write(&mut doomed, theirs, 8), Status::RetriesExceeded);
    eventually(|| member.ask("state") == "Down");

    port.set_physical_state(PortInfo::POLLING);
    set(&end, SECOND_CARD, &port);
    eventually(|| member.ask("state") == "Active");
    let (mut new, theirs) = member.reliable(&end, PATIENT);
    assert_eq!(end.write(&mut new, theirs, 8), Status::Success);
}

#[test]
fn the_switch_sees_a_killed_members_link_go_down() {
    let (_subnet, end, member) = pair();
    let state = || get::<PortInfo>(&end, SECOND_CARD).state();
    assert_eq!(state(), PortState::Active as u8);
    drop(member);
    eventually(|| state() == PortState::Down as u8);
}
