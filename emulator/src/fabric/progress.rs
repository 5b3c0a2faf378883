//! The thread that drives a node while its program does not.
//!
//! It sleeps, but for a moment between the datagrams of one message. While the program polls, it
//! naps and leaves the socket alone, since being woken for packets that the program takes anyway
//! would cost a core.

use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, mem};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::backoff::Backoff;
use super::thread::{shorten_time_slice, spawn_without_signals};
use crate::node::Node;
use crate::time::{MICROSECOND, MILLISECOND, NEVER, Time, monotonic};

const NAP: Time = MILLISECOND;

/// How far apart the datagrams of one message are, at most, if its sender has a core of its own.
const BETWEEN_DATAGRAMS: Time = 30 * MICROSECOND;

/// A program that polled this recently is taken to be polling still.
const POLLING_GAP: Time = 50 * MICROSECOND;

/// A program that polled this recently is in a tight loop of polls.
const TIGHT_GAP: Time = 10 * MICROSECOND;

/// A program that polls between its looks at memory is not fast enough for a peer's WRITEs. When
/// the thread is first to one, it watches the socket for this many more wake-ups, polls or not.
const EAGER_TURNS: u32 = 6;

/// A program whose own polls have taken this many of them since the last turn, or were about to,
/// needs no such help.
const PACKETS_OF_A_POLLER: u64 = 8;

/// How far the thread trusts the program's polls with a peer's one-sided operations.
#[derive(Default)]
struct Eagerness {
    turns: u32,
    packets_seen: u64,
}

impl Eagerness {
    /// Takes the engine's count of one-sided packets before and after a turn, and whether the turn
    /// cut into the program's polling.
    fn update(&mut self, before: u64, after: u64, has_cut_in: bool) {
        let left_to_polls = if has_cut_in { after } else { before };
        self.turns = if left_to_polls - self.packets_seen >= PACKETS_OF_A_POLLER {
            0
        } else if after > before {
            EAGER_TURNS
        } else {
            self.turns.saturating_sub(1)
        };
        self.packets_seen = after;
    }
}

/// How the thread waits for its next turn.
#[derive(Clone, Copy)]
enum Rest {
    Nap,
    Watch { until: Time, is_mid_message: bool },
}

#[derive(Debug)]
pub(super) struct Progress {
    /// When the program's last poll ended; `NEVER` while one is under way.
    last_poll: AtomicU64,
    /// When the thread wakes by itself; 0 while it is awake or about to be.
    wakes_at: AtomicU64,
    /// Whether some arrivals do not wake it, since the program's polls take them.
    trusts_polls: AtomicBool,
    is_stopped: AtomicBool,
    bell: UnixDatagram,
    ear: UnixDatagram,
}

impl Progress {
    pub(super) fn start(
        node: Weak<Node>,
        sockets: Vec<Arc<dyn AsFd + Send + Sync>>,
    ) -> io::Result<Arc<Self>> {
        let (bell, ear) = UnixDatagram::pair()?;
        bell.set_nonblocking(true)?;
        ear.set_nonblocking(true)?;
        let (last_poll, wakes_at, trusts_polls, is_stopped) = Default::default();
        let progress = Arc::new(Self {
            last_poll,
            wakes_at,
            trusts_polls,
            is_stopped,
            bell,
            ear,
        });
        let shared = progress.clone();
        spawn_without_signals("softverbs", move || shared.run(&node, &sockets))?;
        Ok(progress)
    }

    pub(super) fn polled(&self, now: Time) {
        self.last_poll.store(now, Relaxed);
    }

    /// Leaves the time that `call` takes out of the gap since the last poll.
    pub(super) fn between_polls(&self, call: &mut dyn FnMut()) {
        let gap = self.since_last_poll(monotonic());
        if gap >= POLLING_GAP {
            return call();
        }
        self.polled(NEVER);
        call();
        self.polled(monotonic() - gap);
    }

