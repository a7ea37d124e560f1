//! The comparison of tours can fail. This needs no guest: our own tour, altered, is set beside itself.

use anyhow::{Context, Result, ensure};
use uhca_fw_cmds::hcr::Opcode;

use super::calls::Tour;
use super::{Comparer, Ours, cards};
use crate::cards::Card;

const SEED: u64 = 0;

pub fn names_the_call_that_differs() -> Result<()> {
    let ours = Ours::build()?;
    for card in cards() {
        let run = ours.take(card, SEED)?;
        let baseline = run.tour()?;
        let (lines, marks) = (&baseline.transcript.lines, Vec::from_iter(baseline.marks()));
        let find = |start: &str, end: &str| {
            let is_it = |line: &String| line.contains(start) && line.ends_with(end);
            (lines.iter().position(is_it)).with_context(|| format!("no `{start}` ends in `{end}`"))
        };
        expect(card, &baseline, &baseline, None)?;

        // A QP in reset is reset again as it is destroyed, which firmware refuses.
        let call = find("destroy_qp", "RESET -> ok")?;
        let reset = baseline.trace.iter().find(|item| {
            (item.call()).is_some_and(|call| call.control.opcode == Opcode::TO_RST_QP)
        });
        let mut trace = baseline.trace.to_vec();
        trace.insert(marks[call] + 1, reset.context("no 2RST")?.clone());
        let mut altered = baseline.clone();
        altered.trace = &trace;
        let phrases = ["destroy_qp TO_RST_QP | only-uhca", &lines[call]];
        expect(card, &baseline, &altered, Some(phrases))?;

        let call = find("RESET to INIT", "-> ok")?;
        let mut trace = baseline.trace.to_vec();
        for item in &mut trace[marks[call]..marks[call + 1]] {
            let mut fields = item.fields().into_iter();
            if let Some((_, bits)) = fields.find(|field| field.0.ends_with("pkey_index")) {
                item.flip(bits.start);
            }
        }
        altered.trace = &trace;
        let phrases = ["modify_qp RST2INIT_QP | QpTransition.", &lines[call]];
        expect(card, &baseline, &altered, Some(phrases))?;

        let call = find("", "refused with errno 22")?;
        let mut altered = baseline.clone();
        altered.transcript.lines[call] = lines[call].replace("errno 22", "errno 16");
        expect(card, &baseline, &altered, Some(["errno 16", &lines[call]]))?;
    }
    Ok(())
}

/// There must be one complaint, with the seed and both phrases, or else none.
fn expect(card: &'static Card, a: &Tour, b: &Tour, phrases: Option<[&str; 2]>) -> Result<()> {
    let mut comparer = Comparer::new()?;
    comparer.compare(card, a, b);
    let (said, seed) = (comparer.complaints(), format!("UHCA_SEEDS={SEED}.."));
    let is_right = match (&said[..], phrases) {
        ([one], Some(phrases)) => (phrases.iter().chain([&&*seed])).all(|text| one.contains(text)),
        (said, phrases) => said.is_empty() && phrases.is_none(),
    };
    ensure!(is_right, "expected {phrases:#?}, not {said:#?}");
    Ok(())
}
