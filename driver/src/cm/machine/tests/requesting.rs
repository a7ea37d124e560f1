use super::*;
use crate::Attributes;
use crate::cm::terms::round_trip;
use crate::verbs::TO_READY;

/// What we say when we stop waiting for an answer to our request.
fn withdrawal(id: Id) -> Rej {
    Rej {
        remote_id: 0,
        detail_bytes: 8,
        detail: field("\0\0\0\0\0\0\0\x0a"),
        ..refusal(id, Subject::OTHER, RejectReason::TIMEOUT)
    }
}

#[test]
fn a_request_a_reply_and_a_confirmation_make_a_connection() {
    let (mut script, id, sent) = Script::requesting();
    let expected = Req {
        local_id: id,
        guid: OWN.0,
        qpn: OWN.2,
        responder_resources: 16,
        initiator_depth: 128,
        flow_control: true,
        psn: sent.psn,
        retries: 7,
        mtu: 4,
        rnr_retries: 7,
        local_lid: OWN.1,
        remote_lid: PEER.1,
        local_gid: gid(OWN.0),
        remote_gid: gid(PEER.0),
        rate: 3,
        private_data: field("hi"),
        ..request()
    };
    assert_eq!(sent, expected);
    assert_eq!(failure(script.confirm(id, &[])), Failure::NoReplyYet);

    script.gets(reply(id));
    let Some(Event::Replied(offer)) = script.exchange(id).events.pop_front() else {
        panic!("no reply");
    };
    assert_eq!((offer.qp.qpn, offer.guid), (PEER.2, PEER.0));
    assert_eq!(offer.private_data, field::<196>("reply"));
    // Each message names the PSN and the RNR retries of the *other* end.
    let attributes = Attributes::default()
        .port(2)
        .pkey_index(2)
        .path(record().path)
        .mtu(Mtu::B2048)
        .dest_qpn(PEER.2)
        .rq_psn(sent.psn)
        .sq_psn(Psn::new(0xb5))
        .max_dest_rd_atomic(16)
        .max_rd_atomic(2)
        .min_rnr_timer(12)
        .timeout(19)
        .retries(7)
        .rnr_retries(6);
    let agreement = &script.exchange(id).agreement;
    assert_eq!(agreement.attributes(&TO_READY), attributes);

    script.confirm(id, b"go").unwrap();
    script.says(said!(ours Rtu, id, private_data: field("go")));
    assert_eq!(script.run_timers(), None);
}

#[test]
fn the_wait_for_an_acknowledgement_is_the_one_that_linux_works_out() {
    for (lifetime, delay, code) in [
        (18, 15, 19),
        (14, 15, 16),
        (13, 15, 16),
        (12, 15, 15),
        (0, 0, 2),
        (63, 31, 31),
    ] {
        assert_eq!(round_trip(lifetime, delay), code, "{lifetime} {delay}");
    }
}

#[test]
fn an_unanswered_request_is_repeated_and_then_withdrawn() {
    let (mut script, id, sent) = Script::requesting();
    for _ in 0..15 {
        script.after(INTERVAL);
        script.says(sent);
    }
    script.after(INTERVAL);
    script.says(withdrawal(id));
    let (lid, tries) = (PEER.1, 16);
    script.reports(id, [Event::Failed(Failure::Unanswered { lid, tries })]);
    script.gets(said!(theirs Rep, id));
    script.answers(refusal(id, Subject::REPLY, RejectReason::INVALID_ID));
}

#[test]
fn a_receipt_buys_the_peer_time_once() {
    let (mut script, id, sent) = Script::requesting();
    script.gets(said!(theirs Mra, id, subject: Subject::REPLY, service_time: 31));
    script.gets(said!(theirs Mra, id, service_time: 24));
    for _ in 0..15 {
        script.gets(said!(theirs Mra, id, service_time: 31));
        script.after(SERVICE_TIME + INTERVAL);
        script.says(sent);
    }
    script.after(SERVICE_TIME + INTERVAL);
    script.says(withdrawal(id));
}

#[test]
fn a_repeated_reply_gets_a_receipt_and_later_the_confirmation() {
    let (mut script, id, _) = Script::requesting();
    script.gets(reply(id));
    script.gets(reply(id));
    script.answers(said!(ours Mra, id, subject: Subject::REPLY, service_time: 24));
    script.confirm(id, b"go").unwrap();
    let ready = script.next();
    script.gets(reply(id));
    assert_eq!(script.next(), ready);
    assert_eq!(script.exchange(id).events.len(), 1);
}

