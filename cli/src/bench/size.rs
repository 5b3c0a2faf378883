//! A number of bytes, as people write it. Every unit is a power of 1024, as in a scenario.

use std::fmt;
use std::str::FromStr;

const BINARY: [(&str, u64); 4] = [
    ("TiB", 1 << 40),
    ("GiB", 1 << 30),
    ("MiB", 1 << 20),
    ("KiB", 1 << 10),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub(super) struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let digits = text.find(|c: char| !c.is_ascii_digit());
        let (number, unit) = text.split_at(digits.unwrap_or(text.len()));
        let unit = match unit.trim_start().to_ascii_lowercase().as_str() {
            "" | "b" => Some(1),
            "k" | "kb" | "kib" => Some(1 << 10),
            "m" | "mb" | "mib" => Some(1 << 20),
            "g" | "gb" | "gib" => Some(1 << 30),
            "t" | "tb" | "tib" => Some(1 << 40),
            _ => None,
        };
        let unit: u64 = unit
            .filter(|_| !number.is_empty())
            .ok_or("a size is a whole number of bytes, KiB, MiB or GiB, such as 8 or 64KiB")?;
        let bytes = number.parse().ok().and_then(|n| unit.checked_mul(n));
        Ok(Self(bytes.ok_or("the size is too large")?))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let divides = |(_, unit): &(_, u64)| self.0 > 0 && self.0.is_multiple_of(*unit);
        let (name, unit) = BINARY.into_iter().find(divides).unwrap_or(("B", 1));
        f.pad(&format!("{} {name}", self.0 / unit))
    }
}
