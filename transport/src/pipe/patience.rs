//! How long a waiting call polls before it sleeps.
//!
//! Polling pays while answers come soon and the core has nothing else to do. On a crowded core it
//! does harm: a thread that yields waits out another's whole time slice, while a sleeper that is
//! woken goes first.

use std::time::{Duration, Instant};

/// The longest that a call polls.
const MOST: Duration = Duration::from_micros(500);
/// The longest that it polls before other tasks, and other threads, get a turn.
pub(super) const SLICE: Duration = Duration::from_micros(20);
/// A yield that takes longer than this has let another thread run.
const IDLE_YIELD: Duration = Duration::from_micros(3);
/// For how long calls do not poll once the core has proved crowded. It grows while that goes on.
const SHORTEST_BREAK: Duration = Duration::from_millis(2);
const LONGEST_BREAK: Duration = Duration::from_secs(2);
/// A core that proves crowded again this soon after a break has been so all along.
const RELAPSE: Duration = Duration::from_millis(50);

/// What a pipe has learnt from its calls' waits.
#[derive(Debug, Default)]
pub(super) struct Patience {
    limit: Duration,
    /// The end and the length of the last break.
    last_break: Option<(Instant, Duration)>,
    /// The last yield let another thread run. If that is the peer, polling only holds it up.
    pub shares_core: bool,
}

/// One call's wait.
#[derive(Debug, Default)]
pub(super) struct Vigil {
    /// When the pipe last did anything.
    quiet_since: Option<Instant>,
    last_courtesy: Option<Instant>,
    /// How long the yield that ended then took, until the pipe has learnt of it.
    gave_way_for: Option<Duration>,
    pub slept: bool,
}

impl Patience {
    /// Whether to go on polling, after a step that was `busy` or not.
    pub(super) fn lasts(&self, vigil: &mut Vigil, busy: bool, now: Instant) -> bool {
        if busy {
            vigil.quiet_since = None;
        }
        let quiet = now - *vigil.quiet_since.get_or_insert(now);
        quiet < self.limit && self.last_break.is_none_or(|(end, _)| now >= end)
    }

    /// Takes in what happened while the call was away.
    pub(super) fn learn(&mut self, vigil: &mut Vigil) {
        let courtesy = vigil.last_courtesy.zip(vigil.gave_way_for.take());
        if let Some((_, took)) = courtesy {
            self.shares_core = took > IDLE_YIELD;
        }
        if let Some((now, _)) = courtesy.filter(|(_, took)| *took > MOST) {
            let length = match self.last_break {
                Some((end, length)) if now < end + RELAPSE => (4 * length).min(LONGEST_BREAK),
                _ => SHORTEST_BREAK,
            };
            self.last_break = Some((now + length, length));
        }
        if std::mem::take(&mut vigil.slept)
            && let Some(since) = vigil.quiet_since.take()
        {
            // Would polling have caught what ended the sleep?
            self.limit = if since.elapsed() < MOST {
                MOST
            } else {
                self.limit / 2
            };
        }
    }
}

impl Vigil {
    /// Lets the peer run, in case it shares this core.
    pub(super) fn give_way(&mut self, at_once: bool) {
        let Some(quiet_since) = self.quiet_since else {
            return;
        };
        let before = Instant::now();
        let since = self.last_courtesy.unwrap_or(quiet_since).max(quiet_since);
        if !at_once && before - since < SLICE / 2 {
            return;
        }
        std::thread::yield_now();
        let after = Instant::now();
        self.last_courtesy = Some(after);
        self.gave_way_for = Some(after - before);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crowd_out(patience: &mut Patience, now: Instant) -> Instant {
        let mut vigil = Vigil {
            last_courtesy: Some(now),
            gave_way_for: Some(2 * MOST),
            ..Vigil::default()
        };
        patience.learn(&mut vigil);
        assert!(!patience.lasts(&mut vigil, true, now));
        let (end, _) = patience.last_break.unwrap();
        assert!(patience.lasts(&mut vigil, true, end));
        end
    }

    #[test]
    fn breaks_grow_only_while_the_core_stays_crowded() {
        let mut patience = Patience {
            limit: MOST,
            ..Patience::default()
        };
        let end = (0..10).fold(Instant::now(), |now, _| crowd_out(&mut patience, now));
        assert_eq!(crowd_out(&mut patience, end) - end, LONGEST_BREAK);
        let later = end + 10 * LONGEST_BREAK;
        assert_eq!(crowd_out(&mut patience, later) - later, SHORTEST_BREAK);
    }
}
