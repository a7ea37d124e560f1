//! The subnet administrator's header, with that of RMPP, which carries tables in segments.

use zerocopy::big_endian::{U16, U32, U64};

use super::{Attribute, Mad, class};

/// The bytes of records in one MAD.
pub const DATA_BYTES: usize = class::room(class::SA);
/// The bytes of each segment that RMPP counts as payload, though they are the SA's header.
pub const HEADER_BYTES: usize = 20;

/// The administrator's own refusals.
pub mod status {
    /// It has run out of something, such as MLIDs.
    pub const NO_RESOURCES: u16 = 0x0100;
    /// The request cannot be met.
    pub const INVALID_REQUEST: u16 = 0x0200;
    /// Nothing matches a Get.
    pub const NO_RECORDS: u16 = 0x0300;
    /// More than one record matches a Get.
    pub const TOO_MANY_RECORDS: u16 = 0x0400;
    /// A GID is not of this subnet.
    pub const INVALID_GID: u16 = 0x0500;
    /// The mask names too few fields.
    pub const TOO_FEW_COMPONENTS: u16 = 0x0600;
    /// The asker may not do this.
    pub const DENIED: u16 = 0x0700;

    /// What the status of an administrator's response says, in words.
    pub const fn meaning(status: u16) -> &'static str {
        match status {
            NO_RESOURCES => "it has run out of resources",
            INVALID_REQUEST => "the request is invalid",
            NO_RECORDS => "it has no such record",
            TOO_MANY_RECORDS => "more than one record matches",
            INVALID_GID => "a GID is not valid on this subnet",
            TOO_FEW_COMPONENTS => "the request names too few components",
            DENIED => "the request is denied",
            _ => crate::mad::status::meaning(status),
        }
    }
}

layouts! {
    /// The header of the reliable multi-packet protocol. All zero in a lone MAD.
    Rmpp {
        /// [`Rmpp::VERSION`].
        pub version: u8,
        /// [`Rmpp::DATA`] or [`Rmpp::ACK`]; any other ends the transfer.
        pub kind: u8,
        time_and_flags: u8,
        /// Why a transfer is stopped or aborted.
        pub status: u8,
        /// This segment, or the last one acknowledged, counting from 1.
        pub segment: U32,
        /// In the first segment the payload of all, and in the last its own. In an ACK, the last
        /// segment that may be sent.
        pub length_or_window: U32,
    }

    /// The body of a MAD to or from the administrator.
    SaFields {
        /// Its place in a table.
        pub rmpp: Rmpp,
        /// The SM_Key, by which an asker is trusted.
        pub sm_key: U64,
        /// From one record to the next, in units of 8 bytes.
        pub stride: U16,
        reserved: U16,
        /// Which of the record's fields count: its `BY_` constants.
        pub mask: U64,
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

    narrow_fields! {
        /// The sender answers within 4.096 µs times two to this power.
        response_time, set_response_time: time_and_flags[7:3];
        /// Whether this is the last segment.
        is_last, set_last: time_and_flags[2];
        /// Whether this is the first.
        is_first, set_first: time_and_flags[1];
        /// Whether the MAD is part of a transfer at all.
        is_active, set_active: time_and_flags[0];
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
    /// A request to the administrator about the fields of `record` that `mask` names.
    pub fn query<A: Attribute>(method: u8, mask: u64, record: &A) -> Self {
        let mut mad = Self::new(class::SA, method, A::ID, 0).carrying(record);
        mad.sa_mut().mask.set(mask);
        mad
    }

    /// The body, as the administrator's class has it.
    pub fn sa(&self) -> &SaFields {
        self.view()
    }

    /// [`Self::sa`], to write.
    pub fn sa_mut(&mut self) -> &mut SaFields {
        self.view_mut()
    }
}
