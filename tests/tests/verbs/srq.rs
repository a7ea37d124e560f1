//! Shared receive queues.

use uhca::model::LinkFaults;
use uhca::{
    Attributes, Error, Event, Inline, Mtu, Qp, QpOptions, QpState, Reason, Srq, Status, Uc,
};
use uhca_tests::{MAX_WAIT, Pair, assert_err, connect, move_to, on_every_pair, pattern, post};

use crate::assert_refused;

fn connection(pair: &Pair, cq: &uhca::Cq, srq: &Srq) -> (Qp, Qp) {
    let mut a = pair.a.qp(QpOptions::default());
    let (node, options) = (&pair.b, QpOptions::default().port(pair.b.port));
    let mut b = (node.pd.create_qp_with_srq(&node.cq, cq, srq, &options)).unwrap();
    connect(&mut a, &mut b, Attributes::default());
    (a, b)
}

#[test]
fn receives_end_in_any_order_in_several_cqs_and_their_places_are_used_again() {
    on_every_pair(|pair| {
        let mut srq = pair.b.pd.create_srq(7, 2).unwrap();
        let mut cqs = [(); 3].map(|()| pair.b.device.create_cq(16).unwrap());
        let mut links = cqs.each_ref().map(|cq| connection(pair, cq, &srq));
        (0..)
            .zip(pair.b.pd.buffers(7, 20).unwrap())
            .for_each(|(id, buffer)| srq.post(buffer, id).unwrap());
        assert_refused(srq.post((), 7), Reason::QueueFull);

        let mut random = fastrand::Rng::with_seed(1);
        let mut in_flight = [(); 3].map(|()| std::collections::VecDeque::new());
        let (mut sent, mut posted) = (0, 7);
        while sent < 500 {
            let link = random.usize(..3);
            if sent < posted && random.bool() {
                let a = &mut links[link].0;
                post!(a.send(Inline(&pattern(sent, 20)), 0));
                pair.a.succeed(0);
                in_flight[link].push_back(sent);
                sent += 1;
            } else if let Some(id) = in_flight[link].pop_front() {
                // The n-th message takes the n-th receive, whichever QP it comes to.
                let done = cqs[link].wait(MAX_WAIT).unwrap().ok().unwrap();
                let buffer = done.buffer.unwrap();
                assert_eq!(
                    (done.id, done.qpn, &*buffer),
                    (id, links[link].1.qpn(), &pattern(id, 20)[..])
                );
                srq.post(buffer, posted).unwrap();
                posted += 1;
            }
        }
    });
}

#[test]
fn the_limit_fires_once_when_a_message_leaves_fewer() {
    on_every_pair(|pair| {
        let mut srq = pair.b.pd.create_srq(8, 1).unwrap();
        let (mut a, _b) = connection(pair, &pair.b.cq, &srq);
        (0..5).for_each(|id| srq.post((), id).unwrap());
        srq.set_limit(3).unwrap();
        for (id, fires, limit) in [(0, false, 3), (1, false, 3), (2, true, 0), (3, false, 0)] {
            post!(a.send((), id));
            pair.b.succeed(id);
            assert_eq!(
                pair.b.events(),
                Vec::from_iter(fires.then_some(Event::SrqLimit(srq.id())))
            );
            assert_eq!(srq.limit().unwrap(), limit);
        }
    });
}

#[test]
fn a_qp_that_fails_or_goes_leaves_the_receives_to_the_others() {
    on_every_pair(|pair| {
        let mut srq = pair.b.pd.create_srq(4, 1).unwrap();
        let (mut first, mut failing) = connection(pair, &pair.b.cq, &srq);
        let (mut second, survivor) = connection(pair, &pair.b.cq, &srq);
        (1..=2).for_each(|id| srq.post(pair.b.buffer(4), id).unwrap());
        assert_refused(failing.post_receive((), 9), Reason::UsesSrq);
        post!(first.send(Inline(b"last"), 0));
        pair.a.settle();
        move_to(&mut failing, QpState::Error);
        assert_eq!(pair.b.events(), [Event::LastWqeReached(failing.qpn())]);

        // The QPs keep the queue alive, and a completion outlives its QP.
        drop((srq, failing));
        post!(second.send(Inline(b"next"), 0));
        assert_eq!(*pair.b.expect(1, Status::Success).buffer.unwrap(), *b"last");
        assert_eq!(pair.b.succeed(2).qpn, survivor.qpn());
        pair.b.expect_silence();
    });
}

#[test]
fn the_largest_queue_works_and_a_larger_is_refused() {
    on_every_pair(|pair| {
        let limits = pair.b.device.info().limits;
        for (depth, max_sge) in [
            (0, 1),
            (limits.srq_depth + 1, 1),
            (1, 0),
            (1, limits.max_srq_sge + 1),
        ] {
            assert_err!(
                pair.b.pd.create_srq(depth, max_sge),
                Error::OutOfRange { .. }
            );
        }
        let srq = pair.b.pd.create_srq(limits.srq_depth, limits.max_srq_sge);
        let mut srq = srq.unwrap();
        let (pd, cq) = (&pair.a.pd, &pair.a.cq);
        let foreign = pd.create_qp_with_srq::<uhca::Rc>(cq, cq, &srq, &QpOptions::default());
        assert_err!(foreign, Error::OtherDevice { .. });

        let (mut a, _b) = connection(pair, &pair.b.cq, &srq);
        let (count, region) = (limits.max_srq_sge as usize, pair.b.region_of(&[0; 32]));
        let spans: Vec<_> = (0..count)
            .map(|index| region.span(index..=index).unwrap())
            .collect();
        srq.post(&spans[..], 1).unwrap();
        post!(a.send(pair.a.buffer_of(&pattern(1, count)), 2));
        pair.b.succeed(1);
        assert_eq!(uhca_tests::contents(&region)[..count], pattern(1, count));
    });
}

#[test]
fn receives_that_end_in_a_cq_which_is_dropped_unpolled_are_freed() {
    on_every_pair(|pair| {
        let mut srq = pair.b.pd.create_srq(3, 1).unwrap();
        for round in 0..10 {
            srq.post(pair.b.buffer(8), round).unwrap();
            let cq = pair.b.device.create_cq(8).unwrap();
            let (mut a, b) = connection(pair, &cq, &srq);
            // The CQ goes before the message in even rounds, and after the QP in odd ones.
            let cq = (round % 2 == 1).then_some(cq);
            post!(a.send((), round));
            pair.a.succeed(round);
            drop((b, cq));
        }
    });
}

#[test]
fn a_qp_that_is_dropped_in_mid_message_gives_its_receive_back() {
    on_every_pair(|pair| {
        let mut srq = pair.b.pd.create_srq(3, 1).unwrap();
        srq.post(pair.b.buffer(1 << 16), 7).unwrap();
        let mut b: Qp<Uc> = pair.b.qp_with_srq(&srq, QpOptions::default());
        let mut a: Qp<Uc> = pair.a.qp(QpOptions::default());
        connect(&mut a, &mut b, Attributes::default().mtu(Mtu::B256));
        // Of 256 packets, the first arrives and some later one does not.
        let mut faults = LinkFaults::default();
        (faults.seed, faults.drop) = (1, 0.05);
        pair.fabric.set_link_faults(faults);
        post!(a.send(pair.a.buffer(1 << 16), 0));
        pair.b.expect_silence();

        drop(b);
        assert!(pair.b.expect(7, Status::Flushed).buffer.is_some());
        assert_eq!(pair.b.events(), []);
    });
}
