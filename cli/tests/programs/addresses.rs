//! Which port an address leads to, and what a program is told of one that leads to none.

use std::fs;

use uhca_tests::child::Signal;
use uhca_tests::{FAMILIES, assert_contains};

use crate::client_server::{await_listening, by_rdma_cm};
use crate::harness::{Host, Running};

/// The addresses of the first port of another card.
fn others_addresses(host: &Host, hosts: &str) -> Vec<String> {
    let mut list = host.uhca("run --addresses -d");
    list.arg(host.device("arbel")).env("UHCA_HOSTS", hosts);
    let list = Running::start(list).succeeds();
    assert_eq!(list.matches(" this ").count(), 2, "{list}");
    let other = list.lines().find(|line| line.contains(" other ")).unwrap();
    other.split_whitespace().skip(2).map(Into::into).collect()
}

#[test]
fn each_listed_address_leads_to_its_port_and_any_other_is_an_error() {
    let host = Host::new();
    let mut server = host.run("sinai", "rping -s -P -a ::");
    await_listening(&mut server);
    let gid = others_addresses(&host, "").pop().unwrap();
    fs::write(host.dir().join("hosts"), format!("192.0.2.7 {gid}\r\n")).unwrap();
    let addresses = others_addresses(&host, "hosts");
    assert_eq!(addresses, ["192.0.2.7", "198.18.0.2", &gid]);

    let ping = |address: &str| {
        host.run_with(
            "connectx3",
            &format!("rping -c -V -C 1 -a {address}"),
            ["UHCA_HOSTS", "hosts"],
        )
    };
    for address in addresses.iter().map(String::as_str).chain(["::1"]) {
        ping(address).succeeds();
    }
    for address in ["192.0.2.8", "198.18.9.9", "fe80::2:c9ff:1:1", "2001:db8::1"] {
        let (status, output) = ping(address).ends();
        assert!(!status.success(), "{output}");
        assert_contains(&output, "RDMA_CM_EVENT_ADDR_ERROR");
        assert_contains(&output, &format!("{address} is no port on this subnet"));
    }
}

#[test]
fn an_ib_address_needs_no_ip() {
    let host = Host::new();
    let mut server = host.run("sinai", "ucmatose -f gid -P ib -b ::");
    await_listening(&mut server);
    let gid = others_addresses(&host, "").pop().unwrap();
    let client = host.run("connectx3", &format!("ucmatose -f gid -P ib -s {gid}"));
    assert_contains(&client.succeeds(), "data transfers complete");
    server.succeeds();
}

#[test]
fn a_port_number_has_one_holder_on_the_fabric_until_that_is_killed() {
    let host = Host::new();
    let mut first = host.run("sinai", "rping -s");
    await_listening(&mut first);
    assert_contains(
        &host.run("sinai", "rping -s").ends().1,
        "Cannot assign requested address",
    );
    first.signal(Signal::SIGKILL);
    first.ends();
    let (_, refused) = host.run("sinai", "rping -c -a 127.0.0.1").ends();
    assert_contains(&refused, "RDMA_CM_EVENT_REJECTED, error 8");
    by_rdma_cm(&host, FAMILIES, "rping -s", "rping -c -C 1 -a 127.0.0.1");
}

#[test]
fn with_no_sm_an_address_is_an_error_and_not_a_hang() {
    let host = Host::with_fabric("--sm none");
    let (status, output) = host
        .run_with("sinai", "rping -c -a 198.18.0.2", ["UHCA_WAIT", "0"])
        .ends();
    assert!(!status.success(), "{output}");
    assert_contains(&output, "RDMA_CM_EVENT_ADDR_ERROR");
    assert_contains(&output, "no subnet manager");
}
