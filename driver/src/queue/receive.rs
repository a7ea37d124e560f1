//! Receive rings. They have no doorbell: the card reads a count when a message arrives.

use std::sync::Arc;

use uhca_fw_cmds::trace::Kind;
use uhca_fw_cmds::wqe::{self, DataSegment, MIN_STRIDE_BYTES, PostedRecord};
use uhca_fw_cmds::{Family, Layout, Word};

use super::buffer::Buffer;
use super::mthca::link_all;
use super::request::{Operation, Reason, Refused};
use super::sge::{Data, Sge, Span, write_spans};
use super::slots::{Consumer, Producer, Signaling, Staging, WrSlot, slots};
use super::{Geometry, ListRing};
use crate::error::Result;
use crate::pci::{Dma, DoorbellRecord, RingEntry, WordPair};
use crate::trace::Tracer;

/// A device id that nothing has.
const NO_FAST_PATH: u32 = u32::MAX;

/// The scatter list of each WQE of a ring, whatever comes before it.
#[derive(Clone)]
pub(crate) struct ScatterLists {
    lists: ListRing,
    max_sge: u32,
    device: u32,
    /// The device whose single SGEs need only be stored, as every list still ends after its first.
    /// There is none once a request has taken the loop, or if the queue is traced.
    fast_path: u32,
    trace: Option<Arc<Trace>>,
}

/// What is needed to trace a receive queue's WQEs.
struct Trace {
    tracer: Tracer,
    kind: Kind,
    queue: u32,
    wqes: ListRing,
}

impl Trace {
    /// Shows the WQE at `offset` of the ring.
    fn show(&self, offset: usize) {
        let wqe = self.wqes.at((offset / self.wqes.stride()) as u32);
        self.tracer.show(self.kind, self.queue, &[&wqe.copy()]);
    }
}

impl ScatterLists {
    pub fn new(lists: ListRing, max_sge: u32, device: u32) -> Self {
        Self {
            lists,
            max_sge,
            device,
            fast_path: device,
            trace: None,
        }
    }

    /// Fills every list with terminators, as Linux does for a card that may read past the first.
    pub fn terminate(&self) {
        for list in (0..self.lists.count()).map(|count| self.lists.at(count)) {
            (0..)
                .map_while(|index| list.unit(index))
                .for_each(terminate);
        }
    }

    /// The lists to [write](Self::write). Each has room for just the SGEs that a request may have.
    pub fn ring(&self) -> ListRing {
        (self.lists).narrowed(self.max_sge as usize * DataSegment::BYTES)
    }

    /// Traces each of the `wqes` of `queue` as its list is written, if the trace is on.
    pub fn traced(
        mut self,
        tracer: &Tracer,
        kind: Kind,
        queue: u32,
        wqes: impl FnOnce() -> ListRing,
    ) -> Self {
        if let Some(tracer) = tracer.for_queue(kind) {
            self.fast_path = NO_FAST_PATH;
            self.trace = Some(Arc::new(Trace {
                tracer,
                kind,
                queue,
                wqes: wqes(),
            }));
        }
        self
    }

    /// Writes `list`, which is of the [ring](Self::ring). That must have been [terminated](Self::terminate).
    #[inline(always)]
    pub fn write<D: Data>(
        &mut self,
        list: RingEntry<'_>,
        data: D,
        wr_id: u64,
    ) -> Result<WrSlot, Refused> {
        let bytes = if let Some((sge, bytes)) = data.single_sge(self.fast_path)
            && (!D::IS_RAW || self.fast_path != NO_FAST_PATH)
        {
            sge.write(list, 0);
            bytes
        } else {
            if !D::IS_RAW {
                std::hint::cold_path();
            }
            self.fast_path = NO_FAST_PATH;
            match self.write_list(list, &data) {
                Ok(bytes) => bytes,
                Err(reason) => return Err(Refused::new(reason, data)),
            }
        };
        Ok(WrSlot {
            wr_id,
            buffer: data.into_buffer(),
            operation: Operation::Receive,
            signaling: Signaling::Signalled,
            bytes,
        })
    }

    #[inline(always)]
    fn write_list<D: Data>(&self, list: RingEntry<'_>, data: &D) -> Result<u32, Reason> {
        let mut count = 0;
        if self.trace.is_none()
            && let Some(bytes) = data.write_usual(
                self.device,
                #[inline(always)]
                |index, sge: Sge<'_>| {
                    count = index as usize + 1;
                    sge.write(list.unit(index as usize)?, 0);
                    Some(())
                },
            )
        {
            end(list, count);
            return Ok(bytes);
        }
        match D::IS_QUICK {
            true => Err(Reason::NotQuick),
            false => self.write_spans(list, data.spans(self.device)),
        }
    }

    #[cold]
    #[inline(never)]
    fn write_spans(
        &self,
        list: RingEntry<'_>,
        spans: impl Iterator<Item = Span>,
    ) -> Result<u32, Reason> {
        let write = |index, sge: Sge<'_>| sge.write(list, index as usize * DataSegment::BYTES);
        let (count, bytes) = write_spans(spans, self.device, self.max_sge, write)?;
        end(list, count as usize);
        if let Some(trace) = &self.trace {
            trace.show(self.lists.offset_of(list));
        }
        Ok(bytes)
    }
}

