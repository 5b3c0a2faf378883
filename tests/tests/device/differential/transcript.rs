//! What a program did and saw, first recorded and then compared.

use std::fmt;
use std::time::Duration;

use tokio::time::{Instant, sleep};

/// How long the second run may take to show what the first did.
const CATCH_UP: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Transcript {
    lines: Vec<String>,
    /// The lines of an earlier run, which this one must repeat.
    expected: Option<Vec<String>>,
}

#[derive(Debug)]
pub(super) struct Disagreement {
    before: Vec<String>,
    expected: String,
    seen: String,
}

impl fmt::Display for Disagreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.before
            .iter()
            .try_for_each(|line| writeln!(f, "  {line}"))?;
        writeln!(f, "simulated: {}\nother:     {}", self.expected, self.seen)
    }
}

impl Transcript {
    /// An empty transcript that must turn out like this one.
    pub(super) fn replay(&self) -> Self {
        Self {
            lines: Vec::new(),
            expected: Some(self.lines.clone()),
        }
    }

    fn next_expected(&self) -> Option<&str> {
        Some(
            self.expected
                .as_ref()?
                .get(self.lines.len())
                .map_or("the end", String::as_str),
        )
    }

    pub(super) fn note(&mut self, seen: String) -> Result<(), Disagreement> {
        if let Some(expected) = self.next_expected().filter(|expected| *expected != seen) {
            return Err(Disagreement {
                before: self.lines.clone(),
                expected: expected.to_owned(),
                seen,
            });
        }
        self.lines.push(seen);
        Ok(())
    }

    /// Notes what `look` sees once the devices have come to rest. In simulation a second of
    /// virtual time ensures that; the other run looks until it sees the same.
    pub(super) async fn observe(
        &mut self,
        mut look: impl FnMut() -> String,
    ) -> Result<(), Disagreement> {
        let Some(expected) = self.next_expected() else {
            sleep(Duration::from_secs(1)).await;
            return self.note(look());
        };
        let deadline = Instant::now() + CATCH_UP;
        loop {
            // First, so that a packet whose loss leaves no sign has arrived too.
            sleep(Duration::from_millis(1)).await;
            let seen = look();
            if seen == expected || Instant::now() > deadline {
                return self.note(seen);
            }
        }
    }
}
