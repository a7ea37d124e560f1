//! The half of making a queue that libmthca or libmlx4 does under Linux: its doorbell records
//! and its UAR. The other half is in `objects`.

use uhca_fw_cmds::context::PageTable;
use uhca_fw_cmds::mthca::abi::{CreateCq, CreateQp, CreateSrq};
use uhca_fw_cmds::uar::ArmDoorbell;

use super::mpt::RingMapping;
use super::undo::Undo;
use crate::error::Result;
use crate::pci::Dma;
use crate::queue::{Geometry, SendFormat};

/// Where a new queue's ring and doorbell records are. It is all that passes between the halves.
pub(crate) enum QueueMemory<A> {
    /// `abi` is the struct of the mthca user ABI for this kind of queue.
    Mthca {
        uar: u32,
        abi: A,
    },
    Mlx4(Mlx4Memory),
}

pub(crate) struct Mlx4Memory {
    pub uar: u32,
    pub pages: PageTable,
    /// The bus address of the doorbell record.
    pub record: u64,
}

/// A new queue's memory, and a function that takes its number and gives what the data path needs.
pub(crate) type Prepared<'a, A, T> = Result<(QueueMemory<A>, Box<dyn FnOnce(u32) -> T + 'a>)>;

pub(crate) struct CqParts {
    pub uar: u32,
    pub consumer_record: Dma,
    pub arm_record: Dma,
}

/// Every method that takes an [`Undo`] leaves on it what it has allocated.
pub(crate) trait Provider: Send + Sync {
    fn prepare_cq(&self, ring: RingMapping, undo: &mut Undo) -> Prepared<'_, CreateCq, CqParts>;

    /// Writes the doorbell record that goes before a CQ's arm doorbell.
    fn record_arming(&self, record: &Dma, doorbell: &ArmDoorbell);

    /// Prepares an SRQ, whose data path needs its doorbell record.
    fn prepare_srq(&self, ring: RingMapping, undo: &mut Undo) -> Prepared<'_, CreateSrq, Dma>;

    /// Where a QP's send and receive queues start in its buffer.
    fn queue_offsets(&self, send: Geometry, receive: Geometry) -> (usize, usize);

    /// Prepares a QP, whose data path needs its send doorbell and its receive doorbell record.
    fn prepare_qp(
        &self,
        ring: RingMapping,
        send_offset: usize,
        undo: &mut Undo,
    ) -> Prepared<'_, CreateQp, (SendFormat, Dma)>;
}
