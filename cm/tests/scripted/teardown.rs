use super::*;

#[test]
fn our_dreq_is_retried_until_the_drep() {
    let (mut script, id) = Script::established();
    script.hang_up(id, b"bye").unwrap();
    let dreq = message!(ours Dreq, id, remote_qpn: PEER.2, private_data: field("bye"));
    let transaction = script.sends(dreq);
    assert_ne!(transaction, PEER_TID);
    script.hang_up(id, &[]).unwrap();
    script.after(CM_TIMEOUT);
    assert_eq!(script.sends(dreq), transaction);
    for _ in 0..2 {
        script.receives(message!(theirs Drep, id, private_data: field("ok")));
    }
    script.reports(id, [Event::Disconnected(field::<224>("ok").into())]);
    script.after(TIME_WAIT);
    script.reports(id, [Event::TimeWaitOver]);
    script.release(id);
    script.ends_empty();
}

#[test]
fn the_drep_waits_for_our_program() {
    let (mut script, id) = Script::established();
    let dreq = message!(theirs Dreq, id, remote_qpn: OWN.2, private_data: field("bye"));
    script.receives(dreq);
    script.receives(dreq);
    script.reports(id, [Event::Disconnected(field::<220>("bye").into())]);
    script.hang_up(id, b"ok").unwrap();
    let drep = message!(ours Drep, id, private_data: field("ok"));
    script.responds(drep);
    script.receives(dreq);
    script.responds(drep);

    script.release(id);
    script.ends_empty();
    script.receives(dreq);
    script.responds(message!(ours Drep, id));
}

#[test]
fn dreqs_that_cross_end_the_connection_once() {
    let (mut script, id) = Script::established();
    script.hang_up(id, &[]).unwrap();
    script.next();
    script.receives(message!(theirs Dreq, id, remote_qpn: OWN.2));
    script.responds(message!(ours Drep, id));
    script.receives(message!(theirs Drep, id));
    script.after(TIME_WAIT);
    script.reports(id, [Event::Disconnected(vec![0; 220]), Event::TimeWaitOver]);
}

#[test]
fn a_dead_peer_is_given_up_on() {
    let (mut script, id) = Script::established();
    script.hang_up(id, &[]).unwrap();
    for _ in 0..16 {
        script.sends(message!(ours Dreq, id, remote_qpn: PEER.2));
        script.after(CM_TIMEOUT);
    }
    assert!(is_unanswered(&script.reports_failure(id), 16));
}

#[test]
fn a_released_connection_still_retries_its_dreq() {
    let (mut script, id) = Script::established();
    script.release(id);
    let dreq = script.next().message;
    script.after(CM_TIMEOUT);
    script.sends(dreq);
    script.receives(message!(theirs Drep, id));
    script.ends_empty();
}

#[test]
fn in_time_wait_the_old_req_is_stale_and_a_new_one_is_not() {
    let (mut script, id) = Script::established();
    script.receives(message!(theirs Dreq, id, remote_qpn: OWN.2));
    script.release(id);
    script.responds(message!(ours Drep, id));
    script.receives(req());
    script.responds(rej(0, MessageCode::REQUEST, RejectReason::STALE));
    script.receives(Req {
        local_id: 7,
        ..req()
    });
    let new = script.takes();
    script.reply(new, qp(), &[], &Terms::default()).unwrap();
    script.next();
}

#[test]
fn a_message_with_a_wrong_id_ends_nothing() {
    let (mut script, id) = Script::established();
    script.receives(message!(theirs Dreq, id, remote_qpn: PEER.2));
    script.receives(message!(theirs Dreq, id, local_id: 7, remote_qpn: OWN.2));
    script.responds(message!(ours Drep, id, remote_id: 7));
    script.receives(message!(theirs Drep, id));
    script.receives(message!(theirs Rej, id, local_id: 0));
    script.receives(message!(theirs Rej, id + 1));
    script.receives(SidrRep {
        id,
        ..Default::default()
    });
    script.reports(id, []);
    assert_eq!(script.cm_id(id).state, State::Established);
}

#[test]
fn a_rej_ends_an_established_connection() {
    let (mut script, id) = Script::established();
    script.receives(
        message!(theirs Rej, id, subject: MessageCode::OTHER, reason: RejectReason::TIMEOUT),
    );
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
