//! When to keep an ACK back for a moment, as TCP does in an exchange of small messages.
//!
//! A program that answers WRITEs with WRITEs polls until its own has completed, and then spins on
//! memory. If the ACK is shown only together with the answer, that poll takes both, and no thread
//! has to be woken on a busy core.

use super::backoff::Backoff;
use crate::time::{MICROSECOND, Time};
use crate::wire::{Class, Opcode, Position};

const LONGEST: Time = 25 * MICROSECOND;

#[derive(Debug, Default)]
pub(super) struct Linger {
    /// A WRITE that tells the program nothing has come since the last ACK.
    has_seen_write: bool,
    until: Option<Time>,
    backoff: Backoff,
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
    pub(super) fn holds(&mut self, sent_at: Time, now: Time) -> bool {
        let end = sent_at.saturating_add(LONGEST);
        if self.until.is_none() && self.has_seen_write && now < end && self.backoff.allows() {
            self.until = Some(end);
        }
        if self.until.take_if(|until| now >= *until).is_some() {
            self.backoff.record(false);
        }
        self.until.is_some()
    }

    pub(super) fn on_ack_shown(&mut self) {
        if self.until.take().is_some() {
            self.backoff.record(true);
        }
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
        assert!(!linger.holds(0, 0));
        linger.on_packet(&packet(Class::Write));
        assert!(!linger.holds(0, LONGEST), "it is late already");
        assert!(linger.holds(0, 1) && linger.holds(0, LONGEST - 1));
        assert!(!linger.holds(0, LONGEST));
    }
}
