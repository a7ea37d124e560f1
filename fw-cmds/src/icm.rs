//! ICM: the card's own address space for contexts and tables, backed by host memory.

use crate::query::DeviceLimits;
use crate::{Family, LOG_PAGE_BYTES, PAGE_BYTES, mlx4, mthca};

layouts! {
    /// One block of host memory in a MAP command.
    pub struct MapEntry(0x10) {
        /// Where it goes in ICM. Only MAP_ICM reads this.
        icm_address: u64 = at 0x00 as "virt";
        /// Its bus address, in pages. A block is aligned to its size.
        page: u64 = at 0x08[63:12];
        /// log2 of its pages.
        log_pages: u8 = at 0x0c[5:0];
    }

    /// An entry of the memory translation table (MTT). The host writes these straight into ICM.
    pub struct MttEntry(0x08) {
        /// The page's bus address, in units of [`MttEntry::ADDRESS_UNIT`].
        address: u64 = at 0x00[63:3];
        /// Whether there is a page.
        present: bool = at 0x04[0] as "MTT_FLAG_PRESENT";
    }

    /// The start of WRITE_MTT's mailbox. The entries follow it.
    pub struct TranslationList(0x10) {
        /// The first entry: an ICM address on mthca, an offset in the MTT on mlx4.
        first: u64 = at 0x00;
        reserved: u64 = at 0x08;
    }

    /// The input of INIT_HCA: where each table lies in ICM, and log2 of its entries.
    pub struct InitHca(0x200) as "mlx4_init_hca_param" {
        /// The version of this layout: [`mlx4::INIT_HCA_VERSION`].
        version: u8 = mlx4 0x000[31:24];
        /// log2 of the host's cache line, less 4.
        cache_line: u8 = mlx4 0x00c[15:13] as "INIT_HCA_CACHELINE_SZ";
        /// Whether `cache_line` counts.
        cache_line_given: bool = mlx4 0x00c[12];
        /// Keys follow Sinai's rule, [`mthca::sinai_key`], which makes it faster.
        sinai_keys: bool = mthca 0x00c[0] as "FLAG_SINAI_OPT";
        /// QPs' traffic is to be counted.
        counters: bool = mlx4 0x014[4];
        /// Atomics are to treat memory as big-endian.
        big_endian_host: bool = at 0x014[1];
        /// Refuse a UD request whose address vector names another port than its QP.
        check_address_port: bool = at 0x014[0];
        /// A bad cable is to raise an event.
        cable_events: bool = mlx4 0x018[31] as "INIT_HCA_RECOVERABLE_ERROR_EVENT";
        qp_base: u64 = at 0x030[63:5] as "qpc_base";
        log_qps: u8 = at 0x034[4:0] as "log_num_qps";
        /// Contexts of reliable datagrams, which no card offers.
        eec_base: u64 = mthca 0x040[63:5];
        srq_base: u64 = at 0x048[63:5] as "srqc_base";
        log_srqs: u8 = at 0x04c[4:0] as "log_num_srqs";
        cq_base: u64 = at 0x050[63:5] as "cqc_base";
        log_cqs: u8 = at 0x054[4:0] as "log_num_cqs";
        /// CQEs are 64 bytes, with the entry in the second half.
        wide_cqes: bool = mlx4 0x058[30] as "64B_CQE";
        /// EQEs are 64 bytes, with the entry in the second half.
        wide_eqes: bool = mlx4 0x058[29] as "64B_EQE";
        /// QPs' extended (mthca) or alternate-path (mlx4) contexts.
        qp_extension_base: u64 = at 0x060[63:5] as "eqpc_base" "altc_base";
        /// QPs' auxiliary contexts on mlx4. mthca has the extension of `eec_base` here.
        qp_auxiliary_base: u64 = at 0x070[63:5] as "auxc_base" "eeec_base";
        eq_base: u64 = at 0x080[63:5] as "eqc_base";
        /// EQs, or [`mlx4::LOG_EQS_FROM_SYSTEM`].
        log_eqs: u8 = at 0x084[4:0] as "log_num_eqs";
        /// The EQs of all functions, on a card that has system EQs.
        system_eqs: u16 = mlx4 0x088[11:0] as "num_sys_eqs";
        /// The state of the reads and atomics that QPs are serving.
        responder_base: u64 = at 0x090[63:5] as "rdb_base" "rdmarc_base";
        /// Entries in that table for each QP. On mthca each QP's context says where its own are.
        log_responder_depth: u8 = mlx4 0x094[2:0] as "log_rd_per_qp";
        multicast_base: u64 = at 0x0c0[63:5] as "mc_base";
        log_multicast_entry_bytes: u8 = at 0x0d0[4:0] as "log_mc_entry_sz";
        /// The multicast table's hashed entries, as a plain count.
        multicast_hashed: u16 = mthca 0x0d4[15:0] as "mc_hash_sz";
        /// The same, as a logarithm.
        log_multicast_hashed: u8 = mlx4 0x0d4[4:0] as "log_mc_hash_sz";
        /// The table is to be used for B0 steering.
        b0_steering: bool = mlx4 0x0d8[27] as "INIT_HCA_UC_STEERING";
        /// All entries of the multicast table.
        log_multicast_entries: u8 = at 0x0d8[4:0] as "log_mc_table_sz";
        mpt_base: u64 = at 0x0f0[63:5] as "dmpt_base";
        /// Memory windows will be used.
        windows: bool = mlx4 0x0f8[31] as "mw_enabled";
        log_mpts: u8 = at 0x0f8[5:0] as "log_mpt_sz";
        mtt_base: u64 = at 0x100[63:5];
        /// The control MPT entries of all queues.
        control_mpt_base: u64 = mlx4 0x108[63:5] as "cmpt_base";
        /// Pages of doorbell records for each UAR.
        log_record_pages: u8 = mthca 0x128[23:16] as "log_uarc_sz";
        log_uars: u8 = at 0x128[15:8] as "log_uar_sz";
        log_uar_pages: u8 = at 0x128[7:0] as "uar_page_sz";
        /// UARs' scratch entries.
        uar_base: u64 = mthca 0x130[63:5] as "uar_scratch_base";
        /// UARs' doorbell records.
        record_base: u64 = mthca 0x138[63:5] as "uarc_base";
        /// The first half of the driver's name and version, as text.
        driver_name: [u8; 32] = mlx4 0x140 as "INIT_HCA_DRIVER_VERSION";
    }
}

