use super::*;

fn sidr_req_sent() -> (Script, LocalId, SidrReq) {
    let (mut script, terms) = (Script::new(), Terms::default().message_retries(1));
    let id = script
        .send_sidr_req(&record(), SERVICE, b"who?", &terms)
        .unwrap();
    script.sends(sidr_req(id));
    (script, id, sidr_req(id))
}

fn sidr_req(id: u32) -> SidrReq {
    SidrReq {
        id,
        pkey: Pkey(0x8001),
        service: SERVICE,
        private_data: field("who?"),
    }
}

fn sidr_rep(id: u32, status: SidrStatus) -> SidrRep {
    SidrRep {
        id,
        status,
        service: SERVICE,
        ..Default::default()
    }
}

#[test]
fn the_first_sidr_rep_counts() {
    let (mut script, id, _) = sidr_req_sent();
    let (qpn, qkey) = (PEER.2, 0x0123_4567);
    script.receives(SidrRep {
        qpn,
        qkey,
        private_data: field("me"),
        ..sidr_rep(id, SidrStatus::FOUND)
    });
    script.receives(sidr_rep(id, SidrStatus::NO_QP));
    let found = script.cm_id(id).found.clone().unwrap();
    assert_eq!((found.path, found.qpn), (record().peer.path, qpn));
    assert_eq!(found.qkey, qkey);
    assert_eq!(found.private_data, field::<136>("me"));
    assert_eq!(script.cm_id(id).failure, None);
    script.release(id);
    script.ends_empty();
}

#[test]
fn an_unanswered_sidr_req_is_repeated_and_then_fails() {
    let (mut script, id, lookup) = sidr_req_sent();
    script.after(CM_TIMEOUT);
    script.sends(lookup);
    script.after(CM_TIMEOUT);
    assert!(is_unanswered(script.cm_id(id).failure.as_ref().unwrap(), 2));
}

#[test]
fn a_released_sidr_req_is_not_repeated() {
    let (mut script, id, _) = sidr_req_sent();
    script.release(id);
    script.ends_empty();
}

#[test]
fn a_repeated_sidr_req_reaches_the_program_once() {
    let mut script = Script::listening();
    script.receives(sidr_req(7));
    script.receives(sidr_req(7));
    let id = script.takes();
    script
        .send_sidr_rep(id, SidrStatus::FOUND, OWN.2, 5, b"me")
        .unwrap();
    script.release(id);
    let sent = SidrRep {
        qpn: OWN.2,
        qkey: 5,
        private_data: field("me"),
        ..sidr_rep(7, SidrStatus::FOUND)
    };
    script.responds(sent);
    script.receives(sidr_req(7));
    script.responds(sent);
    script.ends_empty();
}

#[test]
fn a_sidr_req_is_rejected_by_its_program_or_for_want_of_one() {
    let mut script = Script::listening();
    script.receives(sidr_req(7));
    let id = script.takes();
    script.release(id);
    script.responds(sidr_rep(7, SidrStatus::BY_CONSUMER));
    script.stop_listening(SERVICE);
    script.receives(sidr_req(8));
    script.responds(sidr_rep(8, SidrStatus::INVALID_SERVICE));
}
