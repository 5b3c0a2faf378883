//! A link that applies the packet rules, and says why each lost packet was lost.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Deliver, Fill, Frame, Link, Room, Slot, copy_of};
use crate::fabric::Member;
use crate::fault::{Action, Held, Injector, Strike};
use crate::report::{FindingKind, Recorder};
use crate::time::{MICROSECOND, NEVER, Time, after};

/// How long a reordered packet waits for another to overtake it.
const REORDER_WAIT: Time = 200 * MICROSECOND;

/// Packets delayed beyond this many are lost, as in a switch whose buffer is full.
const MOST_DELAYED: usize = 16_384;

/// The byte of the base transport header that the ICRC leaves out.
const UNPROTECTED_BYTE: usize = 4;

struct Kept {
    frame: Frame<'static>,
    payload: Vec<u8>,
}

pub(crate) struct Faulty {
    /// `None` until the process needs a link, and after a simulated crash.
    inner: Option<Box<dyn Link>>,
    pub injector: Injector,
    member: Arc<Member>,
    recorder: Arc<Recorder>,
    /// By the time that they are due, and then in the order sent.
    delayed: BTreeMap<(Time, u64), Kept>,
    kept_so_far: u64,
    /// The keys of the delayed packets that the next one is to overtake.
    reordered: Vec<(Time, u64)>,
    held: Vec<Kept>,
}

impl Faulty {
    pub(crate) fn new(injector: Injector, member: Arc<Member>, recorder: Arc<Recorder>) -> Self {
        let (delayed, reordered, held) = Default::default();
        Self {
            inner: None,
            injector,
            member,
            recorder,
            delayed,
            kept_so_far: 0,
            reordered,
            held,
        }
    }

    pub(crate) fn is_plugged(&self) -> bool {
        self.inner.is_some()
    }

    pub(crate) fn plug(&mut self, inner: Option<Box<dyn Link>>) {
        self.inner = inner;
    }

    pub(crate) fn deadline(&self) -> Time {
        self.delayed
            .first_key_value()
            .map_or(NEVER, |((due, _), _)| *due)
    }

    pub(crate) fn handle_timeout(&mut self, now: Time) {
        while let Some(entry) = self
            .delayed
            .first_entry()
            .filter(|entry| entry.key().0 <= now)
        {
            let kept = entry.remove();
            self.pass_kept(&kept, now);
        }
    }

    pub(crate) fn held(&self) -> usize {
        self.held.len()
    }

    pub(crate) fn release(&mut self, now: Time) {
        for kept in std::mem::take(&mut self.held) {
            self.pass_kept(&kept, now);
        }
    }

    fn pass(&mut self, frame: &Frame<'_>, now: Time, fill: Fill<'_>) -> bool {
        let Frame {
            header,
            qp_number,
            payload_length,
            ..
        } = frame;
        let fate = frame.lost.or(frame.corrupt_bit.map(|_| "corrupted"));
        self.recorder.trace(
            now,
            format_args!(
                "{} {qp_number:#x}>{:#x} psn={:#x} bytes={payload_length}{}{}",
                header.opcode,
                header.dest_qp,
                header.psn,
                if fate.is_some() { " lost: " } else { "" },
                fate.unwrap_or_default(),
            ),
        );
        self.inner
            .as_mut()
            .is_none_or(|inner| inner.send(frame, now, fill))
    }

    fn pass_kept(&mut self, kept: &Kept, now: Time) {
        self.pass(&kept.frame, now, &mut copy_of(&kept.payload));
    }

    fn let_reordered_follow(&mut self, now: Time) {
        while let Some(key) = self.reordered.pop() {
            if let Some(kept) = self.delayed.remove(&key) {
                self.pass_kept(&kept, now);
            }
        }
    }

    fn lose(&mut self, frame: &Frame<'_>, cause: &str, now: Time, fill: Fill<'_>) -> bool {
        self.note_loss(frame, cause, now);
        self.pass(
            &Frame {
                lost: Some(cause),
                ..*frame
            },
            now,
            fill,
        )
    }

