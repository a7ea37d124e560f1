//! No panic frees memory that the card still has.
//!
//! `tracing` decides once for the process whether a log statement is on, so a thread with no logger
//! can turn it off for all. Hence this is a program of its own, whose tests first set a global one.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;

use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;
use uhca::{Access, Error, Qp, QpOptions, Status};
use uhca_tests::{FAMILIES, Pair, cards, post};

// How many more commands and answers this thread may log, if there is a limit.
thread_local!(static LEFT: Cell<Option<usize>> = const { Cell::new(None) });

/// Panics, once, in place of logging past the limit.
struct BrokenLogger;

impl<S: Subscriber> Layer<S> for BrokenLogger {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if event.metadata().target() == "uhca::driver" {
            match LEFT.take() {
                Some(0) => panic!("the logger is broken"),
                left => LEFT.set(left.map(|left| left - 1)),
            }
        }
    }
}

fn logged_pair(card: &str) -> Pair {
    static LOGGER: Once = Once::new();
    LOGGER.call_once(|| tracing_subscriber::registry().with(BrokenLogger).init());
    Pair::stepped(card)
}

fn panics(after: usize, work: impl FnOnce()) -> bool {
    LEFT.set(Some(after));
    let panicked = catch_unwind(AssertUnwindSafe(work)).is_err();
    LEFT.set(None);
    panicked
}

#[test]
fn a_panic_in_a_drop_leaves_a_peer_no_way_into_freed_memory() {
    for card in cards() {
        let mut pair = logged_pair(card);
        let (mut qp, _peer) = pair.rc();
        let region = pair.b.region_of(&[0; 64]);
        let remote = region.remote();
        assert!(panics(0, || drop(region)));
        post!(qp.write(pair.a.buffer_of(&[0xff; 64]), remote, 1));
        pair.a.expect(1, Status::RetriesExceeded);
    }
}

#[test]
fn a_panic_in_any_command_stops_the_card() {
    for card in FAMILIES {
        for after in 0.. {
            let pair = logged_pair(card);
            let node = &pair.a;
            let panicked = panics(after, || {
                let _region = node.pd.region(1 << 20, Access::all()).unwrap();
                let _qp: Qp = node.qp(QpOptions::default());
            });
            let outcome = node.pd.buffer(8);
            assert_eq!(matches!(outcome, Err(Error::DeviceFailed { .. })), panicked);
            if !panicked {
                assert!(after > 8, "{after}");
                break;
            }
        }
    }
}
