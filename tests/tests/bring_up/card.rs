//! One unopened card on a fabric of its own, and what the tests do to it.

use std::time::Duration;

use uhca::model::{self, CardSpec, Fabric, Opcode, Slot};
use uhca::{Access, Device, Error, Options, Qp, QpOptions};
use uhca_fw_cmds::Family;
use uhca_tests::{connect, post};

const SHORT_WAIT: Duration = Duration::from_secs(10);

/// Every card, naming each so that a failure shows which it was.
pub fn cards() -> impl Iterator<Item = CardSpec> {
    CardSpec::all().inspect(|spec| println!("on {}", spec.name))
}

pub fn cards_of(family: Family) -> impl Iterator<Item = CardSpec> {
    cards().filter(move |spec| spec.family == family)
}

pub struct Card {
    pub fabric: Fabric,
    pub slot: Slot,
}

impl Card {
    pub fn new(spec: &CardSpec) -> Self {
        Self::on(Fabric::stepped(), spec)
    }

    /// Each card, on a stepped fabric of its own.
    pub fn each() -> impl Iterator<Item = Self> {
        cards().map(|spec| Self::new(&spec))
    }

    /// With its cables out, so that every command is the driver's own, and none an SM's.
    pub fn unplugged(spec: &CardSpec) -> Self {
        let card = Self::new(spec);
        assert!(card.slot.unplug(1) && card.slot.unplug(2));
        card
    }

    pub fn on(fabric: Fabric, spec: &CardSpec) -> Self {
        Self {
            slot: fabric.add_card(spec.clone()),
            fabric,
        }
    }

    pub fn open(&self) -> uhca::Result<Device> {
        self.open_with(Options::default())
    }

    pub fn open_with(&self, options: Options) -> uhca::Result<Device> {
        model::open(&self.slot, &options)
    }

    /// The card's last commands, oldest first.
    pub fn opcodes(&self) -> Vec<Opcode> {
        let commands = self.slot.last_commands();
        commands.iter().map(|command| command.opcode).collect()
    }

    /// No rule was broken, nothing is mapped, and the card may not do DMA.
    #[track_caller]
    pub fn assert_clean(&self) {
        assert_eq!(self.fabric.broken_rules(), []);
        assert_eq!(self.slot.mappings(), 0, "mappings are left");
        let mut command = [0; 2];
        self.slot.read_config(0x04, &mut command);
        assert_eq!(command[0] & 0x04, 0, "bus mastering is still on");
    }

    #[track_caller]
    pub fn close(&self, device: Device) {
        device.close().unwrap();
        self.assert_clean();
    }

    /// With its cables in, the card opens, moves data and closes.
    #[track_caller]
    pub fn assert_works(&self) {
        assert!(self.slot.plug(1) && self.slot.plug(2));
        let device = self.open().unwrap();
        move_data(&device, 1);
        self.close(device);
    }

    /// The error from an open that must fail, and leave nothing behind.
    #[track_caller]
    pub fn refusal(&self) -> Error {
        let error = self.open().unwrap_err();
        self.assert_clean();
        error
    }
}

pub fn move_data(device: &Device, port: u8) {
    move_data_with(device, &QpOptions::default().port(port));
}

/// An RC send, write and read between two QPs of `device`, each posted alone and checked.
pub fn move_data_with(device: &Device, options: &QpOptions) {
    const BYTES: usize = 10_000;
    let mut rng = fastrand::Rng::with_seed(1);
    let pd = device.create_pd().unwrap();
    let [mut cq, mut peer_cq] = [4, 4].map(|depth| device.create_cq(depth).unwrap());
    let mut qp: Qp = pd.create_qp(&cq, &cq, options).unwrap();
    let mut peer: Qp = pd.create_qp(&peer_cq, &peer_cq, options).unwrap();
    connect(&mut qp, &mut peer, Default::default());
    let mut finish = || cq.wait(SHORT_WAIT).unwrap().ok().unwrap().buffer.unwrap();
    let mut noise = || {
        let mut buffer = pd.buffer(BYTES).unwrap();
        rng.fill(&mut buffer);
        buffer
    };

    peer.post_receive(noise(), 0).unwrap();
    post!(qp.send(noise(), 1));
    let received = peer_cq.wait(SHORT_WAIT).unwrap().ok().unwrap();
    assert!(received.buffer.unwrap()[..] == finish()[..], "send");

    let access = Access::REMOTE_WRITE | Access::REMOTE_READ;
    let region = pd.region(BYTES, access).unwrap();
    post!(qp.write(noise(), region.remote(), 2));
    let (written, mut arrived) = (finish(), vec![0; BYTES]);
    region.read(0, &mut arrived).unwrap();
    assert!(arrived == written[..], "write");

    post!(qp.read(noise(), region.remote(), 3));
    assert!(finish()[..] == arrived, "read");
}
