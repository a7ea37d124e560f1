//! Messages and calls in any order, with IDs and QPNs so few that they keep colliding.

use std::collections::HashSet;

use fastrand::Rng;

use super::*;

fn any_message(rng: &mut Rng, id: LocalId) -> Message {
    let (remote_id, qpn, code) = (rng.u32(..4), Qpn::new(rng.u32(..3)), rng.u8(..32));
    let subject = MessageCode(rng.u8(..4));
    match rng.u8(..11) {
        0 | 1 => Req { local_id: remote_id, qpn, local_response_time: code, ack_timeout: code, ..req() }.into(),
        2 => message!(theirs Mra, id, local_id: remote_id, subject: subject, service_time: code).into(),
        3 => message!(theirs Rej, id, local_id: remote_id, reason: RejectReason(rng.u16(3..6)), detail: field("\0\0\0\0\0\0\0\x0b")).into(),
        4 => Rep { local_id: remote_id, qpn, ack_delay: code, ..rep(id) }.into(),
        5 => message!(theirs Rtu, id, local_id: remote_id).into(),
        6 => message!(theirs Dreq, id, local_id: remote_id, remote_qpn: qpn).into(),
        7 => message!(theirs Drep, id, local_id: remote_id).into(),
        8 => SidrReq { id: remote_id, service: SERVICE, ..Default::default() }.into(),
        9 => SidrRep { id, status: SidrStatus(code % 3), ..Default::default() }.into(),
        _ => {
            let mut mad = Message::from(req()).to_mad(0);
            mad.attribute.set(rng.u16(0x10..=0x18));
            rng.fill(&mut mad.body[8..]);
            mad.body[4..8].copy_from_slice(&id.to_be_bytes());
            Message::from_mad(&mad).unwrap()
        }
    }
}

#[test]
fn nothing_panics_repeats_an_event_or_is_left_behind() {
    let mut states = HashSet::new();
    for seed in 0..40 {
        let (mut rng, mut script, mut held) = (Rng::with_seed(seed), Script::listening(), vec![]);
        let terms = Terms::default();
        for _ in 0..1000 {
            let (id, qp) = (rng.choice(&held).copied(), qp().qpn(Qpn::new(rng.u32(..3))));
            match (rng.u8(..30), id) {
                (0, _) => held.extend(script.connect(&record(), SERVICE, qp, &[], &terms)),
                (1, _) if rng.bool() => {
                    held.extend(script.send_sidr_req(&record(), SERVICE, &[], &terms))
                }
                (2, _) => held.extend(script.backlog(SERVICE).waiting.pop_front()),
                (3, _) => script.now += Duration::from_millis(1 << rng.u8(..20)),
                (4, _) => script.on_comm_est(qp.qpn),
                (5 | 6, Some(id)) => drop(script.reply(id, qp, &[], &terms)),
                (7 | 8, Some(id)) => drop(script.confirm(id, &[])),
                (9, Some(id)) => drop(script.hang_up(id, &[])),
                (10, Some(id)) => drop(script.send_sidr_rep(id, SidrStatus::FOUND, qp.qpn, 0, &[])),
                (11 | 12, Some(id)) => {
                    held.retain(|&other| other != id);
                    script.release(id);
                }
                _ => script.receives(any_message(&mut rng, id.unwrap_or(1))),
            }
            script.run_timers();
            script.outbox.clear();
            for cm_id in script.cm_ids() {
                let kinds: HashSet<_> = cm_id.events.iter().map(std::mem::discriminant).collect();
                assert_eq!(
                    kinds.len(),
                    cm_id.events.len(),
                    "seed {seed}: {:?}",
                    cm_id.events
                );
                states.insert(cm_id.state as u8);
            }
        }
        held.into_iter().for_each(|id| script.release(id));
        script.stop_listening(SERVICE);
        script.ends_empty();
        script.outbox.clear();
    }
    assert_eq!(
        states.len(),
        State::Closed as usize + 1,
        "a state was never reached"
    );
}
