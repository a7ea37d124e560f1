//! The card's limits.

use super::{EthernetFeatures, Features, MemoryFeatures, Offloads, WindowFeatures};

layouts! {
    /// The answer to QUERY_DEV_LIM. A `log_` field is the base-2 logarithm of a count. What is
    /// `reserved` belongs to the firmware, and an `_entry_bytes` field is the size of an entry in
    /// ICM.
    pub struct DeviceLimits(0x100) as "mthca_dev_lim" "mlx4_dev_cap" {
        /// Requests in one shared receive queue.
        log_srq_depth: u8 = at 0x10[31:24] as "max_srq_sz";
        /// Requests in one work queue.
        log_qp_depth: u8 = at 0x10[23:16] as "max_qp_sz";
        log_reserved_qps: u8 = at 0x10[11:8] as "reserved_qps";
        log_qps: u8 = at 0x10[4:0] as "max_qps";
        log_reserved_srqs: u8 = at 0x14[31:28] as "reserved_srqs";
        log_srqs: u8 = at 0x14[20:16] as "max_srqs";
        /// End-to-end contexts, of reliable datagrams, that belong to the firmware.
        log_reserved_eecs: u8 = mthca 0x14[11:8] as "reserved_eecs";
        log_eecs: u8 = mthca 0x14[4:0] as "max_eecs";
        reserved_schedule_queues: u8 = mlx4 0x14[13:8];
        log_schedule_queues: u8 = mlx4 0x14[3:0];
        /// Entries in one completion queue.
        log_cq_depth: u8 = at 0x18[23:16] as "max_cq_sz";
        log_reserved_cqs: u8 = at 0x18[11:8] as "reserved_cqs";
        log_cqs: u8 = at 0x18[4:0] as "max_cqs";
        /// Entries in one event queue.
        log_eq_depth: u8 = at 0x1c[31:24];
        /// Memory regions and windows.
        log_mpts: u8 = at 0x1c[21:16] as "max_mpts";
        /// EQs that belong to the firmware. Early mlx4 firmware leaves it 0.
        reserved_eqs: u8 = mthca 0x1c[11:8], mlx4 0x18[31:24];
        /// The same, as all mlx4 firmware gives it.
        log_reserved_eqs: u8 = mlx4 0x1c[11:8];
        log_eqs: u8 = mthca 0x1c[2:0], mlx4 0x1c[3:0] as "max_eqs";
        log_reserved_mtts: u8 = at 0x20[31:28] as "reserved_mtts";
        /// Bytes in one region or window.
        log_region_bytes: u8 = mthca 0x20[23:16], mlx4 0x20[22:16] as "max_mrw_sz";
        log_reserved_mpts: u8 = at 0x20[11:8] as "reserved_mrws";
        log_mtts: u8 = at 0x20[5:0] as "max_mtt_seg";
        /// EQs of all functions. If not zero, [`FunctionLimits`](super::FunctionLimits)
        /// replaces the other EQ limits for a host that asks for them in INIT_HCA.
        system_eqs: u16 = mlx4 0x24[11:0] as "num_sys_eqs";
        /// Reads and atomics that one QP can have in flight.
        log_requester_depth: u8 = at 0x28[21:16] as "max_requester_per_qp";
        /// Reads and atomics that one QP can serve at once.
        log_responder_depth: u8 = at 0x28[5:0] as "max_responder_per_qp";
        /// Entries for reads and atomics being served that belong to the firmware.
        log_reserved_responder_entries: u8 = mthca 0x2c[31:28];
        /// Reads and atomics that all QPs together can serve at once.
        log_responder_entries: u8 = at 0x2c[5:0] as "max_rdma_global";
        resizes_srqs: bool = at 0x30[0] as "resize_srq";
        /// A port's LED can be made to blink.
        beacon: bool = mlx4 0x34[31] as "FLAG2_PORT_BEACON";
        /// The code of the longest that the card takes to acknowledge.
        ack_delay: u8 = at 0x34[20:16] as "local_ca_ack_delay";
        /// Physical PCI functions.
        functions: u8 = mlx4 0x34[15:8];
        /// The code of the largest MTU.
        max_mtu: u8 = mthca 0x34[15:12];
        /// The link widths possible.
        widths: u8 = mthca 0x34[11:8] as "max_port_width";
        /// The data VLs of a port.
        lanes: u8 = mthca 0x34[7:4] as "max_vl";
        ports: u8 = at 0x34[3:0] as "num_ports";
        /// Bytes in one message. mthca's limit is fixed.
        log_message_bytes: u8 = mlx4 0x38[28:24] as "max_msg_sz";
        /// Pages in the smallest buffer that drains a lossless VL.
        log_drain_pages: u8 = mlx4 0x38[23:16];
        /// Entries in a port's GID table. On mlx4, QUERY_PORT has replaced this.
        log_gids: u8 = at 0x38[3:0] as "max_gids";
        /// A bit for each value of [`AddressPath::rate`](crate::context::AddressPath::rate) that the card
        /// takes.
        rates: u16 = at 0x3c[31:16] as "stat_rate_support";
        /// CQEs can carry the time.
        timestamps: bool = mlx4 0x3c[15] as "FLAG2_TS";
        /// Entries in a port's P_Key table. On mlx4, QUERY_PORT has replaced this.
        log_pkeys: u8 = at 0x3c[3:0] as "max_pkeys";
        features: Features = at 0x40 as "flags";
        reserved_uars: u8 = at 0x48[31:28];
        /// MiB of UAR pages.
        log_uar_mib: u8 = at 0x48[21:16] as "uar_size";
        /// Bytes in the smallest translated page.
        log_min_page_bytes: u8 = at 0x48[7:0] as "min_page_sz";
        /// Whether a page of BlueFlame registers per UAR follows the UAR pages.
        blueflame: bool = mlx4 0x4c[31] as "QUERY_DEV_CAP_BF";
        /// Bytes in a BlueFlame register, both halves.
        log_blueflame_bytes: u8 = mlx4 0x4c[20:16] as "bf_reg_size";
        /// BlueFlame registers in a page. Early firmware gives the count itself.
        log_blueflame_registers: u8 = mlx4 0x4c[13:8] as "bf_regs_per_page";
        log_blueflame_pages: u8 = mlx4 0x4c[5:0] as "LOG_MAX_BF_PAGES";
        /// SGEs in a send request.
        send_segments: u8 = at 0x50[23:16] as "max_sq_sg";
        send_wqe_bytes: u16 = at 0x50[15:0] as "max_sq_desc_sz";
        /// SGEs in a receive request.
        receive_segments: u8 = at 0x54[23:16] as "max_rq_sg";
        receive_wqe_bytes: u16 = at 0x54[15:0] as "max_rq_desc_sz";
        /// QPs in one multicast group.
        log_group_members: u8 = at 0x60[23:16] as "max_qp_per_mcg";
        /// Entries of the multicast table that belong to the firmware.
        reserved_groups: u8 = at 0x60[11:8] as "reserved_mgms";
        /// Multicast groups.
        log_groups: u8 = at 0x60[7:0] as "max_mcgs";
        reserved_pds: u8 = at 0x64[31:28];
        log_pds: u8 = at 0x64[21:16] as "max_pds";
        reserved_xrc_domains: u8 = mlx4 0x64[15:12] as "reserved_xrcds";
        log_xrc_domains: u8 = mlx4 0x64[4:0] as "max_xrcds";
        reserved_rd_domains: u8 = mthca 0x64[15:12] as "reserved_rdds";
        log_rd_domains: u8 = mthca 0x64[5:0] as "max_rdds";
        /// Counters of QPs' traffic. The last one counts nothing.
        counters: u32 = mlx4 0x68 as "max_counters";
        /// The host may mark a new CQ's entries empty itself, and so spare the firmware that.
        host_clears_cqs: bool = mlx4 0x70[23] as "FLAG2_SW_CQ_INIT";
        /// It can have 80 virtual functions.
        many_functions: bool = mlx4 0x70[21] as "FLAG2_80_VFS";
        /// The firmware has UPDATE_QP.
        updates_qps: bool = mlx4 0x70[16] as "FLAG2_UPDATE_QP";
        /// A new SL-to-VL table raises a port management event.
        lane_map_events: bool = mlx4 0x78[29] as "FLAG2_SL_TO_VL_CHANGE_EVENT";
        /// EQEs can be a cache line apart.
        eqe_stride: bool = mlx4 0x78[15] as "FLAG2_EQE_STRIDE";
        /// CQEs can be a cache line apart.
        cqe_stride: bool = mlx4 0x78[14] as "FLAG2_CQE_STRIDE";
        eec_entry_bytes: u16 = mthca 0x80[31:16] as "eec_entry_sz";
        /// Bytes of ICM for each read that a QP can serve. mthca's size is fixed.
        responder_entry_bytes: u16 = mlx4 0x80[31:16] as "rdmarc_entry_sz";
        qp_entry_bytes: u16 = at 0x80[15:0] as "qpc_entry_sz";
        eec_extension_entry_bytes: u16 = mthca 0x84[31:16] as "eeec_entry_sz";
        qp_auxiliary_entry_bytes: u16 = mlx4 0x84[31:16] as "aux_entry_sz";
        /// Bytes of ICM in a QP's extended (mthca) or alternate-path (mlx4) context.
        qp_extension_entry_bytes: u16 = at 0x84[15:0] as "eqpc_entry_sz" "altc_entry_sz";
        eq_entry_bytes: u16 = at 0x88[31:16] as "eqc_entry_sz";
        cq_entry_bytes: u16 = at 0x88[15:0] as "cqc_entry_sz";
        srq_entry_bytes: u16 = at 0x8c[31:16] as "srq_entry_sz";
        uar_entry_bytes: u16 = mthca 0x8c[15:0] as "uar_scratch_entry_sz";
        control_mpt_entry_bytes: u16 = mlx4 0x8c[15:0] as "cmpt_entry_sz";
        mtt_entry_bytes: u16 = at 0x90[31:16] as "mtt_entry_sz";
        mpt_entry_bytes: u16 = at 0x90[15:0] as "mpt_entry_sz" "dmpt_entry_sz";
        windows: WindowFeatures = mlx4 0x94 as "bmme_flags";
        memory: MemoryFeatures = at 0x94 as "bmme_flags";
        /// The firmware has CONFIG_DEV.
        configurable: bool = mlx4 0x94[29] as "FLAG2_CONFIG_DEV";
        has_reserved_lkey: bool = mlx4 0x94[10] as "BMME_FLAG_RESERVED_LKEY";
        /// The L_Key with which a privileged QP's segments hold bus addresses.
        reserved_lkey: u32 = at 0x98;
        /// DIAG_RPRT takes a port's number.
        errors_by_port: bool = mlx4 0x9c[17] as "FLAG2_DIAG_PER_PORT";
        /// INIT_HCA takes the driver's name.
        takes_driver_name: bool = mlx4 0x9c[8] as "FLAG2_DRIVER_VERSION_TO_FW";
        /// INIT_HCA can ask for an event about each bad cable.
        cable_events: bool = mlx4 0x9c[7] as "FLAG2_RECOVERABLE_ERROR_EVENT";
        /// ICM and the firmware's area must lie in memory on the card.
        needs_attached_memory: bool = mthca 0x9c[0] as "lam_required";
        /// The most ICM that the card can address.
        max_icm_bytes: u64 = at 0xa0 as "max_icm_sz";
        /// The firmware has MAD_DEMUX.
        mad_demux: bool = mlx4 0xb0[0] as "FLAG2_MAD_DEMUX";
        /// A process may map the clock.
        user_clock: bool = mlx4 0xc0[23] as "map_clock_to_user";
        /// Where the register BAR has the firmware's record of its health, or 0.
        health_buffer: u32 = mlx4 0xe4 as "health_buffer_addrs";
        offloads: Offloads = mlx4 0x00;
        ethernet: EthernetFeatures = mlx4 0x00;
    }
}

impl DeviceLimits {
    /// How many UAR pages the card has.
    pub fn uar_pages(&self) -> u32 {
        const PAGES_PER_MIB: u32 = 256;
        // No card has 64 GiB of them; the cap keeps a wild answer from overflowing.
        PAGES_PER_MIB << self.log_uar_mib.min(16)
    }
}
