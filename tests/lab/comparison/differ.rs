//! Pairs each of our entries with one of Linux's, and finds where they differ.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use uhca_fw_cmds::Layout;
use uhca_fw_cmds::hcr::Hcr;
use uhca_fw_cmds::trace::Kind;

use super::normalise::{Entry, Phase};
use super::raw::TraceItem;
use crate::cards::Card;

const WORD_BITS: usize = 32;

pub struct Difference {
    pub card: &'static Card,
    pub title: String,
    /// A field's name, `reserved@OFFSET`, `only-linux`, `only-uhca`, `object` or `order`.
    pub field: String,
    /// Linux's value and ours, as in `0x3/0x2`, if it is a field.
    pub values: String,
    pub detail: String,
}

pub fn differences(card: &'static Card, linux: &[Entry], ours: &[Entry]) -> Vec<Difference> {
    let mut found = Vec::new();
    let mut report = |title: &str, field: &str, values: &str, detail: String| {
        found.push(Difference {
            card,
            title: title.into(),
            field: field.into(),
            values: values.into(),
            detail,
        });
    };
    let (theirs, mine) = (groups(linux), groups(ours));
    for key in BTreeMap::from_iter(theirs.iter().chain(&mine)).into_keys() {
        let (title, stream) = *key;
        let [theirs, mine] =
            [&theirs, &mine].map(|groups| groups.get(key).map_or(&[][..], Vec::as_slice));
        if theirs.is_empty() || mine.is_empty() || stream.is_some() && theirs.len() != mine.len() {
            let field = if theirs.len() > mine.len() {
                "only-linux"
            } else {
                "only-uhca"
            };
            report(
                title,
                field,
                "",
                format!("Linux gave {}, uhca {}", theirs.len(), mine.len()),
            );
        }
        for (index, mine) in mine.iter().enumerate() {
            // Of a driver's own business, it is enough that Linux does the like at some time.
            let counterpart = match stream {
                Some(_) => theirs.get(index),
                None => theirs.iter().min_by_key(|theirs| distance(theirs, mine)),
            };
            for (field, [theirs, mine], place) in
                counterpart.map_or(Vec::new(), |counterpart| unlike_fields(counterpart, mine))
            {
                let detail = format!(
                    "number {}, {place}: Linux has {theirs:#x}, uhca {mine:#x}",
                    index + 1
                );
                report(title, &field, &format!("{theirs:#x}/{mine:#x}"), detail);
            }
        }
    }
    for phase in [Phase::BringUp, Phase::Tour, Phase::Shutdown] {
        for (title, detail) in out_of_order(linux, ours, phase) {
            report(title, "order", "", detail);
        }
    }
    found
}

/// By title, and for the tour's entries by their stream: 0 for commands, or else their queue.
fn groups(entries: &[Entry]) -> BTreeMap<(&str, Option<u32>), Vec<&TraceItem>> {
    let (mut groups, mut seen) = (BTreeMap::<_, Vec<&TraceItem>>::new(), HashSet::new());
    for Entry { title, phase, item } in entries {
        let queue = if item.kind == Kind::Command {
            0
        } else {
            item.object
        };
        let stream = (*phase == Phase::Tour).then_some(queue);
        let group = groups.entry((title.as_str(), stream)).or_default();
        let is_repeat = match (stream, item.kind) {
            (None, _) => !seen.insert((title, item)),
            // The card reads a record as often as it likes.
            (_, Kind::Record(_)) => group.last() == Some(&item),
            _ => false,
        };
        if !is_repeat {
            group.push(item);
        }
    }
    groups
}

fn unlike_bits<'a>(a: &'a TraceItem, b: &'a TraceItem) -> impl Iterator<Item = usize> + 'a {
    let len = if a.bytes == b.bytes {
        0
    } else {
        a.bytes.len().max(b.bytes.len())
    };
    let bytes = (0..len).filter(|&at| a.bytes.get(at) != b.bytes.get(at));
    bytes
        .flat_map(|at| at * 8..at * 8 + 8)
        .filter(|&bit| a.bit(bit) != b.bit(bit))
}