    fn note_loss(&self, frame: &Frame<'_>, cause: &str, now: Time) {
        let message = format!("a packet from QP {:#x} was lost: {cause}", frame.qp_number);
        self.recorder.note(FindingKind::PacketLost, &message);
        self.member.board.remark(frame.qp_number, cause, now);
    }

    /// Sends a packet that rules have struck.
    fn mistreat(
        &mut self,
        frame: &Frame<'_>,
        strikes: &[Strike],
        now: Time,
        fill: Fill<'_>,
    ) -> bool {
        let mut kept = Kept {
            frame: Frame {
                lost: None,
                ..*frame
            },
            payload: Vec::new(),
        };
        let (mut copies, mut due, mut reorder, mut hold) = (1, now, false, false);
        for strike in strikes {
            match strike.action {
                Action::Drop => return self.lose(frame, &strike.blame("drops it"), now, fill),
                Action::Corrupt => {
                    self.note_loss(frame, &strike.blame("corrupts it"), now);
                    let bit = strike.random as usize % ((frame.length() - 1) * 8);
                    kept.frame.corrupt_bit =
                        Some(bit + 8 * usize::from(bit / 8 >= UNPROTECTED_BYTE));
                }
                Action::Duplicate => copies += 1,
                Action::Delay(by) => due = after(due, by),
                Action::Reorder => reorder = true,
                Action::Hold(Held::Packet) => hold = true,
                _ => {}
            }
        }
        if self.delayed.len() >= MOST_DELAYED {
            return self.lose(frame, "too many packets are delayed already", now, fill);
        }
        if due > now {
            let cause = strikes
                .iter()
                .find(|it| matches!(it.action, Action::Delay(_)));
            let cause = cause
                .map(|strike| strike.blame("delays it"))
                .unwrap_or_default();
            self.member.board.remark(frame.qp_number, &cause, now);
        }
        kept.payload.resize(frame.payload_length, 0);
        if !fill(&mut kept.payload) {
            return false;
        }
        // When every packet is to be reordered, every second one overtakes.
        let waits = reorder && (due > now || self.reordered.is_empty());
        for _ in 0..copies {
            let kept = Kept {
                frame: kept.frame,
                payload: kept.payload.clone(),
            };
            self.kept_so_far += 1;
            let key = (
                due.saturating_add(if waits { REORDER_WAIT } else { 0 }),
                self.kept_so_far,
            );
            if hold {
                self.held.push(kept);
            } else if key.0 == now {
                self.pass_kept(&kept, now);
                self.let_reordered_follow(now);
            } else {
                self.delayed.insert(key, kept);
                self.reordered.extend((due == now).then_some(key));
            }
        }
        true
    }
}

impl Link for Faulty {
    fn room(&mut self, receiver: Slot, now: Time) -> Room {
        self.inner
            .as_mut()
            .map_or(Room::Free, |inner| inner.room(receiver, now))
    }

    fn send(&mut self, frame: &Frame<'_>, now: Time, fill: Fill<'_>) -> bool {
        if let Some(cause) = frame.lost {
            return self.lose(frame, cause, now, fill);
        }
        let strikes = self.injector.on_packet(frame, now);
        let mut changes = strikes.iter().flat_map(|strike| &strike.changes).peekable();
        if changes.peek().is_some() {
            self.member.publish(changes.copied());
            self.member
                .clone()
                .others()
                .for_each(|process| self.nudge(process));
        }
        if !strikes.is_empty() {
            return self.mistreat(frame, &strikes, now, fill);
        }
        let sent = self.pass(frame, now, fill);
        self.let_reordered_follow(now);
        sent
    }

    fn flush(&mut self) {
        self.inner.iter_mut().for_each(|inner| inner.flush());
    }

    fn receive(&mut self, now: Time, deliver: Deliver<'_>) -> bool {
        self.inner
            .as_mut()
            .is_some_and(|inner| inner.receive(now, deliver))
    }

    fn set_hurry(&mut self, is_hurried: bool) {
        if let Some(inner) = &mut self.inner {
            inner.set_hurry(is_hurried);
        }
    }

    fn nudge(&mut self, process: Slot) {
        self.inner.iter_mut().for_each(|inner| inner.nudge(process));
    }
}
