//! Connections whose QPs the CM moves.

use std::time::Duration;

use uhca::cm::{QpType, RejectReason};
use uhca::model::Fabric;
use uhca::{QpState, Rc, Status, Uc};
use uhca_tests::{assert_contains, assert_err, move_to, on_every_pair, state_of};

use super::*;

#[test]
fn private_data_of_full_length_goes_with_every_step() {
    on_every_pair(|pair| {
        let (listener, terms) = (listen(&pair.b), Terms::default());
        let [request, reply, dreq_data, drep_data] = [92, 196, 220, 224].map(|len| pattern(1, len));
        // They start on port 1, whichever port the connection is on.
        let [mut a, mut b]: [Qp; 2] = [&pair.a, &pair.b].map(|node| {
            node.pd
                .create_qp(&node.cq, &node.cq, &QpOptions::default())
                .unwrap()
        });

        let path = pair.a.path_to(&pair.b);
        let client = send_req(&pair.a, &path, &a, &request).unwrap();
        let incoming = listener.wait(MAX_WAIT).unwrap();
        let offer = incoming.offer();
        assert_eq!((offer.qp.qpn, offer.qp.kind), (a.qpn(), QpType::Rc));
        assert_eq!((offer.gid, offer.path.dlid), (path.sgid, path.slid));
        assert_eq!(offer.guid, pair.a.device.info().node_guid);
        assert_eq!(offer.private_data, request);
        let server = incoming.accept(&mut b, &reply, &terms).unwrap();
        assert_eq!(client.establish(&mut a, MAX_WAIT).unwrap(), reply);
        server.establish(&mut b, MAX_WAIT).unwrap();
        both_send(pair, &mut a, &mut b);

        b.post_receive(pair.b.buffer(1), 3).unwrap();
        client.disconnect(&mut a, &dreq_data).unwrap();
        assert_eq!(
            server.wait(MAX_WAIT).unwrap(),
            Event::Disconnected(dreq_data)
        );
        server.disconnect(&mut b, &drep_data).unwrap();
        pair.b.expect(3, Status::Flushed);
        assert_eq!(
            client.wait(MAX_WAIT).unwrap(),
            Event::Disconnected(drep_data)
        );
        for end in [client, server] {
            assert_eq!(end.wait(MAX_WAIT).unwrap(), Event::TimeWaitOver);
        }
    });
}

#[test]
fn unreliable_connections_are_made_alike() {
    on_every_pair(|pair| {
        let (mut a, mut b) = established::<Uc>(pair);
        both_send(pair, &mut a.qp, &mut b.qp);
    });
}

#[test]
fn neither_end_reads_deeper_than_the_other_serves() {
    on_every_pair(|pair| {
        let (a, b) = established::<Rc>(pair);
        let [a, b] = [a, b].map(|end| end.qp.query().unwrap().1);
        let serves = |node: &Node| Some(node.device.info().limits.max_dest_rd_atomic);
        assert_eq!(
            [a.max_rd_atomic, b.max_dest_rd_atomic],
            [serves(&pair.b); 2]
        );
        assert_eq!(
            [b.max_rd_atomic, a.max_dest_rd_atomic],
            [serves(&pair.a); 2]
        );
    });
}

#[test]
fn a_refusal_comes_in_words_and_spares_the_qp() {
    on_every_pair(|pair| {
        let path = pair.a.path_to(&pair.b);
        let mut client = End::<Rc>::connect(&pair.a, &path, &Terms::default());
        let error = client.establish().unwrap_err().to_string();
        assert_contains(&error, "TCP port 7471: nothing there listens");

        let (listener, mut qp) = (listen(&pair.b), client.qp);
        let mut refused = |refuse: &dyn Fn(uhca::cm::Incoming)| {
            let client = send_req(&pair.a, &path, &qp, &[]);
            refuse(listener.wait(MAX_WAIT).unwrap());
            match failure(client.unwrap().establish(&mut qp, MAX_WAIT)) {
                Failure::Rejected {
                    reason,
                    private_data,
                    ..
                } => (reason, private_data),
                other => panic!("{other:?}"),
            }
        };
        let why = pattern(2, 148);
        assert_eq!(
            refused(&|request| request.reject(&why).unwrap()),
            (RejectReason::BY_CONSUMER, why)
        );
        assert_eq!(refused(&drop).0, RejectReason::BY_CONSUMER);
        let with_uc = refused(&|request| {
            let mut qp: Qp<Uc> = pair.b.qp(QpOptions::default());
            let wrong = failure(request.accept(&mut qp, &[], &Terms::default()));
            assert!(matches!(wrong, Failure::WrongKind { .. }));
            assert_eq!(state_of(&qp), QpState::Init);
        });
        assert_eq!(with_uc.0, RejectReason::INVALID_TRANSPORT);
        assert_eq!(state_of(&qp), QpState::Init);
    });
}

