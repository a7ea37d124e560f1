//! The command register, and the way from an opcode to its handler.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use uhca_fw_cmds::command::{self, Command, Mailbox, Parameter};
use uhca_fw_cmds::eqe::{CommandEqe, EventKind};
use uhca_fw_cmds::hcr::{Control, Hcr, Opcode, Status};
use uhca_fw_cmds::{Family, Layout, PAGE_BYTES, Word};

use super::Card;
use super::bring_up::Phase;
use super::memory::Denied;
use crate::{Fault, Rule};

/// A command that a card was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CommandRecord {
    /// The command.
    pub opcode: Opcode,
    /// Its modifier: usually an object's number.
    pub modifier: u32,
    /// Whether its end was reported by an event, and not polled for.
    pub by_event: bool,
    /// How it ended, unless it hung.
    pub status: Option<Status>,
}

impl fmt::Display for CommandRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let end = self.status.map_or("never ended", Status::meaning);
        write!(f, "{:?} {:#x}: {end}", self.opcode, self.modifier)
    }
}

/// The last commands, oldest first.
#[derive(Default)]
pub struct History(pub VecDeque<CommandRecord>);

impl History {
    const KEPT: usize = 256;

    fn add(&mut self, record: CommandRecord) {
        if self.0.len() == Self::KEPT {
            self.0.pop_front();
        }
        self.0.push_back(record);
    }
}

/// A status other than success, and the rule whose breaking caused it.
pub struct Refusal {
    status: Status,
    broken: Option<(Rule, String)>,
}

pub type Answer<T> = Result<T, Refusal>;

impl Refusal {
    /// A status that a correct driver can get.
    pub fn plain(status: Status) -> Self {
        Self {
            status,
            broken: None,
        }
    }

    pub fn broken(status: Status, rule: Rule, detail: impl Into<String>) -> Self {
        Self {
            status,
            broken: Some((rule, detail.into())),
        }
    }

    pub fn out_of_order(detail: String) -> Self {
        Self::broken(Status::BAD_SYSTEM_STATE, Rule::BringUpOrder, detail)
    }

    pub fn not_handed_over() -> Self {
        Self::broken(
            Status::BAD_RESOURCE_STATE,
            Rule::ObjectState,
            "the card does not have it",
        )
    }

    pub fn if_in_use(in_use: bool) -> Answer<()> {
        if in_use {
            return Err(Self::broken(
                Status::RESOURCE_BUSY,
                Rule::ObjectInUse,
                "another queue uses it",
            ));
        }
        Ok(())
    }

    /// Refuses `context`, naming `field`, unless it is `sound`.
    pub fn unless_context(sound: bool, field: &str, context: &impl fmt::Debug) -> Answer<()> {
        if sound {
            return Ok(());
        }
        Err(Self::broken(
            Status::BAD_PARAMETER,
            Rule::BadContext,
            format!("wrong {field} in {context:?}"),
        ))
    }
}

impl From<Denied> for Refusal {
    fn from(denied: Denied) -> Self {
        match denied {
            Denied::Protection => Self::broken(
                Status::BAD_PARAMETER,
                Rule::BadContext,
                "its buffer cannot be reached",
            ),
            Denied::Icm(at) => Self::broken(
                Status::ICM_ERROR,
                Rule::IcmNotMapped,
                format!("no ICM at {at:#x}"),
            ),
            Denied::Absent(at) => Self::broken(
                Status::BAD_PARAMETER,
                Rule::MissingTranslation,
                format!("its entry at {at:#x} is not present"),
            ),
            Denied::Dma(at) => Self::broken(
                Status::INTERNAL_ERROR,
                Rule::DmaFault,
                format!("no memory at bus address {at:#x}"),
            ),
        }
    }
}

#[derive(Default)]
pub struct CommandRegister {
    words: <Hcr as Layout>::Raw,
    /// The toggle bit of the last command taken.
    toggle: bool,
    /// When a seeded card gets round to the command.
    pub due: Option<Duration>,
}

