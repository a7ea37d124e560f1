//! A layout as data, for code that shows or compares the fields of any layout.

use core::fmt;
use core::ops::Range;

use zerocopy::IntoBytes;

use crate::layout::Position;
use crate::{Family, Word};

/// The names and places of a [`Layout`](crate::Layout)'s fields.
pub struct Shape {
    pub(crate) name: &'static str,
    pub(crate) bytes: usize,
    pub(crate) fields: &'static [ShapeField],
}

pub(crate) struct ShapeField {
    pub name: &'static str,
    pub mthca: Option<Position>,
    pub mlx4: Option<Position>,
    pub field_type: FieldType,
}

pub(crate) enum FieldType {
    Flag,
    Number,
    Code(fn(u64, &mut fmt::Formatter<'_>) -> fmt::Result),
    Bytes(usize),
    Nested(&'static Shape),
}

/// Takes a field's full name and its bits, which count from the first byte's most significant.
pub type FieldVisitor<'a> = dyn FnMut(&dyn fmt::Display, Range<usize>) + 'a;

impl Shape {
    fn fields(&self, family: Family) -> impl Iterator<Item = (&ShapeField, Position)> {
        self.fields.iter().filter_map(move |field| match family {
            Family::Mthca => Some((field, field.mthca?)),
            Family::Mlx4 => Some((field, field.mlx4?)),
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
        for (field, position) in self.fields(family) {
            let (path, start) = (
                format_args!("{path}.{}", field.name),
                offset + position.offset,
            );
            match field.field_type {
                FieldType::Nested(shape) => shape.visit(family, &path, start, visit),
                FieldType::Bytes(len) => visit(&path, start * 8..(start + len) * 8),
                FieldType::Flag | FieldType::Number | FieldType::Code(_) => {
                    let (first, last) = position.span();
                    visit(&path, offset * 8 + first..offset * 8 + last + 1);
                }
            }
        }
    }

    /// The fields worth showing: all but numbers that are zero and flags that are clear.
    fn nonzero_fields(
        &self,
        family: Family,
        words: &[Word],
    ) -> impl Iterator<Item = (&ShapeField, Position)> {
        self.fields(family).filter(move |(field, position)| {
            let rest = &words[position.offset / 4..];
            match field.field_type {
                FieldType::Flag | FieldType::Number => position.read(words) != 0,
                FieldType::Code(_) => true,
                FieldType::Bytes(len) => rest.as_bytes()[..len].iter().any(|&byte| byte != 0),
                FieldType::Nested(shape) => !shape.is_zero(family, rest),
            }
        })
    }

    pub(crate) fn is_zero(&self, family: Family, words: &[Word]) -> bool {
        self.nonzero_fields(family, words).next().is_none()
    }

    /// Shows `words`, which hold the whole layout, as in `{state=INIT pd=7 serves{read write}}`.
    pub(crate) fn show(
        &self,
        family: Family,
        words: &[Word],
        f: &mut fmt::Formatter<'_>,
    ) -> fmt::Result {
        f.write_str("{")?;
        for (index, (field, position)) in self.nonzero_fields(family, words).enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { " " }, field.name)?;
            let rest = &words[position.offset / 4..];
            match field.field_type {
                FieldType::Flag => {}
                FieldType::Number => write!(f, "={}", Number(position.read(words)))?,
                FieldType::Code(name) => f
                    .write_str("=")
                    .and_then(|()| name(position.read(words), f))?,
                FieldType::Bytes(len) => write!(f, "={}", Hex(&rest.as_bytes()[..len]))?,
                FieldType::Nested(shape) => shape.show(family, rest, f)?,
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
