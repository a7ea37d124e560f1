use super::*;
use crate::Attributes;
use crate::verbs::TO_READY;

/// A request from another QP of the peer.
fn another(number: u32) -> Req {
    Req {
        local_id: number,
        qpn: Qpn::new(number),
        ..request()
    }
}

#[test]
fn a_reply_offers_no_more_than_both_ends_allow() {
    let (mut script, id, sent) = Script::replied();
    let expected = said!(ours Rep, id, qpn: OWN.2, psn: sent.psn, responder_resources: 16,
        initiator_depth: 2, ack_delay: 15, failover: Rep::NO_FAILOVER, flow_control: true,
        rnr_retries: 7, guid: OWN.0, private_data: field("yes"));
    assert_eq!(sent, expected);
    let attributes = Attributes::default()
        .port(2)
        .pkey_index(2)
        .path(record().path)
        .mtu(Mtu::B1024)
        .dest_qpn(PEER.2)
        .rq_psn(sent.psn)
        .sq_psn(Psn::new(0xb5))
        .max_dest_rd_atomic(16)
        .max_rd_atomic(2)
        .min_rnr_timer(12)
        .timeout(19)
        .retries(5)
        .rnr_retries(6);
    let agreement = &script.exchange(id).agreement;
    assert_eq!(agreement.attributes(&TO_READY), attributes);

    let (mut script, id) = Script::requested();
    let terms = Terms::default()
        .responder_resources(4)
        .initiator_depth(0)
        .timeout(Some(9));
    let (reply, agreement) = script.draft_reply(id, qp(), &[], &terms).unwrap();
    assert_eq!((reply.responder_resources, reply.initiator_depth), (4, 0));
    assert_eq!(
        agreement.attributes(&[QpState::ReadyToSend]).timeout,
        Some(9)
    );
}

#[test]
fn a_repeated_request_reaches_the_program_once() {
    let (mut script, id) = Script::requested();
    script.gets(request());
    script.answers(said!(ours Mra, id, service_time: 24));
    script.reply(id, qp(), &[], &Terms::default()).unwrap();
    let reply = script.next().message;
    script.gets(request());
    script.answers(reply);
    script.gets(said!(theirs Rtu, id));
    script.gets(said!(theirs Rtu, id));
    script.gets(request());
    assert_eq!(script.exchange(id).events.len(), 1);
    assert!(script.backlog(SERVICE).waiting.is_empty());
}

#[test]
fn a_rejection_is_repeated_for_as_long_as_the_peer_may_ask() {
    let (mut script, id) = Script::requested();
    script
        .turn_down(id, RejectReason::BY_PROGRAM, b"no")
        .unwrap();
    script.release(id);
    let refused = Rej {
        private_data: field("no"),
        ..refusal(id, Subject::REQUEST, RejectReason::BY_PROGRAM)
    };
    script.answers(refused);
    script.now += 15 * (INTERVAL + SERVICE_TIME);
    script.run_timers();
    script.gets(request());
    script.answers(refused);
    script.forgets();
}

#[test]
fn the_first_packet_stands_in_for_a_lost_confirmation() {
    let (mut script, id, _) = Script::replied();
    script.on_first_packet(PEER.2);
    script.reports(id, []);
    script.on_first_packet(OWN.2);
    script.gets(said!(theirs Rtu, id));
    script.reports(id, [Event::Established(vec![])]);
    assert_eq!(script.run_timers(), None);
}

#[test]
fn so_does_a_disconnection() {
    let (mut script, id, _) = Script::replied();
    script.gets(said!(theirs Dreq, id, remote_qpn: OWN.2));
    script.reports(
        id,
        [
            Event::Established(vec![]),
            Event::Disconnected(vec![0; 220]),
        ],
    );
}

#[test]
fn an_unconfirmed_reply_is_repeated_at_the_peers_pace() {
    let mut script = Script::listening();
    script.gets(Req {
        local_response_time: 19,
        message_retries: 2,
        ..request()
    });
    let id = script.takes();
    script.reply(id, qp(), &[], &Terms::default()).unwrap();
    let reply = script.next().message;
    script.after(INTERVAL / 2);
    script.answers(reply);
    script.gets(said!(theirs Mra, id, subject: Subject::REPLY, service_time: 24));
    script.after(SERVICE_TIME + INTERVAL / 2);
    script.answers(reply);
    script.after(SERVICE_TIME + INTERVAL / 2);
    let gave_up = script.next().message;
    assert!(matches!(
        gave_up,
        Message::Rej(Rej {
            reason: RejectReason::TIMEOUT,
            ..
        })
    ));
    let (lid, tries) = (PEER.1, 3);
    script.reports(id, [Event::Failed(Failure::Unanswered { lid, tries })]);
}

