//! How a test fails: by a broken rule, or by a wait that nothing can end.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use uhca::kit::Setup;
use uhca::model::Rule;
use uhca::{Attributes, Error, Status};
use uhca_tests::{assert_contains, assert_err, post};

use crate::{pairs, pairs_with};

#[track_caller]
fn assert_stalled(outcome: uhca::Result<uhca::Completion>, lines: [&str; 2]) {
    let error = outcome.unwrap_err();
    assert!(
        matches!(error, Error::TimedOut { stall: Some(_), .. }),
        "{error}"
    );
    let message = error.to_string();
    let mut listed = message.lines().skip(1);
    for (card, line) in (0..).zip(lines) {
        let found = listed.next().unwrap();
        assert!(
            found.starts_with(&format!("card {card} QP 0x")) && found.ends_with(line),
            "{message}"
        );
    }
}

#[test]
fn a_wait_for_nothing_lists_each_qp() {
    for mut pair in pairs() {
        let b = &mut pair.b;
        b.qp.post_receive(b.pd.buffer(1).unwrap(), 1).unwrap();
        let idle = |receives: u32| format!("no send is under way; receives posted: {receives}");
        assert_stalled(pair.b.wait(), [&idle(0), &idle(1)]);
    }
}

#[test]
fn a_send_that_would_try_for_ever_ends_the_wait_and_can_still_succeed() {
    for mut pair in pairs() {
        let qp = &mut pair.a.qp;
        post!(qp.send((), 1));
        let sent = pair.a.slot.counters().packets_sent;
        assert_stalled(
            pair.a.wait(),
            [
                "wait for the peer to post a receive: 1; receives posted: 0",
                "receives posted: 0",
            ],
        );
        // A day of tries would be over a hundred million.
        assert!(pair.a.slot.counters().packets_sent - sent < 10_000);
        pair.b.qp.post_receive((), 2).unwrap();
        assert_eq!(pair.a.wait().unwrap().status, Status::Success);
    }
}

#[test]
fn a_wait_that_something_will_end_is_never_cut_short() {
    // The longest delay between tries, and a time-out of hours.
    for mut pair in
        pairs_with(Setup::default().attributes(Attributes::default().min_rnr_timer(0).timeout(30)))
    {
        let qp = &mut pair.a.qp;
        post!(qp.send((), 1));
        pair.fabric.run_for(Duration::from_millis(1));
        pair.b.qp.post_receive((), 2).unwrap();
        assert_eq!(pair.a.wait().unwrap().status, Status::Success);

        pair.inject("link:drop=1").unwrap();
        let qp = &mut pair.a.qp;
        post!(qp.send((), 3));
        let early = pair.a.cq.wait(Duration::from_secs(60));
        assert_err!(early, Error::TimedOut { stall: None, .. });
        assert_eq!(pair.a.wait().unwrap().status, Status::RetriesExceeded);
    }
}

#[test]
fn a_broken_rule_fails_a_test_unless_the_test_asks_for_it() {
    for pair in pairs_with(Setup::default().seed(77)) {
        pair.b.slot.write_bar(0, 0x1234, &[0; 4]);
        let panic = catch_unwind(AssertUnwindSafe(|| drop(pair))).unwrap_err();
        let message = panic.downcast::<String>().unwrap();
        for part in [
            "with seed ",
            "card 1 broke register-access on BAR 0",
            Rule::RegisterAccess.fix(),
        ] {
            assert_contains(&message, part);
        }
    }
    for pair in pairs() {
        pair.b.slot.write_bar(0, 0x1234, &[0; 4]);
        assert_eq!(pair.fabric.broken_rules().len(), 1);
    }
}

#[test]
fn the_manual_lists_every_rule() {
    let manual = include_str!("../../../docs/model/rules.md");
    for rule in Rule::ALL {
        let mark = if rule.is_inferred() { "" } else { " *" };
        assert!(
            manual.contains(&format!("| `{}`{mark} |", rule.name())),
            "{rule:?}"
        );
    }
}
