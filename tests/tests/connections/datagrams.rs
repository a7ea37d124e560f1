//! Finding a UD QP by its service.

use uhca::cm::{Lookup, QpType, SidrStatus};
use uhca_tests::{assert_contains, on_every_pair};

use super::*;

/// Sends a SIDR_REQ from `a` for [`SERVICE`] on `b`.
fn look_up(pair: &Pair, path: &PathRecord, data: &[u8]) -> Lookup {
    let lookup = (pair.a.device).look_up(path, SERVICE, data, &Terms::default());
    lookup.unwrap()
}

#[test]
fn a_sidr_req_gives_all_that_a_datagram_needs() {
    on_every_pair(|pair| {
        let (listener, qkey) = (listen(&pair.b), 0x0123_4567);
        let [question, answer] = [216, 136].map(|len| pattern(3, len));
        let mut server = pair.b.ud_qp(QpOptions::default().qkey(qkey));
        server.post_receive(pair.b.buffer(45), 1).unwrap();

        let path = pair.a.path_to(&pair.b);
        let lookup = look_up(pair, &path, &question);
        let incoming = listener.wait(MAX_WAIT).unwrap();
        let offer = incoming.offer();
        assert_eq!((offer.qp.kind, offer.path.dlid), (QpType::Ud, path.slid));
        assert_eq!(offer.private_data, question);
        assert!(lookup.outcome().is_none());
        incoming.answer(server.qpn(), qkey, &answer).unwrap();
        let found = lookup.wait(MAX_WAIT).unwrap();
        assert_eq!(found.private_data, answer);

        let mut client = pair.a.ud_qp(QpOptions::default());
        let ah = pair.a.ah(found.path);
        post!(client.send_to(pair.a.buffer_of(b"hello"), &ah, found.qpn, found.qkey, 2));
        assert_eq!(pair.b.succeed(1).buffer.unwrap()[40..], *b"hello");
    });
}

#[test]
fn a_sidr_req_that_finds_nothing_says_why() {
    on_every_pair(|pair| {
        let path = pair.a.path_to(&pair.b);
        let ask = || look_up(pair, &path, &[]);
        let error = ask().wait(MAX_WAIT).unwrap_err().to_string();
        assert_contains(&error, "nothing there listens");

        let (listener, lookup) = (listen(&pair.b), ask());
        listener.wait(MAX_WAIT).unwrap().reject(b"no").unwrap();
        let Failure::NotFound {
            status,
            private_data,
            ..
        } = failure(lookup.wait(MAX_WAIT))
        else {
            panic!("not refused");
        };
        assert_eq!(
            (status, private_data),
            (SidrStatus::BY_CONSUMER, padded(b"no", 136))
        );
    });
}
