//! A kernel's source with a hole for each number that may come from a size.
//!
//! ```text
//! template:     for (...; row < Index($); row += Index($))
//! specialised:  for (...; row < Index(n0); row += 528)
//! ```
//!
//! While a source is being written, a hole is text too: `@literal|general|value|cause@`.

use std::fmt::{Display, Write};

/// These stand for the size parameters where a function declares them, and where a call passes them on.
pub(super) const SIZE_PARAMETERS: &str = "/*size parameters*/";
pub(super) const SIZE_ARGUMENTS: &str = "/*size arguments*/";

/// A specialisation for this `value` alone has `literal` here, and one for several values has `general`.
/// A `$` in that is a `u64` parameter which holds the value.
///
/// `cause` is the size that the value is derived from, as a number of blocks is from a number of rows. The hole stops
/// being literal as soon as `cause` changes, or each derived value would cost its own compilation.
pub(super) fn hole(
    literal: impl Display,
    general: impl Display,
    value: u64,
    cause: usize,
) -> String {
    format!("@{literal}|{general}|{value}|{cause}@")
}

/// A hole for a choice that needs no parameter, because `general` is right for every size.
pub(super) fn choice<T: Display + Copy + Into<u64>>(chosen: T, general: T, cause: usize) -> String {
    hole(chosen, general, chosen.into(), cause)
}

/// A hole for a count, a stride or an offset, where the type `Index` is defined.
pub(super) fn size(value: usize) -> String {
    derived_size(value, value)
}

pub(super) fn derived_size(value: usize, cause: usize) -> String {
    hole(value, "Index($)", value as u64, cause)
}

/// What a specialisation does with a hole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Filling {
    /// It serves only this value and cause.
    Literal(u64, usize),
    Parameter(usize),
    /// It has the hole's general form, which needs no parameter.
    General,
}

pub(super) struct Hole<'a> {
    /// The source between the previous hole and this one.
    before: &'a str,
    literal: &'a str,
    general: &'a str,
    pub value: u64,
    pub cause: usize,
}

impl Hole<'_> {
    pub fn as_literal(&self) -> Filling {
        Filling::Literal(self.value, self.cause)
    }

    pub fn takes_parameter(&self) -> bool {
        self.general.contains('$')
    }
}

pub(super) struct Template<'a> {
    pub holes: Vec<Hole<'a>>,
    end: &'a str,
}

impl<'a> Template<'a> {
    pub fn parse(mut text: &'a str) -> Self {
        let next = |text: &'a str| {
            let (before, text) = text.split_once('@')?;
            let (literal, text) = text.split_once('|')?;
            let (general, text) = text.split_once('|')?;
            let (value, text) = text.split_once('|')?;
            let (cause, rest) = text.split_once('@')?;
            let (value, cause) = (value.parse().ok()?, cause.parse().ok()?);
            Some((Hole { before, literal, general, value, cause }, rest))
        };
        let mut holes = Vec::new();
        while let Some((hole, rest)) = next(text) {
            holes.push(hole);
            text = rest;
        }
        Self { holes, end: text }
    }

    /// The same for all kernels that differ only in the values of their holes.
    pub fn key(&self) -> String {
        let pieces = self.holes.iter().flat_map(|hole| [hole.before, "@", hole.general, "@"]);
        pieces.chain([self.end]).collect()
    }

    /// The source of a specialisation that has this many size parameters.
    pub fn source(&self, fillings: &[Filling], parameters: usize) -> String {
        let mut source = String::new();
        for (hole, filling) in self.holes.iter().zip(fillings) {
            source += hole.before;
            match filling {
                Filling::Literal(..) => source += hole.literal,
                Filling::Parameter(at) => source += &hole.general.replace('$', &format!("n{at}")),
                Filling::General => source += hole.general,
            }
        }
        source += self.end;
        let list = |prefix: &str| {
            (0..parameters).fold(String::new(), |mut list, at| {
                let _ = write!(list, ", {prefix}n{at}");
                list
            })
        };
        source.replace(SIZE_PARAMETERS, &list("u64 ")).replace(SIZE_ARGUMENTS, &list(""))
    }
}
