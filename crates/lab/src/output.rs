//! What the command prints, and its progress bar.

use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use undivided::{Error, ErrorKind, Result};

pub fn print(text: &str) -> Result<()> {
    let mut output = io::stdout().lock();
    output.write_all(text.as_bytes()).and_then(|()| output.flush()).map_err(|error| {
        let kind = if error.kind() == io::ErrorKind::BrokenPipe { ErrorKind::Interrupted } else { ErrorKind::Value };
        Error::new(kind, format!("the output cannot be written: {error}"))
    })
}

pub fn warn(text: &str) {
    // There is nowhere to report a failure.
    let _ = writeln!(io::stderr(), "warning: {text}");
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..100e-6 => format!("{:.2} µs", seconds * 1e6),
        ..10e-3 => format!("{:.1} µs", seconds * 1e6),
        _ => format!("{:.2} ms", seconds * 1e3),
    }
}

/// Formats TFLOP/s or TB/s.
pub fn throughput(rate: f64) -> String {
    let decimals = match rate {
        ..0.01 => 5,
        ..10.0 => 3,
        _ => 1,
    };
    format!("{rate:.decimals$}")
}

/// A bar on the standard error, if that is a terminal. It has no thread of its own, which would disturb the clocks.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(steps: usize) -> Self {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}").expect("it is valid");
        Self(ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear))
    }

    pub fn begin(&self, name: &str) {
        self.0.set_message(name.to_owned());
    }

    /// Ends a step, and prints `text` above the bar.
    pub fn end(&self, text: &str) -> Result<()> {
        self.0.inc(1);
        self.0.suspend(|| print(text))
    }
}