impl CommandRegister {
    pub const WORDS: usize = Hcr::BYTES / size_of::<Word>();

    pub fn read(&self, index: usize) -> Word {
        self.words[index]
    }
}

impl Card {
    const HCR: &str = "the command register";

    pub(super) fn write_hcr(&mut self, index: usize, word: Word) {
        let register = &mut self.volatile.hcr;
        if Hcr::decode(&register.words).control.go {
            return self.chip.rules.broke(
                Rule::CommandRegisterBusy,
                Self::HCR,
                format_args!(
                    "word {index} was written during {:?}",
                    Hcr::decode(&register.words).control
                ),
            );
        }
        register.words[index] = word;
        let call = Hcr::decode(&register.words);
        if !call.control.go {
            return;
        }
        // Silicon takes a command with a stale toggle for the last one, so go stays set.
        if self.chip.family == Family::Mlx4 && call.control.toggle == register.toggle {
            return self.chip.rules.broke(
                Rule::CommandToggle,
                Self::HCR,
                format_args!("{:?}", call.control),
            );
        }
        register.toggle = call.control.toggle;
        self.chip.trace_command(&call, &register.words);
        match &mut self.chip.lateness {
            Some(late) => register.due = Some(self.chip.now + late.delay()),
            None => self.run_command(call),
        }
    }

    pub(super) fn run_late_command(&mut self) {
        let register = &mut self.volatile.hcr;
        if register.due.take_if(|due| *due <= self.chip.now).is_some() {
            let call = Hcr::decode(&register.words);
            if self.is_bus_master() {
                self.catch_up(Duration::MAX);
            }
            self.run_command(call);
        }
    }

    fn run_command(&mut self, call: Hcr) {
        let Control { opcode, event, .. } = call.control;
        let mut record = CommandRecord {
            opcode,
            modifier: call.modifier,
            by_event: event,
            status: None,
        };
        self.chip.counters.commands += 1;
        self.volatile.pace.note(opcode, self.chip.now);
        let answer = match self.chip.faults.on_command() {
            None if self.hangs_on_flash(opcode) => return self.history.add(record),
            None if !self.chip.faults.has(Fault::FirmwareDies) => self.dispatch(&call),
            Some(Fault::CommandFails { status, .. }) => Err(Refusal::plain(status)),
            _ => return self.history.add(record),
        };
        let (status, output) =
            answer
                .map(|output| (Status::OK, output))
                .unwrap_or_else(|refusal| {
                    if let Some((rule, detail)) = refusal.broken {
                        self.chip.rules.broke(
                            rule,
                            format_args!("{opcode:?} {:#x}", call.modifier),
                            detail,
                        );
                    }
                    (refusal.status, 0)
                });
        record.status = Some(status);
        self.history.add(record);

        let control = Control {
            go: false,
            status,
            ..call.control
        };
        let ended = Hcr {
            output,
            control,
            ..call
        };
        self.volatile.hcr.words = ended.encode();
        self.chip.trace_answer(&call, &ended);
        if event && self.is_bus_master() {
            let end = CommandEqe {
                kind: EventKind::COMMAND,
                token: call.token,
                status,
                output,
                ..Default::default()
            };
            self.chip.raise(end.kind, end.encode());
        }
    }

