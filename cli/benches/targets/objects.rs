//! Whether an object costs more when a device has many.

use std::time::Instant;

use anyhow::{Context, Result};
use uhca::model::{self, CardSpec, Fabric};
use uhca::{Access, Cq, Mr, Options, Pd, Qp, QpOptions};

use crate::programs::in_turn;
use crate::{Figure, Target};

pub fn time(card: &'static str) -> Result<Vec<Figure>> {
    let options = QpOptions::default().send_depth(16).receive_depth(16);
    let qp = |pd: &Pd, cq: &Cq| -> uhca::Result<Qp> { pd.create_qp(cq, cq, &options) };
    let region = |pd: &Pd, _: &Cq| -> uhca::Result<Mr> { pd.region(4096, Access::REMOTE_WRITE) };
    let figures = [
        compare(card, "QP", 10_000, qp)?,
        compare(card, "MR", 100_000, region)?,
    ];
    Ok(figures.into_iter().flatten().collect())
}

fn compare<T>(
    card: &'static str,
    object: &str,
    count: usize,
    make: impl Fn(&Pd, &Cq) -> uhca::Result<T>,
) -> Result<[Figure; 3]> {
    let [few, many] = in_turn(
        f64::min,
        [&|| micros_each(card, count / 10, &make), &|| {
            micros_each(card, count, &make)
        }],
    )?;
    let figure = |name: String, value, unit, target| Figure {
        card,
        name,
        value,
        unit,
        target,
    };
    Ok([
        figure(format!("{object}, one of {}", count / 10), few, "us", None),
        figure(format!("{object}, one of {count}"), many, "us", None),
        figure(
            format!("{object}, many over few"),
            many / few,
            "times",
            Some(Target::Below(2.0)),
        ),
    ])
}

/// Makes `count` objects on a fresh device, and then drops them.
fn micros_each<T>(
    card: &str,
    count: usize,
    make: impl Fn(&Pd, &Cq) -> uhca::Result<T>,
) -> Result<f64> {
    let slot = Fabric::stepped().add_card(CardSpec::named(card).context("no such card")?);
    let device = model::open(&slot, &Options::default())?;
    let (pd, cq) = (device.create_pd()?, device.create_cq(16)?);
    let start = Instant::now();
    let objects: uhca::Result<Vec<T>> = (0..count).map(|_| make(&pd, &cq)).collect();
    drop(objects?);
    Ok(start.elapsed().as_secs_f64() * 1e6 / count as f64)
}
