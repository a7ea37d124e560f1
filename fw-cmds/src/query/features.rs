//! The card's capability bits.

layouts! {
    /// The capability bits of [`DeviceLimits`](super::DeviceLimits).
    pub struct Features(0x08) {
        /// CQEs can be 64 bytes.
        wide_cqes: bool = mlx4 0x00[30] as "DEV_CAP_FLAG_64B_CQE";
        /// EQEs can be 64 bytes.
        wide_eqes: bool = mlx4 0x00[29] as "DEV_CAP_FLAG_64B_EQE";
        /// What the SM sets on a port raises a port management event.
        port_management_events: bool = mlx4 0x00[27] as "DEV_CAP_FLAG_PORT_MNG_CHG_EV";
        /// SENSE_PORT may be used.
        senses_ports: bool = mlx4 0x00[23] as "DEV_CAP_FLAG_SENSE_SUPPORT";
        /// QPs' traffic can be counted.
        counters: bool = mlx4 0x00[16] as "DEV_CAP_FLAG_COUNTERS";
        /// B0 steering of multicast: a group's entry also names its protocol.
        multicast_steering: bool = mlx4 0x00[10] as "DEV_CAP_FLAG_VEP_MC_STEER";
        /// B0 steering of unicast Ethernet. Linux uses neither kind without the other.
        unicast_steering: bool = mlx4 0x00[9] as "DEV_CAP_FLAG_VEP_UC_STEER";
        router: bool = at 0x04[25];
        demand_paging: bool = at 0x04[24];
        /// A port's type can be sensed, and the two ports' types can differ.
        dual_protocol: bool = mlx4 0x04[12] as "DEV_CAP_FLAG_DPDP";
        /// Multicast on UD QPs.
        multicast: bool = at 0x04[21] as "DEV_CAP_FLAG_UD_MCAST";
        /// The port in an address vector is checked against the QP's.
        checks_address_port: bool = at 0x04[20] as "DEV_CAP_FLAG_UD_AV_PORT";
        raw_multicast: bool = at 0x04[19] as "DEV_CAP_FLAG_RAW_MCAST";
        atomics: bool = at 0x04[18] as "DEV_CAP_FLAG_ATOMIC";
        path_migration: bool = at 0x04[17] as "DEV_CAP_FLAG_APM";
        type_1_windows: bool = at 0x04[16] as "DEV_CAP_FLAG_MEM_WINDOW";
        raw_ipv6: bool = mthca 0x04[4], mlx4 0x04[14] as "DEV_LIM_FLAG_RAW_IPV6";
        raw_ethertype: bool = mthca 0x04[5], mlx4 0x04[13] as "DEV_LIM_FLAG_RAW_ETHER";
        /// A domain's upper bits can name a virtual machine.
        virtual_machines: bool = mlx4 0x04[10];
        counts_bad_qkeys: bool = at 0x04[9] as "DEV_CAP_FLAG_BAD_QKEY_CNTR";
        counts_bad_pkeys: bool = at 0x04[8] as "DEV_CAP_FLAG_BAD_PKEY_CNTR";
        /// It makes and checks the checksums of IPoIB packets.
        ipoib_checksums: bool = at 0x04[7] as "DEV_CAP_FLAG_IPOIB_CSUM";
        srq: bool = at 0x04[6] as "DEV_CAP_FLAG_SRQ";
        reliable_multicast: bool = mlx4 0x04[4];
        xrc: bool = mlx4 0x04[3] as "DEV_CAP_FLAG_XRC";
        rd: bool = mthca 0x04[3] as "DEV_LIM_FLAG_RD";
        ud: bool = at 0x04[2] as "DEV_CAP_FLAG_UD";
        uc: bool = at 0x04[1] as "DEV_CAP_FLAG_UC";
        rc: bool = at 0x04[0] as "DEV_CAP_FLAG_RC";
    }

    /// The capability bits of [`DeviceLimits`](super::DeviceLimits) that are about memory windows.
    pub struct WindowFeatures(0x04) as "bmme_flags" {
        type_2: bool = at 0x00[9] as "BMME_FLAG_TYPE_2_WIN";
        /// Send with invalidate.
        remote_invalidation: bool = at 0x00[7] as "BMME_FLAG_REMOTE_INV";
        /// A request can close a window of our own.
        local_invalidation: bool = at 0x00[6] as "BMME_FLAG_LOCAL_INV";
        /// A type 2 window checks the domain as well as the QP, which may be destroyed before it.
        type_2b: bool = at 0x00[1] as "BMME_FLAG_WIN_TYPE_2B";
    }

    /// The other capability bits of [`DeviceLimits`](super::DeviceLimits) that are about memory.
    pub struct MemoryFeatures(0x04) as "bmme_flags" {
        /// log2 of the bytes in the longest list of pages for a fast registration.
        log_buffer_list_bytes: u8 = mthca 0x00[13:8] as "max_pbl_sz";
        /// A request can register memory.
        fast_registration: bool = mlx4 0x00[11] as "BMME_FLAG_FAST_REG_WR";
        /// A local invalidation can wait for earlier requests.
        invalidation_fence: bool = at 0x00[5];
        /// Regions and windows can start at address 0.
        zero_based: bool = at 0x00[4];
        /// A region's blocks can have any size.
        block_lists: bool = at 0x00[3];
        /// A region's pages can differ in size.
        mixed_pages: bool = at 0x00[2];
        /// As [`WindowFeatures::type_2b`].
        type_2b: bool = mthca 0x00[1];
        /// InfiniBand's base memory management extensions.
        extensions: bool = at 0x00[0];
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
