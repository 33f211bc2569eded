//! The lines of a file of records, one at a time, however an editor has saved it.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::files::BYTE_ORDER_MARK;

pub const MAX_LINE_BYTES: usize = 4 << 20;

/// Those that are not blank, trimmed, each with its number. One that is too long is cut short, and is the last.
pub struct Lines {
    reader: Box<dyn BufRead>,
    number: usize,
    after_return: bool,
}

impl Lines {
    pub fn open(path: &Path) -> io::Result<Self> {
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(File::open(path)?);
        Ok(Self { reader: Box::new(BufReader::with_capacity(1 << 16, decoded)), number: 0, after_return: false })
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
            // Files that were joined have byte order marks in the middle.
            let trimmed = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line).trim_ascii();
            if line.len() > MAX_LINE_BYTES || trimmed.len() == line.len() && !line.is_empty() {
                return Some(Ok((self.number, line)));
            } else if !trimmed.is_empty() {
                return Some(Ok((self.number, trimmed.into())));
            }
        }
    }
}