fn distance(a: &TraceItem, b: &TraceItem) -> usize {
    unlike_bits(a, b).count()
}

/// The name of each field that differs, with both values and its place.
fn unlike_fields(linux: &TraceItem, ours: &TraceItem) -> Vec<(String, [u64; 2], String)> {
    let mut found = Vec::new();
    for (field, theirs, mine) in [
        ("object", linux.object.into(), ours.object.into()),
        ("length", linux.bytes.len() as u64, ours.bytes.len() as u64),
    ] {
        if theirs != mine {
            found.push((field.into(), [theirs, mine], "as a whole".into()));
        }
    }
    let mut bits = unlike_bits(linux, ours).peekable();
    let fields = bits
        .peek()
        .map_or(Vec::new(), |_| [ours.fields(), linux.fields()].concat());
    while let Some(bit) = bits.next() {
        let named = fields.iter().find(|(_, bits)| bits.contains(&bit));
        let (field, span) = named.cloned().unwrap_or_else(|| {
            let is_run = |&next: &usize| {
                !next.is_multiple_of(WORD_BITS)
                    && linux.bit(next) != ours.bit(next)
                    && !fields.iter().any(|(_, bits)| bits.contains(&next))
            };
            let span = bit..bit + 1 + (bit + 1..).take_while(is_run).count();
            (format!("reserved@{:#x}", offset(ours, bit).1), span)
        });
        while bits.next_if(|bit| span.contains(bit)).is_some() {}
        let values = [linux, ours].map(|item| item.read(span.clone()));
        found.push((field, values, place(ours, span)));
    }
    found
}

/// What holds a bit, and the offset of its word there.
fn offset(item: &TraceItem, bit: usize) -> (&'static str, usize) {
    let offset = bit / WORD_BITS * size_of::<u32>();
    match (item.kind, offset.checked_sub(Hcr::BYTES)) {
        (Kind::Command, Some(offset)) => ("mailbox", offset),
        (Kind::Command, None) => ("register", offset),
        _ => ("offset", offset),
    }
}

/// As the layouts have it.
fn place(item: &TraceItem, bits: Range<usize>) -> String {
    let (holder, offset) = offset(item, bits.start);
    let low = bits.end.next_multiple_of(WORD_BITS) - bits.end;
    format!("{holder} {offset:#04x}[{}:{low}]", low + bits.len() - 1)
}

/// The tour's commands must come in the same order. So must the first of each command of bring-up,
/// and the last of each of shutdown, as far as they do something to the card.
fn out_of_order<'a>(linux: &'a [Entry], ours: &'a [Entry], phase: Phase) -> Vec<(&'a str, String)> {
    let [theirs, mine] = [linux, ours].map(|entries| {
        let commands = entries
            .iter()
            .filter(|entry| entry.phase == phase && entry.item.kind == Kind::Command);
        let mut titles: Vec<&str> = commands.map(|entry| entry.title.as_str()).collect();
        if phase != Phase::Tour {
            let all = titles.clone();
            let mut places = 0..;
            titles.retain(|title| {
                let mut same = (0..all.len()).filter(|&place| all[place] == *title);
                let chosen = if phase == Phase::BringUp {
                    same.next()
                } else {
                    same.next_back()
                };
                places.next() == chosen && !title.contains("QUERY") && !title.starts_with("MAD_IFC")
            });
        }
        titles
    });
    let shared = |titles: &[&'a str], others: &[&str]| {
        Vec::from_iter(
            titles
                .iter()
                .copied()
                .filter(|title| others.contains(title)),
        )
    };
    let (mut theirs, mine) = (shared(&theirs, &mine), shared(&mine, &theirs));
    let mut found = Vec::new();
    for title in mine {
        let Some(place) = theirs.iter().position(|theirs| *theirs == title) else {
            continue;
        };
        if place > 0 {
            found.push((
                theirs[0],
                format!("Linux sends it before {title}, uhca after"),
            ));
        }
        theirs.remove(place);
    }
    found
}
