//! The seam: a PCI function's configuration space, BARs, DMA, interrupts and time.
//!
//! Above this module nothing knows whether a card is real, and nothing reads a clock.

mod bar;
pub(crate) mod barrier;
mod dma;
mod express;
#[cfg(feature = "model")]
mod hosts;
mod link;
#[cfg(feature = "model")]
pub mod model;
mod pages;
mod pool;
mod reset;
pub(crate) mod vfio;
mod witness;

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

pub(crate) use bar::Bar;
pub(crate) use dma::{Cells, Counter, Dma, Pair, Words};
pub use express::PcieSizes;
pub use link::{PcieLink, PcieRate};
use pool::Pool;
use uhca_fw_cmds::pci::{self, config};
use witness::Witness;

use crate::cards::{self, Card};
use crate::trace::Tracer;
use crate::{Error, PciAddress, Result};

/// The MSI-X vectors in use. Each has one waiter at a time.
pub(crate) const VECTORS: usize = 2;
/// The vector that ends commands.
pub(crate) const COMMAND_VECTOR: usize = 0;
/// The vector of all other events.
pub(crate) const EVENT_VECTOR: usize = 1;

pub(crate) trait Function: Send + Sync {
    /// What the trace calls it.
    fn name(&self) -> String;

    fn read_config(&self, offset: u16, data: &mut [u8]) -> Result<()>;
    fn write_config(&self, offset: u16, data: &[u8]) -> Result<()>;
    /// Reads a register past `vfio-pci`, as only root may. Returns whether the host let it.
    fn read_real_config(&self, offset: u16, data: &mut [u8]) -> bool;
    /// The same for a write.
    fn write_real_config(&self, offset: u16, data: &[u8]) -> bool;
    fn map_bar(&self, index: u8) -> Result<Bar>;

    /// The NUMA node that its slot belongs to, if the host says.
    fn numa_node(&self) -> Option<u32> {
        None
    }

    /// The size of the host's pages. It maps only whole ones, and they may be larger than a card's.
    fn page_bytes(&self) -> usize;
    /// The bus addresses that the IOMMU accepts.
    fn iova_ranges(&self) -> Vec<Range<u64>>;
    /// How many mappings the host allows at once.
    fn max_mappings(&self) -> u32;

    /// # Safety
    ///
    /// `memory` must stay mapped in the process until `unmap_dma` has succeeded.
    #[allow(unsafe_code)]
    unsafe fn map_dma(&self, iova: u64, memory: NonNull<u8>, len: usize) -> Result<()>;
    /// For memory that the host will not pin for writing. Returns whether this did any better.
    ///
    /// # Safety
    ///
    /// As for `map_dma`.
    #[allow(unsafe_code)]
    unsafe fn map_dma_read_only(&self, _iova: u64, _memory: NonNull<u8>, _len: usize) -> bool {
        false
    }
    fn unmap_dma(&self, iova: u64, len: usize) -> Result<()>;

    /// Whether nothing new can happen until the program acts. Only a stepped model can know.
    fn is_stalled(&self) -> bool {
        false
    }
    /// The state of each QP that a wait might depend on, where that can be known.
    fn survey(&self) -> Option<String> {
        None
    }

    /// A model card's slot.
    #[cfg(feature = "model")]
    fn slot(&self) -> Option<model::Slot> {
        None
    }

    /// Who is to look after each store to a ring.
    fn witness(&self) -> Witness {
        Witness::default()
    }

    /// Turns on the first [`VECTORS`] of MSI-X. A reset turns them off.
    fn enable_interrupts(&self) -> Result<()>;
    /// Returns by `deadline`, or sooner, with whether the vector has fired since the last wait.
    fn wait(&self, vector: usize, deadline: Duration) -> bool;
    /// Fires a vector from the host's side.
    fn wake(&self, vector: usize);

    /// Fails if the host knows why the ports can have no link.
    fn check_cables(&self) -> Result<()> {
        Ok(())
    }

    /// Whether the host knows that a MAD which the card has sent is still waiting to reach a switch.
    fn is_fabric_behind(&self) -> bool {
        false
    }

    /// A number that differs from one open of the card to the next.
    fn seed(&self) -> u64 {
        fresh_seed()
    }

    fn now(&self) -> Duration;
    fn sleep(&self, time: Duration);
    /// Whether time passes only inside these calls, so that no thread may be left to wait in one.
    fn is_stepped(&self) -> bool {
        false
    }
    /// Where time is stepped, stands in for a thread: `host` is stepped when [`EVENT_VECTOR`] has
    /// fired or its time has come, inside any card's wait for that vector, or empty poll.
    fn attend(&self, _host: Weak<dyn Host>) {}
}

