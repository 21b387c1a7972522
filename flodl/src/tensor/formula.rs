//! What [`formula!`](crate::formula) expands to.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::{Operand, Resolved, Tensor};
use crate::error::{ErrorKind, Result, Site};
use crate::scalar::Scalar;

/// A part of a formula: a tensor, a number, or the first error.
#[derive(Debug)]
pub struct Term(Result<Resolved>);

/// It takes a reference, so that a formula consumes none of its variables.
pub trait ToTerm {
    /// Another handle to it, or a copy of a number.
    fn to_formula_term(&self) -> Term;
}

impl<T: Into<Scalar> + Copy> ToTerm for T {
    fn to_formula_term(&self) -> Term {
        Term((*self).resolve())
    }
}

impl ToTerm for Tensor {
    fn to_formula_term(&self) -> Term {
        Term(self.resolve())
    }
}

impl ToTerm for Result<Tensor> {
    fn to_formula_term(&self) -> Term {
        Term(self.clone().resolve())
    }
}

impl Term {
    /// The value of a whole formula.
    #[track_caller]
    pub fn finish(self) -> Result<Tensor> {
        match self.0? {
            Resolved::Tensor(tensor) => Ok(tensor),
            Resolved::Number(_) => {
                Err(Site::here("formula").error(ErrorKind::InvalidArgument, "it has no tensor"))
            }
        }
    }
}

/// Python's arithmetic: integers stay integers where `whole` gives one.
#[track_caller]
fn of_numbers(
    numbers: [Scalar; 2],
    whole: fn(i64, i64) -> Option<i64>,
    real: fn(f64, f64) -> f64,
) -> Result<Resolved> {
    let number = match numbers {
        [Scalar::Int(a), Scalar::Int(b)] => {
            whole(a, b).map_or(real(a as f64, b as f64).into(), Scalar::Int)
        }
        [Scalar::Int(a), Scalar::Float(b)] => real(a as f64, b).into(),
        [Scalar::Float(a), Scalar::Int(b)] => real(a, b as f64).into(),
        [Scalar::Float(a), Scalar::Float(b)] => real(a, b).into(),
        [a, b] => {
            let message = format!("compute with {a} and {b} outside the formula");
            return Err(Site::here("formula").error(ErrorKind::InvalidArgument, message));
        }
    };
    Ok(Resolved::Number(number))
}

macro_rules! operators {
    ($($trait:ident $method:ident: $forward:ident, $reflected:ident, $whole:expr;)*) => {$(
        impl $trait for Term {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: Self) -> Self {
                Self(match (self.0, other.0) {
                    (Err(error), _) | (_, Err(error)) => Err(error),
                    (Ok(Resolved::Tensor(left)), Ok(right)) => left.$forward(right).resolve(),
                    (Ok(Resolved::Number(left)), Ok(Resolved::Tensor(right))) => {
                        right.$reflected(left).resolve()
                    }
                    (Ok(Resolved::Number(left)), Ok(Resolved::Number(right))) => {
                        of_numbers([left, right], $whole, f64::$method)
                    }
                })
            }
        }
    )*};
}

operators! {
    Add add: plus, plus, i64::checked_add;
    Sub sub: minus, taken_from, i64::checked_sub;
    Mul mul: times, times, i64::checked_mul;
    Div div: over, dividing, |_, _| None;
}

impl Neg for Term {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        match self.0 {
            Ok(Resolved::Tensor(tensor)) => Self(tensor.negated().resolve()),
            other => Self(other) * (-1).to_formula_term(),
        }
    }
}
