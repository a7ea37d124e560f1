//! What the tests of the driver on the model share: two nodes on a fabric that must break no rule.

pub mod heap;
pub mod process;

use std::time::Duration;

use uhca::model::{CardSpec, Counters, Fabric, Slot};
use uhca::{
    Attributes, Buffer, Completion, Connected, Cq, Device, Event, Inbox, Mr, Options, Pd, Qp,
    QpOptions, Status, Ud,
};

/// Longer than anything that a test waits for. On a stepped fabric it costs nothing.
pub const PATIENCE: Duration = Duration::from_secs(600);

/// An open card with a domain, a deep CQ, and its asynchronous events.
pub struct Node {
    /// The card's slot.
    pub slot: Slot,
    /// The card.
    pub device: Device,
    /// The port that its QPs use.
    pub port: u8,
    /// A domain.
    pub pd: Pd,
    /// Where its QPs complete.
    pub cq: Cq,
    /// Its events.
    pub events: Inbox<Event>,
    /// What its card had done once it was open, which includes its answers to the manager.
    pub opened: Counters,
}

impl Node {
    /// Adds `card` to `fabric`, and opens it.
    pub fn new(fabric: &Fabric, card: &str, options: &Options) -> Self {
        Self::open(fabric.add_card(CardSpec::named(card).unwrap()), options)
    }

    fn open(slot: Slot, options: &Options) -> Self {
        let device = uhca::model::open(&slot, options).unwrap();
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(4095).unwrap());
        Self {
            opened: slot.counters(),
            slot,
            port: 1,
            pd,
            cq,
            events: device.events().unwrap(),
            device,
        }
    }

    /// A new QP on its port and CQ.
    pub fn qp<T: uhca::Transport>(&self, options: QpOptions) -> Qp<T> {
        self.pd
            .create_qp(&self.cq, &self.cq, &options.port(self.port))
            .unwrap()
    }

    /// A UD QP that is ready to send.
    pub fn datagram_qp(&self, options: QpOptions) -> Qp<Ud> {
        let mut qp: Qp<Ud> = self.qp(options);
        qp.activate().unwrap();
        qp
    }

    /// A buffer that holds `bytes`.
    pub fn buffer_of(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.pd.buffer(bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        buffer
    }

    /// A region that holds `bytes`, and in which a peer may do anything.
    pub fn region_of(&self, bytes: &[u8]) -> Mr {
        let region = self.pd.region(bytes.len(), uhca::Access::all()).unwrap();
        region.write(0, bytes).unwrap();
        region
    }

    /// The next completion, which must come, and be of the request `id`, with `status`.
    #[track_caller]
    pub fn expect(&mut self, id: u64, status: Status) -> Completion {
        let completion = self.cq.wait(PATIENCE).unwrap();
        assert_eq!(
            (completion.id, completion.status),
            (id, status),
            "{completion:?}"
        );
        completion
    }

    /// The next completion, which must be the success of the request `id`.
    #[track_caller]
    pub fn succeed(&mut self, id: u64) -> Completion {
        self.expect(id, Status::Success)
    }

    /// Checks that no completion comes in a second of the fabric's time.
    #[track_caller]
    pub fn expect_silence(&mut self) {
        let outcome = self.cq.wait(Duration::from_secs(1));
        assert!(
            matches!(outcome, Err(uhca::Error::TimedOut { .. })),
            "{outcome:?}"
        );
    }

    /// How many packets its card has sent since it was open.
    pub fn packets_sent(&self) -> u64 {
        self.slot.counters().packets_sent - self.opened.packets_sent
    }

    /// Gives seeded cards the time to do what eager ones do at the doorbell.
    pub fn settle(&self) {
        if self.slot.fabric().seed().is_some() {
            self.slot.sleep(Duration::from_millis(1));
        }
    }

    /// The events so far.
    pub fn events(&self) -> Vec<Event> {
        self.settle();
        std::iter::from_fn(|| self.events.take()).collect()
    }
}

/// Two nodes. Dropping it fails the test if a rule was broken.
pub struct Pair {
    /// The node that mostly makes requests.
    pub a: Node,
    /// The node that mostly serves them.
    pub b: Node,
    /// Their fabric.
    pub fabric: Referee,
}

/// A fabric that fails the test, when dropped, if a rule was broken on it.
pub struct Referee(pub Fabric);

impl std::ops::Deref for Referee {
    type Target = Fabric;

    fn deref(&self) -> &Fabric {
        &self.0
    }
}

