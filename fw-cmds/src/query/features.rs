//! The card's capability bits.

layouts! {
    /// The capability bits of [`DeviceLimits`](super::DeviceLimits).
    pub struct Features(0x08) {
        /// CQEs can be 64 bytes.
        wide_cqes: bool = mlx4 0x00[30];
        /// EQEs can be 64 bytes.
        wide_eqes: bool = mlx4 0x00[29];
        /// What a subnet manager sets on a port raises a port management event.
        port_management_events: bool = mlx4 0x00[27];
        /// SENSE_PORT may be used.
        senses_ports: bool = mlx4 0x00[23];
        /// QPs' traffic can be counted.
        counters: bool = mlx4 0x00[16];
        /// B0 steering of multicast: a group's entry also names its protocol.
        multicast_steering: bool = mlx4 0x00[10];
        /// B0 steering of unicast Ethernet. Linux uses neither kind without the other.
        unicast_steering: bool = mlx4 0x00[9];
        /// It can act as a router.
        router: bool = at 0x04[25];
        /// Pages can be brought in on demand.
        demand_paging: bool = at 0x04[24];
        /// A port's type can be sensed, and the two ports' types can differ.
        dual_protocol: bool = mlx4 0x04[12];
        /// Multicast on UD QPs.
        multicast: bool = at 0x04[21];
        /// The port in an address vector is checked against the QP's.
        checks_address_port: bool = at 0x04[20];
        /// Multicast on raw QPs.
        raw_multicast: bool = at 0x04[19];
        /// Compare-and-swap and fetch-and-add.
        atomics: bool = at 0x04[18];
        /// Automatic path migration.
        path_migration: bool = at 0x04[17];
        /// Memory windows of type 1.
        type_1_windows: bool = at 0x04[16];
        /// Raw IPv6 datagrams.
        raw_ipv6: bool = mthca 0x04[4], mlx4 0x04[14];
        /// Raw datagrams with an EtherType.
        raw_ethertype: bool = mthca 0x04[5], mlx4 0x04[13];
        /// A domain's upper bits can name a virtual machine.
        virtual_machines: bool = mlx4 0x04[10];
        /// Ports count packets with a wrong Q_Key.
        counts_bad_qkeys: bool = at 0x04[9];
        /// Ports count packets with a wrong P_Key.
        counts_bad_pkeys: bool = at 0x04[8];
        /// It makes and checks the checksums of IPoIB packets.
        ipoib_checksums: bool = at 0x04[7];
        /// Shared receive queues.
        srq: bool = at 0x04[6];
        /// Reliable multicast.
        reliable_multicast: bool = mlx4 0x04[4];
        /// Extended reliable connections.
        xrc: bool = mlx4 0x04[3];
        /// Reliable datagrams.
        rd: bool = mthca 0x04[3];
        /// Unreliable datagrams.
        ud: bool = at 0x04[2];
        /// Unreliable connections.
        uc: bool = at 0x04[1];
        /// Reliable connections.
        rc: bool = at 0x04[0];
    }

    /// The capability bits of [`DeviceLimits`](super::DeviceLimits) that are about memory windows.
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

    /// The other capability bits of [`DeviceLimits`](super::DeviceLimits) that are about memory.
    pub struct MemoryFeatures(0x04) {
        /// log2 of the bytes in the longest list of pages for a fast registration.
        log_buffer_list_bytes: u8 = mthca 0x00[13:8];
        /// A request can register memory.
        fast_registration: bool = mlx4 0x00[11];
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
