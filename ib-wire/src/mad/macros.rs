//! How attributes, their fields and their codes are declared.

/// Structs that are their own bytes on the wire.
macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident {
        $($(#[$field_doc:meta])* $vis:vis $field:ident: $ty:ty $(as $alias:literal)?,)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(C)]
        pub struct $name {$(
            $(#[$field_doc])*
            $(#[doc = concat!("`", $alias, "`.")] #[doc(alias = $alias)])?
            $vis $field: $ty,
        )*}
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

/// A getter and a setter for each field that shares its bytes with others. See [`crate::field`].
macro_rules! bit_fields {
    ($(
        $(#[$doc:meta])*
        $get:ident, $set:ident: $ty:ty = $word:ident[$($bits:tt)*] $(as $alias:literal)?;
    )*) => {$(
        $(#[$doc])*
        $(#[doc = concat!("`", $alias, "`.")] #[doc(alias = $alias)])?
        pub fn $get(&self) -> $ty {
            let bytes = zerocopy::IntoBytes::as_bytes(&self.$word);
            $crate::field::Field::read(bytes, bits!($ty, $($bits)*))
        }

        #[doc = concat!("Sets [`Self::", stringify!($get), "`].")]
        pub fn $set(&mut self, value: $ty) {
            let bytes = zerocopy::IntoBytes::as_mut_bytes(&mut self.$word);
            $crate::field::Field::write(value, bytes, bits!($ty, $($bits)*));
        }
    )*};
}

/// The bits of an SA record's component mask.
macro_rules! component_mask {
    ($($name:ident = $bits:expr;)*) => {$(
        /// In a query's component mask: the field of this name counts.
        pub const $name: u64 = $bits;
    )*};
}

/// The statuses of a response, and a function that gives each in words.
macro_rules! statuses {
    ($($name:ident = $code:literal, $meaning:literal;)* _ => $other:expr) => {
        $(#[doc = $meaning] pub const $name: u16 = $code;)*

        /// What `status` says, in words.
        pub fn meaning(status: u16) -> &'static str {
            match status {
                $($name => $meaning,)*
                _ => $other(status),
            }
        }
    };
}
