//! Finding a UD QP by its service.

use uhca::cm::{Kind, SidrStatus};
use uhca_tests::on_every_pair;

use super::*;

#[test]
fn a_lookup_gives_all_that_a_datagram_needs() {
    on_every_pair(|pair| {
        let (listener, qkey) = (listen(&pair.b), 0x0123_4567);
        let [question, answer] = [216, 136].map(|len| pattern(3, len));
        let mut server = pair.b.datagram_qp(QpOptions::default().qkey(qkey));
        server
            .post_receive(pair.b.pd.buffer(45).unwrap(), 1)
            .unwrap();

        let path = path(&pair.a, &pair.b);
        let lookup = pair
            .a
            .device
            .look_up(&path, SERVICE, &question, &Terms::default())
            .unwrap();
        let incoming = listener.wait(PATIENCE).unwrap();
        let offer = incoming.offer();
        assert_eq!((offer.qp.kind, offer.path.dlid), (Kind::Ud, path.slid));
        assert_eq!(offer.private_data, question);
        assert!(lookup.outcome().is_none());
        incoming.answer(server.qpn(), qkey, &answer).unwrap();
        let found = lookup.wait(PATIENCE).unwrap();
        assert_eq!(found.private_data, answer);

        let mut client = pair.a.datagram_qp(QpOptions::default());
        let ah = pair.a.pd.create_ah(pair.a.port, &found.path).unwrap();
        post!(client.send_to(pair.a.buffer_of(b"hello"), &ah, found.qpn, found.qkey, 2));
        assert_eq!(pair.b.succeed(1).buffer.unwrap()[40..], *b"hello");
    });
}

#[test]
fn a_lookup_that_finds_nothing_says_why() {
    on_every_pair(|pair| {
        let path = path(&pair.a, &pair.b);
        let ask = || {
            pair.a
                .device
                .look_up(&path, SERVICE, &[], &Terms::default())
                .unwrap()
        };
        let error = ask().wait(PATIENCE).unwrap_err().to_string();
        assert!(error.contains("nothing there listens"), "{error}");

        let (listener, lookup) = (listen(&pair.b), ask());
        listener.wait(PATIENCE).unwrap().reject(b"no").unwrap();
        let Failure::NotFound {
            status,
            private_data,
            ..
        } = failure(lookup.wait(PATIENCE))
        else {
            panic!("not refused");
        };
        assert_eq!(
            (status, private_data),
            (SidrStatus::BY_PROGRAM, padded(b"no", 136))
        );
    });
}
