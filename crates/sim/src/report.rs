//! What the simulator says when a launch goes wrong.

use std::fmt;

/// The kind of a [`Report`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The text holds something that the simulator does not model.
    Unsupported,
    /// The driver would refuse the launch or one of its tensor maps.
    BadLaunch,
    OutOfBounds,
    Misaligned,
    /// No warp can go on, or one never ends.
    Deadlock,
    /// A register was touched while a wgmma in flight used it.
    RegisterInUse,
    /// Nothing orders two accesses to the same memory, of which one writes.
    Race,
    /// TMA or wgmma was given data that no fence had made visible to it.
    MissingFence,
    /// An instruction was used in a way that PTX leaves undefined.
    Undefined,
    /// The plan did not leave its flags zero.
    FlagsLeftSet,
}

/// A fault, and where it happened.
#[derive(Clone)]
pub struct Report {
    pub fault: Fault,
    /// The line of the kernel's text, from 1, if one instruction is to blame.
    pub line: Option<u32>,
    pub message: String,
}

/// Boxed, since every simulated instruction returns one.
pub type Result<T> = std::result::Result<T, Box<Report>>;

impl Report {
    #[cold]
    pub(crate) fn new(fault: Fault, message: String) -> Box<Self> {
        Box::new(Self { fault, line: None, message })
    }

    /// Says where it happened, and quotes every line of `text` that the report mentions.
    pub(crate) fn placed(mut self: Box<Self>, place: &str, line: Option<u32>, text: &str) -> Box<Self> {
        let at = line.map(|line| format!(", line {line}")).unwrap_or_default();
        let message = format!("{place}{at}: {}", self.message);
        let number = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<usize>().ok();
        let mut mentioned: Vec<usize> = message.split("line ").skip(1).filter_map(number).collect();
        mentioned.sort_unstable();
        mentioned.dedup();
        let quote =
            |&line: &usize| Some(format!("\n{line:>8} | {}", abridged(text.lines().nth(line.checked_sub(1)?)?)));
        self.message = message + &mentioned.iter().filter_map(quote).collect::<String>();
        self.line = line;
        self
    }
}

/// A wgmma names up to 128 registers; the ends of the line say enough.
fn abridged(line: &str) -> String {
    let words: Vec<&str> = line.split_whitespace().collect();
    if words.len() > 20 { [&words[..3], &["…"], &words[words.len() - 12..]].concat() } else { words }.join(" ")
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:?} in {}", self.fault, self.message)
    }
}

/// The same as `Display`, so that `unwrap` prints the report's lines as lines.
impl fmt::Debug for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl std::error::Error for Report {}

macro_rules! fail {
    ($fault:ident, $($message:tt)+) => {
        return Err($crate::report::Report::new($crate::report::Fault::$fault, format!($($message)+)))
    };
}

macro_rules! ensure {
    ($condition:expr, $fault:ident, $($message:tt)+) => {
        if !$condition {
            $crate::report::fail!($fault, $($message)+);
        }
    };
}

pub(crate) use {ensure, fail};
