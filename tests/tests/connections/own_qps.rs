//! What an rdma_cm on top needs: wakers, and QPs that their owner moves.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::Wake;
use std::time::Duration;

use uhca::QpState::{Init, ReadyToReceive, ReadyToSend};
use uhca::Rc;
use uhca_tests::{on_every_pair, state_of};

use super::*;

#[derive(Default)]
struct WakeCount(AtomicU32);

impl Wake for WakeCount {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

#[test]
fn events_and_attributes_are_enough_to_connect() {
    on_every_pair(|pair| {
        let (waker, terms) = (Arc::new(WakeCount::default()), Terms::default());
        let wakes = |pair: &Pair| {
            pair.fabric.run_for(Duration::from_millis(1));
            waker.0.swap(0, Ordering::Relaxed)
        };
        let listener = listen(&pair.b);
        listener.set_waker(waker.clone().into());
        let End {
            qp: mut a,
            connection: client,
        } = End::<Rc>::connect(&pair.a, &pair.a.path_to(&pair.b), &terms.retries(3));
        client.set_waker(waker.clone().into());
        a.modify(Init, &client.attributes(Init).unwrap()).unwrap();
        assert_eq!(
            failure(client.attributes(ReadyToReceive)),
            Failure::NoReplyYet
        );

        assert_eq!(wakes(pair), 1);
        let request = listener.take().unwrap();
        let mut b = pair.b.qp::<Rc>(QpOptions::default());
        assert!(listener.take().is_none() && client.take().is_none());
        let terms = terms.rnr_retries(2);
        for state in [Init, ReadyToReceive, ReadyToSend] {
            b.modify(state, &request.attributes(state, &terms)).unwrap();
        }
        let server = request.reply(&b, b"reply", &terms).unwrap();
        server.set_waker(waker.clone().into());

        assert_eq!(wakes(pair), 1);
        let Some(Event::Replied(offer)) = client.take() else {
            panic!("no reply");
        };
        assert_eq!(
            (offer.qp.qpn, offer.private_data),
            (b.qpn(), padded(b"reply", 196))
        );
        for state in [ReadyToReceive, ReadyToSend] {
            a.modify(state, &client.attributes(state).unwrap()).unwrap();
        }
        client.confirm(b"ready").unwrap();
        assert_eq!(wakes(pair), 1);
        assert_eq!(
            server.take(),
            Some(Event::Established(padded(b"ready", 224)))
        );
        both_send(pair, &mut a, &mut b);
        assert_eq!(a.query().unwrap().1.rnr_retries, Some(2));
        assert_eq!(b.query().unwrap().1.retries, Some(3));

        server.hang_up(b"bye").unwrap();
        assert_eq!(wakes(pair), 1);
        assert_eq!(
            client.take(),
            Some(Event::Disconnected(padded(b"bye", 220)))
        );
        assert_eq!(state_of(&b), ReadyToSend);
    });
}

#[test]
fn a_waker_hears_of_what_came_before_it() {
    on_every_pair(|pair| {
        let (waker, listener) = (Arc::new(WakeCount::default()), listen(&pair.b));
        let way = pair.a.path_to(&pair.b);
        let clients = [(); 2].map(|()| End::<Rc>::connect(&pair.a, &way, &Terms::default()));
        pair.fabric.run_for(Duration::from_millis(1));
        listener.set_waker(waker.clone().into());
        assert_eq!(waker.0.swap(0, Ordering::Relaxed), 2);

        let _server = End::<Rc>::accept(&pair.b, &listener);
        pair.fabric.run_for(Duration::from_millis(1));
        for client in &clients {
            client.connection.set_waker(waker.clone().into());
        }
        assert_eq!(waker.0.load(Ordering::Relaxed), 1);
    });
}
