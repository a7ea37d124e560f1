//! Channels, events and sleeping.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use uhca::model::{Fabric, Fault};
use uhca::{
    Attributes, Channel, Cq, CqId, Error, Event, Qp, QpOptions, QpState, Request, Status, Trigger,
};
use uhca_tests::{MAX_WAIT, Pair, assert_err, cards, connect, move_to, on_every_pair, post};

use crate::NOWHERE;

/// A connection whose receiver completes in a CQ on a channel, with `receives` posted.
pub fn listen(pair: &Pair, receives: u64) -> (Qp, Qp, Cq, Channel) {
    let channel = pair.b.device.create_channel().unwrap();
    let cq = channel.create_cq(255).unwrap();
    let mut a: Qp = pair.a.qp(QpOptions::default());
    let mut b = pair.b.qp_with_cqs(&pair.b.cq, &cq, QpOptions::default());
    connect(&mut a, &mut b, Attributes::default());
    (0..receives).for_each(|id| b.post_receive((), id).unwrap());
    (a, b, cq, channel)
}

pub fn is_readable(descriptor: impl AsFd, within: Duration) -> bool {
    poll(
        &mut [PollFd::new(&descriptor, PollFlags::IN)],
        Some(&Timespec::try_from(within).unwrap()),
    ) == Ok(1)
}

fn take(pair: &Pair, channel: &Channel) -> Option<CqId> {
    pair.b.settle();
    channel.take()
}

pub fn drain(cq: &mut Cq) -> usize {
    std::iter::from_fn(|| cq.poll().unwrap()).count()
}

#[test]
fn each_arming_notifies_once_even_of_a_completion_that_is_already_there() {
    on_every_pair(|pair| {
        let (mut a, _b, mut cq, channel) = listen(pair, 30);
        // More rounds than the two-bit sequence number has values.
        for _ in 0..9 {
            cq.arm(Trigger::Any);
            assert_eq!(take(pair, &channel), None);
            (0..2).for_each(|id| post!(a.send((), id)));
            assert_eq!(
                [take(pair, &channel), take(pair, &channel)],
                [Some(cq.id()), None]
            );
            assert_eq!(drain(&mut cq), 2);

            post!(a.send((), 0));
            assert_eq!(take(pair, &channel), None);
            cq.arm(Trigger::Any);
            assert_eq!(channel.wait(MAX_WAIT).unwrap(), cq.id());
            assert_eq!(drain(&mut cq), 1);
        }
        assert_err!(
            channel.wait(MAX_WAIT),
            Error::TimedOut {
                waited: MAX_WAIT,
                ..
            }
        );
    });
}

/// Arms again after each notification, without polling, and counts them.
fn notifications(pair: &Pair, cq: &mut Cq, channel: &Channel, trigger: Trigger) -> usize {
    let is_notified = |_: &u8| {
        cq.arm(trigger);
        take(pair, channel).is_some()
    };
    (0..10).take_while(is_notified).count()
}

#[test]
fn a_lone_completion_notifies_once_however_often_the_cq_is_armed() {
    on_every_pair(|pair| {
        for trigger in [Trigger::Any, Trigger::Solicited] {
            let (mut a, _b, mut cq, channel) = listen(pair, 20);
            // The earlier ones stay unread, and mlx4's resize uses up an index.
            for depth in [100, 200].repeat(10) {
                post!(a.send((), Request::new(0).solicited()));
                pair.a.succeed(0);
                let first = usize::from(take(pair, &channel).is_some());
                assert_eq!(first + notifications(pair, &mut cq, &channel, trigger), 1);
                cq.resize(depth).unwrap();
                assert_eq!(notifications(pair, &mut cq, &channel, trigger), 0);
            }
        }
    });
}

#[test]
fn only_a_seeded_card_notifies_twice_of_several_completions() {
    on_every_pair(|pair| {
        let counts = BTreeSet::from_iter((0..24).map(|_| {
            let (mut a, _b, mut cq, channel) = listen(pair, 5);
            (0..5).for_each(|id| post!(a.send((), id)));
            (0..5).for_each(|id| drop(pair.a.succeed(id)));
            pair.b.settle();
            notifications(pair, &mut cq, &channel, Trigger::Any)
        }));
        let most = 1 + usize::from(pair.b.slot.fabric().seed().is_some());
        assert_eq!(counts, BTreeSet::from_iter(1..=most));
    });
}