/// Ends `list` after `count` SGEs, unless they fill it.
#[inline(always)]
fn end(list: RingEntry<'_>, count: usize) {
    if let Some(unit) = list.unit(count) {
        terminate(unit);
    }
}

#[inline(always)]
fn terminate(unit: RingEntry<'_>) {
    Sge::Fresh(WordPair::all(DataSegment::END.encode())).write(unit, 0);
}

/// A QP's own receive ring.
pub(crate) struct ReceiveRing {
    lists: ScatterLists,
    slots: Producer<{ DataSegment::BYTES }>,
    record: DoorbellRecord,
}

impl ReceiveRing {
    /// The ring for `depth` receives of `max_sge` each. A QP that uses an SRQ has a depth of 0.
    pub fn geometry(family: Family, depth: u32, max_sge: u32) -> Geometry {
        let least = match family {
            Family::Mthca => MIN_STRIDE_BYTES,
            Family::Mlx4 => DataSegment::BYTES,
        };
        let bytes = wqe::receive_header_bytes(family) + max_sge as usize * DataSegment::BYTES;
        Geometry {
            entries: match depth {
                0 => 0,
                _ => depth.next_power_of_two(),
            },
            stride: bytes.next_power_of_two().max(least),
        }
    }

    /// The lists of a new ring at `offset` of `buffer`. A ring with no entries is never written,
    /// as its slots never have room, so any place will do for it.
    pub fn prepare(
        family: Family,
        buffer: &Dma,
        offset: usize,
        geometry: Geometry,
        max_sge: u32,
        device: u32,
    ) -> ScatterLists {
        let header_bytes = wqe::receive_header_bytes(family);
        if geometry.entries == 0 {
            let any = Geometry {
                entries: 1,
                ..geometry
            };
            return ScatterLists::new(any.cells(buffer, 0, header_bytes), max_sge, device);
        }
        let lists = ScatterLists::new(
            geometry.cells(buffer, offset, header_bytes),
            max_sge,
            device,
        );
        match family {
            Family::Mthca => {
                let bytes = header_bytes + max_sge as usize * DataSegment::BYTES;
                link_all(&geometry.cells(buffer, offset, 0), 0, bytes);
            }
            Family::Mlx4 => {}
        }
        lists
    }

    /// An empty queue, and its polling end. The card must not be using it.
    pub fn new(lists: ScatterLists, record: DoorbellRecord, depth: u32) -> (Self, Consumer) {
        record.release([Word::ZERO]);
        if depth > 0 {
            lists.terminate();
        }
        let (slots, consumer) = slots(lists.ring(), depth, |_| WordPair::default(), None);
        (
            Self {
                lists,
                slots,
                record,
            },
            consumer,
        )
    }

    /// A handle that keeps the posted buffers alive.
    pub fn keep_alive(&self) -> Arc<dyn Send + Sync> {
        self.slots.keep_alive()
    }

    pub fn open(&mut self) {
        self.slots.open();
    }

    pub fn depth(&self) -> u32 {
        self.slots.depth()
    }

    #[inline(always)]
    pub fn staging(&mut self) -> ReceiveStaging<'_> {
        ReceiveStaging {
            lists: &mut self.lists,
            record: &self.record,
            slots: self.slots.staging(),
        }
    }
}

/// Receives that are in the ring, but not yet counted in the doorbell record.
pub(crate) struct ReceiveStaging<'a> {
    lists: &'a mut ScatterLists,
    record: &'a DoorbellRecord,
    slots: Staging<'a, { DataSegment::BYTES }>,
}

impl ReceiveStaging<'_> {
    #[inline(always)]
    pub fn stage(&mut self, data: impl Data, wr_id: u64) -> Result<(), Refused> {
        let free_slot = match self.slots.free_slot(|| ()) {
            Ok(free_slot) => free_slot,
            Err(reason) => return Err(Refused::new(reason, data)),
        };
        let slot = self.lists.write(free_slot.wqe(), data, wr_id)?;
        free_slot.stage(slot);
        Ok(())
    }

    #[inline(always)]
    pub fn submit(self) {
        let posted = PostedRecord {
            count: self.slots.publish().total() as u16,
            ..Default::default()
        };
        self.record.release(posted.encode());
    }

    #[inline(always)]
    pub fn cancel(self) -> Vec<Buffer> {
        self.slots.cancel()
    }
}