impl MapEntry {
    /// The block's bus address.
    pub const fn address(&self) -> u64 {
        self.page << LOG_PAGE_BYTES
    }

    /// The block's size, if it is one that an address space can hold.
    pub fn bytes(&self) -> Option<u64> {
        1u64.checked_shl(u32::from(self.log_pages) + u32::from(LOG_PAGE_BYTES))
    }
}

impl MttEntry {
    /// The unit of `address`.
    pub const ADDRESS_UNIT: u64 = 8;
}

/// The kinds of object that have a numbered context in ICM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Object {
    /// A queue pair.
    Qp,
    /// A shared receive queue.
    Srq,
    /// A completion queue.
    Cq,
    /// An event queue.
    Eq,
    /// A memory region.
    Mpt,
}

impl Object {
    /// Every kind.
    pub const ALL: [Self; 5] = [Self::Qp, Self::Srq, Self::Cq, Self::Eq, Self::Mpt];
}

/// An array in ICM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Table {
    /// Its address.
    pub base: u64,
    /// The size of an entry.
    pub entry_bytes: u64,
}

impl Table {
    /// The address of an entry.
    pub const fn entry(&self, index: u32) -> u64 {
        self.base.wrapping_add(self.entry_bytes * index as u64)
    }
}

impl InitHca {
    /// The unit of every `_base` field, whose low bits may hold the table's size.
    pub const BASE_UNIT: u64 = 32;

