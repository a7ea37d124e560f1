//! The headers of the subnet administrator (SA) and of RMPP, which carries its tables in segments.

use zerocopy::big_endian::{U16, U32, U64};

use super::{Attribute, Mad, class};

/// The bytes of records in one MAD.
pub const DATA_BYTES: usize = class::room(class::SA);
/// The bytes of each segment that RMPP counts as payload, though they are the SA's header.
pub const HEADER_BYTES: usize = 20;

/// The SA's own statuses.
pub mod status {
    statuses! {
        NO_RESOURCES = 0x0100, "it has run out of resources";
        INVALID_REQUEST = 0x0200, "the request is invalid";
        NO_RECORDS = 0x0300, "it has no such record";
        TOO_MANY_RECORDS = 0x0400, "more than one record matches";
        INVALID_GID = 0x0500, "a GID is not valid on this subnet";
        TOO_FEW_COMPONENTS = 0x0600, "the request names too few components";
        DENIED = 0x0700, "the request is denied";
        _ => crate::mad::status::meaning
    }
}

layouts! {
    /// The header of the reliable multi-packet protocol. All zero in a lone MAD.
    Rmpp {
        /// [`Rmpp::VERSION`].
        pub version: u8,
        /// [`Rmpp::DATA`] or [`Rmpp::ACK`]; any other ends the transfer.
        pub kind: u8 as "rmpp_type",
        time_and_flags: u8,
        /// Why a transfer is stopped or aborted.
        pub status: u8,
        /// This segment, or the last one acknowledged, counting from 1.
        pub segment: U32 as "seg_num",
        /// In the first segment the payload of all, and in the last its own. In an ACK, the last
        /// segment that may be sent.
        pub length_or_window: U32 as "paylen_newwin",
    }

    /// The body of a MAD to or from the SA.
    #[doc(alias = "ib_sa_mad")]
    SaFields {
        /// Its place in a table.
        pub rmpp: Rmpp,
        /// The SM_Key, by which an asker is trusted.
        pub sm_key: U64,
        /// From one record to the next, in units of 8 bytes.
        pub stride: U16 as "attr_offset",
        reserved: U16,
        /// The component mask, which says which of the record's fields count: its `BY_` constants.
        pub mask: U64 as "comp_mask",
        data: [u8; DATA_BYTES],
    }
}

impl Rmpp {
    /// The only version.
    pub const VERSION: u8 = 1;
    /// The `kind` of a segment.
    pub const DATA: u8 = 1;
    /// The `kind` that acknowledges segments, and opens the window.
    pub const ACK: u8 = 2;
    /// The `response_time` that promises nothing.
    pub const NO_RESPONSE_TIME: u8 = 0x1f;

    bit_fields! {
        /// The sender answers within 4.096 µs times two to this power.
        response_time, set_response_time: u8 = time_and_flags[7:3] as "rmpp_rtime_flags";
        /// Whether this is the last segment.
        is_last, set_last: bool = time_and_flags[2];
        /// Whether this is the first.
        is_first, set_first: bool = time_and_flags[1];
        /// Whether the MAD is part of a transfer at all.
        is_active, set_active: bool = time_and_flags[0];
    }
}

impl SaFields {
    const STRIDE_UNIT: usize = 8;

    /// The bytes from one record to the next.
    pub fn record_bytes(&self) -> usize {
        usize::from(self.stride.get()) * Self::STRIDE_UNIT
    }

    /// Sets the stride for records of `bytes`, and returns [`Self::record_bytes`].
    pub fn set_record_bytes(&mut self, bytes: usize) -> usize {
        self.stride.set(bytes.div_ceil(Self::STRIDE_UNIT) as u16);
        self.record_bytes()
    }
}

impl Mad {
    /// A request to the SA about the fields of `record` that `mask` names.
    pub fn query<A: Attribute>(method: u8, mask: u64, record: &A) -> Self {
        let mut mad = Self::new(class::SA, method, A::ID, 0).carrying(record);
        mad.sa_mut().mask.set(mask);
        mad
    }

    /// The body, as the SA's class has it.
    pub fn sa(&self) -> &SaFields {
        self.view()
    }

    /// [`Self::sa`], to write.
    pub fn sa_mut(&mut self) -> &mut SaFields {
        self.view_mut()
    }
}
