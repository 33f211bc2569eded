//! The lab's errors.

use undivided::{Error, ErrorKind};

/// An error in the user's arguments or files.
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Value, message)
}

/// Puts `context`, such as a file's or a workload's name, before an error's message.
pub fn in_context(context: impl std::fmt::Display, error: &Error) -> Error {
    Error::new(error.kind(), format!("{context}: {error}"))
}

/// Separates the fields of a packed exception. It is removed from the fields themselves.
const SEPARATOR: char = '\0';

/// A Python exception from a user's kernel, packed into the message of an [`Error`] while it crosses the lab.
pub struct Exception {
    pub class: String,
    pub message: String,
    pub traceback: String,
}

impl Exception {
    pub fn into_error(self, kind: ErrorKind) -> Error {
        let parts = [self.class, self.message, self.traceback].map(|part| part.replace(SEPARATOR, " "));
        Error::new(kind, parts.join(&SEPARATOR.to_string()))
    }

    pub fn within(error: &Error) -> Option<Self> {
        let text = error.to_string();
        let [class, message, traceback] =
            text.split(SEPARATOR).map(String::from).collect::<Vec<_>>().try_into().ok()?;
        Some(Self { class, message, traceback })
    }
}

/// An error's message, without the traceback if it is a packed exception.
pub fn message(error: &Error) -> String {
    Exception::within(error).map_or_else(|| error.to_string(), |raised| format!("{}: {}", raised.class, raised.message))
}
