//! Lets Python's signal handlers run during a long CPU call, so that Ctrl-C stops it.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// Each look takes the GIL, which another thread may hold for milliseconds.
const INTERVAL: Duration = Duration::from_millis(100);

enum Watch {
    Off,
    /// Since the last look, if the call has asked yet.
    On(Option<Instant>),
    Raised(PyErr),
}

thread_local!(static WATCH: Cell<Watch> = const { Cell::new(Watch::Off) });

/// Runs `work`, which does not hold the GIL. An exception that a handler raises meanwhile stops it, and is returned.
pub fn watching<T>(work: impl FnOnce() -> T) -> PyResult<T> {
    let outer = WATCH.replace(Watch::On(None));
    let result = work();
    match WATCH.replace(outer) {
        Watch::Raised(exception) => Err(exception),
        _ => Ok(result),
    }
}

/// The CPU's kernels ask this between their tasks.
pub fn should_stop() -> bool {
    let watch = match WATCH.replace(Watch::Off) {
        Watch::On(None) => Watch::On(Some(Instant::now())),
        Watch::On(Some(last)) if last.elapsed() >= INTERVAL => {
            Python::attach(|py| py.check_signals()).map_or_else(Watch::Raised, |()| Watch::On(Some(Instant::now())))
        }
        unchanged => unchanged,
    };
    let stops = matches!(watch, Watch::Raised(_));
    WATCH.set(watch);
    stops
}