/// The card is still armed then, so it spends its event before the channel asks for one.
#[test]
fn arming_notifies_after_a_wait_that_timed_out_or_another_qps_drop() {
    on_every_pair(|pair| {
        for timed_out in [true, false] {
            let (mut a, _b, mut cq, channel) = listen(pair, 1);
            if timed_out {
                cq.wait(Duration::from_millis(1)).unwrap_err();
            } else {
                let other: Qp = (pair.b.pd.create_qp(&cq, &cq, &QpOptions::default())).unwrap();
                assert_eq!(drain(&mut cq), 0);
                cq.arm(Trigger::Any);
                drop(other);
                assert_eq!(take(pair, &channel), Some(cq.id()));
            }
            assert_eq!(drain(&mut cq), 0);
            post!(a.send((), 0));
            assert_eq!(take(pair, &channel), None);
            assert_eq!(notifications(pair, &mut cq, &channel, Trigger::Any), 1);
        }
    });
}

#[test]
fn a_wait_that_ended_well_leaves_no_notification_owed() {
    on_every_pair(|pair| {
        let (mut a, _b, mut cq, channel) = listen(pair, 2);
        pair.a.slot.hold();
        post!(a.send((), 0));
        cq.wait(Duration::from_millis(1)).unwrap_err();
        pair.a.slot.release();
        assert_eq!(take(pair, &channel), None);
        cq.wait(MAX_WAIT).unwrap();
        post!(a.send((), 0));
        pair.b.settle();
        assert_eq!(
            notifications(pair, &mut cq, &channel, Trigger::Solicited),
            0
        );
    });
}

#[test]
fn a_solicited_arming_waits_for_a_solicited_send_or_a_failure() {
    on_every_pair(|pair| {
        let (mut a, mut b, mut cq, channel) = listen(pair, 4);
        cq.arm(Trigger::Solicited);
        post!(a.send((), 0));
        assert_eq!(take(pair, &channel), None);
        post!(a.send((), Request::new(0).solicited()));
        assert_eq!(take(pair, &channel), Some(cq.id()));
        assert_eq!(drain(&mut cq), 2);

        cq.arm(Trigger::Solicited);
        post!(a.send((), 0));
        assert_eq!(take(pair, &channel), None);
        move_to(&mut b, QpState::Error);
        assert_eq!(take(pair, &channel), Some(cq.id()));
    });
}

#[test]
fn moderation_holds_a_notification_for_a_count_or_a_time() {
    on_every_pair(|pair| {
        let (mut a, _b, mut cq, channel) = listen(pair, 4);
        let moderated = cq.moderate(3, Duration::from_millis(5));
        if !pair.b.device.info().card.starts_with("connectx") {
            return assert_err!(
                moderated,
                Error::NotOffered {
                    feature: "CQ moderation",
                    ..
                }
            );
        }
        moderated.unwrap();
        cq.arm(Trigger::Any);
        for expected in [None, None, Some(cq.id())] {
            post!(a.send((), 0));
            assert_eq!(take(pair, &channel), expected);
        }
        drain(&mut cq);

        cq.arm(Trigger::Any);
        let start = pair.fabric.now();
        post!(a.send((), 0));
        channel.wait(MAX_WAIT).unwrap();
        // A seeded card may put off the doorbell, the CQE, the event and the interrupt.
        let late = pair.fabric.now() - start - Duration::from_millis(5);
        let most = pair.b.slot.fabric().seed().map_or(0, |_| 4 * 66);
        assert!(late <= Duration::from_micros(most), "{late:?}");
        assert_err!(
            cq.moderate(1, Duration::from_secs(1)),
            Error::OutOfRange { .. }
        );
    });
}

