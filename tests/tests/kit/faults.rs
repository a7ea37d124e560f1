//! What a program sees of each fault that strikes a working card.

use std::time::Duration;

use uhca::kit::{Pair, Setup};
use uhca::{Error, Event, Options, Status};
use uhca_tests::{SECOND, assert_err, assert_says, post};

use crate::{pairs, pairs_with, send};

#[test]
fn a_lost_interrupt_only_delays_a_waiter() {
    for mut pair in pairs() {
        pair.fabric.run_for(SECOND);
        // The completion comes only after the waiter has gone to sleep.
        pair.inject("link:delay=1ms").unwrap();
        pair.inject("interrupt-lost").unwrap();
        let mut time_of_a_send = |id: u64| {
            let start = pair.fabric.now();
            send(&mut pair, id);
            assert_eq!(pair.a.wait().unwrap().ok().unwrap().id, id);
            pair.fabric.now() - start
        };
        assert!((SECOND / 10..SECOND).contains(&time_of_a_send(1)));
        assert!(time_of_a_send(2) < SECOND / 10);
    }
}

#[test]
fn a_nonsense_cqe_gives_an_error_or_a_completion_within_what_was_posted() {
    let (mut errors, mut too_long) = (0, 0);
    for seed in 0..12 {
        for mut pair in pairs_with(Setup::default().seed(seed)) {
            pair.inject("nonsense-cqe:card=1").unwrap();
            let b = &mut pair.b;
            b.qp.post_receive(b.pd.buffer(64).unwrap(), 0).unwrap();
            send(&mut pair, 1);
            assert_eq!(pair.b.wait().unwrap().ok().unwrap().id, 0);
            match pair.b.wait() {
                Err(Error::BadAnswer { .. }) => errors += 1,
                Ok(done) => {
                    assert_eq!((done.id, done.buffer.unwrap().len()), (1, 64));
                    assert!(
                        done.bytes <= 64 || done.operation == uhca::Operation::ReceiveRdmaWithImm
                    );
                    too_long += u32::from(done.status == Status::LocalLength);
                }
                Err(other) => panic!("{other}"),
            }
        }
    }
    assert!(errors > 0 && too_long > 0, "{errors}, {too_long}");
}

#[test]
fn a_nonsense_eqe_costs_no_command_and_no_completion() {
    for seed in 0..6 {
        for mut pair in pairs_with(Setup::default().seed(seed)) {
            for id in 0..4 {
                pair.inject("nonsense-eqe").unwrap();
                pair.a.device.port(1).unwrap();
                pair.inject("nonsense-eqe").unwrap();
                send(&mut pair, id);
                assert_eq!(pair.a.wait().unwrap().ok().unwrap().id, id);
            }
        }
    }
}

#[test]
fn a_link_flaps_as_often_as_asked_and_a_send_outlives_it() {
    for mut pair in pairs() {
        let events = pair.a.device.events().unwrap();
        pair.inject("link-flaps:down=20ms,times=3").unwrap();
        send(&mut pair, 1);
        assert_eq!(pair.a.wait().unwrap().status, Status::Success);
        pair.fabric.run_for(SECOND);
        let seen = std::iter::from_fn(|| events.take());
        let changes =
            seen.filter(|event| matches!(event, Event::PortDown(_) | Event::PortActive(_)));
        assert_eq!(
            changes.collect::<Vec<_>>(),
            [Event::PortDown(1), Event::PortActive(1)].repeat(3)
        );
    }
}

#[test]
fn the_command_that_is_named_fails_with_the_status_that_is_named() {
    for pair in pairs() {
        pair.fabric.run_for(SECOND);
        pair.inject("command-fails:after=1,status=0x08").unwrap();
        pair.a.qp.query().unwrap();
        assert_says(&pair.a.qp.query().unwrap_err(), &["QUERY_QP", "0x08"]);
        pair.a.qp.query().unwrap();
    }
}

/// Strikes card 0 two seconds into a wait, with a send and a receive that would never end.
fn inject_during_wait(pair: &mut Pair, fault: &str) -> Duration {
    let (qp, pd) = (&mut pair.a.qp, &pair.a.pd);
    qp.post_receive(pd.buffer(7).unwrap(), 1).unwrap();
    post!(qp.send(pd.buffer(9).unwrap(), 2));
    pair.inject(&format!("{fault}:at=2s")).unwrap();
    pair.fabric.now() + 2 * SECOND
}

#[test]
fn after_a_death_or_removal_a_waiter_wakes_with_its_buffers_and_the_card_opens_again() {
    let faults = [("firmware-dies", false), ("leaves-the-bus", true)];
    for (mut pair, (fault, is_gone)) in faults
        .into_iter()
        .flat_map(|fault| pairs().map(move |pair| (pair, fault)))
    {
        let injected_at = inject_during_wait(&mut pair, fault);
        let mut back = [(); 2].map(|()| {
            let done = pair.a.wait().unwrap();
            (done.id, done.status, done.buffer.unwrap().len())
        });
        back.sort_by_key(|(id, ..)| *id);
        assert_eq!(back, [(1, Status::Flushed, 7), (2, Status::Flushed, 9)]);
        // Only the IOMMU can stop a card that does not answer.
        assert_eq!(pair.a.slot.mappings() == 0, is_gone);
        assert!((injected_at..injected_at + SECOND).contains(&pair.fabric.now()));
        assert_err!(pair.a.wait(), Error::DeviceFailed { .. });
        assert_err!(pair.a.pd.buffer(1), Error::DeviceFailed { .. });

        let slot = pair.a.slot.clone();
        drop(pair.a);
        assert_eq!(slot.mappings(), 0);
        if is_gone {
            slot.reset();
        }
        uhca::model::open(&slot, &Options::default())
            .unwrap()
            .close()
            .unwrap();
    }
}
