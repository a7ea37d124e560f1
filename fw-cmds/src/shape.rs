//! A layout as data, for code that shows or compares the fields of any layout.

use core::fmt;
use core::ops::Range;

use zerocopy::IntoBytes;

use crate::layout::Place;
use crate::{Family, Word};

/// The names and places of a [`Layout`](crate::Layout)'s fields.
pub struct Shape {
    pub(crate) name: &'static str,
    pub(crate) bytes: usize,
    pub(crate) members: &'static [ShapeField],
}

pub(crate) struct ShapeField {
    pub name: &'static str,
    pub mthca: Option<Place>,
    pub mlx4: Option<Place>,
    pub form: Form,
}

pub(crate) enum Form {
    Flag,
    Number,
    Code(fn(u64, &mut fmt::Formatter<'_>) -> fmt::Result),
    Bytes(usize),
    Nested(&'static Shape),
}

/// Takes a field's full name and its bits, which count from the first byte's most significant.
pub type FieldVisitor<'a> = dyn FnMut(&dyn fmt::Display, Range<usize>) + 'a;

impl Shape {
    fn members(&self, family: Family) -> impl Iterator<Item = (&ShapeField, Place)> {
        self.members.iter().filter_map(move |member| match family {
            Family::Mthca => Some((member, member.mthca?)),
            Family::Mlx4 => Some((member, member.mlx4?)),
        })
    }

    /// Visits the innermost fields of this layout, which is called `path` and lies at `offset`.
    pub(crate) fn visit(
        &self,
        family: Family,
        path: &dyn fmt::Display,
        offset: usize,
        visit: &mut FieldVisitor<'_>,
    ) {
        for (member, place) in self.members(family) {
            let (path, start) = (
                format_args!("{path}.{}", member.name),
                offset + place.offset,
            );
            match member.form {
                Form::Nested(shape) => shape.visit(family, &path, start, visit),
                Form::Bytes(len) => visit(&path, start * 8..(start + len) * 8),
                Form::Flag | Form::Number | Form::Code(_) => {
                    let (first, last) = place.span();
                    visit(&path, offset * 8 + first..offset * 8 + last + 1);
                }
            }
        }
    }

    /// The fields that say something: all but numbers that are zero and flags that are clear.
    fn telling(
        &self,
        family: Family,
        words: &[Word],
    ) -> impl Iterator<Item = (&ShapeField, Place)> {
        self.members(family).filter(move |(member, place)| {
            let rest = &words[place.offset / 4..];
            match member.form {
                Form::Flag | Form::Number => place.read(words) != 0,
                Form::Code(_) => true,
                Form::Bytes(len) => rest.as_bytes()[..len].iter().any(|&byte| byte != 0),
                Form::Nested(shape) => !shape.is_silent(family, rest),
            }
        })
    }

    pub(crate) fn is_silent(&self, family: Family, words: &[Word]) -> bool {
        self.telling(family, words).next().is_none()
    }

    /// Shows `words`, which hold the whole layout, as in `{state=INIT pd=7 serves{read write}}`.
    pub(crate) fn show(
        &self,
        family: Family,
        words: &[Word],
        f: &mut fmt::Formatter<'_>,
    ) -> fmt::Result {
        f.write_str("{")?;
        for (index, (member, place)) in self.telling(family, words).enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { " " }, member.name)?;
            let rest = &words[place.offset / 4..];
            match member.form {
                Form::Flag => {}
                Form::Number => write!(f, "={}", Number(place.read(words)))?,
                Form::Code(name) => f.write_str("=").and_then(|()| name(place.read(words), f))?,
                Form::Bytes(len) => write!(f, "={}", Hex(&rest.as_bytes()[..len]))?,
                Form::Nested(shape) => shape.show(family, rest, f)?,
            }
        }
        f.write_str("}")
    }
}

/// Hexadecimal, with its prefix where that makes a difference.
pub(crate) struct Number(pub u64);

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            digit @ ..10 => write!(f, "{digit}"),
            number => write!(f, "{number:#x}"),
        }
    }
}

pub(crate) struct Hex<'a>(pub &'a [u8]);

impl fmt::Display for Hex<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}
