//! The results, as perftest's table, as JSON or as CSV.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::arguments::Arguments;
use super::peer::Peer;
use super::plan::Plan;
use super::row::{Figures, Row, Unit};
use super::test::Operation;
use super::{host, printable};
use crate::cards::{Cards, identity, label};
use crate::info::{pcie_json, pcie_text};

pub struct Report<'a> {
    pub arguments: &'a Arguments,
    pub cards: &'a Cards,
    pub plan: &'a Plan,
    pub peer: &'a Peer,
    pub clock_cost: Duration,
    pub rows: Vec<Row>,
    pub interrupted: bool,
}

/// One figure of a row.
struct Cell {
    /// `None` if the table leaves it out.
    heading: Option<&'static str>,
    key: &'static str,
    decimals: usize,
    /// Null if it was not measured.
    value: Value,
}

impl Cell {
    fn new(heading: &'static str, key: &'static str, value: impl Into<Value>) -> Self {
        Self {
            heading: Some(heading),
            key,
            decimals: 2,
            value: value.into(),
        }
    }

    fn shown_if(self, shown: bool) -> Self {
        Self {
            heading: self.heading.filter(|_| shown),
            ..self
        }
    }

    /// With perftest's decimals, or with more where those would show a slow run as 0.
    fn text(&self) -> String {
        match self.value.as_f64() {
            None => "-".into(),
            Some(_) if self.value.is_u64() => self.value.to_string(),
            Some(value) => {
                let first_digit = if value > 0.0 {
                    -value.log10().floor()
                } else {
                    0.0
                };
                format!("{value:.*}", self.decimals.max(first_digit as usize))
            }
        }
    }
}

/// Something that the figures depend on: its name in the table and its key, its text and its value.
type Fact = (&'static str, &'static str, String, Value);

fn fact(name: &'static str, key: &'static str, value: impl Into<Value>, unit: &str) -> Fact {
    let value = value.into();
    let text = match &value {
        Value::Null => "-".into(),
        Value::Bool(on) => if *on { "ON" } else { "OFF" }.into(),
        Value::String(text) => printable(text),
        number => format!("{number}{unit}"),
    };
    (name, key, text, value)
}

