//! The messages of the connection manager (CM).
//!
//! In every message, "local" is its sender and "remote" its receiver. `local_id` and `remote_id`
//! are their communication IDs.

mod codes;
mod ip;

use core::ops::Range;

pub use codes::{MessageCode, RejectReason, ServiceId, SidrStatus, TransportCode};
pub use ip::IpHeader;

use crate::field::{Bits, Field};
use crate::mad::{Mad, class, method};
use crate::{Gid, Guid, Lid, Pkey, Psn, Qpn};

/// The bytes of a message, which follows the common header of a MAD.
const BYTES: usize = 232;

/// Defines the messages. Each field is at a byte's offset, in the notation of [`crate::field`].
macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident = $attribute:literal {
        $($(#[$field_doc:meta])*
        $field:ident: $ty:ty = $offset:literal $([$($bits:tt)*])? $(as $alias:literal)?;)*
    })*) => {
        /// Any of the messages. Those that change a connection's path are left out.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Message {
            $($(#[$doc])* $name($name),)*
        }

        impl Message {
            /// The message in `mad`, if it has one that we know.
            pub fn from_mad(mad: &Mad) -> Option<Self> {
                let is_ours = (mad.class, mad.method) == (class::CM, method::SEND);
                match mad.attribute.get() {
                    $($attribute if is_ours && mad.has_known_version() => Some($name::decode(&mad.body).into()),)*
                    _ => None,
                }
            }

            /// Its MAD. Bits that a field has no room for are dropped.
            pub fn to_mad(&self, transaction: u64) -> Mad {
                let mut mad = Mad::new(class::CM, method::SEND, 0, 0);
                mad.transaction.set(transaction);
                match self {$(
                    Self::$name(message) => {
                        $({
                            const BITS: Bits = bits!($ty $(, $($bits)*)?);
                            message.$field.write(&mut mad.body[const { span($offset, BITS) }], BITS);
                        })*
                        mad.attribute.set($attribute);
                    }
                )*}
                mad
            }
        }

        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            pub struct $name {
                $(
                    $(#[$field_doc])*
                    $(#[doc = concat!("`", $alias, "`.")] #[doc(alias = $alias)])?
                    pub $field: $ty,
                )*
            }

            impl $name {
                fn decode(data: &[u8; BYTES]) -> Self {
                    Self {$($field: {
                        const BITS: Bits = bits!($ty $(, $($bits)*)?);
                        Field::read(&data[span($offset, BITS)], BITS)
                    },)*}
                }
            }

            impl Default for $name {
                fn default() -> Self {
                    Self::decode(&[0; BYTES])
                }
            }

            impl From<$name> for Message {
                fn from(message: $name) -> Self {
                    Self::$name(message)
                }
            }
        )*
    };
}

/// The bytes of a message that hold `bits` at `offset`.
const fn span(offset: usize, bits: Bits) -> Range<usize> {
    let end = offset + bits.high / 8 + 1;
    assert!(end <= BYTES);
    offset..end
}

messages! {
    /// REQ: asks for a connection. Its alternate path is left out.
    Req = 0x10 {
        local_id: u32 = 0 as "LOCAL_COMM_ID";
        service: ServiceId = 8 as "SERVICE_ID";
        guid: Guid = 16 as "LOCAL_CA_GUID";
        qpn: Qpn = 32 as "LOCAL_QPN";
        /// The reads and atomics that the sender serves at once.
        responder_resources: u8 = 35;
        /// Those that it would have in flight.
        initiator_depth: u8 = 39;
        /// The timer code within which the receiver is to answer.
        remote_response_time: u8 = 43[7:3] as "REMOTE_CM_RESPONSE_TIMEOUT";
        transport: TransportCode = 43[2:1] as "TRANSPORT_SERVICE_TYPE";
        /// Whether the sender's acknowledgements count its receives.
        flow_control: bool = 43[0] as "END_TO_END_FLOW_CONTROL";
        /// The PSN at which the *receiver* is to start.
        psn: Psn = 44 as "STARTING_PSN";
        /// The timer code within which the sender answers.
        local_response_time: u8 = 47[7:3] as "LOCAL_CM_RESPONSE_TIMEOUT";
        /// The transport retries of both QPs.
        retries: u8 = 47[2:0] as "RETRY_COUNT";
        pkey: Pkey = 48 as "PARTITION_KEY";
        /// The code of the MTU.
        mtu: u8 = 50[7:4] as "PATH_PACKET_PAYLOAD_MTU";
        /// The receiver's retries after an RNR NAK.
        rnr_retries: u8 = 50[2:0] as "RNR_RETRY_COUNT";
        /// How often either CM retries a message.
        message_retries: u8 = 51[7:4] as "MAX_CM_RETRIES";
        /// Whether the sender's QP uses an SRQ.
        srq: bool = 51[3];
        /// Not zero for XRC.
        extended_transport: u8 = 51[2:0];
        /// The sender's port; permissive if it is behind a router.
        local_lid: Lid = 52 as "PRIMARY_LOCAL_PORT_LID";
        remote_lid: Lid = 54 as "PRIMARY_REMOTE_PORT_LID";
        local_gid: Gid = 56 as "PRIMARY_LOCAL_PORT_GID";
        remote_gid: Gid = 72 as "PRIMARY_REMOTE_PORT_GID";
        flow_label: u32 = 88[23:4] as "PRIMARY_FLOW_LABEL";
        /// The code of the path's rate.
        rate: u8 = 91[5:0] as "PRIMARY_PACKET_RATE";
        traffic_class: u8 = 92 as "PRIMARY_TRAFFIC_CLASS";
        hop_limit: u8 = 93 as "PRIMARY_HOP_LIMIT";
        sl: u8 = 94[7:4] as "PRIMARY_SL";
        /// Whether both ports are on one subnet, and so need no GRH.
        subnet_local: bool = 94[3];
        /// The timer code for which the receiver's QP is to wait for an acknowledgement.
        ack_timeout: u8 = 95[7:3] as "PRIMARY_LOCAL_ACK_TIMEOUT";
        /// For the receiver's program.
        private_data: [u8; 92] = 140;
    }

    /// MRA, message receipt acknowledgement: a message has arrived, and its answer will take time.
    Mra = 0x11 {
        local_id: u32 = 0 as "LOCAL_COMM_ID";
        remote_id: u32 = 4 as "REMOTE_COMM_ID";
        /// The message that has arrived.
        subject: MessageCode = 8[7:6] as "MESSAGE_MRAED";
        /// The timer code within which it will be answered.
        service_time: u8 = 9[7:3] as "SERVICE_TIMEOUT";
    }

    /// REJ: rejects a connection, or gives up on making one.
    Rej = 0x12 {
        /// 0 if the sender keeps no state for the connection.
        local_id: u32 = 0 as "LOCAL_COMM_ID";
        /// 0 if the sender has not heard it.
        remote_id: u32 = 4 as "REMOTE_COMM_ID";
        /// The message that is rejected.
        subject: MessageCode = 8[7:6] as "MESSAGE_REJECTED";
        /// The bytes of `detail` that count.
        detail_bytes: u8 = 9[7:1] as "REJECTED_INFO_LENGTH";
        reason: RejectReason = 10 as "REASON";
        /// Additional reject information. After a time-out it is the sender's node GUID.
        detail: [u8; 72] = 12 as "ARI";
        /// For the receiver's program.
        private_data: [u8; 148] = 84;
    }

    /// REP: accepts a request.
    Rep = 0x13 {
        local_id: u32 = 0 as "LOCAL_COMM_ID";
        remote_id: u32 = 4 as "REMOTE_COMM_ID";
        qpn: Qpn = 12 as "LOCAL_QPN";
        /// The PSN at which the *receiver* is to start.
        psn: Psn = 20 as "STARTING_PSN";
        /// The reads and atomics that the sender serves at once.
        responder_resources: u8 = 24;
        /// Those that it will have in flight.
        initiator_depth: u8 = 25;
        /// The timer code within which the sender's card acknowledges a packet.
        ack_delay: u8 = 26[7:3] as "TARGET_ACK_DELAY";
        /// 0 to take the alternate path, or [`Rep::NO_FAILOVER`].
        failover: u8 = 26[2:1] as "FAILOVER_ACCEPTED";
        /// Whether the sender's acknowledgements count its receives.
        flow_control: bool = 26[0] as "END_TO_END_FLOW_CONTROL";
        /// The receiver's retries after an RNR NAK.
        rnr_retries: u8 = 27[7:5] as "RNR_RETRY_COUNT";
        /// Whether the sender's QP uses an SRQ.
        srq: bool = 27[4];
        guid: Guid = 28 as "LOCAL_CA_GUID";
        /// For the receiver's program.
        private_data: [u8; 196] = 36;
    }

    /// RTU, ready to use: says that the active side's QP is ready too.
    Rtu = 0x14 {
        local_id: u32 = 0 as "LOCAL_COMM_ID";
        remote_id: u32 = 4 as "REMOTE_COMM_ID";
        /// For the receiver's program.
        private_data: [u8; 224] = 8;
    }

    /// DREQ: ends a connection.
    Dreq = 0x15 {
        local_id: u32 = 0 as "LOCAL_COMM_ID";
        remote_id: u32 = 4 as "REMOTE_COMM_ID";
        remote_qpn: Qpn = 8 as "REMOTE_QPN_EECN";
        /// For the receiver's program.
        private_data: [u8; 220] = 12;
    }

    /// DREP: acknowledges a DREQ.
    Drep = 0x16 {
        local_id: u32 = 0 as "LOCAL_COMM_ID";
        remote_id: u32 = 4 as "REMOTE_COMM_ID";
        /// For the receiver's program.
        private_data: [u8; 224] = 8;
    }

    /// SIDR REQ: asks which UD QP offers a service.
    SidrReq = 0x17 {
        id: u32 = 0 as "REQUESTID";
        pkey: Pkey = 4 as "PARTITION_KEY";
        service: ServiceId = 8 as "SERVICEID";
        /// For the receiver's program.
        private_data: [u8; 216] = 16;
    }

    /// SIDR REP: names the UD QP that offers a service, or says why there is none.
    SidrRep = 0x18 {
        id: u32 = 0 as "REQUESTID";
        /// Whether there is such a QP.
        status: SidrStatus = 4;
        qpn: Qpn = 8 as "QPN";
        service: ServiceId = 12 as "SERVICEID";
        qkey: u32 = 20 as "Q_KEY";
        /// For the receiver's program.
        private_data: [u8; 136] = 96;
    }
}

impl Rep {
    /// The `failover` of a sender that does not migrate paths.
    pub const NO_FAILOVER: u8 = 1;
}
