//! What two ends must agree on.

use std::collections::BTreeMap;

use super::Length;
use super::limits::{length, usual_size};
use crate::bench::Arguments;

/// Each term by its name, as its user would give it.
pub fn terms(arguments: &Arguments) -> BTreeMap<String, String> {
    let switch = |flag: &str, on| format!("{}{flag}", if on { "" } else { "no " });
    let size = match arguments.size {
        _ if arguments.all => "-a".into(),
        Some(size) => format!("-s {size}"),
        None => format!("-s {}", usual_size(arguments.test)),
    };
    let length = match length(arguments) {
        Length::Messages(count) => format!("-n {count}"),
        Length::Time(time) => format!("-D {}", time.as_secs_f64()),
    };
    let warm_up = arguments.warm_up.map(|count| format!("--warm-up {count}"));
    let terms = [
        ("test", arguments.test.to_string()),
        ("transport", format!("-c {}", arguments.connection())),
        ("size", size),
        ("length", length),
        ("warm-up", warm_up.unwrap_or("no --warm-up".into())),
        ("number of QPs", format!("-q {}", arguments.qp)),
        ("direction", switch("-b", arguments.bidirectional)),
        ("use of multicast", switch("-g", arguments.mcg)),
    ];
    terms.map(|(name, term)| (name.into(), term)).into()
}
