//! How a table of fields becomes a struct that encodes itself.

use bitfield::{BitRange, BitRangeMut};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::shape::FieldType;
use crate::{Family, Shape};

/// The cards' unit of layout: 32 bits, big-endian.
pub type Word = zerocopy::big_endian::U32;

/// A struct with a place in a card's registers or in memory that a card reads or writes.
///
/// Encoding drops the bits of a value that its field has no room for, and the fields that a family
/// does not have; those decode as zero.
pub trait Layout: Sized {
    /// The encoded form: an array of [`Word`]s.
    type Raw: FromBytes + IntoBytes + Immutable + Copy + AsRef<[Word]>;
    /// The size of the encoded form.
    const BYTES: usize = size_of::<Self::Raw>();
    /// Whether every field lies in the same place in both families.
    const SAME_IN_BOTH: bool;
    /// Its fields, as data.
    const SHAPE: &'static Shape;

    /// Lays the fields out as `family` has them.
    fn encode_for(&self, family: Family) -> Self::Raw;

    /// Reads the fields from where `family` has them.
    fn decode_for(family: Family, raw: &Self::Raw) -> Self;

    /// Encodes a layout that does not depend on the family. Others do not compile.
    #[inline(always)]
    fn encode(&self) -> Self::Raw {
        const { assert!(Self::SAME_IN_BOTH) };
        self.encode_for(Family::Mthca)
    }

    /// Decodes a layout that does not depend on the family. Others do not compile.
    #[inline(always)]
    fn decode(raw: &Self::Raw) -> Self {
        const { assert!(Self::SAME_IN_BOTH) };
        Self::decode_for(Family::Mthca, raw)
    }

    /// Decodes the start of `bytes`, if there are enough, and returns the rest too.
    #[inline]
    fn split_from(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (raw, rest) = Self::Raw::read_from_prefix(bytes).ok()?;
        Some((Self::decode(&raw), rest))
    }
}

/// Bits `high` to `low` of the word at `offset`, or of the two words there if `high` is past 31.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub offset: usize,
    pub high: usize,
    pub low: usize,
}

impl Position {
    #[inline(always)]
    pub fn read(self, words: &[Word]) -> u64 {
        let first = words[self.offset / 4].get();
        if self.high < 32 {
            return BitRange::<u32>::bit_range(&first, self.high, self.low).into();
        }
        let both = u64::from(first) << 32 | u64::from(words[self.offset / 4 + 1].get());
        both.bit_range(self.high, self.low)
    }

    /// Adds `value` to words whose bits here are still clear.
    #[inline(always)]
    pub fn write(self, words: &mut [Word], value: u64) {
        let mut bits: u64 = 0;
        bits.set_bit_range(self.high, self.low, value);
        let mut index = self.offset / 4;
        if self.high >= 32 {
            words[index] |= Word::new((bits >> 32) as u32);
            index += 1;
        }
        words[index] |= Word::new(bits as u32);
    }

    /// The bits covered, counted from the layout's first.
    pub const fn span(self) -> (usize, usize) {
        let last = self.offset * 8 + if self.high < 32 { 31 } else { 63 };
        (last - self.high, last - self.low)
    }
}

/// Refuses, at compile time, a layout whose scalar fields overlap or stick out.
pub(crate) const fn check(bytes: usize, places: &[Option<Position>]) {
    let mut rest = places;
    while let [first, later @ ..] = rest {
        rest = later;
        let Some(position) = first else { continue };
        let (start, end) = position.span();
        assert!(position.offset % 4 == 0 && start <= end && end < bytes * 8);
        let mut others = later;
        while let [other, tail @ ..] = others {
            others = tail;
            if let Some(other) = other {
                assert!(
                    end < other.span().0 || other.span().1 < start,
                    "fields overlap"
                );
            }
        }
    }
}

/// A type that a field can have.
pub(crate) trait Field {
    /// The width of a scalar; 0 for bytes and nested layouts, which use only the offset.
    const BITS: usize;
    const FORM: FieldType;
    fn read(words: &[Word], position: Position, family: Family) -> Self;
    fn write(&self, words: &mut [Word], position: Position, family: Family);
}

