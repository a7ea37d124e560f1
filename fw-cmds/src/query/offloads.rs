//! What an mlx4 card can do besides InfiniBand's transports. These fields are spread over the
//! answer to QUERY_DEV_LIM, so their offsets count from its start.

layouts! {
    /// Help with IP and Fibre Channel traffic. A `log_` field is the base-2 logarithm of a count.
    pub struct Offloads(0x100) {
        /// Bytes in a send that the card cuts into segments, or 0 if it cuts none.
        log_lso_bytes: u8 = at 0x2c[20:16] as "max_gso_sz";
        rss_xor: bool = at 0x2c[13] as "FLAG2_RSS_XOR";
        rss_toeplitz: bool = at 0x2c[12] as "FLAG2_RSS_TOP";
        /// Entries in an RSS table, or 0 if it has no RSS.
        log_rss_entries: u8 = at 0x2c[11:8] as "max_rss_tbl_sz";
        /// RSS can hash IP fragments.
        rss_fragments: bool = at 0x40[20] as "DEV_CAP_FLAG_RSS_IP_FRAG";
        /// RSS can hash UDP ports.
        rss_udp: bool = at 0x40[8] as "DEV_CAP_FLAG_UDP_RSS";
        /// The headers of a send that it cuts can pass 64 bytes.
        long_lso_headers: bool = at 0x44[15] as "DEV_CAP_FLAG_BLH";
        /// Fibre Channel over Ethernet.
        fcoe: bool = at 0x44[11];
        /// Fibre Channel over InfiniBand.
        fcoib: bool = at 0x44[5];
        /// The upper bits of the first QP of Fibre Channel's exchanges.
        exchange_qps: u8 = at 0x58[31:24];
        /// The upper bits of the first UD QP of Fibre Channel's commands.
        fcp_qps: u16 = at 0x58[23:8];
        /// The upper bits of the first region of its exchanges.
        exchange_mpts: u8 = at 0x58[7:1];
        /// Flow steering takes IPoIB packets too.
        steers_ipoib: bool = at 0x74[31] as "FLAG2_DMFS_IPOIB";
        /// The firmware can manage the steering of flows.
        flow_steering: bool = at 0x74[15] as "FLAG2_FS_EN";
        /// A flow can copy all unicast or all multicast traffic.
        sniffers: bool = at 0x74[13] as "FLAG2_DMFS_UC_MC_SNIFFER";
        /// QPs in a range that unicast flows are steered to.
        log_steered_qps: u8 = at 0x74[12:8] as "fs_log_max_ucast_qp_range_size";
        /// QPs in one steering entry.
        qps_per_flow: u8 = at 0x74[7:0] as "fs_max_num_qp_per_entry";
        /// Its offloads reach into VXLAN packets.
        vxlan: bool = at 0x9c[11] as "FLAG2_VXLAN_OFFLOADS";
        /// The first of the QPs that flows are steered to fastest.
        first_fast_qp: u32 = at 0xa8[23:0] as "dmfs_high_rate_qpn_base";
        /// How many those are.
        fast_qps: u32 = at 0xac[23:0] as "dmfs_high_rate_qpn_range";
        /// How many rates QPs can be limited to.
        rate_limits: u16 = at 0xcc[31:16] as "num_rates";
        /// The unit of `highest_rate`: 1 for kb/s, 2 for Mb/s and 3 for Gb/s.
        highest_rate_unit: u8 = at 0xd0[31:30] as "max_unit";
        highest_rate: u16 = at 0xd0[27:16] as "max_val";
        lowest_rate_unit: u8 = at 0xd0[15:14] as "min_unit";
        lowest_rate: u16 = at 0xd0[11:0] as "min_val";
    }

    /// What its ports can do as Ethernet ports.
    pub struct EthernetFeatures(0x100) {
        jumbo_frames: bool = at 0x34[30];
        ten_gigabit: bool = at 0x34[29];
        /// A bit for each Ethernet port.
        ports: u8 = at 0x34[24:21];
        /// log2 of the entries in the table of EtherTypes.
        log_ethertypes: u8 = at 0x38[11:8];
        /// Traffic classes can be scheduled.
        scheduling: bool = at 0x40[21] as "DEV_CAP_FLAG_SET_ETH_SCHED";
        /// A bit for each port that can wake the host.
        wakes_host: u8 = at 0x40[6:5] as "wol_port";
        /// A frame's FCS can be passed to the host.
        keeps_fcs: bool = at 0x40[2] as "DEV_CAP_FLAG_FCS_KEEP";
        unicast_loopback: bool = at 0x40[0] as "DEV_CAP_FLAG_UC_LOOPBACK";
        roce: bool = at 0x44[30] as "DEV_CAP_FLAG_IBOE";
        /// The firmware can be told of a MAC address that the user chose.
        user_mac: bool = at 0x5c[26] as "FLAG2_USER_MAC_EN";
        /// A QP can have a service VLAN.
        service_vlans: bool = at 0x5c[16] as "FLAG2_SVLAN_BY_QP";
        /// Ports count pauses.
        flow_control_counters: bool = at 0x70[28] as "FLAG2_FLOWSTATS_EN";
        /// A QP can be kept from tagged or untagged frames.
        vlan_control: bool = at 0x70[26] as "FLAG2_VLAN_CONTROL";
        /// A QP can be kept to its own source MAC address.
        forced_source: bool = at 0x70[20] as "FLAG2_FSM";
        /// A QP can be spared the multicast frames that it sent.
        loopback_check: bool = at 0x70[19] as "FLAG2_LB_SRC_CHK";
        /// UPDATE_QP can change that.
        updates_loopback_check: bool = at 0x70[18] as "FLAG2_UPDATE_QP_SRC_CHECK_LB";
        /// The host can choose a link's modes.
        protocol_control: bool = at 0x78[13] as "FLAG2_ETH_PROT_CTRL";
        /// Each virtual function can have a share of a port.
        function_qos: bool = at 0x78[12] as "FLAG2_QOS_VPP";
        /// Quantised congestion notification.
        qcn: bool = at 0x78[0] as "FLAG2_QCN";
        /// Frames with a wrong FCS can be let in.
        ignores_fcs: bool = at 0x94[26] as "FLAG2_IGNORE_FCS";
        /// Each port's traffic can be moved to the other, for bonding.
        port_remapping: bool = at 0x94[24] as "BMME_FLAG_PORT_REMAP";
        /// RoCE v2 beside v1.
        roce_v2: bool = at 0x94[19] as "BMME_FLAG_ROCE_V1_V2";
        /// A WQE can ask for an 802.1ad tag.
        inserts_service_tags: bool = at 0x94[15] as "FLAG2_PHV_EN";
        /// Its parser can pass over an outer tag.
        skips_outer_vlan: bool = at 0x94[14] as "FLAG2_SKIP_OUTER_VLAN";
        /// The firmware gives virtual functions their MAC addresses.
        reassigns_macs: bool = at 0x9c[22] as "FLAG2_REASSIGN_MAC_EN";
        /// Enhanced transmission selection.
        ets: bool = at 0x9c[13] as "FLAG2_ETS_CFG";
        /// It reports a backplane's auto-negotiation.
        backplane_negotiation: bool = at 0x9c[0] as "FLAG2_ETH_BACKPL_AN_REP";
    }
}
