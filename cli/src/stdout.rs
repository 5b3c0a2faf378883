//! Writing to standard output.

use std::io::{self, Write};

use miette::IntoDiagnostic;

/// Writes to stdout, whose reader may have seen enough.
pub(crate) fn print(text: &str) -> miette::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.into_diagnostic(),
    }
}
