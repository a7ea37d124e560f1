//! Values that start at any bit of a message.

use core::ops::Range;

use super::{BYTES, RejectReason, ServiceId, SidrStatus, Subject, TransportCode};
use crate::{Gid, Guid, Lid, Pkey, Psn, Qpn};

/// Some consecutive bits, counted from the highest of the first byte.
#[derive(Clone, Copy)]
pub(super) struct Place {
    start: usize,
    width: usize,
}

impl Place {
    pub const fn new(start: usize, width: usize) -> Self {
        assert!(start + width <= BYTES * 8);
        Self { start, width }
    }

    fn bytes(self) -> Range<usize> {
        self.start / 8..(self.start + self.width).div_ceil(8)
    }

    /// The bits of its last byte that come after it.
    fn shift(self) -> usize {
        self.bytes().end * 8 - (self.start + self.width)
    }

    fn mask(self) -> u128 {
        u128::MAX >> (128 - self.width)
    }

    fn get(self, data: &[u8; BYTES]) -> u128 {
        let bytes = data[self.bytes()].iter();
        bytes.fold(0, |all, &byte| all << 8 | u128::from(byte)) >> self.shift() & self.mask()
    }

    /// Its bits must be zero so far.
    fn put(self, data: &mut [u8; BYTES], value: u128) {
        let bits = ((value & self.mask()) << self.shift()).to_le_bytes();
        for (byte, bits) in data[self.bytes()].iter_mut().rev().zip(bits) {
            *byte |= bits;
        }
    }
}

pub(super) trait Field {
    /// Its bits, unless a message gives it fewer.
    const WIDTH: usize;

    fn read(data: &[u8; BYTES], place: Place) -> Self;
    fn write(self, data: &mut [u8; BYTES], place: Place);
}

impl<const N: usize> Field for [u8; N] {
    const WIDTH: usize = N * 8;

    fn read(data: &[u8; BYTES], place: Place) -> Self {
        core::array::from_fn(|index| data[place.bytes().start + index])
    }

    fn write(self, data: &mut [u8; BYTES], place: Place) {
        data[place.bytes()].copy_from_slice(&self);
    }
}

macro_rules! numbers {
    ($($ty:ty: $width:literal, |$bits:ident| $read:expr, |$value:ident| $write:expr;)*) => {$(
        impl Field for $ty {
            const WIDTH: usize = $width;

            fn read(data: &[u8; BYTES], place: Place) -> Self {
                let $bits = place.get(data);
                $read
            }

            fn write(self, data: &mut [u8; BYTES], place: Place) {
                let $value = self;
                place.put(data, $write.into());
            }
        }
    )*};
}

numbers! {
    bool: 1, |bits| bits != 0, |flag| flag;
    u8: 8, |bits| bits as u8, |number| number;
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
    Subject: 2, |bits| Subject(bits as u8), |subject| subject.0;
    TransportCode: 2, |bits| TransportCode(bits as u8), |code| code.0;
}