#[test]
fn a_port_connects_to_itself() {
    on_every_pair(|pair| {
        let (node, listener) = (&pair.a, listen(&pair.a));
        let mut client = End::<Rc>::connect(node, &node.path_to(node), &Terms::default());
        let mut server = End::<Rc>::accept(node, &listener);
        client.establish().unwrap();
        server.establish().unwrap();
        let (region, qp) = (node.region_of(b"mirror"), &mut client.qp);
        post!(qp.read(node.buffer(6), region.remote(), 1));
        assert_eq!(pair.a.succeed(1).buffer.as_deref(), Some(&b"mirror"[..]));
    });
}

#[test]
fn reset_qps_connect_again() {
    on_every_pair(|pair| {
        let (End { qp: mut a, .. }, End { qp: mut b, .. }) = established::<Rc>(pair);
        move_to(&mut a, QpState::Reset);
        move_to(&mut b, QpState::Reset);
        let (listener, terms) = (listen(&pair.a), Terms::default());
        let path = pair.b.path_to(&pair.a);
        let client = send_req(&pair.b, &path, &b, &[]).unwrap();
        let request = listener.wait(MAX_WAIT).unwrap();
        let server = request.accept(&mut a, &[], &terms).unwrap();
        client.establish(&mut b, MAX_WAIT).unwrap();
        server.establish(&mut a, MAX_WAIT).unwrap();
        both_send(pair, &mut a, &mut b);
    });
}

#[test]
fn a_wrong_qp_or_path_is_named() {
    let pair = Pair::stepped("sinai");
    let (a, mut b) = established::<Rc>(&pair);
    let mut other: Qp = pair.a.qp(QpOptions::default());
    let wrong = failure(a.connection.disconnect(&mut other, &[]));
    assert!(matches!(wrong, Failure::WrongQp { .. }));
    let foreign = a.connection.establish(&mut b.qp, MAX_WAIT);
    assert_err!(foreign, Error::OtherDevice { what: "QP", .. });
    let backwards = pair.b.path_to(&pair.a);
    let foreign = send_req(&pair.a, &backwards, &other, &[]);
    assert_err!(foreign, Error::OtherDevice { what: "path", .. });
}

#[test]
fn a_server_on_its_own_thread_takes_many_clients_of_a_live_fabric() {
    const CLIENTS: usize = 40;
    let pair = Pair::new(Fabric::live(), ["arbel", "connectx3"]);
    let (a, b) = (pair.a, pair.b);
    let (listener, path) = (listen(&b), a.path_to(&b));
    let server = std::thread::spawn(move || {
        let ends: Vec<End<Rc>> = (0..CLIENTS).map(|_| End::accept(&b, &listener)).collect();
        for mut end in ends {
            end.establish().unwrap();
            assert!(matches!(end.event(), Event::Disconnected(_)));
        }
    });
    // More than the backlog holds, so some have to ask again.
    let terms = Terms::default().response_time(17);
    let clients: Vec<End<Rc>> = (0..CLIENTS)
        .map(|_| End::connect(&a, &path, &terms))
        .collect();
    for mut client in clients {
        client
            .connection
            .establish(&mut client.qp, Duration::from_secs(60))
            .unwrap();
    }
    server.join().unwrap();
}
