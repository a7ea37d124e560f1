//! Polling for several completions at once, and what a batch costs in register accesses.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};

use uhca::{Completion, Cq, Error, Inline, Path, Qp, QpOptions, QpState, Rc, Request, Status, Ud};
use uhca_tests::{Node, Pair, assert_err, connect, move_to, on_every_pair, post};

fn poll_up_to(cq: &mut Cq, most: usize) -> Vec<Completion> {
    let mut all = Vec::new();
    let polled = cq.poll_each(most, |done| all.push(done)).unwrap();
    assert!(polled == all.len() && polled <= most);
    all
}

fn ids(cq: &mut Cq, most: usize) -> Vec<u64> {
    poll_up_to(cq, most).iter().map(|done| done.id).collect()
}

/// Gives each node a CQ of `depth`.
fn shrink_cqs(pair: &mut Pair, depth: u32) {
    for node in [&mut pair.a, &mut pair.b] {
        node.cq = node.device.create_cq(depth).unwrap();
    }
}

fn send_each(node: &Node, qp: &mut Qp, ids: std::ops::Range<u64>) {
    post!(qp, send(Inline(&[id as u8]), id) for id in ids);
    node.settle();
}

#[test]
fn any_mix_of_requests_comes_back_whole_and_in_each_queues_order() {
    on_every_pair(|pair| {
        // Neither the CQs nor the queues end where the runs do.
        shrink_cqs(pair, 127);
        let options = QpOptions::default().send_depth(45).receive_depth(45);
        let mut ends = [(); 2].map(|()| pair.connect::<Rc>(options));
        let [mut ours, mut theirs] =
            [&pair.a, &pair.b].map(|node| node.pd.buffers(90, 16).unwrap());
        let (mut random, mut id) = (fastrand::Rng::with_seed(7), 0);
        for _ in 0..30 {
            // The id, whether it is signalled and whether it has a buffer; the id, length and immediate.
            let mut sent = [(); 2].map(|()| VecDeque::new());
            let mut received = [(); 2].map(|()| VecDeque::new());
            for (end, (a, b)) in ends.iter_mut().enumerate() {
                let (mut batch, is_plain) = (a.batch(), random.bool());
                for left in (0..random.u32(1..=45)).rev() {
                    id += 1;
                    let mut unusual = || !is_plain && random.u8(..4) == 0;
                    let (signalled, has_buffer) = (!unusual() || left == 0, !unusual());
                    let immediate = unusual().then_some(id as u32);
                    let request = Request::new(id).signalled(signalled);
                    let request = immediate.map_or(request, |value| request.immediate(value));
                    let message = vec![id as u8; random.usize(1..=16)];
                    b.post_receive(theirs.pop().unwrap(), id).unwrap();
                    if has_buffer {
                        let mut buffer = ours.pop().unwrap();
                        buffer.set_len(message.len()).unwrap();
                        buffer.copy_from_slice(&message);
                        batch.send(buffer, request).unwrap();
                    } else {
                        batch.send(Inline(&message), request).unwrap();
                    }
                    if signalled || has_buffer {
                        sent[end].push_back((id, signalled, has_buffer));
                    }
                    received[end].push_back((id, message, immediate));
                }
                batch.submit();
            }
            for _ in 0..1000 {
                for done in poll_up_to(&mut pair.a.cq, random.usize(..50)) {
                    let end = usize::from(done.qpn == ends[1].0.qpn());
                    let found = (done.id, done.signalled, done.buffer.is_some());
                    assert_eq!(Some(found), sent[end].pop_front());
                    ours.extend(done.ok().unwrap().buffer);
                }
                for done in poll_up_to(&mut pair.b.cq, random.usize(..50)) {
                    let end = usize::from(done.qpn == ends[1].1.qpn());
                    let (done, expected) = (done.ok().unwrap(), received[end].pop_front());
                    let message = done.buffer.as_ref().unwrap()[..done.bytes as usize].to_vec();
                    assert_eq!(Some((done.id, message, done.immediate)), expected);
                    theirs.extend(done.buffer);
                }
                if sent.iter().all(VecDeque::is_empty) && theirs.len() == 90 {
                    break;
                }
                pair.a.settle();
            }
            assert_eq!((ours.len(), theirs.len()), (90, 90));
        }
    });
}

