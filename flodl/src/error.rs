//! The one error type.

use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, Location};
use std::sync::Arc;

/// The result of every call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Sizes, lengths or ranks that do not fit together.
    Shape,
    /// An element type that the operation does not take.
    DType,
    /// Tensors on different devices, or a device of the wrong kind.
    Device,
    /// An axis, index or label out of range.
    Index,
    /// Some other argument that makes no sense.
    InvalidArgument,
    /// A gradient was asked of something that has none, or whose graph is gone.
    Autograd,
    /// The host or the device has too little memory. Work can go on afterwards.
    OutOfMemory,
    /// There is no GPU to use: the build, the driver or the device is missing.
    CudaUnavailable,
    /// The GPU has not got that far yet.
    NotReady,
    /// A kernel failed, which ends CUDA for this process.
    DeviceFault,
    /// The CUDA runtime refused a call. Work can go on afterwards.
    Cuda,
    /// libtorch could not be loaded.
    LibtorchUnavailable,
    /// libtorch does not implement this.
    Unsupported,
    /// A kernel's source does not compile. The message has the compiler's log.
    Compile,
    /// A compiled step no longer does what its replays did.
    StepChanged,
    /// The stream race check found two streams at the same memory, with no order between them.
    StreamRace,
    /// Code that a worker or a loader ran on its own thread panicked.
    Panicked,
    /// The ranks of a group disagree, or one has failed or cannot be reached.
    Distributed,
    /// Reading or writing failed.
    Io,
    /// A file does not hold what it should.
    Format,
    /// A state dict or a checkpoint has other keys or shapes than what it is loaded into.
    StateMismatch,
    /// Anything else.
    Other,
    /// Anomaly mode found a NaN or an infinity.
    NotFinite,
    /// The process that shared an event or a tensor has dropped it, or has ended.
    OwnerGone,
    /// A benchmark is slower than in an earlier run, or is missing.
    Regression,
}

/// What went wrong, in which operation, and on which line of the caller's code.
///
/// ```
/// # use flodl::{ErrorKind, Tensor};
/// let a = Tensor::zeros(&[2, 3], Default::default())?;
/// let error = a.matmul(&a).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Shape);
/// assert_eq!(error.op(), "matmul");
/// assert!(error.message().contains("f32[2, 3]"));
/// # Ok::<(), flodl::Error>(())
/// ```
///
/// `?` converts the standard library's errors of input, parsing and conversion, and [`Error::other`] any other.
#[derive(Clone)]
pub struct Error(Box<Details>);

type Foreign = dyn std::error::Error + Send + Sync;

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    site: Site,
    layer: Option<Layer>,
    /// It is only ever read.
    foreign: Option<Arc<AssertUnwindSafe<Box<Foreign>>>>,
}

/// The module in whose forward method an error arose.
#[derive(Clone)]
pub(crate) struct Layer {
    pub path: String,
    pub type_name: &'static str,
    /// The module at which the path starts, or none if the path is final.
    pub root: Option<ModuleId>,
}

/// Tells a module from all others while it stays where it is. A struct and its first field differ in type.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ModuleId {
    pub address: usize,
    /// A `Box` goes by the name of what it holds, which may be the type of the module that it is a field of.
    pub size: usize,
    pub type_name: &'static str,
}

impl Error {
    /// An error of your own, located at the caller's line.
    #[track_caller]
    pub fn new(kind: ErrorKind, op: &'static str, message: impl Into<String>) -> Self {
        Site::here(op).error(kind, message)
    }