    /// Called with the node's lock held, as is the thread's planning of its sleep.
    pub(super) fn schedule(&self, deadline: Time, is_waiting: bool) {
        if deadline < self.wakes_at.load(Relaxed) || is_waiting && self.trusts_polls.load(Relaxed) {
            self.mark_awake();
            _ = self.bell.send(&[0]);
        }
    }

    pub(super) fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
        _ = self.bell.send(&[0]);
    }

    fn mark_awake(&self) {
        self.wakes_at.store(0, Relaxed);
        self.trusts_polls.store(false, Relaxed);
    }

    fn since_last_poll(&self, now: Time) -> Time {
        now.saturating_sub(self.last_poll.load(Relaxed))
    }

    fn program_is_polling(&self, now: Time) -> bool {
        self.since_last_poll(now) < POLLING_GAP
    }

    /// Drives the node once.
    fn turn(&self, node: &Node, eagerness: &mut Eagerness) -> Option<Rest> {
        let mut state = node.enter()?;
        let letterbox = &node.member.process().letterbox;
        self.mark_awake();
        letterbox.close();
        let one_sided = state.engine.nic.one_sided_packets;
        let has_cut_in = self.since_last_poll(state.engine.nic.now) < TIGHT_GAP;
        state.drive();
        state.transmit();
        let is_mid_message = mem::take(&mut state.engine.nic.is_mid_message);
        let nic = &state.engine.nic;
        eagerness.update(one_sided, nic.one_sided_packets, has_cut_in);
        let mut until = state.deadline();
        if nic.armed_queues == 0 && self.program_is_polling(nic.now) {
            self.trusts_polls.store(true, Relaxed);
            letterbox.open();
            if eagerness.turns == 0 {
                return Some(Rest::Nap);
            }
            until = until.min(nic.now + NAP);
        }
        self.wakes_at.store(until, Relaxed);
        Some(Rest::Watch {
            until,
            is_mid_message,
        })
    }

    fn run(&self, node: &Weak<Node>, sockets: &[Arc<dyn AsFd + Send + Sync>]) {
        let descriptors = [self.ear.as_fd()]
            .into_iter()
            .chain(sockets.iter().map(|it| it.as_fd()));
        let mut watched: Vec<_> = descriptors
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        let (mut eagerness, mut spinning) = (Eagerness::default(), Backoff::default());
        shorten_time_slice();
        while !self.is_stopped.load(Relaxed) {
            let naps = eagerness.turns == 0 && self.trusts_polls.load(Relaxed);
            let rest = if naps && self.program_is_polling(monotonic()) {
                Some(Rest::Nap)
            } else {
                node.upgrade()
                    .and_then(|node| self.turn(&node, &mut eagerness))
            };
            let (watched, until, is_mid_message) = match rest {
                None => return,
                Some(Rest::Nap) => (&mut watched[..1], monotonic() + NAP, false),
                Some(Rest::Watch {
                    until,
                    is_mid_message,
                }) => (&mut watched[..], until, is_mid_message),
            };
            let mut has_news = false;
            if is_mid_message && until > monotonic() && spinning.allows() {
                has_news = await_next_datagram(watched);
                spinning.record(has_news);
            }
            if !has_news {
                let timeout = Duration::from_nanos(until.saturating_sub(monotonic()));
                let timeout = timeout.try_into().ok().filter(|_| until != NEVER);
                _ = poll(watched, timeout.as_ref());
            }
            // A program that closes every descriptor takes ours with them.
            if watched
                .iter()
                .any(|fd| fd.revents().contains(PollFlags::NVAL))
            {
                return;
            }
            if !watched[0].revents().is_empty() {
                _ = self.ear.recv(&mut [0]);
            }
        }
    }
}

/// Watches for the next datagram of a message, and says whether it came. Waking us for each one
/// would take a fifth of the sender's time.
fn await_next_datagram(watched: &mut [PollFd<'_>]) -> bool {
    let end = monotonic() + BETWEEN_DATAGRAMS;
    while monotonic() < end {
        if poll(watched, Some(&Timespec::default())) != Ok(0) {
            return true;
        }
    }
    false
}
