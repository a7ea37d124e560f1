//! The first hour of a new driver: an InfiniHost through its bare registers, with no `uhca`.
//!
//! It starts the firmware and asks for the card's limits. On the way it makes a mistake, to show
//! what the model says. `tests/registers` goes on from here to a QP that moves data.

use std::error::Error;
use std::fs::File;
use std::os::unix::fs::FileExt;

use uhca_fw_cmds::command::{Command, MapFa, MapList, Parameter, QueryDevLim, QueryFw, RunFw};
use uhca_fw_cmds::hcr::{self, Control, Hcr, Status};
use uhca_fw_cmds::icm::MapEntry;
use uhca_fw_cmds::pci::{REGISTER_BAR, config};
use uhca_fw_cmds::{Family, Layout, PAGE_BYTES};
use uhca_hw_model::{CardSpec, Fabric, HostMemory, Rule, Slot};
use zerocopy::IntoBytes;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

// The host's memory starts at bus address 0, with a mailbox. Its upper half is for the firmware.
const MEMORY_BYTES: usize = 16 << 20;
const MAILBOX: u64 = 0;
const AREA_PAGES: usize = MEMORY_BYTES / 2 / PAGE_BYTES;

fn main() -> Result<()> {
    let fabric = Fabric::stepped();
    let host = Host::new(fabric.add_card(CardSpec::named("sinai").ok_or("no such card")?))?;

    let firmware = host.run::<QueryFw>(0, ())?;
    println!(
        "firmware {} wants {} pages",
        firmware.version, firmware.area_pages
    );

    // The mistake: it has none of them yet. Silicon would give only the status.
    println!("{}", host.run::<RunFw>(0, ()).unwrap_err());
    let [broken] = &fabric.broken_rules()[..] else {
        return Err("expected one broken rule".into());
    };
    println!("{broken}");
    assert_eq!(broken.rule, Rule::BringUpOrder);

    let area = MapEntry {
        page: AREA_PAGES as u64,
        log_pages: AREA_PAGES.ilog2() as u8,
        ..Default::default()
    };
    host.run::<MapFa>(1, MapList::of(&[area]))?;
    host.run::<RunFw>(0, ())?;

    let limits = host.run::<QueryDevLim>(0, ())?;
    println!(
        "running, with {} port and 2^{} QPs",
        limits.ports, limits.log_qps
    );
    assert_eq!((limits.ports, fabric.broken_rules().len()), (1, 1));
    Ok(())
}

struct Host {
    slot: Slot,
    memory: File,
}

impl Host {
    /// Gives the card memory, as an IOMMU would, and leave to reach it.
    fn new(slot: Slot) -> Result<Self> {
        let memory = tempfile::tempfile()?;
        memory.set_len(MEMORY_BYTES as u64)?;
        slot.map_dma(0, HostMemory::of_file(&memory)?)?;
        let enable = config::MEMORY_SPACE | config::BUS_MASTER;
        slot.write_config(config::COMMAND, &enable.to_le_bytes());
        Ok(Self { slot, memory })
    }

    /// Runs a command whose input and output, if it has them, go by mailbox.
    fn run<C: Command>(&self, modifier: u32, input: C::Input) -> Result<C::Output> {
        let mut mailbox = [0; PAGE_BYTES];
        input.pack(Family::Mthca, &mut mailbox);
        self.memory.write_all_at(&mailbox, MAILBOX)?;

        let mut call = Hcr::default();
        (call.input, call.output, call.modifier) = (MAILBOX, MAILBOX, modifier);
        call.token = hcr::POLLED_TOKEN;
        (call.control.opcode, call.control.variant) = (C::OPCODE, C::VARIANT);
        call.control.go = true;
        // Word by word, so that the one with `go` is last.
        for (offset, word) in (hcr::OFFSET as u64..).step_by(4).zip(call.encode()) {
            self.slot.write_bar(REGISTER_BAR, offset, word.as_bytes());
        }

        match self.await_end()? {
            Status::OK => self.memory.read_exact_at(&mut mailbox, MAILBOX)?,
            status => return Err(format!("{:?}: {}", C::OPCODE, status.meaning()).into()),
        }
        Ok(Parameter::unpack(Family::Mthca, 0, &mailbox))
    }

    /// On a stepped fabric, each `idle` is a microsecond of the card's time.
    fn await_end(&self) -> Result<Status> {
        for _ in 0..1_000_000 {
            let mut word = Control::default().encode();
            self.slot.read_bar(
                REGISTER_BAR,
                hcr::CONTROL_OFFSET as u64,
                word.as_mut_bytes(),
            );
            match Control::decode(&word) {
                Control {
                    go: false, status, ..
                } => return Ok(status),
                _ => self.slot.fabric().idle(),
            }
        }
        Err("the command did not end in a second".into())
    }
}

#[test]
fn it_runs() -> Result<()> {
    main()
}
