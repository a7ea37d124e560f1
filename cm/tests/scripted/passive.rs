use super::*;

/// A request from another QP of the peer.
fn another(number: u32) -> Req {
    Req {
        local_id: number,
        qpn: Qpn::new(number),
        ..req()
    }
}

#[test]
fn a_rep_offers_no_more_than_both_ends_allow() {
    let (mut script, id, sent) = Script::rep_sent();
    let expected = message!(ours Rep, id, qpn: OWN.2, psn: sent.psn, responder_resources: 16,
        initiator_depth: 2, ack_delay: 15, failover: Rep::NO_FAILOVER, flow_control: true,
        rnr_retries: 7, guid: OWN.0, private_data: field("yes"));
    assert_eq!(sent, expected);
    script.has_params(id, sent.psn, Mtu::B1024, 5);

    let (mut script, id) = Script::req_received();
    let terms = Terms::default()
        .responder_resources(4)
        .initiator_depth(0)
        .timeout(Some(9));
    let (reply, params) = script.prepare_rep(id, qp(), &[], &terms).unwrap();
    assert_eq!((reply.responder_resources, reply.initiator_depth), (4, 0));
    assert_eq!(params.timeout(), 9);
}

#[test]
fn a_repeated_req_reaches_the_program_once() {
    let (mut script, id) = Script::req_received();
    script.receives(req());
    script.responds(message!(ours Mra, id, service_time: 24));
    script.reply(id, qp(), &[], &Terms::default()).unwrap();
    let reply = script.next().message;
    script.receives(req());
    script.responds(reply);
    script.receives(message!(theirs Rtu, id));
    script.receives(message!(theirs Rtu, id));
    script.receives(req());
    assert_eq!(script.cm_id(id).events.len(), 1);
    assert!(script.backlog(SERVICE).waiting.is_empty());
}

#[test]
fn a_rej_is_repeated_for_as_long_as_the_peer_may_retry() {
    let (mut script, id) = Script::req_received();
    script.reject(id, RejectReason::BY_CONSUMER, b"no").unwrap();
    script.release(id);
    let sent_rej = Rej {
        private_data: field("no"),
        ..rej(id, MessageCode::REQUEST, RejectReason::BY_CONSUMER)
    };
    script.responds(sent_rej);
    script.now += 15 * (CM_TIMEOUT + MRA_TIMEOUT);
    script.run_timers();
    script.receives(req());
    script.responds(sent_rej);
    script.ends_empty();
}

#[test]
fn comm_est_stands_in_for_a_lost_rtu() {
    let (mut script, id, _) = Script::rep_sent();
    script.on_comm_est(PEER.2);
    script.reports(id, []);
    script.on_comm_est(OWN.2);
    script.receives(message!(theirs Rtu, id));
    script.reports(id, [Event::Established(vec![])]);
    assert_eq!(script.run_timers(), None);
}

#[test]
fn a_dreq_stands_in_for_a_lost_rtu() {
    let (mut script, id, _) = Script::rep_sent();
    script.receives(message!(theirs Dreq, id, remote_qpn: OWN.2));
    script.reports(
        id,
        [
            Event::Established(vec![]),
            Event::Disconnected(vec![0; 220]),
        ],
    );
}

#[test]
fn a_rep_is_retried_with_the_timeout_of_the_req() {
    let mut script = Script::listening();
    script.receives(Req {
        local_response_time: 19,
        message_retries: 2,
        ..req()
    });
    let id = script.takes();
    script.reply(id, qp(), &[], &Terms::default()).unwrap();
    let reply = script.next().message;
    script.after(CM_TIMEOUT / 2);
    script.responds(reply);
    script.receives(message!(theirs Mra, id, subject: MessageCode::REPLY, service_time: 24));
    script.after(MRA_TIMEOUT + CM_TIMEOUT / 2);
    script.responds(reply);
    script.after(MRA_TIMEOUT + CM_TIMEOUT / 2);
    let gave_up = script.next().message;
    assert!(matches!(
        gave_up,
        Message::Rej(Rej {
            reason: RejectReason::TIMEOUT,
            ..
        })
    ));
    assert!(is_unanswered(&script.reports_failure(id), 3));
}

#[test]
fn an_unusable_req_is_rejected_without_the_program() {
    use RejectReason as R;
    let spoilt = |spoil: fn(&mut Req)| {
        let mut req = req();
        spoil(&mut req);
        req
    };
    for (bad, reason) in [
        (
            spoilt(|r| r.service = ServiceId::udp(7471)),
            R::INVALID_SERVICE,
        ),
        (spoilt(|r| r.transport.0 = 2), R::INVALID_TRANSPORT),
        (spoilt(|r| r.extended_transport = 1), R::INVALID_TRANSPORT),
        (spoilt(|r| r.remote_gid = gid(Guid(9))), R::INVALID_GID),
        (spoilt(|r| r.local_lid = Lid(0)), R::INVALID_LID),
        (spoilt(|r| r.local_lid = Lid(0xc000)), R::INVALID_LID),
        (spoilt(|r| r.local_lid = Lid::PERMISSIVE), R::INVALID_LID),
        (spoilt(|r| r.mtu = 0), R::INVALID_MTU),
        (spoilt(|r| r.mtu = 5), R::INVALID_MTU),
    ] {
        let mut script = Script::listening();
        script.receives(bad);
        script.responds(rej(0, MessageCode::REQUEST, reason));
        assert!(script.is_empty());
    }
}