#[test]
fn each_datagram_of_a_run_has_its_own_sender_and_immediate_with_or_without_an_srq() {
    on_every_pair(|pair| {
        let options = QpOptions::default();
        let mut senders = [(); 2].map(|()| pair.a.ud_qp(options));
        let (ah, mut srq) = (
            pair.a.ah(Path::to(pair.b.lid())),
            pair.b.pd.create_srq(40, 1).unwrap(),
        );
        let mut shared: Qp<Ud> = pair.b.qp_with_srq(&srq, options);
        shared.activate().unwrap();
        for (mut receiver, uses_srq) in [(pair.b.ud_qp(options), false), (shared, true)] {
            let mut expected = Vec::new();
            // More immediates than one run takes, and then some datagrams with none.
            for id in 0..40 {
                match uses_srq {
                    true => srq.post(pair.b.buffer(100), id).unwrap(),
                    false => receiver.post_receive(pair.b.buffer(100), id).unwrap(),
                }
                let (sender, message) = (
                    &mut senders[id as usize % 2],
                    vec![id as u8; id as usize % 9],
                );
                let immediate = (id < 35).then_some(id as u32);
                let request = immediate
                    .into_iter()
                    .fold(Request::new(id), Request::immediate);
                post!(sender.send_to(Inline(&message), &ah, receiver.qpn(), options.qkey, request));
                pair.a.succeed(id);
                pair.a.settle();
                expected.push((id, sender.qpn(), pair.a.lid(), immediate, message));
            }
            let found = poll_up_to(&mut pair.b.cq, 50).into_iter().map(|done| {
                let (sender, message) = (done.sender, done.data().to_vec());
                (done.id, sender.qpn, sender.lid, done.immediate, message)
            });
            assert_eq!(Vec::from_iter(found), expected);
        }
    });
}

#[test]
fn a_full_queue_on_a_full_cq_takes_a_request_for_each_completion() {
    on_every_pair(|pair| {
        shrink_cqs(pair, 7);
        let (mut a, _b) = pair.connect::<Rc>(QpOptions::default().send_depth(7));
        let (region, mut next) = (pair.b.region_of(&[0]), 0);
        (0..7).for_each(|id| post!(a.write(Inline(&[1]), region.remote(), id)));
        for _ in 0..10 {
            pair.a.settle();
            let again = |done: Completion| {
                assert_eq!((done.id, done.status), (next, Status::Success));
                post!(a.write(Inline(&[1]), region.remote(), next + 7));
                next += 1;
            };
            assert_eq!(pair.a.cq.poll_each(7, again).unwrap(), 7);
        }
        assert_eq!(pair.a.events(), []);
    });
}

#[test]
fn a_panic_in_the_closure_leaves_later_messages_with_their_own_receives() {
    on_every_pair(|pair| {
        let (mut a, mut b) = pair.rc();
        (0..6).for_each(|id| b.post_receive(pair.b.buffer(1), id).unwrap());
        send_each(&pair.a, &mut a, 0..1);
        pair.b.succeed(0);
        send_each(&pair.a, &mut a, 1..5);
        let poll = || pair.b.cq.poll_each(9, |done| assert_ne!(done.id, 2));
        assert!(catch_unwind(AssertUnwindSafe(poll)).is_err());

        send_each(&pair.a, &mut a, 5..6);
        let later = poll_up_to(&mut pair.b.cq, 9);
        assert_eq!(later.last().map(|done| done.id), Some(5));
        for done in later {
            assert_eq!(*done.buffer.unwrap(), [done.id as u8]);
        }
    });
}

#[test]
fn a_panic_in_the_closure_leaves_an_srqs_later_receives_their_own_buffers() {
    on_every_pair(|pair| {
        let mut srq = pair.b.pd.create_srq(8, 1).unwrap();
        let options = QpOptions::default();
        let (mut a, mut b) = (pair.a.qp(options), pair.b.qp_with_srq(&srq, options));
        connect(&mut a, &mut b, Default::default());
        // The card hears of all that fit, though the first that does not is a panic.
        let fill = || {
            srq.post_several(|batch| {
                (0..1000).for_each(|id| batch.receive(pair.b.buffer(1), id).unwrap())
            })
        };
        assert!(catch_unwind(AssertUnwindSafe(fill)).is_err());
        send_each(&pair.a, &mut a, 0..1);
        pair.b.succeed(0);
        send_each(&pair.a, &mut a, 1..5);
        let poll = || pair.b.cq.poll_each(9, |done| assert_ne!(done.id, 2));
        assert!(catch_unwind(AssertUnwindSafe(poll)).is_err());

        send_each(&pair.a, &mut a, 5..8);
        let later = poll_up_to(&mut pair.b.cq, 9);
        assert_eq!(later.last().map(|done| done.id), Some(7));
        for done in later {
            assert_eq!(*done.buffer.unwrap(), [done.id as u8]);
        }
    });
}