    /// Runs `handler` with the modifier and the input of `C`, and delivers its output.
    pub(super) fn serve<C: Command>(
        &mut self,
        call: &Hcr,
        handler: impl FnOnce(&mut Self, u32, C::Input) -> Answer<C::Output>,
    ) -> Answer<u64> {
        let (input_bytes, output_bytes) = (C::Input::MAILBOX_BYTES, C::Output::MAILBOX_BYTES);
        // Only the commands that give a context back have a variant that does not.
        let gives_context = matches!(
            C::OPCODE,
            Opcode::TO_RST_QP | Opcode::HW2SW_EQ | Opcode::HW2SW_CQ | Opcode::HW2SW_SRQ
        );
        let unwanted = gives_context && call.control.variant & command::NO_OUTPUT != 0;
        let output_bytes = match C::OPCODE {
            _ if unwanted => 0,
            // A mailbox need not be a whole page: iPXE's have 512 bytes.
            Opcode::READ_MGM => output_bytes.min(1 << self.chip.tables.log_multicast_entry_bytes),
            _ => output_bytes,
        };
        for (address, bytes) in [(call.input, input_bytes), (call.output, output_bytes)] {
            if bytes > 0 && !self.is_bus_master() {
                return Err(Refusal::broken(
                    Status::INTERNAL_ERROR,
                    Rule::DmaFault,
                    "bus mastering is off",
                ));
            }
            self.chip
                .memory
                .host
                .check(address, bytes)
                .map_err(Denied::from)?;
        }

        let family = self.chip.family;
        let mut mailbox: Mailbox = [0; PAGE_BYTES];
        self.chip
            .memory
            .host
            .read(call.input, &mut mailbox[..input_bytes])
            .map_err(Denied::from)?;
        let output = handler(
            self,
            call.modifier,
            Parameter::unpack(family, call.input, &mailbox),
        )?;
        let immediate = output.pack(family, &mut mailbox);
        self.chip
            .memory
            .host
            .write(call.output, &mailbox[..output_bytes])
            .map_err(Denied::from)?;
        Ok(immediate)
    }

    fn dispatch(&mut self, call: &Hcr) -> Answer<u64> {
        use command::*;
        match call.control.opcode {
            Opcode::NOP => Ok(0),
            Opcode::QUERY_FW => {
                self.serve::<QueryFw>(call, |card, _, ()| Ok(card.query_firmware()))
            }
            Opcode::QUERY_ADAPTER => {
                self.serve::<QueryAdapter>(call, |card, _, ()| Ok(card.query_adapter()))
            }
            Opcode::QUERY_DEV_LIM => self.serve::<RawLimits>(call, |card, _, ()| {
                card.require(Phase::FirmwareRunning..)
                    .map(|()| card.query_limits())
            }),
            Opcode::MAP_FA => self.serve::<MapFa>(call, Self::map_firmware_area),
            Opcode::RUN_FW => self.serve::<RunFw>(call, |card, _, ()| card.run_firmware()),
            Opcode::UNMAP_FA => {
                self.serve::<UnmapFa>(call, |card, _, ()| card.unmap_firmware_area())
            }
            Opcode::SET_ICM_SIZE => {
                self.serve::<SetIcmSize>(call, |card, _, bytes| card.set_icm_size(bytes))
            }
            Opcode::MAP_ICM_AUX => self.serve::<MapIcmAux>(call, Self::map_auxiliary),
            Opcode::UNMAP_ICM_AUX => {
                self.serve::<UnmapIcmAux>(call, |card, _, ()| card.unmap_auxiliary())
            }
            Opcode::MAP_ICM => self.serve::<MapIcm>(call, Self::map_icm),
            Opcode::UNMAP_ICM => self.serve::<UnmapIcm>(call, Self::unmap_icm),
            Opcode::INIT_HCA => self.serve::<StartHca>(call, |card, _, tables| card.start(tables)),
            _ => match self.chip.family {
                Family::Mthca => self.dispatch_mthca(call),
                Family::Mlx4 => self.dispatch_mlx4(call),
            },
        }
    }

