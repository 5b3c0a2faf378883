//! Text that passes between peers.

/// A peer's text, made fit for a terminal or a log.
pub(crate) fn printable(text: &str) -> String {
    let plain = |c: char| if c.is_control() { '\u{fffd}' } else { c };
    text.chars().take(4096).map(plain).collect()
}
