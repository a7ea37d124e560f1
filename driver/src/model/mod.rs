//! Model cards: several on one private fabric, in this process.
//!
//! ```
//! use uhca::model::Fabric;
//!
//! let fabric = Fabric::stepped();
//! let (old, new) = (fabric.open("sinai")?, fabric.open("connectx3")?);
//! assert_ne!(old.port(1)?.lid, new.port(1)?.lid);
//! assert_eq!(fabric.broken_rules(), []);
//! # Ok::<(), uhca::Error>(())
//! ```

pub(crate) mod card;
mod function;
pub(crate) mod report;
mod scheduler;
mod spec_from_report;
mod stepped;

use std::any::Any;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use function::ModelFunction;
pub(crate) use function::backend;

use scheduler::Scheduler;
pub use uhca_fw_cmds::hcr::Opcode;
pub use uhca_hw_model::{
    BrokenRule, CardSpec, CommandRecord, Counters, Fault, FaultSpec, FaultSpecError, HostSpec,
    LinkFaults, Manager, PortCounters, Rule, Slot, Topology, TopologyError,
};
#[doc(hidden)]
pub use uhca_hw_model::{PageMap, Paused};
use uhca_ib_wire::Guid;

use crate::device::Device;
use crate::error::{Error, Result};
use crate::options::Options;
use crate::pci::{LONGEST_WAIT, Pci};
use crate::verbs::Mr;

/// Far longer than the built-in SM takes to activate a port, even on a busy machine.
const SM_TIMEOUT: Duration = Duration::from_secs(30);

/// Model cards, switches and a subnet manager, which makes a card's ports active as it is opened.
#[derive(Clone, Debug)]
pub struct Fabric(uhca_hw_model::Fabric);

impl Fabric {
    /// A fabric in virtual time, with no thread: it moves only when a card is posted to, polled or
    /// waited for. A time-out takes no time, and a run on one thread repeats exactly.
    pub fn stepped() -> Self {
        Self(uhca_hw_model::Fabric::stepped())
    }

    /// A fabric on the wall clock, which makes progress by itself.
    pub fn live() -> Self {
        Self(uhca_hw_model::Fabric::live())
    }

    /// As [`Fabric::stepped`], with other switches and cables, or without an SM.
    pub fn stepped_with(topology: &Topology, manager: Manager) -> Self {
        Self(uhca_hw_model::Fabric::stepped_with(topology, manager))
    }

    /// As [`Fabric::live`], with other switches and cables, or without an SM.
    pub fn live_with(topology: &Topology, manager: Manager) -> Self {
        Self(uhca_hw_model::Fabric::live_with(topology, manager))
    }

    /// Has the cards that are added from now on fetch as early, and complete as late, as silicon
    /// may. On a stepped fabric, the same seed gives the same run.
    #[must_use]
    pub fn with_seed(self, seed: u64) -> Self {
        Self(self.0.with_seed(seed))
    }

    /// Adds a `sinai`, `arbel`, `connectx2`, `connectx3` or `connectx3pro`, and opens it.
    pub fn open(&self, card: &str) -> Result<Device> {
        self.open_with(card, &Options::default())
    }

    /// As [`Fabric::open`], with options.
    pub fn open_with(&self, card: &str, options: &Options) -> Result<Device> {
        open(&self.add_card(spec(card)?), options)
    }

    /// Adds a card without opening it. Through its slot a test can watch it, hold it and break it.
    pub fn add_card(&self, spec: CardSpec) -> Slot {
        self.0.add_card(spec)
    }

    /// Pulls the cable from a port of the switch with this GUID. Returns whether there is one.
    pub fn unplug(&self, switch: Guid, port: u8) -> bool {
        self.0.unplug(switch, port)
    }

    /// Puts that cable back.
    pub fn plug(&self, switch: Guid, port: u8) -> bool {
        self.0.plug(switch, port)
    }

    /// Makes something go wrong: at once, or when its card has been added and its time has come.
    pub fn inject(&self, spec: FaultSpec) {
        self.0.inject(spec);
    }

    /// Makes every link misbehave from now on. The default value mends them.
    pub fn set_link_faults(&self, faults: LinkFaults) {
        self.0.set_link_faults(faults);
    }

    /// Saves each packet to `out` as it leaves its port, before any link fault, in the pcap format
    /// that Wireshark reads. Give it a buffered writer. An earlier capture is finished first.
    pub fn start_capture(&self, out: impl Write + Send + 'static) -> io::Result<()> {
        self.0.start_capture(out)
    }

    /// Ends the capture, if there is one, and returns the first error in writing it.
    pub fn finish_capture(&self) -> io::Result<()> {
        self.0.finish_capture()
    }

    /// The rules that have been broken on its cards. A stepped fabric that is dropped with one that
    /// nobody has asked for here panics.
    pub fn broken_rules(&self) -> Vec<BrokenRule> {
        self.0.broken_rules()
    }

    /// The time since it was made.
    pub fn now(&self) -> Duration {
        self.0.now()
    }

    /// Lets `time` pass, in which every open card answers its SM and runs its callbacks.
    pub fn run_for(&self, time: Duration) {
        let deadline = self.now().saturating_add(time.min(LONGEST_WAIT));
        let Some(scheduler) = Scheduler::of(&self.0) else {
            return self.0.run_until(deadline, || false);
        };
        while self.now() < deadline {
            scheduler.advance(&self.0, deadline, || false);
        }
    }
}

pub(crate) fn spec(card: &str) -> Result<CardSpec> {
    CardSpec::named(card).ok_or_else(|| Error::UnknownDevice {
        given: format!("model:{card}"),
    })
}

/// Makes a card in this process, cabled to `uhca fabric --dir DIR`, without opening it.
pub fn join(dir: &Path, spec: CardSpec) -> Result<Slot> {
    Slot::join(dir, spec)
        .map_err(|cause| Error::system(format!("join the fabric in {}", dir.display()), cause))
}

/// Opens the card in `slot`, which can be opened again once the device is closed.
///
/// Each port that the built-in SM can reach is active on return, unless
/// [`Options::sm_wait`](Options#structfield.sm_wait) is set.
///
/// While it is open, leave the slot's registers and mappings alone. Like a write to
/// `/proc/self/mem`, a command of your own can make the card overwrite a [`Buffer`](crate::Buffer)
/// that is borrowed.
pub fn open(slot: &Slot, options: &Options) -> Result<Device> {
    let device = Device::bring_up(Pci::new(backend(slot)?, None)?, options)?;
    let insists = options.sm_wait.is_none();
    let timeout = options.sm_wait.unwrap_or(SM_TIMEOUT);
    for port in (1..=device.info().ports).filter(|&port| slot.is_managed(port)) {
        match device.wait_until_active(port, timeout) {
            Err(error) if error.is_port_inactive() && !insists => break,
            Ok(_) | Err(Error::EthernetPort { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(device)
}

impl Mr {
    /// On a model card: the card's slot, and the bus address of the region's first byte.
    #[doc(hidden)]
    pub fn model_mapping(&self) -> Option<(uhca_hw_model::Slot, u64)> {
        let function: &dyn Any = &*self.0.pd.hca().pci().function;
        let slot = &function.downcast_ref::<ModelFunction>()?.slot;
        Some((slot.clone(), self.0.memory.iova()))
    }
}
