//! libibverbs: rdma-core's examples, with a card of each family at each end.

use std::path::Path;

use uhca_tests::{BOTH_WAYS, FAMILIES, assert_contains};

use crate::client_server::by_tcp;
use crate::discovery::assert_all_calls_are_known;
use crate::harness::{Host, assert_fails};

const ITERATIONS: u32 = 40;

/// The value on the first line that starts with `name`.
#[track_caller]
fn value<'a>(listing: &'a str, name: &str) -> &'a str {
    let found = (listing.lines()).find_map(|line| line.trim().strip_prefix(name));
    (found.unwrap_or_else(|| panic!("no {name} in:\n{listing}"))).trim()
}

#[test]
fn ibv_devices_lists_one_device() {
    let host = Host::new();
    for card in FAMILIES {
        let listing = host.run(card, "ibv_devices").succeeds();
        let rows: Vec<_> = listing.lines().skip(2).collect();
        assert_eq!(rows.len(), 1, "{listing}");
        let guid = value(rows[0], "uhca0");
        assert!(guid.len() == 16 && u64::from_str_radix(guid, 16).is_ok());
    }
}

#[test]
fn ibv_devinfo_describes_the_card_and_its_ports() {
    check_devinfo(&Host::new(), "");
}

/// `folder` is where the program is, with a slash, or else empty.
fn check_devinfo(host: &Host, folder: &str) {
    for (card, part, ports, speed) in [
        ("sinai", 0x6274, 1, "2.5 Gbps (1)"),
        ("connectx3", 0x1003, 2, "10.0 Gbps (4)"),
        ("connectx3pro", 0x1007, 2, "14.0 Gbps (16)"),
    ] {
        let listing = host
            .run(card, &format!("{folder}ibv_devinfo -v"))
            .succeeds();
        let value = |name| value(&listing, name);
        assert_eq!(value("hca_id:"), "uhca0");
        assert_eq!(value("transport:"), "InfiniBand (0)");
        assert_eq!(value("vendor_id:"), "0x02c9");
        assert_eq!(value("vendor_part_id:"), part.to_string());
        assert_eq!(value("link_layer:"), "InfiniBand");
        assert_eq!(value("active_speed:"), speed);
        assert_ne!(value("port_lid:"), "0");
        assert!(value("node_guid:").starts_with("0002:c9"), "{listing}");
        assert!(value("GID[  0]:").starts_with("fe80:"), "{listing}");
        assert_eq!(listing.matches("PORT_ACTIVE (4)").count(), ports);
        assert!(!listing.to_lowercase().contains("invalid"), "{listing}");
    }
}

/// With `-c`, the server checks a byte of each page that it has received.
#[track_caller]
fn pingpong(host: &Host, cards: [&str; 2], program: &str) -> [String; 2] {
    let outputs = by_tcp(host, cards, &format!("{program} -c -n {ITERATIONS}"));
    for output in &outputs {
        assert_contains(output, &format!("\n{ITERATIONS} iters in "));
        // It exits with 0 after saying this.
        assert!(!output.contains("invalid data"), "{program}:\n{output}");
    }
    outputs
}

#[test]
fn the_pingpongs_pass_polled_and_with_events() {
    check_pingpongs(&Host::new(), "");
}

fn check_pingpongs(host: &Host, folder: &str) {
    for kind in ["rc", "uc", "ud", "srq"] {
        for cards in BOTH_WAYS {
            for flags in ["", "-e"] {
                pingpong(host, cards, &format!("{folder}ibv_{kind}_pingpong {flags}"));
            }
        }
    }
}

#[test]
#[ignore = "needs a release of rdma-core, and its prefix in UHCA_RDMA_CORE"]
fn the_newest_release_passes_and_all_of_its_calls_are_known() {
    let prefix = std::env::var("UHCA_RDMA_CORE").expect("UHCA_RDMA_CORE is not set");
    let (host, programs) = (Host::new(), format!("{prefix}/bin/"));
    let libraries = Path::new(&prefix).join("lib");
    assert_all_calls_are_known(&host, &libraries, &format!("{programs}ibv_devinfo"));
    check_devinfo(&host, &programs);
    check_pingpongs(&host, &programs);
}

#[test]
fn a_pingpong_passes_inline_and_by_gid() {
    let host = Host::new();
    for cards in BOTH_WAYS {
        pingpong(&host, cards, "ibv_rc_pingpong -s 8 -g 0");
    }
}

#[test]
fn a_pingpong_passes_with_the_extended_posts() {
    let host = Host::new();
    for cards in BOTH_WAYS {
        pingpong(&host, cards, "ibv_rc_pingpong --new_send");
    }
}

#[test]
fn what_the_cards_lack_is_refused_without_a_crash() {
    let host = Host::new();
    for (program, complaint) in [
        ("ibv_rc_pingpong --ts", "isn't completion timestamp capable"),
        ("ibv_rc_pingpong --odp", "isn't ODP capable"),
        ("ibv_rc_pingpong --dm", "doesn't support dm allocation"),
        ("ibv_xsrq_pingpong", "Couldn't Open the XRC Domain 95"),
    ] {
        assert_fails(host.under("connectx3", program), 1, complaint);
    }
}

#[test]
fn valgrind_finds_no_invalid_access_in_a_pingpong() {
    let host = Host::new();
    let program = "valgrind --fair-sched=yes ibv_rc_pingpong -e";
    for output in pingpong(&host, FAMILIES, program) {
        assert_contains(&output, "ERROR SUMMARY: 0 errors");
    }
}
