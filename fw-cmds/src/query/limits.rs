//! The card's limits.

use super::{EthernetFeatures, Features, MemoryFeatures, Offloads, WindowFeatures};

layouts! {
    /// The answer to QUERY_DEV_LIM. A `log_` field is the base-2 logarithm of a count.
    pub struct DeviceLimits(0x100) {
        /// Requests in one shared receive queue.
        log_srq_depth: u8 = at 0x10[31:24];
        /// Requests in one work queue.
        log_qp_depth: u8 = at 0x10[23:16];
        /// QPs that belong to the firmware.
        log_reserved_qps: u8 = at 0x10[11:8];
        /// QPs.
        log_qps: u8 = at 0x10[4:0];
        /// SRQs that belong to the firmware.
        log_reserved_srqs: u8 = at 0x14[31:28];
        /// SRQs.
        log_srqs: u8 = at 0x14[20:16];
        /// End-to-end contexts, of reliable datagrams, that belong to the firmware.
        log_reserved_eecs: u8 = mthca 0x14[11:8];
        /// End-to-end contexts.
        log_eecs: u8 = mthca 0x14[4:0];
        /// Schedule queues that belong to the firmware.
        reserved_schedule_queues: u8 = mlx4 0x14[13:8];
        /// Schedule queues.
        log_schedule_queues: u8 = mlx4 0x14[3:0];
        /// Entries in one completion queue.
        log_cq_depth: u8 = at 0x18[23:16];
        /// CQs that belong to the firmware.
        log_reserved_cqs: u8 = at 0x18[11:8];
        /// CQs.
        log_cqs: u8 = at 0x18[4:0];
        /// Entries in one event queue.
        log_eq_depth: u8 = at 0x1c[31:24];
        /// Memory regions and windows.
        log_mpts: u8 = at 0x1c[21:16];
        /// EQs that belong to the firmware. Early mlx4 firmware leaves it 0.
        reserved_eqs: u8 = mthca 0x1c[11:8], mlx4 0x18[31:24];
        /// The same, as all mlx4 firmware gives it.
        log_reserved_eqs: u8 = mlx4 0x1c[11:8];
        /// EQs.
        log_eqs: u8 = mthca 0x1c[2:0], mlx4 0x1c[3:0];
        /// Translation entries that belong to the firmware.
        log_reserved_mtts: u8 = at 0x20[31:28];
        /// Bytes in one region or window.
        log_region_bytes: u8 = mthca 0x20[23:16], mlx4 0x20[22:16];
        /// Regions that belong to the firmware.
        log_reserved_mpts: u8 = at 0x20[11:8];
        /// Translation entries.
        log_mtts: u8 = at 0x20[5:0];
        /// EQs of all functions. If not zero, [`FunctionLimits`](super::FunctionLimits)
        /// replaces the other EQ limits for a host that asks for them in INIT_HCA.
        system_eqs: u16 = mlx4 0x24[11:0];
        /// Reads and atomics that one QP can have in flight.
        log_requester_depth: u8 = at 0x28[21:16];
        /// Reads and atomics that one QP can serve at once.
        log_responder_depth: u8 = at 0x28[5:0];
        /// Entries for reads and atomics being served that belong to the firmware.
        log_reserved_responder_entries: u8 = mthca 0x2c[31:28];
        /// Reads and atomics that all QPs together can serve at once.
        log_responder_entries: u8 = at 0x2c[5:0];
        /// An SRQ's depth can be changed.
        resizes_srqs: bool = at 0x30[0];
        /// A port's LED can be made to blink.
        beacon: bool = mlx4 0x34[31];
        /// The code of the longest that the card takes to acknowledge.
        ack_delay: u8 = at 0x34[20:16];
        /// Physical PCI functions.
        functions: u8 = mlx4 0x34[15:8];
        /// The code of the largest MTU.
        max_mtu: u8 = mthca 0x34[15:12];
        /// The link widths possible.
        widths: u8 = mthca 0x34[11:8];
        /// The data lanes of a port.
        lanes: u8 = mthca 0x34[7:4];
        /// Ports.
        ports: u8 = at 0x34[3:0];
        /// Bytes in one message. mthca's limit is fixed.
        log_message_bytes: u8 = mlx4 0x38[28:24];
        /// Pages in the smallest buffer that drains a lossless lane.
        log_drain_pages: u8 = mlx4 0x38[23:16];
        /// Entries in a port's GID table. On mlx4, QUERY_PORT has replaced this.
        log_gids: u8 = at 0x38[3:0];
        /// A bit for each value of [`Route::rate`](crate::context::Route::rate) that the card takes.
        rates: u16 = at 0x3c[31:16];
        /// CQEs can carry the time.
        timestamps: bool = mlx4 0x3c[15];
        /// Entries in a port's P_Key table. On mlx4, QUERY_PORT has replaced this.
        log_pkeys: u8 = at 0x3c[3:0];
        /// What the card can do.
        features: Features = at 0x40;
        /// UAR pages that belong to the firmware.
        reserved_uars: u8 = at 0x48[31:28];
        /// MiB of UAR pages.
        log_uar_mib: u8 = at 0x48[21:16];
        /// Bytes in the smallest translated page.
        log_min_page_bytes: u8 = at 0x48[7:0];
        /// Whether a page of BlueFlame registers per UAR follows the UAR pages.
        blueflame: bool = mlx4 0x4c[31];
        /// Bytes in a BlueFlame register, both halves.
        log_blueflame_bytes: u8 = mlx4 0x4c[20:16];
        /// BlueFlame registers in a page. Early firmware gives the count itself.
        log_blueflame_registers: u8 = mlx4 0x4c[13:8];
        /// Pages of BlueFlame registers.
        log_blueflame_pages: u8 = mlx4 0x4c[5:0];
        /// Gather entries in a send request.
        send_segments: u8 = at 0x50[23:16];
        /// Bytes in a send WQE.
        send_wqe_bytes: u16 = at 0x50[15:0];
        /// Scatter entries in a receive request.
        receive_segments: u8 = at 0x54[23:16];
        /// Bytes in a receive WQE.
        receive_wqe_bytes: u16 = at 0x54[15:0];
        /// QPs in one multicast group.
        log_group_members: u8 = at 0x60[23:16];
        /// Entries of the multicast table that belong to the firmware.
        reserved_groups: u8 = at 0x60[11:8];
        /// Multicast groups.
        log_groups: u8 = at 0x60[7:0];
        /// PDs that belong to the firmware.
        reserved_pds: u8 = at 0x64[31:28];
        /// PDs.
        log_pds: u8 = at 0x64[21:16];
        /// XRC domains that belong to the firmware.
        reserved_xrc_domains: u8 = mlx4 0x64[15:12];
        /// XRC domains.
        log_xrc_domains: u8 = mlx4 0x64[4:0];
        /// Domains of reliable datagrams that belong to the firmware.
        reserved_rd_domains: u8 = mthca 0x64[15:12];
        /// Domains of reliable datagrams.
        log_rd_domains: u8 = mthca 0x64[5:0];
        /// Counters of QPs' traffic. The last one counts nothing.
        counters: u32 = mlx4 0x68;
        /// The host may mark a new CQ's entries empty itself, and so spare the firmware that.
        host_clears_cqs: bool = mlx4 0x70[23];
        /// It can have 80 virtual functions.
        many_functions: bool = mlx4 0x70[21];
        /// The firmware has UPDATE_QP.
        updates_qps: bool = mlx4 0x70[16];
        /// A new SL-to-VL table raises a port management event.
        lane_map_events: bool = mlx4 0x78[29];
        /// EQEs can be a cache line apart.
        eqe_stride: bool = mlx4 0x78[15];
        /// CQEs can be a cache line apart.
        cqe_stride: bool = mlx4 0x78[14];
        /// Bytes of ICM in an end-to-end context.
        eec_entry_bytes: u16 = mthca 0x80[31:16];
        /// Bytes of ICM for each read that a QP can serve. mthca's size is fixed.
        responder_entry_bytes: u16 = mlx4 0x80[31:16];
        /// Bytes of ICM in a QP's context.
        qp_entry_bytes: u16 = at 0x80[15:0];
        /// Bytes of ICM in an end-to-end context's extension.
        eec_extension_entry_bytes: u16 = mthca 0x84[31:16];
        /// Bytes of ICM in a QP's auxiliary context.
        qp_auxiliary_entry_bytes: u16 = mlx4 0x84[31:16];
        /// Bytes of ICM in a QP's extended (mthca) or alternate-path (mlx4) context.
        qp_extension_entry_bytes: u16 = at 0x84[15:0];
        /// Bytes of ICM in an EQ's context.
        eq_entry_bytes: u16 = at 0x88[31:16];
        /// Bytes of ICM in a CQ's context.
        cq_entry_bytes: u16 = at 0x88[15:0];
        /// Bytes of ICM in an SRQ's context.
        srq_entry_bytes: u16 = at 0x8c[31:16];
        /// Bytes of ICM in a UAR's scratch entry.
        uar_entry_bytes: u16 = mthca 0x8c[15:0];
        /// Bytes of ICM in a queue's control MPT entry.
        control_mpt_entry_bytes: u16 = mlx4 0x8c[15:0];
        /// Bytes of ICM in a translation entry.
        mtt_entry_bytes: u16 = at 0x90[31:16];
        /// Bytes of ICM in a region's entry.
        mpt_entry_bytes: u16 = at 0x90[15:0];
        /// What it can do with memory windows.
        windows: WindowFeatures = mlx4 0x94;
        /// What else it can do with memory.
        memory: MemoryFeatures = at 0x94;
        /// The firmware has CONFIG_DEV.
        configurable: bool = mlx4 0x94[29];
        /// Whether `reserved_lkey` counts.
        has_reserved_lkey: bool = mlx4 0x94[10];
        /// The L_Key with which a privileged QP's segments hold bus addresses.
        reserved_lkey: u32 = at 0x98;
        /// DIAG_RPRT takes a port's number.
        errors_by_port: bool = mlx4 0x9c[17];
        /// INIT_HCA takes the driver's name.
        takes_driver_name: bool = mlx4 0x9c[8];
        /// INIT_HCA can ask for an event about each bad cable.
        cable_events: bool = mlx4 0x9c[7];
        /// ICM and the firmware's area must lie in memory on the card.
        needs_attached_memory: bool = mthca 0x9c[0];
        /// The most ICM that the card can address.
        max_icm_bytes: u64 = at 0xa0;
        /// The firmware has MAD_DEMUX.
        mad_demux: bool = mlx4 0xb0[0];
        /// A process may map the clock.
        user_clock: bool = mlx4 0xc0[23];
        /// Where the register BAR has the firmware's record of its health, or 0.
        health_buffer: u32 = mlx4 0xe4;
        /// What it can do for IP and Fibre Channel traffic.
        offloads: Offloads = mlx4 0x00;
        /// What its ports can do as Ethernet ports.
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
