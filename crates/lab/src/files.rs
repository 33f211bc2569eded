//! Reading users' text files, and making their contents safe to display.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use undivided::{Error, Result};
use undivided_core::ensure;

use crate::error::invalid;

/// An error at a line of a file, counting from 1.
pub fn error_at(path: &Path, line: usize, what: impl Display) -> Error {
    invalid(format!("{}, line {line}: {what}", path.display()))
}

pub fn unreadable(path: &Path, error: impl Display) -> Error {
    invalid(format!("{} cannot be read: {error}", path.display()))
}

/// A reader of the file's text as UTF-8. Windows PowerShell saves UTF-16.
pub fn open(path: &Path) -> io::Result<impl Read + use<>> {
    Ok(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(File::open(path)?))
}

/// The whole text, with LF for every line ending.
pub fn read(path: &Path, max_mib: usize) -> Result<String> {
    let (mut bytes, max) = (Vec::new(), max_mib << 20);
    open(path)
        .and_then(|text| text.take(max as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| unreadable(path, error))?;
    ensure!(bytes.len() <= max, Value, "expected at most {max_mib} MiB in {}, got more", path.display());
    let text =
        String::from_utf8(bytes).map_err(|error| unreadable(path, format!("expected Unicode text, got {error}")))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// `text` on one line, without terminal control codes or the characters that XML forbids.
pub fn printable(text: &str) -> String {
    let shown = |character: char| match character {
        '\n' | '\r' | '\t' => ' ',
        '\u{FFFE}' | '\u{FFFF}' => char::REPLACEMENT_CHARACTER,
        _ if character.is_control() => char::REPLACEMENT_CHARACTER,
        _ => character,
    };
    text.chars().map(shown).collect()
}

/// Shortens names to about `max` characters and keeps them distinct: each keeps the part where it first differs from
/// the most similar other name.
pub fn labels(names: &[&str], max: usize) -> Vec<String> {
    let shared =
        |one: &str, other: &str| one.chars().zip(other.chars()).take_while(|(one, other)| one == other).count();
    let label = |name: &&str| {
        let diverges_at =
            names.iter().filter(|other| name != *other).map(|other| shared(name, other)).max().unwrap_or(0);
        let (length, head) = (name.chars().count(), max / 3);
        if length <= max || diverges_at + 1 < max {
            return shortened(name, max);
        }
        let tail = max - head - 1;
        let rest: String = name.chars().skip(diverges_at.saturating_sub(tail / 2).min(length - tail)).collect();
        name.chars().take(head).chain(['…']).collect::<String>() + &shortened(&rest, tail)
    };
    let short: Vec<_> = names.iter().map(label).collect();
    let numbered = |(at, label): (usize, &String)| {
        let is_ambiguous = short.iter().zip(names).any(|(other, name)| other == label && *name != names[at]);
        if is_ambiguous { format!("{label} #{}", at + 1) } else { label.clone() }
    };
    short.iter().enumerate().map(numbered).collect()
}

/// Truncates to `max` characters, ending in an ellipsis.
pub fn shortened(text: &str, max: usize) -> String {
    match text.chars().nth(max) {
        Some(_) => text.chars().take(max - 1).chain(['…']).collect(),
        None => text.into(),
    }
}