#[test]
fn a_descriptor_is_readable_exactly_while_there_is_something_to_take() {
    for card in cards() {
        let pair = Pair::new(Fabric::live(), [card; 2]);
        let (mut a, _b) = pair.rc();
        let (mut second, other_peer) = pair.rc();
        let (inbox, other_inbox) = (&pair.b.events, pair.b.device.events().unwrap());
        assert!(!is_readable(inbox, Duration::ZERO));

        post!(a.write(uhca::Inline(&[1]), NOWHERE, 0));
        post!(second.write(uhca::Inline(&[1]), NOWHERE, 0));
        assert!(is_readable(inbox, MAX_WAIT) && inbox.take().is_some());
        assert!(is_readable(inbox, MAX_WAIT));
        assert_eq!(inbox.take(), Some(Event::AccessViolation(other_peer.qpn())));
        assert!(!is_readable(inbox, Duration::ZERO));
        (0..2).for_each(|_| {
            assert!(matches!(
                other_inbox.wait(MAX_WAIT),
                Ok(Event::AccessViolation(_))
            ))
        });
    }
}

#[test]
fn no_wake_up_is_lost_between_two_sleeping_threads() {
    const ROUNDS: u64 = 2000;
    for card in cards() {
        let mut pair = Pair::new(Fabric::live(), [card; 2]);
        let (mut a, mut b, mut cq, channel) = listen(&pair, 1);
        let quiet = |id| Request::new(id).signalled(false);
        std::thread::scope(|scope| {
            // One side sleeps in poll(2) on its channel, and the other in `Cq::wait`.
            scope.spawn(|| {
                for round in 0..ROUNDS {
                    while cq.poll().unwrap().is_none() {
                        cq.arm(Trigger::Any);
                        assert!(
                            is_readable(&channel, Duration::from_secs(60)),
                            "round {round}"
                        );
                        channel.take();
                    }
                    b.post_receive((), 0).unwrap();
                    post!(b.send((), quiet(round)));
                    drain(&mut pair.b.cq);
                }
            });
            for round in 0..ROUNDS {
                a.post_receive((), round).unwrap();
                post!(a.send((), quiet(round)));
                pair.a.succeed(round);
            }
        });
    }
}

#[test]
fn a_sleeper_wakes_when_another_thread_drops_its_qp() {
    for card in cards() {
        let mut pair = Pair::new(Fabric::live(), [card; 2]);
        let (mut a, _b) = pair.rc();
        a.post_receive((), 1).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| pair.a.expect(1, Status::Flushed));
            std::thread::sleep(Duration::from_millis(20));
            drop(a);
        });
    }
}

#[test]
fn what_a_dropped_qp_leaves_notifies_whether_armed_before_or_after() {
    on_every_pair(|pair| {
        for armed_before in [true, false] {
            let (_a, b, mut cq, channel) = listen(pair, 2);
            if armed_before {
                cq.arm(Trigger::Any);
            }
            drop(b);
            if !armed_before {
                assert_eq!(channel.take(), None);
                cq.arm(Trigger::Any);
            }
            assert!(is_readable(&channel, Duration::ZERO));
            assert_eq!([channel.take(), channel.take()], [Some(cq.id()), None]);
            assert_eq!(drain(&mut cq), 2);
        }
    });
}

#[test]
fn an_overrun_and_a_dead_card_notify_the_channel() {
    on_every_pair(|pair| {
        let (mut a, mut b, mut cq, channel) = listen(pair, 0);
        cq.resize(1).unwrap();
        cq.arm(Trigger::Solicited);
        for id in 0..4 {
            b.post_receive((), id).unwrap();
            post!(a.send((), id));
        }
        assert_eq!(channel.wait(MAX_WAIT).unwrap(), cq.id());
        assert!(pair.b.events().contains(&Event::CqError(cq.id())));

        let mut cq = channel.create_cq(1).unwrap();
        cq.arm(Trigger::Any);
        pair.b.slot.inject(Fault::FirmwareDies);
        pair.fabric.run_for(Duration::from_secs(5));
        assert_eq!(channel.take(), Some(cq.id()));
        cq.arm(Trigger::Any);
        assert_eq!(channel.take(), Some(cq.id()));
        assert_err!(cq.poll(), Error::DeviceFailed { .. });
    });
}
