//! A served card's link comes up only once its host has finished starting, however slow that is.

use std::time::Duration;

use uhca::model::{Fabric, Manager, Topology};
use uhca::{Device, Options, PortState};
use uhca_hw_model::VfioUserServer;
use uhca_tests::{SECOND, card_spec, cards};

const MS: Duration = Duration::from_millis(1);

/// Our driver plays the guest's, from just after it has started the ports of each card.
fn on_served_cards(test: impl Fn(&Fabric, &Device)) {
    for card in cards() {
        let fabric = Fabric::stepped_with(&Topology::default(), Manager::None);
        let slot = fabric.add_card(card_spec(card));
        let dir = tempfile::tempdir().unwrap();
        let _server = VfioUserServer::listen((*slot).clone(), &dir.path().join("card")).unwrap();
        let device = uhca::model::open(&slot, &Options::default()).unwrap();
        test(&fabric, &device);

        slot.flap(1, Duration::ZERO);
        assert!(wait_for_link(&fabric, &device, || ()) >= 500 * MS);
    }
}

/// Looks at the port ten times a second, and does `meanwhile` as often. Returns the time taken.
fn wait_for_link(fabric: &Fabric, device: &Device, meanwhile: impl Fn()) -> Duration {
    let start = fabric.now();
    while device.port(1).unwrap().state == PortState::Down {
        assert!(fabric.now() - start < 60 * SECOND, "it never comes up");
        meanwhile();
        fabric.run_for(100 * MS);
    }
    fabric.now() - start
}

#[test]
fn a_quick_host_that_only_looks_at_its_port_waits_half_a_second() {
    on_served_cards(|fabric, device| {
        let waited = wait_for_link(fabric, device, || ());
        assert!((500 * MS..=600 * MS).contains(&waited), "{waited:?}");
    });
}

#[test]
fn a_slow_host_may_pause_for_seconds_and_still_be_starting() {
    on_served_cards(|fabric, device| {
        for _ in 0..200 {
            device.create_cq(1).unwrap();
            fabric.run_for(20 * MS);
        }
        let waited = wait_for_link(fabric, device, || ());
        assert!((2 * SECOND..10 * SECOND).contains(&waited), "{waited:?}");
    });
}

#[test]
fn a_host_that_never_stops_setting_things_up_has_its_link_after_twenty_seconds() {
    on_served_cards(|fabric, device| {
        let waited = wait_for_link(fabric, device, || drop(device.create_cq(1).unwrap()));
        assert_eq!(waited.as_secs_f32().round(), 20.0);
    });
}
