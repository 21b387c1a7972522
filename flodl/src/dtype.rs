//! Element types, and the Rust types that match them.

use std::fmt;

use half::{bf16, f16};
use num_complex::Complex;

macro_rules! dtypes {
    ($($(#[$attribute:meta])* $variant:ident = $code:literal, $name:literal, $size:literal $(, $rust:ty)?;)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[doc = concat!("`", stringify!($rust), "`")])? $(#[$attribute])* $variant,)*
        }

        impl DType {
            /// The size of one element in bytes.
            pub fn size(self) -> usize {
                match self { $(Self::$variant => $size,)* }
            }

            /// libtorch's `ScalarType`.
            pub(crate) fn code(self) -> i32 {
                match self { $(Self::$variant => $code,)* }
            }

            pub(crate) fn from_name(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)* _ => None }
            }

            pub(crate) fn from_code(code: i32) -> Option<Self> {
                match code { $($code => Some(Self::$variant),)* _ => None }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name,)* })
            }
        }

        $($(
            const _: () = assert!(size_of::<$rust>() == $size);
            impl sealed::Sealed for $rust {}
            impl Element for $rust {
                const DTYPE: DType = DType::$variant;
            }
        )?)*
    };
}

dtypes! {
    Bool = 11, "bool", 1, bool;
    U8 = 0, "u8", 1, u8;
    I8 = 1, "i8", 1, i8;
    I16 = 2, "i16", 2, i16;
    I32 = 3, "i32", 4, i32;
    I64 = 4, "i64", 8, i64;
    F16 = 5, "f16", 2, f16;
    BF16 = 15, "bf16", 2, bf16;
    #[default]
    F32 = 6, "f32", 4, f32;
    F64 = 7, "f64", 8, f64;
    Complex64 = 9, "complex64", 8, Complex<f32>;
    Complex128 = 10, "complex128", 16, Complex<f64>;
    /// `float8_e4m3fn`: up to ±448, with three bits of fraction and no infinity. Few operations take the
    /// 8-bit floats, and no Rust type stands for them, so convert with `to_dtype`.
    F8E4M3 = 24, "f8e4m3", 1;
    /// `float8_e5m2`: up to ±57,344, with two bits of fraction.
    F8E5M2 = 23, "f8e5m2", 1;
}

impl DType {
    /// Whether it is `F16`, `BF16`, `F32`, `F64` or an 8-bit float.
    pub fn is_floating_point(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64 | Self::F8E4M3 | Self::F8E5M2)
    }

    /// Whether it is `Complex64` or `Complex128`, which are named for their total bits.
    pub fn is_complex(self) -> bool {
        matches!(self, Self::Complex64 | Self::Complex128)
    }
}

/// A Rust type that is laid out as the elements of some [`DType`] are. It is sealed.
pub trait Element: sealed::Sealed + Copy + Default + Send + Sync + 'static {
    /// That dtype.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}
