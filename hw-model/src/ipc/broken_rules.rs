//! A broken rule on its way to the fabric's report: its name, object and detail, a line each.

use crate::rules::{BrokenRule, Rule};

/// Longer than any that the model writes.
const MAX_BYTES: usize = 4096;

pub fn encode(broken: &BrokenRule) -> Vec<u8> {
    let (name, object) = (broken.rule.name(), broken.object.replace('\n', " "));
    format!("{name}\n{object}\n{}", broken.detail).into()
}

/// Decodes a broken rule. The text is printed, so it gets no control characters.
pub fn decode(bytes: &[u8], card: usize) -> Option<BrokenRule> {
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_BYTES)]);
    let mut parts = (text.splitn(3, '\n')).map(|part| part.replace(char::is_control, " "));
    let name = parts.next()?;
    Some(BrokenRule {
        card,
        rule: *Rule::ALL.iter().find(|rule| rule.name() == name)?,
        object: parts.next()?,
        detail: parts.next()?,
    })
}
