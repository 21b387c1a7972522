//! `+`, `-`, `*`, `/` and their forms in place.

use std::ops::{Add, Div, Mul, Sub};

use super::Tensor;
use crate::error::{Result, Site};
use crate::raw::aten;
use crate::scalar::Scalar;

/// The other side of an operator or a comparison: a tensor, a reference to one, a number, or a
/// `Result<Tensor>`, whose error is passed on. It is sealed.
///
/// An operator returns a `Result`. One of its sides may be a `Result` if the other is a tensor. A
/// number on the left is an `f64` or an `i64`. [`formula!`](crate::formula) has neither limit.
///
/// ```
/// # use flodl::Tensor;
/// # let keep = Tensor::full(&[2], 0.25, Default::default())?;
/// # let (state, new) = (keep.ones_like()?, keep.zeros_like()?);
/// let state = ((&keep * &state)? + (1.0 - &keep)? * new.tanh())?;
/// # assert_eq!(state.to_vec::<f32>()?, [0.25; 2]);
/// # Ok::<(), flodl::Error>(())
/// ```
pub trait Operand {
    #[doc(hidden)]
    fn resolve(self) -> Result<Resolved>;
}

/// Outside crates cannot name this, which is what seals [`Operand`].
#[derive(Debug)]
pub enum Resolved {
    Tensor(Tensor),
    Number(Scalar),
}

impl<T: Into<Scalar>> Operand for T {
    fn resolve(self) -> Result<Resolved> {
        Ok(Resolved::Number(self.into()))
    }
}

impl Operand for Resolved {
    fn resolve(self) -> Result<Resolved> {
        Ok(self)
    }
}

impl Operand for Tensor {
    fn resolve(self) -> Result<Resolved> {
        Ok(Resolved::Tensor(self))
    }
}

impl Operand for &Tensor {
    fn resolve(self) -> Result<Resolved> {
        Ok(Resolved::Tensor(self.clone()))
    }
}

impl Operand for Result<Tensor> {
    fn resolve(self) -> Result<Resolved> {
        self.map(Resolved::Tensor)
    }
}

/// Calls the overload that suits the operand. A number made into a tensor would promote dtypes
/// wrongly.
macro_rules! with_operand {
    ($with_tensor:literal, $with_number:literal, $this:expr, $other:expr) => {
        match $other.resolve()? {
            $crate::tensor::Resolved::Tensor(other) => {
                $crate::raw::aten!($with_tensor, $this, other)
            }
            $crate::tensor::Resolved::Number(other) => {
                $crate::raw::aten!($with_number, $this, other)
            }
        }
    };
}
pub(super) use with_operand;

/// The four operators and negation, with a tensor-like type on the left.
macro_rules! arithmetic {
    ($($left:ty),*) => {$(
        $crate::tensor::arithmetic!(@one $left, Add add plus);
        $crate::tensor::arithmetic!(@one $left, Sub sub minus);
        $crate::tensor::arithmetic!(@one $left, Mul mul times);
        $crate::tensor::arithmetic!(@one $left, Div div over);

        impl std::ops::Neg for $left {
            type Output = Result<Tensor>;

            #[track_caller]
            fn neg(self) -> Result<Tensor> {
                self.negated()
            }
        }
    )*};
    (@one $left:ty, $trait:ident $method:ident $work:ident) => {
        impl<R: $crate::tensor::Operand> std::ops::$trait<R> for $left {
            type Output = Result<Tensor>;

            #[track_caller]
            fn $method(self, other: R) -> Result<Tensor> {
                self.$work(other)
            }
        }
    };
}
pub(crate) use arithmetic;

arithmetic!(Tensor, &Tensor);

/// The four operators with a tensor on the right, and a `Result` or a number on the left.
///
/// There is one number type for each kind of literal. With more, Rust could not infer the type of
/// `(1.0 - &x)?`.
macro_rules! reflected {
    ($($right:ty),*) => {$(
        reflected!(@one $right, Add add plus);
        reflected!(@one $right, Sub sub taken_from);
        reflected!(@one $right, Mul mul times);
        reflected!(@one $right, Div div dividing);
    )*};
    (@one $right:ty, $trait:ident $method:ident $work:ident) => {
        reflected!(@impl $trait $method, Result<Tensor>, $right, |left, right| left?.$method(right));
        reflected!(@impl $trait $method, f64, $right, |left, right| right.$work(Scalar::from(left)));
        reflected!(@impl $trait $method, i64, $right, |left, right| right.$work(Scalar::from(left)));
    };
    (@impl $trait:ident $method:ident, $left:ty, $right:ty, |$a:ident, $b:ident| $body:expr) => {
        impl $trait<$right> for $left {
            type Output = Result<Tensor>;

            #[track_caller]
            fn $method(self, $b: $right) -> Result<Tensor> {
                let $a = self;
                $body
            }
        }
    };
}

reflected!(Tensor, &Tensor);

macro_rules! binary {
    ($($(#[$doc:meta])* $visibility:vis fn $name:ident -> $result:ty = $tensor:literal, $number:literal;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        $visibility fn $name(&self, other: impl $crate::tensor::Operand) -> $crate::Result<$result> {
            $crate::tensor::operators::with_operand!($tensor, $number, self, other)
        }
    )*};
}
pub(super) use binary;

macro_rules! in_place {
    ($($(#[$doc:meta])* fn $name:ident = $tensor:literal, $number:literal;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, other: impl $crate::tensor::Operand) -> $crate::Result<()> {
            with_operand!($tensor, $number, self, other.resolve()?.pointwise_source_for(self)?)
        }
    )*};
}

/// # Arithmetic in place
impl Tensor {
    binary! {
        pub(crate) fn plus -> Self = "add.Tensor", "add.Scalar";
        pub(crate) fn minus -> Self = "sub.Tensor", "sub.Scalar";
        pub(crate) fn times -> Self = "mul.Tensor", "mul.Scalar";
        pub(crate) fn over -> Self = "div.Tensor", "div.Scalar";
    }

    in_place! {
        /// Adds `other`.
        fn add_ = "add_.Tensor", "add_.Scalar";
        /// Subtracts `other`.
        fn sub_ = "sub_.Tensor", "sub_.Scalar";
        /// Multiplies by `other`.
        fn mul_ = "mul_.Tensor", "mul_.Scalar";
        /// Divides by `other`.
        fn div_ = "div_.Tensor", "div_.Scalar";
    }

    #[track_caller]
    pub(crate) fn negated(&self) -> Result<Self> {
        aten!("neg", self)
    }

    #[track_caller]
    pub(super) fn taken_from(&self, number: Scalar) -> Result<Self> {
        aten!(Site::here("sub") => "rsub.Scalar", self, number)
    }

    #[track_caller]
    pub(super) fn dividing(&self, number: Scalar) -> Result<Self> {
        self.reciprocal()?.times(number)
    }
}
