//! A card's PCIe link: as text, as JSON, and the warnings that it deserves.

use serde_json::{Value, json};
use uhca::{PcieLink, PcieRate, Port};

/// A warning if the card would move more data in another slot.
pub fn slot_warning(link: PcieLink, ports: &[Port]) -> Option<String> {
    link.slot_is_ceiling(ports).then(|| format!(
        "the slot, not the cable, is the ceiling: PCIe runs at {}, which carries {} Gb/s, and the \
         card can do {}; move it to a faster or wider slot, and check that slot's speed in the \
         firmware setup",
        link.negotiated,
        link.negotiated.data_mbps() / 1000,
        link.possible
    ))
}

/// A warning if the reset has lost the Max_Payload_Size or Max_Read_Request_Size that the host set.
pub fn sizes_warning(link: PcieLink) -> Option<String> {
    let (sizes, host_sizes) = (link.sizes?, link.host_sizes?);
    (sizes != host_sizes).then(|| {
        format!(
            "since its reset the card uses PCIe {sizes}, where the host had set {host_sizes}, which \
             may cost bandwidth; run this as root, who alone can put them back, or boot with \
             pci=pcie_bus_peer2peer, which gives every device small payloads and so allows long reads"
        )
    })
}

pub fn warnings(link: Option<PcieLink>, ports: &[Port]) -> Vec<String> {
    let slot = link.and_then(|link| slot_warning(link, ports));
    Vec::from_iter(slot.into_iter().chain(link.and_then(sizes_warning)))
}

pub fn json(link: Option<PcieLink>) -> Value {
    let Some(link) = link else {
        return Value::Null;
    };
    let rate =
        |rate: PcieRate| json!({ "gt_per_s": f64::from(rate.lane_mts) / 1e3, "lanes": rate.lanes });
    let mut json = json!({ "negotiated": rate(link.negotiated), "possible": rate(link.possible) });
    if let Some(sizes) = link.sizes {
        json["payload_bytes"] = sizes.payload_bytes.into();
        json["read_bytes"] = sizes.read_bytes.into();
    }
    json
}

pub fn text(link: Option<PcieLink>) -> String {
    match link {
        None => "unknown".into(),
        Some(link) if link.negotiated == link.possible => link.negotiated.to_string(),
        Some(link) => format!("{} (of {})", link.negotiated, link.possible),
    }
}

/// As [`text`], with the payload and read sizes of a card that is open.
pub fn details(link: Option<PcieLink>) -> String {
    match link.and_then(|link| link.sizes) {
        Some(sizes) => format!("{}, {sizes}", text(link)),
        None => text(link),
    }
}
