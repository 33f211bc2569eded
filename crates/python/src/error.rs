//! Our errors as Python's exceptions.

use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::{PyErr, Python};
use undivided::{Error, ErrorKind};

/// What `?` turns both our errors and Python's into.
pub struct Raised(PyErr);

pub type Outcome<T> = Result<T, Raised>;

impl Raised {
    pub fn is_bad_argument(&self, py: Python) -> bool {
        self.0.is_instance_of::<PyTypeError>(py) || self.0.is_instance_of::<PyValueError>(py)
    }
}

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        Self(match error.kind() {
            ErrorKind::Value | ErrorKind::Unsupported => PyValueError::new_err(message),
            ErrorKind::Type => PyTypeError::new_err(message),
            ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        })
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        raised.0
    }
}
