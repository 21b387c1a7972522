//! What a kernel can be given.

use std::fmt;

use super::TensorMap;
use crate::{DType, Tensor, bf16, f16};

/// A tensor for a pointer, `None` for a null one, a number of the parameter's size and kind, [`Fields`] for a
/// struct, or a [`TensorMap`]. For a `Parameter` or a `Buffer`, pass `&*weight`. It is sealed.
pub trait Argument: sealed::Sealed {}

impl<T: sealed::Sealed + ?Sized> Argument for T {}

/// A struct that a kernel takes by value, as an argument for each of its fields. An array takes one for each
/// element, and a nested struct or a vector such as `int2` takes another `Fields`.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [&'a dyn Argument]);

impl fmt::Debug for Fields<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|field| field.given())).finish()
    }
}

pub(super) use sealed::Given;

mod sealed {
    #[derive(Clone, Copy, Debug)]
    pub enum Given<'a> {
        Tensor(&'a crate::Tensor),
        Null,
        Struct(super::Fields<'a>),
        Map(super::TensorMap<'a>),
        /// An unsigned integer has the dtype of the signed one.
        Number {
            name: &'static str,
            dtype: crate::DType,
            bits: u64,
        },
    }

    pub trait Sealed {
        fn given(&self) -> Given<'_>;
    }
}

impl sealed::Sealed for Tensor {
    fn given(&self) -> Given<'_> {
        Given::Tensor(self)
    }
}

impl sealed::Sealed for Fields<'_> {
    fn given(&self) -> Given<'_> {
        Given::Struct(*self)
    }
}

impl sealed::Sealed for TensorMap<'_> {
    fn given(&self) -> Given<'_> {
        Given::Map(*self)
    }
}

impl<T: sealed::Sealed> sealed::Sealed for &T {
    fn given(&self) -> Given<'_> {
        T::given(self)
    }
}

impl<T: AsRef<Tensor>> sealed::Sealed for Option<T> {
    fn given(&self) -> Given<'_> {
        self.as_ref().map_or(Given::Null, |tensor| Given::Tensor(tensor.as_ref()))
    }
}

macro_rules! numbers {
    ($($($number:ty = $dtype:ident),* => |$value:ident| $bits:expr;)*) => {$($(
        impl sealed::Sealed for $number {
            fn given(&self) -> Given<'_> {
                let $value = *self;
                Given::Number { name: stringify!($number), dtype: DType::$dtype, bits: $bits as u64 }
            }
        }
    )*)*};
}

numbers! {
    bool = Bool, i8 = I8, i16 = I16, i32 = I32, i64 = I64, isize = I64 => |value| value;
    u8 = U8, u16 = I16, u32 = I32, u64 = I64, usize = I64 => |value| value;
    f16 = F16, bf16 = BF16, f32 = F32, f64 = F64 => |value| value.to_bits();
}
