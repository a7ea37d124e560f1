//! `uhca info`: a card and its ports, under the names that `ibv_devinfo` gives their facts.

use std::fmt::Display;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Map, Value, json};
use uhca::{Device, DeviceInfo, Error, Limits, Mtu, Port};

use crate::cards::{self, Cards, Choice};
use crate::model_flags::ModelFlags;
use crate::{pcie, ports};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    device: Choice,
    /// Also show the card's limits, and each port's link, GUID and GID
    #[arg(short, long)]
    verbose: bool,
    /// Print everything as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<String> {
    let verbose = arguments.verbose || arguments.json;
    let (options, model) = (ports::options(Duration::ZERO), ModelFlags::default());
    let (card, ports, warnings) =
        Cards::with(&arguments.device, None, &options, &model, |cards| {
            let card = cards.own.info().clone();
            let ports = (1..=card.ports).map(|number| port_facts(&cards.own, number, verbose));
            let ports: Vec<Vec<Fact>> = ports.collect::<Result<_>>()?;
            let warnings = pcie::warnings(card.pcie, &ports::infiniband(&cards.own));
            Ok((card, ports, warnings))
        })?;

    if arguments.json {
        let mut report = Map::from_iter([("device".into(), cards::identity(&card))]);
        report.extend(object(card_facts(&card)));
        report.insert("limits".into(), object(limit_facts(&card.limits)).into());
        report.insert("ports".into(), ports.into_iter().map(object).collect());
        report.insert("warnings".into(), warnings.into());
        return Ok(Value::from(report).to_string());
    }
    let mut lines = Vec::from_iter(arguments.device.model_notice(&card).map(String::from));
    lines.push(format!("hca_id:\t{}", cards::label(&card)));
    lines.extend(card_facts(&card).iter().map(|fact| fact.line(1)));
    if verbose {
        lines.extend(limit_facts(&card.limits).iter().map(|fact| fact.line(1)));
    }
    for facts in ports {
        // A port's number heads its other facts.
        let depths = [2].into_iter().chain(std::iter::repeat(3));
        lines.extend(facts.iter().zip(depths).map(|(fact, tabs)| fact.line(tabs)));
    }
    lines.extend(warnings.iter().map(|warning| format!("warning: {warning}")));
    Ok(lines.join("\n"))
}

/// One fact, as a person and as a program reads it.
struct Fact {
    name: &'static str,
    text: String,
    value: Value,
}

impl Fact {
    fn new(name: &'static str, text: impl Display, value: impl Into<Value>) -> Self {
        Self {
            name,
            text: text.to_string(),
            value: value.into(),
        }
    }

    fn text(name: &'static str, text: impl Display) -> Self {
        Self::new(name, &text, text.to_string())
    }

    fn plain(name: &'static str, value: impl Display + Into<Value>) -> Self {
        Self::new(name, value.to_string(), value)
    }

    fn mtu(name: &'static str, mtu: Mtu) -> Self {
        let text = format!("{} ({})", mtu.bytes(), mtu.code());
        Self::new(name, text, mtu.bytes())
    }

    /// Indented by `tabs`, with its value at the fifth tab stop.
    fn line(&self, tabs: usize) -> String {
        let gap = 5usize.saturating_sub(tabs + (self.name.len() + 1) / 8);
        let (indent, gap) = ("\t".repeat(tabs), "\t".repeat(gap.max(1)));
        format!("{indent}{}:{gap}{}", self.name, self.text)
    }
}

fn object(facts: Vec<Fact>) -> Map<String, Value> {
    let entry = |fact: Fact| (fact.name.into(), fact.value);
    facts.into_iter().map(entry).collect()
}

fn card_facts(card: &DeviceInfo) -> Vec<Fact> {
    let (vendor, revision) = (card.vendor_id, card.revision);
    let node = (card.numa_node).map_or("unknown".into(), |node| node.to_string());
    vec![
        Fact::new("transport", "InfiniBand (0)", "InfiniBand"),
        Fact::text("fw_ver", &card.firmware),
        Fact::text("node_guid", card.node_guid),
        Fact::text("sys_image_guid", card.system_image_guid),
        Fact::new("vendor_id", format!("{vendor:#06x}"), vendor),
        Fact::plain("vendor_part_id", card.device_id),
        Fact::new("hw_ver", format!("{revision:#X}"), revision),
        Fact::text("board_id", &card.board_id),
        Fact::new("numa_node", node, card.numa_node),
        Fact::new("pcie_link", pcie::text(card.pcie), pcie::json(card.pcie)),
        Fact::plain("phys_port_cnt", card.ports),
    ]
}