impl Drop for Referee {
    fn drop(&mut self) {
        let broken = self.0.broken_rules();
        broken.iter().for_each(|rule| eprintln!("{rule}"));
        assert!(
            std::thread::panicking() || broken.is_empty(),
            "a rule was broken"
        );
    }
}

impl Pair {
    /// Two cards on `fabric`.
    pub fn new(fabric: Fabric, cards: [&str; 2], options: &Options) -> Self {
        let [a, b] = cards.map(|card| Node::new(&fabric, card, options));
        Self {
            a,
            b,
            fabric: Referee(fabric),
        }
    }

    /// A QP on each node, connected to the other.
    pub fn connect<T: Connected>(&self, options: QpOptions) -> (Qp<T>, Qp<T>) {
        self.connect_with(options, Attributes::default())
    }

    /// The same, with these attributes at both ends.
    pub fn connect_with<T: Connected>(
        &self,
        options: QpOptions,
        attributes: Attributes,
    ) -> (Qp<T>, Qp<T>) {
        let (mut a, mut b) = (self.a.qp(options), self.b.qp(options));
        join(&mut a, &mut b, attributes);
        (a, b)
    }
}

/// Connects two QPs to each other.
pub fn join<T: Connected>(a: &mut Qp<T>, b: &mut Qp<T>, attributes: Attributes) {
    a.connect_with(&b.endpoint().unwrap(), &attributes).unwrap();
    b.connect_with(&a.endpoint().unwrap(), &attributes).unwrap();
}

/// A card of each family.
pub const FAMILIES: [&str; 2] = ["sinai", "connectx3"];

/// The name of every card.
pub fn cards() -> impl Iterator<Item = &'static str> {
    CardSpec::all().map(|card| card.name)
}

/// Runs `test` on a stepped fabric between two of each card on each port, and across the families
/// in both directions. Some run again with seeded cards, by `UHCA_SEED` if that is set.
pub fn on_every_pair(test: impl Fn(&mut Pair)) {
    let alike = CardSpec::all()
        .flat_map(|card| (1..=card.limits.ports).map(move |port| ([card.name; 2], [port; 2])));
    let unlike = [
        (["sinai", "connectx3"], [1, 2]),
        (["connectx2", "arbel"], [2, 1]),
    ];
    let eager = alike.chain(unlike).map(|pair| (pair, Fabric::stepped()));
    let seeded = unlike
        .into_iter()
        .chain([(["connectx3"; 2], [1; 2])])
        .map(|pair| (pair, uhca::kit::fabric(0).unwrap()));
    for ((cards, ports), fabric) in eager.chain(seeded) {
        println!("on {cards:?}, ports {ports:?}");
        let mut pair = Pair::new(fabric, cards, &Options::default());
        [pair.a.port, pair.b.port] = ports;
        test(&mut pair);
    }
}

/// Runs `test` on a card of each family that has joined a fabric, as those of two processes do.
pub fn between_processes(test: impl FnOnce(&mut Pair, &uhca_hw_model::Fabric)) {
    let (parent, hub) = (tempfile::tempdir().unwrap(), uhca_hw_model::Fabric::live());
    let dir = parent.path().join("fabric");
    let _server = uhca_hw_model::FabricServer::listen(&hub, &dir).unwrap();
    let [a, b] = FAMILIES.map(|card| {
        let slot = uhca::model::join(&dir, CardSpec::named(card).unwrap()).unwrap();
        Node::open(slot, &Options::default())
    });
    let fabric = Referee(Fabric::stepped());
    test(&mut Pair { a, b, fabric }, &hub);
    assert_eq!(hub.broken_rules(), []);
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

/// Posts one request on a QP or send queue, as in `post!(qp.write(buffer, remote, 1))`.
#[macro_export]
macro_rules! post {
    ($queue:ident.$verb:ident($($argument:expr),*)) => {{
        let mut batch = $queue.batch();
        let posted = batch.$verb($($argument),*).unwrap();
        batch.submit();
        posted
    }};
}

/// Runs `test` with each of `seeds`, or of `UHCA_SEEDS=FIRST..END`. A failure names its seed.
pub fn for_each_seed(seeds: std::ops::Range<u64>, mut test: impl FnMut(u64)) {
    let seeds = std::env::var("UHCA_SEEDS").map_or(seeds, |given| {
        let (first, end) = given.split_once("..").expect("UHCA_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    for seed in seeds {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| test(seed)));
        assert!(
            outcome.is_ok(),
            "replay with UHCA_SEEDS={seed}..{}",
            seed + 1
        );
    }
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