#[test]
fn a_req_through_a_router_is_answered_the_way_that_it_came() {
    let mut script = Script::listening();
    script.receives(Req {
        local_lid: Lid::PERMISSIVE,
        sl: 9,
        subnet_local: false,
        hop_limit: 5,
        ..req()
    });
    let id = script.takes();
    let global = GlobalRoute::default().dgid(gid(PEER.0)).hop_limit(5);
    assert_eq!(
        script.cm_id(id).params.peer.path,
        record().peer.path.global(Some(global))
    );
}

#[test]
fn a_qp_of_the_wrong_transport_rejects_the_req() {
    let (mut script, id) = Script::req_received();
    let result = script.reply(id, qp().kind(QpType::Uc), &[], &Terms::default());
    assert!(
        matches!(failure(result), Failure::WrongKind { needed, given, .. }
        if (needed, given) == (QpType::Rc, QpType::Uc))
    );
    script.responds(rej(
        id,
        MessageCode::REQUEST,
        RejectReason::INVALID_TRANSPORT,
    ));
}

#[test]
fn a_full_backlog_is_silent_until_it_has_room() {
    let mut script = Script::listening();
    (1..=1000).for_each(|number| script.receives(another(number)));
    assert_eq!(script.cm_ids().len(), 2);
    script.takes();
    script.receives(another(1000));
    script.takes();
    let last = script.takes();
    assert_eq!(script.cm_id(last).remote_id, 1000);
}

#[test]
fn a_withdrawn_req_leaves_the_backlog_or_fails_its_acceptance() {
    let timeout_rej = message!(theirs Rej, 0, subject: MessageCode::OTHER, reason: RejectReason::TIMEOUT,
        detail: field("\0\0\0\0\0\0\0\x0b"));
    let mut script = Script::listening();
    script.receives(req());
    script.receives(Rej {
        detail: field("another"),
        ..timeout_rej
    });
    assert_eq!(script.backlog(SERVICE).waiting.len(), 1);
    script.receives(timeout_rej);
    assert!(script.backlog(SERVICE).waiting.is_empty());
    script.ends_empty();

    let (mut script, id) = Script::req_received();
    script.receives(timeout_rej);
    let late = failure(script.reply(id, qp(), &[], &Terms::default()));
    assert!(matches!(
        late,
        Failure::Rejected {
            reason: RejectReason::TIMEOUT,
            ..
        }
    ));
}

#[test]
fn a_req_expires_once_the_peer_must_have_given_up() {
    let (mut script, taken) = Script::req_received();
    script.receives(another(1));
    script.after(16 * (CM_TIMEOUT + MRA_TIMEOUT));
    assert!(script.backlog(SERVICE).waiting.is_empty());
    let late = script.reply(taken, qp(), &[], &Terms::default());
    assert_eq!(failure(late), Failure::Expired);
}

#[test]
fn a_listener_that_goes_rejects_what_it_has_not_taken() {
    let mut script = Script::listening();
    let service = SERVICE;
    let again = failure(script.listen(service, 1));
    assert!(matches!(again, Failure::ServiceTaken { service, .. } if service == SERVICE));
    script.receives(req());
    let id = script.backlog(service).waiting[0];
    script.stop_listening(service);
    script.responds(rej(id, MessageCode::REQUEST, RejectReason::BY_CONSUMER));
    script.listen(service, 1).unwrap();
    script.ends_empty();
}

#[test]
fn a_req_from_a_qp_that_we_think_connected_ends_that_connection() {
    let (mut script, old) = Script::established();
    let anew = Req {
        local_id: 7,
        ..req()
    };
    script.receives(anew);
    script.sends(message!(ours Dreq, old, remote_qpn: PEER.2));
    script.responds(Rej {
        remote_id: 7,
        ..rej(0, MessageCode::REQUEST, RejectReason::STALE)
    });
    script.receives(anew);
    script.takes();
}

#[test]
fn a_new_req_from_a_qp_replaces_one_that_waits() {
    let mut script = Script::listening();
    script.receives(req());
    let old = script.backlog(SERVICE).waiting[0];
    script.receives(Req {
        local_id: 7,
        ..req()
    });
    script.responds(rej(old, MessageCode::REQUEST, RejectReason::STALE));
    let new = script.takes();
    assert_eq!(script.cm_id(new).remote_id, 7);
}

#[test]
fn a_flood_of_rejected_reqs_leaves_a_bounded_number_of_cm_ids() {
    let mut script = Script::listening();
    for number in 1..=MAX_RELEASED as u32 + 100 {
        script.receives(another(number));
        let id = script.takes();
        script.release(id);
        script.next();
    }
    assert_eq!(script.cm_ids().len(), MAX_RELEASED);
    script.ends_empty();
}
