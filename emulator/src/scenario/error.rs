//! Why a scenario or a rule was refused.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// Why a scenario or a rule was refused: where, what is wrong, and the nearest valid choice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScenarioError {
    file: Option<PathBuf>,
    /// The number of the line, and its text.
    line: Option<(usize, String)>,
    message: String,
}

impl ScenarioError {
    /// The line at fault, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.line.as_ref().map(|(number, _)| *number)
    }

    /// The start of that line.
    pub fn excerpt(&self) -> Option<&str> {
        self.line.as_ref().map(|(_, text)| text.as_str())
    }

    pub(super) fn in_file(self, path: &Path) -> Self {
        Self {
            file: Some(path.to_owned()),
            ..self
        }
    }
}

impl fmt::Display for ScenarioError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = &self.file {
            write!(f, "{}: ", file.display())?;
        }
        if let Some(line) = self.line() {
            write!(f, "line {line}: ")?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for ScenarioError {}

/// What is wrong, before it is known in which text.
#[derive(Debug)]
pub(crate) struct Problem {
    message: String,
    offset: Option<usize>,
}

impl Problem {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            offset: None,
        }
    }

    /// Says where it is, unless a narrower place is known already.
    pub(crate) fn at(mut self, span: &Range<usize>) -> Self {
        self.offset.get_or_insert(span.start);
        self
    }

    /// Says whose value it concerns.
    pub(crate) fn of(self, key: &str) -> Self {
        Self {
            message: format!("{key}: {}", self.message),
            ..self
        }
    }

    pub(crate) fn in_rule(self, rule: &str) -> ScenarioError {
        self.of(&format!("fault '{}'", printable(rule))).into()
    }

    pub(super) fn within(self, text: &str) -> ScenarioError {
        let line = self.offset.map(|offset| {
            let before = &text.as_bytes()[..offset.min(text.trim_end().len())];
            let index = before.iter().filter(|&&byte| byte == b'\n').count();
            let line = text.lines().nth(index).unwrap_or_default();
            (index + 1, printable(line.trim()))
        });
        ScenarioError {
            line,
            ..self.into()
        }
    }
}

impl From<Problem> for ScenarioError {
    fn from(problem: Problem) -> Self {
        Self {
            file: None,
            line: None,
            message: problem.message,
        }
    }
}

/// The start of a user's text, safe to show on a terminal.
pub(super) fn printable(text: &str) -> String {
    const LONGEST: usize = 120;
    let mut characters = text.chars();
    let mut shown = String::new();
    for character in characters.by_ref().take(LONGEST) {
        match character {
            '\t' => shown.push(' '),
            _ if character.is_control() => shown.extend(character.escape_default()),
            _ => shown.push(character),
        }
    }
    if characters.next().is_some() {
        shown.push_str("...");
    }
    shown
}