#[test]
fn a_second_acceptance_of_one_request_is_refused() {
    let (mut script, id, _) = Script::requesting();
    script.gets(reply(id));
    script.gets(Rep {
        local_id: 7,
        ..reply(id)
    });
    script.answers(Rej {
        remote_id: 7,
        ..refusal(id, Subject::REPLY, RejectReason::INVALID_ID)
    });
    assert_eq!(script.exchange(id).phase, Phase::ReplyReceived);
}

#[test]
fn a_rejection_gives_its_reason_in_words() {
    let (mut script, id, _) = Script::requesting();
    // Linux has no name for a request that it refuses at once.
    let reason = RejectReason::INVALID_SERVICE;
    script.gets(said!(theirs Rej, id, local_id: 0, reason: reason, private_data: field("no")));
    let rejected = Failure::Rejected {
        service: SERVICE,
        reason,
        private_data: field::<148>("no").into(),
    };
    assert_eq!(failure(script.confirm(id, &[])), rejected);
    assert_eq!(
        rejected.to_string(),
        "the peer refused the connection for TCP port 7471: nothing there listens for that \
         service; start the server, or check the port"
    );
    script.after(TIME_WAIT);
    script.reports(id, [Event::Failed(rejected), Event::TimeWaitOver]);
}

#[test]
fn a_reply_can_be_refused_and_then_is_again() {
    let (mut script, id, _) = Script::requesting();
    script.gets(reply(id));
    script.hang_up(id, b"no").unwrap();
    let refused = Rej {
        private_data: field("no"),
        ..refusal(id, Subject::REPLY, RejectReason::BY_PROGRAM)
    };
    script.says(refused);
    script.gets(reply(id));
    script.says(refused);
}

#[test]
fn a_dropped_request_is_withdrawn() {
    let (mut script, id, _) = Script::requesting();
    script.release(id);
    script.says(withdrawal(id));
    script.forgets();
}

#[test]
fn a_reply_from_a_qp_that_we_think_connected_ends_both_connections() {
    let (mut script, old) = Script::established();
    let other = qp().qpn(Qpn::new(0xac));
    let new = script
        .connect(&record(), SERVICE, other, &[], &Terms::default())
        .unwrap();
    script.next();
    script.gets(reply(new));
    script.says(said!(ours Dreq, old, remote_qpn: PEER.2));
    script.says(refusal(new, Subject::REPLY, RejectReason::STALE));
    script.reports(new, [Event::Failed(Failure::Stale { qpn: PEER.2 })]);
}

#[test]
fn a_request_through_a_router_has_no_lids() {
    let (mut script, mut record) = (Script::new(), record());
    record.route = record.route.hop_limit(9).flow_label(8).traffic_class(7);
    record.path.global = Some(record.route);
    script
        .connect(&record, SERVICE, qp(), &[], &Terms::default())
        .unwrap();
    let letter = script.outbox.remove(0);
    let Message::Req(sent) = letter.message else {
        panic!("{letter:?}");
    };
    assert_eq!(letter.peer.path, record.path);
    assert_eq!([sent.local_lid, sent.remote_lid], [Lid::PERMISSIVE; 2]);
    let global = (
        sent.subnet_local,
        sent.hop_limit,
        sent.flow_label,
        sent.traffic_class,
    );
    assert_eq!(global, (false, 9, 8, 7));
}

#[test]
fn a_wrong_call_sends_nothing() {
    let (mut script, ..) = Script::requesting();
    let (terms, other) = (Terms::default(), qp().qpn(Qpn::new(0xac)));
    for (qp, data, terms, message) in [
        (
            other,
            &[0; 93][..],
            terms,
            "the length of the private data is 93; it must be from 0 to 92",
        ),
        (
            other,
            &[],
            terms.retries(8),
            "retries is 8; it must be from 0 to 7",
        ),
        (other, &[], terms.rnr_retries(8), "rnr_retries is 8"),
        (other, &[], terms.timeout(Some(32)), "timeout is 32"),
        (other, &[], terms.response_time(32), "response_time is 32"),
        (
            other,
            &[],
            terms.message_retries(16),
            "message_retries is 16",
        ),
        (other.kind(Kind::Ud), &[], terms, "of the kind Rc, not Ud"),
        (qp(), &[], terms, "QP 0x0000aa has a connection already"),
    ] {
        let error = script
            .connect(&record(), SERVICE, qp, data, &terms)
            .unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
    assert_eq!(script.exchanges.len(), 1);
}
