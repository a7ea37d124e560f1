//! The results, as perftest's table or as JSON.

use serde_json::{Map, Value, json};

use super::arguments::{Arguments, Operation};
use super::bandwidth::Bandwidth;
use super::latency::Latency;
use super::plan::Plan;
use crate::cards::{Cards, identity, label};

const MIB: f64 = (1 << 20) as f64;

pub struct Report<'a> {
    pub arguments: &'a Arguments,
    pub cards: &'a Cards,
    pub plan: Plan,
    pub rows: Vec<Row>,
}

pub struct Row {
    pub bytes: u32,
    pub figures: Figures,
}

pub enum Figures {
    Bandwidth(Bandwidth),
    Latency(Latency),
}

/// One figure of a row.
struct Cell {
    heading: &'static str,
    key: &'static str,
    decimals: usize,
    /// `None` if it was not measured.
    value: Option<f64>,
}

impl Cell {
    fn new(heading: &'static str, key: &'static str, value: impl Into<Option<f64>>) -> Self {
        Self {
            heading,
            key,
            decimals: 2,
            value: value.into(),
        }
    }

    /// With perftest's decimals, or with more where those would show a slow run as 0.
    fn text(&self) -> String {
        self.value.map_or("-".into(), |value| {
            let first_digit = if value > 0.0 {
                -value.log10().floor()
            } else {
                0.0
            };
            format!("{value:.*}", self.decimals.max(first_digit as usize))
        })
    }
}

impl Row {
    fn cells(&self) -> Vec<Cell> {
        let mib = |rate: f64| rate * f64::from(self.bytes) / MIB;
        match &self.figures {
            Figures::Bandwidth(Bandwidth { average, peak }) => vec![
                Cell::new("BW peak[MiB/sec]", "peak_mib_per_s", peak.map(mib)),
                Cell::new("BW average[MiB/sec]", "mib_per_s", mib(*average)),
                Cell {
                    decimals: 6,
                    ..Cell::new("MsgRate[Mpps]", "mpps", average / 1e6)
                },
            ],
            Figures::Latency(latency) => vec![
                Cell::new("t_min[usec]", "min_us", latency.min),
                Cell::new("t_max[usec]", "max_us", latency.max),
                Cell::new("t_typical[usec]", "p50_us", latency.median),
                Cell::new("t_avg[usec]", "mean_us", latency.mean),
                Cell::new("t_stdev[usec]", "stdev_us", latency.deviation),
                Cell::new("99% percentile[usec]", "p99_us", latency.p99),
                Cell::new("99.9% percentile[usec]", "p99_9_us", latency.p99_9),
            ],
        }
    }
}

impl Report<'_> {
    pub fn json(&self) -> Value {
        let result = |row: &Row| {
            let counts = [
                ("bytes", json!(row.bytes)),
                ("iterations", json!(self.plan.iterations)),
            ];
            let figures = row
                .cells()
                .into_iter()
                .map(|cell| (cell.key, json!(cell.value)));
            let fields = counts.into_iter().chain(figures);
            Map::from_iter(fields.map(|(key, value)| (key.into(), value)))
        };
        json!({
            "test": self.plan.test.to_string(),
            "device": identity(self.cards.own.info()),
            "peer": self.cards.peer.as_ref().map(|peer| identity(peer.info())),
            "connection": self.arguments.connection.to_string(),
            "port": self.plan.port,
            "mtu": self.plan.mtu.bytes(),
            "blueflame": self.arguments.blueflame,
            "results": self.rows.iter().map(result).collect::<Value>(),
        })
    }

    pub fn table(&self) -> String {
        let columns = self.columns();
        let rule = "-".repeat(columns[0].len() + 1);
        let notice = self.arguments.device.model_notice(self.cards.own.info());
        let mut lines = Vec::from_iter(notice.map(String::from));
        for block in [self.settings(), columns] {
            lines.push(rule.clone());
            lines.extend(block);
        }
        lines.push(rule);
        lines.join("\n")
    }

    fn settings(&self) -> Vec<String> {
        let (plan, peer) = (&self.plan, self.cards.peer.as_ref());
        let peer = peer.map_or("the same card".into(), |peer| label(peer.info()));
        let blueflame = if self.arguments.blueflame {
            "ON"
        } else {
            "OFF"
        };
        let mut settings = vec![
            ("Test", plan.test.to_string()),
            ("Device", label(self.cards.own.info())),
            ("Peer", peer),
            ("Port", plan.port.to_string()),
            ("Connection type", self.arguments.connection.to_string()),
            ("Mtu", format!("{}[B]", plan.mtu.bytes())),
            ("Max inline data", format!("{}[B]", plan.inline_bytes)),
            ("BlueFlame", blueflame.into()),
            ("CQ Moderation", plan.signal_every.to_string()),
            ("TX depth", plan.send_depth.to_string()),
        ];
        if plan.test.operation() == Operation::Send {
            settings.push(("RX depth", plan.receive_depth.to_string()));
        }
        let line = |(name, value)| format!(" {name:<16}: {value}");
        settings.into_iter().map(line).collect()
    }

    /// The headings, and a line for each row.
    fn columns(&self) -> Vec<String> {
        let mut headings = vec!["#bytes    ", "#iterations"];
        let first = self.rows.iter().take(1).flat_map(Row::cells);
        headings.extend(first.map(|cell| cell.heading));
        let line = |row: &Row| {
            let counts = [row.bytes.to_string(), self.plan.iterations.to_string()];
            let texts = counts
                .into_iter()
                .chain(row.cells().into_iter().map(|cell| cell.text()));
            let pad = |(text, heading): (String, &&str)| format!("{text:<0$}", heading.len());
            texts
                .zip(&headings)
                .map(pad)
                .collect::<Vec<_>>()
                .join("   ")
        };
        let lines = [headings.join("   ")]
            .into_iter()
            .chain(self.rows.iter().map(line));
        lines.map(|line| format!(" {}", line.trim_end())).collect()
    }
}
