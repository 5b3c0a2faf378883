//! From a file as someone saved it to plain text.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::{Problem, Scenario, ScenarioError, value};

const MAX_BYTES: usize = 1 << 20;

fn too_large() -> Problem {
    Problem::new("it is over 1 MiB, the limit for a scenario")
}

pub(super) fn read(path: &Path) -> Result<String, ScenarioError> {
    let mut bytes = Vec::new();
    // A pipe or a device has no size to ask for, and may have no end.
    let limit = MAX_BYTES as u64 + 1;
    let text = match File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes)) {
        Ok(length) if length > MAX_BYTES => Err(too_large()),
        Ok(_) => decode(bytes),
        Err(error) => Err(unreadable(path, &error)),
    };
    text.map_err(|problem| ScenarioError::from(problem).in_file(path))
}

fn unreadable(path: &Path, error: &io::Error) -> Problem {
    let is_bare_name = path.extension().is_none() && path.components().count() <= 1;
    if is_bare_name && error.kind() == io::ErrorKind::NotFound {
        let hint = value::suggest(&path.to_string_lossy(), Scenario::builtins());
        return Problem::new(format!("no such file or built-in scenario{hint}"));
    }
    Problem::new(format!("cannot read the scenario: {error}"))
}

fn decode(bytes: Vec<u8>) -> Result<String, Problem> {
    match bytes[..] {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(&bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(&bytes, u16::from_be_bytes),
        // Only comments and the description may be other than ASCII, so Latin-1 is a safe guess.
        _ => Ok(String::from_utf8(bytes)
            .unwrap_or_else(|error| error.as_bytes().iter().copied().map(char::from).collect())),
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Problem> {
    let (pairs, rest) = bytes.as_chunks();
    let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    match text {
        Ok(text) if rest.is_empty() => Ok(text),
        _ => Err(Problem::new("it is not text; save it as UTF-8")),
    }
}

/// Drops a byte order mark, ends every line in a line feed, and makes the no-break spaces of text
/// from a web page plain.
pub(super) fn normalize(text: &str) -> Result<String, Problem> {
    if text.len() > MAX_BYTES {
        return Err(too_large());
    }
    if text.contains('\0') {
        return Err(Problem::new("it is not text; save it as UTF-8"));
    }
    let text = text.trim_start_matches('\u{feff}');
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    Ok(text.replace('\u{a0}', " "))
}
