//! `uhca list`: the host's Mellanox functions, from sysfs alone.

use serde_json::{Value, json};
use uhca::Error;
use uhca::host::PciFunction;

use super::Host;
use crate::pcie;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> String {
    let functions = Host::this().sysfs().mellanox();
    if arguments.json {
        json!({ "cards": Value::from_iter(functions.iter().map(object)) }).to_string()
    } else {
        table(&functions)
    }
}

fn id(function: &PciFunction) -> String {
    format!("{:04x}:{:04x}", function.vendor_id, function.device_id)
}

fn object(function: &PciFunction) -> Value {
    let why_not = match function.card() {
        Err(Error::UnsupportedCard { why, .. }) => Some(why),
        _ => None,
    };
    json!({
        "address": function.address.to_string(),
        "id": id(function),
        "card": function.card().ok(),
        "supported": why_not.is_none(),
        "why_not": why_not,
        "driver": function.driver,
        "iommu_group": function.iommu_group().ok(),
        "numa_node": function.numa_node,
        "pcie_link": pcie::json(function.pcie),
    })
}

fn table(functions: &[PciFunction]) -> String {
    if functions.is_empty() {
        return "This host has no Mellanox card. `-d model` gives any command a software model."
            .into();
    }
    let line = |[address, id, card, driver, group, node, link]: [&str; 7]| {
        format!("{address:<13} {id:<10} {card:<12} {driver:<10} {group:<6} {node:<5} {link}")
    };
    let number = |number: Option<u32>| number.map_or("-".into(), |number| number.to_string());
    let rows = functions.iter().map(|function| {
        line([
            &function.address.to_string(),
            &id(function),
            function.card().unwrap_or("unsupported"),
            function.driver.as_deref().unwrap_or("-"),
            &number(function.iommu_group().ok()),
            &number(function.numa_node),
            &pcie::text(function.pcie),
        ])
    });
    let heading = line(["ADDRESS", "ID", "CARD", "DRIVER", "GROUP", "NUMA", "PCIE"]);
    let reasons = functions
        .iter()
        .filter_map(|function| Some(function.card().err()?.to_string()));
    Vec::from_iter([heading].into_iter().chain(rows).chain(reasons)).join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fake::{CARD, FakeHost};

    #[test]
    fn each_function_has_a_row_and_an_unsupported_one_its_reason() {
        let fake = FakeHost::with_card(Some("mlx4_core"));
        fake.put_in(CARD, "current_link_speed", "2.5 GT/s PCIe");
        fake.add("0000:81:00.0", 0x1017, None, None);
        let functions = fake.host.sysfs().mellanox();
        assert_eq!(
            table(&functions),
            "\
ADDRESS       ID         CARD         DRIVER     GROUP  NUMA  PCIE
0000:03:00.0  15b3:1003  connectx3    mlx4_core  7      1     2.5 GT/s x8 (of 8 GT/s x8)
0000:81:00.0  15b3:1017  unsupported  -          -      1     8 GT/s x8
0000:81:00.0 (15b3:1017) is not a supported card: it is a Connect-IB, or a ConnectX-4 or later; use Linux's mlx5 driver"
        );
        let rate = |speed: f64| json!({ "gt_per_s": speed, "lanes": 8 });
        let expected = json!({
            "address": CARD, "id": "15b3:1003", "card": "connectx3", "supported": true,
            "why_not": null, "driver": "mlx4_core", "iommu_group": 7, "numa_node": 1,
            "pcie_link": { "negotiated": rate(2.5), "possible": rate(8.0) },
        });
        assert_eq!(object(&functions[0]), expected);
        assert_eq!(object(&functions[1])["supported"], false);
    }
}
