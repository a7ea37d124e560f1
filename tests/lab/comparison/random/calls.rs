//! Finds in a card's trace what each call of each tour gave it.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use uhca_fw_cmds::hcr::Opcode;
use uhca_fw_cmds::mthca::RecordKind;
use uhca_fw_cmds::trace::Kind;

use super::transcript::{Transcript, is_refused};
use crate::comparison::normalise::{Entry, Normaliser, Phase, opens_tour};
use crate::comparison::raw::TraceItem;

/// A tour as one stack took it.
#[derive(Clone)]
pub struct Tour<'a> {
    pub transcript: Transcript,
    pub trace: &'a [TraceItem],
    /// It knows the driver's own objects.
    normaliser: Normaliser,
}

fn is_command(item: &TraceItem, opcode: Opcode, modifier: u32) -> bool {
    (item.call()).is_some_and(|call| (call.control.opcode, call.modifier) == (opcode, modifier))
}

/// Gives each transcript its part of the trace.
pub fn tours(trace: &[TraceItem], transcripts: Vec<Transcript>) -> Result<Vec<Tour<'_>>> {
    let starts = (0..trace.len()).filter_map(|at| Some((at, opens_tour(&trace[at])?)));
    let starts = Vec::from_iter(starts);
    ensure!(
        starts.len() == transcripts.len() && !starts.is_empty(),
        "the trace has {} tours, and the transcript {}",
        starts.len(),
        transcripts.len()
    );
    let normaliser = Normaliser::after(&trace[..starts[0].0]);
    let tour = |((start, marker_region), transcript): ((usize, u32), _)| {
        let is_end = |item: &TraceItem| is_command(item, Opcode::HW2SW_MPT, marker_region);
        Tour {
            transcript,
            trace: trace[start..].split(is_end).next().unwrap_or_default(),
            normaliser: normaliser.clone(),
        }
    };
    Ok(starts.into_iter().zip(transcripts).map(tour).collect())
}

impl Tour<'_> {
    /// The places in the trace where calls begin. Each arms the first SRQ that the tour made.
    pub fn marks(&self) -> impl Iterator<Item = usize> {
        let mut calls = self.trace.iter().filter_map(TraceItem::call);
        let marker = calls.find(|call| call.control.opcode == Opcode::SW2HW_SRQ);
        (0..self.trace.len()).filter(move |&at| {
            marker.is_some_and(|made| is_command(&self.trace[at], Opcode::ARM_SRQ, made.modifier))
        })
    }

    /// What each call gave the card, normalised.
    pub fn calls(&self) -> Vec<Vec<Entry>> {
        let (mut normaliser, mut marks) = (self.normaliser.clone(), self.marks().peekable());
        let (mut calls, mut records) = (Vec::<Vec<Entry>>::new(), HashMap::new());
        normaliser.begin_tour(&self.transcript.qpns);
        for (at, item) in self.trace.iter().enumerate() {
            if marks.next_if_eq(&at).is_some() {
                // A refused call may show the card a domain on one stack only.
                let ended = self.transcript.lines.iter().take(calls.len()).next_back();
                if ended.is_some_and(|line| is_refused(line)) {
                    normaliser.forget_new_domains();
                }
                calls.push(Vec::new());
                normaliser.begin_call(calls.len());
                continue;
            }
            let is_new = match item.kind {
                // A reset takes a QP's CQEs out of a CQ, and ours takes the other QPs' with them.
                Kind::Record(RecordKind::CQ_CONSUMER) => false,
                // The card reads a record as often as it likes.
                Kind::Record(_) => records.insert((item.kind, item.object), item) != Some(item),
                _ => !is_query(item),
            };
            if is_new {
                let entry = normaliser.take(
                    &without_stale_sges(self.without_guids(item)),
                    Phase::DuringTour,
                );
                if let Some(call) = calls.last_mut()
                    && (entry.phase == Phase::Tour || entry.title == "WRITE_MGM")
                {
                    call.push(entry);
                }
            }
        }
        calls
    }

    /// Puts a port's number in place of its GUID, which depends on the card's place in its fabric.
    fn without_guids(&self, item: &TraceItem) -> TraceItem {
        let mut item = item.clone();
        for (port, guid) in (1u64..).zip(&self.transcript.guids) {
            let mut words = item.bytes.windows(size_of::<u64>()).step_by(4);
            if let Some(word) = words.position(|bytes| bytes == guid.to_be_bytes()) {
                item.write(word * 32..word * 32 + 64, port);
            }
        }
        item
    }
}

/// Clears what follows the end of a scatter list, which is left from earlier and refused receives.
fn without_stale_sges(mut item: TraceItem) -> TraceItem {
    if matches!(item.kind, Kind::Receive | Kind::SharedReceive) {
        let end = item.fields().into_iter().map(|(_, bits)| bits.end).max();
        item.bytes[end.unwrap_or(0).div_ceil(8)..].fill(0);
    }
    item
}

fn is_query(item: &TraceItem) -> bool {
    let queries = [Opcode::QUERY_QP, Opcode::MAD_IFC];
    (item.call()).is_some_and(|call| queries.contains(&call.control.opcode))
}