impl Report<'_> {
    fn cells(&self, row: &Row) -> Vec<Cell> {
        let (gbits, is_timed) = (
            self.arguments.report_gbits,
            self.plan.length.time().is_some(),
        );
        let per = |unit: Unit| move |rate| unit.of(rate, row.bytes.into());
        let (mib, gb) = (per(Unit::MebibytesPerSecond), per(Unit::GigabitsPerSecond));
        let mut cells = vec![
            Cell::new("#bytes    ", "bytes", row.bytes),
            Cell::new("#iterations", "iterations", row.iterations),
        ];
        match &row.figures {
            Figures::Bandwidth(rates) => cells.extend([
                Cell::new("BW peak[MiB/sec]", "peak_mib_per_s", rates.peak.map(mib))
                    .shown_if(!gbits),
                Cell::new("BW average[MiB/sec]", "mib_per_s", rates.average.map(mib))
                    .shown_if(!gbits),
                Cell::new("BW peak[Gb/sec]", "peak_gbit_per_s", rates.peak.map(gb)).shown_if(gbits),
                Cell::new("BW average[Gb/sec]", "gbit_per_s", rates.average.map(gb))
                    .shown_if(gbits),
                Cell {
                    decimals: 6,
                    ..Cell::new(
                        "MsgRate[Mpps]",
                        "mpps",
                        rates.average.map(|rate| rate / 1e6),
                    )
                },
            ]),
            Figures::Latency(times) => cells.extend([
                Cell::new("t_min[usec]", "min_us", times.min).shown_if(!is_timed),
                Cell::new("t_max[usec]", "max_us", times.max).shown_if(!is_timed),
                Cell::new("t_typical[usec]", "p50_us", times.median).shown_if(!is_timed),
                Cell::new("t_avg[usec]", "mean_us", times.mean),
                Cell::new("t_stdev[usec]", "stdev_us", times.deviation).shown_if(!is_timed),
                Cell::new("99% percentile[usec]", "p99_us", times.p99).shown_if(!is_timed),
                Cell::new("99.9% percentile[usec]", "p99_9_us", times.p99_9).shown_if(!is_timed),
                Cell::new("tps average", "round_trips_per_s", times.rate).shown_if(is_timed),
            ]),
        }
        if let Some(delivery) = row.delivery {
            cells.extend([
                Cell::new("#sent     ", "sent", delivery.sent),
                Cell::new("#received ", "received", delivery.received),
                Cell::new("#lost", "lost", delivery.lost()),
            ]);
        }
        cells
    }

    /// What text calls the far end, and what JSON does.
    pub fn far_end(&self) -> (String, Value) {
        match (self.peer, self.peer.address(), &self.cards.peer) {
            (Peer::Perftest { version, .. }, Some(address), _) => (
                format!("perftest {version} at {address}"),
                json!({ "kind": "perftest", "version": version, "address": address }),
            ),
            (_, Some(address), _) => (
                format!("uhca at {address}"),
                json!({ "kind": "uhca", "address": address }),
            ),
            (_, None, Some(card)) => (label(card.info()), identity(card.info())),
            (_, None, None) => ("the same card".into(), Value::Null),
        }
    }

    fn facts(&self) -> Vec<Fact> {
        let (arguments, plan, card) = (self.arguments, self.plan, self.cards.own.info());
        let (port, operation) = (&plan.port, plan.test.operation());
        let (peer_text, peer) = self.far_end();
        let link = format!("{}X {} Gb/s", port.lanes, f64::from(port.lane_mbps) / 1e3);
        let fetches = matches!(operation, Operation::Read | Operation::Atomic);
        let words = std::env::args_os().skip(1);
        let words: Vec<_> = words
            .map(|word| word.to_string_lossy().into_owned())
            .collect();
        vec![
            fact("Test", "test", plan.test.to_string(), ""),
            ("Device", "device", label(card), identity(card)),
            ("Peer", "peer", peer_text, peer),
            fact("Firmware", "firmware", &*card.firmware, ""),
            fact("Port", "port", port.number, ""),
            fact("Link", "link", link, ""),
            ("PCIe", "pcie", pcie_text(card.pcie), pcie_json(card.pcie)),
            fact("NUMA node", "numa_node", card.numa_node, ""),
            fact("CPU", "cpu", host::processor(), ""),
            fact("Pinned to CPU", "pinned_cpu", arguments.cpu, ""),
            fact(
                "Clock reading",
                "clock_ns",
                self.clock_cost.as_nanos() as u64,
                "[ns]",
            ),
            fact("Huge pages", "huge_pages", arguments.use_hugepages, ""),
            fact(
                "Connection type",
                "connection",
                plan.connection.to_string(),
                "",
            ),
            fact(
                "Multicast group",
                "mgid",
                plan.group.map(|mgid| mgid.to_string()),
                "",
            ),
            fact("Bidirectional", "bidirectional", plan.bidirectional, ""),
            fact("Mtu", "mtu", plan.mtu.bytes(), "[B]"),
            fact("Number of qps", "qps", plan.qps, ""),
            fact("TX depth", "tx_depth", plan.send_depth, ""),
            fact(
                "RX depth",
                "rx_depth",
                (operation == Operation::Send).then_some(plan.receive_depth),
                "",
            ),
            fact("Using SRQ", "srq", plan.srq, ""),
            fact("Post List", "post_list", plan.post_list, ""),
            fact("CQ Moderation", "cq_mod", plan.signal_every, ""),
            fact(
                "Outstand reads",
                "outstanding_reads",
                fetches.then_some(plan.reads_in_flight),
                "",
            ),
            fact("Max inline data", "inline_bytes", plan.inline_bytes, "[B]"),
            fact("BlueFlame", "blueflame", arguments.blueflame, ""),
            fact("Events", "events", plan.events, ""),
            fact("Warm-up", "warm_up", plan.warm_up, ""),
            fact("Flags", "flags", words.join(" "), ""),
            fact("Interrupted", "interrupted", self.interrupted, ""),
        ]
    }

    pub fn json(&self) -> Value {
        let result = |row| {
            Map::from_iter(
                self.cells(row)
                    .into_iter()
                    .map(|cell| (cell.key.into(), cell.value)),
            )
        };
        let facts = self
            .facts()
            .into_iter()
            .map(|(_, key, _, value)| (key, value));
        facts
            .chain([("results", self.rows.iter().map(result).collect())])
            .collect()
    }

    /// Each line has all the facts, so that the lines of many runs can be put together.
    pub fn csv(&self) -> Result<String> {
        let plain = |value: &Value| match value {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let field = |(_, key, text, value): Fact| {
            (
                key,
                if value.is_object() {
                    text
                } else {
                    plain(&value)
                },
            )
        };
        let facts: Vec<_> = self.facts().into_iter().map(field).collect();
        let mut lines = csv::Writer::from_writer(Vec::new());
        for (index, row) in self.rows.iter().enumerate() {
            let cells = self
                .cells(row)
                .into_iter()
                .map(|cell| (cell.key, plain(&cell.value)));
            let (keys, values): (Vec<_>, Vec<_>) = cells.chain(facts.clone()).unzip();
            if index == 0 {
                lines.write_record(keys)?;
            }
            lines.write_record(values)?;
        }
        Ok(String::from_utf8(lines.into_inner()?)?.trim_end().into())
    }

    pub fn table(&self) -> String {
        let columns = self.columns();
        let rule = "-".repeat(columns[0].len().max(79) + 1);
        let notice = self.arguments.device.model_notice(self.cards.own.info());
        let mut lines = Vec::from_iter(notice.map(String::from));
        // What is off, or does not apply, is left out.
        let facts = self
            .facts()
            .into_iter()
            .filter(|(.., text, _)| !["-", "OFF"].contains(&&**text));
        let settings = facts.map(|(name, _, text, _)| format!(" {name:<16}: {text}"));
        for block in [settings.collect(), columns] {
            lines.push(rule.clone());
            lines.extend(block);
        }
        lines.push(rule);
        lines.join("\n")
    }

    /// The headings, and a line for each row.
    fn columns(&self) -> Vec<String> {
        let Some(first) = self.rows.first() else {
            let why = if self.interrupted {
                "No size was measured"
            } else {
                "The client has the figures"
            };
            return vec![format!(" {why}.")];
        };
        let line = |row, text: fn(&Cell, &str) -> String| {
            let cells = self.cells(row);
            let shown = cells.iter().filter_map(|cell| Some((cell, cell.heading?)));
            let texts =
                shown.map(|(cell, heading)| format!("{:<1$}", text(cell, heading), heading.len()));
            format!(" {}", texts.collect::<Vec<_>>().join("   ").trim_end())
        };
        let rows = self.rows.iter().map(|row| line(row, |cell, _| cell.text()));
        [line(first, |_, heading| heading.into())]
            .into_iter()
            .chain(rows)
            .collect()
    }
}