macro_rules! scalar_field {
    ($ty:ty, $bits:expr, $field_type:expr, $from_bits:expr, $to_bits:expr) => {
        impl $crate::layout::Field for $ty {
            const BITS: usize = $bits as usize;
            const FORM: $crate::shape::FieldType = $field_type;

            #[inline(always)]
            fn read(
                words: &[$crate::Word],
                at: $crate::layout::Position,
                _: $crate::Family,
            ) -> Self {
                $from_bits(at.read(words))
            }

            #[inline(always)]
            fn write(
                &self,
                words: &mut [$crate::Word],
                at: $crate::layout::Position,
                _: $crate::Family,
            ) {
                at.write(words, $to_bits(*self));
            }
        }
    };
}

scalar_field!(bool, 1, FieldType::Flag, |bits| bits != 0, u64::from);
scalar_field!(u8, 8, FieldType::Number, |bits| bits as u8, u64::from);
scalar_field!(u16, 16, FieldType::Number, |bits| bits as u16, u64::from);
scalar_field!(u32, 32, FieldType::Number, |bits| bits as u32, u64::from);
scalar_field!(u64, 64, FieldType::Number, u64::from, u64::from);

impl<const N: usize> Field for [u8; N] {
    const BITS: usize = 0;
    const FORM: FieldType = FieldType::Bytes(N);

    #[inline(always)]
    fn read(words: &[Word], position: Position, _: Family) -> Self {
        core::array::from_fn(|index| words.as_bytes()[position.offset + index])
    }

    #[inline(always)]
    fn write(&self, words: &mut [Word], position: Position, _: Family) {
        words.as_mut_bytes()[position.offset..][..N].copy_from_slice(self);
    }
}

/// A field's [`Position`] in a family, if it has one there.
macro_rules! position {
    ($family:expr, $ty:ty, $($who:ident $offset:literal $([$($bits:tt)*])?),+) => {
        $(if position!(@in $who $family) {
            Some(position!(@at $ty, $offset $(, $($bits)*)?))
        } else)+ { None }
    };
    (@in at $family:expr) => { true };
    (@in mthca $family:expr) => { matches!($family, $crate::Family::Mthca) };
    (@in mlx4 $family:expr) => { matches!($family, $crate::Family::Mlx4) };
    (@at $ty:ty, $offset:literal) => {
        $crate::layout::Position {
            offset: $offset,
            high: <$ty as $crate::layout::Field>::BITS.saturating_sub(1),
            low: 0,
        }
    };
    (@at $ty:ty, $offset:literal, $bit:literal) => { position!(@at $ty, $offset, $bit:$bit) };
    (@at $ty:ty, $offset:literal, $high:literal:$low:literal) => {
        $crate::layout::Position { offset: $offset, high: $high, low: $low }
    };
}