    /// The commands that both families have once INIT_HCA has run.
    pub(super) fn dispatch_running(&mut self, call: &Hcr) -> Answer<u64> {
        use command::*;
        let firmware = &self.volatile.firmware;
        let is_closed = firmware.was_closed && firmware.phase < Phase::Running;
        // As Linux unloads, a port's last event can have it query the port after CLOSE_HCA.
        if is_closed && call.control.opcode == Opcode::MAD_IFC {
            return Err(Refusal::plain(Status::BAD_SYSTEM_STATE));
        }
        self.require(Phase::Running..)?;
        match call.control.opcode {
            Opcode::CLOSE_HCA => self.serve::<CloseHca>(call, |card, _, ()| card.stop()),
            Opcode::QUERY_HCA => self.serve::<QueryHca>(call, |card, _, ()| Ok(card.chip.tables)),
            Opcode::INIT_PORT => {
                self.serve::<InitPort>(call, |card, port, ()| card.chip.set_link(port, true))
            }
            Opcode::CLOSE_PORT => {
                self.serve::<ClosePort>(call, |card, port, ()| card.chip.set_link(port, false))
            }
            Opcode::SET_PORT => {
                self.serve::<SetPort>(call, |card, port, settings| card.set_port(port, settings))
            }
            Opcode::MAD_IFC => self.serve::<MadIfc>(call, |card, modifier, mad| {
                let checks_key = call.control.variant & MadIfc::ANY_KEY == 0;
                card.answer_mad(MadIfc::port(modifier), mad, checks_key)
            }),
            Opcode::MGID_HASH => {
                self.serve::<MgidHash>(call, |card, _, mgid| Ok(card.hash_group(mgid)))
            }
            Opcode::READ_MGM => {
                self.serve::<ReadMgm>(call, |card, index, ()| card.read_group(index))
            }
            Opcode::WRITE_MGM => self.serve::<WriteMgm>(call, Self::write_group),
            Opcode::SW2HW_MPT => {
                self.serve::<Sw2HwMpt>(call, |card, index, mpt| card.chip.create_region(index, mpt))
            }
            Opcode::HW2SW_MPT => {
                self.serve::<Hw2SwMpt>(call, |card, index, ()| card.chip.destroy_region(index))
            }
            Opcode::WRITE_MTT => self.serve::<WriteMtt>(call, |card, count, list| {
                card.chip.write_translations(count, list)
            }),
            Opcode::SYNC_TPT => {
                self.serve::<SyncTpt>(call, |card, _, ()| card.chip.sync_translations())
            }
            Opcode::SW2HW_EQ => self.serve::<Sw2HwEq>(call, |card, number, context| {
                card.chip.create_eq(number, context)
            }),
            Opcode::HW2SW_EQ => {
                self.serve::<Hw2SwEq>(call, |card, number, ()| card.chip.destroy_eq(number))
            }
            Opcode::MAP_EQ => self.serve::<MapEq>(call, |card, modifier, mask| {
                card.chip.map_eq(modifier, mask)
            }),
            Opcode::SW2HW_CQ => self.serve::<Sw2HwCq>(call, |card, number, context| {
                card.chip.create_cq(number, context, false)
            }),
            Opcode::HW2SW_CQ => {
                self.serve::<Hw2SwCq>(call, |card, number, ()| card.chip.destroy_cq(number))
            }
            Opcode::SW2HW_SRQ => self.serve::<Sw2HwSrq>(call, |card, number, context| {
                card.chip.create_srq(number, context)
            }),
            Opcode::HW2SW_SRQ => {
                self.serve::<Hw2SwSrq>(call, |card, number, ()| card.chip.destroy_srq(number))
            }
            Opcode::QUERY_SRQ => {
                self.serve::<QuerySrq>(call, |card, number, ()| card.chip.query_srq(number))
            }
            Opcode::ARM_SRQ => {
                self.serve::<ArmSrq>(call, |card, number, limit| card.chip.arm_srq(number, limit))
            }
            _ => self.dispatch_qp(call),
        }
    }
}

/// QUERY_DEV_LIM with its answer as bytes, which can hold claims that have no field.
struct RawLimits;

impl Command for RawLimits {
    const OPCODE: Opcode = Opcode::QUERY_DEV_LIM;
    const VARIANT: u8 = 0;
    type Input = ();
    type Output = command::Bytes<0x100>;
}
