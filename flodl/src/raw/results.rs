//! What an operator returns, as Rust's types.

use super::{Handle, Owned, Value, View};
use crate::dtype::DType;
use crate::scalar::Scalar;

/// Something that an operator returns. It runs below C++ frames, so it must not panic.
pub trait FromResults: Sized {
    fn from_results(results: &[Value<'_>]) -> Option<Self>;
}

/// A result, and all that the operator gave.
pub struct WithAll<T>(pub T, pub Vec<Owned>);

impl<T: FromResults> FromResults for WithAll<T> {
    fn from_results(results: &[Value<'_>]) -> Option<Self> {
        let all = results.iter().map(|result| Owned::of(result).unwrap_or(Owned::None));
        Some(Self(T::from_results(results)?, all.collect()))
    }
}

/// For an operator that works in place, whatever it returns.
impl FromResults for () {
    fn from_results(_: &[Value<'_>]) -> Option<Self> {
        Some(())
    }
}

impl FromResults for Handle {
    fn from_results(results: &[Value<'_>]) -> Option<Self> {
        match results.first()?.view() {
            View::Tensor(tensor) => Some(tensor.clone()),
            _ => None,
        }
    }
}

impl FromResults for Scalar {
    fn from_results(results: &[Value<'_>]) -> Option<Self> {
        match results.first()?.view() {
            View::Number(number) => Some(number),
            _ => None,
        }
    }
}

impl<T: FromResults> FromResults for Vec<T> {
    fn from_results(results: &[Value<'_>]) -> Option<Self> {
        match results.first()?.view() {
            View::List(items) => items.chunks(1).map(T::from_results).collect(),
            _ => None,
        }
    }
}

impl FromResults for bool {
    fn from_results(results: &[Value<'_>]) -> Option<Self> {
        if let Scalar::Bool(flag) = Scalar::from_results(results)? { Some(flag) } else { None }
    }
}

impl FromResults for DType {
    fn from_results(results: &[Value<'_>]) -> Option<Self> {
        let Scalar::Int(code) = Scalar::from_results(results)? else { return None };
        Self::from_code(code.try_into().ok()?)
    }
}

impl<T: FromResults> FromResults for (T, T) {
    fn from_results(results: &[Value<'_>]) -> Option<Self> {
        Some((T::from_results(results)?, T::from_results(results.get(1..)?)?))
    }
}

impl<T: FromResults> FromResults for (T, T, T) {
    fn from_results(results: &[Value<'_>]) -> Option<Self> {
        let (second, third) = FromResults::from_results(results.get(1..)?)?;
        Some((T::from_results(results)?, second, third))
    }
}

/// All of an operator's results.
pub struct Results(pub Vec<Owned>);

impl FromResults for Results {
    fn from_results(results: &[Value<'_>]) -> Option<Self> {
        results.iter().map(Owned::of).collect::<Option<_>>().map(Self)
    }
}
