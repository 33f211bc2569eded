//! Streams the lines of a record file.

use std::io::{self, BufRead, BufReader};
use std::path::Path;

use crate::files;

pub const MAX_LINE_BYTES: usize = 4 << 20;

/// Also drops U+FEFF, which concatenating files leaves at the start of a line.
pub fn trimmed(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(line).trim_ascii()
}

/// Yields each non-blank line, trimmed, with its number. An overlong line is truncated and ends the stream.
pub struct Lines {
    reader: Box<dyn BufRead>,
    number: usize,
    after_return: bool,
}

impl Lines {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self {
            reader: Box::new(BufReader::with_capacity(1 << 16, files::open(path)?)),
            number: 0,
            after_return: false,
        })
    }

    /// A line ends with LF, CR, or both.
    fn raw(&mut self) -> io::Result<Option<Vec<u8>>> {
        if std::mem::take(&mut self.after_return) && self.reader.fill_buf()?.starts_with(b"\n") {
            self.reader.consume(1);
        }
        let mut line = Vec::new();
        while line.len() <= MAX_LINE_BYTES {
            let buffer = self.reader.fill_buf()?;
            if buffer.is_empty() {
                return Ok((!line.is_empty()).then_some(line));
            }
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            line.extend(&buffer[..end.unwrap_or(buffer.len())]);
            self.after_return = end.is_some_and(|end| buffer[end] == b'\r');
            let used = end.map_or(buffer.len(), |end| end + 1);
            self.reader.consume(used);
            if end.is_some() {
                return Ok(Some(line));
            }
        }
        self.reader = Box::new(io::empty());
        Ok(Some(line))
    }
}

impl Iterator for Lines {
    type Item = io::Result<(usize, Vec<u8>)>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let line = match self.raw().transpose()? {
                Ok(line) => line,
                Err(error) => return Some(Err(error)),
            };
            self.number += 1;
            let trimmed = trimmed(&line);
            if line.len() > MAX_LINE_BYTES || trimmed.len() == line.len() && !line.is_empty() {
                return Some(Ok((self.number, line)));
            } else if !trimmed.is_empty() {
                return Some(Ok((self.number, trimmed.into())));
            }
        }
    }
}
