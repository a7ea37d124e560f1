//! A server and its client, each with a card of its own.

use std::fs;

use nix::unistd::{Pid, getpgid};
use uhca_tests::free_port;

use crate::harness::{Host, Running};

/// Where the locks of listeners begin, in the fabric's file of port numbers.
const LISTENERS_LOCKS: u64 = 1 << 58;

/// What a server and then its client print, when they find each other on the TCP port of `-p`.
/// Both must succeed.
#[track_caller]
pub fn by_tcp(host: &Host, cards: [&str; 2], program: &str) -> [String; 2] {
    let port = free_port();
    let mut server = host.run(cards[0], &format!("{program} -p {port}"));
    server.await_listener(port);
    let client = host.run(cards[1], &format!("{program} -p {port} 127.0.0.1"));
    both_succeed(server, client)
}

/// The same, when they find each other through librdmacm.
#[track_caller]
pub fn by_rdma_cm(host: &Host, cards: [&str; 2], server: &str, client: &str) -> [String; 2] {
    let mut server = host.run(cards[0], server);
    await_listening(&mut server);
    both_succeed(server, host.run(cards[1], client))
}

/// A server whose client has failed may wait for ever.
#[track_caller]
fn both_succeed(server: Running, client: Running) -> [String; 2] {
    let (status, client) = client.ends();
    let said = server.output();
    assert!(status.success(), "{status}\n{client}\nThe server:\n{said}");
    [server.succeeds(), client]
}

/// Waits until it or a child listens on the host's addresses.
#[track_caller]
pub fn await_listening(server: &mut Running) {
    let group = server.pid();
    let is_its = |id: &str| {
        id.parse()
            .is_ok_and(|id| getpgid(Some(Pid::from_raw(id))) == Ok(group))
    };
    let is_it = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "POSIX", _, _, holder, _, first, _] => {
            is_its(holder)
                && first
                    .parse()
                    .is_ok_and(|first: u64| first >= LISTENERS_LOCKS)
        }
        _ => false,
    };
    server.await_that("a listener", |_| {
        let locks = fs::read_to_string("/proc/locks").unwrap();
        locks.lines().any(is_it)
    });
}
