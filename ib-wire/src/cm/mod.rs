//! What connection managers say to each other.
//!
//! In every message, "local" is its sender and "remote" its receiver.

mod codes;
mod field;
mod ip;

pub use codes::{RejectReason, ServiceId, SidrStatus, Subject, TransportCode};
pub use ip::IpHeader;

use crate::mad::{Mad, class, method};
use crate::{Gid, Guid, Lid, Pkey, Psn, Qpn};
use field::{Field, Place};

/// The bytes of a message, which follows the common header of a MAD.
const BYTES: usize = 232;

/// Each field is at `byte + bit, width`. As in the specification, bit 0 is the highest.
macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident = $attribute:literal {
        $($(#[$field_doc:meta])* $field:ident: $ty:ty = $byte:literal $(+ $bit:literal)? $(, $width:literal)?;)*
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
                        $(message.$field.write(&mut mad.body, place!($ty, $byte $(+ $bit)? $(, $width)?));)*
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
                $($(#[$field_doc])* pub $field: $ty,)*
            }

            impl $name {
                fn decode(data: &[u8; BYTES]) -> Self {
                    Self { $($field: Field::read(data, place!($ty, $byte $(+ $bit)? $(, $width)?)),)* }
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

macro_rules! place {
    ($ty:ty, $byte:literal $(+ $bit:literal)?) => {
        const { Place::new($byte * 8 $(+ $bit)?, <$ty as Field>::WIDTH) }
    };
    ($ty:ty, $byte:literal $(+ $bit:literal)?, $width:literal) => {
        const { Place::new($byte * 8 $(+ $bit)?, $width) }
    };
}

messages! {
    /// REQ: asks for a connection. Its alternate path is left out.
    Req = 0x10 {
        /// The sender's name for the connection.
        local_id: u32 = 0;
        /// What is asked for.
        service: ServiceId = 8;
        /// The sender's node.
        guid: Guid = 16;
        /// The sender's QP.
        qpn: Qpn = 32;
        /// The reads and atomics that the sender serves at once.
        responder_resources: u8 = 35;
        /// Those that it would have in flight.
        initiator_depth: u8 = 39;
        /// The timer code within which the receiver is to answer.
        remote_response_time: u8 = 43, 5;
        /// The kind of QP.
        transport: TransportCode = 43 + 5;
        /// Whether the sender's acknowledgements count its receives.
        flow_control: bool = 43 + 7;
        /// The PSN at which the *receiver* is to start.
        psn: Psn = 44;
        /// The timer code within which the sender answers.
        local_response_time: u8 = 47, 5;
        /// The transport retries of both QPs.
        retries: u8 = 47 + 5, 3;
        /// The partition.
        pkey: Pkey = 48;
        /// The code of the MTU.
        mtu: u8 = 50, 4;
        /// The receiver's retries when the sender is not ready.
        rnr_retries: u8 = 50 + 5, 3;
        /// How often either manager repeats a message.
        message_retries: u8 = 51, 4;
        /// Whether the sender's QP uses an SRQ.
        srq: bool = 51 + 4;
        /// Not zero for XRC.
        extended_transport: u8 = 51 + 5, 3;
        /// The sender's port; permissive if it is behind a router.
        local_lid: Lid = 52;
        /// The receiver's port.
        remote_lid: Lid = 54;
        /// The sender's port.
        local_gid: Gid = 56;
        /// The receiver's port.
        remote_gid: Gid = 72;
        /// The flow label of a GRH.
        flow_label: u32 = 88, 20;
        /// The code of the path's rate.
        rate: u8 = 91 + 2, 6;
        /// The traffic class of a GRH.
        traffic_class: u8 = 92;
        /// The hop limit of a GRH.
        hop_limit: u8 = 93;
        /// The service level.
        sl: u8 = 94, 4;
        /// Whether both ports are on one subnet, and so need no GRH.
        subnet_local: bool = 94 + 4;
        /// The timer code for which the receiver's QP is to wait for an acknowledgement.
        ack_timeout: u8 = 95, 5;
        /// For the receiver's program.
        private_data: [u8; 92] = 140;
    }

    /// MRA: says that a message has arrived, and that its answer will take a while.
    Mra = 0x11 {
        /// The sender's name for the connection.
        local_id: u32 = 0;
        /// The receiver's.
        remote_id: u32 = 4;
        /// What has arrived.
        subject: Subject = 8;
        /// The timer code within which it will be answered.
        service_time: u8 = 9, 5;
    }

    /// REJ: refuses a connection, or gives up on making one.
    Rej = 0x12 {
        /// The sender's name for the connection, or 0.
        local_id: u32 = 0;
        /// The receiver's, or 0 if the sender has not heard it.
        remote_id: u32 = 4;
        /// What is refused.
        subject: Subject = 8;
        /// How much of `detail` counts.
        detail_bytes: u8 = 9, 7;
        /// Why.
        reason: RejectReason = 10;
        /// More about why. After a time-out it is the sender's node GUID.
        detail: [u8; 72] = 12;
        /// For the receiver's program.
        private_data: [u8; 148] = 84;
    }

    /// REP: accepts a request.
    Rep = 0x13 {
        /// The sender's name for the connection.
        local_id: u32 = 0;
        /// The receiver's.
        remote_id: u32 = 4;
        /// The sender's QP.
        qpn: Qpn = 12;
        /// The PSN at which the *receiver* is to start.
        psn: Psn = 20;
        /// The reads and atomics that the sender serves at once.
        responder_resources: u8 = 24;
        /// Those that it will have in flight.
        initiator_depth: u8 = 25;
        /// The timer code within which the sender's card acknowledges a packet.
        ack_delay: u8 = 26, 5;
        /// 0 to take the alternate path, or [`Rep::NO_FAILOVER`].
        failover: u8 = 26 + 5, 2;
        /// Whether the sender's acknowledgements count its receives.
        flow_control: bool = 26 + 7;
        /// The receiver's retries when the sender is not ready.
        rnr_retries: u8 = 27, 3;
        /// Whether the sender's QP uses an SRQ.
        srq: bool = 27 + 3;
        /// The sender's node.
        guid: Guid = 28;
        /// For the receiver's program.
        private_data: [u8; 196] = 36;
    }

    /// RTU: says that the requester's QP is ready too.
    Rtu = 0x14 {
        /// The sender's name for the connection.
        local_id: u32 = 0;
        /// The receiver's.
        remote_id: u32 = 4;
        /// For the receiver's program.
        private_data: [u8; 224] = 8;
    }

    /// DREQ: ends a connection.
    Dreq = 0x15 {
        /// The sender's name for the connection.
        local_id: u32 = 0;
        /// The receiver's.
        remote_id: u32 = 4;
        /// The receiver's QP.
        remote_qpn: Qpn = 8;
        /// For the receiver's program.
        private_data: [u8; 220] = 12;
    }

    /// DREP: agrees that it has ended.
    Drep = 0x16 {
        /// The sender's name for the connection.
        local_id: u32 = 0;
        /// The receiver's.
        remote_id: u32 = 4;
        /// For the receiver's program.
        private_data: [u8; 224] = 8;
    }

    /// SIDR REQ: asks which UD QP offers a service.
    SidrReq = 0x17 {
        /// The sender's name for the question.
        id: u32 = 0;
        /// The partition.
        pkey: Pkey = 4;
        /// What is asked for.
        service: ServiceId = 8;
        /// For the receiver's program.
        private_data: [u8; 216] = 16;
    }

    /// SIDR REP: says which, or why none.
    SidrRep = 0x18 {
        /// The receiver's name for the question.
        id: u32 = 0;
        /// Whether there is such a QP.
        status: SidrStatus = 4;
        /// The QP.
        qpn: Qpn = 8;
        /// What was asked for.
        service: ServiceId = 12;
        /// The key that datagrams to it must carry.
        qkey: u32 = 20;
        /// For the receiver's program.
        private_data: [u8; 136] = 96;
    }
}

impl Rep {
    /// The `failover` of a sender that does not migrate paths.
    pub const NO_FAILOVER: u8 = 1;
}
