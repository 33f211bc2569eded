//! An exception of a user's kernel, carried through the lab in an [`Error`].

use undivided::{Error, ErrorKind};

/// It ends the class and the message. Python's strings may hold it, so it is taken out of them.
const SEPARATOR: char = '\0';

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

/// What any error says, without a traceback.
pub fn message(error: &Error) -> String {
    Exception::within(error).map_or_else(|| error.to_string(), |raised| format!("{}: {}", raised.class, raised.message))
}
