//! A number of bytes, as people type it.

/// As in perftest, K and M are powers of two, however they are spelt.
pub fn parse(text: &str) -> Result<u64, &'static str> {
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
    let bytes = count
        .parse()
        .ok()
        .and_then(|count| scale.checked_mul(count));
    bytes.ok_or("that is past every card's limit")
}
