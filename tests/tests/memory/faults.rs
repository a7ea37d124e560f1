//! No fault gives the program a buffer that the card still uses.

use std::fmt;
use std::time::Duration;

use uhca::model::{Fabric, Fault};
use uhca::{Attributes, Buffer, Cq, Error, Inline, Qp, QpOptions, QpState, Rc};
use uhca_tests::{FAMILIES, Pair, assert_err, cards, connect, for_each_seed, post};

const MOMENT: Duration = Duration::from_millis(5);

/// The buffers that a CQ gives back in a while, zeroed, whatever else it says.
fn take_buffers(cq: &mut Cq) -> Vec<Buffer> {
    let mut buffers = Vec::new();
    loop {
        match cq.wait(MOMENT) {
            Ok(completion) => buffers.extend(completion.buffer),
            Err(Error::BadAnswer { .. }) => {}
            Err(_) => break,
        }
    }
    buffers.iter_mut().for_each(|buffer| buffer.fill(0));
    buffers
}

#[track_caller]
fn assert_untouched(buffers: &[Buffer], case: impl fmt::Display) {
    let is_zero = |buffer: &Buffer| buffer.iter().all(|&byte| byte == 0);
    assert!(buffers.iter().all(is_zero), "the card wrote one, {case}");
}

#[test]
fn a_nonsense_cqe_ends_no_receive_that_the_card_keeps() {
    let fault = Fault::NonsenseCqe { after: 0 };
    for card in FAMILIES {
        for_each_seed(0..40, |seed| {
            let fabric = Fabric::stepped().with_seed(seed);
            let mut pair = Pair::new(fabric, [card; 2]);
            let (options, b) = (QpOptions::default().inline_bytes(8), &mut pair.b);
            let (is_shared, posted_early) = (seed % 2 == 0, if seed % 4 < 2 { 1 } else { 6 });
            let mut srq = b.pd.create_srq(7, 1).unwrap();
            let mut receiver: Qp = match is_shared {
                true => b.qp_with_srq(&srq, options),
                false => b.qp(options),
            };
            let mut sender: Qp = pair.a.qp(options);
            connect(&mut sender, &mut receiver, Attributes::default());
            let mut post_receives = |count: usize| {
                for buffer in (0..count).map(|_| b.buffer(8)) {
                    match is_shared {
                        true => srq.post(buffer, 0).unwrap(),
                        false => receiver.post_receive(buffer, 0).unwrap(),
                    }
                }
            };
            pair.fabric.run_for(MOMENT);
            post_receives(posted_early);
            b.slot.inject(fault);
            post!(sender.send(Inline(&[0xff; 8]), 1));
            pair.fabric.run_for(MOMENT);
            // The nonsense is in the CQ by now, and could be taken to speak of these.
            post_receives(6 - posted_early);
            let mut held = take_buffers(&mut b.cq);
            for id in 2..=6 {
                post!(sender.send(Inline(&[0xff; 8]), id));
                held.extend(take_buffers(&mut b.cq));
                assert_untouched(&held, format_args!("on {card}"));
            }
            assert_eq!(held.len(), 6);
        });
    }
}

#[test]
fn a_nonsense_cqe_ends_no_read_that_the_card_keeps() {
    for card in FAMILIES {
        for_each_seed(0..20, |seed| {
            let fabric = Fabric::stepped().with_seed(seed);
            let mut pair = Pair::new(fabric, [card; 2]);
            let (mut qp, _peer) = pair.connect::<Rc>(QpOptions::default().send_depth(2));
            let (a, source) = (&mut pair.a, pair.b.region_of(&[0xff; 8]));
            pair.fabric.run_for(MOMENT);
            a.slot.inject(Fault::NonsenseCqe { after: 0 });
            post!(qp.read(a.buffer(8), source.remote(), 1));
            a.succeed(1);
            // With the ring full again, a copy of that CQE names a request.
            a.slot.hold();
            for _ in 0..2 {
                post!(qp.read(a.buffer(8), source.remote(), 2));
            }
            let held = take_buffers(&mut a.cq);
            a.slot.release();
            pair.fabric.run_for(MOMENT);
            assert_untouched(&held, format_args!("on {card}"));
        });
    }
}

#[test]
fn a_command_that_fails_never_reports_success() {
    for (card, after) in cards().flat_map(|card| [(card, 0), (card, 1)]) {
        let mut pair = Pair::stepped(card);
        let (mut sender, mut receiver) = pair.rc();
        let (a, b, status) = (&pair.a, &mut pair.b, uhca::CommandStatus::OK);
        receiver.post_receive(b.buffer(8), 1).unwrap();
        pair.fabric.run_for(MOMENT);
        b.slot.inject(Fault::CommandFails { after, status });
        let reset = receiver.modify(QpState::Reset, &Attributes::default());
        let held = take_buffers(&mut b.cq);
        post!(sender.send(a.buffer_of(&[0xff; 8]), 1));
        assert_untouched(&held, format_args!("on {card}"));
        assert_err!(reset, Error::CommandFailed { .. });
    }
}
