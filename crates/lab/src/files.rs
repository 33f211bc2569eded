//! Users' text files, however an editor has saved them.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use undivided::{Error, ErrorKind, Result};
use undivided_core::ensure;

pub const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

/// A fault in a file, whose lines count from 1.
pub fn error_at(path: &Path, line: usize, what: impl Display) -> Error {
    Error::new(ErrorKind::Value, format!("{}, line {line}: {what}", path.display()))
}

pub fn is_utf16(bytes: &[u8]) -> bool {
    matches!(bytes, [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..])
}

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

/// UTF-8 without a byte order mark, and with line feeds between lines. A cut-off character at its end is kept.
pub fn read(path: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| {
            bytes.try_reserve(file.metadata()?.len().min(max_bytes) as usize + 1)?;
            file.take(max_bytes + 1).read_to_end(&mut bytes)
        })
        .map_err(|error| Error::new(ErrorKind::Value, format!("{} cannot be read: {error}", path.display())))?;
    let (name, mebibytes) = (path.display(), max_bytes >> 20);
    ensure!(
        bytes.len() as u64 <= max_bytes,
        Value,
        "{name} has more than {mebibytes} MiB; split it into smaller files"
    );
    if is_utf16(&bytes) {
        bytes = decoded(&bytes).map_err(|error| Error::new(error.kind(), format!("{name}: {error}")))?.into();
    }
    if bytes.starts_with(BYTE_ORDER_MARK) {
        bytes.drain(..BYTE_ORDER_MARK.len());
    }
    if bytes.contains(&b'\r') {
        for at in 0..bytes.len() {
            if bytes[at] == b'\r' && bytes.get(at + 1) != Some(&b'\n') {
                bytes[at] = b'\n';
            }
        }
    }
    Ok(bytes)
}

/// On one line, and without the characters that would steer a terminal or that XML forbids.
pub fn printable(text: &str) -> String {
    let shown = |character: char| match character {
        '\n' | '\r' | '\t' => ' ',
        '\u{FFFE}' | '\u{FFFF}' => char::REPLACEMENT_CHARACTER,
        _ if character.is_control() => char::REPLACEMENT_CHARACTER,
        _ => character,
    };
    text.chars().map(shown).collect()
}

/// Each of at most about this many characters. Those that differ still do: each keeps the part where it leaves the
/// one that is most like it.
pub fn labels(names: &[&str], max: usize) -> Vec<String> {
    let shared =
        |one: &str, other: &str| one.chars().zip(other.chars()).take_while(|(one, other)| one == other).count();
    let label = |name: &&str| {
        let parting = names.iter().filter(|other| name != *other).map(|other| shared(name, other)).max().unwrap_or(0);
        let (length, head) = (name.chars().count(), max / 3);
        if length <= max || parting + 1 < max {
            return shortened(name, max);
        }
        let room = max - head - 1;
        let rest: String = name.chars().skip(parting.saturating_sub(room / 2).min(length - room)).collect();
        name.chars().take(head).chain(['…']).collect::<String>() + &shortened(&rest, room)
    };
    let short: Vec<_> = names.iter().map(label).collect();
    let numbered = |(at, label): (usize, &String)| {
        let is_ambiguous = short.iter().zip(names).any(|(other, name)| other == label && *name != names[at]);
        if is_ambiguous { format!("{label} #{}", at + 1) } else { label.clone() }
    };
    short.iter().enumerate().map(numbered).collect()
}

/// At most this many characters, with an ellipsis for the rest.
pub fn shortened(text: &str, max: usize) -> String {
    match text.chars().nth(max) {
        Some(_) => text.chars().take(max - 1).chain(['…']).collect(),
        None => text.into(),
    }
}
