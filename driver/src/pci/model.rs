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

use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::Duration;

pub use uhca_fw_cmds::hcr::{Opcode, Status};
use uhca_hw_model::HostMemory;
pub use uhca_hw_model::{
    BrokenRule, CardSpec, CommandRecord, Counters, Fault, FaultSpec, FaultSpecError, HostSpec,
    LinkFaults, Manager, PageMap, Paused, PortCounters, Rule, Slot, Topology, TopologyError,
};

use super::hosts::Hosts;
use super::{Bar, EVENT_VECTOR, Function, Host, Pci, VECTORS, Witness};
use crate::verbs::LONGEST_WAIT;
use crate::{Device, Error, Guid, Options, Result, lock};

/// What an Intel IOMMU accepts: 48 bits, less the window for interrupts.
const IOVA_RANGES: [Range<u64>; 2] = [0..0xfee0_0000, 0xfef0_0000..1 << 48];

/// Far longer than the built-in manager takes over a port, even on a busy machine.
const MANAGER_PATIENCE: Duration = Duration::from_secs(30);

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

    /// As [`Fabric::stepped`], with other switches and cables, or without a manager.
    pub fn stepped_with(topology: &Topology, manager: Manager) -> Self {
        Self(uhca_hw_model::Fabric::stepped_with(topology, manager))
    }

    /// As [`Fabric::live`], with other switches and cables, or without a manager.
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

    /// Lets `time` pass, in which every open card answers its manager and runs its callbacks.
    pub fn run_for(&self, time: Duration) {
        let deadline = self.now().saturating_add(time.min(LONGEST_WAIT));
        let Some(hosts) = hosts(&self.0) else {
            return self.0.run_until(deadline, || false);
        };
        while self.now() < deadline {
            hosts.advance(&self.0, deadline, || false);
        }
    }
}

pub(crate) fn spec(card: &str) -> Result<CardSpec> {
    CardSpec::named(card).ok_or_else(|| Error::UnknownDevice {
        given: format!("model:{card}"),
    })
}

/// A live fabric has none: its hosts have threads.
fn hosts(fabric: &uhca_hw_model::Fabric) -> Option<Arc<Hosts>> {
    fabric.attachment().filter(|_| fabric.is_stepped())
}

/// Makes a card in this process, cabled to `uhca fabric --dir DIR`, without opening it.
pub fn join(dir: &Path, spec: CardSpec) -> Result<Slot> {
    Slot::join(dir, spec)
        .map_err(|cause| Error::system(format!("join the fabric in {}", dir.display()), cause))
}

