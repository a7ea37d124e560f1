//! How large each of the card's tables is, and where in ICM it goes.

use std::cmp::Reverse;
use std::ops::Range;

use uhca_fw_cmds::context::SpecialQps;
use uhca_fw_cmds::icm::{InitHca, MttEntry, Object};
use uhca_fw_cmds::query::DeviceLimits;
use uhca_fw_cmds::{Layout, PAGE_BYTES};

use super::icm::Icm;
use crate::error::{Result, within};
use crate::options::Options;

const PDS: u32 = 1 << 15;
/// QP numbers have 24 bits, and on mlx4 the top one marks another kind of QP.
const MAX_OBJECTS: u32 = 1 << 23;
/// An EQ has an entry for each CQ, and Linux makes no EQ larger than 2^17.
const MAX_CQS: u32 = 130_000;
/// The driver's own CQs: one for each port.
const OWN_CQS: u32 = 2;
/// The driver's own regions: QP0's and QP1's buffers, and on mthca their rings, CQs and the EQs.
const OWN_REGIONS: u32 = 12;
/// Linux's MCG has this many entries, so no larger is known to work.
const MAX_GROUP_ENTRIES: u32 = 1 << 13;
/// The hash buckets of the fullest MCG.
const FEWEST_BUCKETS: u32 = 1 << 8;
/// An MCG for this many groups fills a page.
const MIN_GROUPS: u32 = 8;

/// What a family decides, or learns in its own way, before the tables are laid out.
#[derive(Clone)]
pub(crate) struct FamilySizes {
    /// log2 of the reads and atomics that a QP can serve at once.
    pub log_responder_depth: u8,
    pub responder_entry_bytes: u16,
    pub log_multicast_entry_bytes: u8,
    pub log_message_bytes: u8,
    /// What Linux gives a UD QP as its longest message.
    pub log_datagram_bytes: u8,
    /// A region's MTT entries start on a multiple of this many.
    pub mtt_align: u64,
    pub linux: LinuxSizes,
}

/// log2 of the entries that Linux gives each table by default, the reserved ones included.
#[derive(Clone)]
pub(crate) struct LinuxSizes {
    pub log_qps: u8,
    pub log_srqs: u8,
    pub log_cqs: u8,
    pub log_mpts: u8,
}

pub(crate) struct Profile {
    pub tables: InitHca,
    pub icm_bytes: u64,
    pub groups: u32,
    /// The indexes that are ours, in the order of [`Object::ALL`]. EQs are settled later.
    pub usable: [Range<u32>; Object::ALL.len()],
    pub pds: Range<u32>,
    pub mtts: Range<u64>,
}

/// A table that only one family has: its size, and the field that takes its base.
pub(crate) type ExtraTable = (u64, fn(&mut InitHca) -> &mut u64);

fn log2(count: u32) -> u8 {
    count.next_power_of_two().ilog2() as u8
}

