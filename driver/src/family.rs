//! Where the families part ways, outside the rings: what each must supply to the shared code.

use std::sync::Arc;

use uhca_fw_cmds::context::{CqContext, QpState, QpTransition, SrqContext};
use uhca_fw_cmds::port::PortLimits;
use uhca_fw_cmds::uar::ArmDoorbell;
use uhca_fw_cmds::{Family, PAGE_BYTES};

use crate::firmware::{Commands, Firmware, RingAddress, Undo};
use crate::pci::{Bar, Dma, Pci};
use crate::rings::{Geometry, SendFormat};
use crate::{Options, Result, mlx4, mthca};

/// A card whose INIT_HCA has succeeded.
pub(crate) struct Running {
    pub firmware: Arc<Firmware>,
    pub dialect: Arc<dyn Dialect>,
}

pub(crate) fn bring_up(pci: Arc<Pci>, options: &Options) -> Result<Running> {
    match pci.card.family {
        Family::Mthca => mthca::bring_up(pci, options),
        Family::Mlx4 => mlx4::bring_up(pci, options),
    }
}

/// A CQ's context, as far as it depends on the family, and its two doorbell records.
pub(crate) struct CqParts {
    pub context: CqContext,
    pub consumer_record: Dma,
    pub arm_record: Dma,
}

/// The same for a QP.
pub(crate) struct QpParts {
    pub context: uhca_fw_cmds::context::QpContext,
    pub send: SendFormat,
    pub receive_record: Dma,
}

/// Whether the card may write a queue's buffer, or the host alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writer {
    Host,
    Card,
}

/// Every method that takes an [`Undo`] leaves on it what it has allocated.
pub(crate) trait Dialect: Send + Sync {
    /// Whether firmware keeps every SMP to itself, so that QP0 reaches no other node.
    fn is_secure_host(&self) -> bool {
        false
    }

    /// What a port is told before it has QP0 and QP1.
    fn configure_port(&self, _commands: &Commands, _port: u8, _limits: &PortLimits) -> Result<()> {
        Ok(())
    }

    /// Brings its link up.
    fn start_port(&self, commands: &Commands, port: u8, limits: &PortLimits) -> Result<()>;

    /// Reports how many events of an EQ have been read, and arms it.
    fn rearm_eq(&self, pci: &Pci, eq: u32, consumer: u32);

    /// Makes a queue's buffer reachable.
    fn expose(
        &self,
        firmware: &Firmware,
        buffer: &Dma,
        pd: u32,
        writer: Writer,
        undo: &mut Undo,
    ) -> Result<RingAddress>;

    fn prepare_cq(
        &self,
        firmware: &Firmware,
        number: u32,
        ring: RingAddress,
        undo: &mut Undo,
    ) -> Result<CqParts>;

    /// Writes the record that goes before an arm doorbell.
    fn record_arming(&self, record: &Dma, doorbell: &ArmDoorbell);

    fn resize_cq(&self, commands: &Commands, number: u32, context: &CqContext) -> Result<()>;

    fn prepare_srq(
        &self,
        firmware: &Firmware,
        number: u32,
        ring: RingAddress,
        undo: &mut Undo,
    ) -> Result<(SrqContext, Dma)>;

    /// Where a QP's send and receive queues start in its buffer.
    fn queue_offsets(&self, send: Geometry, receive: Geometry) -> (usize, usize);

    fn prepare_qp(
        &self,
        firmware: &Firmware,
        number: u32,
        ring: RingAddress,
        send_offset: usize,
        undo: &mut Undo,
    ) -> Result<QpParts>;

    /// Adds to a transition from the state `from` what this family wants said of the QP's port and
    /// scheduling, and takes out what it does not want.
    fn finish_transition(&self, transition: &mut QpTransition, port: u8, from: QpState);

    fn reset_qp(&self, commands: &Commands, number: u32) -> Result<()>;
}

/// One register of a UAR. Doorbells are single stores, so any number of queues can share it.
#[derive(Clone)]
pub(crate) struct Doorbell {
    pub bar: Bar,
    pub offset: usize,
}

impl Doorbell {
    pub fn new(pci: &Pci, page: u32, offset: usize) -> Self {
        Self {
            bar: pci.doorbells.clone(),
            offset: page as usize * PAGE_BYTES + offset,
        }
    }

    pub fn uar(&self) -> u32 {
        (self.offset / PAGE_BYTES) as u32
    }
}
