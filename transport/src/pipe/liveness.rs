//! Heartbeats, which tell an idle peer from a silent one.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

use super::frame::Kind;
use super::session::Session;
use super::wire::Wire;
use crate::handshake::Terms;
use crate::{Error, Result};

/// Time is counted in beats of our own, so that a stall at this end is not blamed on the peer.
pub(super) struct Liveness {
    beat: Pin<Box<Sleep>>,
    peer: Quiet,
    link: Quiet,
    /// A generation, and how many bytes the peer says that it gave that one's link.
    promised: (u64, u64),
}

/// For how long a count has stood still.
#[derive(Default)]
struct Quiet {
    count: u64,
    time: Duration,
}

impl Quiet {
    fn after_beat(&mut self, count: u64, beat: Duration) -> Duration {
        if std::mem::replace(&mut self.count, count) == count {
            self.time += beat;
        } else {
            self.time = Duration::ZERO;
        }
        self.time
    }
}

impl Liveness {
    pub(super) fn new(terms: &Terms) -> Self {
        Self {
            beat: Box::pin(sleep(terms.heartbeat)),
            peer: Quiet::default(),
            link: Quiet::default(),
            promised: (0, 0),
        }
    }
}

impl Session {
    pub(super) fn on_heartbeat(&mut self, generation: u64, queued: u64) {
        self.liveness.promised = (generation, queued);
    }

    pub(super) fn watch_peer(&mut self, cx: &mut Context<'_>) -> Result<()> {
        while self.liveness.beat.as_mut().poll(cx).is_ready() {
            let next = Instant::now() + self.terms.heartbeat;
            self.liveness.beat.as_mut().reset(next);
            self.beat()?;
        }
        Ok(())
    }

    fn beat(&mut self) -> Result<()> {
        let (beat, limit) = (self.terms.heartbeat, self.terms.context.limits().deadline);
        let read = |wire: &Option<Wire>| wire.as_ref().map_or(0, Wire::bytes_read);
        let (control, link) = (read(&self.ways.control), read(&self.ways.link));
        if self.liveness.peer.after_beat(control + link, beat) >= limit {
            return Err(match self.has_everything() {
                true => Error::Closed,
                false => Error::Deadline {
                    peer: self.terms.peer.to_string(),
                    expected: "give a sign of life",
                    limit,
                    setting: "deadline",
                },
            });
        }
        let queued = self.ways.link.as_ref().map_or(0, |link| link.queued);
        let generation = self.ways.generation;
        self.ways.signal(Kind::Heartbeat, generation, queued);

        // A live peer whose link swallows bytes must not hang us either.
        if self.liveness.promised.0 != generation || self.liveness.promised.1 <= link {
            self.liveness.link = Quiet::default();
        } else if self.liveness.link.after_beat(link, beat) >= limit {
            let transport = &self.path.transport;
            let stalled = format!("the transport {transport} delivered nothing for {limit:?}");
            self.survive(Err(Error::Unavailable(stalled)))?;
        }
        self.check_outage(self.terms.context.limits().handshake_timeout)
    }
}
