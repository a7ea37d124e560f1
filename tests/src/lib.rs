//! What the integration tests share: nodes on a model fabric, child processes, and assertions.

pub mod bus;
pub mod child;
pub mod heap;
pub mod listing;
pub mod mad;
mod node;
mod pair;
pub mod perftest;
pub mod process;
pub mod sharing;

use std::fmt::Display;
use std::net::TcpListener;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use uhca::model::CardSpec;
use uhca::{Attributes, Connected, Error, Gid, Mr, Qp, QpState, Transport};

pub use node::Node;
pub use pair::{CheckedFabric, Pair, between_processes, on_every_pair};

/// One second.
pub const SECOND: Duration = Duration::from_secs(1);
/// Longer than anything that a test waits for. On a stepped fabric it costs nothing.
pub const MAX_WAIT: Duration = Duration::from_secs(600);

/// A card of each family.
pub const FAMILIES: [&str; 2] = ["sinai", "connectx3"];
/// The families in both orders.
pub const BOTH_WAYS: [[&str; 2]; 2] = [FAMILIES, [FAMILIES[1], FAMILIES[0]]];

/// The name of every card.
pub fn cards() -> impl Iterator<Item = &'static str> {
    CardSpec::all().map(|card| card.name)
}

/// The specification of the card with this name.
pub fn card_spec(name: &str) -> CardSpec {
    CardSpec::named(name).unwrap()
}

/// A TCP port that no other test is given. It is below those that the kernel gives to clients.
pub fn free_port() -> u16 {
    static GIVEN: AtomicU16 = AtomicU16::new(0);
    let first = 10_000 + (std::process::id() % 100) as u16 * 200;
    std::iter::repeat_with(|| first + GIVEN.fetch_add(1, Ordering::Relaxed))
        .find(|&port| TcpListener::bind(("0.0.0.0", port)).is_ok())
        .unwrap()
}

/// A multicast GID in the default partition.
pub fn mgid(number: u64) -> Gid {
    Gid((0xff12_4001_ffff << 80 | u128::from(number)).to_be_bytes())
}

/// Connects two QPs to each other.
pub fn connect<T: Connected>(a: &mut Qp<T>, b: &mut Qp<T>, attributes: Attributes) {
    a.connect_with(&b.endpoint().unwrap(), &attributes).unwrap();
    b.connect_with(&a.endpoint().unwrap(), &attributes).unwrap();
}

/// Moves a QP to `state`, and changes no attribute.
#[track_caller]
pub fn move_to<T: Transport>(qp: &mut Qp<T>, state: QpState) {
    qp.modify(state, &Attributes::default()).unwrap();
}

/// The state that the card says a QP is in.
pub fn state_of<T: Transport>(qp: &Qp<T>) -> QpState {
    qp.query().unwrap().0
}

/// Bytes that differ by position and by `seed`.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mix = |index: u64| {
        (index
            .wrapping_add(seed << 32)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            >> 56) as u8
    };
    (1..=len as u64).map(mix).collect()
}

/// All that a region holds.
pub fn contents(region: &Mr) -> Vec<u8> {
    let mut bytes = vec![0; region.size()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

/// Posts one request, as in `post!(qp.send(buffer, 1))`, or one batch, as in
/// `post!(qp, write(buffer, remote, 1), send((), 2))` and `post!(qp, send((), id) for id in 0..8)`.
#[macro_export]
macro_rules! post {
    ($queue:ident, $verb:ident($($argument:expr),*) for $item:pat in $items:expr) => {{
        let mut batch = $queue.batch();
        for $item in $items {
            batch.$verb($($argument),*).unwrap();
        }
        batch.submit();
    }};
    ($queue:ident.$verb:ident($($argument:expr),*)) => {{
        let mut batch = $queue.batch();
        let posted = batch.$verb($($argument),*).unwrap();
        batch.submit();
        posted
    }};
    ($queue:ident, $($verb:ident($($argument:expr),*)),+) => {{
        let mut batch = $queue.batch();
        $(batch.$verb($($argument),*).unwrap();)+
        batch.submit();
    }};
}

/// Checks that a result is an error that matches the pattern.
#[macro_export]
macro_rules! assert_err {
    ($result:expr, $pattern:pat) => {{
        let error = $result.err();
        assert!(matches!(error, Some($pattern)), "{error:?}");
    }};
}

/// Checks that `text` has `phrase` in it.
#[track_caller]
pub fn assert_contains(text: &(impl Display + ?Sized), phrase: &str) {
    let text = text.to_string();
    assert!(text.contains(phrase), "no `{phrase}` in:\n{text}");
}

/// Checks that an error's message has each of `phrases` in it.
#[track_caller]
pub fn assert_says(error: &Error, phrases: &[&str]) {
    for phrase in phrases {
        assert_contains(error, phrase);
    }
}

/// [`uhca::kit::for_each_seed`], for a test that fails by panicking.
#[track_caller]
pub fn for_each_seed(seeds: std::ops::Range<u64>, mut test: impl FnMut(u64)) {
    let tried = uhca::kit::for_each_seed(seeds, |seed| {
        test(seed);
        Ok::<_, Error>(())
    });
    tried.unwrap();
}

/// The rounds of a stress test: `usual`, times `UHCA_STRESS` if that is set.
pub fn stress(usual: u64) -> u64 {
    let given = std::env::var("UHCA_STRESS");
    usual * given.map_or(1, |times| times.parse().expect("UHCA_STRESS is a number"))
}

/// The README's example runs as a test.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
