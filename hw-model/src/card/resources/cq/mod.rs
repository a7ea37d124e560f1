//! Completion queues: SW2HW_CQ, HW2SW_CQ and MODIFY_CQ, writing CQEs, and overrun.

mod arming;

use std::time::Duration;

use uhca_fw_cmds::context::{CqContext, QpContext};
use uhca_fw_cmds::cqe::{ConsumerRecord, Cqe, Failure, Outcome, RawEntry, Syndrome};
use uhca_fw_cmds::eqe::{Eqe, EventKind};
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::icm::Object;
use uhca_fw_cmds::mthca::RecordKind;
use uhca_fw_cmds::trace::Kind;
use uhca_fw_cmds::uar::ArmDoorbell;
use uhca_fw_cmds::{Family, Layout, mlx4};
use zerocopy::IntoBytes;

use super::doorbell_record::DoorbellRecord;
use super::entry_ring::EntryRing;
use super::{Resources, Timer};
use crate::card::refusal::{Answer, Refusal, check_field, check_unused, not_handed_over};
use crate::card::seeded::{Delayed, RecordOwner};
use crate::rules::Named;

/// The card tells a full CQ from an empty one by leaving a slot unused.
const SPARE_SLOTS: u32 = 1;

pub struct Cq {
    number: u32,
    context: CqContext,
    entries: EntryRing,
    record: DoorbellRecord,
    arm_record: DoorbellRecord,
    /// Whether its buffer's region counts it as a user. After a resize it does not: when a process
    /// dies, Linux drops the newer region before the CQ.
    keeps_region: bool,
    /// The work queues that complete here.
    pub users: u32,
    failed: bool,
    armed: Option<ArmDoorbell>,
    /// The sequence number of the arming that last fired. The same again is stale.
    fired_sequence: Option<u8>,
    /// How many of the newest entries no event has reported.
    unreported: u32,
    /// The index after the last solicited or failed CQE.
    after_solicited: Option<u32>,
    /// When moderation stops holding the event back.
    moderation_due: Option<Duration>,
}

impl Cq {
    pub fn eq(&self) -> u32 {
        self.context.eq.into()
    }
}

impl Resources {
    /// SW2HW_CQ. If the CQ is `cleared`, the host has marked its CQEs empty itself.
    pub fn sw2hw_cq(&mut self, number: u32, context: CqContext, cleared: bool) -> Answer<()> {
        let index = self.index(Object::Cq, number);
        self.check_available(Object::Cq, index, self.cqs.get(index).is_some())?;
        self.check_uar(context.uar)?;
        check_field(self.eqs.contains_key(&context.eq.into()), "eq", &context)?;
        self.check_records(Some(context.arm_record), context.consumer_record)?;
        let entries = EntryRing::of_cq(self, number, &context)?;
        if !cleared {
            entries.prepare(self.family, &self.memory)?;
        }
        let (field, uar) = (context.consumer_record, context.uar);
        let record = self.record(field, uar, number, RecordKind::CQ_CONSUMER);
        let arm_field = match self.family {
            Family::Mthca => context.arm_record,
            Family::Mlx4 => field.wrapping_add(mlx4::ARM_RECORD_OFFSET as u64),
        };
        self.guard_queue(Object::Cq, Named("CQ", number));
        self.memory.count_queue(entries.ring, 1);
        self.watch_record(record, RecordOwner::Completions(number));
        let cq = Cq {
            number,
            context,
            entries,
            record,
            arm_record: self.record(arm_field, uar, number, RecordKind::CQ_ARM),
            keeps_region: true,
            users: 0,
            failed: false,
            armed: None,
            fired_sequence: None,
            unreported: 0,
            after_solicited: None,
            moderation_due: None,
        };
        self.cqs.insert(index, cq);
        Ok(())
    }

    pub fn cq(&mut self, number: u32) -> Option<&mut Cq> {
        self.cqs.get_mut(self.index(Object::Cq, number))
    }

    pub fn hw2sw_cq(&mut self, number: u32) -> Answer<CqContext> {
        let cq = self.cq(number).ok_or_else(not_handed_over)?;
        check_unused(cq.users)?;
        let (context, moderation_due) = (cq.context, cq.moderation_due);
        self.cancel(moderation_due, Timer::Cq(number));

        self.unguard_queue(Object::Cq, number);
        if let Some(cq) = self.cqs.remove(self.index(Object::Cq, number))
            && cq.keeps_region
        {
            self.memory.count_queue(cq.entries.ring, -1);
        }
        Ok(context)
    }

    pub fn moderate_cq(&mut self, number: u32, new: CqContext) -> Answer<()> {
        let context = &mut self.cq(number).ok_or_else(not_handed_over)?.context;
        (context.moderation_count, context.moderation_micros) =
            (new.moderation_count, new.moderation_micros);
        Ok(())
    }