/// Opens the card in `slot`, which can be opened again once the device is closed.
///
/// Each port that the built-in manager can reach is active on return, unless
/// [`Options::manager_wait`](Options#structfield.manager_wait) is set.
///
/// While it is open, leave the slot's registers and mappings alone. Like a write to
/// `/proc/self/mem`, a command of your own can make the card overwrite a [`Buffer`](crate::Buffer)
/// that is borrowed.
pub fn open(slot: &Slot, options: &Options) -> Result<Device> {
    let device = Device::bring_up(Pci::new(function(slot)?, None)?, options)?;
    let insists = options.manager_wait.is_none();
    let patience = options.manager_wait.unwrap_or(MANAGER_PATIENCE);
    for port in (1..=device.info().ports).filter(|&port| slot.is_managed(port)) {
        match device.wait_until_active(port, patience) {
            Err(Error::NoManager { .. } | Error::NoLink { .. }) if !insists => break,
            Ok(_) | Err(Error::EthernetPort { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(device)
}

pub(crate) fn function(slot: &Slot) -> Result<Arc<dyn Function>> {
    // Two drivers on one card would each free memory that the other has given it.
    let claim = slot.claim().ok_or_else(|| {
        Error::system(
            "open the model card",
            std::io::Error::other("it is open already; close that device first"),
        )
    })?;
    let function = ModelFunction {
        slot: slot.clone(),
        interrupts: Arc::new(Interrupts {
            vectors: Default::default(),
            stepped: hosts(slot.fabric()).map(|hosts| (hosts.add(), hosts)),
        }),
        claim,
    };
    Ok(Arc::new(function))
}

#[derive(Clone)]
pub(crate) struct ModelBar {
    slot: Slot,
    index: u8,
    hosts: Option<Arc<Hosts>>,
}

impl ModelBar {
    pub fn len(&self) -> usize {
        self.slot.bar_size(self.index) as usize
    }

    pub fn read(&self, offset: usize) -> [u8; 4] {
        let mut bytes = [0; 4];
        self.slot.read_bar(self.index, offset as u64, &mut bytes);
        bytes
    }

    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.slot.write_bar(self.index, offset as u64, bytes);
    }

    pub fn idle(&self) {
        self.slot.fabric().idle();
        if let Some(hosts) = &self.hosts {
            hosts.serve(self.slot.fabric());
        }
    }
}

/// Whether a vector has fired since the last wait.
#[derive(Default)]
struct Vector(Mutex<bool>, Condvar);

struct Interrupts {
    vectors: [Vector; VECTORS],
    /// Our key among the hosts of a stepped fabric.
    stepped: Option<(u64, Arc<Hosts>)>,
}

impl Interrupts {
    fn fire(&self, vector: usize) {
        if let Some(Vector(fired, signal)) = self.vectors.get(vector) {
            *lock(fired) = true;
            signal.notify_one();
        }
        if let (EVENT_VECTOR, Some((key, hosts))) = (vector, &self.stepped) {
            hosts.interrupt(*key);
        }
    }
}

struct ModelFunction {
    slot: Slot,
    interrupts: Arc<Interrupts>,
    claim: uhca_hw_model::Claim,
}

impl Drop for ModelFunction {
    fn drop(&mut self) {
        if let Some((key, hosts)) = &self.interrupts.stepped {
            hosts.remove(*key);
        }
    }
}

impl Function for ModelFunction {
    fn name(&self) -> String {
        format!("card{}", self.slot.number())
    }

    fn read_config(&self, offset: u16, data: &mut [u8]) -> Result<()> {
        self.claim.read_config(offset, data);
        Ok(())
    }

    fn write_config(&self, offset: u16, data: &[u8]) -> Result<()> {
        self.claim.write_config(offset, data);
        Ok(())
    }

    fn read_real_config(&self, offset: u16, data: &mut [u8]) -> bool {
        let host = self.slot.host();
        match (host.root, host.virtual_machine) {
            (true, true) => self.claim.read_config(offset, data),
            (true, false) => self.slot.read_config(offset, data),
            (false, _) => {}
        }
        host.root
    }

    fn write_real_config(&self, offset: u16, data: &[u8]) -> bool {
        let host = self.slot.host();
        match (host.root, host.virtual_machine) {
            (true, true) => self.claim.write_config(offset, data),
            (true, false) => self.slot.write_config(offset, data),
            (false, _) => {}
        }
        host.root
    }

    fn map_bar(&self, index: u8) -> Result<Bar> {
        Ok(Bar::model(ModelBar {
            slot: self.slot.clone(),
            index,
            hosts: hosts(self.slot.fabric()),
        }))
    }

    fn page_bytes(&self) -> usize {
        self.slot.host().page_bytes
    }

    fn iova_ranges(&self) -> Vec<Range<u64>> {
        IOVA_RANGES.into()
    }

    fn max_mappings(&self) -> u32 {
        self.slot.host().max_mappings
    }

    #[allow(unsafe_code)]
    unsafe fn map_dma(&self, iova: u64, memory: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller keeps the memory until it is unmapped, and gives out a slice only of
        // bytes that no posted request names. Where the model's pages are larger than this host's,
        // those around a user's region may be missing, but no key lets the card reach them.
        let memory = unsafe { HostMemory::from_raw(memory, len) };
        let refused = |cause| {
            Error::system(
                format!("map {len} bytes for the model card"),
                std::io::Error::other(cause),
            )
        };
        self.slot.map_dma(iova, memory).map_err(refused)
    }

    fn unmap_dma(&self, iova: u64, len: usize) -> Result<()> {
        self.slot.unmap_dma(iova, len as u64);
        Ok(())
    }

    fn is_stalled(&self) -> bool {
        let stepped = self.interrupts.stepped.as_ref();
        stepped.is_some_and(|(_, hosts)| hosts.next().is_none()) && self.slot.fabric().is_stalled()
    }

    fn survey(&self) -> Option<String> {
        self.is_stalled().then(|| self.slot.fabric().survey())
    }

    fn slot(&self) -> Option<Slot> {
        Some(self.slot.clone())
    }

    fn witness(&self) -> Witness {
        Witness::of(&self.slot)
    }

    fn enable_interrupts(&self) -> Result<()> {
        let interrupts = self.interrupts.clone();
        self.slot
            .on_interrupt(move |vector| interrupts.fire(vector.into()));
        Ok(())
    }

    fn wait(&self, vector: usize, deadline: Duration) -> bool {
        let Vector(fired, signal) = &self.interrupts.vectors[vector];
        if let Some((_, hosts)) = &self.interrupts.stepped {
            let (fabric, done) = (self.slot.fabric(), || *lock(fired));
            // A step may run commands, so none is taken by one who waits for a command.
            if vector == EVENT_VECTOR {
                hosts.advance(fabric, deadline, done);
            } else {
                fabric.run_until(deadline, done);
            }
            return std::mem::take(&mut lock(fired));
        }
        let timeout = deadline.saturating_sub(self.now());
        let woken = signal.wait_timeout_while(lock(fired), timeout, |fired| !*fired);
        std::mem::take(&mut woken.unwrap_or_else(PoisonError::into_inner).0)
    }

    fn wake(&self, vector: usize) {
        self.interrupts.fire(vector);
    }

    fn check_cables(&self) -> Result<()> {
        (self.slot.fabric().check()).map_err(|cause| Error::FabricLost { cause })
    }

    fn is_fabric_behind(&self) -> bool {
        self.slot.fabric().is_behind()
    }

    fn seed(&self) -> u64 {
        // A stepped run must repeat.
        if self.is_stepped() {
            self.slot.counters().commands
        } else {
            super::fresh_seed()
        }
    }

    fn now(&self) -> Duration {
        self.slot.fabric().now()
    }

    fn sleep(&self, time: Duration) {
        self.slot.sleep(time);
    }

    fn is_stepped(&self) -> bool {
        self.interrupts.stepped.is_some()
    }

    fn attend(&self, host: Weak<dyn Host>) {
        if let Some((key, hosts)) = &self.interrupts.stepped {
            hosts.attend(*key, host);
        }
    }
}
