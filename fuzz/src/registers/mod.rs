//! A card's whole interface: registers, mailboxes, rings, records and MTT entries.
//!
//! Plain noise is refused at the first check. So the input drives a host that keeps the rules, and
//! chooses where it departs from them.

mod commands;
mod keys;
mod memory;
mod requests;

use std::io;
use std::time::Duration;

use tracing::Level;
use uhca_fw_cmds::context::Service;
use uhca_fw_cmds::{hcr, pci};
use uhca_hw_model::{CardSpec, Counters, Fabric, LinkFaults};
use zerocopy::IntoBytes;

use crate::host::Host;
use crate::input::FuzzInput;

/// A guest can keep its card busy for ever, and virtual time stands still while it is.
const MAX_STEPS_IN_A_WAIT: usize = 16;

/// A card with one QP that is connected to itself.
struct Harness {
    host: Host,
    fuzz: FuzzInput,
    service: Service,
    sends: u32,
    receives: u32,
}

/// Brings a card up and takes the steps that `input` chooses. The card must then still come out of
/// a reset.
///
/// Returns what it did.
pub fn registers(input: &[u8]) -> Counters {
    let fuzz = FuzzInput::new(input);
    // The trace decodes all that the host writes, so it must survive it too.
    let _trace = fuzz.one_in(32).then(|| {
        let log = tracing_subscriber::fmt().with_max_level(Level::TRACE);
        tracing::subscriber::set_default(log.with_writer(io::sink).finish())
    });
    let cards: Vec<CardSpec> = CardSpec::all().collect();
    let mut fabric = Fabric::stepped();
    if fuzz.one_in(3) {
        fabric = fabric.with_seed(fuzz.byte().into());
    }
    let mut host = Host::on(&fabric, cards[fuzz.below(cards.len())].clone());
    (host.tables.windows, host.tables.log_responder_depth) = (true, 2);
    // Damage in bring-up leaves little to try, so most runs have none there.
    let from_reset = fuzz.one_in(8);
    if !from_reset {
        host.prepare();
    }
    let noise = fuzz.clone();
    host.noise = Some(Box::new(move |modifier, input| match noise.below(64) {
        ..60 => {}
        60 => noise.damage(modifier.as_mut_bytes()),
        _ => noise.damage(input),
    }));
    if from_reset {
        host.prepare();
    }

    let mut harness = Harness {
        host,
        fuzz,
        service: Service::RC,
        sends: 0,
        receives: 0,
    };
    harness.make_keys();
    harness.make_qp();
    while !harness.fuzz.is_empty() {
        harness.step();
    }
    harness.wait();

    let host = harness.host;
    host.slot.reset();
    host.allow(pci::config::MEMORY_SPACE);
    assert_eq!(host.register(hcr::CONTROL_OFFSET), 0);
    crate::check_broken_rules(&fabric);
    host.slot.counters()
}

impl Harness {
    fn step(&mut self) {
        match self.fuzz.byte() {
            0..64 => {
                self.post_receive();
                self.post_request();
            }
            64..80 => self.post_request(),
            80..88 => self.post_receive(),
            88..112 => self.make_qp(),
            112..128 => self.modify_qp(),
            128..144 => self.change_queues(),
            144..160 => self.mad_ifc(),
            160..176 => self.any_command(),
            176..192 => self.access_a_register(),
            192..208 => self.corrupt_memory(),
            208..228 => self.arm_cq(),
            228..248 => self.wait(),
            248..254 => self.set_link_faults(),
            254 => self.host.slot.fabric().start_capture(io::sink()).unwrap(),
            255 => self.restart(),
        }
    }

    fn wait(&self) {
        let fabric = self.host.slot.fabric();
        let deadline = fabric.now() + Duration::from_micros(10 << self.fuzz.below(10));
        let mut steps = 0..MAX_STEPS_IN_A_WAIT;
        fabric.run_until(deadline, || steps.next().is_none());
    }

    /// So that requests are repeated, and come out of order.
    fn set_link_faults(&self) {
        let chance = || self.fuzz.pick(&[0.0, 0.1, 0.3]);
        let mut faults = LinkFaults::default();
        (faults.drop, faults.duplicate, faults.reorder) = (chance(), chance(), chance());
        faults.seed = self.fuzz.byte().into();
        faults.delay = Duration::from_micros(self.fuzz.pick(&[0, 20]));
        self.host.slot.fabric().set_link_faults(faults);
    }
}
