//! What a node answers on QP0 and QP1, and what becomes of a request.

use std::time::Duration;

use uhca::model::Fabric;
use uhca::{Error, Mad, MadAddress, Path, Patience, QpOptions, Qpn};
use uhca_ib_wire::mad::{DirectedRoute, NodeInfo, QP1_QKEY, class, method};
use uhca_tests::mad::ask;
use uhca_tests::{FAMILIES, MAX_WAIT, Node, Pair, assert_says, on_every_pair, post};

fn address(node: &Node) -> MadAddress {
    MadAddress::to(node.lid())
}

#[track_caller]
fn assert_names(response: Mad, node: &Node) {
    let info: NodeInfo = response.value();
    assert_eq!((response.method, response.outcome()), (0x81, 0));
    assert_eq!(info.node_guid.get(), node.device.info().node_guid.0);
    assert_eq!(info.local_port, node.port);
}

/// A request of a maker's class, which no agent has.
fn unknown(method: u8) -> Mad {
    Mad::new(0x30, method, 0x1234, 7)
}

#[test]
fn a_node_says_what_it_is_to_others_and_to_itself() {
    on_every_pair(|Pair { a, b, .. }| {
        let get = Mad::get::<NodeInfo>(0);
        // More than either queue holds.
        for _ in 0..40 {
            assert_names(ask(a, b.lid(), get).unwrap(), b);
        }
        assert_names(ask(a, a.lid(), get).unwrap(), a);
        assert_names(
            ask(a, b.lid(), get.along(&DirectedRoute::LOCAL)).unwrap(),
            a,
        );
    });
}

#[test]
fn a_live_node_answers_from_its_thread() {
    let Pair { a, b, .. } = &Pair::new(Fabric::live(), FAMILIES);
    let long = Patience::default().timeout(MAX_WAIT);
    for (from, to) in [(a, b), (b, a)] {
        let response = (from.device).request_mad(1, &Mad::get::<NodeInfo>(0), &address(to), long);
        assert_names(response.unwrap(), to);
    }
}

#[test]
fn a_get_or_set_that_nobody_serves_is_refused_and_all_else_is_dropped() {
    on_every_pair(|Pair { a, b, .. }| {
        let sm_info = Mad::new(class::LID_ROUTED, method::GET, 0x20, 0);
        let path_record = Mad::new(class::SA, method::GET, 0x35, 0);
        let flash = Mad::new(0x0a, method::SET, 0x50, 0);
        for request in [unknown(method::GET), sm_info, path_record, flash] {
            let response = ask(a, b.lid(), request).unwrap();
            assert_eq!((response.method, response.outcome()), (0x81, 0x000c));
            assert_eq!(response.attribute, request.attribute);
        }
        let mut newer = Mad::get::<NodeInfo>(0);
        newer.base_version = 2;
        for mad in [
            newer,
            unknown(method::SEND),
            unknown(method::TRAP),
            unknown(method::GET_RESPONSE),
        ] {
            assert!(
                matches!(ask(a, b.lid(), mad), Err(Error::Unanswered { .. })),
                "{mad:?}"
            );
        }
    });
}

#[test]
fn only_a_whole_mad_of_the_right_class_is_answered_on_qp1() {
    on_every_pair(|Pair { a, b, .. }| {
        let mut qp = a.ud_qp(QpOptions::default().qkey(QP1_QKEY));
        let lid = b.lid();
        let ah = a.ah(Path::to(lid));
        qp.post_receive(a.buffer(296), 9).unwrap();
        let mut send = |a: &mut Node, class: u8, len: usize| {
            let mut bytes = vec![1, class, 1, method::GET];
            bytes.resize(len, 0);
            let (buffer, qpn) = (a.buffer_of(&bytes), Qpn::QP1);
            post!(qp.send_to(buffer, &ah, qpn, QP1_QKEY, 1));
            a.succeed(1);
        };
        // Those that are too long fail the QP, which must come back each time.
        for (class, len) in [
            (0x30, 4),
            (0x30, 255),
            (0x30, 257),
            (0x30, 500),
            (0x01, 256),
            (0x81, 256),
        ] {
            send(a, class, len);
            a.expect_silence();
        }
        send(a, 0x30, 256);
        let answer = a.succeed(9);
        assert_eq!((answer.sender.lid, answer.sender.qpn.get()), (lid, 1));
        assert_eq!(answer.buffer.unwrap()[40..46], [1, 0x30, 1, 0x81, 0, 0x0c]);
        assert_eq!(b.events(), []);
    });
}

#[test]
fn a_request_is_tried_as_often_as_it_is_told_to_be() {
    on_every_pair(|Pair { a, b, fabric }| {
        let patience = Patience::default()
            .timeout(Duration::from_millis(30))
            .retries(2);
        let (to, start) = (address(b), fabric.now());
        let error = (a
            .device
            .request_mad(a.port, &unknown(method::SEND), &to, patience))
        .unwrap_err();
        assert_eq!((fabric.now() - start).as_millis(), 90);
        assert_says(
            &error,
            &[&format!("LID {}", to.path.dlid), "3 tries", "30ms"],
        );
    });
}

#[test]
fn a_mad_that_cannot_be_sent_says_why() {
    on_every_pair(|Pair { a, b, .. }| {
        let send = |mad: Mad, to: MadAddress| a.device.send_mad(a.port, &mad, &to).unwrap_err();
        let by_the_other_port = DirectedRoute::new(&[3 - a.port]).unwrap();
        let (get, to) = (unknown(method::GET), address(b));
        assert_says(&send(get.along(&by_the_other_port), to), &["route"]);
        assert_says(&send(get, MadAddress::default()), &["LID is 0"]);
        assert_says(&send(get, to.path(to.path.sl(16))), &["a path's SL"]);
        assert_says(&send(get, to.pkey_index(1)), &["entry 1", "0x0000"]);
        assert_says(&send(get, to.pkey_index(200)), &["index is 200"]);
    });
}
