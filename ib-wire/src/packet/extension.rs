//! The headers between the BTH and the payload.

use alloc::vec::Vec;

use super::{Action, PacketError, Reader, Transport};
use crate::Qpn;
use crate::transport::AethSyndrome;

/// A header that follows the BTH. Its fields are those that the specification fixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant says what its fields are")]
pub enum Extension {
    /// The DETH: the Q_Key, and the sending QP.
    Deth { qkey: u32, source: Qpn },
    /// The RETH: a range of the responder's memory.
    Reth { address: u64, rkey: u32, bytes: u32 },
    /// The AtomicETH: the target, what to swap in or add, and what to compare with.
    AtomicEth {
        address: u64,
        rkey: u32,
        operand: u64,
        expected: u64,
    },
    /// The AETH: a verdict, an ACK's code for its credits if it has one, and how many messages
    /// the responder has completed.
    Aeth {
        syndrome: AethSyndrome,
        credits: Option<u8>,
        messages: u32,
    },
    /// The AtomicAckETH: what the target held.
    AtomicAckEth(u64),
    /// An immediate, or the key to invalidate.
    ImmDtOrIeth(u32),
}

impl Extension {
    /// Its size on the wire.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Self::Aeth { .. } | Self::ImmDtOrIeth(_) => 4,
            Self::Deth { .. } | Self::AtomicAckEth(_) => 8,
            Self::Reth { .. } => 16,
            Self::AtomicEth { .. } => 28,
        }
    }

    pub(super) fn append_to(self, packet: &mut Vec<u8>) {
        let wide = |value: u64| [(value >> 32) as u32, value as u32];
        let mut put =
            |words: &[u32]| packet.extend(words.iter().flat_map(|word| word.to_be_bytes()));
        match self {
            Self::Deth { qkey, source } => put(&[qkey, source.get()]),
            Self::Reth {
                address,
                rkey,
                bytes,
            } => {
                put(&wide(address));
                put(&[rkey, bytes]);
            }
            Self::AtomicEth {
                address,
                rkey,
                operand,
                expected,
            } => {
                put(&wide(address));
                put(&[rkey]);
                put([operand, expected].map(wide).as_flattened());
            }
            Self::Aeth {
                syndrome,
                credits,
                messages,
            } => {
                put(&[u32::from(syndrome.syndrome(credits)) << 24 | messages & 0xff_ffff]);
            }
            Self::AtomicAckEth(value) => put(&wide(value)),
            Self::ImmDtOrIeth(value) => put(&[value]),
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
            _ if transport == Transport::Ud => Some(Self::Deth {
                qkey: rest.word()?,
                source: Qpn::new(rest.word()?),
            }),
            WriteFirst | WriteOnly | WriteOnlyImmediate | ReadRequest => Some(Self::Reth {
                address: rest.wide()?,
                rkey: rest.word()?,
                bytes: rest.word()?,
            }),
            CompareSwap | FetchAdd => Some(Self::AtomicEth {
                address: rest.wide()?,
                rkey: rest.word()?,
                operand: rest.wide()?,
                expected: rest.wide()?,
            }),
            ReadResponseFirst | ReadResponseLast | ReadResponseOnly | Acknowledge
            | AtomicAcknowledge => {
                let word = rest.word()?;
                let syndrome = (word >> 24) as u8;
                let (syndrome, credits) =
                    AethSyndrome::from_syndrome(syndrome).ok_or(PacketError::Syndrome(syndrome))?;
                Some(Self::Aeth {
                    syndrome,
                    credits,
                    messages: word & 0xff_ffff,
                })
            }
            _ => None,
        };
        let trailing = match action {
            SendLastImmediate | SendOnlyImmediate | WriteLastImmediate | WriteOnlyImmediate
            | SendLastInvalidate | SendOnlyInvalidate => Some(Self::ImmDtOrIeth(rest.word()?)),
            AtomicAcknowledge => Some(Self::AtomicAckEth(rest.wide()?)),
            _ => None,
        };
        Ok([leading, trailing])
    }
}
