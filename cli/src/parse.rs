//! Parsers for the values that several commands' flags take.

use std::net::Ipv6Addr;
use std::time::Duration;

use uhca::Gid;
use uhca_hw_model::CardSpec;

/// A number of bytes. As in perftest, K and M are powers of two, however they are spelt.
pub fn bytes(text: &str) -> Result<u64, &'static str> {
    const FORM: &str = "give a whole number of bytes, or of K, M or G, such as 512, 64K or 1MiB";
    let text = text.trim().to_ascii_uppercase();
    let unit = text.trim_start_matches(|digit: char| digit.is_ascii_digit());
    let count = &text[..text.len() - unit.len()];
    let scale: u64 = match unit.trim_start() {
        _ if count.is_empty() => return Err(FORM),
        "" | "B" => 1,
        "K" | "KB" | "KIB" => 1 << 10,
        "M" | "MB" | "MIB" => 1 << 20,
        "G" | "GB" | "GIB" => 1 << 30,
        _ => return Err(FORM),
    };
    let count = count.parse().ok();
    let bytes = count.and_then(|count| scale.checked_mul(count));
    bytes.ok_or("that is past every card's limit")
}

pub fn message_size(text: &str) -> Result<u64, &'static str> {
    match bytes(text)? {
        0 => Err("a message has at least 1 byte"),
        bytes => Ok(bytes),
    }
}

/// The value of a `--wait`.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    const DAY: f64 = 86_400.0;
    let number = text.trim().trim_end_matches(['s', 'S']).trim_end();
    match number.parse() {
        Ok(seconds @ 0.0..=DAY) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("give a number of seconds up to 86400, such as 0.5"),
    }
}

/// A number in decimal, or in hexadecimal after `0x`.
pub fn number<T: TryFrom<u32>>(text: &str) -> Option<T> {
    let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |hex| (hex, 16));
    u32::from_str_radix(digits, radix).ok()?.try_into().ok()
}

/// A GID, written as an IPv6 address.
pub fn gid(text: &str) -> Option<Gid> {
    Some(Gid(text.parse::<Ipv6Addr>().ok()?.octets()))
}

pub fn model_card(name: &str) -> Result<CardSpec, String> {
    CardSpec::named(name).ok_or_else(|| {
        let names = Vec::from_iter(CardSpec::all().map(|card| card.name)).join(", ");
        format!("there is no such model card; choose from {names}")
    })
}
