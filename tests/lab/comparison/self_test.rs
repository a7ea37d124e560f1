//! The comparison can fail. These need no guest: our own trace, spoilt, is set beside itself.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use uhca_fw_cmds::Layout;
use uhca_fw_cmds::hcr::Hcr;

use super::listed::complaints;
use super::normalise::normalise;
use super::raw::{self, Given};
use super::{differences, through_ours};
use crate::cards::{CARDS, Card};

pub fn notices_each_kind_of_difference() -> Result<()> {
    let traces = raw::parse(&through_ours()?, CARDS)?;
    for (card, trace) in CARDS.iter().zip(traces) {
        if card.stands_for_family {
            let titles = normalise(&trace)?.into_iter().map(|entry| entry.title);
            let sound = Sound {
                card,
                titles: titles.collect(),
                trace,
            };
            sound.spoil_fields()?;
            sound.spoil_the_sequence()?;
            sound.spoil_reserved_bits()?;
            sound.list_rightly_and_wrongly()?;
        }
    }
    Ok(())
}

struct Sound {
    card: &'static Card,
    trace: Vec<Given>,
    titles: Vec<String>,
}

impl Sound {
    fn first(&self, title: &str) -> Result<usize> {
        let place = self.titles.iter().position(|known| known == title);
        place.with_context(|| format!("there is no {title}"))
    }

    fn complaints(&self, table: &str, spoilt: &[Given]) -> Result<Vec<String>> {
        let found = differences(self.card, &normalise(&self.trace)?, &normalise(spoilt)?);
        complaints(table, &found)
    }

    /// Each phrase must be in a complaint, and there must be no other.
    fn expect(&self, table: &str, spoilt: &[Given], phrases: &[&str]) -> Result<()> {
        let said = self.complaints(table, spoilt)?;
        let is_said = |phrase: &&str| said.iter().any(|line| line.contains(phrase));
        let is_right = said.len() == phrases.len() && phrases.iter().all(is_said);
        ensure!(is_right, "expected {phrases:#?}, not {said:#?}");
        Ok(())
    }

    /// The trace with the lowest bit of each field flipped, in the first entry with its title.
    fn flipping(&self, flips: &[(&str, &str)]) -> Result<Vec<Given>> {
        let mut spoilt = self.trace.clone();
        for (title, name) in flips {
            let given = &mut spoilt[self.first(title)?];
            let field = given.fields().into_iter().find(|field| field.0 == *name);
            given.flip(field.with_context(|| format!("no {name}"))?.1.end - 1);
        }
        Ok(spoilt)
    }

    fn spoil_fields(&self) -> Result<()> {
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

    fn spoil_the_sequence(&self) -> Result<()> {
        let mut spoilt = self.trace.clone();
        spoilt.swap(self.first("ARM_SRQ")?, self.first("QUERY_SRQ")?);
        spoilt.remove(self.first("SQD2RTS_QP")?);
        self.expect("", &spoilt, &["ARM_SRQ | order", "SQD2RTS_QP | only-linux"])
    }

    /// Flips the last bit that has no name, in everything that has one.
    fn spoil_reserved_bits(&self) -> Result<()> {
        let (mut spoilt, mut titles) = (self.trace.clone(), BTreeSet::new());
        for (given, title) in spoilt.iter_mut().zip(&self.titles) {
            let fields = given.fields();
            let is_reserved = |bit: &usize| !fields.iter().any(|field| field.1.contains(bit));
            if let Some(bit) = (0..given.bytes.len() * 8).rfind(is_reserved) {
                given.flip(bit);
                titles.insert(title);
            }
        }
        let said = self.complaints("", &spoilt)?.join("\n");
        ensure!(titles.len() > 50, "only {titles:?} have reserved bits");
        for title in titles {
            ensure!(
                said.contains(&format!(": {title} | ")),
                "no {title} in {said}"
            );
        }

        let mut spoilt = self.trace.clone();
        spoilt[self.first("SW2HW_SRQ")?].flip((Hcr::BYTES + 0x44) * 8 + 2);
        let line =
            "SW2HW_SRQ | reserved@0x44 | number 1, mailbox 0x44[29:29]: Linux has 0x0, uhca 0x1";
        self.expect("", &spoilt, &[line])
    }

    fn list_rightly_and_wrongly(&self) -> Result<()> {
        let family = format!("{:?}", self.card.family).to_lowercase();
        let row = |values: &str| format!("{family} | RTR2RTS_* | *.retries={values}\n  Why.");
        let spoilt = self.flipping(&[("RTR2RTS_QP", "QpTransition.context.retries")])?;
        let (unlisted, stale) = (
            "[18:16]: Linux has 0x5, uhca 0x4",
            "is listed, but does not differ",
        );
        self.expect(&row("0x5/0x4"), &spoilt, &[])?;
        self.expect(&row("0x5/0x3"), &spoilt, &[unlisted, stale])?;
        self.expect(&row("0x5/0x4"), &self.trace, &[stale])
    }
}
