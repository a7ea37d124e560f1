//! The comparison can fail. These need no guest: our own trace, altered, is set beside itself.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use uhca_fw_cmds::Layout;
use uhca_fw_cmds::hcr::Hcr;

use super::listed::complaints;
use super::normalise::normalise;
use super::raw::{self, TraceItem};
use super::{differences, through_ours};
use crate::cards::{CARDS, Card};

pub fn notices_each_kind_of_difference() -> Result<()> {
    let traces = raw::parse(&through_ours()?, CARDS)?;
    for (card, trace) in CARDS.iter().zip(traces) {
        if card.stands_for_family {
            let titles = normalise(&trace)?.into_iter().map(|entry| entry.title);
            let baseline = Baseline {
                card,
                titles: titles.collect(),
                trace,
            };
            baseline.alter_fields()?;
            baseline.alter_the_sequence()?;
            baseline.alter_reserved_bits()?;
            baseline.list_rightly_and_wrongly()?;
        }
    }
    Ok(())
}

struct Baseline {
    card: &'static Card,
    trace: Vec<TraceItem>,
    titles: Vec<String>,
}

impl Baseline {
    fn first(&self, title: &str) -> Result<usize> {
        let place = self.titles.iter().position(|known| known == title);
        place.with_context(|| format!("there is no {title}"))
    }

    fn complaints(&self, table: &str, altered: &[TraceItem]) -> Result<Vec<String>> {
        let found = differences(self.card, &normalise(&self.trace)?, &normalise(altered)?);
        complaints(table, &found)
    }

    /// Each phrase must be in a complaint, and there must be no other.
    fn expect(&self, table: &str, altered: &[TraceItem], phrases: &[&str]) -> Result<()> {
        let said = self.complaints(table, altered)?;
        let is_said = |phrase: &&str| said.iter().any(|line| line.contains(phrase));
        let is_right = said.len() == phrases.len() && phrases.iter().all(is_said);
        ensure!(is_right, "expected {phrases:#?}, not {said:#?}");
        Ok(())
    }

    /// The trace with the lowest bit of each field flipped, in the first entry with its title.
    fn flipping(&self, flips: &[(&str, &str)]) -> Result<Vec<TraceItem>> {
        let mut altered = self.trace.clone();
        for (title, name) in flips {
            let item = &mut altered[self.first(title)?];
            let field = item.fields().into_iter().find(|field| field.0 == *name);
            item.flip(field.with_context(|| format!("no {name}"))?.1.end - 1);
        }
        Ok(altered)
    }

    fn alter_fields(&self) -> Result<()> {
        let flips = [
            ("INIT_HCA", "InitHca.check_address_port"),
            ("NOP", "Hcr.modifier"),
            ("RC-SEND", "SendFlags.solicited"),
            ("ArmDoorbell", "ArmDoorbell.sequence"),
            ("CQ_CONSUMER-record", "ConsumerRecord.index"),
            // These are normalised. The QP now names another CQ, and itself as its peer.
            ("RST2INIT_QP", "QpTransition.context.send_cq"),
            ("INIT2RTR_QP", "QpTransition.context.peer"),
            ("RC-WRITE", "RemoteSegment.address"),
            ("Receive", "DataSegment.address"),
        ];
        let phrases = flips.map(|(title, field)| format!("{title} | {field} |"));
        self.expect(
            "",
            &self.flipping(&flips)?,
            &phrases.each_ref().map(String::as_str),
        )
    }

    fn alter_the_sequence(&self) -> Result<()> {
        let mut altered = self.trace.clone();
        altered.swap(self.first("ARM_SRQ")?, self.first("QUERY_SRQ")?);
        altered.remove(self.first("SQD2RTS_QP")?);
        self.expect(
            "",
            &altered,
            &["ARM_SRQ | order", "SQD2RTS_QP | only-linux"],
        )
    }

    /// Flips the last bit that has no name, in everything that has one.
    fn alter_reserved_bits(&self) -> Result<()> {
        let (mut altered, mut titles) = (self.trace.clone(), BTreeSet::new());
        for (item, title) in altered.iter_mut().zip(&self.titles) {
            let fields = item.fields();
            let is_reserved = |bit: &usize| !fields.iter().any(|field| field.1.contains(bit));
            if let Some(bit) = (0..item.bytes.len() * 8).rfind(is_reserved) {
                item.flip(bit);
                titles.insert(title);
            }
        }
        let said = self.complaints("", &altered)?.join("\n");
        ensure!(titles.len() > 50, "only {titles:?} have reserved bits");
        for title in titles {
            ensure!(
                said.contains(&format!(": {title} | ")),
                "no {title} in {said}"
            );
        }

        let mut altered = self.trace.clone();
        altered[self.first("SW2HW_SRQ")?].flip((Hcr::BYTES + 0x44) * 8 + 2);
        let line =
            "SW2HW_SRQ | reserved@0x44 | number 1, mailbox 0x44[29:29]: Linux has 0x0, uhca 0x1";
        self.expect("", &altered, &[line])
    }

    fn list_rightly_and_wrongly(&self) -> Result<()> {
        let family = format!("{:?}", self.card.family).to_lowercase();
        let row = |values: &str| format!("{family} | RTR2RTS_* | *.retries={values}\n  Why.");
        let altered = self.flipping(&[("RTR2RTS_QP", "QpTransition.context.retries")])?;
        let (unlisted, stale) = (
            "[18:16]: Linux has 0x5, uhca 0x4",
            "is listed, but does not differ",
        );
        self.expect(&row("0x5/0x4"), &altered, &[])?;
        self.expect(&row("0x5/0x3"), &altered, &[unlisted, stale])?;
        self.expect(&row("0x5/0x4"), &self.trace, &[stale])
    }
}
