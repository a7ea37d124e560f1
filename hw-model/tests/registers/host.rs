//! Just enough of a host to start a card, one step at a time.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use uhca_fw_cmds::command::*;
use uhca_fw_cmds::hcr::{self, Control, Hcr, Opcode, Status};
use uhca_fw_cmds::icm::{InitHca, MapEntry, MttEntry};
use uhca_fw_cmds::pci::{self, config};
use uhca_fw_cmds::{Family, Layout, PAGE_BYTES, Word, mlx4};
use uhca_hw_model::{CardSpec, Fabric, HostMemory, Manager, Rule, Slot, Topology};
use zerocopy::IntoBytes;

pub const MIB: u64 = 1 << 20;

// The host's memory, by bus address.
const MEMORY: u64 = 64 * MIB;
const MEMORY_BYTES: u64 = 64 * MIB;
pub const INPUT: u64 = MEMORY;
pub const OUTPUT: u64 = MEMORY + PAGE_BYTES as u64;
pub const RINGS: u64 = MEMORY + MIB;
pub const DATA: u64 = MEMORY + 2 * MIB;
const CONTROL_MPTS: u64 = MEMORY + 4 * MIB;
const FIRMWARE_AREA: u64 = MEMORY + 8 * MIB;
const AUXILIARY: u64 = MEMORY + 16 * MIB;
pub const TABLES: u64 = MEMORY + 32 * MIB;

/// In ICM, mlx4's control MPTs take the first 4 GiB. Every other table has a MiB after them.
const TABLES_IN_ICM: u64 = 4096 * MIB;
const TABLES_BYTES: u64 = 16 * MIB;

/// Sees a command's modifier and input on their way to the card.
pub type Noise = Box<dyn Fn(&mut u32, &mut [u8])>;

pub struct Host {
    pub slot: Slot,
    pub family: Family,
    pub tables: InitHca,
    /// Set by the fuzz target, which shares this host. With it, any command may fail or hang.
    pub noise: Option<Noise>,
    memory: File,
    toggle: bool,
}

/// A fabric for hosts that answer no SM, and set their own ports up.
pub fn unmanaged() -> Fabric {
    Fabric::stepped_with(&Topology::default(), Manager::None)
}

/// A new host for each card. Each prints its name, so that a failure shows which it was.
pub fn hosts() -> impl Iterator<Item = Host> {
    CardSpec::all().map(|spec| Host::named(spec.name))
}

/// The same, with cards that fetch early and complete late.
pub fn seeded_hosts() -> impl Iterator<Item = Host> {
    hosts().map(|host| Host::on(&unmanaged().with_seed(1), host.slot.spec()))
}

pub fn hosts_of(family: Family) -> impl Iterator<Item = Host> {
    hosts().filter(move |host| host.family == family)
}

pub fn seeded_hosts_of(family: Family) -> impl Iterator<Item = Host> {
    seeded_hosts().filter(move |host| host.family == family)
}

/// On each card, `attempt` ends with `status`, and breaks `rule` alone.
#[track_caller]
pub fn refused<T>(
    rule: Rule,
    status: Status,
    detail: &str,
    attempt: impl Fn(&mut Host) -> Result<T, Status>,
) {
    for mut host in hosts() {
        assert_eq!(attempt(&mut host).err(), Some(status));
        host.assert_broke(rule, detail);
    }
}

/// A command with no modifier, which ends with an `event` or is polled for.
pub fn bare(opcode: Opcode, event: bool) -> Hcr {
    let mut call = Hcr::default();
    (call.input, call.control.opcode, call.control.event) = (DATA, opcode, event);
    call
}

/// The MTT entry for the page at a bus address.
pub fn present(address: u64) -> MttEntry {
    MttEntry {
        address: address / MttEntry::ADDRESS_UNIT,
        present: true,
        ..Default::default()
    }
}

/// A list of one block.
pub fn block(icm_address: u64, address: u64, bytes: u64) -> MapList {
    MapList::of(&[MapEntry {
        icm_address,
        page: address / PAGE_BYTES as u64,
        log_pages: (bytes / PAGE_BYTES as u64).ilog2() as u8,
        ..Default::default()
    }])
}

/// The bus address behind an address in one of the tables.
pub fn behind(icm_address: u64) -> u64 {
    icm_address - TABLES_IN_ICM + TABLES
}

fn tables() -> InitHca {
    let base = |place: u64| (TABLES_IN_ICM + place * MIB) / InitHca::BASE_UNIT;
    InitHca {
        version: mlx4::INIT_HCA_VERSION,
        qp_base: base(0),
        log_qps: 11,
        qp_extension_base: base(1),
        qp_auxiliary_base: base(2),
        responder_base: base(3),
        srq_base: base(4),
        log_srqs: 7,
        cq_base: base(5),
        log_cqs: 8,
        eq_base: base(6),
        log_eqs: 5,
        mpt_base: base(7),
        log_mpts: 10,
        mtt_base: base(8),
        multicast_base: base(9),
        log_multicast_entry_bytes: 8,
        uar_base: base(10),
        record_base: base(11),
        log_uars: 8,
        ..Default::default()
    }
}

impl Host {
    /// A card that is fresh from reset, and may reach the host's memory.
    pub fn new(spec: CardSpec) -> Self {
        Self::on(&unmanaged(), spec)
    }

    pub fn named(card: &str) -> Self {
        println!("on {card}");
        Self::new(CardSpec::named(card).unwrap())
    }

