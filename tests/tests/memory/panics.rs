//! No panic frees memory that the card still has.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use uhca::model::Fabric;
use uhca::{Access, Error, Options, Qp, QpOptions, Rc, Status};
use uhca_tests::{Pair, cards, post};

/// Panics in place of logging a command or an answer, after so many.
struct PanicAfter(AtomicUsize);

impl<S: Subscriber> Layer<S> for PanicAfter {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if event.metadata().target() == "uhca::driver" && self.0.fetch_sub(1, SeqCst) == 0 {
            panic!("the logger is broken");
        }
    }
}

fn panics(after: usize, work: impl FnOnce()) -> bool {
    let logger = tracing_subscriber::registry().with(PanicAfter(after.into()));
    tracing::subscriber::with_default(logger, || catch_unwind(AssertUnwindSafe(work)).is_err())
}

#[test]
fn a_panic_in_a_drop_leaves_a_peer_no_way_into_freed_memory() {
    for card in cards() {
        let mut pair = Pair::new(Fabric::stepped(), [card; 2], &Options::default());
        let (mut qp, _peer) = pair.connect::<Rc>(QpOptions::default());
        let region = pair.b.region_of(&[0; 64]);
        let remote = region.remote();
        assert!(panics(0, || drop(region)));
        post!(qp.write(pair.a.buffer_of(&[0xff; 64]), remote, 1));
        pair.a.expect(1, Status::RetriesExceeded);
    }
}

#[test]
fn a_panic_in_any_command_stops_the_card() {
    for card in ["sinai", "connectx3"] {
        for after in 0.. {
            let pair = Pair::new(Fabric::stepped(), [card; 2], &Options::default());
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
