//! What happened in a run, and why.

mod finding;
mod journal;
mod recorder;

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use finding::{Finding, FindingKind};
pub(crate) use journal::{Journal, Tally};
pub(crate) use recorder::{History, Recorder};

/// How many findings the summary shows, besides every one of misuse.
const SUMMARY_LINES: usize = 10;

/// What happened in a simulation or below a run, summed over its processes.
///
/// Its `Display` is a short summary for people, which is empty after a clean run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    /// The version of this format.
    pub version: u32,
    /// Payload bytes, those sent again included.
    pub bytes_sent: u64,
    /// Packets, lost ones and acknowledgements included.
    pub packets_sent: u64,
    /// Packets that were sent before.
    pub retransmits: u64,
    /// How often a rule fired. Changes to ports that go by the clock are not counted.
    pub faults_fired: u64,
    /// What went wrong, in order of first sight and with repeats folded.
    pub findings: Vec<Finding>,
    /// For each set-up call, the most times that one process made it: the highest `nth` to fire.
    pub calls: BTreeMap<String, u64>,
    /// The most work requests that one process completed successfully, signalled or not.
    pub completions: u64,
}

impl Report {
    /// Whether the program broke a rule of verbs, which fails a strict run.
    pub fn has_misuse(&self) -> bool {
        self.findings.iter().any(|finding| finding.kind.is_misuse())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A loss that made work fail is already in that failure's sentence.
        let is_quoted = |finding: &Finding| {
            let cause = finding
                .message
                .split_once(": ")
                .map_or("", |(_, cause)| cause);
            let quotes = |other: &Finding| {
                other.kind == FindingKind::CompletionFailed && other.message.ends_with(cause)
            };
            finding.kind == FindingKind::PacketLost && self.findings.iter().any(quotes)
        };
        let mut findings: Vec<_> = self.findings.iter().filter(|it| !is_quoted(it)).collect();
        findings.sort_by_key(|finding| finding.kind);
        let misuses = findings
            .iter()
            .filter(|finding| finding.kind.is_misuse())
            .count();
        let (shown, rest) = findings.split_at(findings.len().min(misuses + SUMMARY_LINES));
        for finding in shown {
            writeln!(f, "softverbs: {finding}")?;
        }
        if !rest.is_empty() {
            writeln!(
                f,
                "softverbs: and {} more; --report FILE lists them all",
                rest.len()
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_of_another_release_can_be_read() {
        let text = r#"{
            "version": 1, "new_field": 2, "retransmits": 3,
            "findings": [{ "kind": "new-kind", "message": "why", "count": 1 }]
        }"#;
        let report: Report = serde_json::from_str(text).unwrap();
        assert_eq!((report.retransmits, report.completions), (3, 0));
        assert_eq!(report.findings[0].kind, FindingKind::Unknown);
        assert_eq!(report.to_string(), "softverbs: why\n");
        assert!(!report.has_misuse());
    }
}