    pub fn on(fabric: &Fabric, spec: CardSpec) -> Self {
        let memory = File::from(memfd_create("host", MemfdFlags::CLOEXEC).unwrap());
        memory.set_len(MEMORY_BYTES).unwrap();
        let pages = HostMemory::of_file(&memory).unwrap();
        let host = Self {
            family: spec.family,
            slot: fabric.add_card(spec),
            tables: tables(),
            noise: None,
            memory,
            toggle: false,
        };
        host.slot.map_dma(MEMORY, pages).unwrap();
        host.allow(config::MEMORY_SPACE | config::BUS_MASTER);
        host
    }

    /// Gives a seeded card the time to do all that it has delayed.
    pub fn settle(&self) {
        if self.slot.fabric().seed().is_some() {
            self.slot.sleep(Duration::from_millis(1));
        }
    }

    pub fn allow(&self, command: u16) {
        self.slot
            .write_config(config::COMMAND, &command.to_le_bytes());
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.memory.write_all_at(bytes, address - MEMORY).unwrap();
    }

    pub fn store(&self, address: u64, layout: impl Layout) {
        let words = layout.encode_for(self.family);
        for (address, word) in (address..).step_by(size_of::<Word>()).zip(words.as_ref()) {
            self.write(address, word.as_bytes());
            self.slot.notice_store(address);
        }
    }

    pub fn read<const N: usize>(&self, address: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.memory
            .read_exact_at(&mut bytes, address - MEMORY)
            .unwrap();
        bytes
    }

    pub fn register(&self, offset: usize) -> Word {
        let mut word = Word::ZERO;
        self.slot
            .read_bar(pci::REGISTER_BAR, offset as u64, word.as_mut_bytes());
        word
    }

    pub fn set_register(&self, offset: usize, word: Word) {
        self.slot
            .write_bar(pci::REGISTER_BAR, offset as u64, word.as_bytes());
    }

    /// Writes the HCR with go and the next toggle, and reads it back.
    pub fn call(&mut self, mut call: Hcr) -> Hcr {
        self.toggle = match self.family {
            Family::Mthca => false,
            Family::Mlx4 => !self.toggle,
        };
        (call.control.go, call.control.toggle) = (true, self.toggle);
        let offset = |index: usize| hcr::OFFSET + index * size_of::<Word>();
        for (index, word) in call.encode().into_iter().enumerate() {
            self.set_register(offset(index), word);
        }
        self.settle();
        Hcr::decode(&std::array::from_fn(|index| self.register(offset(index))))
    }

    pub fn try_run<C: Command>(
        &mut self,
        mut modifier: u32,
        input: &C::Input,
    ) -> Result<C::Output, Status> {
        let (mut mailbox, input_bytes) = ([0; PAGE_BYTES], C::Input::MAILBOX_BYTES);
        let mut immediate = input.pack(self.family, &mut mailbox);
        if let Some(noise) = &self.noise {
            let input = match input_bytes {
                0 => immediate.as_mut_bytes(),
                // A list of blocks has only its first in use.
                PAGE_BYTES => &mut mailbox[..MapEntry::BYTES],
                _ => &mut mailbox[..input_bytes],
            };
            noise(&mut modifier, input);
        }
        self.write(INPUT, &mailbox);
        let ended = self.call(Hcr {
            input: if input_bytes > 0 { INPUT } else { immediate },
            modifier,
            output: OUTPUT,
            control: Control {
                opcode: C::OPCODE,
                variant: C::VARIANT,
                ..Default::default()
            },
            ..Default::default()
        });
        let may_hang = self.noise.is_some();
        assert!(!ended.control.go || may_hang, "{:?} did not end", C::OPCODE);
        match ended.control.status {
            Status::OK => Ok(Parameter::unpack(
                self.family,
                ended.output,
                &self.read(OUTPUT),
            )),
            status => Err(status),
        }
    }

    /// A command that succeeds, unless there is noise.
    #[track_caller]
    pub fn run<C: Command>(&mut self, modifier: u32, input: &C::Input) {
        let succeeded = self.try_run::<C>(modifier, input).is_ok();
        let broken = || self.slot.fabric().broken_rules();
        assert!(
            succeeded || self.noise.is_some(),
            "{:?}: {:?}",
            C::OPCODE,
            broken()
        );
    }

    pub fn start_firmware(&mut self) {
        self.run::<MapFa>(1, &block(0, FIRMWARE_AREA, 8 * MIB));
        self.run::<RunFw>(0, &());
    }

    /// Everything before INIT_HCA.
    pub fn map_tables(&mut self) {
        self.start_firmware();
        self.run::<SetIcmSize>(0, &(TABLES_IN_ICM + TABLES_BYTES));
        self.run::<MapIcmAux>(1, &block(0, AUXILIARY, 16 * MIB));
        self.run::<MapIcm>(1, &block(TABLES_IN_ICM, TABLES, TABLES_BYTES));
        for quarter in 0..4 {
            let list = block(quarter * 1024 * MIB, CONTROL_MPTS + quarter * MIB, MIB / 8);
            self.run::<MapIcm>(1, &list);
        }
    }

    pub fn start(&mut self) {
        self.map_tables();
        self.run::<StartHca>(0, &{ self.tables });
    }

    #[track_caller]
    pub fn assert_broke_no_rule(&self) {
        assert_eq!(self.slot.fabric().broken_rules(), []);
    }

    /// `rule`, and no other, has been broken, and the first report of it has `detail`.
    #[track_caller]
    pub fn assert_broke(&self, rule: Rule, detail: &str) {
        let broken = self.slot.fabric().broken_rules();
        assert!(broken.iter().all(|each| each.rule == rule), "{broken:#?}");
        let report = broken.first().expect("no rule was broken").to_string();
        assert_eq!(report.contains("only inferred"), rule.is_inferred());
        for part in [rule.name(), detail, rule.fix()] {
            assert!(report.contains(part), "no {part:?} in {report:?}");
        }
    }
}
