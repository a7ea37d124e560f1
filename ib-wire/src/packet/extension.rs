//! The headers between the BTH and the payload.

use alloc::vec::Vec;

use super::{Action, PacketError, Reader, Transport};
use crate::Qpn;
use crate::transport::Verdict;

/// A header that follows the BTH. Its fields are those that the specification fixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant says what its fields are")]
pub enum Extension {
    /// The DETH: the Q_Key, and the sending QP.
    #[doc(alias = "DETH")]
    Datagram { qkey: u32, source: Qpn },
    /// The RETH: a range of the responder's memory.
    #[doc(alias = "RETH")]
    Rdma { address: u64, rkey: u32, bytes: u32 },
    /// The AtomicETH: the target, what to swap in or add, and what to compare with.
    #[doc(alias = "AtomicETH")]
    Atomic {
        address: u64,
        rkey: u32,
        operand: u64,
        expected: u64,
    },
    /// The AETH: a verdict, an ACK's code for its credits if it has one, and how many messages
    /// the responder has completed.
    #[doc(alias = "AETH")]
    Acknowledge {
        verdict: Verdict,
        credits: Option<u8>,
        messages: u32,
    },
    /// The AtomicAckETH: what the target held.
    #[doc(alias = "AtomicAckETH")]
    Original(u64),
    /// An immediate, or the key to invalidate.
    #[doc(alias("ImmDt", "IETH"))]
    Word(u32),
}

impl Extension {
    /// Its size on the wire.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Self::Acknowledge { .. } | Self::Word(_) => 4,
            Self::Datagram { .. } | Self::Original(_) => 8,
            Self::Rdma { .. } => 16,
            Self::Atomic { .. } => 28,
        }
    }

    pub(super) fn append_to(self, packet: &mut Vec<u8>) {
        let wide = |value: u64| [(value >> 32) as u32, value as u32];
        let mut put =
            |words: &[u32]| packet.extend(words.iter().flat_map(|word| word.to_be_bytes()));
        match self {
            Self::Datagram { qkey, source } => put(&[qkey, source.get()]),
            Self::Rdma {
                address,
                rkey,
                bytes,
            } => {
                put(&wide(address));
                put(&[rkey, bytes]);
            }
            Self::Atomic {
                address,
                rkey,
                operand,
                expected,
            } => {
                put(&wide(address));
                put(&[rkey]);
                put([operand, expected].map(wide).as_flattened());
            }
            Self::Acknowledge {
                verdict,
                credits,
                messages,
            } => {
                put(&[u32::from(verdict.syndrome(credits)) << 24 | messages & 0xff_ffff]);
            }
            Self::Original(value) => put(&wide(value)),
            Self::Word(value) => put(&[value]),
        }
    }

    /// Takes the headers that an opcode calls for: the one that says where or how, then the one
    /// that carries a value.
    pub(super) fn take(
        transport: Transport,
        action: Action,
        rest: &mut Reader,
    ) -> Result<[Option<Self>; 2], PacketError> {
        use Action::*;
        let leading = match action {
            _ if transport == Transport::Ud => Some(Self::Datagram {
                qkey: rest.word()?,
                source: Qpn::new(rest.word()?),
            }),
            WriteFirst | WriteOnly | WriteOnlyImmediate | ReadRequest => Some(Self::Rdma {
                address: rest.wide()?,
                rkey: rest.word()?,
                bytes: rest.word()?,
            }),
            CompareSwap | FetchAdd => Some(Self::Atomic {
                address: rest.wide()?,
                rkey: rest.word()?,
                operand: rest.wide()?,
                expected: rest.wide()?,
            }),
            ReadResponseFirst | ReadResponseLast | ReadResponseOnly | Acknowledge
            | AtomicAcknowledge => {
                let word = rest.word()?;
                let syndrome = (word >> 24) as u8;
                let (verdict, credits) =
                    Verdict::from_syndrome(syndrome).ok_or(PacketError::Syndrome(syndrome))?;
                Some(Self::Acknowledge {
                    verdict,
                    credits,
                    messages: word & 0xff_ffff,
                })
            }
            _ => None,
        };
        let trailing = match action {
            SendLastImmediate | SendOnlyImmediate | WriteLastImmediate | WriteOnlyImmediate
            | SendLastInvalidate | SendOnlyInvalidate => Some(Self::Word(rest.word()?)),
            AtomicAcknowledge => Some(Self::Original(rest.wide()?)),
            _ => None,
        };
        Ok([leading, trailing])
    }
}