#[test]
fn a_quick_poll_takes_a_success_and_leaves_a_failure() {
    on_every_pair(|pair| {
        let (mut a, _b) = pair.rc();
        let region = pair.b.region_of(&[0]);
        for (id, offset) in [(0, 0), (1, 0), (2, 1)] {
            post!(a.write(Inline(&[1]), region.remote().offset(offset), id));
        }
        pair.a.succeed(0);
        pair.a.settle();
        assert!(pair.a.cq.poll_quickly(|done| assert_eq!(done.id, 1)));
        assert!(!pair.a.cq.poll_quickly(|done| panic!("{done:?}")));
        let failed = pair.a.cq.poll().unwrap().unwrap();
        assert_eq!((failed.id, failed.status), (2, Status::RemoteAccess));
    });
}

#[test]
fn a_run_ends_where_its_qp_was_reset() {
    on_every_pair(|pair| {
        let (mut a, mut b) = pair.rc();
        let region = pair.b.region_of(&[0]);
        let write = |a: &mut Qp, id| post!(a.write(Inline(&[1]), region.remote(), id));
        write(&mut a, 0);
        pair.a.succeed(0);
        (1..4).for_each(|id| write(&mut a, id));
        // The peer has no receive for it.
        send_each(&pair.a, &mut a, 4..5);
        move_to(&mut a, QpState::Reset);
        move_to(&mut b, QpState::Reset);
        connect(&mut a, &mut b, Default::default());
        (5..8).for_each(|id| write(&mut a, id));
        pair.a.settle();
        let all = poll_up_to(&mut pair.a.cq, 9);
        let flushed = |done: &Completion| (done.id, done.status == Status::Flushed);
        assert!(all.iter().map(flushed).eq((1..8).map(|id| (id, id == 4))));
    });
}

#[test]
fn an_error_waits_for_the_call_after_the_completions() {
    on_every_pair(|pair| {
        shrink_cqs(pair, 3);
        let (mut a, _b) = pair.rc();
        let region = pair.b.region_of(&[0]);
        (0..6).for_each(|id| post!(a.write(Inline(&[1]), region.remote(), id)));
        pair.a.settle();
        assert_eq!(ids(&mut pair.a.cq, 9), [0, 1, 2]);
        let next = pair.a.cq.poll_each(9, |done| panic!("{done:?}"));
        assert_err!(next, Error::CqOverrun { .. });
    });
}

#[test]
fn the_data_path_writes_one_register_for_a_batch_of_sends_and_reads_none() {
    on_every_pair(|pair| {
        let (mut a, mut b) = pair.rc();
        let slots = [pair.a.slot.clone(), pair.b.slot.clone()];
        let accesses = || {
            let counters = slots.each_ref().map(|slot| slot.counters());
            counters.map(|counters| (counters.register_writes, counters.register_reads))
        };
        // A seeded card may yet have to complete its last answer to the SM, which raises an event.
        for node in [&mut pair.a, &mut pair.b] {
            node.settle();
            assert!(node.cq.poll().unwrap().is_none());
        }
        for len in [1, 16, 128] {
            let mut buffers = pair.b.pd.buffers(len, 1).unwrap();
            let [(writes, reads), receiver] = accesses();
            let mut batch = b.receive_batch();
            (buffers.drain(..)).for_each(|buffer| batch.receive(buffer, 0).unwrap());
            batch.submit();
            send_each(&pair.a, &mut a, 0..len as u64);
            for node in [&mut pair.a, &mut pair.b] {
                let done = poll_up_to(&mut node.cq, len);
                assert_eq!(done.len(), len);
                assert!(node.cq.poll().unwrap().is_none());
                // Freeing the region would take a command.
                buffers.extend(done.into_iter().filter_map(|done| done.buffer));
            }
            assert_eq!(accesses(), [(writes + 1, reads), receiver]);
        }
    });
}