/// The children of one `fork` inherit the same generator, so their process ids are mixed in.
fn fresh_seed() -> u64 {
    fastrand::u64(..) ^ u64::from(std::process::id())
}

/// What serves a function's events.
pub(crate) trait Host: Send + Sync {
    /// Does what is due, and says when more will be without an interrupt.
    fn step(&self, interrupted: bool) -> Option<Duration>;
}

/// A function that is known to be one of our cards.
pub(crate) struct Pci {
    pub card: &'static Card,
    /// `None` for a model.
    pub address: Option<PciAddress>,
    pub vendor_id: u16,
    pub device_id: u16,
    pub registers: Bar,
    pub doorbells: Bar,
    pub memory: Pool,
    pub function: Arc<dyn Function>,
    pub tracer: Tracer,
    /// Known once the card has been reset.
    sizes: OnceLock<express::Sizes>,
    failure: OnceLock<String>,
}

impl Pci {
    pub fn open_vfio(address: PciAddress) -> Result<Arc<Self>> {
        Self::new(vfio::open(address)?, Some(address))
    }

    pub fn new(function: Arc<dyn Function>, address: Option<PciAddress>) -> Result<Arc<Self>> {
        let mut ids = [[0; 2]; 2];
        function.read_config(config::VENDOR, ids.as_flattened_mut())?;
        let [vendor_id, device_id] = ids.map(u16::from_le_bytes);
        if vendor_id == u16::MAX {
            return Err(Error::CardGone);
        }
        let card = cards::identify(vendor_id, device_id)
            .map_err(|why| Error::unsupported(address, vendor_id, device_id, why))?;
        let registers = function.map_bar(pci::REGISTER_BAR)?;
        if registers.len() < pci::REGISTER_BAR_BYTES {
            return Err(Error::bad_answer(format!(
                "a register BAR of {} bytes",
                registers.len()
            )));
        }
        let doorbells = function.map_bar(pci::DOORBELL_BAR)?;
        let memory = Pool::new(function.clone());
        Ok(Arc::new(Self {
            card,
            address,
            vendor_id,
            device_id,
            registers,
            doorbells,
            memory,
            tracer: Tracer::new(card.family, function.clone()),
            function,
            sizes: OnceLock::new(),
            failure: OnceLock::new(),
        }))
    }

    pub fn config<const N: usize>(&self, offset: u16) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.function
            .read_config(offset, &mut bytes)
            .map(|()| bytes)
    }

    /// Lets the card do DMA, or not, and returns whether it then can.
    ///
    /// The BARs are always turned on. A card that has reset itself has them off, and if we wrote
    /// that back, `vfio-pci` would take their mappings away under us.
    pub fn allow_dma(&self, allowed: bool) -> Result<bool> {
        let read = || match u16::from_le_bytes(self.config(config::COMMAND)?) {
            u16::MAX => Err(Error::CardGone),
            command => Ok(command),
        };
        let master = if allowed { config::BUS_MASTER } else { 0 };
        let command = read()? & !config::BUS_MASTER | master | config::MEMORY_SPACE;
        self.function
            .write_config(config::COMMAND, &command.to_le_bytes())?;
        Ok(read()? & config::BUS_MASTER != 0)
    }

    /// Gives up on a card that may still be using memory which it was asked to let go of.
    ///
    /// Its DMA is stopped. If that cannot be confirmed, the IOMMU is made to stop it.
    pub fn fail(&self, reason: &dyn std::fmt::Display) {
        self.failure.get_or_init(|| {
            // Reading the register back also flushes the card's writes. A card that is gone may
            // come back.
            if self.allow_dma(false).unwrap_or(true) {
                self.memory.cut_off();
            }
            reason.to_string()
        });
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |reason| {
            Err(Error::DeviceFailed {
                reason: reason.clone(),
            })
        })
    }

    /// Calls `attempt`, less and less often, until it gives a value or `patience` runs out.
    pub fn poll<T>(
        &self,
        patience: Duration,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let deadline = self.function.now().saturating_add(patience);
        let mut pause = Duration::from_micros(2);
        loop {
            let late = self.function.now() >= deadline;
            match attempt()? {
                None if !late => self.function.sleep(pause),
                outcome => return Ok(outcome),
            }
            pause = (pause * 2).min(Duration::from_millis(10));
        }
    }
}
