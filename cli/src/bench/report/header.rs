//! What the figures depend on.

use serde_json::{Value, json};

use super::Report;
use crate::bench::kind::Operation;
use crate::bench::peer::Peer;
use crate::bench::{cpu, printable};
use crate::cards::{identity, label};
use crate::pcie;

pub struct Fact {
    pub name: &'static str,
    pub key: &'static str,
    /// `None` if it is off, or does not apply.
    pub text: Option<String>,
    pub value: Value,
}

fn fact(name: &'static str, key: &'static str, value: impl Into<Value>) -> Fact {
    let value = value.into();
    let text = match &value {
        Value::Null | Value::Bool(false) => None,
        Value::Bool(true) => Some("ON".into()),
        Value::String(text) => Some(printable(text)),
        other => Some(other.to_string()),
    };
    Fact {
        name,
        key,
        text,
        value,
    }
}

impl Fact {
    fn shown_as(self, text: String) -> Self {
        let text = Some(text);
        Self { text, ..self }
    }

    fn in_unit(self, unit: &str) -> Self {
        let text = self.text.map(|text| format!("{text}[{unit}]"));
        Self { text, ..self }
    }
}

impl Report<'_> {
    pub(super) fn facts(&self) -> Vec<Fact> {
        let words = std::env::args_os().skip(1);
        let words = Vec::from_iter(words.map(|word| word.to_string_lossy().into_owned()));
        let mut facts = vec![fact("Test", "test", self.plan.test.to_string())];
        facts.extend(self.equipment());
        facts.extend(self.settings());
        facts.extend([
            fact("uhca", "version", env!("CARGO_PKG_VERSION")),
            fact("Flags", "flags", words.join(" ")),
            fact("Interrupted", "interrupted", self.interrupted),
        ]);
        facts
    }

    /// What text calls the far end, and what JSON does.
    pub(super) fn far_end(&self) -> (String, Value) {
        match (self.peer, &self.cards.peer) {
            (Peer::Perftest(peer), _) => (
                format!("perftest {} at {}", peer.version, peer.socket.address),
                json!({ "kind": "perftest", "version": peer.version, "address": peer.socket.address }),
            ),
            (Peer::Uhca(peer), _) => (
                format!("uhca at {}", peer.socket.address),
                json!({ "kind": "uhca", "address": peer.socket.address }),
            ),
            (Peer::Here, Some(card)) => (label(card.info()), identity(card.info())),
            (Peer::Here, None) => ("the same card".into(), Value::Null),
        }
    }

    fn equipment(&self) -> Vec<Fact> {
        let (card, port) = (self.cards.own.info(), &self.plan.port);
        let (peer_text, peer) = self.far_end();
        let gbits = f64::from(port.lanes) * f64::from(port.lane_mbps) / 1e3;
        let link = json!({ "gbit_per_s": gbits, "lanes": port.lanes });
        let clock_ns = self.clock_cost.as_nanos() as u64;
        vec![
            fact("Device", "device", identity(card)).shown_as(label(card)),
            fact("Peer", "peer", peer).shown_as(peer_text),
            fact("Firmware", "firmware", &*card.firmware),
            fact("Port", "port", port.number),
            fact("Link", "link", link).shown_as(format!("{gbits} Gb/s ({}X)", port.lanes)),
            fact("Link speed", "link_speed", port.speed.to_string()),
            fact("PCIe", "pcie", pcie::json(card.pcie)).shown_as(pcie::details(card.pcie)),
            fact("NUMA node", "numa_node", card.numa_node),
            fact("CPU", "cpu", cpu::processor()),
            fact("Pinned to CPU", "pinned_cpu", self.arguments.cpu),
            fact("Clock reading", "clock_ns", clock_ns).in_unit("ns"),
            fact("Huge pages", "huge_pages", self.arguments.use_hugepages),
        ]
    }

    fn settings(&self) -> Vec<Fact> {
        let plan = self.plan;
        let mgid = plan.group.map(|mgid| mgid.to_string());
        let receives = (plan.test.operation() == Operation::Send || plan.counts_writes())
            .then_some(plan.receive_depth);
        let has_pushed = self.rows.iter().any(|row| row.pushed > 0);
        let reads = plan.test.fetches().then_some(plan.reads_in_flight);
        vec![
            fact("Connection type", "connection", plan.connection.to_string()),
            fact("Multicast group", "mgid", mgid),
            fact("Bidirectional", "bidirectional", plan.bidirectional),
            fact("Mtu", "mtu", plan.mtu.bytes()).in_unit("B"),
            fact("Service level", "sl", plan.sl),
            fact("Number of qps", "qps", plan.qps),
            fact("TX depth", "tx_depth", plan.send_depth),
            fact("RX depth", "rx_depth", receives),
            fact("Using SRQ", "srq", plan.srq),
            fact("Post List", "post_list", plan.post_list),
            fact("CQ Moderation", "cq_mod", plan.signal_every),
            fact("Outstand reads", "outstanding_reads", reads),
            fact("Max inline data", "inline_bytes", plan.inline_bytes).in_unit("B"),
            fact("BlueFlame", "blueflame", has_pushed),
            fact("Events", "events", plan.events),
            fact("Warm-up", "warm_up", plan.warm_up),
        ]
    }
}