    /// Another library's error, or a message, located at the caller's line.
    ///
    /// ```
    /// # use flodl::{Error, Result};
    /// fn width(settings: &str) -> Result<usize> {
    ///     let settings: serde_json::Value = serde_json::from_str(settings).map_err(|error| Error::other(error))?;
    ///     let width = settings["width"].as_str().ok_or_else(|| Error::other("no width"))?;
    ///     Ok(width.parse()?)
    /// }
    ///
    /// assert!(width("{").unwrap_err().downcast_ref::<serde_json::Error>().is_some());
    /// assert_eq!(width("{}").unwrap_err().message(), "no width");
    /// assert_eq!(width(r#"{"width": "64"}"#)?, 64);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// `map_err(Error::other)` works too, but its location is then in the standard library.
    #[track_caller]
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::wrapping(ErrorKind::Other, "external error", error.into())
    }

    #[track_caller]
    fn wrapping(kind: ErrorKind, op: &'static str, foreign: Box<Foreign>) -> Self {
        let mut error = Self::new(kind, op, foreign.to_string());
        error.0.foreign = Some(Arc::new(AssertUnwindSafe(foreign)));
        error
    }

    /// The error that `?` or [`other`](Self::other) made this one from, if it is an `E`.
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        self.0.foreign.as_ref()?.downcast_ref()
    }

    /// What to match on.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The operation that failed.
    pub fn op(&self) -> &str {
        self.0.site.op
    }

    /// The cause, without the operation or the location.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Where flodl was called from.
    pub fn location(&self) -> &'static Location<'static> {
        self.0.site.location
    }

    /// The path of the layer in which it arose, such as `blocks.3.attention`. It starts at the outermost
    /// module whose forward method is [hookable](crate::hooks::hookable).
    pub fn layer(&self) -> Option<&str> {
        self.in_layer().map(|layer| layer.path.as_str()).filter(|path| !path.is_empty())
    }

    pub(crate) fn in_layer(&self) -> Option<&Layer> {
        self.0.layer.as_ref()
    }

    pub(crate) fn with_layer(mut self, layer: Layer) -> Self {
        self.0.layer = Some(layer);
        self
    }

    fn place(&self) -> String {
        self.layer().zip(self.in_layer()).map_or(String::new(), |(path, layer)| {
            format!(" in layer `{path}` ({})", crate::text::without_paths(layer.type_name))
        })
    }

    /// The same error, as one of this operation and line.
    pub(crate) fn at(mut self, site: Site) -> Self {
        self.0.site = site;
        self
    }

    /// The same error, with the line of Python that an exported operation comes from.
    pub(crate) fn in_python(mut self, line: &str) -> Self {
        self.0.message = format!("{}; in Python at {line}", self.0.message);
        self
    }

    /// The same error, with its message saying what it happened in.
    pub(crate) fn within(mut self, whole: impl fmt::Display) -> Self {
        self.0.message = format!("{whole}: {}", self.0.message);
        self
    }
}

/// The same as `Display`, since this is the form that `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { site, message, .. } = &*self.0;
        write!(f, "{}{}: {message} (at {})", site.op, self.place(), site.location)
    }
}

impl std::error::Error for Error {
    /// A foreign error's own text is the message, so the chain goes on with its cause.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.foreign.as_ref()?.source()
    }
}

macro_rules! conversions {
    ($($kind:ident $op:literal: $($foreign:ty),*;)*) => {$($(
        impl From<$foreign> for Error {
            #[track_caller]
            fn from(error: $foreign) -> Self {
                Self::wrapping(ErrorKind::$kind, $op, error.into())
            }
        }
    )*)*};
}

conversions! {
    Io "input or output": std::io::Error;
    Format "parse": std::num::ParseIntError, std::num::ParseFloatError, std::str::ParseBoolError;
    Format "from_utf8": std::str::Utf8Error, std::string::FromUtf8Error;
    InvalidArgument "try_from": std::num::TryFromIntError;
    Other "external error": Box<dyn std::error::Error + Send + Sync>;
}

/// A public operation and the line that called it. Unlike `#[track_caller]`, it reaches closures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    pub op: &'static str,
    pub location: &'static Location<'static>,
}

impl Site {
    #[track_caller]
    pub const fn here(op: &'static str) -> Self {
        Self { op, location: Location::caller() }
    }

    #[cold]
    pub fn error(self, kind: ErrorKind, message: impl Into<String>) -> Error {
        Error(Box::new(Details {
            kind,
            message: message.into(),
            site: self,
            layer: None,
            foreign: None,
        }))
    }

    /// The error that stands for a panic that was caught.
    pub fn panicked(self, who: &str, payload: &(dyn Any + Send)) -> Error {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("with no message");
        self.error(ErrorKind::Panicked, format!("{who} panicked: {text}"))
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` at {}", self.op, self.location)
    }
}

/// Returns an error of the given kind from the enclosing function unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $site:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($site.error($crate::error::ErrorKind::$kind, format!($($message)+)));
        }
    };
}
pub(crate) use ensure;

/// Tells the user something that is not an error. A closed standard error is no reason to panic.
pub(crate) fn notice(message: impl fmt::Display) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("flodl: {message}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_one_pointer_wide_and_crosses_threads() {
        fn crosses_threads<T: Send + Sync + 'static>() {}
        crosses_threads::<Error>();
        assert_eq!(size_of::<Result<()>>(), size_of::<usize>());
    }

    #[test]
    fn the_text_has_the_op_the_cause_and_the_line() {
        let (error, line) = (Error::new(ErrorKind::Other, "fold", "no crease"), line!());
        let expected = format!("fold: no crease (at {}:{line}:", file!());
        assert!(error.to_string().starts_with(&expected), "{error}");
    }
}
