//! The text of a file as people save it.

use undivided::{Error, ErrorKind, Result};

/// UTF-8 with or without a byte order mark, or UTF-16 with one, which is what PowerShell writes.
pub fn decoded(bytes: &[u8]) -> Result<String> {
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, rest) = bytes.as_chunks();
        String::from_utf16(&units.iter().copied().map(unit).collect::<Vec<_>>()).ok().filter(|_| rest.is_empty())
    };
    let text = match bytes {
        [0xFF, 0xFE, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8(rest.into()).ok(),
    };
    text.ok_or_else(|| Error::new(ErrorKind::Value, "it is no text in UTF-8 or UTF-16"))
}
