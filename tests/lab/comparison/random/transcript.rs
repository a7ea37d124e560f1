//! What `verbs-tour` prints. `tests/guest/tours/transcript.c` has the format.

use anyhow::{Context, Result};

#[derive(Clone, Default)]
pub struct Transcript {
    pub seed: u64,
    /// The GUID of each port.
    pub guids: Vec<u64>,
    /// The number of each QP, in the order of making.
    pub qpns: Vec<u64>,
    /// Each call with its result, and last `end` if the tour came that far.
    pub lines: Vec<String>,
}

pub fn parse(output: &str) -> Result<Vec<Transcript>> {
    let mut tours: Vec<Transcript> = Vec::new();
    for line in output.lines() {
        let (word, rest) = line.split_once(' ').unwrap_or_default();
        if word == "tour" {
            tours.push(Transcript::default());
        }
        let tour = (tours.last_mut()).with_context(|| format!("`{line}` is in no tour"))?;
        match word {
            "tour" => tour.seed = rest.parse()?,
            "guid" => tour.guids.push(u64::from_str_radix(rest, 16)?),
            "qpn" => tour.qpns.push(u64::from_str_radix(rest, 16)?),
            _ => tour.lines.push(line.into()),
        }
    }
    Ok(tours)
}

/// The verb of a call's line, such as `modify_qp`.
pub fn verb(line: &str) -> &str {
    line.split(' ').nth(1).unwrap_or_default()
}

pub fn is_refused(line: &str) -> bool {
    line.contains(" -> refused")
}

/// Whether `ours` took a receive for which, in the last of Linux's `lines`, the queue was full, and
/// may rightly have had room.
///
/// A QP's reset takes its completions out of a CQ. Our library takes out the others' too and keeps
/// them for the next poll, so their places in their queues are free sooner than on Linux.
pub fn has_room_sooner(lines: &[String], ours: &str) -> bool {
    let taken = |line: &str| match line.split_once(" -> ") {
        Some((_, "ok")) => Some(usize::MAX),
        result => result?.1.strip_prefix("refused at ")?.parse().ok(),
    };
    let is_reset = |line: &String| {
        let resets = verb(line).starts_with("destroy_qp") || line.contains(" to RESET ");
        resets && !is_refused(line)
    };
    let [earlier @ .., linux] = lines else {
        return false;
    };
    let (Some(by_linux), Some(by_us)) = (taken(linux), taken(ours)) else {
        return false;
    };
    let mut more = linux.split(" [").skip(1).take(by_us).skip(by_linux);
    verb(linux).ends_with("_recv")
        && by_us > by_linux
        && !more.any(|request| request.contains("too-many"))
        && earlier.iter().any(is_reset)
}
