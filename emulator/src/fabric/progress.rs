//! The thread that drives a node while its program does not.
//!
//! It never spins. While the program polls, it naps and leaves the socket alone, since being woken
//! for packets that the program takes anyway would cost a core.
#![allow(unsafe_code, reason = "std cannot block signals or set a time slice")]

use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, mem, ptr, thread};

use rustix::event::{PollFd, PollFlags, poll};

use crate::node::Node;
use crate::time::{MICROSECOND, MILLISECOND, NEVER, Time, monotonic};

const NAP: Time = MILLISECOND;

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

    /// Called with the node's lock held, as is the thread's planning of its sleep.
    pub(super) fn schedule(&self, deadline: Time, is_waiting: bool) {
        if deadline < self.wakes_at.load(Relaxed)
            || is_waiting && self.trusts_polls.load(Relaxed)
        {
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

    /// Drives the node once. Gives the time to sleep until, and whether to watch the socket.
    fn turn(&self, node: &Node, eagerness: &mut Eagerness) -> Option<(Time, bool)> {
        let mut state = node.enter()?;
        let letterbox = &node.member.process().letterbox;
        self.mark_awake();
        letterbox.close();
        let one_sided = state.engine.nic.one_sided_packets;
        let has_cut_in = self.since_last_poll(state.engine.nic.now) < TIGHT_GAP;
        state.drive();
        state.transmit();
        let nic = &state.engine.nic;
        eagerness.update(one_sided, nic.one_sided_packets, has_cut_in);
        let mut until = state.deadline();
        if nic.armed_queues == 0 && self.program_is_polling(nic.now) {
            self.trusts_polls.store(true, Relaxed);
            letterbox.open();
            if eagerness.turns == 0 {
                return Some((nic.now + NAP, false));
            }
            until = until.min(nic.now + NAP);
        }
        self.wakes_at.store(until, Relaxed);
        Some((until, true))
    }

    fn run(&self, node: &Weak<Node>, sockets: &[Arc<dyn AsFd + Send + Sync>]) {
        let descriptors = [self.ear.as_fd()]
            .into_iter()
            .chain(sockets.iter().map(|it| it.as_fd()));
        let mut watched: Vec<_> = descriptors
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        let mut eagerness = Eagerness::default();
        shorten_time_slice();
        while !self.is_stopped.load(Relaxed) {
            let now = monotonic();
            let naps = eagerness.turns == 0 && self.trusts_polls.load(Relaxed);
            let plan = if naps && self.program_is_polling(now) {
                Some((now + NAP, false))
            } else {
                node.upgrade()
                    .and_then(|node| self.turn(&node, &mut eagerness))
            };
            let Some((until, watches_socket)) = plan else {
                return;
            };
            let timeout = Duration::from_nanos(until.saturating_sub(monotonic()))
                .try_into()
                .ok();
            let count = if watches_socket { watched.len() } else { 1 };
            _ = poll(
                &mut watched[..count],
                timeout.filter(|_| until != NEVER).as_ref(),
            );
            // A program that closes every descriptor takes ours with them.
            if watched[..count]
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

/// Linux lets a waking thread take a core from one with a longer slice, such as a program that
/// spins on memory. The share of the processor stays the same, and before 6.12 nothing changes.
fn shorten_time_slice() {
    #[cfg(target_os = "linux")]
    // SAFETY: all zeros is a valid `sched_attr`, and both calls get a live one with its size.
    unsafe {
        let mut attr: libc::sched_attr = mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size_of_val(&attr), 0) == 0 {
            attr.sched_runtime = 100 * MICROSECOND;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}

/// Starts a thread that the program's signals never land on. Faults stay unblocked, since the
/// guarded copies rely on them.
pub(crate) fn spawn_without_signals(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    // SAFETY: all zeros is a valid `sigset_t`, and each call gets pointers to live ones.
    let previous = unsafe {
        let (mut blocked, mut previous) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut blocked);
        libc::sigdelset(&mut blocked, libc::SIGSEGV);
        libc::sigdelset(&mut blocked, libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_SETMASK, &blocked, &mut previous);
        previous
    };
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(work);
    // SAFETY: `previous` is the mask that the call above filled in.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &previous, ptr::null_mut()) };
    spawned.map(drop)
}