/// Defines layouts. Each field is `name: type = WHO offset[high:low], ...;` where WHO is `mthca`,
/// `mlx4`, or `at` for both. Bits count from the least significant of the word at that offset.
/// Linux's names for a layout, field or code follow `as`, and become its aliases in the docs.
macro_rules! layouts {
    ($(
        $(#[$doc:meta])*
        $vis:vis struct $name:ident($bytes:literal) $(as $($alias:literal)+)? {$(
            $(#[$field_doc:meta])*
            $field:ident: $ty:ty = $($who:ident $offset:literal $([$($bits:tt)*])?),+
                $(as $($linux:literal)+)?;
        )*}
    )*) => {$(
        $(#[$doc])*
        $($(#[doc(alias = $alias)])+)?
        #[derive(Clone, Copy, Default, PartialEq, Eq)]
        $vis struct $name {
            $(
                $(#[$field_doc])*
                #[doc = concat!("\n\n`", stringify!($($who $offset $([$($bits)*])?),+), "`.")]
                $(#[doc = concat!("In Linux:", $(" `", $linux, "`"),+)] $(#[doc(alias = $linux)])+)?
                pub $field: $ty,
            )*
            /// Makes `..Default::default()` the way to build one, so that fields can be added.
            #[doc(hidden)]
            pub _more: (),
        }

        const _: () = {
            use $crate::layout::{Field, Position, check};
            use $crate::shape::{FieldType, ShapeField};
            use $crate::{Family, Layout, Shape, Word};

            const fn scalars(family: Family) -> [Option<Position>; [$(stringify!($field)),*].len()] {
                let _ = family;
                [$(match <$ty as Field>::BITS {
                    0 => None,
                    _ => position!(family, $ty, $($who $offset $([$($bits)*])?),+),
                }),*]
            }
            check($bytes, &scalars(Family::Mthca));
            check($bytes, &scalars(Family::Mlx4));

            impl Layout for $name {
                type Raw = [Word; $bytes / 4];
                const SAME_IN_BOTH: bool = true $($(
                    && position!(@in $who Family::Mthca) && position!(@in $who Family::Mlx4)
                )+)*;
                const SHAPE: &'static Shape = &Shape {
                    name: stringify!($name),
                    bytes: $bytes,
                    fields: &[$(ShapeField {
                        name: stringify!($field),
                        mthca: position!(Family::Mthca, $ty, $($who $offset $([$($bits)*])?),+),
                        mlx4: position!(Family::Mlx4, $ty, $($who $offset $([$($bits)*])?),+),
                        field_type: <$ty as Field>::FORM,
                    }),*],
                };

                #[inline(always)]
                fn encode_for(&self, family: Family) -> Self::Raw {
                    let mut raw = [Word::ZERO; $bytes / 4];
                    $(if let Some(position) = position!(family, $ty, $($who $offset $([$($bits)*])?),+) {
                        self.$field.write(&mut raw, position, family);
                    })*
                    raw
                }

                #[inline(always)]
                fn decode_for(family: Family, raw: &Self::Raw) -> Self {
                    Self {
                        $($field: match position!(family, $ty, $($who $offset $([$($bits)*])?),+) {
                            Some(position) => Field::read(raw, position, family),
                            None => Default::default(),
                        },)*
                        _more: (),
                    }
                }
            }

            impl Field for $name {
                const BITS: usize = 0;
                const FORM: FieldType = FieldType::Nested(Self::SHAPE);

                #[inline(always)]
                fn read(words: &[Word], position: Position, family: Family) -> Self {
                    let raw = core::array::from_fn(|index| words[position.offset / 4 + index]);
                    Self::decode_for(family, &raw)
                }

                #[inline(always)]
                fn write(&self, words: &mut [Word], position: Position, family: Family) {
                    // An iterator's adapter might not be inlined, and constants would then not fold.
                    let own = self.encode_for(family);
                    for index in 0..own.len() {
                        words[position.offset / 4 + index] |= own[index];
                    }
                }
            }

            /// Shows the fields that are not zero.
            impl core::fmt::Debug for $name {
                fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                    let mut shown = f.debug_struct(stringify!($name));
                    $(if self.$field != <$ty>::default() {
                        shown.field(stringify!($field), &self.$field);
                    })*
                    shown.finish()
                }
            }
        };
    )*};
}

/// Defines sets of named numbers that stay open, as a card may send any value.
macro_rules! codes {
    ($(
        $(#[$doc:meta])*
        pub struct $name:ident($ty:ty) {
            $($code:ident = $value:literal, $meaning:literal $(as $($linux:literal)+)?;)*
        }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        pub struct $name(pub $ty);

        impl $name {
            $(#[doc = $meaning] $($(#[doc(alias = $linux)])+)? pub const $code: Self = Self($value);)*

            /// What the code stands for, in words.
            pub const fn meaning(self) -> &'static str {
                match self.0 {
                    $($value => $meaning,)*
                    _ => "an unknown code",
                }
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match self.0 {
                    $($value => f.write_str(stringify!($code)),)*
                    other => write!(f, "{other:#x}"),
                }
            }
        }

        scalar_field!(
            $name,
            <$ty>::BITS,
            $crate::shape::FieldType::Code(|bits, f| write!(f, "{:?}", $name(bits as $ty))),
            |bits| $name(bits as $ty),
            |code: $name| code.0.into()
        );
    )*};
}
