//! What an mlx4 card can do besides InfiniBand's transports. These fields are spread over the
//! answer to QUERY_DEV_LIM, so their offsets count from its start.

layouts! {
    /// Help with IP and Fibre Channel traffic. A `log_` field is the base-2 logarithm of a count.
    pub struct Offloads(0x100) {
        /// Bytes in a send that the card cuts into segments, or 0 if it cuts none.
        log_lso_bytes: u8 = at 0x2c[20:16];
        /// RSS can hash by XOR.
        rss_xor: bool = at 0x2c[13];
        /// RSS can use the Toeplitz hash.
        rss_toeplitz: bool = at 0x2c[12];
        /// Entries in an RSS table, or 0 if it has no RSS.
        log_rss_entries: u8 = at 0x2c[11:8];
        /// RSS can hash IP fragments.
        rss_fragments: bool = at 0x40[20];
        /// RSS can hash UDP ports.
        rss_udp: bool = at 0x40[8];
        /// The headers of a send that it cuts can pass 64 bytes.
        long_lso_headers: bool = at 0x44[15];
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
        steers_ipoib: bool = at 0x74[31];
        /// The firmware can manage the steering of flows.
        flow_steering: bool = at 0x74[15];
        /// A flow can copy all unicast or all multicast traffic.
        sniffers: bool = at 0x74[13];
        /// QPs in a range that unicast flows are steered to.
        log_steered_qps: u8 = at 0x74[12:8];
        /// QPs in one steering entry.
        qps_per_flow: u8 = at 0x74[7:0];
        /// Its offloads reach into VXLAN packets.
        vxlan: bool = at 0x9c[11];
        /// The first of the QPs that flows are steered to fastest.
        first_fast_qp: u32 = at 0xa8[23:0];
        /// How many those are.
        fast_qps: u32 = at 0xac[23:0];
        /// How many rates QPs can be limited to.
        rate_limits: u16 = at 0xcc[31:16];
        /// The unit of `highest_rate`: 1 for kb/s, 2 for Mb/s and 3 for Gb/s.
        highest_rate_unit: u8 = at 0xd0[31:30];
        /// The highest of those rates.
        highest_rate: u16 = at 0xd0[27:16];
        /// The unit of `lowest_rate`.
        lowest_rate_unit: u8 = at 0xd0[15:14];
        /// The lowest.
        lowest_rate: u16 = at 0xd0[11:0];
    }

    /// What its ports can do as Ethernet ports.
    pub struct EthernetFeatures(0x100) {
        /// Jumbo frames.
        jumbo_frames: bool = at 0x34[30];
        /// 10 Gb/s.
        ten_gigabit: bool = at 0x34[29];
        /// A bit for each port that is one.
        ports: u8 = at 0x34[24:21];
        /// log2 of the entries in the table of EtherTypes.
        log_ethertypes: u8 = at 0x38[11:8];
        /// Traffic classes can be scheduled.
        scheduling: bool = at 0x40[21];
        /// A bit for each port that can wake the host.
        wakes_host: u8 = at 0x40[6:5];
        /// A frame's FCS can be passed to the host.
        keeps_fcs: bool = at 0x40[2];
        /// Unicast frames can be looped back.
        unicast_loopback: bool = at 0x40[0];
        /// RoCE.
        roce: bool = at 0x44[30];
        /// The firmware can be told of a MAC address that the user chose.
        user_mac: bool = at 0x5c[26];
        /// A QP can have a service VLAN.
        service_vlans: bool = at 0x5c[16];
        /// Ports count pauses.
        flow_control_counters: bool = at 0x70[28];
        /// A QP can be kept from tagged or untagged frames.
        vlan_control: bool = at 0x70[26];
        /// A QP can be kept to its own source MAC address.
        forced_source: bool = at 0x70[20];
        /// A QP can be spared the multicast frames that it sent.
        loopback_check: bool = at 0x70[19];
        /// UPDATE_QP can change that.
        updates_loopback_check: bool = at 0x70[18];
        /// The host can choose a link's modes.
        protocol_control: bool = at 0x78[13];
        /// Each virtual function can have a share of a port.
        function_qos: bool = at 0x78[12];
        /// Quantised congestion notification.
        qcn: bool = at 0x78[0];
        /// Frames with a wrong FCS can be let in.
        ignores_fcs: bool = at 0x94[26];
        /// Each port's traffic can be moved to the other, for bonding.
        port_remapping: bool = at 0x94[24];
        /// RoCE v2 beside v1.
        roce_v2: bool = at 0x94[19];
        /// A WQE can ask for an 802.1ad tag.
        inserts_service_tags: bool = at 0x94[15];
        /// Its parser can pass over an outer tag.
        skips_outer_vlan: bool = at 0x94[14];
        /// The firmware gives virtual functions their MAC addresses.
        reassigns_macs: bool = at 0x9c[22];
        /// Enhanced transmission selection.
        ets: bool = at 0x9c[13];
        /// It reports a backplane's auto-negotiation.
        backplane_negotiation: bool = at 0x9c[0];
    }
}