    /// Resizes a CQ: it goes on in a new buffer, at the same index. The host moves the unread CQEs.
    pub fn resize_cq(&mut self, number: u32, new: CqContext) -> Answer<()> {
        let old = self.cq(number).ok_or_else(not_handed_over)?.context;
        check_field(new.log_entries != old.log_entries, "log_entries", &new)?;
        let context = CqContext {
            log_entries: new.log_entries,
            lkey: new.lkey,
            start: new.start,
            pages: new.pages,
            page_offset: new.page_offset,
            ..old
        };
        let mut entries = EntryRing::of_cq(self, number, &context)?;
        self.refresh_consumer(number);
        let index = self.index(Object::Cq, number);
        let cq = self.cqs.get_mut(index).ok_or_else(not_handed_over)?;
        (entries.producer, entries.consumer) = (cq.entries.producer, cq.entries.consumer);
        if entries.is_full(0) {
            return Err(Refusal::plain(Status::BAD_SIZE));
        }
        let marks = self.quirks.marks_cq_resize;
        entries.producer = entries.producer.wrapping_add(marks.into());
        entries.prepare(self.family, &self.memory)?;
        if marks {
            let marker = Cqe {
                opcode: Cqe::MLX4_RESIZED,
                ..Default::default()
            }
            .encode_for(self.family);
            cq.entries
                .push(self.family, &self.memory, &mut self.rules, marker)?;
        }
        let old = std::mem::replace(&mut cq.entries, entries);
        if std::mem::take(&mut cq.keeps_region) {
            self.memory.count_queue(old.ring, -1);
        }
        cq.context = context;
        Ok(())
    }

    pub fn refresh_consumer(&mut self, number: u32) {
        let Some(record) = self.cq(number).map(|cq| cq.record) else {
            return;
        };
        if let Some(ConsumerRecord { index, .. }) = self.read_record(record)
            && let Some(cq) = self.cqs.get_mut(self.index(Object::Cq, number))
        {
            if self.quirks.host_returns_entries && self.delays.is_some() {
                cq.entries
                    .check_returned(&self.memory, &mut self.rules, index);
            }
            cq.entries.set_consumer(&mut self.rules, index);
        }
    }

    /// Writes the CQE of a request that succeeded.
    #[inline]
    pub fn complete(&mut self, number: u32, cqe: Cqe, outcome: Outcome, solicited: bool) {
        let cqe = cqe.with_outcome(self.family, outcome);
        self.push_cqe(number, cqe.qpn, cqe.encode_for(self.family), solicited);
    }

    /// Writes the CQE of a request that failed. The vendor syndromes are those seen on ConnectX
    /// cards.
    pub fn complete_in_error(&mut self, qp: &QpContext, wqe: u32, send: bool, syndrome: Syndrome) {
        let (number, qpn) = (if send { qp.send_cq } else { qp.receive_cq }, qp.number);
        let count = self.failures.entry((send, syndrome)).or_default();
        *count = count.wrapping_add(1);
        let vendor_syndrome = match syndrome {
            Syndrome::RETRIES_EXCEEDED => 0x81,
            Syndrome::REMOTE_ACCESS => 0x88,
            _ => 0,
        };
        let cqe = Cqe {
            qpn,
            wqe,
            ..Default::default()
        }
        .with_outcome(self.family, Outcome::Failed { send });
        let failure = Failure {
            syndrome,
            vendor_syndrome,
            ..Default::default()
        };
        self.push_cqe(number, qpn, cqe.encode_failed(self.family, failure), true);
    }

    #[inline]
    pub fn push_cqe(&mut self, cq: u32, qpn: u32, entry: RawEntry, solicited: bool) {
        match &mut self.delays {
            Some(delays) => delays.defer(
                self.now,
                Delayed::Cqe {
                    cq,
                    qpn,
                    entry,
                    solicited,
                },
            ),
            None => self.write_cqe(cq, entry, solicited),
        }
        if self.faults.on_cqe() {
            let damaged = self.nonsense(entry);
            self.nonsense_cqes.push((cq, damaged));
        }
    }

    pub fn write_cqe(&mut self, number: u32, entry: RawEntry, solicited: bool) {
        self.trace(Kind::Cqe, number, entry.as_bytes());
        let index = self.index(Object::Cq, number);
        let mut cq = self.cqs.get_mut(index);
        if (cq.as_ref()).is_some_and(|cq| cq.entries.is_full(SPARE_SLOTS)) {
            self.refresh_consumer(number);
            self.counters.bus.read(DoorbellRecord::BYTES);
            cq = self.cqs.get_mut(index);
        }
        let Some(cq) = cq.filter(|cq| !cq.failed) else {
            self.lost_completion = true;
            return;
        };
        let syndrome = if cq.entries.is_full(SPARE_SLOTS) {
            Eqe::CQ_OVERRUN
        } else if let Err(denied) =
            cq.entries
                .push(self.family, &self.memory, &mut self.rules, entry)
        {
            denied.report(&mut self.rules, Named("CQ", number));
            Eqe::CQ_UNREACHABLE
        } else {
            self.counters.bus.write(cq.entries.stride);
            cq.unreported = cq.unreported.saturating_add(1);
            if solicited {
                cq.after_solicited = Some(cq.entries.producer);
            }
            if cq.armed.is_some() {
                self.notify_if_due(number);
            }
            return;
        };
        (cq.failed, self.lost_completion) = (true, true);
        let event = Eqe {
            kind: EventKind::CQ_ERROR,
            object: cq.number,
            syndrome,
            ..Default::default()
        };
        self.raise(event.kind, event.encode());
    }
}
