use super::*;

#[test]
fn we_disconnect_and_the_peer_agrees() {
    let (mut script, id) = Script::established();
    script.hang_up(id, b"bye").unwrap();
    let disconnect = said!(ours Dreq, id, remote_qpn: PEER.2, private_data: field("bye"));
    let transaction = script.says(disconnect);
    assert_ne!(transaction, PEER_TRANSACTION);
    script.hang_up(id, &[]).unwrap();
    script.after(INTERVAL);
    assert_eq!(script.says(disconnect), transaction);
    for _ in 0..2 {
        script.gets(said!(theirs Drep, id, private_data: field("ok")));
    }
    script.reports(id, [Event::Disconnected(field::<224>("ok").into())]);
    script.after(TIME_WAIT);
    script.reports(id, [Event::TimeWaitOver]);
    script.release(id);
    script.forgets();
}

#[test]
fn the_peer_disconnects_and_waits_for_our_program_to_agree() {
    let (mut script, id) = Script::established();
    let disconnect = said!(theirs Dreq, id, remote_qpn: OWN.2, private_data: field("bye"));
    script.gets(disconnect);
    script.gets(disconnect);
    script.reports(id, [Event::Disconnected(field::<220>("bye").into())]);
    script.hang_up(id, b"ok").unwrap();
    let agreed = said!(ours Drep, id, private_data: field("ok"));
    script.answers(agreed);
    script.gets(disconnect);
    script.answers(agreed);

    script.release(id);
    script.forgets();
    script.gets(disconnect);
    script.answers(said!(ours Drep, id));
}

#[test]
fn disconnections_that_cross_end_it_once() {
    let (mut script, id) = Script::established();
    script.hang_up(id, &[]).unwrap();
    script.next();
    script.gets(said!(theirs Dreq, id, remote_qpn: OWN.2));
    script.answers(said!(ours Drep, id));
    script.gets(said!(theirs Drep, id));
    script.after(TIME_WAIT);
    script.reports(id, [Event::Disconnected(vec![0; 220]), Event::TimeWaitOver]);
}

#[test]
fn a_dead_peer_is_given_up_on() {
    let (mut script, id) = Script::established();
    script.hang_up(id, &[]).unwrap();
    for _ in 0..16 {
        script.says(said!(ours Dreq, id, remote_qpn: PEER.2));
        script.after(INTERVAL);
    }
    let (lid, tries) = (PEER.1, 16);
    script.reports(id, [Event::Failed(Failure::Unanswered { lid, tries })]);
}

#[test]
fn a_dropped_connection_still_repeats_its_disconnection() {
    let (mut script, id) = Script::established();
    script.release(id);
    let disconnect = script.next().message;
    script.after(INTERVAL);
    script.says(disconnect);
    script.gets(said!(theirs Drep, id));
    script.forgets();
}

#[test]
fn in_time_wait_the_old_request_is_stale_and_a_new_one_is_not() {
    let (mut script, id) = Script::established();
    script.gets(said!(theirs Dreq, id, remote_qpn: OWN.2));
    script.release(id);
    script.answers(said!(ours Drep, id));
    script.gets(request());
    script.answers(refusal(0, Subject::REQUEST, RejectReason::STALE));
    script.gets(Req {
        local_id: 7,
        ..request()
    });
    let new = script.takes();
    script.reply(new, qp(), &[], &Terms::default()).unwrap();
    script.next();
}

#[test]
fn a_message_with_a_wrong_name_ends_nothing() {
    let (mut script, id) = Script::established();
    script.gets(said!(theirs Dreq, id, remote_qpn: PEER.2));
    script.gets(said!(theirs Dreq, id, local_id: 7, remote_qpn: OWN.2));
    script.answers(said!(ours Drep, id, remote_id: 7));
    script.gets(said!(theirs Drep, id));
    script.gets(said!(theirs Rej, id, local_id: 0));
    script.gets(said!(theirs Rej, id + 1));
    script.gets(SidrRep {
        id,
        ..Default::default()
    });
    script.reports(id, []);
    assert_eq!(script.exchange(id).phase, Phase::Established);
}

#[test]
fn a_peer_that_gave_up_on_our_confirmation_ends_the_connection() {
    let (mut script, id) = Script::established();
    script.gets(said!(theirs Rej, id, subject: Subject::OTHER, reason: RejectReason::TIMEOUT));
    let ended = failure(script.confirm(id, &[]));
    assert!(matches!(
        ended,
        Failure::Rejected {
            reason: RejectReason::TIMEOUT,
            ..
        }
    ));
    script.reports(id, [Event::Failed(ended)]);
}
