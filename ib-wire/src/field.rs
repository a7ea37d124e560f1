//! Bit fields, for MAD attributes and CM messages alike.
//!
//! A field is declared as `name: type = WHERE[high:low] as "ALIAS";`. Bit 0 is the least
//! significant of the big-endian bytes there. An alias is the field's name in Linux or libibmad.

use crate::cm::{MessageCode, RejectReason, ServiceId, SidrStatus, TransportCode};
use crate::{Gid, Guid, Lid, Pkey, Psn, Qpn};

/// Bits `high` to `low` of some bytes.
#[derive(Clone, Copy)]
pub struct Bits {
    pub high: usize,
    pub low: usize,
}

/// The [`Bits`] of a field's declaration. With none given, the field has its type's width.
macro_rules! bits {
    ($ty:ty) => { $crate::field::Bits { high: <$ty as $crate::field::Field>::BITS - 1, low: 0 } };
    ($ty:ty, $bit:literal) => { bits!($ty, $bit:$bit) };
    ($ty:ty, $high:literal:$low:literal) => { $crate::field::Bits { high: $high, low: $low } };
}

impl Bits {
    fn mask(self) -> u128 {
        u128::MAX >> (127 - self.high) >> self.low << self.low
    }

    #[inline(always)]
    fn get(self, bytes: &[u8]) -> u128 {
        (load(bytes) & self.mask()) >> self.low
    }

    #[inline(always)]
    fn set(self, bytes: &mut [u8], value: u128) {
        let all = (load(bytes) & !self.mask() | value << self.low & self.mask()).to_be_bytes();
        bytes.copy_from_slice(&all[all.len() - bytes.len()..]);
    }
}

#[inline(always)]
fn load(bytes: &[u8]) -> u128 {
    (bytes.iter()).fold(0, |all, &byte| all << 8 | u128::from(byte))
}

/// A type that a field can have.
pub trait Field {
    const BITS: usize;

    fn read(bytes: &[u8], bits: Bits) -> Self;
    fn write(self, bytes: &mut [u8], bits: Bits);
}

impl<const N: usize> Field for [u8; N] {
    const BITS: usize = N * 8;

    fn read(bytes: &[u8], _: Bits) -> Self {
        core::array::from_fn(|index| bytes[index])
    }

    fn write(self, bytes: &mut [u8], _: Bits) {
        bytes.copy_from_slice(&self);
    }
}

macro_rules! numbers {
    ($($ty:ty: $width:literal, |$raw:ident| $read:expr, |$value:ident| $write:expr;)*) => {$(
        impl Field for $ty {
            const BITS: usize = $width;

            #[inline(always)]
            fn read(bytes: &[u8], bits: Bits) -> Self {
                let $raw = bits.get(bytes);
                $read
            }

            #[inline(always)]
            fn write(self, bytes: &mut [u8], bits: Bits) {
                let $value = self;
                bits.set(bytes, $write.into());
            }
        }
    )*};
}

numbers! {
    bool: 1, |bits| bits != 0, |flag| flag;
    u8: 8, |bits| bits as u8, |number| number;
    u16: 16, |bits| bits as u16, |number| number;
    u32: 32, |bits| bits as u32, |number| number;
    Lid: 16, |bits| Lid(bits as u16), |lid| lid.0;
    Pkey: 16, |bits| Pkey(bits as u16), |pkey| pkey.0;
    Qpn: 24, |bits| Qpn::new(bits as u32), |qpn| qpn.get();
    Psn: 24, |bits| Psn::new(bits as u32), |psn| psn.get();
    Guid: 64, |bits| Guid(bits as u64), |guid| guid.0;
    Gid: 128, |bits| Gid(bits.to_be_bytes()), |gid| u128::from_be_bytes(gid.0);
    ServiceId: 64, |bits| ServiceId(bits as u64), |service| service.0;
    RejectReason: 16, |bits| RejectReason(bits as u16), |reason| reason.0;
    SidrStatus: 8, |bits| SidrStatus(bits as u8), |status| status.0;
    MessageCode: 2, |bits| MessageCode(bits as u8), |subject| subject.0;
    TransportCode: 2, |bits| TransportCode(bits as u8), |code| code.0;
}