#[test]
fn a_request_of_no_use_is_refused_without_the_program() {
    let good = request();
    for (bad, reason) in [
        (
            Req {
                service: ServiceId::udp(7471),
                ..good
            },
            RejectReason::INVALID_SERVICE,
        ),
        (
            Req {
                transport: TransportCode(2),
                ..good
            },
            RejectReason::INVALID_TRANSPORT,
        ),
        (
            Req {
                extended_transport: 1,
                ..good
            },
            RejectReason::INVALID_TRANSPORT,
        ),
        (
            Req {
                remote_gid: gid(Guid(9)),
                ..good
            },
            RejectReason::INVALID_GID,
        ),
        (
            Req {
                local_lid: Lid(0),
                ..good
            },
            RejectReason::INVALID_LID,
        ),
        (
            Req {
                local_lid: Lid(0xc000),
                ..good
            },
            RejectReason::INVALID_LID,
        ),
        (
            Req {
                local_lid: Lid::PERMISSIVE,
                ..good
            },
            RejectReason::INVALID_LID,
        ),
        (Req { mtu: 0, ..good }, RejectReason::INVALID_MTU),
        (Req { mtu: 5, ..good }, RejectReason::INVALID_MTU),
    ] {
        let mut script = Script::listening();
        script.gets(bad);
        script.answers(refusal(0, Subject::REQUEST, reason));
        assert!(script.exchanges.is_empty());
    }
}

#[test]
fn a_request_through_a_router_is_answered_the_way_that_it_came() {
    let mut script = Script::listening();
    script.gets(Req {
        local_lid: Lid::PERMISSIVE,
        sl: 9,
        subnet_local: false,
        hop_limit: 5,
        ..request()
    });
    let id = script.takes();
    let global = GlobalRoute::default().dgid(gid(PEER.0)).hop_limit(5);
    assert_eq!(
        script.exchange(id).agreement.peer.path,
        record().path.global(Some(global))
    );
}

#[test]
fn a_qp_of_the_wrong_kind_refuses_the_request() {
    let (mut script, id) = Script::requested();
    let result = script.reply(id, qp().kind(Kind::Uc), &[], &Terms::default());
    let (needed, given) = (Kind::Rc, Kind::Uc);
    assert_eq!(failure(result), Failure::WrongKind { needed, given });
    script.answers(refusal(
        id,
        Subject::REQUEST,
        RejectReason::INVALID_TRANSPORT,
    ));
}

#[test]
fn a_full_backlog_is_silent_until_it_has_room() {
    let mut script = Script::listening();
    (1..=1000).for_each(|number| script.gets(another(number)));
    assert_eq!(script.exchanges.len(), 2);
    script.takes();
    script.gets(another(1000));
    script.takes();
    let last = script.takes();
    assert_eq!(script.exchange(last).peer_id, 1000);
}

#[test]
fn a_withdrawn_request_leaves_the_backlog_or_fails_its_acceptance() {
    let withdrawal = said!(theirs Rej, 0, subject: Subject::OTHER, reason: RejectReason::TIMEOUT,
        detail: field("\0\0\0\0\0\0\0\x0b"));
    let mut script = Script::listening();
    script.gets(request());
    script.gets(Rej {
        detail: field("another"),
        ..withdrawal
    });
    assert_eq!(script.backlog(SERVICE).waiting.len(), 1);
    script.gets(withdrawal);
    assert!(script.backlog(SERVICE).waiting.is_empty());
    script.forgets();

    let (mut script, id) = Script::requested();
    script.gets(withdrawal);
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
fn a_request_expires_once_the_peer_must_have_given_up() {
    let (mut script, taken) = Script::requested();
    script.gets(another(1));
    script.after(16 * (INTERVAL + SERVICE_TIME));
    assert!(script.backlog(SERVICE).waiting.is_empty());
    let late = script.reply(taken, qp(), &[], &Terms::default());
    assert_eq!(failure(late), Failure::Expired);
}

#[test]
fn a_listener_that_goes_refuses_what_it_has_not_taken() {
    let mut script = Script::listening();
    let service = SERVICE;
    assert_eq!(
        failure(script.listen(service, 1)),
        Failure::ServiceTaken { service }
    );
    script.gets(request());
    let id = script.backlog(service).waiting[0];
    script.stop_listening(service);
    script.answers(refusal(id, Subject::REQUEST, RejectReason::BY_PROGRAM));
    script.listen(service, 1).unwrap();
    script.forgets();
}

#[test]
fn a_request_from_a_qp_that_we_think_connected_ends_that_connection() {
    let (mut script, old) = Script::established();
    let anew = Req {
        local_id: 7,
        ..request()
    };
    script.gets(anew);
    script.says(said!(ours Dreq, old, remote_qpn: PEER.2));
    script.answers(Rej {
        remote_id: 7,
        ..refusal(0, Subject::REQUEST, RejectReason::STALE)
    });
    script.gets(anew);
    script.takes();
}

#[test]
fn a_new_request_from_a_qp_replaces_one_that_waits() {
    let mut script = Script::listening();
    script.gets(request());
    let old = script.backlog(SERVICE).waiting[0];
    script.gets(Req {
        local_id: 7,
        ..request()
    });
    script.answers(refusal(old, Subject::REQUEST, RejectReason::STALE));
    let new = script.takes();
    assert_eq!(script.exchange(new).peer_id, 7);
}

#[test]
fn a_flood_of_refused_requests_is_remembered_only_so_far() {
    let mut script = Script::listening();
    for number in 1..=MOST_REMEMBERED as u32 + 100 {
        script.gets(another(number));
        let id = script.takes();
        script.release(id);
        script.next();
    }
    assert_eq!(script.exchanges.len(), MOST_REMEMBERED);
    script.forgets();
}
