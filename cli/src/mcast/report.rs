//! What was sent, received and lost.

use std::fmt::Display;

use serde_json::{Value, json};
use uhca::{DeviceInfo, Group, JoinState};

use super::Arguments;
use super::qps::{Counters, Role};
use crate::cards::{identity, label};

pub struct Report<'a> {
    pub arguments: &'a Arguments,
    pub card: DeviceInfo,
    pub port: u8,
    pub group: Group,
    /// The messages that each receiving full member should have.
    pub expected: u32,
    pub members: Vec<Counters>,
    pub interrupted: bool,
}

impl Counters {
    fn role(&self) -> &'static str {
        match self.role {
            Role::Sender => "sender",
            Role::Receiver => "receiver",
        }
    }

    fn state(&self) -> &'static str {
        match self.state {
            JoinState::SendOnlyFull => "send-only full",
            _ => "full",
        }
    }
}

impl Report<'_> {
    /// Sent, received and lost.
    fn figures(&self, counters: &Counters) -> [u64; 3] {
        let expected = self.expected * u32::from(counters.expects_messages());
        let lost = expected.saturating_sub(counters.received);
        [counters.sent, counters.received, lost].map(u64::from)
    }

    fn totals(&self) -> [u64; 3] {
        let rows = self.members.iter().map(|counters| self.figures(counters));
        [0, 1, 2].map(|column| rows.clone().map(|row| row[column]).sum())
    }

    /// Why the run failed, if it did.
    pub fn failure(&self) -> Option<String> {
        let [.., lost] = self.totals();
        let is_stray = |counters: &Counters| {
            counters.state == JoinState::SendOnlyFull && counters.received > 0
        };
        if self.members.iter().any(is_stray) {
            Some("a send-only member received messages, which is a bug in uhca".into())
        } else if lost > 0 && self.interrupted {
            Some(format!("interrupted with {lost} messages still to come"))
        } else {
            (lost > 0).then(|| format!(
                "{lost} messages did not come within {:?}; start the receiver first, give both ends \
                 the same group, -p and -C, and raise --wait if the sender is slow",
                self.arguments.wait
            ))
        }
    }

    pub fn json(&self) -> Value {
        let member = |counters: &Counters| {
            let [sent, received, lost] = self.figures(counters);
            json!({
                "role": counters.role(), "state": counters.state(), "qpn": counters.qpn,
                "sent": sent, "received": received, "lost": lost,
            })
        };
        let [sent, received, lost] = self.totals();
        json!({
            "device": identity(&self.card),
            "port": self.port,
            "mgid": self.group.mgid.to_string(),
            "mlid": self.group.path.dlid.0,
            "qkey": self.group.qkey,
            "mtu": self.group.mtu.bytes(),
            "bytes": self.arguments.size,
            "sent": sent,
            "received": received,
            "lost": lost,
            "interrupted": self.interrupted,
            "members": self.members.iter().map(member).collect::<Value>(),
        })
    }

    pub fn table(&self) -> String {
        let Group { mgid, qkey, .. } = self.group;
        let (mlid, mtu) = (self.group.path.dlid.0, self.group.mtu.bytes());
        let (card, port, size) = (label(&self.card), self.port, self.arguments.size);
        let notice = self.arguments.device.model_notice(&self.card);
        let mut lines = Vec::from_iter(notice.map(String::from));
        lines.extend([
            format!("{card}, port {port}: messages of {size} bytes"),
            format!("group {mgid}: LID {mlid:#x}, Q_Key {qkey:#010x}, MTU {mtu}"),
            row("role", "member", ["sent", "received", "lost"]),
        ]);
        for counters in &self.members {
            lines.push(row(
                counters.role(),
                counters.state(),
                self.figures(counters),
            ));
        }
        lines.push(row("total", "", self.totals()));
        lines.join("\n")
    }
}

fn row(role: &str, state: &str, [sent, received, lost]: [impl Display; 3]) -> String {
    format!("{role:<8}  {state:<14}  {sent:>10}  {received:>10}  {lost:>10}")
}
