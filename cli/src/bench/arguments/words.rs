//! Values, as people type them.

use std::time::Duration;

use uhca::{Gid, Mtu};

use crate::bytes;

const PAST_EVERY_LIMIT: &str = "that is past every card's limit; a message is under 2 GiB";

pub fn size(text: &str) -> Result<u64, &'static str> {
    match bytes::parse(text)? {
        0 => Err("a message has at least 1 byte"),
        bytes => Ok(bytes),
    }
}

pub fn inline_size(text: &str) -> Result<u32, &'static str> {
    bytes::parse(text)?.try_into().or(Err(PAST_EVERY_LIMIT))
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.trim().trim_end_matches(['s', 'S']).parse().ok();
    time.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|time| !time.is_zero())
        .ok_or("give a number of seconds, such as 10 or 0.5")
}

pub fn mtu(text: &str) -> Result<Mtu, &'static str> {
    let found = Mtu::ALL
        .into_iter()
        .find(|mtu| size(text) == Ok(mtu.bytes().into()));
    found.ok_or("give 256, 512, 1024, 2048 or 4096")
}

/// perftest takes 16 numbers, each decimal or with `0x`.
pub fn mgid(text: &str) -> Result<Gid, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let byte = |field: &str| match field.strip_prefix("0x") {
        Some(digits) => u8::from_str_radix(digits, 16).ok(),
        None => field.parse().ok(),
    };
    let bytes = || {
        text.split(':')
            .map(byte)
            .collect::<Option<Vec<u8>>>()?
            .try_into()
            .ok()
    };
    let address = text
        .parse()
        .ok()
        .map(|address: std::net::Ipv6Addr| address.octets());
    (address.or_else(bytes).map(Gid))
        .filter(|gid| gid.is_multicast())
        .ok_or("give a GID that starts with ff, such as ff12:4001:ffff::1")
}