fn limit_facts(limits: &Limits) -> Vec<Fact> {
    let atomics = if limits.atomics { "HCA" } else { "NONE" };
    let atomics = format!("ATOMIC_{atomics} ({})", u8::from(limits.atomics));
    vec![
        Fact::plain("max_qp", limits.qps),
        Fact::plain("max_qp_wr", limits.send_depth.min(limits.receive_depth)),
        Fact::plain("max_sge", limits.max_send_sge.min(limits.max_recv_sge)),
        Fact::plain("max_inline_data", limits.inline_bytes),
        Fact::plain("max_msg_sz", limits.message_bytes),
        Fact::plain("max_cq", limits.cqs),
        Fact::plain("max_cqe", limits.cq_depth),
        Fact::plain("max_mr", limits.registrations),
        Fact::plain("max_pd", limits.pds),
        Fact::plain("max_qp_rd_atom", limits.max_dest_rd_atomic),
        Fact::plain("max_qp_init_rd_atom", limits.max_rd_atomic),
        Fact::new("atomic_cap", atomics, limits.atomics),
        Fact::plain("max_srq", limits.srqs),
        Fact::plain("max_srq_wr", limits.srq_depth),
        Fact::plain("max_srq_sge", limits.max_srq_sge),
        Fact::plain("cq_moderation", limits.cq_moderation),
    ]
}

fn port_facts(device: &Device, number: u8, verbose: bool) -> Result<Vec<Fact>> {
    let mut facts = vec![Fact::plain("port", number)];
    match device.port(number) {
        Err(Error::EthernetPort { .. }) => facts.push(Fact::text("link_layer", "Ethernet")),
        port => {
            let port = port?;
            facts.extend(subnet_facts(&port));
            if verbose {
                facts.extend(link_facts(&port));
            }
        }
    }
    Ok(facts)
}

fn subnet_facts(port: &Port) -> [Fact; 8] {
    let state = format!("PORT_{:?}", port.state).to_uppercase();
    let (rate, lanes, speed) = (port.rate(), port.lanes, port.speed.to_string());
    let gbits = f64::from(rate.mbps()) / 1e3;
    [
        Fact::new("state", format!("{state} ({})", port.state as u8), state),
        Fact::mtu("max_mtu", port.max_mtu),
        Fact::mtu("active_mtu", port.mtu),
        Fact::plain("sm_lid", port.sm_lid.0),
        Fact::plain("port_lid", port.lid.0),
        Fact::new("port_lmc", format!("{:#04x}", port.lmc), port.lmc),
        Fact::text("link_layer", "InfiniBand"),
        Fact::new(
            "rate",
            format!("{rate} ({lanes}X {speed})"),
            json!({ "gbit_per_s": gbits, "lanes": lanes, "speed": speed }),
        ),
    ]
}

fn link_facts(port: &Port) -> [Fact; 8] {
    let (state, code) = (ports::physical_state(port), port.physical_state);
    let (mask, gbps) = (port.capabilities, f64::from(port.lane_mbps) / 1e3);
    [
        Fact::new("port_cap_flags", format!("{mask:#010x}"), mask),
        Fact::plain("bad_pkey_cntr", port.pkey_violations),
        Fact::plain("qkey_viol_cntr", port.qkey_violations),
        Fact::new("active_width", format!("{}X", port.lanes), port.lanes),
        Fact::new("active_speed", format!("{gbps:.1} Gbps"), gbps),
        Fact::new("phys_state", format!("{state} ({code})"), state),
        Fact::text("port_guid", port.guid),
        Fact::text("gid", port.gid),
    ]
}

#[cfg(test)]
mod tests {
    use uhca::model::{self, CardSpec, Fabric};

    use super::*;

    /// No device word names such a card.
    #[test]
    fn an_ethernet_port_is_shown_as_one() -> Result<()> {
        let mut spec = CardSpec::named("connectx3").unwrap();
        (spec.ports[0].ethernet, spec.ports[0].infiniband) = (true, false);
        let device = model::open(&Fabric::stepped().add_card(spec), &Default::default())?;
        let port = |number| port_facts(&device, number, true).map(|port| Value::from(object(port)));
        assert_eq!(port(1)?, json!({ "port": 1, "link_layer": "Ethernet" }));
        assert_eq!(port(2)?["link_layer"], "InfiniBand");
        Ok(())
    }
}
