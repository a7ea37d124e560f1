//! The comparison of tours can fail. This needs no guest: our own tour, spoilt, is set beside itself.

use anyhow::{Context, Result, ensure};
use uhca_fw_cmds::hcr::Opcode;

use super::calls::Tour;
use super::{Judge, Ours, cards};
use crate::cards::Card;

const SEED: u64 = 0;

pub fn names_the_call_that_differs() -> Result<()> {
    let ours = Ours::build()?;
    for card in cards() {
        let run = ours.take(card, SEED)?;
        let sound = run.tour()?;
        let (lines, marks) = (&sound.transcript.lines, Vec::from_iter(sound.marks()));
        let find = |start: &str, end: &str| {
            let is_it = |line: &String| line.contains(start) && line.ends_with(end);
            (lines.iter().position(is_it)).with_context(|| format!("no `{start}` ends in `{end}`"))
        };
        expect(card, &sound, &sound, None)?;

        // A QP in reset is reset again as it is destroyed, which firmware refuses.
        let call = find("destroy_qp", "RESET -> ok")?;
        let reset = sound.trace.iter().find(|given| {
            (given.call()).is_some_and(|call| call.control.opcode == Opcode::TO_RST_QP)
        });
        let mut trace = sound.trace.to_vec();
        trace.insert(marks[call] + 1, reset.context("no 2RST")?.clone());
        let mut spoilt = sound.clone();
        spoilt.trace = &trace;
        let phrases = ["destroy_qp TO_RST_QP | only-uhca", &lines[call]];
        expect(card, &sound, &spoilt, Some(phrases))?;

        let call = find("RESET to INIT", "-> ok")?;
        let mut trace = sound.trace.to_vec();
        for given in &mut trace[marks[call]..marks[call + 1]] {
            let mut fields = given.fields().into_iter();
            if let Some((_, bits)) = fields.find(|field| field.0.ends_with("pkey_index")) {
                given.flip(bits.start);
            }
        }
        spoilt.trace = &trace;
        let phrases = ["modify_qp RST2INIT_QP | QpTransition.", &lines[call]];
        expect(card, &sound, &spoilt, Some(phrases))?;

        let call = find("", "refused with errno 22")?;
        let mut spoilt = sound.clone();
        spoilt.transcript.lines[call] = lines[call].replace("errno 22", "errno 16");
        expect(card, &sound, &spoilt, Some(["errno 16", &lines[call]]))?;
    }
    Ok(())
}

/// There must be one complaint, with the seed and both phrases, or else none.
fn expect(card: &'static Card, a: &Tour, b: &Tour, phrases: Option<[&str; 2]>) -> Result<()> {
    let mut judge = Judge::new()?;
    judge.compare(card, a, b);
    let (said, seed) = (judge.complaints(), format!("UHCA_SEEDS={SEED}.."));
    let is_right = match (&said[..], phrases) {
        ([one], Some(phrases)) => (phrases.iter().chain([&&*seed])).all(|text| one.contains(text)),
        (said, phrases) => said.is_empty() && phrases.is_none(),
    };
    ensure!(is_right, "expected {phrases:#?}, not {said:#?}");
    Ok(())
}