impl Profile {
    /// Sizes the tables. `tables` has the settings that are the family's own.
    pub fn new(
        limits: &DeviceLimits,
        sizes: &FamilySizes,
        options: &Options,
        tables: InitHca,
    ) -> Self {
        let usable = Object::ALL.map(|object| {
            let first = match object {
                Object::Qp => SpecialQps::after(limits).end(),
                // MPT entry 1 would have the L_Key that ends a scatter list.
                _ => limits.reserved(object).max(2),
            };
            let linux = &sizes.linux;
            let end = |wanted: u32, log_usual: u8, own: u32| match wanted {
                Options::AS_LINUX => 1 << log_usual,
                _ => wanted.saturating_add(first + own),
            };
            let end = match object {
                Object::Qp => end(options.qps, linux.log_qps, 0),
                Object::Srq if limits.features.srq => end(options.srqs, linux.log_srqs, 0),
                Object::Srq | Object::Eq => first,
                Object::Cq => {
                    end(options.cqs, linux.log_cqs, OWN_CQS).min(first + MAX_CQS + OWN_CQS)
                }
                Object::Mpt => end(options.regions, linux.log_mpts, OWN_REGIONS),
            };
            first..end.min(limits.most(object)).min(MAX_OBJECTS).max(first)
        });
        let log = |object: Object| log2(usable[object as usize].end);
        // The firmware writes its own MTT entries, so ours start on a new cache line.
        let first_mtt = (1u64 << limits.log_reserved_mtts).next_multiple_of(16);
        // All groups fit behind the buckets, even if they collide.
        let groups = options.groups.min(MAX_GROUP_ENTRIES - FEWEST_BUCKETS);
        let group_entries = (2 << log2(groups.max(MIN_GROUPS))).min(MAX_GROUP_ENTRIES);
        let log_buckets = (group_entries - groups.max(MIN_GROUPS)).ilog2() as u8;
        let first_pd = u32::from(limits.reserved_pds);
        Self {
            tables: InitHca {
                check_address_port: true,
                big_endian_host: cfg!(target_endian = "big"),
                log_qps: log(Object::Qp),
                log_srqs: log(Object::Srq),
                log_cqs: log(Object::Cq),
                log_mpts: log(Object::Mpt),
                log_responder_depth: sizes.log_responder_depth,
                log_multicast_entry_bytes: sizes.log_multicast_entry_bytes,
                log_multicast_entries: log2(group_entries),
                log_multicast_hashed: log_buckets,
                multicast_hashed: 1 << log_buckets,
                ..tables
            },
            icm_bytes: 0,
            groups: if limits.features.multicast { groups } else { 0 },
            pds: first_pd..PDS.min(1 << limits.log_pds.min(31)),
            mtts: first_mtt..first_mtt + u64::from(options.translations),
            usable,
        }
    }

    /// Places the tables. Their sizes are powers of two, so largest first aligns each to its size.
    pub fn lay_out(
        mut self,
        limits: &DeviceLimits,
        sizes: &FamilySizes,
        extras: &[ExtraTable],
    ) -> Result<Self> {
        let tables = self.tables;
        let bytes = |object: Object, entry_bytes: u16| {
            u64::from(tables.capacity(object)) * u64::from(entry_bytes)
        };
        let extensions = bytes(Object::Qp, limits.qp_extension_entry_bytes);
        let auxiliaries = bytes(Object::Qp, limits.qp_auxiliary_entry_bytes);
        let rdb = bytes(Object::Qp, sizes.responder_entry_bytes) << sizes.log_responder_depth;
        let srqs = bytes(Object::Srq, limits.srq_entry_bytes);
        let mpts = bytes(Object::Mpt, limits.mpt_entry_bytes);
        let mcg = 1 << (tables.log_multicast_entries + tables.log_multicast_entry_bytes);
        let shared: [ExtraTable; 10] = [
            (bytes(Object::Qp, limits.qp_entry_bytes), |t| &mut t.qp_base),
            (extensions, |t| &mut t.qp_extension_base),
            (auxiliaries, |t| &mut t.qp_auxiliary_base),
            (rdb, |t| &mut t.responder_base),
            (srqs, |t| &mut t.srq_base),
            (bytes(Object::Cq, limits.cq_entry_bytes), |t| &mut t.cq_base),
            (bytes(Object::Eq, limits.eq_entry_bytes), |t| &mut t.eq_base),
            (mpts, |t| &mut t.mpt_base),
            (self.mtts.end * MttEntry::BYTES as u64, |t| &mut t.mtt_base),
            (mcg, |t| &mut t.multicast_base),
        ];
        let mut all: Vec<ExtraTable> = (shared.iter().chain(extras))
            .map(|&(bytes, base)| (bytes.next_power_of_two().max(PAGE_BYTES as u64), base))
            .collect();
        all.sort_by_key(|&(bytes, _)| Reverse(bytes));
        for (bytes, base) in all {
            *base(&mut self.tables) = self.icm_bytes / InitHca::BASE_UNIT;
            self.icm_bytes += bytes;
        }
        self.icm_bytes = self.icm_bytes.next_multiple_of(Icm::CHUNK_BYTES);
        let what = "the context memory that Options asks for";
        within(what, self.icm_bytes, 0, limits.max_icm_bytes)?;
        Ok(self)
    }
}