    /// How many entries the table of `object` has.
    pub fn capacity(&self, object: Object) -> u32 {
        let log = match object {
            Object::Qp => self.log_qps,
            Object::Srq => self.log_srqs,
            Object::Cq => self.log_cqs,
            Object::Eq if self.log_eqs == mlx4::LOG_EQS_FROM_SYSTEM => {
                return self.system_eqs.into();
            }
            Object::Eq => self.log_eqs,
            Object::Mpt => self.log_mpts,
        };
        1 << log.min(31)
    }

    /// The tables in which `object` must have its entry backed before the card is given it.
    ///
    /// An mthca QP also needs the responder entries that its context points to.
    pub fn tables(
        &self,
        family: Family,
        limits: &DeviceLimits,
        object: Object,
    ) -> impl Iterator<Item = Table> + use<> {
        let table = |base: u64, entry_bytes: u16| Table {
            base: base * Self::BASE_UNIT,
            entry_bytes: entry_bytes.into(),
        };
        let own = match object {
            Object::Qp => table(self.qp_base, limits.qp_entry_bytes),
            Object::Srq => table(self.srq_base, limits.srq_entry_bytes),
            Object::Cq => table(self.cq_base, limits.cq_entry_bytes),
            Object::Eq => table(self.eq_base, limits.eq_entry_bytes),
            Object::Mpt => table(self.mpt_base, limits.mpt_entry_bytes),
        };
        let is_qp = object == Object::Qp;
        let control = table(self.control_mpt_base, limits.control_mpt_entry_bytes);
        let control = mlx4::control_mpt_start(object).map(|first| Table {
            base: control.entry(first),
            ..control
        });
        let mut responder = table(self.responder_base, limits.responder_entry_bytes);
        responder.entry_bytes <<= self.log_responder_depth;
        let extension =
            is_qp.then(|| table(self.qp_extension_base, limits.qp_extension_entry_bytes));
        let auxiliary =
            is_qp.then(|| table(self.qp_auxiliary_base, limits.qp_auxiliary_entry_bytes));
        let responder = (is_qp && self.has_responder_table()).then_some(responder);
        let tables = match family {
            Family::Mthca => [Some(own), extension, None, None, None],
            Family::Mlx4 => [Some(own), extension, auxiliary, responder, control],
        };
        tables.into_iter().flatten()
    }

    /// Whether an mlx4 card is given room for the reads and atomics that it serves. iPXE gives
    /// none.
    fn has_responder_table(&self) -> bool {
        (self.responder_base, self.log_responder_depth) != (0, 0)
    }

    /// The multicast table.
    pub fn multicast(&self) -> Table {
        Table {
            base: self.multicast_base * Self::BASE_UNIT,
            entry_bytes: 1 << self.log_multicast_entry_bytes,
        }
    }

    /// The doorbell records of an mthca UAR.
    pub fn records(&self, uar: u32) -> Table {
        let per_uar = (PAGE_BYTES as u64) << self.log_record_pages.min(16);
        let uars = Table {
            base: self.record_base * Self::BASE_UNIT,
            entry_bytes: per_uar,
        };
        Table {
            base: uars.entry(uar),
            entry_bytes: mthca::RECORD_BYTES as u64,
        }
    }
}

impl DeviceLimits {
    /// How many of the first objects of this kind belong to the firmware.
    pub fn reserved(&self, object: Object) -> u32 {
        1 << match object {
            Object::Qp => self.log_reserved_qps,
            Object::Srq => self.log_reserved_srqs,
            Object::Cq => self.log_reserved_cqs,
            // Linux reads mthca's count as a logarithm, and so never uses EQ 0.
            Object::Eq => return u32::from(self.reserved_eqs).max(1 << self.log_reserved_eqs),
            Object::Mpt => self.log_reserved_mpts,
        }
    }

    /// How many objects of this kind the card can have, the firmware's included.
    pub fn most(&self, object: Object) -> u32 {
        let log = match object {
            Object::Qp => self.log_qps,
            Object::Srq => self.log_srqs,
            Object::Cq => self.log_cqs,
            Object::Eq => self.log_eqs,
            Object::Mpt => self.log_mpts,
        };
        1 << log.min(31)
    }
}
