//! Text that passes between peers.

/// A peer's text, made fit for a terminal or a log.
pub(crate) fn printable(text: &str) -> String {
    let plain = |c: char| if c.is_control() { '\u{fffd}' } else { c };
    text.chars().take(4096).map(plain).collect()
}

/// At most `limit` bytes of a text, with a mark if it was cut.
pub(crate) fn shortened(text: &str, limit: usize) -> String {
    const MARK: &str = "...";
    if text.len() <= limit {
        return text.to_owned();
    }
    let end = text.floor_char_boundary(limit - MARK.len());
    format!("{}{MARK}", &text[..end])
}
