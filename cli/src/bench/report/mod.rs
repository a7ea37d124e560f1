//! The results, as perftest's table, as JSON, as CSV or as a plot.

mod cells;
mod header;
mod plot;

use std::time::Duration;

use anyhow::Result;
use serde_json::{Map, Value};

use cells::Cell;

use super::arguments::Arguments;
use super::peer::Peer;
use super::plan::Plan;
use super::row::Row;
use crate::cards::Cards;

pub struct Report<'a> {
    pub arguments: &'a Arguments,
    pub cards: &'a Cards,
    pub plan: &'a Plan,
    pub peer: &'a Peer,
    pub clock_cost: Duration,
    pub rows: Vec<Row>,
    pub interrupted: bool,
}

impl Report<'_> {
    pub fn json(&self) -> Value {
        let result = |row| {
            let cells = self.cells(row).into_iter();
            Map::from_iter(cells.map(|cell| (cell.key.into(), cell.value)))
        };
        let results = ("results", self.rows.iter().map(result).collect());
        let header = self
            .header()
            .into_iter()
            .map(|field| (field.key, field.value));
        header.chain([results]).collect()
    }

    /// Each line repeats the header, so that the lines of many runs can be put together.
    pub fn csv(&self) -> Result<String> {
        let plain = |value: Value| match value {
            Value::Null => String::new(),
            Value::String(text) => text,
            other => other.to_string(),
        };
        let header = self.header().into_iter().map(|field| match field.value {
            Value::Object(_) => (field.key, field.text.unwrap_or_default()),
            value => (field.key, plain(value)),
        });
        let (header, mut lines) = (Vec::from_iter(header), csv::Writer::from_writer(Vec::new()));
        for (index, row) in self.rows.iter().enumerate() {
            let cells = self.cells(row).into_iter();
            let cells = cells.map(|cell| (cell.key, plain(cell.value)));
            let (keys, values): (Vec<_>, Vec<_>) = cells.chain(header.clone()).unzip();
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
        let header = self.header().into_iter();
        let settings =
            header.filter_map(|field| Some(format!(" {:<16}: {}", field.name, field.text?)));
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
            return match self.interrupted {
                true => vec![" No size was measured.".into()],
                false => vec![" The client has the figures.".into()],
            };
        };
        let line = |row, text: fn(&Cell, &str) -> String| {
            let cells = self.cells(row);
            let shown = cells.iter().filter_map(|cell| Some((cell, cell.heading?)));
            let texts =
                shown.map(|(cell, heading)| format!("{:<1$}", text(cell, heading), heading.len()));
            format!(" {}", texts.collect::<Vec<_>>().join("   ").trim_end())
        };
        let rows = self.rows.iter().map(|row| line(row, |cell, _| cell.text()));
        let headings = line(first, |_, heading| heading.into());
        [headings].into_iter().chain(rows).collect()
    }
}
