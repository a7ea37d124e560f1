//! `differences.txt`: the differences that have a reason.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use uhca_fw_cmds::Family;

use super::differ::Difference;
use crate::cards::CARDS;

/// One family, title and field of a row.
struct Allowance<'a> {
    family: Family,
    /// The only card of the family that it is for, if the row names one.
    card: Option<&'a str>,
    title: &'a str,
    field: &'a str,
    values: &'a str,
    is_used: bool,
}

/// A pattern may have one `*`, for any text.
fn fits(pattern: &str, text: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => text
            .strip_prefix(start)
            .is_some_and(|rest| rest.ends_with(end)),
        None => pattern == text,
    }
}

fn parse(table: &str) -> Result<Vec<Allowance<'_>>> {
    let mut allowances = Vec::new();
    let mut lines = table
        .lines()
        .filter(|line| !line.trim().is_empty() && !line.starts_with('#'))
        .peekable();
    while let Some(row) = lines.next() {
        let [families, titles, fields] = Vec::from_iter(row.split('|').map(str::trim))[..] else {
            bail!("`{row}` is not FAMILY | TITLES | FIELDS");
        };
        let card = CARDS.iter().find(|card| card.name == families);
        let families: &[Family] = match (families, card) {
            ("mthca", _) => &[Family::Mthca],
            ("mlx4", _) => &[Family::Mlx4],
            ("both", _) => &[Family::Mthca, Family::Mlx4],
            (_, Some(card)) => &[card.family],
            _ => bail!("`{row}` does not start with mthca, mlx4, both or a card"),
        };
        if lines.peek().is_none() {
            bail!("`{row}` has no reason below it");
        }
        while lines.next_if(|line| line.starts_with(' ')).is_some() {}
        for &family in families {
            for title in titles.split(',').map(str::trim) {
                let fields = fields.split(',').map(str::trim);
                let fields = fields.map(|field| field.split_once('=').unwrap_or((field, "*")));
                allowances.extend(fields.map(|(field, values)| Allowance {
                    family,
                    card: card.map(|card| card.name),
                    title,
                    field,
                    values,
                    is_used: false,
                }));
            }
        }
    }
    Ok(allowances)
}

pub struct Table<'a>(Vec<Allowance<'a>>);

impl<'a> Table<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        parse(text).map(Self)
    }

    pub fn allows(&mut self, difference: &Difference) -> bool {
        let fitting = self.0.iter_mut().filter(|allowance| {
            allowance.family == difference.card.family
                && (allowance.card).is_none_or(|card| card == difference.card.name)
                && fits(allowance.title, &difference.title)
                && fits(allowance.field, &difference.field)
                && fits(allowance.values, &difference.values)
        });
        fitting.map(|allowance| allowance.is_used = true).count() > 0
    }

    /// A line for each allowance that no difference has needed.
    pub fn unused(&self) -> impl Iterator<Item = String> {
        let unused = self.0.iter().filter(|allowance| !allowance.is_used);
        unused.map(
            |Allowance {
                 family,
                 title,
                 field,
                 values,
                 ..
             }| {
                format!("{family:?}: {title} | {field}={values} | is listed, but does not differ")
            },
        )
    }
}

/// A line for each difference that `table` does not have, and for each that it has in vain.
pub fn complaints(table: &str, differences: &[Difference]) -> Result<Vec<String>> {
    let (mut table, mut unlisted) = (Table::parse(table)?, BTreeMap::new());
    for difference in differences.iter().filter(|found| !table.allows(found)) {
        let Difference {
            card,
            title,
            field,
            detail,
            ..
        } = difference;
        // One example of each is enough.
        let line = || format!("{}: {title} | {field} | {detail}", card.name);
        unlisted
            .entry((card.family as u8, title, field))
            .or_insert_with(line);
    }
    Ok(unlisted.into_values().chain(table.unused()).collect())
}
