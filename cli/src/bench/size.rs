//! A number of bytes, as people write it. Every unit is a power of 1024, as in a scenario.

use std::fmt;
use std::str::FromStr;

use softverbs_emulator::{ScenarioError, parse_size};

const BINARY: [(&str, u64); 4] = [
    ("TiB", 1 << 40),
    ("GiB", 1 << 30),
    ("MiB", 1 << 20),
    ("KiB", 1 << 10),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub(super) struct Size(pub u64);

impl FromStr for Size {
    type Err = ScenarioError;

    fn from_str(text: &str) -> Result<Self, ScenarioError> {
        parse_size(text).map(Self)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let divides = |(_, unit): &(_, u64)| self.0 > 0 && self.0.is_multiple_of(*unit);
        let (name, unit) = BINARY.into_iter().find(divides).unwrap_or(("B", 1));
        f.pad(&format!("{} {name}", self.0 / unit))
    }
}
