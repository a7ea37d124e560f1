use super::*;

fn asking() -> (Script, Id, SidrReq) {
    let (mut script, terms) = (Script::new(), Terms::default().message_retries(1));
    let id = script.look_up(&record(), SERVICE, b"who?", &terms).unwrap();
    script.says(question(id));
    (script, id, question(id))
}

fn question(id: u32) -> SidrReq {
    SidrReq {
        id,
        pkey: Pkey(0x8001),
        service: SERVICE,
        private_data: field("who?"),
    }
}

fn answer(id: u32, status: SidrStatus) -> SidrRep {
    SidrRep {
        id,
        status,
        service: SERVICE,
        ..Default::default()
    }
}

#[test]
fn the_first_answer_counts() {
    let (mut script, id, _) = asking();
    let (qpn, qkey) = (PEER.2, 0x0123_4567);
    script.gets(SidrRep {
        qpn,
        qkey,
        private_data: field("me"),
        ..answer(id, SidrStatus::FOUND)
    });
    script.gets(answer(id, SidrStatus::NO_QP));
    let found = Found {
        path: record().path,
        qpn,
        qkey,
        private_data: field::<136>("me").into(),
    };
    assert_eq!(script.exchange(id).found, Some(found));
    assert_eq!(script.exchange(id).failure, None);
    script.release(id);
    script.forgets();
}

#[test]
fn an_unanswered_lookup_is_repeated_and_then_fails() {
    let (mut script, id, lookup) = asking();
    script.after(INTERVAL);
    script.says(lookup);
    script.after(INTERVAL);
    let (lid, tries) = (PEER.1, 2);
    assert_eq!(
        script.exchange(id).failure,
        Some(Failure::Unanswered { lid, tries })
    );
}

#[test]
fn a_dropped_lookup_is_not_repeated() {
    let (mut script, id, _) = asking();
    script.release(id);
    script.forgets();
}

#[test]
fn a_repeated_lookup_reaches_the_program_once() {
    let mut script = Script::listening();
    script.gets(question(7));
    script.gets(question(7));
    let id = script.takes();
    script
        .answer_lookup(id, SidrStatus::FOUND, OWN.2, 5, b"me")
        .unwrap();
    script.release(id);
    let said = SidrRep {
        qpn: OWN.2,
        qkey: 5,
        private_data: field("me"),
        ..answer(7, SidrStatus::FOUND)
    };
    script.answers(said);
    script.gets(question(7));
    script.answers(said);
    script.forgets();
}

#[test]
fn a_lookup_is_refused_by_its_program_or_for_want_of_one() {
    let mut script = Script::listening();
    script.gets(question(7));
    let id = script.takes();
    script.release(id);
    script.answers(answer(7, SidrStatus::BY_PROGRAM));
    script.stop_listening(SERVICE);
    script.gets(question(8));
    script.answers(answer(8, SidrStatus::INVALID_SERVICE));
}
