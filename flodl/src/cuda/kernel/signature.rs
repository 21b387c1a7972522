//! A kernel's parameters, as the compiler saw them.

use std::fmt;

use crate::DType;

/// C++ that must follow the source.
pub(super) const PROBE: &str = include_str!("signature.cuh");

/// The C++ expression whose mangled name encodes the kernel's parameter types.
pub(super) fn probe_of(kernel: &str) -> String {
    format!("flodl_signature::probe<decltype(flodl_signature::of(&{kernel}))>")
}

/// In the order of their numbers in `signature.cuh`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// `void`, or a struct whose fields are not known.
    Other,
    Integer,
    Float,
    Half,
    BFloat,
    Bool,
    Struct,
}

impl Kind {
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Bool,
            DType::F16 => Self::Half,
            DType::BF16 => Self::BFloat,
            DType::F8E4M3 | DType::F8E5M2 => Self::Integer,
            _ if dtype.is_floating_point() => Self::Float,
            _ if dtype.is_complex() => Self::Other,
            _ => Self::Integer,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Access {
    Value,
    Read,
    Write,
}

/// A kernel parameter or struct field. For a pointer, all fields but `access` describe the type pointed to.
#[derive(Debug)]
pub(super) struct Parameter {
    pub access: Access,
    pub kind: Kind,
    pub size: usize,
    pub alignment: usize,
    pub fields: Signature,
}

/// A kernel's parameters, or a struct's fields.
#[derive(Debug, Default)]
pub(super) struct Signature(pub Vec<Parameter>);

impl Signature {
    /// In a symbol, each number is between `Ly` and `E`. Zeros only fill arrays.
    pub fn from_probe(symbol: &str) -> Option<Self> {
        let codes = symbol.split("Ly").skip(1).map(|text| text.split_once('E')?.0.parse().ok());
        Self::from_codes(
            &mut codes.collect::<Option<Vec<_>>>()?.into_iter().filter(|&code| code != 0),
        )
    }

    /// Parses parameters up to the end of the current struct, or of the codes.
    fn from_codes(codes: &mut dyn Iterator<Item = usize>) -> Option<Self> {
        use {Access::*, Kind::*};
        const END: usize = 7;
        let mut parameters = Vec::new();
        while let Some(code) = codes.next().filter(|&code| code != END) {
            let kind = *[Other, Integer, Float, Half, BFloat, Bool, Struct].get(code & 0xf)?;
            parameters.push(Parameter {
                kind,
                access: *[Value, Read, Write].get(code >> 4 & 0xf)?,
                alignment: code >> 8 & 0xffff,
                size: code >> 24,
                fields: if kind == Struct { Self::from_codes(codes)? } else { Self::default() },
            });
        }
        Some(Self(parameters))
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["", "*const ", "*mut "][self.access as usize])?;
        match self.kind {
            Kind::Other => write!(f, "[{} bytes]", self.size),
            Kind::Integer => write!(f, "i{}", 8 * self.size),
            Kind::Float | Kind::Half => write!(f, "f{}", 8 * self.size),
            Kind::BFloat => f.write_str("bf16"),
            Kind::Bool => f.write_str("bool"),
            Kind::Struct => write!(f, "struct{}", self.fields),
        }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({})", Vec::from_iter(self.0.iter().map(Parameter::to_string)).join(", "))
    }
}
