//! The one error type of every operation.

use undivided_expr::function::Fault;

/// The result of any operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument has a wrong shape, value or device.
    Value,
    /// An argument has a wrong element type.
    Type,
    /// The problem is well formed, but the device cannot run it.
    Unsupported,
    /// The host or the device has too little memory. Later calls work.
    OutOfMemory,
    /// The GPU or its driver is missing or has failed.
    Device,
    /// The caller asked a running call to stop. Its outputs hold nothing of use.
    Interrupted,
}

/// A failed operation. The message names the argument, what was expected and what came.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// An error of `kind`.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Not `From`: a second conversion would leave callers' closures with `?` in need of annotations.
    pub(crate) fn of_function(fault: Fault) -> Self {
        match fault {
            Fault::Type(message) => Self::new(ErrorKind::Type, message),
            Fault::Value(message) => Self::new(ErrorKind::Value, message),
        }
    }
}

/// Returns an error of the named kind unless the condition holds: `ensure!(a == b, Value, "…")`.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)));
        }
    };
}
