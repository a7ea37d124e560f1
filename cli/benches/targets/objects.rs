//! Whether an object costs more when a device has many.

use std::time::Instant;

use anyhow::Result;
use uhca::model::Fabric;
use uhca::{Access, Cq, Mr, Pd, Qp, QpOptions};

use crate::figure::Figure;
use crate::programs::best_of;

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
    let tenth = count / 10;
    let of_few = || micros_each(card, tenth, &make);
    let of_many = || micros_each(card, count, &make);
    let [few, many] = best_of(f64::min, [&of_few, &of_many])?;
    let figure = |name, value, unit| Figure::new(card, name, value, unit);
    Ok([
        figure(format!("{object}, one of {tenth}"), few, "us"),
        figure(format!("{object}, one of {count}"), many, "us"),
        figure(format!("{object}, many over few"), many / few, "times").below(2.0),
    ])
}

/// Makes `count` objects on a fresh device, and then drops them.
fn micros_each<T>(
    card: &str,
    count: usize,
    make: impl Fn(&Pd, &Cq) -> uhca::Result<T>,
) -> Result<f64> {
    let device = Fabric::stepped().open(card)?;
    let (pd, cq) = (device.create_pd()?, device.create_cq(16)?);
    let start = Instant::now();
    let objects: uhca::Result<Vec<T>> = (0..count).map(|_| make(&pd, &cq)).collect();
    drop(objects?);
    Ok(start.elapsed().as_secs_f64() * 1e6 / count as f64)
}
