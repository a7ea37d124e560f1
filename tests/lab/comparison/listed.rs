//! `differences.txt`: the differences that have a reason.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use uhca_fw_cmds::Family;

use super::differ::Difference;
use super::raw::family_of;

/// One family, title and field of a row.
struct Allowance<'a> {
    family: Family,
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
        let families: &[Family] = match families {
            "mthca" => &[Family::Mthca],
            "mlx4" => &[Family::Mlx4],
            "both" => &[Family::Mthca, Family::Mlx4],
            _ => bail!("`{row}` does not start with mthca, mlx4 or both"),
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

/// A line for each difference that `table` does not have, and for each that it has in vain.
pub fn complaints(table: &str, differences: &[Difference]) -> Result<Vec<String>> {
    let mut allowances = parse(table)?;
    let mut unlisted: BTreeMap<_, String> = BTreeMap::new();
    for Difference {
        card,
        title,
        field,
        values,
        detail,
    } in differences
    {
        let family = family_of(card);
        let fitting = allowances.iter_mut().filter(|allowance| {
            allowance.family == family
                && fits(allowance.title, title)
                && fits(allowance.field, field)
                && fits(allowance.values, values)
        });
        if fitting.map(|allowance| allowance.is_used = true).count() == 0 {
            // One example of each is enough.
            let line = || format!("{}: {title} | {field} | {detail}", card.name);
            unlisted
                .entry((family as u8, title, field))
                .or_insert_with(line);
        }
    }
    let stale = allowances.iter().filter(|allowance| !allowance.is_used);
    let stale = stale.map(
        |Allowance {
             family,
             title,
             field,
             values,
             ..
         }| {
            format!("{family:?}: {title} | {field}={values} | is listed, but does not differ")
        },
    );
    Ok(unlisted.into_values().chain(stale).collect())
}
