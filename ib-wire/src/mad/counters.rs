//! Port counters. They stop at their highest value, and count data in 4-byte words.

use zerocopy::big_endian::{U16, U32, U64};

use super::class;

attributes! {
    class::PERFORMANCE;

    /// The counters that every port has.
    PortCounters = 0x12 {
        reserved: u8,
        /// Which port; [`PortCounters::ALL_PORTS`] sums them.
        pub port: u8,
        /// Which counters a Set clears: a bit each, from `symbol_errors` to `received_packets`.
        pub select: U16,
        /// Symbols that arrived damaged.
        pub symbol_errors: U16,
        /// Times that the link retrained and stayed up.
        pub link_recoveries: u8,
        /// Times that it went down.
        pub link_downs: u8,
        /// Packets that arrived with an error.
        pub receive_errors: U16,
        /// Packets that arrived marked as bad.
        pub remote_physical_errors: U16,
        /// Packets that a switch had no way to forward.
        pub relay_errors: U16,
        /// Packets not sent, as the port was down or congested.
        pub send_discards: U16,
        /// Packets not sent for their partition.
        pub send_constraint_errors: u8,
        /// Packets not received for their partition.
        pub receive_constraint_errors: u8,
        /// Bit 0 has a Set clear `send_wait`.
        pub more_select: u8,
        integrity_and_overruns: u8,
        /// MADs that QP1 had no room for.
        pub qp1_dropped: U16,
        /// SMPs that there was no room for.
        pub vl15_dropped: U16,
        /// Words sent.
        pub sent_words: U32,
        /// Words received.
        pub received_words: U32,
        /// Packets sent.
        pub sent_packets: U32,
        /// Packets received.
        pub received_packets: U32,
        /// Ticks in which the port had data and sent none.
        pub send_wait: U32,
    }

    /// The traffic counters, in 64 bits.
    PortCountersExtended = 0x1d {
        reserved: u8,
        /// Which port.
        pub port: u8,
        /// Which counters a Set clears: a bit each, in the order of the fields.
        pub select: U16,
        more_select: U32,
        /// Words sent.
        pub sent_words: U64,
        /// Words received.
        pub received_words: U64,
        /// Packets sent.
        pub sent_packets: U64,
        /// Packets received.
        pub received_packets: U64,
        /// Unicast packets sent.
        pub sent_unicast: U64,
        /// Unicast packets received.
        pub received_unicast: U64,
        /// Multicast packets sent.
        pub sent_multicast: U64,
        /// Multicast packets received.
        pub received_multicast: U64,
    }
}

impl PortCounters {
    /// The `port` that stands for all of a node's.
    pub const ALL_PORTS: u8 = 0xff;

    narrow_fields! {
        /// Times that physical errors passed their threshold. Bit 9 of `select`.
        integrity_errors, set_integrity_errors: integrity_and_overruns[7:4];
        /// Times that overruns passed theirs. Bit 10 of `select`; `vl15_dropped` has bit 11.
        overruns, set_overruns: integrity_and_overruns[3:0];
    }
}
