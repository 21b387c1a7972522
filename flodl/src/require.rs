//! `ensure!`, for the modules that are built on the public API alone.

/// Returns an error of the given kind, in the given operation, unless the condition holds.
macro_rules! require {
    ($condition:expr, $op:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(::flodl::Error::new(::flodl::ErrorKind::$kind, $op, format!($($message)+)));
        }
    };
}
pub(crate) use require;
