//! How attributes and their narrow fields are declared.

use zerocopy::big_endian::{U16, U32};

/// Storage that narrow fields share.
pub(crate) trait Word {
    fn load(&self) -> u32;
    fn store(&mut self, value: u32);
}

impl Word for u8 {
    fn load(&self) -> u32 {
        (*self).into()
    }

    fn store(&mut self, value: u32) {
        *self = value as u8;
    }
}

impl Word for U16 {
    fn load(&self) -> u32 {
        self.get().into()
    }

    fn store(&mut self, value: u32) {
        self.set(value as u16);
    }
}

impl Word for U32 {
    fn load(&self) -> u32 {
        self.get()
    }

    fn store(&mut self, value: u32) {
        self.set(value);
    }
}

/// Structs that are their own bytes on the wire.
macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident { $($body:tt)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(C)]
        pub struct $name { $($body)* }
    )*};
}

/// The attributes of one class, each with its number.
macro_rules! attributes {
    ($class:expr; $($(#[$doc:meta])* $name:ident = $id:literal { $($body:tt)* })*) => {$(
        layouts! { $(#[$doc])* $name { $($body)* } }

        impl $crate::mad::Attribute for $name {
            const CLASS: u8 = $class;
            const ID: u16 = $id;
        }

        const _: () = assert!(size_of::<$name>() <= $crate::mad::class::room($class));
    )*};
}

/// A getter and a setter for each run of bits, or single bit, in a [`Word`].
macro_rules! narrow_fields {
    () => {};
    ($(#[$doc:meta])* $get:ident, $set:ident: $word:ident[$bit:literal]; $($rest:tt)*) => {
        narrow_fields!(@one $(#[$doc])* $get, $set, $word, bool, Bit::bit, BitMut::set_bit, $bit);
        narrow_fields!($($rest)*);
    };
    ($(#[$doc:meta])* $get:ident, $set:ident: $word:ident[$high:literal:$low:literal]; $($rest:tt)*) => {
        narrow_fields!($(#[$doc])* $get, $set: $word[$high:$low] as u8; $($rest)*);
    };
    ($(#[$doc:meta])* $get:ident, $set:ident: $word:ident[$high:literal:$low:literal] as $type:ty; $($rest:tt)*) => {
        narrow_fields!(@one $(#[$doc])* $get, $set, $word, $type,
            BitRange::bit_range, BitRangeMut::set_bit_range, $high, $low);
        narrow_fields!($($rest)*);
    };
    (@one $(#[$doc:meta])* $get:ident, $set:ident, $word:ident, $type:ty,
        $reader:ident::$read:ident, $writer:ident::$write:ident, $($bits:literal),*) => {
        $(#[$doc])*
        pub fn $get(&self) -> $type {
            bitfield::$reader::$read(&$crate::mad::fields::Word::load(&self.$word), $($bits),*)
        }

        #[doc = concat!("Sets [`Self::", stringify!($get), "`].")]
        pub fn $set(&mut self, value: $type) {
            let mut word = $crate::mad::fields::Word::load(&self.$word);
            bitfield::$writer::$write(&mut word, $($bits),*, value);
            $crate::mad::fields::Word::store(&mut self.$word, word);
        }
    };
}
