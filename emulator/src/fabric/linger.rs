//! When to keep an ACK back for a moment, as TCP does in an exchange of small messages.
//!
//! A program that answers WRITEs with WRITEs polls until its own has completed, and then spins on
//! memory. If the ACK is shown only together with the answer, that poll takes both, and no thread
//! has to be woken on a busy core.

use crate::time::{MICROSECOND, Time};
use crate::wire::{Class, Opcode, Position};

const LONGEST: Time = 25 * MICROSECOND;

/// After waits in vain, up to this many ACKs are shown at once before the next try.
const MOST_SKIPPED: u32 = 256;

#[derive(Debug, Default)]
pub(super) struct Linger {
    /// A WRITE that tells the program nothing has come since the last ACK.
    has_seen_write: bool,
    until: Option<Time>,
    to_skip: u32,
    penalty: u32,
}

impl Linger {
    pub(super) fn on_packet(&mut self, packet: &[u8]) {
        let opcode = packet.first().copied().and_then(Opcode::from_raw);
        self.has_seen_write |= opcode.is_some_and(|opcode| {
            (opcode.class(), opcode.position()) == (Class::Write, Position::Only)
                && !opcode.has_immediate()
        });
    }

    /// Whether an ACK that nothing has followed yet is to wait.
    pub(super) fn holds(&mut self, now: Time) -> bool {
        if !self.has_seen_write || self.to_skip > 0 {
            return false;
        }
        if now < *self.until.get_or_insert(now + LONGEST) {
            return true;
        }
        self.until = None;
        self.penalty = (2 * self.penalty).clamp(1, MOST_SKIPPED);
        self.to_skip = self.penalty;
        false
    }

    pub(super) fn on_ack_shown(&mut self) {
        if self.until.take().is_some() {
            self.penalty = 0;
        }
        self.to_skip = self.to_skip.saturating_sub(1);
        self.has_seen_write = false;
    }
}

#[cfg(test)]
mod tests {
    use softverbs_device::QpType;

    use super::*;

    fn packet(class: Class) -> [u8; 1] {
        [Opcode::new(QpType::Rc, class, Position::Only).raw()]
    }

    #[test]
    fn only_an_exchange_of_writes_holds_an_ack() {
        let mut linger = Linger::default();
        linger.on_packet(&packet(Class::Send));
        assert!(!linger.holds(0));
        linger.on_packet(&packet(Class::Write));
        assert!(linger.holds(0) && linger.holds(LONGEST - 1));
        assert!(!linger.holds(LONGEST));
    }

    #[test]
    fn waits_in_vain_become_rare() {
        let mut linger = Linger::default();
        let waits = (0..10_000).filter(|_| {
            linger.on_packet(&packet(Class::Write));
            let waited = linger.holds(0);
            assert!(!linger.holds(LONGEST));
            linger.on_ack_shown();
            waited
        });
        assert!((1..50).contains(&waits.count()));
    }
}
