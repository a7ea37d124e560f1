//! What the firmware says about itself and the card.

use core::fmt;

layouts! {
    /// The answer to QUERY_FW. mthca gives bus addresses, of which only the offset in the
    /// register BAR counts; mlx4 gives offsets.
    pub struct Firmware(0x100) {
        /// The pages of host memory that the firmware runs in.
        area_pages: u16 = at 0x00[31:16];
        /// Its version.
        version: Version = at 0x00;
        /// The revision of the command interface.
        interface_revision: u16 = mlx4 0x08[15:0];
        /// log2 of the commands that may be in flight.
        log_commands: u8 = at 0x0c[7:0];
        /// The register that lowers INTx.
        clear_interrupt: u64 = at 0x20;
        /// The buffer that the firmware fills when it dies.
        error_buffer: u64 = at 0x30;
        /// That buffer's words.
        error_buffer_words: u32 = at 0x38;
        /// Half the number of that buffer's BAR.
        error_buffer_bar_pair: u8 = mlx4 0x3c[31:30];
        /// The register that arms event queues.
        eq_arm: u64 = mthca 0x40;
        /// The registers that take event queues' consumer indexes.
        eq_consumers: u64 = mthca 0x48;
    }

    /// A firmware version.
    pub struct Version(0x08) {
        /// The first part.
        major: u16 = at 0x00[15:0];
        /// The second part.
        minor: u16 = at 0x04[15:0];
        /// The third part.
        patch: u16 = at 0x04[31:16];
    }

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
        /// Entries in one completion queue.
        log_cq_depth: u8 = at 0x18[23:16];
        /// CQs that belong to the firmware.
        log_reserved_cqs: u8 = at 0x18[11:8];
        /// CQs.
        log_cqs: u8 = at 0x18[4:0];
        /// Memory regions and windows.
        log_mpts: u8 = at 0x1c[21:16];
        /// EQs that belong to the firmware.
        log_reserved_eqs: u8 = at 0x1c[11:8];
        /// EQs.
        log_eqs: u8 = mthca 0x1c[2:0], mlx4 0x1c[3:0];
        /// Translation entries that belong to the firmware.
        log_reserved_mtts: u8 = at 0x20[31:28];
        /// Regions that belong to the firmware.
        log_reserved_mpts: u8 = at 0x20[11:8];
        /// EQs of all functions. If not zero, [`FunctionLimits`] replaces the other EQ limits.
        system_eqs: u16 = mlx4 0x24[11:0];
        /// Reads and atomics that one QP can have in flight.
        log_requester_depth: u8 = at 0x28[21:16];
        /// Reads and atomics that one QP can serve at once.
        log_responder_depth: u8 = at 0x28[5:0];
        /// The code of the longest that the card takes to acknowledge.
        ack_delay: u8 = at 0x34[20:16];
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
        /// Entries in a port's GID table.
        log_gids: u8 = mthca 0x38[3:0];
        /// A bit for each value of [`Route::rate`](crate::context::Route::rate) that the card takes.
        rates: u16 = at 0x3c[31:16];
        /// Entries in a port's P_Key table.
        log_pkeys: u8 = mthca 0x3c[3:0];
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
        /// Gather entries in a send request.
        send_segments: u8 = at 0x50[23:16];
        /// Bytes in a send WQE.
        send_wqe_bytes: u16 = at 0x50[15:0];
        /// Scatter entries in a receive request.
        receive_segments: u8 = at 0x54[23:16];
        /// Bytes in a receive WQE.
        receive_wqe_bytes: u16 = at 0x54[15:0];
        /// PDs that belong to the firmware.
        reserved_pds: u8 = at 0x64[31:28];
        /// PDs.
        log_pds: u8 = at 0x64[21:16];
        /// XRC domains that belong to the firmware.
        reserved_xrc_domains: u8 = mlx4 0x64[15:12];
        /// Counters of QPs' traffic. The last one counts nothing.
        counters: u32 = mlx4 0x68;
        /// The host may mark a new CQ's entries empty itself, and so spare the firmware that.
        host_clears_cqs: bool = mlx4 0x70[23];
        /// A new SL-to-VL table raises a port management event.
        lane_map_events: bool = mlx4 0x78[29];
        /// Bytes of ICM for each read that a QP can serve. mthca's size is fixed.
        responder_entry_bytes: u16 = mlx4 0x80[31:16];
        /// Bytes of ICM in a QP's context.
        qp_entry_bytes: u16 = at 0x80[15:0];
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
        /// Whether `reserved_lkey` counts.
        has_reserved_lkey: bool = mlx4 0x94[10];
        /// The L_Key with which a privileged QP's segments hold bus addresses.
        reserved_lkey: u32 = mlx4 0x98;
        /// DIAG_RPRT takes a port's number.
        errors_by_port: bool = mlx4 0x9c[17];
        /// INIT_HCA takes the driver's name.
        takes_driver_name: bool = mlx4 0x9c[8];
        /// INIT_HCA can ask for an event about each bad cable.
        cable_events: bool = mlx4 0x9c[7];
        /// The most ICM that the card can address.
        max_icm_bytes: u64 = at 0xa0;
        /// The firmware has MAD_DEMUX.
        mad_demux: bool = mlx4 0xb0[0];
    }

    /// The capability bits of [`DeviceLimits`].
    pub struct Features(0x08) {
        /// CQEs can be 64 bytes.
        wide_cqes: bool = mlx4 0x00[30];
        /// EQEs can be 64 bytes.
        wide_eqes: bool = mlx4 0x00[29];
        /// What a subnet manager sets on a port raises a port management event.
        port_management_events: bool = mlx4 0x00[27];
        /// QPs' traffic can be counted.
        counters: bool = mlx4 0x00[16];
        /// B0 steering of multicast: a group's entry also names its protocol.
        multicast_steering: bool = mlx4 0x00[10];
        /// B0 steering of unicast Ethernet. Linux uses neither kind without the other.
        unicast_steering: bool = mlx4 0x00[9];
        /// A port's type can be sensed, and the two ports' types can differ.
        dual_protocol: bool = mlx4 0x04[12];
        /// Multicast on UD QPs.
        multicast: bool = at 0x04[21];
        /// The port in an address vector is checked against the QP's.
        checks_address_port: bool = at 0x04[20];
        /// Compare-and-swap and fetch-and-add.
        atomics: bool = at 0x04[18];
        /// Ports count packets with a wrong Q_Key.
        counts_bad_qkeys: bool = at 0x04[9];
        /// Ports count packets with a wrong P_Key.
        counts_bad_pkeys: bool = at 0x04[8];
        /// Shared receive queues.
        srq: bool = at 0x04[6];
        /// Unreliable datagrams.
        ud: bool = at 0x04[2];
        /// Unreliable connections.
        uc: bool = at 0x04[1];
        /// Reliable connections.
        rc: bool = at 0x04[0];
    }

    /// The capability bits of [`DeviceLimits`] that are about memory windows.
    pub struct WindowFeatures(0x04) {
        /// Windows of type 2.
        type_2: bool = at 0x00[9];
        /// A send can close a window of the peer's.
        remote_invalidation: bool = at 0x00[7];
        /// A request can close a window of our own.
        local_invalidation: bool = at 0x00[6];
        /// A type 2 window checks the domain as well as the QP, which may be destroyed before it.
        type_2b: bool = at 0x00[1];
    }

    /// The answer to QUERY_FUNC.
    pub struct FunctionLimits(0x100) {
        /// EQs that this function must leave alone.
        reserved_eqs: u16 = at 0x04[31:16];
        /// Its EQs, those included.
        eqs: u16 = at 0x04[15:0];
        /// UAR pages that it must leave alone.
        reserved_uars: u8 = at 0x08[3:0];
    }

    /// The answer to QUERY_ADAPTER.
    pub struct Adapter(0x100) {
        /// The card's bit in the register that lowers INTx.
        interrupt_bit: u8 = at 0x10[31:24];
        /// The board's name, with each word reversed: see [`Adapter::reverse_words`].
        board_id: [u8; 16] = at 0xf0;
    }
}

impl Version {
    /// The version `major.minor.patch`.
    pub const fn new(major: u16, minor: u16, patch: u16) -> Self {
        Self {
            major,
            minor,
            patch,
            _more: (),
        }
    }

    /// Whether this version came before `other`.
    pub fn is_older_than(self, other: Self) -> bool {
        (self.major, self.minor, self.patch) < (other.major, other.minor, other.patch)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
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

impl WindowFeatures {
    /// Everything.
    pub const ALL: Self = Self {
        type_2: true,
        remote_invalidation: true,
        local_invalidation: true,
        type_2b: true,
        _more: (),
    };
}

impl Adapter {
    /// Turns a board id's text into the firmware's form, or back.
    pub fn reverse_words(mut id: [u8; 16]) -> [u8; 16] {
        id.chunks_exact_mut(4).for_each(<[u8]>::reverse);
        id
    }
}
