//! Receive rings. They have no doorbell: the card reads a count when a message arrives.

use std::sync::Arc;

use uhca_fw_cmds::trace::Kind;
use uhca_fw_cmds::wqe::{self, DataSegment, MIN_STRIDE_BYTES, PostedRecord};
use uhca_fw_cmds::{Family, Layout, Word};

use super::{Geometry, Producer, Slot};
use crate::pci::{Cells, Counter, Dma, Words};
use crate::trace::Tracer;
use crate::verbs::Data;
use crate::{Buffer, Operation, Reason, Refused, mthca};

/// The scatter list of each WQE of a ring, whatever comes before it.
#[derive(Clone)]
pub(crate) struct ScatterLists {
    pub lists: Cells<{ DataSegment::BYTES }>,
    pub segments: u32,
    pub device: u32,
    /// The device whose buffers take the short way: none, if the queue is traced.
    short_way: u32,
    trace: Option<Arc<Trace>>,
}

/// What it takes to show a receive queue's WQEs.
struct Trace {
    tracer: Tracer,
    kind: Kind,
    queue: u32,
    wqes: Cells<{ DataSegment::BYTES }>,
}

impl ScatterLists {
    pub fn new(lists: Cells<{ DataSegment::BYTES }>, segments: u32, device: u32) -> Self {
        Self {
            lists,
            segments,
            device,
            short_way: device,
            trace: None,
        }
    }

    /// Fills every list with ends, as Linux does for a card that may read past the first.
    pub fn ended(self) -> Self {
        for list in (0..self.lists.count()).map(|count| self.lists.at(count)) {
            (0..list.bytes())
                .step_by(DataSegment::BYTES)
                .for_each(|at| Self::end(list, at));
        }
        self
    }

    /// Has each of the `wqes` of `queue` shown as its list is written, if that is wanted.
    pub fn traced(
        mut self,
        tracer: &Tracer,
        kind: Kind,
        queue: u32,
        wqes: impl FnOnce() -> Cells<{ DataSegment::BYTES }>,
    ) -> Self {
        if let Some(tracer) = tracer.for_queue(kind) {
            self.short_way = !self.device;
            self.trace = Some(Arc::new(Trace {
                tracer,
                kind,
                queue,
                wqes: wqes(),
            }));
        }
        self
    }

    /// Writes the list of WQE number `count`, and ends it unless it fills the WQE. Returns its room.
    #[inline(always)]
    pub fn write(&self, count: u32, data: &impl Data) -> Result<u32, Reason> {
        let Some(segment) = data.lone_segment(self.short_way) else {
            return self.write_any(count, data);
        };
        let list = self.lists.at(count);
        list.store(0, segment);
        Self::end(list, DataSegment::BYTES);
        Ok(DataSegment::decode(&segment).bytes)
    }

    #[inline(never)]
    fn write_any(&self, count: u32, data: &impl Data) -> Result<u32, Reason> {
        let (list, mut written) = (self.lists.at(count), 0);
        data.each_segment(self.device, self.segments, |segment| {
            list.store(written, segment);
            written += DataSegment::BYTES;
        })?;
        Self::end(list, written);
        if let Some(trace) = &self.trace {
            trace
                .tracer
                .show(trace.kind, trace.queue, &[&trace.wqes.at(count).copy()]);
        }
        Ok(data.bytes())
    }

    #[inline(always)]
    fn end(list: Words<'_>, written: usize) {
        if written + DataSegment::BYTES <= list.bytes() {
            list.store(written, DataSegment::END.encode());
        }
    }
}

/// A QP's own receive ring.
pub(crate) struct ReceiveRing {
    lists: ScatterLists,
    slots: Producer,
    record: Counter,
}

impl ReceiveRing {
    /// The ring for `depth` receives of `segments` each. A QP that uses an SRQ has a depth of 0.
    pub fn geometry(family: Family, depth: u32, segments: u32) -> Geometry {
        let least = if family == Family::Mthca {
            MIN_STRIDE_BYTES
        } else {
            DataSegment::BYTES
        };
        let bytes = wqe::receive_header_bytes(family) + segments as usize * DataSegment::BYTES;
        Geometry {
            entries: if depth == 0 {
                0
            } else {
                depth.next_power_of_two()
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
        segments: u32,
        device: u32,
    ) -> ScatterLists {
        let header_bytes = wqe::receive_header_bytes(family);
        if geometry.entries == 0 {
            let any = Geometry {
                entries: 1,
                ..geometry
            };
            return ScatterLists::new(any.cells(buffer, 0, header_bytes), segments, device);
        }
        let lists = ScatterLists::new(
            geometry.cells(buffer, offset, header_bytes),
            segments,
            device,
        );
        if family == Family::Mlx4 {
            return lists;
        }
        let bytes = header_bytes + segments as usize * DataSegment::BYTES;
        mthca::send::link_all(&geometry.cells(buffer, offset, 0), 0, bytes);
        lists.ended()
    }

    /// An empty queue. The card must not be using it.
    pub fn new(lists: ScatterLists, record: Counter, slots: Producer) -> Self {
        record.release([Word::ZERO]);
        Self {
            lists,
            slots,
            record,
        }
    }

    pub fn open(&mut self) {
        self.slots.open();
    }

    pub fn depth(&self) -> u32 {
        self.slots.depth()
    }

    #[inline(always)]
    pub fn stage(&mut self, data: impl Data, id: u64) -> Result<(), Refused> {
        let written = self.slots.vacancy().and_then(|vacancy| {
            self.lists
                .write(vacancy.count(), &data)
                .map(|bytes| (vacancy, bytes))
        });
        match written {
            Ok((vacancy, bytes)) => vacancy.stage(Slot {
                id,
                buffer: data.into_buffer(),
                operation: Operation::Receive,
                signalled: true,
                bytes,
            }),
            Err(reason) => return Err(Refused::new(reason, data)),
        }
        Ok(())
    }

    #[inline(always)]
    pub fn submit(&mut self) {
        let count = self.slots.publish() as u16;
        self.record.release(
            PostedRecord {
                count,
                ..Default::default()
            }
            .encode(),
        );
    }

    #[inline(always)]
    pub fn discard(&mut self) {
        if self.slots.has_staged() {
            self.slots.unstage(&mut drop);
        }
    }

    pub fn cancel(&mut self) -> Vec<Buffer> {
        self.slots.cancel()
    }
}
