//! Link speeds up to FDR, as cards, switches and the driver show them.

use uhca::model::{self, Fabric, Manager, Topology};
use uhca::{Mad, Options, PathQuery, PortState, Speed};
use uhca_ib_wire::mad::{MellanoxPortInfo, PortInfo, capability};
use uhca_tests::mad::{ask_along, change, get};
use uhca_tests::{MAX_WAIT, Node, Pair, card_spec};

#[test]
fn each_card_links_to_a_switch_at_its_best_speed() {
    for (card, speed, lane_mbps, rate) in [
        ("sinai", Speed::Sdr, 2_500, "10 Gb/s"),
        ("connectx3", Speed::Qdr, 10_000, "40 Gb/s"),
        ("connectx3pro", Speed::Fdr, 14_000, "56 Gb/s"),
    ] {
        let Pair { a, b, .. } = &Pair::stepped(card);
        let [near, far] = [a, b].map(|node| node.device.wait_until_active(1, MAX_WAIT).unwrap());
        assert_eq!((near.speed, near.lane_mbps), (speed, lane_mbps));
        assert_eq!(near.rate().to_string(), rate);
        let record = a.device.find_path(1, &PathQuery::to(far.gid)).unwrap();
        assert_eq!(record.rate, Some(near.rate()));

        assert!(a.slot.unplug(1));
        assert_eq!(a.device.port(1).unwrap().speed, Speed::Sdr);
    }
}

#[test]
fn a_switch_shows_the_capability_on_port_0_and_the_speed_on_the_others() {
    let fabric = Fabric::stepped_with(&Topology::default(), Manager::None);
    let node = Node::new(&fabric, "connectx3pro");
    let own: PortInfo = get(&node, &[1], 0);
    let cabled: PortInfo = get(&node, &[1], own.local_port.into());
    assert!(own.offers(capability::EXTENDED_SPEEDS));
    assert_eq!(cabled.capabilities.get(), 0);
    assert_eq!((cabled.extended_speed(), cabled.speed()), (1, 4));
}

#[test]
fn an_sm_can_hold_a_link_to_fdr10_and_then_to_qdr() {
    let fabric = Fabric::stepped_with(&Topology::back_to_back(), Manager::None);
    let Pair { a, b, .. } = &Pair::new(fabric, ["connectx3pro"; 2]);
    let retrained = || {
        assert!(a.slot.unplug(1) && a.slot.plug(1));
        let [near, far] = [a, b].map(|node| node.device.port(1).unwrap());
        assert_eq!((near.state, near.speed), (PortState::Init, far.speed));
        near.speed
    };
    let allow = |modifier: u32, extended: u8| {
        change(a, &[], modifier, |info: &mut PortInfo| {
            *info = info.unchanged();
            info.set_extended_speeds_enabled(extended);
        })
    };
    let (none, edr, all) = (30, 2, 31);
    assert_eq!((allow(0, none), retrained()), (0, Speed::Fdr));
    let knowing = PortInfo::KNOWS_EXTENDED_SPEEDS;
    assert_eq!((allow(knowing, edr), retrained()), (0x1c, Speed::Fdr));
    assert_eq!((allow(knowing, none), retrained()), (0, Speed::Fdr10));

    let mut own: MellanoxPortInfo = get(a, &[], 0);
    own.set_fdr10_enabled(false);
    own.set_changes_speeds(true);
    ask_along(a, &[], Mad::set(0, &own)).unwrap();
    assert_eq!(retrained(), Speed::Qdr);
    assert_eq!((allow(knowing, all), retrained()), (0, Speed::Fdr));
}

/// Four lanes carry 32 Gb/s at QDR, 40 at FDR10 and 54.5 at FDR. A lane of this slot carries 7.9.
#[test]
fn whether_the_slot_is_the_ceiling_goes_by_the_links_line_code() {
    for (speeds, lanes, is_ceiling) in [
        (0x07, 5, false),
        (0x0f, 5, true),
        (0x0f, 6, false),
        (0x1f, 6, true),
        (0x1f, 7, false),
    ] {
        let mut spec = card_spec("connectx3pro");
        spec.speeds = speeds;
        spec.negotiated_link.lanes = lanes;
        let device = model::open(&Fabric::stepped().add_card(spec), &Options::default()).unwrap();
        let port = device.wait_until_active(1, MAX_WAIT).unwrap();
        let found = device.info().pcie.unwrap().slot_is_ceiling(&[port]);
        assert_eq!(found, is_ceiling, "{} in x{lanes}", port.speed);
    }
}
