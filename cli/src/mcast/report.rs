//! What was sent, received and lost.

use serde_json::{Value, json};
use uhca::{DeviceInfo, Group};

use super::Arguments;
use super::station::Tally;
use crate::cards::{identity, label};

pub struct Report<'a> {
    pub arguments: &'a Arguments,
    pub card: DeviceInfo,
    pub port: u8,
    pub group: Group,
    /// What each full member that receives should have.
    pub expected: u32,
    pub tallies: Vec<Tally>,
    pub interrupted: bool,
}

impl Tally {
    fn role(&self) -> &'static str {
        if self.part.sends {
            "sender"
        } else {
            "receiver"
        }
    }

    fn state(&self) -> &'static str {
        if self.part.send_only {
            "send-only full"
        } else {
            "full"
        }
    }
}

impl Report<'_> {
    /// Sent, received and lost.
    fn figures(&self, tally: &Tally) -> [u64; 3] {
        let expected = if tally.part.sends || tally.part.send_only {
            0
        } else {
            self.expected
        };
        [
            tally.sent,
            tally.received,
            expected.saturating_sub(tally.received),
        ]
        .map(u64::from)
    }

    fn totals(&self) -> [u64; 3] {
        [0, 1, 2].map(|column| {
            self.tallies
                .iter()
                .map(|tally| self.figures(tally)[column])
                .sum()
        })
    }

    /// Why the run failed, if it did.
    pub fn failure(&self) -> Option<String> {
        let [.., lost] = self.totals();
        if (self.tallies.iter()).any(|tally| tally.part.send_only && tally.received > 0) {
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
        let member = |tally: &Tally| {
            let [sent, received, lost] = self.figures(tally);
            json!({
                "role": tally.role(), "state": tally.state(), "qpn": tally.qpn,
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
            "members": self.tallies.iter().map(member).collect::<Value>(),
        })
    }

    pub fn table(&self) -> String {
        let Group {
            mgid,
            path,
            qkey,
            mtu,
            ..
        } = self.group;
        let row = |role: &str, state: &str, [sent, received, lost]: [String; 3]| {
            format!("{role:<8}  {state:<14}  {sent:>10}  {received:>10}  {lost:>10}")
        };
        let text = |figures: [u64; 3]| figures.map(|figure| figure.to_string());
        let heading = [
            format!(
                "{}, port {}: messages of {} bytes",
                label(&self.card),
                self.port,
                self.arguments.size
            ),
            format!(
                "group {mgid}: LID {:#x}, Q_Key {qkey:#010x}, MTU {}",
                path.dlid.0,
                mtu.bytes()
            ),
            row(
                "role",
                "member",
                ["sent", "received", "lost"].map(String::from),
            ),
        ];
        let members = (self.tallies.iter())
            .map(|tally| row(tally.role(), tally.state(), text(self.figures(tally))));
        let notice = self
            .arguments
            .device
            .model_notice(&self.card)
            .map(String::from);
        let lines = notice.into_iter().chain(heading).chain(members).chain([row(
            "total",
            "",
            text(self.totals()),
        )]);
        lines.collect::<Vec<_>>().join("\n")
    }
}
